"""Converts the text of a tool call's argument to JSON of a type that the tool's schema allows.

Many models write arguments without quotes, so the text 90210 may be a number or a string.
"""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Collection
from typing import NamedTuple

from scheduler.models.chat.json_schema.resolver import JSON_TYPE_NAMES, type_is_allowed

# The JSON for each constant of JSON and of Python.
_CONSTANTS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_LONGEST_CONSTANT = max(map(len, _CONSTANTS))
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


class _Literal(NamedTuple):
    """A value other than a string, converted to JSON, with JSON Schema's name for its type."""

    json: str
    type_name: str


def json_string(text: str) -> str:
    """Returns text as a quoted JSON string, in which non-ASCII characters are not escaped."""
    return json.dumps(text, ensure_ascii=False)


def coerce_to_json(text: str, types: set[str], enum_strings: Collection[str] = ()) -> str:
    """Returns the JSON for an unquoted value, given the types that its schema allows.

    The result is a string if the schema lists the text in an `enum`, if the text is not a literal,
    or if the schema allows a string but not the literal's type.
    """
    if text in enum_strings:
        return json_string(text)
    literal = _parse_literal(text.strip())
    if "string" in types:
        if literal is None or not type_is_allowed(literal.type_name, types):
            return json_string(text)
    elif literal is None:
        literal = _parse_literal(text.strip().lower())  # A model may write "TRUE".
    return literal.json if literal else json_string(text)


def is_surely_string(prefix: str, types: set[str]) -> bool:
    """Returns whether an unquoted argument that begins with `prefix` can only be a string.

    If so, it can be streamed to the client before it is complete.
    """
    if "string" not in types:
        return False
    if len(types) == 1:
        return True
    prefix = prefix.strip()
    if len(prefix) <= _LONGEST_CONSTANT:
        return False
    if prefix[0] in "[{":
        return not types & {"array", "object"}
    return prefix[0] not in "-0123456789" or not types & {"integer", "number"}


def _parse_literal(text: str) -> _Literal | None:
    """Parses a constant, number, list or object in JSON's or Python's syntax, but not a string."""
    constant = _CONSTANTS.get(text)
    if constant:
        return _Literal(constant, "null" if constant == "null" else "boolean")
    number = _NUMBER.fullmatch(text)
    if number:
        return _Literal(text, "number" if any(number.groups()) else "integer")
    if not text.startswith(("[", "{")):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(text)
            as_json = json.dumps(value, ensure_ascii=False, allow_nan=False)
            without_surrogates = as_json.encode(errors="replace").decode()
            return _Literal(without_surrogates, JSON_TYPE_NAMES[type(value)])
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            continue
    return None
