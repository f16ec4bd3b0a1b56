"""llama-server's own routes, and those of them that generate nothing."""

from __future__ import annotations

import dataclasses
from typing import Any

from msgspec import Struct
from starlette.responses import Response

from iq_console.api.access.credential_headers import api_key, bearer, in_url
from iq_console.api.access.tenant_workers import MAX_BODY_BYTES
from iq_console.api.dialects.llama_server import completion, embedding
from iq_console.api.dialects.llama_server.errors import refuse
from iq_console.api.dialects.openai.chat_request import read_chat
from iq_console.api.endpoint import Dialect, Endpoint, RequestContext
from iq_console.api.errors import invalid, json_response
from iq_console.api.http.chunked_json import raw_json
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.prompts.chat_prompt import find_chat_model, prepared, write
from iq_console.api.prompts.images import MEDIA_MARKER, unmarked
from iq_console.api.prompts.raw_prompt import detokenize, tokenize_mixed
from iq_console.api.prompts.sampling_params import check_token_ids
from scheduler.backends.interface import Codec
from scheduler.models.chat.chat_format import PromptEnding
from scheduler.serving.registry.catalog import ServedModel, UnavailableModel


class _Tokenize(Struct):
    model: Any = ""
    content: str | list[str | int] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Struct):
    model: Any = ""
    tokens: list[int] = []


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


def _any_kind(asked: RequestContext, name: object) -> ServedModel:
    return asked.service.catalog.find(name, None, supports=lambda codec: codec.kind == "generates")


def _tokenizer(asked: RequestContext, name: object) -> Codec:
    """Beside an embedder or a reranker, an unknown name may be meant for either kind of model.
    The wrong one's tokens would be embedded as noise, so the name must then be a served model's."""
    if len(asked.body) > MAX_BODY_BYTES:
        raise invalid("content", f"it is over {MAX_BODY_BYTES >> 20} MiB")
    catalog = asked.service.catalog
    models: list[ServedModel | UnavailableModel] = [*catalog.models, *catalog.unavailable]
    if name and any(one.codec and one.codec.kind != "generates" for one in models):
        return catalog.find(name, None, exact=True).codec
    return _any_kind(asked, name).codec


def _tokenize(asked: RequestContext) -> Response:
    body = decode_body(asked.body, _Tokenize)
    codec = _tokenizer(asked, body.model)
    tokens = tokenize_mixed(body.content, codec, "content", body.parse_special)
    if body.add_special:
        start, end = (codec.bos_tokens, ()) if codec.kind == "generates" else codec.text_affixes
        tokens = [*start, *tokens, *end]
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    pieces = {
        id: raw_json({"id": id, "piece": _piece(codec.pieces_with_special[id])}) for id in {*tokens}
    }
    return json_response({"tokens": [pieces[id] for id in tokens]})


def _detokenize(asked: RequestContext) -> Response:
    body = decode_body(asked.body, _Detokenize)
    codec = _tokenizer(asked, body.model)
    check_token_ids(body.tokens, codec, "tokens")
    return json_response({"content": detokenize(body.tokens, codec.pieces_with_special)})


def _apply_template(asked: RequestContext) -> Response:
    body, chat = read_chat(asked.body)
    served_model = find_chat_model(chat, body.model, asked.service.catalog)
    chat = prepared(chat, body, served_model, asked.caller)
    if body.add_generation_prompt is False and not body.continue_final_message:
        chat = dataclasses.replace(chat, ending=PromptEnding.NO_GENERATION_PROMPT)
    written = write(chat, served_model)
    return json_response({"prompt": unmarked("".join(written.spans), MEDIA_MARKER)})


def _total_slots(asked: RequestContext, served_model: ServedModel) -> int:
    instances = (
        instance
        for instance in asked.service.model_instances()
        if instance.model == served_model.name
    )
    return (
        sum(instance.settings.slots for instance in instances if instance.accepts_requests)
        or served_model.terms.slots
    )


def _props(asked: RequestContext) -> Response:
    service = asked.service
    served_model = _any_kind(asked, asked.request.query_params.get("model", ""))
    card = served_model.codec.card
    cap = min(filter(None, (service.ceiling, card.default_max_tokens)), default=-1)
    usual = completion.settings_of(served_model.codec.default_sampling, cap)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": served_model.context_tokens, "params": usual},
            "total_slots": _total_slots(asked, served_model),
            "model_alias": served_model.name,
            "model_path": card.file,
            "chat_template": card.template,
            "bos_token": card.bos_text,
            "eos_token": card.eos_text,
            "modalities": {"vision": served_model.codec.supports_images, "audio": False},
            "media_marker": MEDIA_MARKER,
            "build_info": "inferqueue",
            "is_sleeping": False,
        }
    )


def _slots(asked: RequestContext) -> Response:
    """For load balancers. It says how many are busy, and nothing of whom for."""
    served_model = _any_kind(asked, asked.request.query_params.get("model", ""))
    busy = sum(
        instance.running_count
        for instance in asked.service.model_instances()
        if instance.model == served_model.name
    )
    context = served_model.context_tokens
    slots = range(max(busy, _total_slots(asked, served_model)))
    return json_response([{"id": n, "n_ctx": context, "is_processing": n < busy} for n in slots])


_ENDPOINTS = (
    Endpoint("POST", "/completion", completion.complete),
    Endpoint("POST", "/infill", completion.fill_in),
    Endpoint("POST", "/embedding", embedding.embed),
    Endpoint("POST", "/tokenize", _tokenize),
    Endpoint("POST", "/detokenize", _detokenize),
    Endpoint("POST", "/apply-template", _apply_template),
    Endpoint("GET", "/props", _props, light=True),
    Endpoint("GET", "/slots", _slots, light=True),
)
_PATHS = frozenset(endpoint.path for endpoint in _ENDPOINTS)

LLAMA = Dialect(
    claims=lambda path, _: path in _PATHS or path.startswith(("/slots/", "/lora-adapters")),
    endpoints=lambda: _ENDPOINTS,
    credentials=(bearer, api_key, in_url),
    refuse=refuse,
    unknown_route=f"Of llama-server's own routes, there are {', '.join(sorted(_PATHS))}.",
)
