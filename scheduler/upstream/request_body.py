"""Edits the few fields of a forwarded request that are InferQueue's to set.

A body is held as the JSON of each top-level field, so all other fields go on byte for byte, and no
name can appear twice. The API applies `normalize_names` first, and all that follows relies on it.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from scheduler.errors import InferQueueError, RequestError
from scheduler.task import Caller, ForwardedRequest
from scheduler.upstream.routes import Route, find_route
from scheduler.upstream.server_info import UpstreamKind, has_cache_salt

Fields = Mapping[str, bytes]

# The fields that make up a prompt, in the order in which templates usually place them.
PROMPT_NAMES = (
    *("tools", "system", "instructions", "context", "input_extra", "input_prefix", "input_suffix"),
    *("query", "documents", "texts", "messages", "input", "input_ids", "prompt", "content"),
    *("suffix", "images", "template"),
)
# With these a client could jump the upstream's queue, take over another's slot or request id, or
# have the upstream fetch a KV cache from elsewhere. An answer is the same without them.
_REMOVED = (
    *("priority", "id_slot", "rid", "request_id", "kv_transfer_params", "ec_transfer_params"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
)
_SEND_IT_ALL = "Send the whole conversation with each request."
# These reach another model, or state that the upstream keeps for all tenants alike. An answer
# would be wrong without them, so the request is refused.
_REFUSED = {"lora_path": "Name the adapter in `model`.", "session_params": _SEND_IT_ALL}
_REFUSED_IN_RESPONSES = {
    "previous_response_id": _SEND_IT_ALL,
    "conversation": _SEND_IT_ALL,
    "background": "Keep the connection open until the answer has come.",
}
_SALT_NAMES = ("cache_salt", "extra_key")
# vLLM caches an image under the "uuid" that a client gives it, whatever the request's salt. This
# matches the name, however JSON spells it, and then a string's first quote or a whole number.
_MEDIA_ID = re.compile(
    rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"\s*:\s*(?:"|(-?\d[\d.eE+-]*))'
)
# Go's decoder, which Ollama uses, would take "Model" or "MAX_TOKENS" for one of these.
_READ_NAMES = {
    *("model", "stream", "stream_options", "options", "n", "max_tokens", "max_output_tokens"),
    *("max_completion_tokens", *PROMPT_NAMES, *_REMOVED, *_REFUSED, *_SALT_NAMES),
}
# llama-server's own routes tell how an answer ended in these, unless `response_fields` omits them.
_COUNT_NAMES = ("index", "stop", "stop_type", "tokens_predicted", "tokens_evaluated", "timings")


def normalize_names(fields: Fields) -> dict[str, bytes]:
    """Returns the fields with one spelling, in lower case, of each name that we read or set."""
    normalized = {}
    for name, value in fields.items():
        folded = name.casefold()
        if folded not in _READ_NAMES:
            normalized[name] = value
        elif folded == name or folded not in fields:
            normalized[folded] = value
    return normalized


def read_field(fields: Fields, name: str) -> Any:
    """Returns a field's value, None if it is absent, or its JSON if that cannot be decoded."""
    text = str(fields.get(name, b"null"), errors="replace")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text


