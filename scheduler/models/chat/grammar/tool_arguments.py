"""Compiles a tool's JSON Schema to grammar rules, for models that do not write arguments as JSON.

llguidance compiles a schema only to JSON syntax. This module does the same for XML-like tags,
Python's keyword arguments and Gemma's notation, and leaves any JSON inside those to llguidance.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from scheduler.errors import RequestError
from scheduler.models.chat.family_spec import PYTHON_ARGUMENTS, LiteralArguments, TaggedArguments
from scheduler.models.chat.grammar.lark_builder import ANY_TEXT, EMPTY, LarkBuilder, either, literal
from scheduler.models.chat.json_schema.resolver import (
    ANY_SCHEMA,
    Schema,
    SchemaResolver,
    properties,
    without_keywords,
)

# These rules do not enforce the following keywords, so a strict tool that uses one is rejected.
_UNSUPPORTED_KEYWORDS = ("allOf", "not", "if", "$dynamicRef")
_UNSUPPORTED_KEYWORDS_BY_TYPE = {
    "object": (
        "patternProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "enum",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
        "unevaluatedProperties",
    ),
    "array": ("prefixItems", "uniqueItems", "contains", "unevaluatedItems", "enum"),
}
_MAX_ITEMS = 1000
# Up to this many keys may come in any order. That takes one rule for each subset of the keys.
_MAX_UNORDERED_KEYS = 6
_PYTHON_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class ArgumentGrammar:
    """Builds the grammar of one tool's arguments, as XML-like tags or in Python or Gemma syntax.

    Each method returns a Lark expression. A "member" is one key with its value, and a "variant" is
    one alternative of a schema, which has a single `type`.
    """

    def __init__(
        self,
        builder: LarkBuilder,
        syntax: LiteralArguments | TaggedArguments,
        schema: Schema,
        strict: bool,
    ) -> None:
        self._builder = builder
        self._syntax = syntax
        self._resolver = SchemaResolver(schema)
        self._strict = strict
        self._comma = literal(syntax.comma) if isinstance(syntax, LiteralArguments) else EMPTY
        self._rule_names: dict[tuple[int, str | None], str] = {}

    def build(self) -> str:
        """Returns the Lark expression that matches all the arguments of one tool call."""
        objects = self._resolver.variants_of_type(self._resolver.root, "object")
        if not objects:
            raise RequestError("A tool's parameters must be an object.")
        members = either(
            *(self._members(variant, variant.get("additionalProperties")) for variant in objects)
        )
        if isinstance(self._syntax, TaggedArguments):
            return members
        opening, closing = map(literal, self._syntax.brackets)
        return f"{opening} {members} {closing}"

    def _members(self, variant: Schema, additional_schema: Any) -> str:
        """Returns the Lark expression for the keys and values that an object's schema allows.

        The model may choose keys of its own only if the schema names none.
        """
        self._check_enforceable(variant)
        listed = variant.get("required")
        required = [str(key) for key in listed] if isinstance(listed, list) else []
        schemas = dict(properties(variant))
        for key in required:
            schemas.setdefault(key, ANY_SCHEMA)
        if not schemas and additional_schema not in (None, False):
            member = self._member(None, additional_schema)
            return f"({member} ({self._comma} {member})*)?"
        if len(schemas) <= _MAX_UNORDERED_KEYS:
            return self._members_in_any_order(schemas, required)
        return self._members_in_prompt_order(schemas, required)

    def _members_in_any_order(self, schemas: Mapping[str, Any], required: list[str]) -> str:
        members = {key: self._member(key, schema) for key, schema in schemas.items()}

        @cache
        def rest(unused_keys: tuple[str, ...], separator: str) -> str:
            choices = []
            for key in unused_keys:
                others = tuple(other for other in unused_keys if other != key)
                choices.append(f"{separator} {members[key]} {rest(others, self._comma)}")
            if not any(key in required for key in unused_keys):
                choices.append(EMPTY)
            return self._builder.rule(" | ".join(choices))

        return rest(tuple(schemas), EMPTY)

    def _members_in_prompt_order(self, schemas: Mapping[str, Any], required: list[str]) -> str:
        """Returns the Lark expression for an object's keys and values, in one fixed order of keys.

        The order is that in which the prompt shows the tool's schema: sorted for Gemma, and
        otherwise as declared. It is for objects with many keys, where any order would take too many
        rules.
        """
        keys = list(schemas)
        if isinstance(self._syntax, LiteralArguments) and self._syntax != PYTHON_ARGUMENTS:
            keys.sort(key=str.lower)  # Gemma's chat template sorts the keys.
        # Both rules match the members from some key onward: one for when no member has been
        # written yet, and one for when the next member needs a comma.
        without_comma = EMPTY
        with_comma = EMPTY
        for key in reversed(keys):
            member = self._member(key, schemas[key])
            if key in required:
                without_comma = self._builder.rule(f"{member} {with_comma}")
                with_comma = self._builder.rule(f"({self._comma} {member}) {with_comma}")
            else:
                without_comma = self._builder.rule(f"{member} {with_comma} | {without_comma}")
                with_comma = self._builder.rule(f"({self._comma} {member})? {with_comma}")
        return without_comma

    def _member(self, key: str | None, schema: Any) -> str:
        """Returns the Lark expression for a key and its value. If `key` is None, any will do."""
        builder = self._builder
        syntax = self._syntax
        fields = {} if key is None else {"key": key}
        if isinstance(syntax, TaggedArguments):
            return self._rule_for(
                schema, key, lambda variant: self._tagged(syntax, variant, fields)
            )
        name = builder.markup("$key" + syntax.assign, fields)
        if key is None and syntax != PYTHON_ARGUMENTS:
            quoted_key = f"{builder.markup(syntax.quote)} {builder.text_until(syntax.quote)}"
            name = either(name, f"{quoted_key} {literal(syntax.assign)}")
        return f"{name} {self._rule_for(schema, None, self._literal_value)}"

    def _rule_for(self, schema: Any, key: str | None, expression: Callable[[Schema], str]) -> str:
        """Returns a Lark rule for any of a schema's alternatives, each built by `expression`.

        The rule is named before its body is built, so that a recursive schema can refer to it.
        """
        variants = self._resolver.variants(schema if isinstance(schema, dict) else ANY_SCHEMA)
        if not variants:
            raise RequestError("A parameter's schema allows no value at all.")
        cache_key = (id(variants), key)
        if cache_key not in self._rule_names:
            name = self._builder.reserve()
            self._rule_names[cache_key] = name
            distinct_choices = dict.fromkeys(map(expression, variants))
            self._builder.define(name, " | ".join(distinct_choices))
        return self._rule_names[cache_key]

    def _tagged(self, tags: TaggedArguments, variant: Schema, fields: Mapping[str, str]) -> str:
        """Returns the Lark expression for an argument such as "<parameter=days>3</parameter>"."""
        builder = self._builder
        type_name = variant["type"]
        head = builder.markup(tags.head, {**fields, "type": tags.types.get(type_name, "")})
        if type_name == "string":
            self._check_enforceable(variant)
            return f"{head} {builder.text_until(tags.tail, _raw_string(variant), fields)}"
        if tags.nested and type_name == "object":
            value = self._members(variant, variant.get("additionalProperties", ANY_SCHEMA))
        elif tags.nested and type_name == "array":
            value = self._items(variant, self._member("item", _item_schema(variant)))
        else:  # Some chat templates write True and None, so their models do too.
            value = either(self._json_value(variant), *_python_constants(variant))
        return f"{head} {value} {builder.markup(tags.tail, fields)}"

    def _literal_value(self, variant: Schema) -> str:
        """Returns the Lark expression for an argument's value in Python's or Gemma's notation."""
        builder = self._builder
        syntax = self._syntax
        assert isinstance(syntax, LiteralArguments)
        if syntax == PYTHON_ARGUMENTS:  # JSON's strings and numbers are valid Python too.
            return either(self._json_value(variant), *_python_constants(variant))
        match variant["type"]:
            case "string":
                self._check_enforceable(variant)
                opening = builder.markup(syntax.quote)
                return f"{opening} {builder.text_until(syntax.quote, _raw_string(variant))}"
            case "object":
                members = self._members(variant, variant.get("additionalProperties", ANY_SCHEMA))
                return f'"{{" {members} "}}"'
            case "array":
                item = self._rule_for(_item_schema(variant), None, self._literal_value)
                return f'"[" {self._items(variant, item)} "]"'
        return self._json_value(variant)

    def _items(self, variant: Schema, item: str) -> str:
        """Returns a Lark expression that repeats `item` from `minItems` to `maxItems` times."""
        self._check_enforceable(variant)
        min_items = _count(variant, "minItems") or 0
        max_items = _count(variant, "maxItems")
        if min_items > _MAX_ITEMS or (max_items is not None and max_items < min_items):
            raise RequestError(f"`minItems` is over `maxItems`, or over {_MAX_ITEMS}.")
        if max_items == 0:
            return EMPTY
        more_items = ""
        if max_items != 1:
            min_more = max(0, min_items - 1)
            max_more = "" if max_items is None else min(max_items, _MAX_ITEMS) - 1
            more_items = f"({self._comma} {item}){{{min_more},{max_more}}}"
        optional = "" if min_items else "?"
        return f"({item} {more_items}){optional}"

    def _json_value(self, variant: Schema) -> str:
        """Returns the Lark expression for an argument's value in JSON, which llguidance builds."""
        if variant["type"] not in ("object", "array"):
            return self._builder.json(without_keywords(variant, "$defs"))
        schema = _rebase_refs(variant)
        if schema != variant:  # It has references, so the tool's whole schema must go with it.
            schema["$defs"] = {"tool": _rebase_refs(self._resolver.root)}
        return self._builder.json(schema)

    def _check_enforceable(self, variant: Schema) -> None:
        if not self._strict:
            return
        for_type = _UNSUPPORTED_KEYWORDS_BY_TYPE.get(variant["type"], ())
        for keyword in (*_UNSUPPORTED_KEYWORDS, *for_type):
            if variant.get(keyword):
                message = f"`{keyword}` cannot be enforced in this model's syntax for calls."
                raise RequestError(message)


