"""Validates a tool call against its strict JSON schema, when no grammar constrained the call.

Validation uses the `jsonschema` package, but never Python's `re`, in which a client's pattern could
backtrack for ever while it holds the GIL. Each keyword that matches patterns is either replaced by
one that uses llguidance, or rejected when the request arrives. Both packages are imported on first
use, because they are slow to import.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from iq_console.api.errors import ApiError
from scheduler.models.chat.json_schema.resolver import Schema, properties
from scheduler.models.chat.json_schema.simplify import (
    is_supported_pattern,
    schema_patterns,
    string_grammar,
)


def reject_if_uncheckable(tool_name: str, schema: Schema) -> None:
    """Raises a 400 if a strict tool's schema has a feature that cannot be validated safely."""
    text = json.dumps(schema)
    if '"patternProperties"' in text and '"unevaluatedProperties"' in text:
        raise _uncheckable_error(tool_name, "`unevaluatedProperties` beside `patternProperties`")
    for pattern in schema_patterns(schema):
        if not is_supported_pattern(pattern):
            feature = f"the pattern {pattern[:80]!r}, which is not a plain regular expression,"
            raise _uncheckable_error(tool_name, feature)


def _uncheckable_error(tool_name: str, feature: str) -> ApiError:
    advice = "Change it, or leave `strict` out."
    message = f"In the tool {tool_name}, {feature} cannot be enforced. {advice}"
    return ApiError(400, message, "invalid_schema", "tools")


def find_violation(arguments: str, schema: Schema) -> str | None:
    """Describes how a tool call's arguments break their schema, or returns None if they are valid.

    The schema must have passed `reject_if_uncheckable`.
    """
    from referencing import Registry

    try:
        value = json.loads(arguments)
    except ValueError:
        return "its arguments are not JSON"
    try:
        # A `$schema` keyword would make jsonschema switch back to its own validator.
        safe_schema = json.loads(json.dumps(schema).replace('"$schema":', '"$comment":'))
        # An empty registry keeps jsonschema from fetching a remote `$ref`.
        validator = _validator_class()(safe_schema, registry=Registry())
        error = next(validator.iter_errors(value), None)
    except Exception as problem:  # The schema comes from a client, and may be anything.
        return f"its schema cannot be applied ({type(problem).__name__})"
    return None if error is None else str(error.message)[:200]


@cache
def _validator_class() -> Any:
    """Builds a validator for JSON Schema draft 2020-12 that matches patterns with llguidance.

    It also accepts draft 7's `dependencies` and tuple `items`, which many generators still write.
    """
    from jsonschema import Draft7Validator, Draft202012Validator, validators

    draft_7 = Draft7Validator.VALIDATORS
    draft_2020 = Draft202012Validator.VALIDATORS

    def items_errors(validator: Any, items: Any, value: Any, schema: Schema) -> Any:
        draft = draft_7 if isinstance(items, list) else draft_2020
        return draft["items"](validator, items, value, schema)

    keywords = {
        "pattern": partial(_string_errors, "pattern"),
        "format": partial(_string_errors, "format"),
        "patternProperties": _pattern_properties_errors,
        "additionalProperties": _additional_properties_errors,
        "items": items_errors,
        "additionalItems": draft_7["additionalItems"],
        "dependencies": draft_7["dependencies"],
    }
    return validators.extend(Draft202012Validator, keywords)


def _string_matches(keyword: str, rule: str, value: str) -> bool:
    """Whether a string satisfies a schema's `pattern` or `format`, as llguidance matches it."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), string_grammar(keyword, rule), log_level=0)
    encoded = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    matcher.consume_tokens(list(encoded.encode()))
    error = matcher.get_error()
    if error and "doesn't satisfy" not in error:
        raise ValueError(error)  # The rule is at fault, and not the value.
    return not error


def _string_errors(
    keyword: str, validator: Any, rule: Any, value: Any, schema: Schema
) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _string_matches(keyword, str(rule), value):
        yield ValidationError(f"{value[:80]!r} does not match the {keyword} {rule!r}")


def _pattern_properties_errors(
    validator: Any, subschemas: Any, value: Any, schema: Schema
) -> Iterator[Exception]:
    if not isinstance(value, dict):
        return
    for key in value:
        for pattern, subschema in subschemas.items():
            if _string_matches("pattern", pattern, key):
                yield from validator.descend(value[key], subschema, path=key)


def _additional_properties_errors(
    validator: Any, subschema: Any, value: Any, schema: Schema
) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if not isinstance(value, dict):
        return
    patterns = schema.get("patternProperties", ())
    for key in value:
        if key in properties(schema):
            continue
        if any(_string_matches("pattern", pattern, key) for pattern in patterns):
            continue
        if subschema is False:
            yield ValidationError(f"the property {key[:80]!r} is not allowed")
        else:
            yield from validator.descend(value[key], subschema, path=key)
