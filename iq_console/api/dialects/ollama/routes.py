"""Ollama's routes, and what they say of the models."""

from __future__ import annotations

import hashlib
import json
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
from iq_console.api.dialects.ollama.keep_alive import with_keep_alive
from iq_console.api.dialects.ollama.lines import error_body
from iq_console.api.errors import ApiError, json_response
from scheduler.core.events import HOST
from scheduler.models.parameters import Parameters
from scheduler.serving.catalog import Listing, plain_name
from scheduler.task import Sampling

_API_VERSION = "0.13.4"  # clients choose their features by it, and this one has all that is offered
_NEVER = "2318-01-01T00:00:00Z"  # Ollama's CLI shows a time so far off as "Forever"
_INFILL_NOTE = "{# With a `suffix`, it fills in between {{ .Prompt }} and {{ .Suffix }}. #}"
_BY_THE_OPERATOR = "Its operator does that: `iq-console pull MODEL`, then `--model MODEL`."
_INSTEAD = {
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


def _tagged(name: str) -> str:
    """Ollama lists every name with a tag, and its clients look a model up in that form."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _entry(listing: Listing, name: str) -> Json:
    card = listing.codec.card
    # It tells one file from another. A hash of the weights would take minutes.
    digest = hashlib.sha256(repr((card.file, card.size_bytes, card.modified_at)).encode())
    return {
        **dict.fromkeys(("name", "model"), _tagged(name)),
        "modified_at": timestamp(card.modified_at),
        "size": card.size_bytes,
        "digest": digest.hexdigest(),
        "details": _details(listing),
        "capabilities": _capabilities(listing),
    }


def _tags(asked: Asked) -> Response:
    entries: dict[str, Json] = {}
    for listing in asked.service.catalog.listings:
        for name in (listing.name, *listing.terms.aliases):
            if name != "*":
                entries.setdefault(plain_name(name), _entry(listing, name))
    return json_response({"models": list(entries.values())})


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
        entries.append(_entry(listing, listing.name) | memory | about)
    return json_response({"models": entries})


class _Named(Struct):
    model: Any = ""
    name: Any = ""
    stream: bool = True


def _pull(asked: Asked) -> Response:
    """Clients pull a model to make sure that it is there."""
    body = decode(asked.body, _Named)
    if not asked.service.catalog.lists(body.model or body.name):
        message = f"This server fetches no model for a client. {_BY_THE_OPERATOR}"
        raise ApiError(501, message, "not_offered")
    kind = "application/x-ndjson" if body.stream else "application/json"
    return Response(b'{"status":"success"}\n', media_type=kind)


def _template(listing: Listing) -> str:
    """Clients such as Continue take `.Suffix` in it to mean that the model can infill."""
    template = listing.codec.card.template
    return f"{template}{_INFILL_NOTE}" if "insert" in _capabilities(listing) else template


def _parameter_lines(listing: Listing) -> list[str]:
    card, usual = listing.codec.card, listing.codec.defaults
    always, plain = ("temperature", "top_k", "top_p", "min_p"), Sampling()
    values = {"num_ctx": listing.context_tokens, "num_predict": card.default_max_tokens}
    for name in Parameters.__struct_fields__:
        field = "repeat_window" if name == "repeat_last_n" else name
        if name in always or getattr(usual, field, None) != getattr(plain, field, None):
            values[name] = getattr(usual, field)
    pairs = [*values.items(), *(("stop", json.dumps(text)) for text in usual.stop)]
    return [f"{name} {value}" for name, value in pairs if not isinstance(value, tuple | None)]


def _show(asked: Asked) -> Response:
    body = decode(asked.body, _Named)
    listing = asked.service.catalog.find(body.model or body.name, None)
    card = listing.codec.card
    return json_response(
        {
            "modelfile": f"FROM {card.file or listing.name}\n",
            "parameters": "\n".join(_parameter_lines(listing)),
            "template": _template(listing),
            "system": card.system,
            "messages": card.messages,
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
        Endpoint("POST", "/api/chat", with_keep_alive(asking.chat)),
        Endpoint("POST", "/api/generate", with_keep_alive(asking.generate)),
        Endpoint("POST", "/api/embed", with_keep_alive(embedding.embed)),
        Endpoint("POST", "/api/embeddings", with_keep_alive(embedding.embed_one)),
        Endpoint("POST", "/api/show", _show),
        Endpoint("POST", "/api/pull", _pull),
        Endpoint("GET", "/api/tags", _tags, light=True),
        Endpoint("GET", "/api/ps", _running, light=True),
        Endpoint("GET", "/api/version", _version, light=True),
        *(_not_offered(path, instead) for path, instead in _INSTEAD.items()),
    ],
    credentials=(bearer, api_key, in_url),
    refuse=_refuse,
    unknown_route="Of Ollama's, there are chat, generate, embed, show, pull, tags, ps and version.",
)
