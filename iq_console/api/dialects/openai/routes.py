"""Lists the routes of OpenAI's API, and handles GET /v1/models."""

from __future__ import annotations

from starlette.responses import Response

from iq_console.api.access.credential_headers import (
    read_basic_auth,
    read_bearer_token,
    read_x_api_key,
)
from iq_console.api.dialect_interface import Dialect, Endpoint, RequestContext
from iq_console.api.dialects.openai.chat_completions import (
    count_input_tokens,
    create_chat_completion,
)
from iq_console.api.dialects.openai.embeddings import create_embeddings
from iq_console.api.dialects.openai.errors import error_response
from iq_console.api.dialects.openai.rerank import rerank
from iq_console.api.dialects.openai.responses.routes import ResponsesApi
from iq_console.api.dialects.openai.text_completions import create_text_completion
from iq_console.api.http.json_encoding import Json, json_response
from scheduler.serving.registry.catalog import ServedModel


def _make_endpoints() -> list[Endpoint]:
    """Returns every endpoint twice: under /v1, and without it, as llama-server serves them."""
    endpoints = [
        Endpoint("POST", "/chat/completions", create_chat_completion),
        Endpoint("POST", "/chat/completions/input_tokens", count_input_tokens),
        Endpoint("POST", "/completions", create_text_completion),
        Endpoint("POST", "/embeddings", create_embeddings),
        Endpoint("POST", "/rerank", rerank),
        Endpoint("POST", "/reranking", rerank),
        *ResponsesApi().endpoints(),
        Endpoint("GET", "/models", _get_models, lightweight=True),
        Endpoint("GET", "/models/{name:path}", _get_models, lightweight=True),
    ]
    under_v1 = [endpoint._replace(path=f"/v1{endpoint.path}") for endpoint in endpoints]
    cohere_rerank = Endpoint("POST", "/v2/rerank", rerank)
    return [*under_v1, *endpoints, cohere_rerank]


def _get_models(ctx: RequestContext) -> Response:
    """Handles GET /v1/models, which lists all models, and GET /v1/models/NAME."""

    def identify(name: str) -> Json:
        created = int(ctx.service.bus.header.started_at)
        return {"id": name, "object": "model", "created": created, "owned_by": "inferqueue"}

    def describe(served_model: ServedModel) -> Json:
        return identify(served_model.name) | {
            "context_length": served_model.context_tokens or None,
            "kind": served_model.settings.kind,
            "aliases": [alias for alias in served_model.settings.aliases if alias != "*"],
        }

    catalog = ctx.catalog
    name = ctx.request.path_params.get("name")
    if name:
        return json_response(describe(catalog.find(name, None)))
    waiting = [identify(model.settings.name) for model in catalog.waiting]
    return json_response({"object": "list", "data": [*map(describe, catalog.models), *waiting]})


OPENAI = Dialect(
    matches=lambda path, headers: True,
    make_endpoints=_make_endpoints,
    credential_readers=(read_bearer_token, read_x_api_key, read_basic_auth),
    error_response=error_response,
    unknown_route_hint="The API is under /v1, as in POST /v1/chat/completions.",
)
