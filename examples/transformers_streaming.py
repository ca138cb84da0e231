"""Streams one answer from a small model, then runs a batch. At exit, llm_otel prints the table."""

from threading import Thread

from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

import llm_otel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

llm_otel.instrument(print_summary=True)

tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")


def encode(*questions: str) -> dict:
    chats = [[{"role": "user", "content": question}] for question in questions]
    return tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    )


streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=120)
options = {**encode("Why is the sky blue?"), "streamer": streamer, "max_new_tokens": 48}
thread = Thread(target=model.generate, kwargs=options)
thread.start()
for text in streamer:
    print(text, end="", flush=True)
print()
thread.join()

topics = ("rain", "the Moon", "bread", "why cats purr")
model.generate(**encode(*(f"Explain {topic}." for topic in topics)), max_new_tokens=16)
