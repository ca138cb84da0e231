"""Replies in the shapes that the API gives them."""

MODEL = "model-2027"
HEAD = {"id": "chatcmpl-1", "created": 1, "model": MODEL}


def usage(prompt=7, completion=10, **more):
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total} | more


def completion(content="Hello", finish="stop", **more):
    message = {"role": "assistant", "content": content}
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return HEAD | {"object": "chat.completion", "choices": choices, "usage": usage()} | more


def chunk(delta=None, finish=None, index=0, **more):
    choices = [{"index": index, "delta": delta or {}, "finish_reason": finish}]
    return HEAD | {"object": "chat.completion.chunk", "choices": choices} | more


def text(content="x", index=0, **more):
    return chunk({"content": content}, index=index, **more)


def role(index=0):
    return chunk({"role": "assistant", "content": ""}, index=index)


def usage_chunk(*args, **kwargs):
    return chunk(choices=[], usage=usage(*args, **kwargs))


def paced(outputs, first=0.2, gap=0.02):
    return [(round(first + gap * n, 6), output) for n, output in enumerate(outputs)]


def chat_stream(tokens=10, first=0.2, gap=0.02):
    """The role at 50 ms, then the text, then finish and usage chunks 30 ms after it."""
    end = round(first + gap * (tokens - 1) + 0.03, 6)
    outputs = paced([text()] * tokens, first, gap)
    return [(0.05, role()), *outputs, (end, chunk(finish="stop")), usage_chunk(7, tokens)]


def response(status="completed", output_tokens=10, reasoning=0, **more):
    content = [{"type": "output_text", "text": "Hello", "annotations": []}]
    message = {"id": "m", "type": "message", "role": "assistant", "status": "completed"}
    counts = {
        "input_tokens": 7,
        "input_tokens_details": {"cached_tokens": 4},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": 7 + output_tokens,
    }
    body = {"id": "resp_1", "object": "response", "model": MODEL, "status": status, "output": []}
    if status != "in_progress":
        body |= {"output": [message | {"content": content}], "usage": counts}
    return body | more


def event(kind, **more):
    place = {"item_id": "m", "output_index": 0, "content_index": 0, "sequence_number": 1}
    return {"type": f"response.{kind}"} | place | more


def delta(kind="output_text"):
    return event(f"{kind}.delta", delta="x", logprobs=[])


def response_opening():
    item = {"id": "m", "type": "message", "role": "assistant", "content": []}
    return [
        (0.05, event("created", response=response("in_progress"))),
        event("output_item.added", item=item),
        event("content_part.added", part={"type": "output_text", "text": "", "annotations": []}),
    ]


def response_stream():
    last = event("completed", response=response())
    return [*response_opening(), *paced([delta()] * 10), (0.41, last)]


def embeddings(**more):
    data = [{"object": "embedding", "index": 0, "embedding": [0.5, 0.25, 0.125]}]
    counts = {"prompt_tokens": 3, "total_tokens": 3}
    return {"object": "list", "model": MODEL, "data": data, "usage": counts} | more
