"""llama-server's own routes, and those of them that generate nothing."""

from __future__ import annotations

import dataclasses
from typing import Any

from msgspec import Struct
from starlette.responses import Response

from iq_console.api.bodies import decode
from iq_console.api.credentials import api_key, bearer, in_url
from iq_console.api.dialect import Asked, Dialect, Endpoint
from iq_console.api.dialects.llama import completion, embedding
from iq_console.api.dialects.llama.errors import refuse
from iq_console.api.dialects.openai.conversation import read_chat
from iq_console.api.errors import invalid, json_response
from iq_console.api.intake import MAX_BODY_BYTES
from iq_console.api.large_json import raw_json
from iq_console.api.prompts.chat import listing_for, prepared, write
from iq_console.api.prompts.knobs import check_tokens
from iq_console.api.prompts.pictures import MEDIA, unmarked
from iq_console.api.prompts.raw import encoded, text_of
from scheduler.backends.engine import Codec
from scheduler.models.chat.format import Ending
from scheduler.serving.catalog import Listing, Unready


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


def _any_kind(asked: Asked, name: object) -> Listing:
    return asked.service.catalog.find(name, None, able=lambda codec: codec.kind == "generates")


def _tokenizer(asked: Asked, name: object) -> Codec:
    """Beside an embedder or a reranker, an unknown name may be meant for either kind of model.
    The wrong one's tokens would be embedded as noise, so the name must then be a served model's."""
    if len(asked.body) > MAX_BODY_BYTES:
        raise invalid("content", f"it is over {MAX_BODY_BYTES >> 20} MiB")
    catalog = asked.service.catalog
    models: list[Listing | Unready] = [*catalog.listings, *catalog.unready]
    if name and any(one.codec and one.codec.kind != "generates" for one in models):
        return catalog.find(name, None, exact=True).codec
    return _any_kind(asked, name).codec


def _tokenize(asked: Asked) -> Response:
    body = decode(asked.body, _Tokenize)
    codec = _tokenizer(asked, body.model)
    tokens = encoded(body.content, codec, "content", body.parse_special)
    if body.add_special:
        start, end = (codec.start, ()) if codec.kind == "generates" else codec.around_text
        tokens = [*start, *tokens, *end]
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    pieces = {id: raw_json({"id": id, "piece": _piece(codec.spellings[id])}) for id in {*tokens}}
    return json_response({"tokens": [pieces[id] for id in tokens]})


def _detokenize(asked: Asked) -> Response:
    body = decode(asked.body, _Detokenize)
    codec = _tokenizer(asked, body.model)
    check_tokens(body.tokens, codec, "tokens")
    return json_response({"content": text_of(body.tokens, codec.spellings)})


def _apply_template(asked: Asked) -> Response:
    body, chat = read_chat(asked.body)
    listing = listing_for(chat, body.model, asked.service.catalog)
    chat = prepared(chat, body, listing, asked.caller)
    if body.add_generation_prompt is False and not body.continue_final_message:
        chat = dataclasses.replace(chat, ending=Ending.CLOSES)
    written = write(chat, listing)
    return json_response({"prompt": unmarked("".join(written.spans), MEDIA)})


def _total_slots(asked: Asked, listing: Listing) -> int:
    seats = (seat for seat in asked.service.seats() if seat.model == listing.name)
    return sum(seat.terms.slots for seat in seats if seat.is_open) or listing.terms.slots


def _props(asked: Asked) -> Response:
    service = asked.service
    listing = _any_kind(asked, asked.request.query_params.get("model", ""))
    card = listing.codec.card
    cap = min(filter(None, (service.ceiling, card.default_max_tokens)), default=-1)
    usual = completion.settings_of(listing.codec.defaults, cap)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": listing.context_tokens, "params": usual},
            "total_slots": _total_slots(asked, listing),
            "model_alias": listing.name,
            "model_path": card.file,
            "chat_template": card.template,
            "bos_token": card.start,
            "eos_token": card.end,
            "modalities": {"vision": listing.codec.sees, "audio": False},
            "media_marker": MEDIA,
            "build_info": "inferqueue",
            "is_sleeping": False,
        }
    )


def _slots(asked: Asked) -> Response:
    """For load balancers. It says how many are busy, and nothing of whom for."""
    listing = _any_kind(asked, asked.request.query_params.get("model", ""))
    busy = sum(seat.running for seat in asked.service.seats() if seat.model == listing.name)
    context, slots = listing.context_tokens, range(max(busy, _total_slots(asked, listing)))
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
