"""A read position in a model's output, for parsers that run while the output still grows.

The cursor's methods are generators, which yield whenever they need text that has not arrived yet.
A parser calls them with `yield from`, and so is written as if it had the whole answer. Its result
cannot depend on where the stream was cut into tokens. To backtrack, a parser resets `position`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from scheduler.models.chat.special_token_placeholders import PLACEHOLDER_RANGE, SpecialTokens

T = TypeVar("T")
# A parsing step that yields while it waits for more text, and then returns a `T`.
Incremental: TypeAlias = Generator[None, None, T]
# A callback that receives text as soon as it has been read.
Emit = Callable[[str], object]

# An atom of markup is a `$` field, a special token, or text up to a space or through a ">".
_ATOM = re.compile(
    r"\$(?:name|key|type|id)"
    rf"|[{PLACEHOLDER_RANGE}]"
    rf"|[^\s$>{PLACEHOLDER_RANGE}]*>"
    rf"|[^\s$>{PLACEHOLDER_RANGE}]+"
)
_SPACES = re.compile(r"\s*")
# Longer text is not a tool's name or an argument's key.
_MAX_FIELD_CHARS = 256


class ParseError(Exception):
    """The model's output does not follow the syntax that the parser expected."""


@lru_cache(4096)
def _atoms(special_tokens: SpecialTokens, markup: str) -> list[str]:
    """Splits a tag such as "<function=$name>" at each place where a model may add whitespace."""
    return _ATOM.findall(special_tokens.to_placeholders(markup))


@lru_cache(4096)
def _run_without(characters: str) -> re.Pattern[str]:
    """Returns a pattern that matches text up to the first of the given characters."""
    return re.compile(f"[^{re.escape(characters)}]*" if characters else "(?s).*")


@lru_cache(4096)
def _field_pattern(next_atom: str) -> re.Pattern[str]:
    """Returns the pattern for a variable part of a tag, such as `$name` in "<function=$name>".

    The value runs up to the first character of the tag's next piece, or, at the end of the tag, up
    to the opening bracket of a tool call's arguments.
    """
    stops = re.escape(next_atom[:1] or "<({")
    return re.compile(f"[^\n{stops}{PLACEHOLDER_RANGE}]*")


class StreamCursor:
    """The output that a model has generated so far, and how much of it has been parsed."""

    def __init__(self, special_tokens: SpecialTokens) -> None:
        self.special_tokens = special_tokens
        self.text = ""  # Special tokens are placeholder characters here.
        self.position = 0
        self.ended = False  # Whether `text` is the whole answer.
        self.hit_end = False  # Whether a parser has tried to read past the end of the answer.

    def first_chars(self, *markups: str) -> str:
        """Returns the first character of each given tag, for a parser to scan ahead to."""
        atom_lists = (_atoms(self.special_tokens, markup) for markup in markups)
        return "".join(atoms[0][0] for atoms in atom_lists if atoms)

    def peek(self) -> Incremental[str]:
        """Returns the next character without consuming it, or "" at the end of the answer."""
        while self.position == len(self.text):
            if self.ended:
                self.hit_end = True
                return ""
            yield
        return self.text[self.position]

    def skip_literal(self, literal: str) -> Incremental[bool]:
        """Consumes `literal` if exactly that text comes next, and returns whether it did."""
        while not self.text.startswith(literal, self.position):
            if not literal.startswith(self.text[self.position : self.position + len(literal)]):
                return False
            if self.ended:
                self.hit_end = True
                return False
            yield
        self.position += len(literal)
        return True

    def read_while(self, pattern: re.Pattern[str], emit: Emit | None = None) -> Incremental[str]:
        """Consumes and returns the text that matches a pattern, also passing it on to `emit`."""
        start = self.position
        while (yield from self.peek()):
            match = pattern.match(self.text, self.position)
            if not match or not match[0]:
                break
            self.position = match.end()
            if emit:
                emit(match[0])
        return self.text[start : self.position]

    def read_until(self, characters: str, emit: Emit) -> Incremental[str]:
        """Passes text to `emit` up to any of `characters`, and returns the one that it stops at.

        That character is not consumed. The result is "" at the end of the answer.
        """
        yield from self.read_while(_run_without(characters), emit)
        return (yield from self.peek())

    def skip_spaces(self) -> Incremental[str]:
        """Consumes whitespace, and returns the next character, or "" at the end of the answer."""
        yield from self.read_while(_SPACES)
        return (yield from self.peek())

    def match_markup(self, markup: str) -> Incremental[dict[str, str] | None]:
        """Consumes a tag such as "<function=$name>", and returns the values of its `$` fields.

        If the tag does not come next in the output, nothing is consumed and the result is None.
        """
        start = self.position
        fields = {}
        atoms = _atoms(self.special_tokens, markup)
        for atom, next_atom in zip(atoms, [*atoms[1:], ""], strict=False):
            yield from self.skip_spaces()
            if atom.startswith("$"):
                value = yield from self.read_while(_field_pattern(next_atom))
                fields[atom[1:]] = value.strip()
                matched = 0 < len(value) <= _MAX_FIELD_CHARS
            else:
                matched = yield from self.skip_literal(atom)
            if not matched:
                self.position = start
                return None
        return fields

    def skip_markup(self, markup: str) -> Incremental[bool]:
        """Consumes a tag if it comes next, and says whether it did. An empty tag never matches."""
        return bool(markup) and (yield from self.match_markup(markup)) is not None

    def looking_at(self, *markups: str) -> Incremental[bool]:
        """Returns whether any of the given tags comes next in the output, without consuming it."""
        start = self.position
        for markup in markups:
            if (yield from self.skip_markup(markup)):
                self.position = start
                return True
        return False

    def read_through(self, markup: str, emit: Emit) -> Incremental[bool]:
        """Passes the model's output to `emit` up to the tag `markup`, and then consumes that tag.

        Returns True if the tag was found, or False if the answer ended first.
        """
        while character := (yield from self.read_until(self.first_chars(markup), emit)):
            if (yield from self.skip_markup(markup)):
                return True
            self.position += 1
            emit(character)
        return False
