"""Reads a value in JSON, Python or Gemma's notation, and hands it on as JSON while it grows."""

from __future__ import annotations

import re
from typing import Any

from scheduler.models.chat.json_schema.resolver import SchemaResolver, coerce_to_json, json_string
from scheduler.models.chat.parse.stream_cursor import Emit, Incremental, ParseError, StreamCursor
from scheduler.models.chat.special_tokens import PLACEHOLDER_RANGE

MAX_DEPTH = 64
_ESCAPES = dict(zip("ntrbf\"'\\/", "\n\t\r\b\f\"'\\/", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4}
_KEY = re.compile(rf"[^\n:=,(){{}}{PLACEHOLDER_RANGE}]*")
_WORD = re.compile(rf"[^\s,<()\[\]{{}}\"{PLACEHOLDER_RANGE}]*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


class JsonArgumentParser:
    """It forgives what models get wrong and cannot be misread: raw newlines, and stray commas."""

    def __init__(
        self, cursor: StreamCursor, schemas: SchemaResolver, emit: Emit, quote: str = '"'
    ) -> None:
        self._cursor = cursor
        self._schemas = schemas
        self._emit = emit
        self._raw_quote = "" if quote == '"' else quote

    def parse_object(self, schema: Any, depth: int = 0) -> Incremental[None]:
        """An object, or Python's keyword arguments."""
        closer = yield from self.open_bracket("{(")
        self._emit("{")
        comma = ""
        while (yield from self.has_next_item(closer)):
            key = yield from self.parse_key()
            self._emit(f"{comma}{json_string(key)}: ")
            yield from self.parse_value(self._schemas.property_schema(schema, key), depth + 1)
            comma = ", "
        self._emit("}")

    def open_bracket(self, brackets: str) -> Incremental[str]:
        """Passes over one of them, and returns its partner."""
        bracket = yield from self._cursor.skip_spaces()
        if not bracket or bracket not in brackets:
            raise ParseError
        self._cursor.position += 1
        return _CLOSERS[bracket]

    def has_next_item(self, closer: str) -> Incremental[bool]:
        yield from self._cursor.skip_markup(",")
        return not (yield from self._cursor.skip_markup(closer))

    def parse_key(self) -> Incremental[str]:
        cursor = self._cursor
        key = yield from self.parse_string()
        if key is None:
            key = (yield from cursor.read_while(_KEY)).strip()
        if not ((yield from cursor.skip_markup(":")) or (yield from cursor.skip_markup("="))):
            self._emit(key)
            raise ParseError
        return key

    def parse_value(self, schema: Any, depth: int = 0) -> Incremental[None]:
        cursor = self._cursor
        emit = self._emit
        kinds = self._schemas.allowed_types(schema)
        first = yield from cursor.skip_spaces()
        if not first or depth > MAX_DEPTH:
            raise ParseError
        if first == "{":
            yield from self.parse_object(schema, depth)
        elif first in "[(":
            closer = yield from self.open_bracket("[(")
            emit("[")
            comma = ""
            item = self._schemas.item_schema(schema)
            while (yield from self.has_next_item(closer)):
                emit(comma)
                yield from self.parse_value(item, depth + 1)
                comma = ", "
            emit("]")
        elif not (quote := (yield from self._quote())):
            if not (word := (yield from cursor.read_while(_WORD))):
                raise ParseError
            emit(coerce_to_json(word, kinds | {"null"}))
        elif "string" in kinds:
            emit('"')
            yield from self._text(quote, lambda text: emit(json_string(text)[1:-1]))
            emit('"')
        else:
            pieces: list[str] = []
            yield from self._text(quote, pieces.append)
            emit(coerce_to_json("".join(pieces), kinds))

    def parse_string(self) -> Incremental[str | None]:
        """A whole string, if one comes next."""
        if not (quote := (yield from self._quote())):
            return None
        pieces: list[str] = []
        yield from self._text(quote, pieces.append)
        return "".join(pieces)

    def _quote(self) -> Incremental[str]:
        for quote in (self._raw_quote, '"', "'"):
            if (yield from self._cursor.skip_markup(quote)):
                return quote
        return ""

    def _text(self, quote: str, emit: Emit) -> Incremental[None]:
        cursor = self._cursor

        def spell(text: str) -> None:
            emit(cursor.special_tokens.to_spellings(text))

        if quote == self._raw_quote:
            if (yield from cursor.read_through(quote, spell)):
                return
            raise ParseError
        while character := (yield from cursor.read_until(quote + "\\", spell)):
            cursor.position += 1
            if character == "\\":
                escaped = yield from self._escape()
                emit(escaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            elif quote == '"' or (yield from cursor.looking_at(*",:)]}")):
                return
            else:
                emit(quote)  # LFM's template leaves an apostrophe unescaped, so its models do
        raise ParseError

    def _escape(self) -> Incremental[str]:
        """What follows a backslash. One that means nothing, as in a regular expression, stays."""
        cursor = self._cursor
        start = cursor.position
        letter = yield from cursor.peek()
        if letter in _ESCAPES:
            cursor.position += 1
            return _ESCAPES[letter]
        if letter not in _HEX_DIGITS:
            return "\\"
        cursor.position += 1
        for _ in range(_HEX_DIGITS[letter]):
            if not re.fullmatch("[0-9a-fA-F]", (yield from cursor.peek())):
                cursor.position = start
                return "\\"
            cursor.position += 1
        character = chr(int(cursor.text[start + 1 : cursor.position], 16))
        if "\ud800" <= character < "\udc00" and (yield from cursor.skip_literal("\\")):
            return character + (yield from self._escape())
        return character
