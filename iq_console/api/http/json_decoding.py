"""Decodes a request's JSON body into a msgspec Struct, and turns any fault into a 400 error."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct

from iq_console.api.errors import ApiError, unsupported_parameter
from scheduler.errors import ContextLengthError

# Code that recurses over a body, such as a chat template, is safe up to this depth of nesting.
MAX_DEPTH = 64
# These three limits bound the work that one request can cause.
MAX_MESSAGES = 20_000
MAX_TOOLS = 512
MAX_ANSWERS = 16
# Real text never averages this many characters a token, so a longer prompt cannot fit.
_MAX_CHARS_PER_TOKEN = 16
# A prompt up to this size is always tokenized, so that its error can give the exact count.
_ALWAYS_TOKENIZED_CHARS = 500_000
_UTF8_BOM = b"\xef\xbb\xbf"
# This matches an escaped surrogate that lacks its partner. Group 1 matches the escapes that must be
# kept: a backslash, and a whole pair.
_LONE_SURROGATE = re.compile(
    rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)

Body = TypeVar("Body", bound=Struct)
# An empty list is accepted as an object, because PHP encodes {} as [].
JsonObject = dict[str, Any] | Annotated[list[Any], Meta(max_length=0)]


class UnsupportedField(NamedTuple):
    """The rule for a request field that this server lacks: any value with an effect gets a 400.

    A body's Struct lists its rules by field name, in a class attribute `unsupported_fields`.
    """

    advice: str
    # These values are accepted, as are null, false and anything empty.
    neutral_values: tuple[object, ...] = (0,)

    def rejects(self, value: object) -> bool:
        return value is not False and value not in (None, "", [], {}, *self.neutral_values)


def decode_body(
    body: bytearray, struct: type[Body], unsupported: Mapping[str, str] | None = None
) -> Body:
    """Decodes a request's JSON body into the msgspec type `struct`, or raises a 400.

    `unsupported` maps field names to advice. A request that sets one of those fields gets a 400
    that quotes the advice.
    """
    fields = _decode_or_refuse(body, dict[str, Any])
    if _is_too_deep(fields):
        raise _too_deep_error()
    for name, advice in (unsupported or {}).items():
        if fields.get(name):
            raise unsupported_parameter(name, advice)
    return convert_fields(fields, struct)


def split_body(body: bytearray) -> dict[str, bytes]:
    """Returns the JSON of each top-level field of a request's body, or raises a 400."""
    fields = _decode_or_refuse(body, dict[str, msgspec.Raw])
    return {name: bytes(value) for name, value in fields.items()}


def _decode_or_refuse(body: bytearray, shape: type[dict[str, Any]]) -> dict[str, Any]:
    try:
        return decode_json_object(body.removeprefix(_UTF8_BOM), shape)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not a JSON object: {error}.", "invalid_json") from None
    except RecursionError:
        raise _too_deep_error() from None


def decode_json_object(
    data: bytes | bytearray, shape: type[dict[str, Any]] = dict[str, Any]
) -> dict[str, Any]:
    """Decodes a JSON object, replacing each lone surrogate with U+FFFD.

    JavaScript clients send a lone surrogate when they cut a string in the middle of an emoji.
    """
    decoder: msgspec.json.Decoder[dict[str, Any]] = msgspec.json.Decoder(shape)
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        return decoder.decode(_LONE_SURROGATE.sub(lambda match: match[1] or rb"\ufffd", data))


def convert_fields(value: Any, struct: type[Body], param: str | None = None) -> Body:
    """Validates decoded JSON as the msgspec type `struct`, or raises a 400.

    A top-level field that is null takes its default. The error blames the request field `param` if
    that is given, and otherwise the field that msgspec names.
    """
    if isinstance(value, dict):
        value = {name: _int_if_whole(item) for name, item in value.items() if item is not None}
        for name, rule in getattr(struct, "unsupported_fields", {}).items():
            if name in value and rule.rejects(value[name]):
                raise unsupported_parameter(name, rule.advice)
    try:
        return msgspec.convert(value, struct, str_keys=True)
    except msgspec.ValidationError as error:
        problem = str(error)
        field = re.search(r"`\$\.(\w+)", problem) or re.search(r"field `(\w+)`", problem)
        if not param:
            param = field[1] if field else None
        message = f"Invalid `{param}`: {problem[:300]}."
        raise ApiError(400, message, "invalid_value", param) from None


def reject_if_far_too_long(chars: int, context_tokens: int, param: str) -> None:
    """Raises ContextLengthError for a prompt that has too many characters to fit the context.

    This saves the seconds that tokenizing megabytes of text would take.
    """
    if chars > max(_ALWAYS_TOKENIZED_CHARS, _MAX_CHARS_PER_TOKEN * context_tokens):
        raise ContextLengthError(chars // 4, context_tokens, param, exact=False)


def _is_too_deep(fields: dict[str, Any]) -> bool:
    """Whether non-empty objects and lists nest more than `MAX_DEPTH` levels deep."""
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        next_level = []
        for node in level:
            children = node.values() if isinstance(node, dict) else node
            next_level += [child for child in children if child and isinstance(child, dict | list)]
        level = next_level
    return bool(level)


def _too_deep_error() -> ApiError:
    return ApiError(400, f"The body nests over {MAX_DEPTH} levels deep.", "invalid_json")


def _int_if_whole(value: Any) -> Any:
    """Converts a float such as 40.0 to an int, since some languages write all numbers that way."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value
