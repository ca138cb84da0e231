"""Asks for token counts on a stream, and hides from the caller that we did."""

from typing import Any

from llm_otel._config import StreamUsage
from llm_otel._core.guard import guarded
from llm_otel._integrations.openai.target import is_within
from llm_otel._integrations.openai.values import Fields, fields


@guarded
def ask_for_usage(setting: StreamUsage, host: str | None, options: Any, body: Fields) -> bool:
    """Whether we asked. `options` is the SDK's own object, but the dicts in it are the caller's."""
    if not (is_within(host or "", "api.openai.com") if setting == "auto" else setting):
        return False
    if any(name.lower() == "x-stainless-raw-response" for name in options.headers or ()):
        return False
    said = body.get("stream_options")
    if said is None:
        said = {}
    if not isinstance(said, dict) or "include_usage" in said or body.get("stream") is not True:
        return False
    part = "extra_json" if "stream_options" in (options.extra_json or ()) else "json_data"
    added = {"stream_options": said | {"include_usage": True}}
    setattr(options, part, {**getattr(options, part), **added})
    return True


@guarded
def hide_usage(chunk: Any) -> bool:
    """True for the extra chunk. The others lose the `"usage": null` that asking put in them."""
    declared = getattr(chunk, "__dict__", {})
    extra = getattr(chunk, "__pydantic_extra__", None) or {}
    if declared.get("usage") or extra.get("usage"):
        return not fields(chunk).get("choices")
    extra.pop("usage", None)  # An SDK from before the field existed keeps it here.
    getattr(chunk, "model_fields_set", set()).discard("usage")
    return False
