"""A place in text that is still being written.

Its methods are generators, which yield when they need more text. So a parser reads as if it had
the whole answer, and gives the same result wherever the pieces were cut.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from scheduler.models.chat.marks import MARK_RANGE, Marks

T = TypeVar("T")
Waiting: TypeAlias = Generator[None, None, T]
Emit = Callable[[str], object]

_ATOM = re.compile(
    rf"\$(?:name|key|type|id)|[{MARK_RANGE}]|[^\s$>{MARK_RANGE}]*>|[^\s$>{MARK_RANGE}]+"
)
_SPACES = re.compile(r"\s*")
_LONGEST_HOLE = 256


class Broken(Exception):
    """The text does not go on as its format says."""


@lru_cache(4096)
def _atoms(marks: Marks, form: str) -> list[str]:
    """The pieces of a form between which whitespace is free."""
    return _ATOM.findall(marks.mark(form))


@lru_cache(4096)
def _none_of(characters: str, marks_too: bool = False) -> re.Pattern[str]:
    excluded = re.escape(characters) + MARK_RANGE * marks_too
    return re.compile(f"[^{excluded}]*" if excluded else "(?s).*")


class Cursor:
    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self.text = ""
        self.at = 0
        self.ended = False
        self.ran_out = False  # a parser has asked for more than there will ever be

    def first(self, *forms: str) -> str:
        """The characters with which these forms begin."""
        return "".join(atoms[0][0] for form in forms if (atoms := _atoms(self.marks, form)))

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        self.ran_out |= self.at == len(self.text)
        return self.text[self.at : self.at + 1]

    def take(self, literal: str) -> Waiting[bool]:
        while not self.text.startswith(literal, self.at):
            if not literal.startswith(self.text[self.at : self.at + len(literal)]):
                return False
            if self.ended:
                self.ran_out = True
                return False
            yield
        self.at += len(literal)
        return True

    def run(self, characters: re.Pattern[str], emit: Emit | None = None) -> Waiting[str]:
        """Passes over a run of one class of characters, and hands it to `emit` as it grows."""
        start = self.at
        while (yield from self.peek()):
            found = characters.match(self.text, self.at)
            if not found or not found[0]:
                break
            self.at = found.end()
            if emit:
                emit(found[0])
        return self.text[start : self.at]

    def until(self, characters: str, emit: Emit) -> Waiting[str]:
        """Stops before one of them, and returns it."""
        yield from self.run(_none_of(characters), emit)
        return (yield from self.peek())

    def spaces(self) -> Waiting[str]:
        """Passes over whitespace, and returns the next character."""
        yield from self.run(_SPACES)
        return (yield from self.peek())

    def form(self, form: str) -> Waiting[dict[str, str] | None]:
        """Passes over a form and returns its holes, or stays where it is."""
        start, holes, atoms = self.at, {}, _atoms(self.marks, form)
        for atom, following in zip(atoms, [*atoms[1:], ""], strict=False):
            yield from self.spaces()
            if atom.startswith("$"):
                text = yield from self.run(_none_of("\n" + (following[:1] or "<({"), True))
                holes[atom[1:]] = text.strip()
                fits = 0 < len(text) <= _LONGEST_HOLE
            else:
                fits = yield from self.take(atom)
            if not fits:
                self.at = start
                return None
        return holes

    def skip(self, form: str) -> Waiting[bool]:
        return bool(form) and (yield from self.form(form)) is not None

    def sees(self, *forms: str) -> Waiting[bool]:
        """Whether one of them comes next."""
        start = self.at
        for form in forms:
            if (yield from self.skip(form)):
                self.at = start
                return True
        return False

    def through(self, form: str, emit: Emit) -> Waiting[bool]:
        """Hands on the text before a form, and passes over the form if it ever comes."""
        while character := (yield from self.until(self.first(form), emit)):
            if (yield from self.skip(form)):
                return True
            self.at += 1
            emit(character)
        return False
