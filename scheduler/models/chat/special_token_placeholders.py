"""Keeps a model's special tokens apart from ordinary text that only spells them.

The detokenizer writes each special token as a placeholder: a single lone surrogate character.
Decoded UTF-8 never contains a lone surrogate, so no text can pass for a placeholder. A model that
spells out "<tool_call>" in ordinary tokens has therefore not called a tool.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

# All the placeholders, as a range to put in a regular expression's character class.
PLACEHOLDER_RANGE = "\ud800-\udfff"
PLACEHOLDER = re.compile(f"[{PLACEHOLDER_RANGE}]")
_FIRST_SURROGATE = 0xD800
_SURROGATE_COUNT = 2048


class SpecialToken(NamedTuple):
    """A token that the tokenizer matches by its exact spelling, such as "<|im_end|>"."""

    token: int
    spelling: str
    visible: bool  # Whether clients see the spelling when no parser consumes the token.


def trie_regex(strings: Iterable[str]) -> str:
    """Returns a regular expression that matches the longest of the given strings.

    The expression is nested by common prefix, because a flat list of alternatives is slow for a
    vocabulary with thousands of special tokens.
    """
    ordered = sorted(set(strings))
    if not ordered:
        return "(?!)"  # This never matches.
    prefix = os.path.commonprefix(ordered)  # noqa: RUF071  (these are not paths)
    suffixes = [string[len(prefix) :] for string in ordered]
    groups = groupby(filter(None, suffixes), lambda suffix: suffix[0])
    branches = [trie_regex(group) for _, group in groups]
    if not branches:
        return re.escape(prefix)
    optional = "?" if "" in suffixes else ""
    return f"{re.escape(prefix)}(?:{'|'.join(branches)}){optional}"


class SpecialTokens:
    """Converts special tokens between ids, text such as "<|im_end|>", and placeholder characters.

    A placeholder is a lone Unicode surrogate, which no ordinary output can contain. There are 2,048
    surrogates, so only the first 2,048 tokens get one.
    """

    def __init__(self, specials: Sequence[SpecialToken] = ()) -> None:
        self.by_placeholder = {
            chr(_FIRST_SURROGATE + index): special
            for index, special in enumerate(specials[:_SURROGATE_COUNT])
        }
        self.placeholder_by_token: dict[int, str] = {}
        self._placeholder_by_spelling: dict[str, str] = {}
        # These two are tables for `str.translate`.
        self._spellings: dict[int, str] = {}
        self._visible_spellings: dict[int, str] = {}
        for placeholder, special in self.by_placeholder.items():
            self.placeholder_by_token[special.token] = placeholder
            self._placeholder_by_spelling[special.spelling] = placeholder
            self._spellings[ord(placeholder)] = special.spelling
            self._visible_spellings[ord(placeholder)] = special.spelling if special.visible else ""
        self._any_spelling = re.compile(trie_regex(self._placeholder_by_spelling))

    def to_placeholders(self, text: str) -> str:
        """Replaces each "<|im_end|>" or the like with the character that stands for that token."""
        return self._any_spelling.sub(lambda match: self._placeholder_by_spelling[match[0]], text)

    def to_visible_text(self, text: str) -> str:
        """Returns detokenized output as a client should see it, without placeholder characters.

        Each placeholder stands for a special token. A tag such as <think> becomes its text, and a
        control token is dropped.
        """
        return text if text.isascii() else text.translate(self._visible_spellings)

    def to_spellings(self, text: str) -> str:
        """Replaces each character that stands for a special token with that token's text."""
        return text.translate(self._spellings)

    def split(self, text: str) -> list[str | int]:
        """Splits text into ordinary strings and the ids of the special tokens between them."""
        pieces = filter(None, re.split(f"([{PLACEHOLDER_RANGE}])", text))
        return [
            self.by_placeholder[piece].token if piece in self.by_placeholder else piece
            for piece in pieces
        ]