def _raw_string(variant: Schema) -> str:
    """Returns the Lark expression for a string argument that is written with no quotes or escapes.

    It enforces the schema's `enum`, or else its length limits and its `pattern`.
    """
    if "enum" in variant:
        return either(*map(literal, variant["enum"]))
    min_length = _count(variant, "minLength") or 0
    max_length = _count(variant, "maxLength")
    expression = f"/(?s:.{{{min_length},{'' if max_length is None else max_length}}})/"
    pattern = variant.get("pattern")
    if not isinstance(pattern, str):
        return expression
    # A schema's pattern may match anywhere in the string, whereas a grammar's must match it all.
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if pattern.endswith("$") else ANY_TEXT
    pattern = pattern.removeprefix("^").removesuffix("$")
    # Lark writes a pattern between slashes and on one line.
    pattern = re.sub(r"(\\.)|/", lambda match: match[1] or r"\/", pattern).replace("\n", r"\n")
    return f"{expression} & ({before} /(?:{pattern})/ {after})"


def _python_constants(variant: Schema) -> list[str]:
    """Returns expressions for those of True, False and None that a schema allows."""
    if variant["type"] not in _PYTHON_CONSTANTS:
        return []
    values = variant.get("enum", _PYTHON_CONSTANTS[variant["type"]])
    return [literal(str(value)) for value in values]


def _item_schema(variant: Schema) -> Any:
    """Returns the JSON schema that each item of an array must match.

    For a tuple (`prefixItems`), any of its item schemas may match at any position.
    """
    prefix_items = variant.get("prefixItems")
    if isinstance(prefix_items, list) and prefix_items:
        return {"anyOf": prefix_items}
    return variant.get("items")


def _count(variant: Schema, keyword: str) -> int | None:
    count = variant.get(keyword)
    if count is not None and (not isinstance(count, int) or count < 0):
        raise RequestError(f"`{keyword}` must be a whole number.")
    return count


def _rebase_refs(node: Any) -> Any:
    """Copies a part of a tool's schema, so that it can be compiled apart from the whole.

    Each `$ref` is pointed below "#/$defs/tool", where the caller puts the whole schema.
    """
    if isinstance(node, list):
        return [_rebase_refs(item) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _rebase_refs(value) for key, value in node.items()}
    reference = node.get("$ref")
    if isinstance(reference, str):
        copy["$ref"] = f"#/$defs/tool{reference.removeprefix('#')}"
    return copy
