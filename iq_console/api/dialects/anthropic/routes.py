"""Lists the routes of Anthropic's API, and handles them: messages, token counts and models."""

from __future__ import annotations

from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.access.credential_headers import read_bearer_token, read_x_api_key
from iq_console.api.dialect_interface import Dialect, Endpoint, PreparedRequest, RequestContext
from iq_console.api.dialects.anthropic.errors import error_response
from iq_console.api.dialects.anthropic.messages_request import parse_messages_request
from iq_console.api.dialects.anthropic.messages_response import MessageFormatter
from iq_console.api.dialects.logprobs_and_timings import iso_timestamp
from iq_console.api.http.json_encoding import Json, json_response
from iq_console.api.prompts.chat_prompt import (
    build_chat_generation,
    count_prompt_tokens,
    find_chat_model,
)
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.service import Service


def _create_message(ctx: RequestContext) -> PreparedRequest:
    body, chat = parse_messages_request(ctx.body)
    served_model = find_chat_model(chat, body.model, ctx.catalog)
    request = build_chat_generation(chat, body, served_model, ctx.caller)
    return PreparedRequest(request, partial(MessageFormatter, body.wants_reasoning))


def _count_tokens(ctx: RequestContext) -> Response:
    body, chat = parse_messages_request(ctx.body)
    tokens = count_prompt_tokens(chat, body, ctx.catalog, ctx.caller)
    return json_response({"input_tokens": tokens})


def _get_models(ctx: RequestContext) -> Response:
    """Handles GET /v1/models, which lists the models that generate text, or describes one."""
    catalog = ctx.catalog
    name = ctx.request.path_params.get("name")
    if name:
        return json_response(_describe_model(catalog.find(name), ctx.service))
    models = [model for model in catalog.models if model.settings.kind == "generates"]
    return json_response(
        {
            "data": [_describe_model(model, ctx.service) for model in models],
            "has_more": False,
            "first_id": models[0].name if models else None,
            "last_id": models[-1].name if models else None,
        }
    )


def _describe_model(served_model: ServedModel, service: Service) -> Json:
    context = served_model.context_tokens
    limits = [limit for limit in (service.max_output_tokens, context) if limit]
    return {
        "id": served_model.name,
        "type": "model",
        "display_name": served_model.name,
        "created_at": iso_timestamp(service.bus.header.started_at),
        "lifecycle": "active",
        "max_input_tokens": context or None,
        "max_tokens": min(limits, default=None),
    }


def _matches(path: str, headers: Headers) -> bool:
    """Whether an HTTP request is for Anthropic's API.

    OpenAI's API also has /v1/models, so on that path the `anthropic-version` header decides.
    """
    if path.startswith("/v1/models"):
        return "anthropic-version" in headers
    return path.startswith("/v1/messages")


ANTHROPIC = Dialect(
    matches=_matches,
    make_endpoints=lambda: [
        Endpoint("POST", "/v1/messages", _create_message),
        Endpoint("POST", "/v1/messages/count_tokens", _count_tokens),
        Endpoint("GET", "/v1/models", _get_models, lightweight=True),
        Endpoint("GET", "/v1/models/{name:path}", _get_models, lightweight=True),
    ],
    credential_readers=(read_x_api_key, read_bearer_token),
    error_response=error_response,
    unknown_route_hint=(
        "POST to /v1/messages. For a batch, send each with X-InferQueue-Class: batch."
    ),
)
