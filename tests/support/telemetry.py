"""Real SDK providers that keep what they are given."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

DURATION = "gen_ai.client.operation.duration"
TTFT = "gen_ai.client.operation.time_to_first_chunk"
ITL = "gen_ai.client.operation.time_per_output_chunk"
TPOT = "llm_otel.client.time_per_output_token"
TOKENS = "gen_ai.client.token.usage"
COUNT = "llm_otel.request.count"
ACTIVE = "llm_otel.request.active"


def metrics_of(reader):
    data = reader.get_metrics_data()
    scopes = [s for r in (data.resource_metrics if data else []) for s in r.scope_metrics]
    return {m.name: m for s in scopes if s.scope.name == "llm_otel" for m in s.metrics}


class Telemetry:
    def __init__(self, **tracing):
        self.exporter = InMemorySpanExporter()
        self.reader = InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False, **tracing)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)

    @property
    def providers(self):
        return {"tracer_provider": self.tracer_provider, "meter_provider": self.meter_provider}

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    @property
    def span(self):
        (span,) = self.spans
        return span

    @property
    def attributes(self):
        return dict(self.span.attributes)

    @property
    def duration(self):
        return (self.span.end_time - self.span.start_time) / 1e9

    def points(self, name):
        metric = metrics_of(self.reader).get(name)
        return list(metric.data.data_points) if metric else []

    def point(self, name):
        (point,) = self.points(name)
        return point

    def total(self, name):
        return sum(point.value for point in self.points(name))

    def tokens(self):
        return {point.attributes["gen_ai.token.type"]: point.sum for point in self.points(TOKENS)}
