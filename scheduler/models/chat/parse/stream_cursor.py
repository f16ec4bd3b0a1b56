"""A place in text that is still being written.

Its methods are generators, which yield when they need more text. So a parser reads as if it had
the whole answer, and gives the same result wherever the pieces were cut.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from scheduler.models.chat.special_tokens import PLACEHOLDER_RANGE, SpecialTokens

T = TypeVar("T")
Incremental: TypeAlias = Generator[None, None, T]
Emit = Callable[[str], object]

_ATOM = re.compile(
    rf"\$(?:name|key|type|id)|[{PLACEHOLDER_RANGE}]|[^\s$>{PLACEHOLDER_RANGE}]*>|[^\s$>{PLACEHOLDER_RANGE}]+"
)
_SPACES = re.compile(r"\s*")
_LONGEST_HOLE = 256


class ParseError(Exception):
    """The text does not go on as its format says."""


@lru_cache(4096)
def _atoms(marks: SpecialTokens, form: str) -> list[str]:
    """The pieces of a form between which whitespace is free."""
    return _ATOM.findall(marks.to_placeholders(form))


@lru_cache(4096)
def _none_of(characters: str, marks_too: bool = False) -> re.Pattern[str]:
    excluded = re.escape(characters) + PLACEHOLDER_RANGE * marks_too
    return re.compile(f"[^{excluded}]*" if excluded else "(?s).*")


class StreamCursor:
    def __init__(self, marks: SpecialTokens) -> None:
        self.special_tokens = marks
        self.text = ""
        self.position = 0
        self.ended = False
        self.hit_end = False  # a parser has asked for more than there will ever be

    def first_chars(self, *forms: str) -> str:
        """The characters with which these forms begin."""
        return "".join(
            atoms[0][0] for form in forms if (atoms := _atoms(self.special_tokens, form))
        )

    def peek(self) -> Incremental[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        self.hit_end |= self.position == len(self.text)
        return self.text[self.position : self.position + 1]

    def skip_literal(self, literal: str) -> Incremental[bool]:
        while not self.text.startswith(literal, self.position):
            if not literal.startswith(self.text[self.position : self.position + len(literal)]):
                return False
            if self.ended:
                self.hit_end = True
                return False
            yield
        self.position += len(literal)
        return True

    def read_while(self, characters: re.Pattern[str], emit: Emit | None = None) -> Incremental[str]:
        """Passes over a run of one class of characters, and hands it to `emit` as it grows."""
        start = self.position
        while (yield from self.peek()):
            found = characters.match(self.text, self.position)
            if not found or not found[0]:
                break
            self.position = found.end()
            if emit:
                emit(found[0])
        return self.text[start : self.position]

    def read_until(self, characters: str, emit: Emit) -> Incremental[str]:
        """Stops before one of them, and returns it."""
        yield from self.read_while(_none_of(characters), emit)
        return (yield from self.peek())

    def skip_spaces(self) -> Incremental[str]:
        """Passes over whitespace, and returns the next character."""
        yield from self.read_while(_SPACES)
        return (yield from self.peek())

    def match_markup(self, form: str) -> Incremental[dict[str, str] | None]:
        """Passes over a form and returns its holes, or stays where it is."""
        start = self.position
        holes = {}
        atoms = _atoms(self.special_tokens, form)
        for atom, following in zip(atoms, [*atoms[1:], ""], strict=False):
            yield from self.skip_spaces()
            if atom.startswith("$"):
                text = yield from self.read_while(_none_of("\n" + (following[:1] or "<({"), True))
                holes[atom[1:]] = text.strip()
                fits = 0 < len(text) <= _LONGEST_HOLE
            else:
                fits = yield from self.skip_literal(atom)
            if not fits:
                self.position = start
                return None
        return holes

    def skip_markup(self, form: str) -> Incremental[bool]:
        return bool(form) and (yield from self.match_markup(form)) is not None

    def looking_at(self, *forms: str) -> Incremental[bool]:
        """Whether one of them comes next."""
        start = self.position
        for form in forms:
            if (yield from self.skip_markup(form)):
                self.position = start
                return True
        return False

    def read_through(self, form: str, emit: Emit) -> Incremental[bool]:
        """Hands on the text before a form, and passes over the form if it ever comes."""
        while character := (yield from self.read_until(self.first_chars(form), emit)):
            if (yield from self.skip_markup(form)):
                return True
            self.position += 1
            emit(character)
        return False
