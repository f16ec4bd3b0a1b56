"""Turns a tool's schema into a grammar, for the families whose arguments are not JSON."""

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
)

_UNENFORCED = {
    "object": (
        *("patternProperties", "propertyNames", "minProperties", "maxProperties", "enum"),
        *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    ),
    "array": ("prefixItems", "uniqueItems", "contains", "unevaluatedItems", "enum"),
    "": ("allOf", "not", "if", "$dynamicRef"),
}
_MOST_ITEMS = 1000
_ANY_ORDER = 6  # each subset of the keys takes a rule
_PYTHON_WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def _python_words(variant: Schema) -> list[str]:
    words = _PYTHON_WORDS.get(variant["type"], [])
    return [literal(str(word)) for word in variant.get("enum", words) if words]


def _item(variant: Schema) -> Any:
    """A tuple's items are all allowed in each place."""
    listed = variant.get("prefixItems")
    return {"anyOf": listed} if isinstance(listed, list) and listed else variant.get("items")


def _count(variant: Schema, word: str) -> int | None:
    count = variant.get(word)
    if count is not None and (not isinstance(count, int) or count < 0):
        raise RequestError(f"`{word}` must be a whole number.")
    return count


def _text(variant: Schema) -> str:
    """What a raw string may be."""
    if "enum" in variant:
        return either(*map(literal, variant["enum"]))
    least = _count(variant, "minLength") or 0
    most = _count(variant, "maxLength")
    terms = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
    if isinstance(pattern := variant.get("pattern"), str):
        # A schema's pattern may match anywhere, and a grammar's must match the whole.
        before = pattern.startswith("^")
        after = pattern.endswith("$")
        core = re.sub(r"(\\.)|/", lambda m: m[1] or r"\/", pattern[before : len(pattern) - after])
        core = core.replace("\n", r"\n")
        terms.append(f"({ANY_TEXT * (not before)} /(?:{core})/ {ANY_TEXT * (not after)})")
    return " & ".join(terms)


