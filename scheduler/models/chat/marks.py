"""Keeps a model's special tokens apart from text that only spells them.

In generated text, such a token stands as one lone surrogate, its mark. Decoded UTF-8 never holds
one, so nothing that a model or a user writes can pass for a mark.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from typing import NamedTuple

MARK_RANGE = "\ud800-\udfff"
MARK = re.compile(f"[{MARK_RANGE}]")
_FIRST_MARK, _MARKS = 0xD800, 2048


class Special(NamedTuple):
    token: int
    spelling: str
    shown: bool  # whether it is spelled out where no format gives it a meaning


def any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a tree, since a vocabulary can have thousands."""
    if not (ordered := sorted(set(spellings))):
        return "(?!)"
    shared = os.path.commonprefix(ordered)  # noqa: RUF071  (these are not paths)
    rests = [spelling[len(shared) :] for spelling in ordered]
    branches = [any_of(group) for _, group in groupby(filter(None, rests), lambda rest: rest[0])]
    tree = f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else ""
    return re.escape(shared) + tree


class Marks:
    def __init__(self, specials: Sequence[Special] = ()) -> None:
        """Only the first 2,048 get a mark."""
        self.specials = {chr(_FIRST_MARK + i): s for i, s in enumerate(islice(specials, _MARKS))}
        self.of_token = {special.token: mark for mark, special in self.specials.items()}
        self._of_spelling = {special.spelling: mark for mark, special in self.specials.items()}
        self._spelling = re.compile(any_of(self._of_spelling))
        self._plain = {ord(mark): s.spelling * s.shown for mark, s in self.specials.items()}
        self._spelled = {ord(mark): s.spelling for mark, s in self.specials.items()}

    def mark(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._of_spelling[found[0]], text)

    def plain(self, text: str) -> str:
        """As a reader should see it: without control tokens."""
        return text if text.isascii() else text.translate(self._plain)

    def spelled(self, text: str) -> str:
        return text.translate(self._spelled)

    def split(self, marked: str) -> list[str | int]:
        """Runs of text, and the tokens between them."""
        runs = filter(None, re.split(f"([{MARK_RANGE}])", marked))
        return [self.specials[run].token if run in self.specials else run for run in runs]