def read_object(fields: Fields, name: str) -> dict[str, bytes]:
    """Returns the JSON of each field of a nested object. Any other value has no fields."""
    try:
        nested = msgspec.json.decode(fields.get(name, b"{}"), type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return {}
    return {key: bytes(value) for key, value in nested.items()}


def read_flag(fields: Fields, name: str) -> bool:
    """Returns whether a field is true, in any of the spellings that vLLM and SGLang accept."""
    return str(read_field(fields, name)).lower() in ("true", "1", "1.0", "t", "yes", "y", "on")


def read_count(fields: Fields, name: str) -> int | None:
    """Returns a field's number, which vLLM and SGLang also accept as a string, if it is a count."""
    try:
        number = float(read_field(fields, name))
    except (TypeError, ValueError, OverflowError):
        return None
    return math.floor(number) if 0 <= number < 2**31 else None


def reject_unsafe_fields(route: Route, fields: Fields) -> None:
    """Raises RequestError if a request has a field that can be neither forwarded nor left out."""
    refused = _REFUSED | _REFUSED_IN_RESPONSES if route.api == "responses" else _REFUSED
    for name, advice in refused.items():
        if read_field(fields, name):
            message = f"`{name}` is not supported for a model on an upstream server. {advice}"
            raise RequestError(message, name, "unsupported_parameter")


def read_limits(route: Route, fields: Fields) -> dict[str, int | None]:
    """Returns each limit on output tokens that a request gives. One that limits nothing is None."""
    if route.api == "ollama":
        fields = read_object(fields, "options")
    names = [name for name in route.limit_names if read_field(fields, name) is not None]
    return {name: read_count(fields, name) for name in names}


def limit_tokens(route: Route, fields: Fields, max_tokens: int) -> dict[str, bytes]:
    """Returns the fields with a limit of at most `max_tokens`, under every name that is read."""
    if not route.limit_names:
        return dict(fields)
    # Ollama takes 0 for no limit. On its own routes that is also what the client means.
    for_zero = max_tokens if route.api == "ollama" else 1
    limits = {
        name: max_tokens if limit is None else min(limit or for_zero, max_tokens)
        for name, limit in read_limits(route, fields).items()
    }
    limits.setdefault(route.limit_names[0], max(limits.values(), default=max_tokens))
    edits = {name: b"%d" % limit for name, limit in limits.items()}
    if route.api == "ollama":
        edits = {"options": encode_object(read_object(fields, "options") | edits)}
    return {**fields, **edits}


def build_body(
    forwarded: ForwardedRequest, kind: UpstreamKind, model: str, caller: Caller, request_id: str
) -> bytes:
    """Returns the body to send to an upstream, whose own name for the model is `model`."""
    route = find_route(forwarded.route)
    assert route is not None
    if kind == "SGLang" and route.api == "ollama":  # It was down when the request was accepted.
        raise InferQueueError(f"SGLang's {route.path} would ignore a tenant's cache salt.")
    unsent = (*_REMOVED, *_REFUSED)  # The routes that need no queue have refused nothing.
    fields = {name: value for name, value in forwarded.fields.items() if name not in unsent}
    fields["model"] = msgspec.json.encode(model)

    if adds_usage_chunk(route, fields, kind):
        options = read_object(fields, "stream_options")
        options.pop("include_usage", None)  # Ours goes last, where it outranks other spellings.
        fields["stream_options"] = encode_object(options | {"include_usage": b"true"})
    if added_names := added_response_fields(route, fields):
        wanted = read_field(fields, "response_fields")
        fields["response_fields"] = msgspec.json.encode(wanted + added_names)

    if route.kind:
        _set_cache_salt(fields, route, kind, caller.cache_scope, request_id)
    return encode_object(fields)


def _set_cache_salt(
    fields: dict[str, bytes], route: Route, kind: UpstreamKind, scope: str | None, request_id: str
) -> None:
    """Confines a request to its tenant's part of the cache. A client's own salt subdivides that."""
    own_salts = [read_field(fields, name) or None for name in _SALT_NAMES]
    for name in _SALT_NAMES:
        fields.pop(name, None)
    if not any(own_salts) and (scope == "" or not has_cache_salt(kind)):
        return
    owner = [request_id] if scope is None else scope  # With None, it shares with no other request.
    salt = hashlib.sha256(msgspec.json.encode([owner, *own_salts])).hexdigest().encode()
    fields["cache_salt"] = b'"%s"' % salt
    if kind == "vLLM" and route.api != "anthropic":
        for name in fields.keys() & {"messages", "input", "query", "documents"}:
            fields[name] = _MEDIA_ID.sub(
                lambda id: b'"uuid":"' + salt + (id[1] + b'"' if id[1] else b""), fields[name]
            )


def adds_usage_chunk(route: Route, fields: Fields, kind: UpstreamKind) -> bool:
    """Returns whether `build_body` asks for a stream's `usage` on its own account.

    llama-server is not asked. Its `timings` have the same counts, and it would move those into the
    chunk that the client is not to get.
    """
    if route.api != "openai" or route.kind != "generates" or kind == "llama-server":
        return False
    options = read_object(fields, "stream_options")
    spellings = [name for name in options if name.casefold() == "include_usage"]
    is_asked = spellings == ["include_usage"] and read_flag(options, "include_usage")
    return read_flag(fields, "stream") and not is_asked


def added_response_fields(route: Route, fields: Fields) -> list[str]:
    """Returns the names that `build_body` adds to llama-server's `response_fields`."""
    wanted = read_field(fields, "response_fields") if route.api == "llama-server" else None
    if not wanted or not isinstance(wanted, list):
        return []
    return [name for name in _COUNT_NAMES if name not in wanted]


def encode_object(fields: Fields) -> bytes:
    return msgspec.json.encode({name: msgspec.Raw(value) for name, value in fields.items()})
