"""Reads a run of tool calls, in any family's syntax."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from scheduler.models.chat.family_spec import JSON_ARGUMENTS, TaggedArguments, ToolCallSyntax
from scheduler.models.chat.json_schema.resolver import (
    ANY_SCHEMA,
    Schema,
    SchemaResolver,
    coerce_to_json,
)
from scheduler.models.chat.parse.json_arguments import JsonArgumentParser
from scheduler.models.chat.parse.output_deltas import (
    ArgumentsDelta,
    OutputDelta,
    ToolCallEnd,
    ToolCallStart,
)
from scheduler.models.chat.parse.stream_cursor import Incremental, ParseError, StreamCursor
from scheduler.models.chat.parse.tagged_arguments import TaggedArgumentParser
from scheduler.models.chat.special_tokens import PLACEHOLDER

_NAME = re.compile(r"[\w.:/-]+")
_SEPARATORS = re.compile(r"[\s;,]*")
_COULD_BE_TEXT = 2  # characters of an opener


class ToolParser:
    """Until a call has its name, nothing is handed on, and the text can still be read as text.

    After that it is a call whatever follows. If its arguments make no sense, they are handed on
    as they were written, so that the client can tell the model.
    """

    def __init__(
        self, cursor: StreamCursor, tools: Mapping[str, Schema], emit: Callable[[OutputDelta], None]
    ) -> None:
        self.truncated = False  # the cap ended the answer
        self._cursor = cursor
        self._tools = tools
        self._emit = emit
        self._open = self._has_arguments = False

    def parse_calls(self, calls: ToolCallSyntax) -> Incremental[bool]:
        """Passes over a run of calls, or stays where it is."""
        cursor = self._cursor
        start = self._cursor.position
        opened = (yield from cursor.match_markup(calls.opener)) is not None
        # After a special token the model surely means a call, even of a tool that is not there.
        marked = bool(PLACEHOLDER.search(cursor.text, start, cursor.position))
        if opened and (yield from self._call(calls, marked)):
            yield from self._further(calls, marked)
            if not (yield from cursor.skip_markup(calls.closer)) and calls.closer:
                yield from cursor.skip_markup("} " + calls.closer)  # one brace too many
        elif not (
            opened and calls.opener.endswith("[") and (yield from cursor.skip_markup(calls.closer))
        ):
            begun = calls.opener and (opened or len(cursor.text[start:]) > _COULD_BE_TEXT)
            if not (begun and self._cut_short):
                cursor.position = start
                return False
        if self._cut_short:
            cursor.position = len(cursor.text)
        return True

    def _further(self, calls: ToolCallSyntax, marked: bool) -> Incremental[None]:
        while True:
            end = self._cursor.position
            yield from self._cursor.skip_markup(calls.separator)
            yield from self._cursor.read_while(_SEPARATORS)
            if not (yield from self._call(calls, marked)):
                self._cursor.position = end
                return

    @property
    def _cut_short(self) -> bool:
        """Whether the cap fell inside what is being read. Half of a marker is not text."""
        return self.truncated and self._cursor.hit_end

    def parse_named_call(self, name: str, calls: ToolCallSyntax) -> Incremental[bool]:
        """The arguments of a call whose name has been read elsewhere."""
        try:
            self._begin(name, True)
            yield from self._arguments(name, calls)
        except ParseError:
            if not self._open:
                return False
            yield from self._salvage(calls)
        self._end()
        return True

    def _call(self, calls: ToolCallSyntax, marked: bool) -> Incremental[bool]:
        cursor = self._cursor
        start = self._cursor.position
        try:
            if calls.is_json_object:
                yield from self._envelope(calls, marked)
            elif holes := (yield from cursor.match_markup(calls.head)):
                self._check(holes["name"], marked)
                if (yield from self._arguments_follow(calls)):
                    self._begin(holes["name"], marked)
                    yield from self._arguments(holes["name"], calls)
                    yield from cursor.skip_markup(calls.tail)
        except ParseError:
            if self._open:
                yield from self._salvage(calls)
        if not self._open:
            cursor.position = start
            return False
        self._end()
        return True

    def _arguments_follow(self, calls: ToolCallSyntax) -> Incremental[bool]:
        if isinstance(calls.arguments, TaggedArguments):
            forms = (calls.arguments.head, calls.tail or calls.closer)
            return (yield from self._cursor.looking_at(*forms))
        return (yield from self._cursor.looking_at(calls.arguments.brackets[0], '"'))

    def _envelope(self, calls: ToolCallSyntax, marked: bool) -> Incremental[None]:
        cursor = self._cursor
        silent = JsonArgumentParser(cursor, SchemaResolver(ANY_SCHEMA), lambda _: None)
        closer = yield from silent.open_bracket("{")
        name = None
        arguments_at = None
        while (yield from silent.has_next_item(closer)):
            key = yield from silent.parse_key()
            if key == "name":
                name = (yield from silent.parse_string()) or ""
                self._check(name, marked)
            elif key in ("arguments", "parameters") and name:
                self._begin(name, marked)
                yield from self._arguments(name, calls)
                yield from self._rest_of_envelope(silent)
                return
            elif key in ("arguments", "parameters", "type", "id") or marked:
                arguments_at = (
                    cursor.position if key in ("arguments", "parameters") else arguments_at
                )
                yield from silent.parse_value(ANY_SCHEMA)
            else:
                raise ParseError
        self._begin(name or "", marked)
        if arguments_at is None:
            self._write("{}")
        else:
            end = cursor.position
            cursor.position = arguments_at
            yield from self._arguments(name or "", calls)
            cursor.position = end

    def _rest_of_envelope(self, silent: JsonArgumentParser) -> Incremental[None]:
        """The arguments are whole by now, so a missing brace is forgiven."""
        end = self._cursor.position
        with suppress(ParseError):
            while (yield from silent.has_next_item("}")):
                yield from silent.parse_key()
                yield from silent.parse_value(ANY_SCHEMA)
            end = self._cursor.position
        self._cursor.position = end

    def _arguments(self, name: str, calls: ToolCallSyntax) -> Incremental[None]:
        schemas = SchemaResolver(self._tools.get(name, ANY_SCHEMA))
        notation = calls.arguments
        if isinstance(notation, TaggedArguments):
            yield from TaggedArgumentParser(
                self._cursor, schemas, self._write, calls, notation
            ).parse_object(schemas.root)
            return
        literals = JsonArgumentParser(self._cursor, schemas, self._write, notation.quote)
        if (
            notation == JSON_ARGUMENTS
            and (text := (yield from literals.parse_string())) is not None
        ):
            self._write(
                coerce_to_json(text or "{}", {"object"})
            )  # JSON inside a string, as in the API
        elif (yield from self._cursor.skip_markup("null")):
            self._write("{}")
        else:
            yield from literals.parse_object(schemas.root)

    def _salvage(self, calls: ToolCallSyntax) -> Incremental[None]:
        cursor = self._cursor
        end = calls.closer.lstrip("]") if calls.is_json_object else calls.tail or calls.closer
        end = end or calls.separator
        if self._cut_short:
            cursor.position = len(cursor.text)
            return
        while character := (yield from cursor.read_until(cursor.first_chars(end), self._write_raw)):
            if (yield from cursor.looking_at(end)):
                yield from cursor.skip_markup(end if end != calls.separator else "")
                return
            cursor.position += 1
            self._write_raw(character)

    def _check(self, name: str, marked: bool) -> None:
        if name not in self._tools and not (marked and _NAME.fullmatch(name)):
            raise ParseError

    def _begin(self, name: str, marked: bool) -> None:
        self._check(name, marked)
        self._open = True
        self._has_arguments = False
        self._emit(ToolCallStart(name))

    def _end(self) -> None:
        self._open = False
        if not self._has_arguments:  # Clients take no text at all for a whole, empty object.
            self._write("{")
        if not self._cut_short:
            self._emit(ToolCallEnd())

    def _write(self, text: str) -> None:
        if text:
            self._has_arguments = True
            self._emit(ArgumentsDelta(text))

    def _write_raw(self, text: str) -> None:
        self._write(self._cursor.special_tokens.to_visible_text(text))
