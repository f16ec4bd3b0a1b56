"""Lists Ollama's routes, and handles those that describe models, such as /api/tags and /api/ps."""

from __future__ import annotations

import hashlib
import json
import time
from importlib.metadata import version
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
from iq_console.api.dialects.logprobs_and_timings import iso_timestamp
from iq_console.api.dialects.ollama.chat_and_generate import create_chat, create_generation
from iq_console.api.dialects.ollama.embedding import embed, legacy_embed
from iq_console.api.dialects.ollama.keep_alive import with_keep_alive
from iq_console.api.dialects.ollama.ndjson_response import error_response
from iq_console.api.errors import ApiError
from iq_console.api.forwarding.descriptions import read_ollama_entries
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.http.json_encoding import Json, json_response
from scheduler.backends.interface import ModelCard
from scheduler.core.events import HOST
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.serving.registry.catalog import ServedModel, normalize_model_name
from scheduler.task import SamplingParams

# Clients choose their features by Ollama's version, and this one has all that is served here.
_OLLAMA_VERSION = "0.13.4"
# Ollama's CLI shows an expiry this far in the future as "Forever".
_NEVER_EXPIRES = "2318-01-01T00:00:00Z"
# Clients such as Continue take `.Suffix` in a template to mean that the model can infill.
_INFILL_COMMENT = "{# With a `suffix`, it fills in between {{ .Prompt }} and {{ .Suffix }}. #}"
# /api/show lists these sampling parameters even when they have their usual values.
_ALWAYS_SHOWN_PARAMETERS = ("temperature", "top_k", "top_p", "min_p")
_HOW_TO_ADD_A_MODEL = (
    "Its operator adds one: by `iq-console pull` and `--model`, or by `ollama pull` or "
    "`ollama create` on the Ollama that `--ollama-store` or `--upstream` names."
)
_NO_ACCOUNTS = (
    "This server has no ollama.com account. To sign in or to push, point OLLAMA_HOST at Ollama."
)
_HOW_TO_SEND_A_KEY = (
    "This server needs a valid API key. End OLLAMA_HOST with /key/ and your key, as in "
    "https://HOST:PORT/key/iq-... If it does already, ask the operator for a new key."
)
# These routes answer 501, with this advice.
_UNSUPPORTED_ROUTES = {
    "create": f"This server creates no models. {_HOW_TO_ADD_A_MODEL}",
    "blobs/{digest}": f"This server takes no uploads. {_HOW_TO_ADD_A_MODEL}",
    "copy": "This server copies no models. Its operator can give one more `aliases` in the config.",
    "delete": "This server deletes no models. Ask its operator. `ollama stop` unloads one.",
    "push": _NO_ACCOUNTS,
    "me": _NO_ACCOUNTS,
    "signout": _NO_ACCOUNTS,
}


class _ModelNameBody(Struct):
    model: Any = ""
    name: Any = ""  # This is the older name of `model`.
    stream: bool = True


async def _list_models(ctx: RequestContext) -> Response:
    """Handles GET /api/tags, which lists each model once under its name and once for each alias."""
    upstreams_own = await read_ollama_entries(ctx, "/api/tags")
    entries: dict[str, Json] = {}
    for served_model in ctx.catalog.models:
        for name in (served_model.name, *served_model.settings.aliases):
            if name != "*":
                entry = upstreams_own.get(served_model.name) or _list_entry(served_model, name)
                entries.setdefault(normalize_model_name(name), entry | _names(name))
    waiting = [_file_entry(model.card, model.settings.name) for model in ctx.catalog.waiting]
    return json_response({"models": [*entries.values(), *waiting]})


async def _list_loaded_models(ctx: RequestContext) -> Response:
    """Handles GET /api/ps, which lists the loaded models with their memory and their expiry."""
    service = ctx.service
    first_model = service.bus.header.model
    now = service.bus.now()
    loaded = {
        instance.model: instance
        for instance in service.model_instances()
        if instance.state == "loaded"
    }
    upstreams_own = await read_ollama_entries(ctx, "/api/ps")
    entries = [entry | _names(name) for name, entry in upstreams_own.items() if entry]
    for served_model in ctx.catalog.models:
        instance = loaded.get(served_model.name)
        if instance is None or served_model.name in upstreams_own:
            continue
        settings = instance.settings

        # Memory is known by device only for the server's first model. Any other is assumed to be
        # wholly on the GPU if the first uses one.
        if served_model.name == first_model.name:
            by_device = {
                use.place: use.weights_bytes + use.pool_bytes + use.buffer_bytes
                for use in first_model.memory
            }
            total_bytes = sum(by_device.values())
            gpu_bytes = total_bytes - by_device.get(HOST, 0)
        else:
            total_bytes = settings.size_bytes
            gpu_bytes = total_bytes if first_model.gpu_layers else 0

        expires_at = _NEVER_EXPIRES
        if settings.keep_alive_s is not None and not settings.pinned:
            remaining_s = min(instance.last_used_s + settings.keep_alive_s - now, 1e9)
            expires_at = iso_timestamp(time.time() + remaining_s)

        entry = _list_entry(served_model, served_model.name)
        entry["size"] = total_bytes
        entry["size_vram"] = gpu_bytes
        entry["expires_at"] = expires_at
        entry["context_length"] = served_model.context_tokens
        entries.append(entry)
    return json_response({"models": entries})


