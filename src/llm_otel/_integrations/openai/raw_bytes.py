"""Reads a reply that the SDK does not parse, because the caller wants it as bytes or lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from llm_otel._core.timeline import Timeline
from llm_otel._integrations.openai.reply import Reply

# A body or an event that is longer than this is timed but not read.
_MOST_BYTES = 32 * 2**20


class BodyReader:
    """Fills a reply from the HTTP body, if it is given any."""

    def __init__(self, reply: Reply, timeline: Timeline, response: Any, *, streamed: bool) -> None:
        self._reply = reply
        self._timeline = timeline
        self._streamed = streamed
        self._headers = response.headers
        self._response_type = type(response)
        self._encoding: str | None = None
        self._unread = bytearray()
        self._event = bytearray()

    @property
    def complete(self) -> bool:
        return self._reply.complete

    def feed(self, received: bytes) -> None:
        """Take bytes as they come off the connection: cut anywhere, and perhaps compressed."""
        timeline = self._timeline
        timeline.read_at = timeline.clock()
        if self._encoding is None:
            self._encoding = self._headers.get("content-encoding", "identity")
        if self._readable_in_parts():
            events = list(self._events(received))
            timeline.arrive(len(events))
            self._read_events(events)
        else:
            timeline.discard()
            timeline.arrive()
            self._keep(received)

    def read_all(self, content: bytes) -> None:
        """Take a decoded body that has all arrived, so that its events have no times."""
        self._timeline.discard()
        if self._streamed:
            self._read_events(self._events(content + b"\n\n"))
        else:
            self._reply.read_whole(_parse(content))

    def settle(self) -> int | None:
        kept, self._unread = self._unread, bytearray()
        if 0 < len(kept) < _MOST_BYTES and not self._readable_in_parts():
            self.read_all(self._decode(bytes(kept)))
        return self._reply.settle()

    def _readable_in_parts(self) -> bool:
        return self._streamed and self._encoding == "identity"

    def _decode(self, kept: bytes) -> bytes:
        headers = {"content-encoding": self._encoding}
        try:
            content: bytes = self._response_type(200, headers=headers, content=kept).content
        except Exception:  # Cut short or corrupt, which the caller has been told.
            return b""
        return content

    def _keep(self, received: bytes) -> None:
        if len(self._unread) < _MOST_BYTES:
            self._unread += received

    def _events(self, received: bytes) -> Iterator[bytes]:
        *lines, rest = received.split(b"\n")
        if lines and self._unread:
            lines[0] = bytes(self._unread) + lines[0]
            self._unread.clear()
        self._keep(rest)
        for line in lines:
            if line.startswith(b"data:") and len(self._event) < _MOST_BYTES:
                self._event += line[5:]
            elif self._event and line in (b"", b"\r"):
                yield bytes(self._event).lstrip()
                self._event.clear()

    def _read_events(self, events: Iterable[bytes]) -> None:
        for event in events:
            if event.startswith(b"[DONE]"):
                self._reply.over = True
            else:
                self._reply.read_chunk(_parse(event), self._timeline)


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data.decode())
    except ValueError:
        return None  # Whether that is an error is the caller's business.
