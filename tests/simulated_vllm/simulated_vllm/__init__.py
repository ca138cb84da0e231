"""Runs the official vLLM wheel without a GPU, by replacing only its worker.

The front end, tokenizer, engine core, scheduler, block pool and HTTP server are vLLM's own. The
worker's interface is private, which is why install.sh pins vLLM.
"""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for its tokenizer and configuration
SCRIPT = " The quick brown fox jumps over the lazy dog."


def platform():
    return "simulated_vllm.platform_plugin.SimulatedPlatform"


def environment(step_ms=10.0, token_ms=0.1):
    """A step takes `step_ms`, and `token_ms` more for each token that is scheduled in it."""
    return {
        "SIMULATED_STEP_MS": str(step_ms),
        "SIMULATED_TOKEN_MS": str(token_ms),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
