"""Time to import and switch on, in a new process, beside the official instrumentor."""

import argparse
import os
import statistics
import subprocess
import sys

STARTS = {
    "llm-otel": "import llm_otel; llm_otel.instrument()",
    "official": "from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor\n"
    "OpenAIInstrumentor().instrument()",
}
PROVIDERS = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
metrics.set_meter_provider(MeterProvider())
"""
ALREADY_LOADED = {
    "nothing": "",
    "openai": "import openai",
    "openai and the application's providers": f"import openai{PROVIDERS}",
}


def milliseconds(before: str, start: str) -> float:
    timed = f"import time\nt = time.perf_counter()\n{start}\nprint(time.perf_counter() - t)"
    # Installed packages have bytecode, so a checkout must be allowed to write its own.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", f"{before}\n{timed}"]
    return 1000 * float(subprocess.check_output(command, env=variables))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    print("\n| ms to start, having loaded | " + " | ".join(STARTS) + " |")
    print("|---|" + "--:|" * len(STARTS))
    for name, before in ALREADY_LOADED.items():
        runs = [[milliseconds(before, start) for start in STARTS.values()] for _ in range(rounds)]
        medians = [f"{statistics.median(times):,.0f}" for times in zip(*runs, strict=True)]
        print(f"| {name} | " + " | ".join(medians) + " |", flush=True)


if __name__ == "__main__":
    main()
