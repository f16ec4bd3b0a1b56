"""Parses tool call arguments in JSON, Python or Gemma's notation, and streams them out as JSON."""

from __future__ import annotations

import re
from typing import Any

from scheduler.models.chat.json_schema.resolver import SchemaResolver
from scheduler.models.chat.json_schema.value_coercion import coerce_to_json, json_string
from scheduler.models.chat.parse.stream_cursor import Emit, Incremental, ParseError, StreamCursor
from scheduler.models.chat.special_token_placeholders import PLACEHOLDER_RANGE

# Arguments may nest this deep, which keeps the recursive parsers within Python's stack.
MAX_DEPTH = 64
_ESCAPES = {
    "n": "\n",
    "t": "\t",
    "r": "\r",
    "b": "\b",
    "f": "\f",
    '"': '"',
    "'": "'",
    "\\": "\\",
    "/": "/",
}
# The number of digits that follow "\x" and "\u".
_HEX_DIGIT_COUNTS = {"x": 2, "u": 4}
_UNQUOTED_KEY = re.compile(rf"[^\n:=,(){{}}{PLACEHOLDER_RANGE}]*")
_UNQUOTED_VALUE = re.compile(rf"[^\s,<()\[\]{{}}\"{PLACEHOLDER_RANGE}]*")
_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
# A single quote ends a string only if one of these characters follows it.
_AFTER_STRING = ",:)]}"


class JsonArgumentParser:
    """A lenient, streaming parser of JSON-like values, which emits them as valid JSON.

    It accepts the mistakes that models make and that have only one reading, such as raw newlines
    in strings and stray commas. It converts each value to the type that the tool's schema asks for.
    """

    def __init__(
        self, cursor: StreamCursor, resolver: SchemaResolver, emit: Emit, quote: str = '"'
    ) -> None:
        self._cursor = cursor
        self._resolver = resolver
        self._emit = emit
        # Gemma's quote is a special token, which encloses raw text with no escapes.
        self._raw_quote = "" if quote == '"' else quote

    def parse_object(self, schema: Any, depth: int = 0) -> Incremental[None]:
        """Parses an object or Python's keyword arguments, and emits a JSON object."""
        closer = yield from self.open_bracket("{(")
        self._emit("{")
        comma = ""
        while (yield from self.has_next_item(closer)):
            key = yield from self.parse_key()
            self._emit(f"{comma}{json_string(key)}: ")
            yield from self.parse_value(self._resolver.property_schema(schema, key), depth + 1)
            comma = ", "
        self._emit("}")

    def parse_value(self, schema: Any, depth: int = 0) -> Incremental[None]:
        """Parses a value of any type, and emits it as JSON of a type that `schema` allows."""
        types = self._resolver.allowed_types(schema)
        first = yield from self._cursor.skip_spaces()
        if not first or depth > MAX_DEPTH:
            raise ParseError
        if first == "{":
            yield from self.parse_object(schema, depth)
            return
        if first in "[(":
            yield from self._parse_array(schema, depth)
            return
        quote = yield from self._open_quote()
        if not quote:
            word = yield from self._cursor.read_while(_UNQUOTED_VALUE)
            if not word:
                raise ParseError
            self._emit(coerce_to_json(word, types | {"null"}))
        elif "string" in types:
            self._emit('"')
            yield from self._read_string(quote, lambda text: self._emit(json_string(text)[1:-1]))
            self._emit('"')
        else:  # The model has quoted a value that is not a string, so it is converted once whole.
            pieces: list[str] = []
            yield from self._read_string(quote, pieces.append)
            self._emit(coerce_to_json("".join(pieces), types))

    def open_bracket(self, brackets: str) -> Incremental[str]:
        """Consumes one of the given opening brackets, and returns the matching closing bracket."""
        bracket = yield from self._cursor.skip_spaces()
        if not bracket or bracket not in brackets:
            raise ParseError
        self._cursor.position += 1
        return _CLOSING_BRACKETS[bracket]

    def has_next_item(self, closer: str) -> Incremental[bool]:
        """Returns whether a list or object has another item, consuming the comma or the bracket."""
        yield from self._cursor.skip_markup(",")
        return not (yield from self._cursor.skip_markup(closer))

    def parse_key(self) -> Incremental[str]:
        """Consumes an object's key, quoted or not, and the ":" or "=" after it. Returns the key."""
        cursor = self._cursor
        key = yield from self.parse_string()
        if key is None:
            key = (yield from cursor.read_while(_UNQUOTED_KEY)).strip()
        if not ((yield from cursor.skip_markup(":")) or (yield from cursor.skip_markup("="))):
            self._emit(key)  # The client gets broken arguments as the model wrote them.
            raise ParseError
        return key

    def parse_string(self) -> Incremental[str | None]:
        """Consumes a quoted string and returns its value, or returns None if none comes next."""
        quote = yield from self._open_quote()
        if not quote:
            return None
        pieces: list[str] = []
        yield from self._read_string(quote, pieces.append)
        return "".join(pieces)

    def _parse_array(self, schema: Any, depth: int) -> Incremental[None]:
        closer = yield from self.open_bracket("[(")
        self._emit("[")
        item_schema = self._resolver.item_schema(schema)
        comma = ""
        while (yield from self.has_next_item(closer)):
            self._emit(comma)
            yield from self.parse_value(item_schema, depth + 1)
            comma = ", "
        self._emit("]")

    def _open_quote(self) -> Incremental[str]:
        """Consumes and returns the quote that opens a string, or returns "" if none comes next."""
        for quote in (self._raw_quote, '"', "'"):
            if (yield from self._cursor.skip_markup(quote)):
                return quote
        return ""

    def _read_string(self, quote: str, emit: Emit) -> Incremental[None]:
        """Emits the unescaped text of a string that is open, and consumes its closing quote."""
        cursor = self._cursor

        def emit_spelled(text: str) -> None:
            emit(cursor.special_tokens.to_spellings(text))

        if quote == self._raw_quote:
            if (yield from cursor.read_through(quote, emit_spelled)):
                return
            raise ParseError
        while character := (yield from cursor.read_until(quote + "\\", emit_spelled)):
            cursor.position += 1
            if character == "\\":
                unescaped = yield from self._read_escape()
                # This joins a surrogate pair into one character, and replaces a lone surrogate.
                emit(unescaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
            elif quote == '"' or (yield from cursor.looking_at(*_AFTER_STRING)):
                return
            else:  # LFM's chat template does not escape apostrophes, so nor do its models.
                emit(quote)
        raise ParseError

    def _read_escape(self) -> Incremental[str]:
        """Consumes the escape sequence after a backslash, and returns the text that it stands for.

        An unknown escape keeps its backslash, since it is usually part of a regular expression.
        """
        cursor = self._cursor
        start = cursor.position
        letter = yield from cursor.peek()
        if letter in _ESCAPES:
            cursor.position += 1
            return _ESCAPES[letter]
        if letter not in _HEX_DIGIT_COUNTS:
            return "\\"
        cursor.position += 1
        for _ in range(_HEX_DIGIT_COUNTS[letter]):
            digit = yield from cursor.peek()
            if not re.fullmatch("[0-9a-fA-F]", digit):
                cursor.position = start
                return "\\"
            cursor.position += 1
        character = chr(int(cursor.text[start + 1 : cursor.position], 16))
        is_high_surrogate = "\ud800" <= character < "\udc00"
        if is_high_surrogate and (yield from cursor.skip_literal("\\")):
            return character + (yield from self._read_escape())
        return character
