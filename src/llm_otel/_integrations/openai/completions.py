"""Replies of chat completions and legacy completions."""

from typing import Any

from llm_otel import _signals as signals
from llm_otel._core.request import Request
from llm_otel._core.timeline import Timeline
from llm_otel._integrations.openai.reply import Reply
from llm_otel._integrations.openai.values import Fields, fields, integer, items, label


class CompletionsReply(Reply):
    def __init__(self, request: Request, choices_expected: int) -> None:
        super().__init__(request, choices_expected)
        self._finish_reasons: dict[int, str] = {}

    @property
    def complete(self) -> bool:
        return self.over or len(self._finish_reasons) >= self._choices_expected

    def read_whole(self, body: Any) -> None:
        body = fields(body)
        self._describe(body)
        for position, choice in enumerate(items(body.get("choices"))):
            self._finish(position, fields(choice))

    def read_chunk(self, chunk: Any, timeline: Timeline) -> None:
        chunk = fields(chunk)
        choices = items(chunk.get("choices"))
        # Labels and timings come at the start, with a finish reason, or in a chunk of their own.
        notable = not (choices and timeline.outputs)
        outputs_before = timeline.outputs
        for choice in choices:
            choice = fields(choice)
            index = integer(choice.get("index")) or 0
            self._read_delta(index, choice, timeline)
            if choice.get("finish_reason"):
                self._finish(index, choice)
                notable = True
        if notable:
            self._describe(chunk)
        if chunk.get("usage") or (notable and ("timings" in chunk or "x_groq" in chunk)):
            self._usage = chunk.get("usage") or self._usage  # Running totals: keep the last.
            self._usage_is_current = True
        elif timeline.outputs > outputs_before:
            self._usage_is_current = False

    def settle(self) -> int | None:
        if self._finish_reasons:
            reasons = tuple(reason for _, reason in sorted(self._finish_reasons.items()))
            self.request.details[signals.FINISH_REASONS] = reasons
        return super().settle()

    def _finish(self, index: int, choice: Fields) -> None:
        if reason := label(choice.get("finish_reason")):
            self._finish_reasons[index] = reason
            if reason == "error":
                self._failed(choice.get("error"))

    def _read_delta(self, index: int, choice: Fields, timeline: Timeline) -> None:
        delta = fields(choice.get("delta"))
        content = delta.get("content") or choice.get("text")
        if isinstance(content, list):  # Mistral
            parts = [fields(part) for part in content]
            if any(part.get("thinking") for part in parts):
                self._reasoning_seen = "text"
            content = any(part.get("text") or part.get("thinking") for part in parts)
        if reasoning := _reasoning_in(delta):
            if self._reasoning_seen != "text":
                self._reasoning_seen = reasoning
            if reasoning == "summary" and not content:
                timeline.summary(index)
                return
        if content or reasoning or _has_other_output(delta):
            timeline.output(index)


def _reasoning_in(delta: Fields) -> str | None:
    details = [fields(detail) for detail in items(delta.get("reasoning_details"))]  # OpenRouter
    if any(detail.get("summary") for detail in details):
        return "summary"
    if delta.get("reasoning") or delta.get("reasoning_content"):
        return "text"
    return "text" if any(detail.get("text") for detail in details) else None


def _has_other_output(delta: Fields) -> bool:
    for tool_call in items(delta.get("tool_calls")):
        tool_call = fields(tool_call)
        if _has_call_data(tool_call.get("function") or tool_call.get("custom")):
            return True
    audio = fields(delta.get("audio"))
    spoken = audio.get("data") or audio.get("transcript")
    return bool(spoken or delta.get("refusal")) or _has_call_data(delta.get("function_call"))


def _has_call_data(call: object) -> bool:
    call = fields(call)
    return bool(call.get("arguments") or call.get("name") or call.get("input"))
