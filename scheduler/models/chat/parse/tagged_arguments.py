"""Parses tool call arguments that stand between XML-like tags, and streams them out as JSON."""

from __future__ import annotations

import re
from typing import Any

from scheduler.models.chat.family_spec import TaggedArguments, ToolCallSyntax
from scheduler.models.chat.json_schema.resolver import SchemaResolver
from scheduler.models.chat.json_schema.value_coercion import (
    coerce_to_json,
    is_surely_string,
    json_string,
)
from scheduler.models.chat.parse.json_arguments import MAX_DEPTH, JsonArgumentParser
from scheduler.models.chat.parse.stream_cursor import Emit, Incremental, ParseError, StreamCursor

_BLANKS = re.compile(r"[ \t]*")


class TaggedArgumentParser:
    """A streaming parser of arguments such as "<parameter=days>3</parameter>", which emits JSON.

    A tagged value has no quotes, so the tool's schema decides whether 3 is a number or a string.
    """

    def __init__(
        self,
        cursor: StreamCursor,
        resolver: SchemaResolver,
        emit: Emit,
        syntax: ToolCallSyntax,
        tags: TaggedArguments,
    ) -> None:
        self._cursor = cursor
        self._resolver = resolver
        self._emit = emit
        self._tags = tags
        # Either of these ends a call, because a model may leave out the tail.
        self._call_ends = (syntax.tail, syntax.closer)
        self._block_end = syntax.tail + syntax.closer

    def parse_object(self, schema: Any, depth: int = 0) -> Incremental[None]:
        """Parses XML-like argument tags, and emits a JSON object. `depth` is 0 unless nested."""
        ends = (self._tags.tail,) if depth else self._call_ends
        self._emit("{")
        comma = ""
        while fields := (yield from self._open_tag(*ends)):
            key = fields["key"]
            self._emit(f"{comma}{json_string(key)}: ")
            yield from self._parse_value(self._resolver.property_schema(schema, key), fields, depth)
            comma = ", "
        self._emit("}")

    def _open_tag(self, *ends: str) -> Incremental[dict[str, str] | None]:
        """Consumes an argument's opening tag, such as "<parameter=days>", and returns its fields.

        The fields are "key", the argument's name, and its type if the tag gives one. The result is
        None if one of the closing tags in `ends` comes next instead. Anything else raises
        `ParseError`.
        """
        if (yield from self._cursor.looking_at(*ends)):
            return None
        fields = yield from self._cursor.match_markup(self._tags.head)
        if fields is None or fields["key"].startswith("/"):
            raise ParseError
        return fields

    def _parse_value(self, schema: Any, fields: dict[str, str], depth: int) -> Incremental[None]:
        """Parses one argument's value and closing tag, and emits JSON of the schema's type."""
        cursor = self._cursor
        tags = self._tags
        types = self._resolver.allowed_types(schema)
        declared = {name for name, label in tags.types.items() if label == fields.get("type")}
        if types & declared:
            types &= declared
        if tags.head.endswith("\n"):
            yield from self._skip_line_end()
        if tags.nested and (yield from self._has_nested_tags(types)):
            yield from self._parse_nested_tags(schema, types, depth + 1)
        elif "string" not in types and (yield from cursor.looking_at("[", "{")):
            json_parser = JsonArgumentParser(cursor, self._resolver, self._emit)
            yield from json_parser.parse_value(schema, depth)
        else:
            yield from self._parse_raw_text(types, self._resolver.enum_strings(schema))
        yield from cursor.skip_markup(tags.tail)

    def _skip_line_end(self) -> Incremental[None]:
        """Consumes the rest of the line if it is blank. Indentation after it is part of a value."""
        start = self._cursor.position
        yield from self._cursor.read_while(_BLANKS)
        if not (yield from self._cursor.skip_literal("\n")):
            self._cursor.position = start

    def _has_nested_tags(self, types: set[str]) -> Incremental[bool]:
        """Returns whether the next value is a list or an object that is itself written as tags."""
        if (yield from self._cursor.looking_at(self._tags.tail)):  # The value is empty.
            return "string" not in types and bool(types & {"array", "object"})
        return (yield from self._cursor.looking_at(self._tags.head))

    def _parse_nested_tags(self, schema: Any, types: set[str], depth: int) -> Incremental[None]:
        if depth > MAX_DEPTH:
            raise ParseError
        item_tag = self._tags.head.replace("$key", "item")
        looks_like_list = yield from self._cursor.looking_at(item_tag, self._tags.tail)
        if "array" not in types or not looks_like_list:
            yield from self.parse_object(schema, depth)
            return
        self._emit("[")
        comma = ""
        while fields := (yield from self._open_tag(self._tags.tail)):
            self._emit(comma)
            yield from self._parse_value(self._resolver.item_schema(schema), fields, depth)
            comma = ", "
        self._emit("]")

    def _parse_raw_text(self, types: set[str], enum_strings: list[str]) -> Incremental[None]:
        """Parses an unquoted value up to its closing tag.

        The value is buffered while it could still be a number or another type. Once it can only be
        a string it is streamed, so that a client sees a long file while the model writes it.
        """
        cursor = self._cursor
        emit = self._emit
        tail = self._tags.tail
        # A newline just before the closing tag may belong to the tag, and not to the value.
        tag_newline = "\n" if tail.startswith("\n") else ""
        buffer = ""
        streaming = False

        def add(text: str) -> None:
            nonlocal buffer, streaming
            buffer += cursor.special_tokens.to_spellings(text)
            if not streaming and is_surely_string(buffer, types):
                streaming = True
                emit('"')
            if streaming:
                ready = buffer.removesuffix(tag_newline)
                emit(json_string(ready)[1:-1])
                buffer = buffer[len(ready) :]

        stops = cursor.first_chars(tail, self._block_end)
        while character := (yield from cursor.read_until(stops, add)):
            if (yield from self._value_ends_here()):
                if streaming:
                    emit('"')
                else:
                    emit(coerce_to_json(buffer.removesuffix(tag_newline), types, enum_strings))
                return
            cursor.position += 1
            add(character)
        # The answer has ended inside the value, so the client gets an unterminated string.
        if not streaming:
            emit('"')
        emit(json_string(buffer)[1:-1])
        raise ParseError

    def _value_ends_here(self) -> Incremental[bool]:
        """Returns whether the cursor is at the real end of a tagged value.

        A value, such as a source file, may itself contain the closing tag. So a closing tag counts
        only if another argument, the end of the call or the end of the answer follows it.
        """
        cursor = self._cursor
        start = cursor.position
        if not (yield from cursor.skip_markup(self._tags.tail)):
            return (yield from cursor.looking_at(self._block_end))  # The model left the tag out.
        ends_here = yield from cursor.looking_at(self._tags.head, *self._call_ends)
        if not ends_here:
            next_character = yield from cursor.skip_spaces()
            ends_here = not next_character
        cursor.position = start
        return ends_here
