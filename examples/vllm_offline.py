"""A batch on vLLM, with room for 8 requests at a time. At exit, llm_otel prints what it measured.

Set OTEL_EXPORTER_OTLP_ENDPOINT to export the spans, and the scheduler's and KV cache's metrics.
"""

from vllm import LLM, SamplingParams

import llm_otel


def main() -> None:
    llm_otel.instrument(print_summary=True)  # Before the engine is built.
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=512, max_num_seqs=8)
    chats = [[{"role": "user", "content": f"Tell me about the number {n}."}] for n in range(32)]
    outputs = llm.chat(chats, SamplingParams(max_tokens=32))
    print(outputs[0].outputs[0].text)


if __name__ == "__main__":
    main()
