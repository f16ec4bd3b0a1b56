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

PLACEHOLDER_RANGE = "\ud800-\udfff"
PLACEHOLDER = re.compile(f"[{PLACEHOLDER_RANGE}]")
_FIRST_MARK = 0xD800
_MARKS = 2048


class SpecialToken(NamedTuple):
    token: int
    spelling: str
    visible: bool  # whether it is spelled out where no format gives it a meaning


def trie_regex(spellings: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a tree, since a vocabulary can have thousands."""
    if not (ordered := sorted(set(spellings))):
        return "(?!)"
    shared = os.path.commonprefix(ordered)  # noqa: RUF071  (these are not paths)
    rests = [spelling[len(shared) :] for spelling in ordered]
    branches = [
        trie_regex(group) for _, group in groupby(filter(None, rests), lambda rest: rest[0])
    ]
    tree = f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else ""
    return re.escape(shared) + tree


class SpecialTokens:
    def __init__(self, specials: Sequence[SpecialToken] = ()) -> None:
        """Only the first 2,048 get a mark."""
        self.by_placeholder = {
            chr(_FIRST_MARK + i): s for i, s in enumerate(islice(specials, _MARKS))
        }
        self.placeholder_by_token = {
            special.token: mark for mark, special in self.by_placeholder.items()
        }
        self._of_spelling = {
            special.spelling: mark for mark, special in self.by_placeholder.items()
        }
        self._spelling = re.compile(trie_regex(self._of_spelling))
        self._plain = {ord(mark): s.spelling * s.visible for mark, s in self.by_placeholder.items()}
        self._spelled = {ord(mark): s.spelling for mark, s in self.by_placeholder.items()}

    def to_placeholders(self, text: str) -> str:
        return self._spelling.sub(lambda found: self._of_spelling[found[0]], text)

    def to_visible_text(self, text: str) -> str:
        """As a reader should see it: without control tokens."""
        return text if text.isascii() else text.translate(self._plain)

    def to_spellings(self, text: str) -> str:
        return text.translate(self._spelled)

    def split(self, marked: str) -> list[str | int]:
        """Runs of text, and the tokens between them."""
        runs = filter(None, re.split(f"([{PLACEHOLDER_RANGE}])", marked))
        return [
            self.by_placeholder[run].token if run in self.by_placeholder else run for run in runs
        ]
