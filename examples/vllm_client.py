"""An openai client and `vllm serve` in one trace. Start the server first:

    export OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318
    export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
    OTEL_SERVICE_NAME=engine opentelemetry-instrument vllm serve HuggingFaceTB/SmolLM2-135M-Instruct

Then run this with the same two variables. OPENAI_BASE_URL names a server elsewhere.
"""

import os

import openai

import llm_otel

SERVER = os.environ.get("OPENAI_BASE_URL", "http://localhost:8000/v1")

llm_otel.instrument(service_name="client", propagate_to=[SERVER], stream_usage=True)

with openai.OpenAI(base_url=SERVER, api_key=os.environ.get("OPENAI_API_KEY", "none")) as client:
    for chunk in client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": "Why is the sky blue?"}],
        max_tokens=64,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()
