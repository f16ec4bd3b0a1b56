"""Indexes a text by its n-grams, so that an answer's last tokens are found in constant time."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

# A text is indexed by its n-grams of these lengths, and the longest is looked up first.
_NGRAM_LENGTHS = (8, 4, 2)
MAX_NGRAM = _NGRAM_LENGTHS[0]
# This token separates two texts in one index. Like an image's negative tokens, it is never drafted.
SEPARATOR = -1

_MAX_TABLE_SIZE = 1 << 20
# This many tokens of recent answers are kept, for each of this many tenants.
_RECENT_TOKENS = 32768
_RECENT_TENANTS = 128

NgramHashes = tuple[int, int, int]


def ngram_hashes(last: Sequence[Any]) -> Any:
    """Returns the hashes of the 8-gram, 4-gram and 2-gram that end a list of eight tokens.

    Given eight numpy arrays instead, it hashes many positions at once and returns three arrays.
    """
    a, b, c, d, e, f, g, h = last
    two = h * 0x9E3779B97F + g * 0xC2B2AE3D27
    four = two + f * 0x165667B19F + e * 0x85EBCA77C3 + 0x27D4EB2F17
    eight = four + d * 0xD6E8FEB867 + c * 0xA0761D6479 + b * 0xE7037ED1A1 + a * 0x8EBC6AF09D
    return (eight + 0x589965CC75) >> 20, four >> 20, two >> 20


class NgramIndex:
    """A text, with a hash table from each n-gram to the position after its latest occurrence.

    The text is padded in front with separators, so position 0 can stand for "not found". The table
    is sized for `spare_tokens` more tokens, and never grows.
    """

    def __init__(self, tokens: Sequence[int], spare_tokens: int) -> None:
        self.tokens = array("i", [SEPARATOR] * MAX_NGRAM)
        table_size = min(_MAX_TABLE_SIZE, 1 << (4 * (len(tokens) + spare_tokens)).bit_length())
        self._table = array("i", bytes(4 * table_size))
        self._mask = table_size - 1
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        start = len(self.tokens)
        self.tokens.extend(tokens)
        padded = np.array(self.tokens[start - MAX_NGRAM :], np.int64)
        positions = np.arange(start, len(self.tokens), dtype=np.intc)
        table = np.frombuffer(self._table, np.intc)
        for hashes in ngram_hashes([padded[i : i + len(positions)] for i in range(MAX_NGRAM)]):
            table[hashes & self._mask] = positions

    def append(self, token: int, hashes: NgramHashes) -> None:
        """Adds one token to the text. `hashes` are those of the n-grams just before the token."""
        table = self._table
        mask = self._mask
        table[hashes[0] & mask] = table[hashes[1] & mask] = table[hashes[2] & mask] = len(
            self.tokens
        )
        self.tokens.append(token)

    def find(self, hashes: NgramHashes, text: Sequence[int], limit: int) -> tuple[int, int]:
        """Looks for the last tokens of `text` in the indexed text, to draft what followed them.

        `hashes` are the hashes of the n-grams that end `text`. Returns the position after the match
        and the match's length, capped at `limit`, or (0, 0) if there is no match.
        """
        for ngram_hash, length in zip(hashes, _NGRAM_LENGTHS, strict=True):
            position = self._table[ngram_hash & self._mask]
            if position:
                # Hashes collide, so the tokens themselves must be compared.
                matched = self.match_length(position, text, limit)
                if matched >= length:
                    return position, matched
        return 0, 0

    def match_length(self, position: int, text: Sequence[int], limit: int) -> int:
        """Returns how many of `text`'s last tokens equal the indexed tokens before `position`.

        The count stops at `limit`.
        """
        tokens = self.tokens
        count = 0
        while count < limit and tokens[position - 1 - count] == text[-1 - count] != SEPARATOR:
            count += 1
        return count


class RecentAnswers:
    """An index of each tenant's latest answers. No tenant can draft from another's text."""

    def __init__(self) -> None:
        self._indexes = OrderedDict[str, NgramIndex]()  # The least recently extended is first.

    def for_tenant(self, tenant: str) -> NgramIndex | None:
        return self._indexes.get(tenant)

    def add(self, tenant: str, answer: Sequence[int]) -> None:
        """Adds a finished answer to its tenant's n-gram index, as a source of later drafts.

        If that index is full, its older half is dropped first.
        """
        half = _RECENT_TOKENS // 2
        index = self._indexes.pop(tenant, None)
        if index is None or len(index.tokens) + len(answer) > _RECENT_TOKENS:
            kept = index.tokens[-half:] if index else ()
            index = NgramIndex(kept, _RECENT_TOKENS - 1 - len(kept))
        index.extend([*answer[-half:], SEPARATOR])
        self._indexes[tenant] = index
        if len(self._indexes) > _RECENT_TENANTS:
            self._indexes.popitem(last=False)
