"""Checks a call that no grammar confined against its tool's strict schema.

Patterns are matched by a grammar, since in Python a client's expression could hold the GIL for
ever. So each keyword of `jsonschema` that would run one is replaced, or refused.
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


def reject_if_uncheckable(name: str, schema: Schema) -> None:
    """Raise if `violation` could not judge the calls of this strict tool."""
    text = json.dumps(schema)
    if '"patternProperties"' in text and '"unevaluatedProperties"' in text:
        what = "`unevaluatedProperties` beside `patternProperties`"
    elif irregular := [
        pattern for pattern in schema_patterns(schema) if not is_supported_pattern(pattern)
    ]:
        what = f"the pattern {irregular[0][:80]!r}, which is not a plain regular expression,"
    else:
        return
    message = f"In the tool {name}, {what} cannot be enforced. Change it, or leave `strict` out."
    raise ApiError(400, message, "invalid_schema", "tools")


def _matches(keyword: str, rule: str, value: str) -> bool:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), string_grammar(keyword, rule), log_level=0)
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    matcher.consume_tokens(list(text.encode()))
    if (error := matcher.get_error()) and "doesn't satisfy" not in error:
        raise ValueError(error)  # The fault is the rule's, and not the value's.
    return not error


def _string_errors(keyword: str, _: Any, rule: Any, value: Any, __: Schema) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _matches(keyword, str(rule), value):
        yield ValidationError(f"{value[:80]!r} does not match the {keyword} {rule!r}")


def _pattern_properties(validator: Any, rules: Any, value: Any, _: Schema) -> Iterator[Exception]:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in rules.items():
            if _matches("pattern", pattern, key):
                yield from validator.descend(value[key], inner, path=key)


def _additional_properties(
    validator: Any, inner: Any, value: Any, schema: Schema
) -> Iterator[Exception]:
    from jsonschema import ValidationError

    patterns = schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key in properties(schema) or any(_matches("pattern", one, key) for one in patterns):
            continue
        if inner is False:
            yield ValidationError(f"the property {key[:80]!r} is not allowed")
        else:
            yield from validator.descend(value[key], inner, path=key)


@cache
def _validator_class() -> Any:
    """It also knows draft 7's `dependencies` and tuples, which many generators still write."""
    from jsonschema import Draft7Validator, Draft202012Validator, validators

    old = Draft7Validator.VALIDATORS
    new = Draft202012Validator.VALIDATORS

    def items(validator: Any, inner: Any, value: Any, schema: Schema) -> Any:
        return (old if isinstance(inner, list) else new)["items"](validator, inner, value, schema)

    keywords = {
        "pattern": partial(_string_errors, "pattern"),
        "format": partial(_string_errors, "format"),
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "items": items,
        "additionalItems": old["additionalItems"],
        "dependencies": old["dependencies"],
    }
    return validators.extend(Draft202012Validator, keywords)


def find_violation(arguments: str, schema: Schema) -> str | None:
    """Say how a call breaks its schema, which has passed `refuse_if_uncheckable`."""
    from referencing import Registry

    try:
        value = json.loads(arguments)
    except ValueError:
        return "its arguments are not JSON"
    try:
        # A `$schema` would bring back the library's own keywords.
        plain = json.loads(json.dumps(schema).replace('"$schema":', '"$comment":'))
        error = next(_validator_class()(plain, registry=Registry()).iter_errors(value), None)
    except Exception as problem:  # The schema is the client's, and may be anything.
        return f"its schema cannot be applied ({type(problem).__name__})"
    return None if error is None else str(error.message)[:200]
