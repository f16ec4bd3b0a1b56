"""Lists the routes that may be called on an upstream. None of them changes its models."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from scheduler.core.settings import ModelKind
from scheduler.upstream.server_info import UpstreamKind

# This is the format of a route's requests and answers.
Api = Literal["openai", "responses", "anthropic", "ollama", "llama-server"]


class Route(Struct, frozen=True):
    """One route of an upstream, which takes a JSON object by POST."""

    path: str
    api: Api
    kind: ModelKind | None = None  # With None, it runs no model, and so needs no queue.
    id_prefix: str = ""
    # The names under which some server reads a limit on output tokens. All of them read the first.
    limit_names: tuple[str, ...] = ()
    lacking: tuple[UpstreamKind, ...] = ()  # These servers are known not to have the route.


_OPENAI_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_LLAMA_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens")
_NOT_LLAMA: tuple[UpstreamKind, ...] = ("Ollama", "vLLM", "SGLang")
# SGLang has /api/chat and /api/generate too, but those would ignore a tenant's cache salt.
_NOT_OLLAMA: tuple[UpstreamKind, ...] = ("llama-server", "vLLM", "SGLang")

ROUTES = (
    Route("/v1/chat/completions", "openai", "generates", "chatcmpl-", _OPENAI_LIMITS),
    Route("/v1/completions", "openai", "generates", "cmpl-", _OPENAI_LIMITS),
    Route("/v1/embeddings", "openai", "embeds", "embed-"),
    Route("/v1/rerank", "openai", "reranks", "rerank-", lacking=("Ollama",)),
    Route(
        "/v1/responses", "responses", "generates", "resp_", ("max_output_tokens", *_LLAMA_LIMITS)
    ),
    Route("/v1/messages", "anthropic", "generates", "msg_", ("max_tokens",)),
    Route("/api/chat", "ollama", "generates", "ollama-", ("num_predict",), _NOT_OLLAMA),
    Route("/api/generate", "ollama", "generates", "ollama-", ("num_predict",), _NOT_OLLAMA),
    Route("/api/embed", "ollama", "embeds", "embed-", lacking=_NOT_OLLAMA),
    Route("/api/embeddings", "ollama", "embeds", "embed-", lacking=_NOT_OLLAMA),
    Route("/completion", "llama-server", "generates", "cmpl-", _LLAMA_LIMITS, _NOT_LLAMA),
    Route("/infill", "llama-server", "generates", "cmpl-", _LLAMA_LIMITS, _NOT_LLAMA),
    Route("/embedding", "llama-server", "embeds", "embed-", lacking=_NOT_LLAMA),
    Route("/v1/chat/completions/input_tokens", "openai", lacking=_NOT_LLAMA),
    Route("/v1/responses/input_tokens", "responses", lacking=_NOT_LLAMA),
    Route("/v1/messages/count_tokens", "anthropic", lacking=("Ollama",)),
    Route("/api/show", "ollama", lacking=_NOT_OLLAMA),
    Route("/tokenize", "llama-server", lacking=("Ollama",)),
    Route("/detokenize", "llama-server", lacking=("Ollama",)),
    Route("/apply-template", "llama-server", lacking=_NOT_LLAMA),
)

_BY_PATH = {route.path: route for route in ROUTES}
_RERANK_PATHS = ("/reranking", "/v1/reranking", "/v2/rerank")


def find_route(path: str) -> Route | None:
    """Returns the route that a client's path stands for, which may lack its `/v1`."""
    if path in _RERANK_PATHS:
        path = "/v1/rerank"
    return _BY_PATH.get(path) or _BY_PATH.get(f"/v1{path}")
