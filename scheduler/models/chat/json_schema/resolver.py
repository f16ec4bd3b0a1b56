"""What a tool's JSON schema allows at each place in its arguments."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Collection
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
ANY_SCHEMA: Schema = {}
_KINDS: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_WORDS = {word: word for word in ("true", "false", "null")}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MOST_BRANCHES = 2000


class SchemaResolver:
    """A client's schema may be anything, so whatever makes no sense in it allows everything."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._variants: dict[int, tuple[Any, list[Schema]]] = {}

    def variants(self, schema: Any) -> list[Schema]:
        """The alternatives that it allows. Each has one `type`, and no reference at its top."""
        if id(schema) not in self._variants:
            self._variants[id(schema)] = schema, self._expand(schema)
        return self._variants[id(schema)][1]

    def _expand(self, schema: Any) -> list[Schema]:
        found: list[Schema] = []
        pending = [schema if isinstance(schema, dict) else ANY_SCHEMA]
        for count, node in enumerate(pending):
            if count > _MOST_BRANCHES:
                return self._expand(ANY_SCHEMA)
            if (branches := self._branches(node)) is not None:
                pending += branches
                continue
            named = node.get("type")
            named = named if isinstance(named, list) else [named]
            kinds = [kind for kind in _KINDS.values() if kind in named]
            if not kinds and "properties" in node:
                kinds = ["object"]
            values = [node["const"]] if "const" in node else node.get("enum")
            for kind in kinds or _KINDS.values():
                if not isinstance(values, list):
                    found.append(node | {"type": kind})
                elif fitting := [value for value in values if _fits(_KINDS[type(value)], {kind})]:
                    found.append(node | {"type": kind, "enum": fitting})
        return found

    def _branches(self, node: Schema) -> list[Schema] | None:
        for word in ("$ref", "allOf", "anyOf", "oneOf"):
            branches = [self.resolve_ref(node[word])] if word == "$ref" in node else node.get(word)
            if isinstance(branches, list) and (word != "allOf" or len(branches) == 1):
                rest = {key: value for key, value in node.items() if key != word}
                return [_merged(rest, b if isinstance(b, dict) else ANY_SCHEMA) for b in branches]
        return None

    def resolve_ref(self, reference: Any) -> Any:
        node: Any = self.root
        for step in unquote(str(reference)).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            step = step.replace("~1", "/").replace("~0", "~")
            node = node.get(step) if isinstance(node, dict) else None
        return node

    def allowed_types(self, schema: Any) -> set[str]:
        return {variant["type"] for variant in self.variants(schema)}

    def enum_strings(self, schema: Any) -> list[str]:
        """The strings that it names."""
        strings = (variant for variant in self.variants(schema) if variant["type"] == "string")
        return [value for variant in strings for value in variant.get("enum", ())]

    def property_schema(self, schema: Any, key: str) -> Any:
        objects = [variant for variant in self.variants(schema) if variant["type"] == "object"]
        named = [properties(variant)[key] for variant in objects if key in properties(variant)]
        return _either(named or [variant.get("additionalProperties") for variant in objects])

    def item_schema(self, schema: Any) -> Any:
        return _either([v.get("items") for v in self.variants(schema) if v["type"] == "array"])


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def _merged(outer: Schema, branch: Schema) -> Schema:
    merged = outer | branch
    if properties(outer) and properties(branch):
        merged["properties"] = properties(outer) | properties(branch)
    if isinstance(outer.get("required"), list) and isinstance(branch.get("required"), list):
        merged["required"] = outer["required"] + branch["required"]
    return merged


def _either(schemas: list[Any]) -> Any:
    return {"anyOf": schemas} if len(schemas) > 1 else schemas[0] if schemas else ANY_SCHEMA


def _fits(kind: str, kinds: set[str]) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str) -> tuple[str, str] | None:
    """The JSON and the type of a value that is written as in JSON or Python, but not a string."""
    if word := _WORDS.get(text):
        return word, "null" if word == "null" else "boolean"
    if number := _NUMBER.fullmatch(text):
        return text, "number" if any(number.groups()) else "integer"
    for parse in (json.loads, ast.literal_eval) if text[:1] in ("[", "{") else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(text)
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return written.encode(errors="replace").decode(), _KINDS[type(value)]
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            pass
    return None


def coerce_to_json(text: str, kinds: set[str], choices: Collection[str] = ()) -> str:
    """The JSON of a value whose notation does not say what type it is."""
    if text in choices:
        return json_string(text)
    word = text.strip()
    parsed = _as_json(word) or (None if "string" in kinds else _as_json(word.lower()))
    if parsed and (_fits(parsed[1], kinds) or "string" not in kinds):
        return parsed[0]
    return json_string(text)


def is_surely_string(start: str, kinds: set[str]) -> bool:
    """Whether `typed` will make a string of whatever begins like this."""
    if "string" not in kinds or len(kinds) == 1:
        return "string" in kinds
    start = start.strip()
    if len(start) <= max(map(len, _WORDS)):
        return False
    if start[0] in "[{":
        return not kinds & {"array", "object"}
    return start[0] not in "-0123456789" or not kinds & {"integer", "number"}
