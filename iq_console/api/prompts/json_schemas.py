"""Validates the JSON schemas that clients send, and describes a response schema to the model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from iq_console.api.errors import ApiError
from iq_console.api.http.json_decoding import JsonObject
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.json_schema.simplify import normalize_schema, simplify_for_grammar

# This bounds the time that compiling a schema into a grammar takes.
MAX_SCHEMA_CHARS = 64 << 10
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")


def validate_schema(schema: JsonObject, param: str) -> Schema:
    """Normalizes a client's JSON schema, or raises a 400 for a huge one or a remote `$ref`."""
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARS:
        message = f"A schema in `{param}` is over {MAX_SCHEMA_CHARS >> 10} KiB."
        raise ApiError(400, message, "invalid_schema", param)
    for node in _nested_objects(schema):
        for keyword in _REFERENCE_KEYWORDS:
            reference = node.get(keyword)
            if isinstance(reference, str) and not reference.startswith("#"):
                message = f"A `$ref` in `{param}` points outside its schema. Inline it."
                raise ApiError(400, message, "invalid_schema", param)
    normalized: Schema = normalize_schema(schema)
    return normalized


def schema_instruction(schema: Schema) -> str:
    """Returns a system message that shows the model its response schema, or "" if none is needed.

    A message is needed if the schema has descriptions, or rules that a grammar cannot enforce.
    """
    nodes = _nested_objects(schema)
    has_descriptions = any(isinstance(node.get("description"), str) for node in nodes)
    if not has_descriptions:
        relaxed = simplify_for_grammar(schema, strict=False)
        if relaxed == simplify_for_grammar(schema, strict=True):
            return ""
    return f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"


def _nested_objects(schema: JsonObject) -> Iterator[Schema]:
    """Yields every JSON object in a schema, at any depth, starting with the schema itself."""
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node
