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

from iq_console.api.access.credential_headers import api_key, bearer, in_url
from iq_console.api.dialects.ollama import chat_and_generate, embedding
from iq_console.api.dialects.ollama.keep_alive import with_keep_alive
from iq_console.api.dialects.ollama.ndjson_response import error_body
from iq_console.api.endpoint import Dialect, Endpoint, Json, RequestContext, timestamp
from iq_console.api.errors import ApiError, json_response
from iq_console.api.http.json_decoding import decode_body
from scheduler.core.events import HOST
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.serving.registry.catalog import ServedModel, normalize_model_name
from scheduler.task import SamplingParams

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


def _details(served_model: ServedModel) -> Json:
    card = served_model.codec.card
    return {
        "parent_model": "",
        "format": "gguf",
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": card.size_label,
        "quantization_level": card.quantization,
    }


def _capabilities(served_model: ServedModel) -> list[str]:
    codec = served_model.codec
    if codec.kind != "generates":
        return ["embedding" if codec.kind == "embeds" else "reranking"]
    able = {
        "thinking": codec.chat.supports_reasoning,
        "insert": codec.fim,
        "vision": codec.supports_images,
    }
    return ["completion", "tools", *filter(able.get, able)]


def _tagged(name: str) -> str:
    """Ollama lists every name with a tag, and its clients look a model up in that form."""
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _entry(served_model: ServedModel, name: str) -> Json:
    card = served_model.codec.card
    # It tells one file from another. A hash of the weights would take minutes.
    digest = hashlib.sha256(repr((card.file, card.size_bytes, card.modified_at)).encode())
    return {
        **dict.fromkeys(("name", "model"), _tagged(name)),
        "modified_at": timestamp(card.modified_at),
        "size": card.size_bytes,
        "digest": digest.hexdigest(),
        "details": _details(served_model),
        "capabilities": _capabilities(served_model),
    }


def _tags(asked: RequestContext) -> Response:
    entries: dict[str, Json] = {}
    for served_model in asked.service.catalog.models:
        for name in (served_model.name, *served_model.terms.aliases):
            if name != "*":
                entries.setdefault(normalize_model_name(name), _entry(served_model, name))
    return json_response({"models": list(entries.values())})


def _running(asked: RequestContext) -> Response:
    service = asked.service
    entries = []
    first = service.bus.header.model
    now = service.bus.now()
    loaded = {
        instance.model: instance
        for instance in service.model_instances()
        if instance.state == "loaded"
    }
    for served_model in service.catalog.models:
        if (instance := loaded.get(served_model.name)) is None:
            continue
        terms = instance.settings
        taken = {"" if first.gpu_layers else HOST: terms.size_bytes}
        if served_model.name == first.name:
            taken = {m.place: m.weights_bytes + m.pool_bytes + m.buffer_bytes for m in first.memory}
        on_gpus = sum(size for place, size in taken.items() if place != HOST)
        expires_at = _NEVER
        if terms.keep_alive_s is not None and not terms.pinned:
            expires_at = timestamp(
                time.time() + min(instance.last_used_s + terms.keep_alive_s - now, 1e9)
            )
        memory = {"size": sum(taken.values()), "size_vram": on_gpus}
        about = {"expires_at": expires_at, "context_length": served_model.context_tokens}
        entries.append(_entry(served_model, served_model.name) | memory | about)
    return json_response({"models": entries})


class _Named(Struct):
    model: Any = ""
    name: Any = ""
    stream: bool = True


def _pull(asked: RequestContext) -> Response:
    """Clients pull a model to make sure that it is there."""
    body = decode_body(asked.body, _Named)
    if not asked.service.catalog.has_model(body.model or body.name):
        message = f"This server fetches no model for a client. {_BY_THE_OPERATOR}"
        raise ApiError(501, message, "not_offered")
    kind = "application/x-ndjson" if body.stream else "application/json"
    return Response(b'{"status":"success"}\n', media_type=kind)


def _template(served_model: ServedModel) -> str:
    """Clients such as Continue take `.Suffix` in it to mean that the model can infill."""
    template = served_model.codec.card.template
    return f"{template}{_INFILL_NOTE}" if "insert" in _capabilities(served_model) else template


def _parameter_lines(served_model: ServedModel) -> list[str]:
    card = served_model.codec.card
    usual = served_model.codec.default_sampling
    always = ("temperature", "top_k", "top_p", "min_p")
    plain = SamplingParams()
    values = {"num_ctx": served_model.context_tokens, "num_predict": card.default_max_tokens}
    for name in SamplingDefaults.__struct_fields__:
        field = "repeat_window" if name == "repeat_last_n" else name
        if name in always or getattr(usual, field, None) != getattr(plain, field, None):
            values[name] = getattr(usual, field)
    pairs = [*values.items(), *(("stop", json.dumps(text)) for text in usual.stop)]
    return [f"{name} {value}" for name, value in pairs if not isinstance(value, tuple | None)]


def _show(asked: RequestContext) -> Response:
    body = decode_body(asked.body, _Named)
    served_model = asked.service.catalog.find(body.model or body.name, None)
    card = served_model.codec.card
    return json_response(
        {
            "modelfile": f"FROM {card.file or served_model.name}\n",
            "parameters": "\n".join(_parameter_lines(served_model)),
            "template": _template(served_model),
            "system": card.default_system_prompt,
            "messages": card.preset_messages,
            "details": _details(served_model),
            "model_info": {
                "general.architecture": card.architecture,
                "general.basename": served_model.name,
                f"{card.architecture}.context_length": served_model.context_tokens,
                f"{card.architecture}.embedding_length": card.dimensions,
            },
            "capabilities": _capabilities(served_model),
            "modified_at": timestamp(card.modified_at),
        }
    )


def _version(asked: RequestContext) -> Response:
    return json_response({"version": _API_VERSION, "inferqueue": version("inferqueue")})


def _not_offered(path: str, instead: str) -> Endpoint:
    def handle(asked: RequestContext) -> Response:
        raise ApiError(501, instead, "not_offered")

    return Endpoint("DELETE" if path == "delete" else "POST", f"/api/{path}", handle, light=True)


def _refuse(error: ApiError, _: Headers) -> Response:
    return json_response(
        error_body(error), 503 if error.overloaded else error.status, error.headers
    )


OLLAMA = Dialect(
    claims=lambda path, _: path.startswith("/api/"),
    endpoints=lambda: [
        Endpoint("POST", "/api/chat", with_keep_alive(chat_and_generate.chat)),
        Endpoint("POST", "/api/generate", with_keep_alive(chat_and_generate.generate)),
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
