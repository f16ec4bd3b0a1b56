"""Reads arguments that stand between tags, and hands them on as JSON while they grow."""

from __future__ import annotations

import re
from typing import Any

from scheduler.models.chat.cursor import Broken, Cursor, Emit, Waiting
from scheduler.models.chat.family import Calls, Tagged
from scheduler.models.chat.literals import MAX_DEPTH, Literals
from scheduler.models.chat.schemas import Schemas, quoted, surely_text, typed

_BLANKS = re.compile(r"[ \t]*")


class Tags:
    def __init__(
        self, cursor: Cursor, schemas: Schemas, emit: Emit, calls: Calls, tagged: Tagged
    ) -> None:
        self._cursor, self._schemas, self._emit, self._tagged = cursor, schemas, emit, tagged
        self._call_ends = (calls.tail, calls.closer)  # a model may leave out the first
        self._run_end = calls.tail + calls.closer

    def members(self, schema: Any, end: str = "", depth: int = 0) -> Waiting[None]:
        self._emit("{")
        comma = ""
        while holes := (yield from self._head(*([end] if end else self._call_ends))):
            self._emit(f"{comma}{quoted(holes['key'])}: ")
            yield from self._value(self._schemas.member(schema, holes["key"]), holes, depth)
            comma = ", "
        self._emit("}")

    def _head(self, *ends: str) -> Waiting[dict[str, str] | None]:
        """The next argument's tag, or None once one of `ends` is next."""
        cursor = self._cursor
        if (yield from cursor.sees(*ends)):
            return None
        holes = yield from cursor.form(self._tagged.head)
        if holes is None or holes["key"].startswith("/"):
            raise Broken
        return holes

    def _value(self, schema: Any, holes: dict[str, str], depth: int) -> Waiting[None]:
        cursor, tagged = self._cursor, self._tagged
        kinds = self._schemas.kinds(schema)
        declared = {kind for kind, word in tagged.types.items() if word == holes.get("type")}
        kinds = kinds & declared or kinds
        tail = tagged.tail
        if tagged.head.endswith("\n"):
            start = cursor.at
            yield from cursor.run(_BLANKS)
            if not (yield from cursor.take("\n")):
                cursor.at = start
        if tagged.nested and (yield from self._has_children(tail, kinds)):
            yield from self._children(schema, kinds, tail, depth + 1)
        elif "string" not in kinds and (yield from cursor.sees("[", "{")):
            yield from Literals(cursor, self._schemas, self._emit).value(schema, depth)
        else:
            yield from self._text(kinds, self._schemas.choices(schema), tail)
        yield from cursor.skip(tail)

    def _has_children(self, tail: str, kinds: set[str]) -> Waiting[bool]:
        if (yield from self._cursor.sees(tail)):
            return "string" not in kinds and bool(kinds & {"array", "object"})
        return (yield from self._cursor.sees(self._tagged.head))

    def _children(self, schema: Any, kinds: set[str], tail: str, depth: int) -> Waiting[None]:
        if depth > MAX_DEPTH:
            raise Broken
        listed = yield from self._cursor.sees(self._tagged.head.replace("$key", "item"), tail)
        if "array" not in kinds or not listed:
            yield from self.members(schema, tail, depth)
            return
        self._emit("[")
        comma = ""
        while holes := (yield from self._head(tail)):
            self._emit(comma)
            yield from self._value(self._schemas.item(schema), holes, depth)
            comma = ", "
        self._emit("]")

    def _text(self, kinds: set[str], choices: list[str], tail: str) -> Waiting[None]:
        """It is held back only while it could still turn out not to be a string."""
        cursor, emit = self._cursor, self._emit
        newline = "\n" * self._tagged.tail.startswith("\n")
        held, flowing = "", False

        def add(text: str) -> None:
            nonlocal held, flowing
            held += cursor.marks.spelled(text)
            if not flowing and surely_text(held, kinds):
                flowing = True
                emit('"')
            if flowing:
                safe = held.removesuffix(newline)
                emit(quoted(safe)[1:-1])
                held = held[len(safe) :]

        while character := (yield from cursor.until(cursor.first(tail, self._run_end), add)):
            if (yield from self._ends_here(tail)):
                emit('"' if flowing else typed(held.removesuffix(newline), kinds, choices))
                return
            cursor.at += 1
            add(character)
        emit(quoted(held)[flowing:-1])
        raise Broken

    def _ends_here(self, tail: str) -> Waiting[bool]:
        """A file being written may itself hold the closing tag, so what follows it decides."""
        cursor, start = self._cursor, self._cursor.at
        if not (yield from cursor.skip(tail)):
            return (yield from cursor.sees(self._run_end))  # the model left the tag out
        ends = (yield from cursor.sees(self._tagged.head, *self._call_ends)) or not (
            yield from cursor.spaces()
        )
        cursor.at = start
        return ends
