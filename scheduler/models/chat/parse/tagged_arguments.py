"""Reads arguments that stand between tags, and hands them on as JSON while they grow."""

from __future__ import annotations

import re
from typing import Any

from scheduler.models.chat.family_spec import TaggedArguments, ToolCallSyntax
from scheduler.models.chat.json_schema.resolver import (
    SchemaResolver,
    coerce_to_json,
    is_surely_string,
    json_string,
)
from scheduler.models.chat.parse.json_arguments import MAX_DEPTH, JsonArgumentParser
from scheduler.models.chat.parse.stream_cursor import Emit, Incremental, ParseError, StreamCursor

_BLANKS = re.compile(r"[ \t]*")


class TaggedArgumentParser:
    def __init__(
        self,
        cursor: StreamCursor,
        schemas: SchemaResolver,
        emit: Emit,
        calls: ToolCallSyntax,
        tagged: TaggedArguments,
    ) -> None:
        self._cursor = cursor
        self._schemas = schemas
        self._emit = emit
        self._tagged = tagged
        self._call_ends = (calls.tail, calls.closer)  # a model may leave out the first
        self._run_end = calls.tail + calls.closer

    def parse_object(self, schema: Any, end: str = "", depth: int = 0) -> Incremental[None]:
        self._emit("{")
        comma = ""
        while holes := (yield from self._head(*([end] if end else self._call_ends))):
            self._emit(f"{comma}{json_string(holes['key'])}: ")
            yield from self._value(
                self._schemas.property_schema(schema, holes["key"]), holes, depth
            )
            comma = ", "
        self._emit("}")

    def _head(self, *ends: str) -> Incremental[dict[str, str] | None]:
        """The next argument's tag, or None once one of `ends` is next."""
        cursor = self._cursor
        if (yield from cursor.looking_at(*ends)):
            return None
        holes = yield from cursor.match_markup(self._tagged.head)
        if holes is None or holes["key"].startswith("/"):
            raise ParseError
        return holes

    def _value(self, schema: Any, holes: dict[str, str], depth: int) -> Incremental[None]:
        cursor = self._cursor
        tagged = self._tagged
        kinds = self._schemas.allowed_types(schema)
        declared = {kind for kind, word in tagged.types.items() if word == holes.get("type")}
        kinds = kinds & declared or kinds
        tail = tagged.tail
        if tagged.head.endswith("\n"):
            start = cursor.position
            yield from cursor.read_while(_BLANKS)
            if not (yield from cursor.skip_literal("\n")):
                cursor.position = start
        if tagged.nested and (yield from self._has_children(tail, kinds)):
            yield from self._children(schema, kinds, tail, depth + 1)
        elif "string" not in kinds and (yield from cursor.looking_at("[", "{")):
            yield from JsonArgumentParser(cursor, self._schemas, self._emit).parse_value(
                schema, depth
            )
        else:
            yield from self._text(kinds, self._schemas.enum_strings(schema), tail)
        yield from cursor.skip_markup(tail)

    def _has_children(self, tail: str, kinds: set[str]) -> Incremental[bool]:
        if (yield from self._cursor.looking_at(tail)):
            return "string" not in kinds and bool(kinds & {"array", "object"})
        return (yield from self._cursor.looking_at(self._tagged.head))

    def _children(self, schema: Any, kinds: set[str], tail: str, depth: int) -> Incremental[None]:
        if depth > MAX_DEPTH:
            raise ParseError
        listed = yield from self._cursor.looking_at(self._tagged.head.replace("$key", "item"), tail)
        if "array" not in kinds or not listed:
            yield from self.parse_object(schema, tail, depth)
            return
        self._emit("[")
        comma = ""
        while holes := (yield from self._head(tail)):
            self._emit(comma)
            yield from self._value(self._schemas.item_schema(schema), holes, depth)
            comma = ", "
        self._emit("]")

    def _text(self, kinds: set[str], choices: list[str], tail: str) -> Incremental[None]:
        """It is held back only while it could still turn out not to be a string."""
        cursor = self._cursor
        emit = self._emit
        newline = "\n" * self._tagged.tail.startswith("\n")
        held = ""
        flowing = False

        def add(text: str) -> None:
            nonlocal held, flowing
            held += cursor.special_tokens.to_spellings(text)
            if not flowing and is_surely_string(held, kinds):
                flowing = True
                emit('"')
            if flowing:
                safe = held.removesuffix(newline)
                emit(json_string(safe)[1:-1])
                held = held[len(safe) :]

        while character := (
            yield from cursor.read_until(cursor.first_chars(tail, self._run_end), add)
        ):
            if (yield from self._ends_here(tail)):
                emit('"' if flowing else coerce_to_json(held.removesuffix(newline), kinds, choices))
                return
            cursor.position += 1
            add(character)
        emit(json_string(held)[flowing:-1])
        raise ParseError

    def _ends_here(self, tail: str) -> Incremental[bool]:
        """A file being written may itself hold the closing tag, so what follows it decides."""
        cursor = self._cursor
        start = self._cursor.position
        if not (yield from cursor.skip_markup(tail)):
            return (yield from cursor.looking_at(self._run_end))  # the model left the tag out
        ends = (yield from cursor.looking_at(self._tagged.head, *self._call_ends)) or not (
            yield from cursor.skip_spaces()
        )
        cursor.position = start
        return ends
