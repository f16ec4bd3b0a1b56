"""Decodes a request's JSON, within the limits on what it may hold."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from iq_console.api.errors import ApiError, unsupported
from scheduler.errors import ContextLengthError

MAX_DEPTH = 64
MAX_MESSAGES = 20_000
MAX_TOOLS = 512
MAX_ANSWERS = 16
_CHARS_A_TOKEN_AT_MOST = 16
_ALWAYS_TOKENIZED = 500_000

Body = TypeVar("Body", bound=Struct)
JsonObject = dict[str, Any] | Annotated[list[Any], Meta(max_length=0)]  # PHP writes {} as [].

_HALF_A_PAIR = re.compile(
    rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)


class UnsupportedField(NamedTuple):
    """Why a field cannot be obeyed. A body's type may list these by name, as its `refusals`."""

    advice: str
    neutral: tuple[object, ...] = (0,)  # These ask for nothing, like false and anything empty.

    def applies_to(self, value: object) -> bool:
        return value is not False and value not in (None, "", [], {}, *self.neutral)


def reject_if_far_too_long(chars: int, context: int, param: str) -> None:
    """Tokenizing megabytes only to refuse them would take seconds."""
    if chars > max(_ALWAYS_TOKENIZED, _CHARS_A_TOKEN_AT_MOST * context):
        raise ContextLengthError(chars // 4, context, param, exact=False)


def decode_json_object(data: bytes | bytearray) -> dict[str, Any]:
    """Half an emoji, as JavaScript leaves where it cuts a string, becomes U+FFFD."""
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        mended = _HALF_A_PAIR.sub(lambda found: found[1] or rb"\ufffd", data)
        return msgspec.json.decode(mended, type=dict[str, Any])


def decode_body(
    body: bytearray, kind: type[Body], refused: Mapping[str, str] | None = None
) -> Body:
    """Null stands for a field's default. `refused` has the fields that cannot be obeyed."""
    too_deep = ApiError(400, f"The body nests over {MAX_DEPTH} levels deep.", "invalid_json")
    try:
        fields = decode_json_object(body.removeprefix(b"\xef\xbb\xbf"))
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
    for name, why in (refused or {}).items():
        if fields.get(name):
            raise unsupported(name, why)
    return convert_fields(fields, kind)


def _whole(value: Any) -> Any:
    """Some languages write every number with a point."""
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        else value
    )


def convert_fields(value: Any, kind: type[Body], param: str | None = None) -> Body:
    if isinstance(value, dict):
        value = {name: _whole(item) for name, item in value.items() if item is not None}
        for name, refusal in getattr(kind, "refusals", {}).items():
            if name in value and refusal.applies_to(value[name]):
                raise unsupported(name, refusal.advice)
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        param = param or (named[1] if named else None)
        raise ApiError(
            400, f"Invalid `{param}`: {str(error)[:300]}.", "invalid_value", param
        ) from None
