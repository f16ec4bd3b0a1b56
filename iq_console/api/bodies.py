"""Decodes a request's JSON, within the limits on what it may hold."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from iq_console.api.errors import ApiError, unsupported

MAX_DEPTH = 64
MAX_MESSAGES = 20_000
MAX_ANSWERS = 16
_CHARS_A_TOKEN_AT_MOST = 16
_ALWAYS_TOKENIZED = 500_000

Body = TypeVar("Body", bound=Struct)

# Other servers' ways to constrain an answer. Ignoring one would return what was not asked for.
_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


def refuse_if_vast(chars: int, context: int, param: str) -> None:
    """Tokenizing megabytes only to refuse them would take seconds."""
    if chars > max(_ALWAYS_TOKENIZED, _CHARS_A_TOKEN_AT_MOST * context):
        message = f"The prompt has about {chars // 4} tokens, and the context holds {context}."
        raise ApiError(400, message, "context_length_exceeded", param)


def decode(body: bytearray, kind: type[Body], refused: dict[str, str]) -> Body:
    """Null stands for a field's default. `refused` has the fields that cannot be obeyed."""
    too_deep = ApiError(400, f"The body nests over {MAX_DEPTH} levels deep.", "invalid_json")
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not a JSON object: {error}.", "invalid_json") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (
            c for node in level for c in (node.values() if isinstance(node, dict) else node)
        )
        level = [child for child in children if child and isinstance(child, dict | list)]
    if level:
        raise too_deep
    for name, why in (dict.fromkeys(_CONSTRAINTS, "use `response_format`.") | refused).items():
        if fields.get(name):
            raise unsupported(name, why)
    return convert({name: value for name, value in fields.items() if value is not None}, kind)


def convert(value: Any, kind: type[Body], param: str | None = None) -> Body:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        param = param or (named[1] if named else None)
        raise ApiError(
            400, f"Invalid `{param}`: {str(error)[:300]}.", "invalid_value", param
        ) from None
