"""Lists llama-server's native routes, and handles those for tokenizing and for server status."""

from __future__ import annotations

import dataclasses
from typing import Any

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.access.credential_headers import (
    read_basic_auth,
    read_bearer_token,
    read_x_api_key,
)
from iq_console.api.dialect_interface import Dialect, Endpoint, RequestContext
from iq_console.api.dialects.llama_server.completion import (
    create_completion,
    create_infill,
    generation_settings,
)
from iq_console.api.dialects.llama_server.embedding import create_embeddings
from iq_console.api.dialects.llama_server.errors import error_response
from iq_console.api.dialects.openai.chat_request import parse_chat_request
from iq_console.api.errors import invalid_value
from iq_console.api.forwarding.descriptions import read_llama_server_props
from iq_console.api.http.body_limits_and_gzip import MAX_BODY_BYTES
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.http.json_encoding import json_response, pre_encoded
from iq_console.api.prompts.chat_prompt import find_chat_model, render_chat, resolve_chat
from iq_console.api.prompts.images import MEDIA_MARKER, replace_image_markers
from iq_console.api.prompts.raw_prompt import detokenize, tokenize_mixed
from iq_console.api.prompts.sampling_params import check_token_ids
from scheduler.backends.interface import Codec
from scheduler.models.chat.render_and_parse import PromptEnding
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.service import Service


class _TokenizeBody(Struct):
    model: Any = ""
    content: str | list[str | int] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _DetokenizeBody(Struct):
    model: Any = ""
    tokens: list[int] = []


def _tokenize(ctx: RequestContext) -> Response:
    body = decode_body(ctx.body, _TokenizeBody)
    codec = _find_tokenizer(ctx, body.model)
    tokens = tokenize_mixed(body.content, codec, "content", body.parse_special)
    if body.add_special:
        start, end = (codec.bos_tokens, ()) if codec.kind == "generates" else codec.text_affixes
        tokens = [*start, *tokens, *end]
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    entries = {
        token: pre_encoded({"id": token, "piece": _text_or_bytes(codec.pieces_with_special[token])})
        for token in set(tokens)
    }
    return json_response({"tokens": [entries[token] for token in tokens]})


def _text_or_bytes(piece: bytes) -> str | list[int]:
    """Returns a token's text, or its byte values if it is only part of a UTF-8 character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def _detokenize(ctx: RequestContext) -> Response:
    body = decode_body(ctx.body, _DetokenizeBody)
    codec = _find_tokenizer(ctx, body.model)
    check_token_ids(body.tokens, codec, "tokens")
    return json_response({"content": detokenize(body.tokens, codec.pieces_with_special)})


def _find_tokenizer(ctx: RequestContext, name: object) -> Codec:
    """Returns the tokenizer of the model that a /tokenize or /detokenize request names.

    If the server has an embedding or reranking model, an unknown name is an error. Otherwise a
    client could get the chat model's token ids, and embed them as noise.
    """
    if len(ctx.body) > MAX_BODY_BYTES:
        raise invalid_value("content", f"it is over {MAX_BODY_BYTES >> 20} MiB")
    catalog = ctx.catalog
    if name and any(model.codec.kind != "generates" for model in catalog.models):
        return catalog.find(name, None, exact=True).codec
    return _find_any_model(ctx, name).codec


def _find_any_model(ctx: RequestContext, name: object) -> ServedModel:
    """Returns the named chat, embedding or reranking model, by default one that generates text."""
    return ctx.catalog.find(name, None, supports=lambda codec: codec.kind == "generates")


def _apply_template(ctx: RequestContext) -> Response:
    """Handles POST /apply-template, which returns a chat rendered by the model's template."""
    body, chat = parse_chat_request(ctx.body)
    served_model = find_chat_model(chat, body.model, ctx.catalog)
    chat = resolve_chat(chat, body, served_model, ctx.caller)
    if body.omits_generation_prompt:
        chat = dataclasses.replace(chat, ending=PromptEnding.NO_GENERATION_PROMPT)
    prompt = "".join(render_chat(chat, served_model).spans)
    return json_response({"prompt": replace_image_markers(prompt, MEDIA_MARKER)})


async def _get_props(ctx: RequestContext) -> Response:
    """Handles GET /props: a model's context size, slots, template and sampling defaults."""
    service = ctx.service
    served_model = _find_any_model(ctx, ctx.request.query_params.get("model", ""))
    card = served_model.codec.card
    limits = [limit for limit in (service.max_output_tokens, card.default_max_tokens) if limit]
    settings = generation_settings(served_model.codec.default_sampling, min(limits, default=-1))
    context = served_model.context_tokens
    return json_response(
        {
            "default_generation_settings": {"n_ctx": context, "params": settings},
            "chat_template": card.template,
            "bos_token": card.bos_text,
            "eos_token": card.eos_text,
            "modalities": {"vision": served_model.codec.supports_images, "audio": False},
            "media_marker": MEDIA_MARKER,
            "is_sleeping": False,
            **await read_llama_server_props(ctx, served_model),
            "total_slots": _total_slots(service, served_model),
            "model_alias": served_model.name,
            "model_path": card.file,
            "build_info": "inferqueue",
        }
    )


def _get_slots(ctx: RequestContext) -> Response:
    """Tells a load balancer how many slots are busy, without revealing whose requests they run."""
    service = ctx.service
    served_model = _find_any_model(ctx, ctx.request.query_params.get("model", ""))
    busy = sum(
        instance.running_count
        for instance in service.model_instances()
        if instance.model == served_model.name
    )
    slots = [
        {"id": slot, "n_ctx": served_model.context_tokens, "is_processing": slot < busy}
        for slot in range(max(busy, _total_slots(service, served_model)))
    ]
    return json_response(slots)


def _total_slots(service: Service, served_model: ServedModel) -> int:
    """Returns how many requests a model can run at once, over all the replicas that serve it.

    If none serves it now, the result is the model's configured number of slots.
    """
    serving_slots = sum(
        instance.max_slots
        for instance in service.model_instances()
        if instance.model == served_model.name and instance.accepts_requests
    )
    return serving_slots or served_model.settings.slots


_ENDPOINTS = (
    Endpoint("POST", "/completion", create_completion),
    Endpoint("POST", "/infill", create_infill),
    Endpoint("POST", "/embedding", create_embeddings),
    Endpoint("POST", "/tokenize", _tokenize),
    Endpoint("POST", "/detokenize", _detokenize),
    Endpoint("POST", "/apply-template", _apply_template),
    Endpoint("GET", "/props", _get_props, lightweight=True),
    Endpoint("GET", "/slots", _get_slots, lightweight=True),
)
_PATHS = frozenset(endpoint.path for endpoint in _ENDPOINTS)


def _matches(path: str, headers: Headers) -> bool:
    """Whether a path is one of llama-server's native routes, even one that is not served here."""
    return path in _PATHS or path.startswith(("/slots/", "/lora-adapters"))


LLAMA_SERVER = Dialect(
    matches=_matches,
    make_endpoints=lambda: _ENDPOINTS,
    credential_readers=(read_bearer_token, read_x_api_key, read_basic_auth),
    error_response=error_response,
    unknown_route_hint=f"Of llama-server's own routes, there are {', '.join(sorted(_PATHS))}.",
)
