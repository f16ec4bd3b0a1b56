"""What an upstream has told about itself: which server it is, and which models it has."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from scheduler.core.settings import ModelKind

# "other" is any other OpenAI-compatible server.
UpstreamKind = Literal["llama-server", "Ollama", "vLLM", "SGLang", "other"]


class UpstreamModel(Struct, frozen=True, kw_only=True):
    """One model of an upstream. A size of 0 was not told."""

    name: str  # The upstream's own name for it.
    kind: ModelKind = "generates"
    context_tokens: int = 0  # The most tokens of one request.
    kv_tokens: int = 0  # The size of its whole KV cache.
    slots: int = 0  # The most requests that it runs at once.


class UpstreamInfo(Struct, frozen=True, kw_only=True):
    """An upstream's kind, version and models."""

    kind: UpstreamKind
    version: str = ""
    models: tuple[UpstreamModel, ...] = ()


def has_cache_salt(kind: str) -> bool:
    """Whether this kind of server can keep one tenant's cached prefixes from another's requests."""
    return kind in ("vLLM", "SGLang")
