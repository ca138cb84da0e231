"""Who serves a call."""

import functools
from typing import Any

from llm_otel._core.request import Target

# Each matches a host and its subdomains. Any other compatible server is "openai", as the
# conventions ask, and is told apart by its address.
_PROVIDERS = {
    "openai.azure.com": "azure.ai.openai",
    "cognitiveservices.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "api.anthropic.com": "anthropic",
    "api.cohere.ai": "cohere",
    "api.cohere.com": "cohere",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
    "generativelanguage.googleapis.com": "gcp.gemini",
}


def target_of(client: Any, operation: str, model: str | None) -> Target:
    url = client.base_url  # Only its host and port are kept: the rest can hold credentials.
    client_type: type = type(client)
    return _target(client_type, url.scheme, url.host, url.port, operation, model)


def is_within(host: str, domain: str) -> bool:
    return host == domain or host.endswith(f".{domain}")


@functools.lru_cache(maxsize=1024)
def _target(
    client_type: type, scheme: str, host: str, port: int | None, operation: str, model: str | None
) -> Target:
    port = port or (443 if scheme == "https" else 80)
    provider = _provider(client_type, host)
    return Target("client", operation, provider, model, host or None, port if host else None)


def _provider(client_type: type, host: str) -> str:
    classes = {base.__name__ for base in client_type.__mro__}
    if "BaseAzureClient" in classes:
        return "azure.ai.openai"
    if classes & {"BedrockOpenAI", "AsyncBedrockOpenAI"} or (
        host.startswith("bedrock") and host.endswith((".amazonaws.com", ".api.aws"))
    ):
        return "aws.bedrock"
    if host.endswith("aiplatform.googleapis.com"):  # A region is joined on with a hyphen.
        return "gcp.vertex_ai"
    return next((name for domain, name in _PROVIDERS.items() if is_within(host, domain)), "openai")
