"""Anthropic's routes."""

from __future__ import annotations

from functools import partial

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.access.credential_headers import api_key, bearer
from iq_console.api.dialects.anthropic.errors import refuse
from iq_console.api.dialects.anthropic.messages_request import read_messages
from iq_console.api.dialects.anthropic.messages_response import MessageWording
from iq_console.api.endpoint import (
    Dialect,
    Endpoint,
    Json,
    PreparedRequest,
    RequestContext,
    timestamp,
)
from iq_console.api.errors import json_response
from iq_console.api.prompts.chat_prompt import build_chat_generation, count_tokens, find_chat_model
from scheduler.serving.registry.catalog import ServedModel


def _create(asked: RequestContext) -> PreparedRequest:
    body, chat = read_messages(asked.body)
    wanted = build_chat_generation(
        chat, body, find_chat_model(chat, body.model, asked.service.catalog), asked.caller
    )
    return PreparedRequest(wanted, partial(MessageWording, body.thinks))


def _count(asked: RequestContext) -> Response:
    body, chat = read_messages(asked.body)
    tokens = count_tokens(chat, body, asked.service.catalog, asked.caller)
    return json_response({"input_tokens": tokens})


def _models(asked: RequestContext) -> Response:
    service = asked.service

    def entry(served_model: ServedModel) -> Json:
        names = {"id": served_model.name, "type": "model", "display_name": served_model.name}
        context = served_model.context_tokens
        longest = min(service.ceiling or context, context)
        limits = {"max_input_tokens": context, "max_tokens": longest}
        about = {"created_at": timestamp(service.bus.header.started_at), "lifecycle": "active"}
        return {**names, **about, **limits}

    if name := asked.request.path_params.get("name"):
        return json_response(entry(service.catalog.find(name)))
    data = [entry(one) for one in service.catalog.models if one.terms.kind == "generates"]
    ids = [one["id"] for one in data] or [None]
    ends = {"first_id": ids[0], "last_id": ids[-1]}
    return json_response({"data": data, "has_more": False, **ends})


def _claims(path: str, headers: Headers) -> bool:
    lists_models = path.startswith("/v1/models") and "anthropic-version" in headers
    return lists_models or path.startswith("/v1/messages")


ANTHROPIC = Dialect(
    claims=_claims,
    endpoints=lambda: [
        Endpoint("POST", "/v1/messages", _create),
        Endpoint("POST", "/v1/messages/count_tokens", _count),
        Endpoint("GET", "/v1/models", _models, light=True),
        Endpoint("GET", "/v1/models/{name:path}", _models, light=True),
    ],
    credentials=(api_key, bearer),
    refuse=refuse,
    unknown_route="POST to /v1/messages. For a batch, send each with X-InferQueue-Class: batch.",
)
