"""Builds the grammar for a JSON answer or a forced tool call, and checks strict calls."""

from __future__ import annotations

import json
from typing import Any

from iq_console.api.errors import ApiError
from scheduler.backends.engine import Codec
from scheduler.errors import RequestError

MAX_SCHEMA_CHARS = 64 << 10
Schema = dict[str, Any]
# Free whitespace lets a small model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def check_schema(schema: Schema, param: str) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARS:
        message = f"A schema in `{param}` is over {MAX_SCHEMA_CHARS >> 10} KiB."
        raise ApiError(400, message, "invalid_schema", param)
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, dict):
            references = (node.get(key) for key in ("$ref", "$dynamicRef", "$recursiveRef"))
            if any(isinstance(ref, str) and not ref.startswith("#") for ref in references):
                message = f"A `$ref` in `{param}` points outside its schema. Inline it."
                raise ApiError(400, message, "invalid_schema", param)
        nodes += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _rule(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def compile_answer(
    codec: Codec, schema: Schema | None, calls: dict[str, Schema], param: str
) -> Any:
    """The answer is JSON of `schema`, or a call of one of `calls` as a bare JSON object."""
    # Llama 3 was taught to write "parameters" where the others write "arguments".
    key = "parameters" if "<|start_header_id|>" in codec.template else "arguments"
    choices, rules = [], []
    if schema is not None:
        choices, rules = ["answer"], [f"answer: {_rule(schema)}"]
    for i, (name, parameters) in enumerate(calls.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "{key}": ')
        choices.append(f'{opening} arguments{i} "}}"')
        rules.append(f"arguments{i}: {_rule({'type': 'object', **parameters})}")
    try:
        return codec.compile("\n".join([f"start: {' | '.join(choices)}", *rules]))
    except RequestError as error:
        raise ApiError(400, f"Invalid `{param}`. {error}", "invalid_schema", param) from None


def violation(arguments: Any, schema: Schema) -> str | None:
    """Patterns are not checked: a client's regular expression could hold the GIL for ever."""
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    validator = validators.extend(Draft202012Validator, {"pattern": lambda *_: None})
    text = json.dumps(schema)
    if '"patternProperties"' in text:  # several keywords would run those
        return None
    try:
        plain = json.loads(text.replace('"$schema":', '"$comment":'))
        error = next(validator(plain, registry=Registry()).iter_errors(arguments), None)
    except Exception as problem:  # the schema is the client's, and may be anything
        return f"its schema cannot be applied ({type(problem).__name__})"
    return None if error is None else str(error.message)[:200]
