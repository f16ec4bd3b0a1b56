"""OpenAI's routes. llama-server answers them without the /v1 too."""

from __future__ import annotations

from starlette.responses import Response

from iq_console.api.access.credential_headers import api_key, bearer, in_url
from iq_console.api.dialects.openai import chat_completions, embeddings, rerank, text_completions
from iq_console.api.dialects.openai.errors import refuse
from iq_console.api.dialects.openai.responses.routes import Responses
from iq_console.api.endpoint import Dialect, Endpoint, Json, RequestContext
from iq_console.api.errors import json_response
from scheduler.serving.registry.catalog import ServedModel


def _models(asked: RequestContext) -> Response:
    def entry(served_model: ServedModel) -> Json:
        about = {"created": int(asked.service.bus.header.started_at), "owned_by": "inferqueue"}
        ours = {"context_length": served_model.context_tokens, "kind": served_model.terms.kind}
        aliases = [alias for alias in served_model.terms.aliases if alias != "*"]
        return {"id": served_model.name, "object": "model", **about, **ours, "aliases": aliases}

    catalog = asked.service.catalog
    if name := asked.request.path_params.get("name"):
        return json_response(entry(catalog.find(name, None)))
    return json_response({"object": "list", "data": list(map(entry, catalog.models))})


def _endpoints() -> list[Endpoint]:
    endpoints = [
        Endpoint("POST", "/chat/completions", chat_completions.create),
        Endpoint("POST", "/chat/completions/input_tokens", chat_completions.count),
        Endpoint("POST", "/completions", text_completions.create),
        Endpoint("POST", "/embeddings", embeddings.create),
        Endpoint("POST", "/rerank", rerank.create),
        Endpoint("POST", "/reranking", rerank.create),
        *Responses().endpoints(),
        Endpoint("GET", "/models", _models, light=True),
        Endpoint("GET", "/models/{name:path}", _models, light=True),
    ]
    openai = [one._replace(path=base + one.path) for base in ("/v1", "") for one in endpoints]
    return [*openai, Endpoint("POST", "/v2/rerank", rerank.create)]  # Cohere's


OPENAI = Dialect(
    claims=lambda *_: True,
    endpoints=_endpoints,
    credentials=(bearer, api_key, in_url),
    refuse=refuse,
    unknown_route="The API is under /v1, as in POST /v1/chat/completions.",
)