def _show_model(ctx: RequestContext) -> Response:
    """Handles POST /api/show, which describes a model's template, defaults and capabilities."""
    body = decode_body(ctx.body, _ModelNameBody)
    served_model = ctx.catalog.find(body.model or body.name, None)
    card = served_model.codec.card
    capabilities = _capabilities(served_model)
    template = card.template + _INFILL_COMMENT if "insert" in capabilities else card.template
    return json_response(
        {
            "modelfile": f"FROM {card.file or served_model.name}\n",
            "parameters": _modelfile_parameters(served_model),
            "template": template,
            "system": card.default_system_prompt,
            "messages": card.preset_messages,
            "details": _details(card),
            "model_info": {
                "general.architecture": card.architecture,
                "general.basename": served_model.name,
                f"{card.architecture}.context_length": served_model.context_tokens,
                f"{card.architecture}.embedding_length": card.dimensions,
            },
            "capabilities": capabilities,
            "modified_at": iso_timestamp(card.modified_at),
        }
    )


def _pull_model(ctx: RequestContext) -> Response:
    """Reports success for a model that is served. Clients pull a model to check that it exists."""
    body = decode_body(ctx.body, _ModelNameBody)
    catalog = ctx.catalog
    name = body.model or body.name
    if not (catalog.lists(name) or ctx.allowed_models):
        message = (
            f"There is no model {str(name)[:80]!r} here, and this server fetches none for a "
            f"client. `ollama list` shows those that you can use. {_HOW_TO_ADD_A_MODEL}"
        )
        raise ApiError(404, message, "model_not_found")
    catalog.find(name, None, exact=True)  # This raises if the sender cannot use the model.
    media_type = "application/x-ndjson" if body.stream else "application/json"
    return Response(b'{"status":"success"}\n', media_type=media_type)


def _get_version(ctx: RequestContext) -> Response:
    return json_response({"version": _OLLAMA_VERSION, "inferqueue": version("inferqueue")})


def _list_entry(served_model: ServedModel, name: str) -> Json:
    return _file_entry(served_model.codec.card, name) | {
        "capabilities": _capabilities(served_model)
    }


def _names(name: str) -> Json:
    # Ollama lists every name with a tag, and its clients look a model up in that form.
    has_tag = ":" in name.rpartition("/")[2]
    tagged_name = name if has_tag else f"{name}:latest"
    return {"name": tagged_name, "model": tagged_name}


def _file_entry(card: ModelCard, name: str) -> Json:
    # This is enough to tell one file from another. Hashing the weights would take minutes.
    digest = hashlib.sha256(repr((card.file, card.size_bytes, card.modified_at)).encode())
    return _names(name) | {
        "modified_at": iso_timestamp(card.modified_at),
        "size": card.size_bytes,
        "digest": digest.hexdigest(),
        "details": _details(card),
    }


def _details(card: ModelCard) -> Json:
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
    capabilities = ["completion", "tools"]
    if codec.chat.supports_reasoning:
        capabilities.append("thinking")
    if codec.fim:
        capabilities.append("insert")
    if codec.supports_images:
        capabilities.append("vision")
    return capabilities


def _modelfile_parameters(served_model: ServedModel) -> str:
    """Returns a model's context size and sampling defaults, one "name value" on each line."""
    model_defaults = served_model.codec.default_sampling
    global_defaults = SamplingParams()
    values = {
        "num_ctx": served_model.context_tokens,
        "num_predict": served_model.codec.card.default_max_tokens,
    }
    for name in SamplingDefaults.__struct_fields__:
        field = "repeat_window" if name == "repeat_last_n" else name
        value = getattr(model_defaults, field, None)
        if name in _ALWAYS_SHOWN_PARAMETERS or value != getattr(global_defaults, field, None):
            values[name] = value
    lines = [
        f"{name} {value}" for name, value in values.items() if not isinstance(value, tuple | None)
    ]
    lines += [f"stop {json.dumps(stop)}" for stop in model_defaults.stop]
    return "\n".join(lines)


def _unsupported_endpoint(route: str, advice: str) -> Endpoint:
    def handler(ctx: RequestContext) -> Response:
        raise ApiError(501, advice, "not_offered")

    method = "DELETE" if route == "delete" else "POST"
    return Endpoint(method, f"/api/{route}", handler, lightweight=True)


def is_ollama_command(headers: Headers) -> bool:
    """Whether a request is from the `ollama` command, or another user of Ollama's Go client."""
    return headers.get("user-agent", "").startswith("ollama/")


def _error_for_client(error: ApiError, request_headers: Headers) -> Response:
    """Formats an error, with 403 in place of 401 for the `ollama` command.

    On a 401, `ollama run` drops the message, says to sign in to Ollama's cloud, and exits with 0.
    """
    if error.status == 401 and is_ollama_command(request_headers):
        message = _HOW_TO_SEND_A_KEY if error.code == "invalid_api_key" else str(error)
        error = ApiError(403, message, error.code, headers=error.headers)
    return error_response(error, request_headers)


OLLAMA = Dialect(
    matches=lambda path, headers: path.startswith("/api/"),
    make_endpoints=lambda: [
        Endpoint("POST", "/api/chat", with_keep_alive(create_chat)),
        Endpoint("POST", "/api/generate", with_keep_alive(create_generation)),
        Endpoint("POST", "/api/embed", with_keep_alive(embed)),
        Endpoint("POST", "/api/embeddings", with_keep_alive(legacy_embed)),
        Endpoint("POST", "/api/show", _show_model),
        Endpoint("POST", "/api/pull", _pull_model),
        Endpoint("GET", "/api/tags", _list_models, lightweight=True),
        Endpoint("GET", "/api/ps", _list_loaded_models, lightweight=True),
        Endpoint("GET", "/api/version", _get_version, lightweight=True),
        *(_unsupported_endpoint(route, advice) for route, advice in _UNSUPPORTED_ROUTES.items()),
    ],
    credential_readers=(read_bearer_token, read_x_api_key, read_basic_auth),
    error_response=_error_for_client,
    unknown_route_hint=(
        "Of Ollama's, there are chat, generate, embed, show, pull, tags, ps and version."
    ),
)
