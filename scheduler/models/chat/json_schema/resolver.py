"""Resolves the references and unions in a tool's JSON Schema, to find the types that it allows."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
ANY_SCHEMA: Schema = {}
# JSON Schema's name for each type that `json.loads` returns.
JSON_TYPE_NAMES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
# A schema that expands to more branches is taken to allow anything. This also ends `$ref` cycles.
_MAX_BRANCHES = 2000


class SchemaResolver:
    """Finds the types, properties and items that the parts of a JSON Schema allow, through `$ref`.

    A client's schema can be malformed in any way. A part that makes no sense allows any value.
    """

    def __init__(self, root: Schema) -> None:
        self.root = root
        # The key is a schema's `id`. The value holds the schema too, so that its id is not reused.
        self._variants: dict[int, tuple[Any, list[Schema]]] = {}

    def variants(self, schema: Any) -> list[Schema]:
        """Flattens a schema into its alternatives, each with one `type` and no top-level `$ref`."""
        if id(schema) not in self._variants:
            self._variants[id(schema)] = (schema, self._expand(schema))
        return self._variants[id(schema)][1]

    def resolve_ref(self, reference: Any) -> Any:
        """Returns the part of the root schema that a `$ref` points to, or None if there is none."""
        node: Any = self.root
        for segment in unquote(str(reference)).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            key = segment.replace("~1", "/").replace("~0", "~")  # These are JSON Pointer's escapes.
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def allowed_types(self, schema: Any) -> set[str]:
        return {variant["type"] for variant in self.variants(schema)}

    def enum_strings(self, schema: Any) -> list[str]:
        """Returns the strings that a schema lists in an `enum` or a `const`."""
        variants = self.variants_of_type(schema, "string")
        return [value for variant in variants for value in variant.get("enum", ())]

    def property_schema(self, schema: Any, key: str) -> Any:
        """Returns the schema for the value of `key`, in an object that follows `schema`."""
        objects = self.variants_of_type(schema, "object")
        declared = [properties(variant)[key] for variant in objects if key in properties(variant)]
        return _union(declared or [variant.get("additionalProperties") for variant in objects])

    def item_schema(self, schema: Any) -> Any:
        """Returns the schema for the items of an array that follows `schema`."""
        return _union([variant.get("items") for variant in self.variants_of_type(schema, "array")])

    def variants_of_type(self, schema: Any, type_name: str) -> list[Schema]:
        return [variant for variant in self.variants(schema) if variant["type"] == type_name]

    def _expand(self, schema: Any) -> list[Schema]:
        variants: list[Schema] = []
        nodes = [_as_schema(schema)]
        for count, node in enumerate(nodes):  # The list grows during the loop.
            if count > _MAX_BRANCHES:
                return self._expand(ANY_SCHEMA)
            branches = self._branches(node)
            if branches is None:
                variants += _split_by_type(node)
            else:
                nodes += branches
        return variants

    def _branches(self, node: Schema) -> list[Schema] | None:
        """Expands one `$ref` or union at the top of a schema. Returns None if there is neither."""
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword not in node:
                continue
            branches = [self.resolve_ref(node[keyword])] if keyword == "$ref" else node[keyword]
            if isinstance(branches, list) and (keyword != "allOf" or len(branches) == 1):
                outer = without_keywords(node, keyword)
                return [_merge(outer, _as_schema(branch)) for branch in branches]
        return None


def properties(schema: Schema) -> Schema:
    """Returns a schema's `properties`, or an empty dict if they are missing or malformed."""
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def without_keywords(schema: Schema, *keywords: str) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def type_is_allowed(type_name: str, allowed: set[str]) -> bool:
    """Returns whether a JSON type is among the allowed types, where "number" includes "integer"."""
    return type_name in allowed or (type_name == "integer" and "number" in allowed)


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else ANY_SCHEMA


def _split_by_type(node: Schema) -> list[Schema]:
    """Returns a copy of a schema for each type that it allows, with that type's `enum` values."""
    declared = node.get("type")
    if not isinstance(declared, list):
        declared = [declared]
    type_names = [name for name in JSON_TYPE_NAMES.values() if name in declared]
    if not type_names:
        type_names = ["object"] if "properties" in node else list(JSON_TYPE_NAMES.values())
    values = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(values, list):
        return [node | {"type": name} for name in type_names]
    variants = []
    for name in type_names:
        enum = [value for value in values if type_is_allowed(JSON_TYPE_NAMES[type(value)], {name})]
        if enum:
            variants.append(node | {"type": name, "enum": enum})
    return variants


def _merge(outer: Schema, branch: Schema) -> Schema:
    """Combines one branch of an `anyOf` or a `$ref` with the enclosing schema's other keywords."""
    merged = outer | branch
    if properties(outer) and properties(branch):
        merged["properties"] = properties(outer) | properties(branch)
    if isinstance(outer.get("required"), list) and isinstance(branch.get("required"), list):
        merged["required"] = outer["required"] + branch["required"]
    return merged


def _union(schemas: list[Any]) -> Any:
    if not schemas:
        return ANY_SCHEMA
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
