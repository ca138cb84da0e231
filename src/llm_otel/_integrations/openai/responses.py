"""Replies of the Responses API."""

from typing import Any

from llm_otel import _signals as signals
from llm_otel._core.timeline import Timeline
from llm_otel._integrations.openai.reply import Reply
from llm_otel._integrations.openai.values import Fields, fields, items, label

_LAST_EVENTS = frozenset({"response.completed", "response.incomplete", "response.failed"})
_CALLS_FOR_THE_CALLER = frozenset(
    {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call"}
)


class ResponsesReply(Reply):
    def read_whole(self, body: Any) -> None:
        response = fields(body)
        self._describe(response)
        if response.get("status") == "failed":
            self._failed(response.get("error"))
        if reasons := _finish_reasons(response):
            self.request.details[signals.FINISH_REASONS] = reasons

    def read_chunk(self, chunk: Any, timeline: Timeline) -> None:
        event = fields(chunk)
        kind = event.get("type")
        if not isinstance(kind, str):
            if error := event.get("error"):
                self._failed(error)
        elif kind.endswith(".delta"):
            if event.get("delta"):
                self._read_delta(kind, timeline)
        elif kind == "response.output_item.added":
            if timeline.outputs and fields(event.get("item")).get("type") == "reasoning":
                timeline.pause()
        elif kind == "error":
            self._failed(event.get("error") or event)
        elif (response := event.get("response")) is not None:
            self.read_whole(response)
            if kind == "response.failed":
                self._failed(None)
            self.over = kind in _LAST_EVENTS

    def _read_delta(self, kind: str, timeline: Timeline) -> None:
        if kind.startswith("response.reasoning_summary"):
            self._reasoning_seen = self._reasoning_seen or "summary"
            timeline.summary()
        elif kind != "response.shell_call_output_content.delta":  # a tool's output, not the model's
            if kind.startswith("response.reasoning"):
                self._reasoning_seen = "text"
            timeline.output()


class ResumedReply(ResponsesReply):
    """A stream that another call started, which begins with a replay of what was missed."""

    is_live = False


def _finish_reasons(response: Fields) -> tuple[str, ...]:
    """The API has none, so its status is put in the words of chat completions."""
    status = response.get("status")
    if status == "completed":
        kinds = [label(fields(item).get("type")) for item in items(response.get("output"))]
        reasons = [
            "stop" if kind == "message" else "tool_calls"
            for kind in kinds
            if kind == "message" or kind in _CALLS_FOR_THE_CALLER
        ]
        return tuple(dict.fromkeys(reasons)) or ("stop",)
    if status == "incomplete":
        reason = label(fields(response.get("incomplete_details")).get("reason")) or "incomplete"
        return ("length" if reason == "max_output_tokens" else reason,)
    return ("error",) if status in ("failed", "cancelled") else ()
