"""An application that has its own OpenTelemetry set-up, with a View and a span around the call."""

import asyncio

import openai
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import ExplicitBucketHistogramAggregation, View
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

import llm_otel
import scripted_server

tracer_provider = TracerProvider()
tracer_provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))
trace.set_tracer_provider(tracer_provider)

coarse_ttft = View(
    instrument_name="gen_ai.client.operation.time_to_first_chunk",
    aggregation=ExplicitBucketHistogramAggregation([0.1, 0.5, 2]),
)
reader = PeriodicExportingMetricReader(ConsoleMetricExporter())
metrics.set_meter_provider(MeterProvider([reader], views=[coarse_ttft]))

llm_otel.instrument()  # finds both providers


async def main() -> None:
    async with openai.AsyncOpenAI(base_url=scripted_server.start(), api_key="none") as client:
        with trace.get_tracer("example").start_as_current_span("answer a question"):
            question = [{"role": "user", "content": "Why is the sky blue?"}]
            stream = await client.chat.completions.create(
                model=scripted_server.MODEL, messages=question, stream=True
            )
            async for _chunk in stream:
                pass


asyncio.run(main())
