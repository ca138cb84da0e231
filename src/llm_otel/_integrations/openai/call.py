"""One call to a model, from entering the SDK's `request` until it returns."""

from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from opentelemetry import context, trace

from llm_otel._config import StreamUsage
from llm_otel._core.guard import guarded
from llm_otel._core.request import model_name
from llm_otel._core.timeline import Timeline
from llm_otel._integrations.openai.completions import CompletionsReply
from llm_otel._integrations.openai.errors import is_timeout
from llm_otel._integrations.openai.parameters import choices_expected, parameters_of
from llm_otel._integrations.openai.raw_bytes import BodyReader
from llm_otel._integrations.openai.reply import EmbeddingsReply, Reply
from llm_otel._integrations.openai.responses import ResponsesReply, ResumedReply
from llm_otel._integrations.openai.stream_usage import ask_for_usage
from llm_otel._integrations.openai.streaming import OpenReply
from llm_otel._integrations.openai.target import target_of
from llm_otel._integrations.openai.usage import read_tgi_headers
from llm_otel._integrations.openai.values import fields
from llm_otel._telemetry.recorder import Recorder, is_suppressed

T = TypeVar("T")


class _Endpoint(NamedTuple):
    operation: str
    api_type: str | None
    reply: type[Reply]


_ENDPOINTS = {
    "chat/completions": _Endpoint("chat", "chat_completions", CompletionsReply),
    "completions": _Endpoint("text_completion", None, CompletionsReply),
    "responses": _Endpoint("chat", "responses", ResponsesReply),
    "embeddings": _Endpoint("embeddings", None, EmbeddingsReply),
}
_RESUMED_RESPONSE = _Endpoint("chat", "responses", ResumedReply)
# With any other type the caller has built the request by hand, and may read the body as it is.
_TYPES_WITH_USAGE_OPTION = ("ChatCompletion", "Completion")

current_call: ContextVar["Call | None"] = ContextVar("llm_otel.openai_call", default=None)


@guarded
def begin(
    recorder: Recorder,
    stream_usage: StreamUsage,
    client: Any,
    cast_to: Any,
    options: Any,
    *_args: Any,
    stream: bool = False,
    **_kwargs: Any,
) -> "Call | None":
    """None for a request that is not to a model, or where instrumentation is suppressed."""
    endpoint = _endpoint_of(options, stream)
    parent = context.get_current()
    if endpoint is None or is_suppressed(parent):
        return None
    body = fields(options.json_data)
    if options.extra_json:
        body = {**body, **options.extra_json}
    target = target_of(client, endpoint.operation, model_name(body.get("model")))
    expected = choices_expected(body)
    request = recorder.start(target, parameters_of(body, endpoint.api_type, stream), parent)
    call = Call(recorder, endpoint.reply(request, expected), parent, streamed=stream)
    if stream and getattr(cast_to, "__name__", None) in _TYPES_WITH_USAGE_OPTION:
        call.asked_for_usage = bool(ask_for_usage(stream_usage, target.address, options, body))
    return call


def _endpoint_of(options: Any, stream: bool) -> _Endpoint | None:
    path = options.url.partition("?")[0].strip("/")
    if options.method.lower() == "post":
        return _ENDPOINTS.get(path)
    return _RESUMED_RESPONSE if stream and path.startswith("responses/") else None


class Call:
    """While it is entered, its span is the current one, so that HTTP spans nest under it."""

    attempts = 0
    response: Any = None
    asked_for_usage = False
    _result: Any = None

    def __init__(
        self, recorder: Recorder, reply: Reply, parent: context.Context, *, streamed: bool
    ) -> None:
        self._recorder = recorder
        self._reply = reply
        self._streamed = streamed
        span = reply.request.span
        self._context = parent if span is None else trace.set_span_in_context(span, parent)

    def returns(self, result: T) -> T:
        self._result = result
        return result

    def __enter__(self) -> None:
        self._call_token = current_call.set(self)
        self._context_token = context.attach(self._context)

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            current_call.reset(self._call_token)
        except ValueError:
            pass  # An unfinished coroutine is being collected, and its context went with it.
        else:
            context.detach(self._context_token)
        # A task or a socket made during the call keeps a copy of the context, and us with it.
        result, response, self._result, self.response = self._result, self.response, None, None
        request = self._reply.request
        request.retries = max(self.attempts - 1, 0)
        if response is None:  # The call failed, or our patches were removed while it ran.
            response = _response_in(result)
        else:
            read_tgi_headers(request, response)
        if error is not None or not self._leave_open(result, response):
            self._end(result, response, error)

    @guarded
    def _leave_open(self, result: Any, response: Any) -> bool:
        """Whether the caller has yet to read the body, in which case we go on watching."""
        is_stream = self._streamed and hasattr(result, "_iterator")
        if response is None or (response.is_closed and not is_stream):
            return False
        opened = OpenReply(self._recorder, self._reply, response, streamed=self._streamed)
        if is_stream:
            opened.follow(result, hiding_usage=self.asked_for_usage)
        elif self._streamed and result is not response:
            opened.follow_when_parsed(result)
        return True

    @guarded
    def _end(self, result: Any, response: Any, error: BaseException | None) -> None:
        recorder, reply, request = self._recorder, self._reply, self._reply.request
        ended_at = recorder.clock()
        if not recorder.claim(request):
            return
        try:
            if error is not None:
                request.raised(error, timed_out=is_timeout(error))
            if error is None and not _is_raw(result, response):
                reply.read_whole(result)
            elif response is not None and response.is_closed:
                # Also when `parse()` has rejected a reply, whose tokens were spent all the same.
                untimed = Timeline(request, recorder.clock, None)
                body = BodyReader(reply, untimed, response, streamed=self._streamed)
                body.read_all(response.content)
            reply.settle()
        finally:
            recorder.finish(request, ended_at)


def _is_raw(result: Any, response: Any) -> bool:
    return result is response or "http_response" in getattr(result, "__dict__", ())


@guarded
def _response_in(result: Any) -> Any:
    attributes = getattr(result, "__dict__", {})
    return attributes.get("response" if "_decoder" in attributes else "http_response")
