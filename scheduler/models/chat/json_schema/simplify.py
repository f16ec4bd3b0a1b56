"""Rewrites a client's schema for what reads less of JSON Schema: a grammar, or a template."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from scheduler.models.chat.json_schema.resolver import Schema, SchemaResolver, properties

_ONE = (
    *("items", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_SEVERAL = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_BEYOND_A_GRAMMAR = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "patternProperties", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# Generators write a type's whole range, which is beyond a grammar.
_SMALLEST_BOUND = 1e-30
_LARGEST_BOUND = 1e18
_LARGEST_COUNT = 1 << 31
_MULTIPLE_DIGITS = 9
_DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]*)?")
_MOST_INLINED = 500
_MOST_COPIED_CHARS = 128 << 10
_SHOWN = ("type", "description", "title", "default", "nullable", "required")


def _each_inside(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    out = dict(schema)
    for word, value in schema.items():
        if word in _SEVERAL and isinstance(value, list):
            out[word] = [change(item) for item in value]
        elif word in _ONE:
            out[word] = change(value)
        elif word in _NAMED and isinstance(value, dict):
            out[word] = {name: change(item) for name, item in value.items()}
    return out


def normalize_schema(schema: Any) -> Any:
    """Undo what some encoders do: PHP writes an empty object as [], Lua an empty list as {}, Go
    an unset key as null, and others every number with a point."""
    if not isinstance(schema, dict):
        return {} if schema == [] else schema
    present: Schema = {
        word: {} if value == [] and word in (*_ONE, *_NAMED) else value
        for word, value in schema.items()
        if value is not None or word in ("const", "default")
    }
    if present.get("required") == {}:
        present["required"] = []
    for word in _COUNTS:
        if isinstance(count := present.get(word), float) and count.is_integer():
            present[word] = int(count)
    return _each_inside(present, normalize_schema)


def schema_patterns(schema: Any) -> list[str]:
    """Every regular expression that a schema has for a value or a key."""
    if not isinstance(schema, dict):
        return []
    patterns = [str(schema["pattern"])] if "pattern" in schema else []
    if isinstance(schema.get("patternProperties"), dict):
        patterns += schema["patternProperties"]
    _each_inside(schema, lambda inner: patterns.extend(schema_patterns(inner)))
    return patterns


def string_grammar(keyword: str, value: str) -> str:
    """The grammar of a JSON string that has this `pattern` or this `format`."""
    schema = simplify_for_grammar({"type": "string", keyword: value}, strict=True)
    return f"start: %json {json.dumps(schema)}"


@lru_cache(256)
def is_supported_pattern(pattern: str) -> bool:
    """Whether a grammar can hold it."""
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(string_grammar("pattern", pattern))


def _is_beyond_a_grammar(word: str, value: Any) -> bool:
    if word == "pattern":
        return not is_supported_pattern(str(value))
    if not isinstance(value, int | float):
        return word in _BEYOND_A_GRAMMAR
    if word in _BOUNDS:
        return value != 0 and not _SMALLEST_BOUND <= abs(value) <= _LARGEST_BOUND
    if word == "multipleOf":
        return len(f"{Decimal(str(+value)):f}".lstrip("0").replace(".", "")) > _MULTIPLE_DIGITS
    return word in _BEYOND_A_GRAMMAR or (word in _COUNTS and value > _LARGEST_COUNT)


def _with_definitions(root: Schema) -> Schema:
    """Copy into `$defs` whatever is referred to elsewhere, where easing might move or miss it."""
    schemas = SchemaResolver(root)
    names = dict[str, str]()
    targets: list[tuple[str, Any]] = []
    chars = 0

    def redirected(node: Any) -> Any:
        nonlocal chars
        if not isinstance(node, dict):
            return node
        out = _each_inside(node, redirected)
        reference = str(node.get("$ref", ""))
        if not reference.startswith("#/") or _DEFINITION.fullmatch(reference):
            return out
        is_new = reference not in names and chars < _MOST_COPIED_CHARS
        if is_new and isinstance(target := schemas.resolve_ref(reference), dict):
            names[reference] = f"inferqueue-{len(names)}"
            targets.append((names[reference], target))
            chars += len(json.dumps(target))
        return out | {"$ref": f"#/$defs/{names[reference]}"} if reference in names else out

    out: Schema = redirected(root)
    # The list grows as it is read, since a target may have references of its own.
    if copies := {name: redirected(target) for name, target in targets}:
        out["$defs"] = copies | (out["$defs"] if isinstance(out.get("$defs"), dict) else {})
    return out


def simplify_for_grammar(schema: Schema, strict: bool) -> Schema:
    """Without what constrains nothing; and unless `strict`, without what no grammar can hold."""
    eased: Schema = _eased(_with_definitions(schema), strict)
    return eased


def _eased(schema: Any, strict: bool) -> Any:
    if not isinstance(schema, dict):
        return schema
    out = _each_inside(schema, lambda inner: _eased(inner, strict))
    if out.get("format") not in (*_FORMATS, "uri"):
        out.pop("format", None)
    if out.get("propertyNames") == {"type": "string"}:
        del out["propertyNames"]
    if out.get("uniqueItems") is False:
        del out["uniqueItems"]
    if strict:
        return out
    if "patternProperties" in out:
        out.pop("additionalProperties", None)
    if "oneOf" in out:
        out.setdefault("anyOf", out.pop("oneOf"))
    return {word: value for word, value in out.items() if not _is_beyond_a_grammar(word, value)}


def simplify_for_template(schema: Schema, levels: int) -> Schema:
    """For a template that shows only plain types, and objects only so many `levels` down.

    References are inlined, and whatever it would still leave out goes into the description.
    """
    schemas = SchemaResolver(schema)
    budget = _MOST_INLINED

    def inline(node: Any, within: tuple[str, ...] = ()) -> Any:
        nonlocal budget
        if not isinstance(node, dict):
            return node
        if (reference := node.get("$ref")) is not None:
            budget -= 1
            rest = {word: value for word, value in node.items() if word != "$ref"}
            target = schemas.resolve_ref(reference)
            if reference in within or budget < 0 or not isinstance(target, dict):
                return {"type": "object", "description": f"As {reference}"} | rest
            return inline(target | rest, (*within, reference))
        kept = {word: value for word, value in node.items() if word not in ("$defs", "definitions")}
        out = _each_inside(kept, lambda inner: inline(inner, within))
        for word in ("anyOf", "oneOf", "allOf"):
            branches = out[word] if isinstance(out.get(word), list) else []
            real = [branch for branch in branches if branch != {"type": "null"}]
            if len(real) == 1 and isinstance(real[0], dict):
                del out[word]
                out = real[0] | out | ({"nullable": True} if len(branches) > 1 else {})
        return out

    whole: Schema = inline(schema)
    named = {name: _described(one, levels) for name, one in properties(whole).items()}
    return whole | {"properties": named}


def _described(schema: Any, levels: int) -> Any:
    if not isinstance(schema, dict) or _is_shown(schema, levels):
        return schema
    rest = {word: value for word, value in schema.items() if word != "description"}
    text = f"{schema.get('description', '')} JSON Schema: {json.dumps(rest, ensure_ascii=False)}"
    return schema | {"description": text.strip()}


def _is_shown(schema: Any, levels: int) -> bool:
    if not isinstance(schema, dict) or not isinstance(schema.get("type"), str):
        return False
    inner = {"items": [schema.get("items")], "properties": list(properties(schema).values())}
    return all(
        word in _SHOWN
        or (word == "enum" and schema["type"] == "string")
        or (word == "additionalProperties" and isinstance(value, bool))
        or (word == "items" and value in ({"type": kind} for kind in ("string", "number")))
        or (word in inner and levels > 0 and all(_is_shown(one, levels - 1) for one in inner[word]))
        for word, value in schema.items()
    )
