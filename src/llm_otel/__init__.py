"""OpenTelemetry for LLM inference: `import llm_otel; llm_otel.instrument()`."""

from llm_otel._insight.summary import Latency, ModelSummary, Summary
from llm_otel._instrumentor import flush, instrument, shutdown, summary, uninstrument
from llm_otel._version import __version__

__all__ = [
    "Latency",
    "ModelSummary",
    "Summary",
    "__version__",
    "flush",
    "instrument",
    "shutdown",
    "summary",
    "uninstrument",
]
