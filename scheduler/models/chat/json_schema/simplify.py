"""Rewrites a client's JSON Schema for a grammar or a chat template that supports only a subset."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from scheduler.models.chat.json_schema.resolver import (
    Schema,
    SchemaResolver,
    properties,
    without_keywords,
)

# The keywords whose value is one schema, a list of schemas, and a dict of schemas.
_SUBSCHEMA_KEYWORDS = (
    "items",
    "additionalItems",
    "contains",
    "additionalProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)
_SUBSCHEMA_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SUBSCHEMA_DICT_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNT_KEYWORDS = (
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
)

# The string formats that a grammar can enforce.
_SUPPORTED_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
# The keywords that a grammar cannot enforce.
_UNSUPPORTED_KEYWORDS = (
    "uniqueItems",
    "contains",
    "minContains",
    "maxContains",
    "unevaluatedItems",
    "propertyNames",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "not",
    "if",
    "then",
    "else",
    "$dynamicRef",
    "$recursiveRef",
)
# A grammar cannot enforce numbers beyond these limits. Schema generators often exceed them, by
# writing the whole range of a type such as float64.
_MIN_BOUND = 1e-30
_MAX_BOUND = 1e18
_MAX_COUNT = 1 << 31
_MAX_MULTIPLE_OF_DIGITS = 9

_REF_TO_DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]*)?")
# Copying and inlining the targets of `$ref` can blow a schema up, so each has a limit.
_MAX_COPIED_CHARS = 128 << 10
_MAX_INLINED_REFS = 500
# The keywords that a chat template with its own schema notation always prints.
_PRINTED_KEYWORDS = ("type", "description", "title", "default", "nullable", "required")


def normalize_schema(schema: Any) -> Any:
    """Repairs the quirks that JSON encoders leave in a schema.

    PHP writes an empty object as [], Lua writes an empty list as {}, Go writes an unset key as
    null, and some encoders write every number with a decimal point.
    """
    if not isinstance(schema, dict):
        return {} if schema == [] else schema
    result: Schema = {}
    for keyword, value in schema.items():
        if value is None and keyword not in ("const", "default"):
            continue
        if value == [] and keyword in (*_SUBSCHEMA_KEYWORDS, *_SUBSCHEMA_DICT_KEYWORDS):
            value = {}
        elif keyword == "required" and value == {}:
            value = []
        elif keyword in _COUNT_KEYWORDS and isinstance(value, float) and value.is_integer():
            value = int(value)
        result[keyword] = value
    return _map_subschemas(result, normalize_schema)


def schema_patterns(schema: Any) -> list[str]:
    """Returns every regular expression in a schema: each `pattern` and `patternProperties` key."""
    if not isinstance(schema, dict):
        return []
    patterns = [str(schema["pattern"])] if "pattern" in schema else []
    if isinstance(schema.get("patternProperties"), dict):
        patterns += schema["patternProperties"]
    _map_subschemas(schema, lambda subschema: patterns.extend(schema_patterns(subschema)))
    return patterns


def _map_subschemas(schema: Schema, function: Callable[[Any], Any]) -> Schema:
    """Returns a copy of a schema, with `function` applied to each of its direct subschemas."""
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SUBSCHEMA_LIST_KEYWORDS and isinstance(value, list):
            result[keyword] = [function(item) for item in value]
        elif keyword in _SUBSCHEMA_KEYWORDS:
            result[keyword] = function(value)
        elif keyword in _SUBSCHEMA_DICT_KEYWORDS and isinstance(value, dict):
            result[keyword] = {name: function(item) for name, item in value.items()}
    return result


# Simplifying for a grammar.


def simplify_for_grammar(schema: Schema, strict: bool) -> Schema:
    """Returns a schema for llguidance to compile, without the keywords that constrain nothing.

    Unless `strict` is set, constraints that a grammar cannot enforce are dropped too. With `strict`
    they stay, so that compiling fails and the request is rejected.
    """
    simplified: Schema = _drop_keywords(_copy_ref_targets_to_defs(schema), strict)
    return simplified


def string_grammar(keyword: str, value: str) -> str:
    """Returns the Lark grammar of a JSON string that has a given `pattern` or `format`."""
    schema = simplify_for_grammar({"type": "string", keyword: value}, strict=True)
    return f"start: %json {json.dumps(schema)}"


@lru_cache(256)
def is_supported_pattern(pattern: str) -> bool:
    """Returns whether llguidance can enforce a regular expression. It has no lookahead, for one."""
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(string_grammar("pattern", pattern))
    return not error


def _copy_ref_targets_to_defs(root: Schema) -> Schema:
    """Copies the target of each `$ref` into `$defs`, and points the reference at the copy.

    A reference can point anywhere in a schema, even into a part that simplifying moves or drops.
    """
    resolver = SchemaResolver(root)
    names: dict[str, str] = {}  # The name in `$defs` for each reference.
    targets: list[tuple[str, Any]] = []
    copied_chars = 0

    def redirect(node: Any) -> Any:
        nonlocal copied_chars
        if not isinstance(node, dict):
            return node
        result = _map_subschemas(node, redirect)
        reference = str(node.get("$ref", ""))
        if not reference.startswith("#/") or _REF_TO_DEFINITION.fullmatch(reference):
            return result
        if reference not in names and copied_chars < _MAX_COPIED_CHARS:
            target = resolver.resolve_ref(reference)
            if isinstance(target, dict):
                names[reference] = f"inferqueue-{len(names)}"
                targets.append((names[reference], target))
                copied_chars += len(json.dumps(target))
        if reference in names:
            result["$ref"] = f"#/$defs/{names[reference]}"
        return result

    result: Schema = redirect(root)
    # `targets` grows during this loop, since a target may have references of its own.
    copies = {name: redirect(target) for name, target in targets}
    if copies:
        existing = result.get("$defs")
        result["$defs"] = copies | existing if isinstance(existing, dict) else copies
    return result


def _drop_keywords(schema: Any, strict: bool) -> Any:
    if not isinstance(schema, dict):
        return schema
    result = _map_subschemas(schema, lambda subschema: _drop_keywords(subschema, strict))
    if result.get("format") not in _SUPPORTED_FORMATS:
        result.pop("format", None)
    if result.get("propertyNames") == {"type": "string"}:
        del result["propertyNames"]
    if result.get("uniqueItems") is False:
        del result["uniqueItems"]
    if strict:
        return result
    if "patternProperties" in result:
        # Once the patterns are dropped, their keys must pass as additional properties.
        result.pop("additionalProperties", None)
    if "oneOf" in result:
        result.setdefault("anyOf", result.pop("oneOf"))
    return {keyword: value for keyword, value in result.items() if _is_enforceable(keyword, value)}


def _is_enforceable(keyword: str, value: Any) -> bool:
    if keyword in _UNSUPPORTED_KEYWORDS:
        return False
    if keyword == "pattern":
        return is_supported_pattern(str(value))
    if not isinstance(value, int | float):
        return True
    if keyword in _BOUND_KEYWORDS:
        return value == 0 or _MIN_BOUND <= abs(value) <= _MAX_BOUND
    if keyword == "multipleOf":
        number = int(value) if isinstance(value, bool) else value
        digits = f"{Decimal(str(number)):f}".lstrip("0").replace(".", "")
        return len(digits) <= _MAX_MULTIPLE_OF_DIGITS
    return not (keyword in _COUNT_KEYWORDS and value > _MAX_COUNT)


# Simplifying for a chat template.


def simplify_for_template(schema: Schema, depth: int) -> Schema:
    """Adapts a tool's schema to a chat template that prints schemas in a notation of its own.

    The templates of gpt-oss and Gemma 4 print only simple types, and nested objects only `depth`
    levels down. So references are inlined, and a parameter that the template would still print
    incompletely gets its whole JSON Schema appended to its description.
    """
    inlined = _inline_refs(schema)
    parameters = {
        name: _describe_unprinted(parameter, depth)
        for name, parameter in properties(inlined).items()
    }
    return inlined | {"properties": parameters}


def _inline_refs(root: Schema) -> Schema:
    """Replaces each `$ref` with its target, except that a recursive one becomes a description."""
    resolver = SchemaResolver(root)
    ref_count = 0

    def inline(node: Any, enclosing_refs: tuple[str, ...]) -> Any:
        nonlocal ref_count
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        if reference is None:
            node = without_keywords(node, "$defs", "definitions")
            node = _map_subschemas(node, lambda subschema: inline(subschema, enclosing_refs))
            return _collapse_nullable_unions(node)
        ref_count += 1
        siblings = without_keywords(node, "$ref")
        target = resolver.resolve_ref(reference)
        can_inline = reference not in enclosing_refs and ref_count <= _MAX_INLINED_REFS
        if can_inline and isinstance(target, dict):
            return inline(target | siblings, (*enclosing_refs, reference))
        return {"type": "object", "description": f"As {reference}"} | siblings

    inlined: Schema = inline(root, ())
    return inlined


def _collapse_nullable_unions(schema: Schema) -> Schema:
    """Rewrites `anyOf: [X]` as X, and `anyOf: [X, null]` as X with `nullable: true`.

    `oneOf` and `allOf` are treated in the same way.
    """
    for keyword in ("anyOf", "oneOf", "allOf"):
        branches = schema.get(keyword)
        if not isinstance(branches, list):
            continue
        non_null = [branch for branch in branches if branch != {"type": "null"}]
        if len(non_null) == 1 and isinstance(non_null[0], dict):
            schema = non_null[0] | without_keywords(schema, keyword)
            if len(branches) > 1:
                schema["nullable"] = True
    return schema


def _describe_unprinted(schema: Any, depth: int) -> Any:
    if not isinstance(schema, dict) or _is_fully_printed(schema, depth):
        return schema
    as_json = json.dumps(without_keywords(schema, "description"), ensure_ascii=False)
    description = f"{schema.get('description', '')} JSON Schema: {as_json}"
    return schema | {"description": description.strip()}


def _is_fully_printed(schema: Any, depth: int) -> bool:
    """Returns whether a chat template would show the model all of a tool parameter's schema.

    The template prints only simple keywords, and nested objects only `depth` levels down.
    """
    if not isinstance(schema, dict) or not isinstance(schema.get("type"), str):
        return False

    def is_printed(keyword: str, value: Any) -> bool:
        match keyword:
            case "enum":
                return bool(schema["type"] == "string")
            case "additionalProperties":
                return isinstance(value, bool)
            case "items" if value in ({"type": "string"}, {"type": "number"}):
                return True
            case "items":
                return depth > 0 and _is_fully_printed(value, depth - 1)
            case "properties":
                children = properties(schema).values()
                return depth > 0 and all(_is_fully_printed(child, depth - 1) for child in children)
        return keyword in _PRINTED_KEYWORDS

    return all(is_printed(keyword, value) for keyword, value in schema.items())
