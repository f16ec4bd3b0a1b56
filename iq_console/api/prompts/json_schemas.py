"""Checks a client's schemas, and says what the prompt must tell of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from iq_console.api.errors import ApiError
from iq_console.api.http.json_decoding import JsonObject
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.json_schema.simplify import normalize_schema, simplify_for_grammar

MAX_SCHEMA_CHARS = 64 << 10


def _objects(schema: JsonObject) -> Iterator[Schema]:
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, dict):
            yield node
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def checked_schema(schema: JsonObject, param: str) -> Schema:
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARS:
        message = f"A schema in `{param}` is over {MAX_SCHEMA_CHARS >> 10} KiB."
        raise ApiError(400, message, "invalid_schema", param)
    for node in _objects(schema):
        references = (node.get(key) for key in ("$ref", "$dynamicRef", "$recursiveRef"))
        if any(isinstance(ref, str) and not ref.startswith("#") for ref in references):
            message = f"A `$ref` in `{param}` points outside its schema. Inline it."
            raise ApiError(400, message, "invalid_schema", param)
    plain: Schema = normalize_schema(schema)
    return plain


def schema_instruction(schema: Schema) -> str:
    """What the prompt must say of a response schema. It is empty if a grammar conveys it all."""
    described = any(isinstance(node.get("description"), str) for node in _objects(schema))
    if not described and simplify_for_grammar(schema, strict=False) == simplify_for_grammar(
        schema, strict=True
    ):
        return ""
    return f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
