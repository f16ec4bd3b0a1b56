"""Reads a value in JSON, Python or Gemma's notation, and hands it on as JSON while it grows."""

from __future__ import annotations

import re
from typing import Any

from scheduler.models.chat.cursor import Broken, Cursor, Emit, Waiting
from scheduler.models.chat.marks import MARK_RANGE
from scheduler.models.chat.schemas import Schemas, quoted, typed

MAX_DEPTH = 64
_ESCAPES = dict(zip("ntrbf\"'\\/", "\n\t\r\b\f\"'\\/", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4}
_KEY = re.compile(rf"[^\n:=,(){{}}{MARK_RANGE}]*")
_WORD = re.compile(rf"[^\s,<()\[\]{{}}\"{MARK_RANGE}]*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


class Literals:
    """It forgives what models get wrong and cannot be misread: raw newlines, and stray commas."""

    def __init__(self, cursor: Cursor, schemas: Schemas, emit: Emit, quote: str = '"') -> None:
        self._cursor, self._schemas, self._emit = cursor, schemas, emit
        self._raw_quote = "" if quote == '"' else quote

    def members(self, schema: Any, depth: int = 0) -> Waiting[None]:
        """An object, or Python's keyword arguments."""
        closer = yield from self.open("{(")
        self._emit("{")
        comma = ""
        while (yield from self.more(closer)):
            key = yield from self.key()
            self._emit(f"{comma}{quoted(key)}: ")
            yield from self.value(self._schemas.member(schema, key), depth + 1)
            comma = ", "
        self._emit("}")

    def open(self, brackets: str) -> Waiting[str]:
        """Passes over one of them, and returns its partner."""
        bracket = yield from self._cursor.spaces()
        if not bracket or bracket not in brackets:
            raise Broken
        self._cursor.at += 1
        return _CLOSERS[bracket]

    def more(self, closer: str) -> Waiting[bool]:
        yield from self._cursor.skip(",")
        return not (yield from self._cursor.skip(closer))

    def key(self) -> Waiting[str]:
        cursor = self._cursor
        key = yield from self.string()
        if key is None:
            key = (yield from cursor.run(_KEY)).strip()
        if not ((yield from cursor.skip(":")) or (yield from cursor.skip("="))):
            self._emit(key)
            raise Broken
        return key

    def value(self, schema: Any, depth: int = 0) -> Waiting[None]:
        cursor, emit, kinds = self._cursor, self._emit, self._schemas.kinds(schema)
        first = yield from cursor.spaces()
        if not first or depth > MAX_DEPTH:
            raise Broken
        if first == "{":
            yield from self.members(schema, depth)
        elif first in "[(":
            closer = yield from self.open("[(")
            emit("[")
            comma, item = "", self._schemas.item(schema)
            while (yield from self.more(closer)):
                emit(comma)
                yield from self.value(item, depth + 1)
                comma = ", "
            emit("]")
        elif not (quote := (yield from self._quote())):
            if not (word := (yield from cursor.run(_WORD))):
                raise Broken
            emit(typed(word, kinds | {"null"}))
        elif "string" in kinds:
            emit('"')
            yield from self._text(quote, lambda text: emit(quoted(text)[1:-1]))
            emit('"')
        else:
            pieces: list[str] = []
            yield from self._text(quote, pieces.append)
            emit(typed("".join(pieces), kinds))

    def string(self) -> Waiting[str | None]:
        """A whole string, if one comes next."""
        if not (quote := (yield from self._quote())):
            return None
        pieces: list[str] = []
        yield from self._text(quote, pieces.append)
        return "".join(pieces)

    def _quote(self) -> Waiting[str]:
        for quote in (self._raw_quote, '"', "'"):
            if (yield from self._cursor.skip(quote)):
                return quote
        return ""

    def _text(self, quote: str, emit: Emit) -> Waiting[None]:
        cursor = self._cursor

        def spell(text: str) -> None:
            emit(cursor.marks.spelled(text))

        if quote == self._raw_quote:
            if (yield from cursor.through(quote, spell)):
                return
            raise Broken
        while character := (yield from cursor.until(quote + "\\", spell)):
            cursor.at += 1
            if character == "\\":
                escaped = yield from self._escape()
                emit(escaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            elif quote == '"' or (yield from cursor.sees(*",:)]}")):
                return
            else:
                emit(quote)  # LFM's template leaves an apostrophe unescaped, so its models do
        raise Broken

    def _escape(self) -> Waiting[str]:
        """What follows a backslash. One that means nothing, as in a regular expression, stays."""
        cursor = self._cursor
        start, letter = cursor.at, (yield from cursor.peek())
        if letter in _ESCAPES:
            cursor.at += 1
            return _ESCAPES[letter]
        if letter not in _HEX_DIGITS:
            return "\\"
        cursor.at += 1
        for _ in range(_HEX_DIGITS[letter]):
            if not re.fullmatch("[0-9a-fA-F]", (yield from cursor.peek())):
                cursor.at = start
                return "\\"
            cursor.at += 1
        character = chr(int(cursor.text[start + 1 : cursor.at], 16))
        if "\ud800" <= character < "\udc00" and (yield from cursor.take("\\")):
            return character + (yield from self._escape())
        return character
