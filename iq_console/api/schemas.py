"""Checks a client's schemas, and the model's calls against those that are strict."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from iq_console.api.bodies import JsonObject
from iq_console.api.errors import ApiError
from scheduler.models.chat.easing import for_grammar, normalized, pattern_grammar
from scheduler.models.chat.schemas import Schema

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
    plain: Schema = normalized(schema)
    return plain


def schema_instruction(schema: Schema) -> str:
    """What the prompt must say of a response schema. It is empty if a grammar conveys it all."""
    described = any(isinstance(node.get("description"), str) for node in _objects(schema))
    if not described and for_grammar(schema, strict=False) == for_grammar(schema, strict=True):
        return ""
    return f"Answer in JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"


def _pattern_errors(_: Any, pattern: Any, value: Any, __: Any) -> Iterator[Exception]:
    """Check by a grammar, since in Python a client's expression could hold the GIL for ever."""
    from jsonschema import ValidationError
    from llguidance import LLMatcher, LLTokenizer

    if not isinstance(value, str):
        return
    matcher = LLMatcher(LLTokenizer("byte"), pattern_grammar(str(pattern)), log_level=0)
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    matcher.consume_tokens(list(text.encode()))
    if "doesn't satisfy" in matcher.get_error():  # Any other error is the pattern's own.
        yield ValidationError(f"{value[:80]!r} does not match {pattern!r}")


def violation(arguments: str, schema: Schema) -> str | None:
    """Say how a call breaks its schema. A pattern that no grammar can hold is not checked."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    try:
        value = json.loads(arguments)
    except ValueError:
        return "its arguments are not JSON"
    validator = validators.extend(Draft202012Validator, {"pattern": _pattern_errors})
    text = json.dumps(schema)
    if '"patternProperties"' in text:  # several keywords would run those
        return None
    try:
        plain = json.loads(text.replace('"$schema":', '"$comment":'))
        error = next(validator(plain, registry=Registry()).iter_errors(value), None)
    except Exception as problem:  # the schema is the client's, and may be anything
        return f"its schema cannot be applied ({type(problem).__name__})"
    return None if error is None else str(error.message)[:200]