class ArgumentGrammar:
    def __init__(
        self,
        grammar: LarkBuilder,
        notation: LiteralArguments | TaggedArguments,
        schema: Schema,
        strict: bool,
    ) -> None:
        self._strict = strict
        self._grammar = grammar
        self._notation = notation
        self._schemas = SchemaResolver(schema)
        self._rules: dict[tuple[int, str | None], str] = {}

    def build(self) -> str:
        notation = self._notation
        root = self._schemas.root
        objects = [v for v in self._schemas.variants(root) if v["type"] == "object"]
        if not objects:
            raise RequestError("A tool's parameters must be an object.")
        members = either(*(self._members(v, v.get("additionalProperties")) for v in objects))
        if isinstance(notation, TaggedArguments):
            return members
        return f"{literal(notation.brackets[0])} {members} {literal(notation.brackets[1])}"

    def _check(self, variant: Schema) -> None:
        for word in (*_UNENFORCED[""], *_UNENFORCED.get(variant["type"], ())):
            if self._strict and variant.get(word):
                raise RequestError(f"`{word}` cannot be enforced in this model's syntax for calls.")

    def _members(self, variant: Schema, others: Any) -> str:
        """A few named ones may come in any order; more, in that in which the model saw them."""
        self._check(variant)
        grammar = self._grammar
        notation = self._notation
        comma = literal(notation.comma) if isinstance(notation, LiteralArguments) else EMPTY
        required = variant.get("required")
        required = [str(key) for key in required] if isinstance(required, list) else []
        named = dict.fromkeys(required, ANY_SCHEMA) | properties(variant)
        if not named and others not in (None, False):
            member = self._member(None, others)
            return f"({member} ({comma} {member})*)?"
        keys = list(properties(variant) | named)
        if len(keys) <= _ANY_ORDER:
            members = {key: self._member(key, named[key]) for key in keys}

            @cache
            def rest_of(left: tuple[str, ...], lead: str) -> str:
                ways = [
                    f"{lead} {members[key]} {rest_of(tuple(k for k in left if k != key), comma)}"
                    for key in left
                ]
                done = not any(key in required for key in left)
                return grammar.rule(" | ".join(ways + [EMPTY] * done))

            return rest_of(tuple(keys), EMPTY)
        raw = (
            isinstance(notation, LiteralArguments) and notation != PYTHON_ARGUMENTS
        )  # Gemma's template sorts them
        first = rest = EMPTY
        for key in reversed(sorted(keys, key=str.lower) if raw else keys):
            member = self._member(key, named[key])
            optional = key not in required
            first = grammar.rule(f"{member} {rest}" + f" | {first}" * optional)
            rest = grammar.rule(f"({comma} {member}){'?' * optional} {rest}")
        return first

    def _memo(self, schema: Any, key: str | None, choice: Callable[[Schema], str]) -> str:
        """One rule for each place in a schema, which may refer to itself."""
        variants = self._schemas.variants(schema if isinstance(schema, dict) else ANY_SCHEMA)
        if (id(variants), key) not in self._rules:
            if not variants:
                raise RequestError("A parameter's schema allows no value at all.")
            name = self._rules[id(variants), key] = self._grammar.reserve()
            self._grammar.define(name, " | ".join(dict.fromkeys(map(choice, variants))))
        return self._rules[id(variants), key]

    def _member(self, key: str | None, schema: Any) -> str:
        notation = self._notation
        holes = {} if key is None else {"key": key}
        if isinstance(notation, TaggedArguments):
            return self._memo(schema, key, lambda variant: self._tag(notation, variant, holes))
        name = self._grammar.markup("$key" + notation.assign, holes)
        if key is None and notation != PYTHON_ARGUMENTS:
            quote = notation.quote
            assign = literal(notation.assign)
            name = either(
                name, f"{self._grammar.markup(quote)} {self._grammar.text_until(quote)} {assign}"
            )
        return f"{name} {self._value(schema)}"

    def _tag(self, tagged: TaggedArguments, variant: Schema, holes: Mapping[str, str]) -> str:
        grammar = self._grammar
        kind = variant["type"]
        head = grammar.markup(tagged.head, {**holes, "type": tagged.types.get(kind, "")})
        if kind == "string":
            self._check(variant)
            return f"{head} {grammar.text_until(tagged.tail, _text(variant), holes)}"
        if tagged.nested and kind == "object":
            value = self._members(variant, variant.get("additionalProperties", ANY_SCHEMA))
        elif tagged.nested and kind == "array":
            value = self._items(variant, self._member("item", _item(variant)), EMPTY)
        else:  # some templates write Python's words, so their models do
            value = either(self._json(variant), *_python_words(variant))
        return f"{head} {value} {grammar.markup(tagged.tail, holes)}"

    def _value(self, schema: Any) -> str:
        return self._memo(schema, None, self._literal)

    def _literal(self, variant: Schema) -> str:
        notation = self._notation
        kind = variant["type"]
        assert isinstance(notation, LiteralArguments)
        if notation == PYTHON_ARGUMENTS:  # JSON's strings and numbers are Python's too
            return either(self._json(variant), *_python_words(variant))
        if kind == "string":
            self._check(variant)
            quote = notation.quote
            return (
                f"{self._grammar.markup(quote)} {self._grammar.text_until(quote, _text(variant))}"
            )
        if kind == "object":
            members = self._members(variant, variant.get("additionalProperties", ANY_SCHEMA))
            return f'"{{" {members} "}}"'
        if kind == "array":
            item = self._value(_item(variant))
            return f'"[" {self._items(variant, item, literal(notation.comma))} "]"'
        return self._json(variant)

    def _items(self, variant: Schema, item: str, comma: str) -> str:
        self._check(variant)
        least = _count(variant, "minItems") or 0
        most = _count(variant, "maxItems")
        if least > _MOST_ITEMS or (most is not None and most < least):
            raise RequestError(f"`minItems` is over `maxItems`, or over {_MOST_ITEMS}.")
        if most == 0:
            return EMPTY
        more = f"{{{max(0, least - 1)},{'' if most is None else min(most, _MOST_ITEMS) - 1}}}"
        rest = "" if most == 1 else f"({comma} {item}){more}"
        return f"({item} {rest}){'?' * (not least)}"

    def _json(self, variant: Schema) -> str:
        """It becomes a schema by itself, so its references need the tool's whole schema."""
        if variant["type"] not in ("object", "array"):
            return self._grammar.json({k: v for k, v in variant.items() if k != "$defs"})
        whole = {"$defs": {"tool": _rebased(self._schemas.root)}}
        own = _rebased(variant)
        return self._grammar.json(own | whole if own != variant else own)


def _rebased(node: Any) -> Any:
    if isinstance(node, list):
        return [_rebased(item) for item in node]
    if not isinstance(node, dict):
        return node
    moved = {key: _rebased(value) for key, value in node.items()}
    if isinstance(reference := node.get("$ref"), str):
        moved["$ref"] = f"#/$defs/tool{reference.removeprefix('#')}"
    return moved
