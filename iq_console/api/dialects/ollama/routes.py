"""Ollama's routes, and what they say of the models."""

from __future__ import annotations

import hashlib
import time
from importlib.metadata import version
from typing import Any

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.bodies import decode
from iq_console.api.credentials import api_key, bearer, in_url
from iq_console.api.dialect import Asked, Dialect, Endpoint, Json, timestamp
from iq_console.api.dialects.ollama import asking, embedding
from iq_console.api.dialects.ollama.lines import error_body
from iq_console.api.errors import ApiError, json_response
from scheduler.core.events import HOST
from scheduler.serving.catalog import Listing

_API_VERSION = "0.13.4"  # clients choose their features by it, and this one has all that is offered
_NEVER = "2318-01-01T00:00:00Z"  # Ollama's CLI shows a time so far off as "Forever"
_BY_THE_OPERATOR = "Its operator does that: `iq-console pull MODEL`, then `--model MODEL`."
_INSTEAD = {
    "pull": f"This server fetches no model for a client. {_BY_THE_OPERATOR}",
    "create": f"Run `ollama create` against Ollama, then serve it here. {_BY_THE_OPERATOR}",
    "blobs/{digest}": f"This server takes no uploads. {_BY_THE_OPERATOR}",
    "copy": "Its operator gives a model another name, with `aliases` in the config.",
    "push": "This server publishes no models. Run `ollama push` against Ollama itself.",
    "delete": "This server deletes no models. Its operator can remove the file.",
}


def _details(listing: Listing) -> Json:
    card = listing.codec.card
    return {
        "parent_model": "",
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": card.size_label,
        "quantization_level": card.quantization,
    }


def _capabilities(listing: Listing) -> list[str]:
    codec = listing.codec
    if codec.kind != "generates":
        return ["embedding" if codec.kind == "embeds" else "reranking"]
    able = {"thinking": codec.chat.thinks, "insert": codec.fim, "vision": codec.sees}
    return ["completion", "tools", *filter(able.get, able)]


def _entry(listing: Listing) -> Json:
    card = listing.codec.card
    # It tells one file from another. A hash of the weights would take minutes.
    digest = hashlib.sha256(repr((card.file, card.size_bytes, card.modified_at)).encode())
    return {
        **dict.fromkeys(("name", "model"), listing.name),
        "modified_at": timestamp(card.modified_at),
        "size": card.size_bytes,
        "digest": digest.hexdigest(),
        "details": _details(listing),
        "capabilities": _capabilities(listing),
    }


def _tags(asked: Asked) -> Response:
    return json_response({"models": list(map(_entry, asked.service.catalog.listings))})


def _running(asked: Asked) -> Response:
    service, entries = asked.service, []
    first, now = service.hub.header.model, service.hub.now()
    loaded = {seat.model: seat for seat in service.seats() if seat.state == "loaded"}
    for listing in service.catalog.listings:
        if (seat := loaded.get(listing.name)) is None:
            continue
        terms = seat.terms
        taken = {"" if first.gpu_layers else HOST: terms.size_bytes}
        if listing.name == first.name:
            taken = {m.place: m.weights_bytes + m.pool_bytes + m.buffer_bytes for m in first.memory}
        on_gpus = sum(size for place, size in taken.items() if place != HOST)
        expires_at = _NEVER
        if terms.keep_alive_s is not None and not terms.pinned:
            expires_at = timestamp(time.time() + min(seat.used_s + terms.keep_alive_s - now, 1e9))
        memory = {"size": sum(taken.values()), "size_vram": on_gpus}
        about = {"expires_at": expires_at, "context_length": listing.context_tokens}
        entries.append(_entry(listing) | memory | about)
    return json_response({"models": entries})


class _Show(Struct):
    model: Any = ""
    name: Any = ""


def _show(asked: Asked) -> Response:
    body = decode(asked.body, _Show)
    listing = asked.service.catalog.find(body.model or body.name, None)
    card, usual = listing.codec.card, listing.codec.defaults
    parameters = {"num_ctx": listing.context_tokens} | {
        name: getattr(usual, name) for name in ("temperature", "top_k", "top_p", "min_p")
    }
    return json_response(
        {
            "modelfile": f"FROM {card.file or listing.name}\n",
            "parameters": "\n".join(f"{name} {value}" for name, value in parameters.items()),
            "template": card.template,
            "system": card.system,
            "details": _details(listing),
            "model_info": {
                "general.architecture": card.architecture,
                "general.basename": listing.name,
                f"{card.architecture}.context_length": listing.context_tokens,
                f"{card.architecture}.embedding_length": card.dimensions,
            },
            "capabilities": _capabilities(listing),
            "modified_at": timestamp(card.modified_at),
        }
    )


def _version(asked: Asked) -> Response:
    return json_response({"version": _API_VERSION, "inferqueue": version("inferqueue")})


def _not_offered(path: str, instead: str) -> Endpoint:
    def handle(asked: Asked) -> Response:
        raise ApiError(501, instead, "not_offered")

    return Endpoint("DELETE" if path == "delete" else "POST", f"/api/{path}", handle, light=True)


def _refuse(error: ApiError, _: Headers) -> Response:
    return json_response(
        error_body(error), 503 if error.overloaded else error.status, error.headers
    )


OLLAMA = Dialect(
    claims=lambda path, _: path.startswith("/api/"),
    endpoints=lambda: [
        Endpoint("POST", "/api/chat", asking.chat),
        Endpoint("POST", "/api/generate", asking.generate),
        Endpoint("POST", "/api/embed", embedding.embed),
        Endpoint("POST", "/api/embeddings", embedding.embed_one),
        Endpoint("POST", "/api/show", _show),
        Endpoint("GET", "/api/tags", _tags, light=True),
        Endpoint("GET", "/api/ps", _running, light=True),
        Endpoint("GET", "/api/version", _version, light=True),
        *(_not_offered(path, instead) for path, instead in _INSTEAD.items()),
    ],
    credentials=(bearer, api_key, in_url),
    refuse=_refuse,
    unknown_route="Of Ollama's, there are chat, generate, embed, show, tags, ps and version.",
)
