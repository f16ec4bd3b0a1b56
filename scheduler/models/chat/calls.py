"""Reads a run of tool calls, in any family's syntax."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from scheduler.models.chat.cursor import Broken, Cursor, Waiting
from scheduler.models.chat.family import JSON, Calls, Tagged
from scheduler.models.chat.literals import Literals
from scheduler.models.chat.marks import MARK
from scheduler.models.chat.parts import Arguments, CallEnd, CallStart, Part
from scheduler.models.chat.schemas import ANYTHING, Schema, Schemas, typed
from scheduler.models.chat.tags import Tags

_NAME = re.compile(r"[\w.:/-]+")
_SEPARATORS = re.compile(r"[\s;,]*")
_COULD_BE_TEXT = 2  # characters of an opener


class CallReader:
    """Until a call has its name, nothing is handed on, and the text can still be read as text.

    After that it is a call whatever follows. If its arguments make no sense, they are handed on
    as they were written, so that the client can tell the model.
    """

    def __init__(
        self, cursor: Cursor, tools: Mapping[str, Schema], emit: Callable[[Part], None]
    ) -> None:
        self.cut = False  # the cap ended the answer
        self._cursor, self._tools, self._emit = cursor, tools, emit
        self._open = self._has_arguments = False

    def run(self, calls: Calls) -> Waiting[bool]:
        """Passes over a run of calls, or stays where it is."""
        cursor, start = self._cursor, self._cursor.at
        opened = (yield from cursor.form(calls.opener)) is not None
        # After a special token the model surely means a call, even of a tool that is not there.
        marked = bool(MARK.search(cursor.text, start, cursor.at))
        if opened and (yield from self._call(calls, marked)):
            yield from self._further(calls, marked)
            if not (yield from cursor.skip(calls.closer)) and calls.closer:
                yield from cursor.skip("} " + calls.closer)  # one brace too many
        elif not (opened and calls.opener.endswith("[") and (yield from cursor.skip(calls.closer))):
            begun = calls.opener and (opened or len(cursor.text[start:]) > _COULD_BE_TEXT)
            if not (begun and self._cut_short):
                cursor.at = start
                return False
        if self._cut_short:
            cursor.at = len(cursor.text)
        return True

    def _further(self, calls: Calls, marked: bool) -> Waiting[None]:
        while True:
            end = self._cursor.at
            yield from self._cursor.skip(calls.between)
            yield from self._cursor.run(_SEPARATORS)
            if not (yield from self._call(calls, marked)):
                self._cursor.at = end
                return

    @property
    def _cut_short(self) -> bool:
        """Whether the cap fell inside what is being read. Half of a marker is not text."""
        return self.cut and self._cursor.ran_out

    def named(self, name: str, calls: Calls) -> Waiting[bool]:
        """The arguments of a call whose name has been read elsewhere."""
        try:
            self._begin(name, True)
            yield from self._arguments(name, calls)
        except Broken:
            if not self._open:
                return False
            yield from self._salvage(calls)
        self._end()
        return True

    def _call(self, calls: Calls, marked: bool) -> Waiting[bool]:
        cursor, start = self._cursor, self._cursor.at
        try:
            if calls.enveloped:
                yield from self._envelope(calls, marked)
            elif holes := (yield from cursor.form(calls.head)):
                self._check(holes["name"], marked)
                if (yield from self._arguments_follow(calls)):
                    self._begin(holes["name"], marked)
                    yield from self._arguments(holes["name"], calls)
                    yield from cursor.skip(calls.tail)
        except Broken:
            if self._open:
                yield from self._salvage(calls)
        if not self._open:
            cursor.at = start
            return False
        self._end()
        return True

    def _arguments_follow(self, calls: Calls) -> Waiting[bool]:
        if isinstance(calls.arguments, Tagged):
            forms = (calls.arguments.head, calls.tail or calls.closer)
            return (yield from self._cursor.sees(*forms))
        return (yield from self._cursor.sees(calls.arguments.brackets[0], '"'))

    def _envelope(self, calls: Calls, marked: bool) -> Waiting[None]:
        cursor = self._cursor
        silent = Literals(cursor, Schemas(ANYTHING), lambda _: None)
        closer = yield from silent.open("{")
        name, arguments_at = None, None
        while (yield from silent.more(closer)):
            key = yield from silent.key()
            if key == "name":
                name = (yield from silent.string()) or ""
                self._check(name, marked)
            elif key in ("arguments", "parameters") and name:
                self._begin(name, marked)
                yield from self._arguments(name, calls)
                yield from self._rest_of_envelope(silent)
                return
            elif key in ("arguments", "parameters", "type", "id") or marked:
                arguments_at = cursor.at if key in ("arguments", "parameters") else arguments_at
                yield from silent.value(ANYTHING)
            else:
                raise Broken
        self._begin(name or "", marked)
        if arguments_at is None:
            self._write("{}")
        else:
            end, cursor.at = cursor.at, arguments_at
            yield from self._arguments(name or "", calls)
            cursor.at = end

    def _rest_of_envelope(self, silent: Literals) -> Waiting[None]:
        """The arguments are whole by now, so a missing brace is forgiven."""
        end = self._cursor.at
        with suppress(Broken):
            while (yield from silent.more("}")):
                yield from silent.key()
                yield from silent.value(ANYTHING)
            end = self._cursor.at
        self._cursor.at = end

    def _arguments(self, name: str, calls: Calls) -> Waiting[None]:
        schemas, notation = Schemas(self._tools.get(name, ANYTHING)), calls.arguments
        if isinstance(notation, Tagged):
            yield from Tags(self._cursor, schemas, self._write, calls, notation).members(
                schemas.root
            )
            return
        literals = Literals(self._cursor, schemas, self._write, notation.quote)
        if notation == JSON and (text := (yield from literals.string())) is not None:
            self._write(typed(text or "{}", {"object"}))  # JSON inside a string, as in the API
        elif (yield from self._cursor.skip("null")):
            self._write("{}")
        else:
            yield from literals.members(schemas.root)

    def _salvage(self, calls: Calls) -> Waiting[None]:
        cursor = self._cursor
        end = calls.closer.lstrip("]") if calls.enveloped else calls.tail or calls.closer
        end = end or calls.between
        if self._cut_short:
            cursor.at = len(cursor.text)
            return
        while character := (yield from cursor.until(cursor.first(end), self._write_raw)):
            if (yield from cursor.sees(end)):
                yield from cursor.skip(end if end != calls.between else "")
                return
            cursor.at += 1
            self._write_raw(character)

    def _check(self, name: str, marked: bool) -> None:
        if name not in self._tools and not (marked and _NAME.fullmatch(name)):
            raise Broken

    def _begin(self, name: str, marked: bool) -> None:
        self._check(name, marked)
        self._open, self._has_arguments = True, False
        self._emit(CallStart(name))

    def _end(self) -> None:
        self._open = False
        if not self._has_arguments:  # Clients take no text at all for a whole, empty object.
            self._write("{")
        if not self._cut_short:
            self._emit(CallEnd())

    def _write(self, text: str) -> None:
        if text:
            self._has_arguments = True
            self._emit(Arguments(text))

    def _write_raw(self, text: str) -> None:
        self._write(self._cursor.marks.plain(text))
