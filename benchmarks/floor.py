"""The least that an instrumentor can cost: one SDK span a call, and a timestamp a chunk.

It reads nothing and records no metric. A target that this misses, nothing built on the SDK meets.
"""

import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from openai._base_client import AsyncAPIClient, SyncAPIClient
from opentelemetry import trace

# What the conventions ask of a chat span.
ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-4o-mini",
    "gen_ai.request.temperature": 0.7,
    "gen_ai.response.id": "chatcmpl-0123456789abcdefghijklmnopqrs",
    "gen_ai.response.model": "gpt-4o-mini-2024-07-18",
    "gen_ai.response.finish_reasons": ("stop",),
    "gen_ai.usage.input_tokens": 14,
    "gen_ai.usage.output_tokens": 10,
    "server.address": "api.openai.com",
    "server.port": 443,
}


def _stamp(chunks: Iterator[Any]) -> Iterator[Any]:
    times = []
    for chunk in chunks:
        times.append(time.perf_counter())
        yield chunk


async def _astamp(chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
    times = []
    async for chunk in chunks:
        times.append(time.perf_counter())
        yield chunk


def instrument() -> None:
    tracer = trace.get_tracer("floor")
    request, async_request = SyncAPIClient.request, AsyncAPIClient.request

    def traced(*args: Any, **kwargs: Any) -> Any:
        span = tracer.start_span("chat gpt-4o-mini", attributes=ATTRIBUTES)
        result = request(*args, **kwargs)
        if kwargs.get("stream") and hasattr(result, "_iterator"):
            result._iterator = _stamp(result._iterator)
        span.end()
        return result

    async def async_traced(*args: Any, **kwargs: Any) -> Any:
        span = tracer.start_span("chat gpt-4o-mini", attributes=ATTRIBUTES)
        result = await async_request(*args, **kwargs)
        if kwargs.get("stream") and hasattr(result, "_iterator"):
            result._iterator = _astamp(result._iterator)
        span.end()
        return result

    SyncAPIClient.request, AsyncAPIClient.request = traced, async_traced
