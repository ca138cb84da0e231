"""Watches a reply that is still open when the call returns, however the caller goes on to read it.

The caller keeps the SDK's own objects. We stand in two places inside them: in front of a
`Stream`'s iterator, for parsed chunks, and in front of the HTTP body, which every close reaches.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import wrapt

from llm_otel._core.guard import guarded
from llm_otel._core.stream import StreamWatch, close_paused
from llm_otel._core.timeline import Timeline
from llm_otel._integrations.openai.errors import is_timeout
from llm_otel._integrations.openai.raw_bytes import BodyReader
from llm_otel._integrations.openai.reply import Reply
from llm_otel._integrations.openai.stream_usage import hide_usage
from llm_otel._telemetry.recorder import Recorder


class OpenReply:
    def __init__(self, recorder: Recorder, reply: Reply, response: Any, *, streamed: bool) -> None:
        self._reply = reply
        self.timeline = timeline = Timeline(reply.request, recorder.clock, recorder.add_gaps)
        if not (streamed and reply.is_live):
            timeline.discard()
        self._body = BodyReader(reply, timeline, response, streamed=streamed)
        self.watch = StreamWatch(
            recorder, reply.request, timeline, self._body, is_timeout, response
        )
        if response.is_closed:
            # A hook or a mock has read the body already, so closing would not reach it.
            response.close = self.watch.closed
            response.aclose = self._aclosed
        else:
            response.stream = _Body(response.stream, self)

    @guarded
    def follow(self, stream: Any, *, hiding_usage: bool = False) -> None:
        chunks = stream._iterator
        follow = self.watch.afollow if hasattr(chunks, "__anext__") else self.watch.follow
        hide = hide_usage if hiding_usage else None
        stream._iterator = follow(chunks, self._read_chunk, hide, owns=True)

    def follow_when_parsed(self, raw: Any) -> None:
        """A raw response makes its `Stream` only if `parse()` is called."""
        original = raw._options.post_parser

        def post_parser(stream: Any) -> Any:
            if hasattr(stream, "_iterator"):
                self.follow(stream)
            return original(stream) if callable(original) else stream

        raw._options.post_parser = post_parser

    def read_bytes(self, received: bytes) -> None:
        self._body.feed(received)
        if self._reply.over:
            self.watch.ended()

    def _read_chunk(self, chunk: Any) -> None:
        self.timeline.arrive()
        self._reply.read_chunk(chunk, self.timeline)
        if self._reply.over:
            self.watch.ended()

    async def _aclosed(self) -> None:
        self.watch.closed()


class _Body(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Under a followed `Stream` it only notes when bytes arrive. Otherwise it reads them too."""

    def __init__(self, body: Any, reply: OpenReply) -> None:
        super().__init__(body)
        self._self_reply = reply

    def __iter__(self) -> Iterator[bytes]:
        reply, reads = self._self_reply, iter(self.__wrapped__)
        if reply.watch.followed:
            return _stamp(reads, reply.timeline)
        return reply.watch.follow(reads, reply.read_bytes, None, owns=False)

    def __aiter__(self) -> AsyncIterator[bytes]:
        reply, reads = self._self_reply, aiter(self.__wrapped__)
        if reply.watch.followed:
            return _astamp(reads, reply.timeline)
        return reply.watch.afollow(reads, reply.read_bytes, None, owns=False)

    def close(self) -> None:
        self._self_reply.watch.closed()
        self.__wrapped__.close()

    async def aclose(self) -> None:
        self._self_reply.watch.closed()
        await self.__wrapped__.aclose()


def _stamp(reads: Iterator[bytes], timeline: Timeline) -> Iterator[bytes]:
    clock = timeline.clock
    for received in reads:
        timeline.read_at = clock()
        yield received


async def _astamp(reads: AsyncIterator[bytes], timeline: Timeline) -> AsyncIterator[bytes]:
    clock = timeline.clock
    try:
        async for received in reads:
            timeline.read_at = clock()
            yield received
    finally:
        await close_paused(reads)
