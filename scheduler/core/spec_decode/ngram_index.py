"""Texts in which the latest tokens of an answer can be found again, in constant time."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

MAX_NGRAM = 8
SEPARATOR = -1  # between two texts. Like an image's cell, it is never drafted
_MOST_SLOTS = 1 << 20
_RECENT_TOKENS = 32768
_RECENT_TENANTS = 128

NgramHashes = tuple[int, int, int]


def ngram_hashes(last: Sequence[Any]) -> Any:
    """Hashes of the last 8, 4 and 2 of eight tokens. Eight arrays give arrays of them."""
    a, b, c, d, e, f, g, h = last
    two = h * 0x9E3779B97F + g * 0xC2B2AE3D27
    four = two + f * 0x165667B19F + e * 0x85EBCA77C3 + 0x27D4EB2F17
    eight = four + d * 0xD6E8FEB867 + c * 0xA0761D6479 + b * 0xE7037ED1A1 + a * 0x8EBC6AF09D
    return (eight + 0x589965CC75) >> 20, four >> 20, two >> 20


class NgramIndex:
    """Its table has the last place that followed each run of tokens. A place may be wrong, since
    hashes collide, so whoever asks must compare."""

    def __init__(self, tokens: Sequence[int], room: int) -> None:
        self.tokens = array("i", [SEPARATOR] * MAX_NGRAM)
        slots = min(_MOST_SLOTS, 1 << (4 * (len(tokens) + room)).bit_length())
        self._table = array("i", bytes(4 * slots))
        self._mask = slots - 1
        self.extend(tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        start = len(self.tokens)
        self.tokens.extend(tokens)
        known = np.array(self.tokens[start - MAX_NGRAM :], np.int64)
        places = np.arange(start, len(self.tokens), dtype=np.intc)
        table = np.frombuffer(self._table, np.intc)
        for keys in ngram_hashes([known[i : i + len(places)] for i in range(MAX_NGRAM)]):
            table[keys & self._mask] = places

    def append(self, token: int, keys: NgramHashes) -> None:
        """`keys` are of the tokens before it."""
        table = self._table
        mask = self._mask
        place = len(self.tokens)
        table[keys[0] & mask] = table[keys[1] & mask] = table[keys[2] & mask] = place
        self.tokens.append(token)

    def find(self, keys: NgramHashes, text: Sequence[int], most: int) -> tuple[int, int]:
        """A place, and how many of the last tokens of `text` stand before it too."""
        for key, least in zip(keys, (8, 4, 2), strict=True):
            place = self._table[key & self._mask]
            if place and (matched := self.matched(place, text, most)) >= least:
                return place, matched
        return 0, 0

    def matched(self, place: int, text: Sequence[int], most: int) -> int:
        tokens = self.tokens
        count = 0
        while count < most and tokens[place - 1 - count] == text[-1 - count] != SEPARATOR:
            count += 1
        return count


class RecentAnswers:
    """Each tenant's own. Nothing of one tenant's can be reached by another's name."""

    def __init__(self) -> None:
        self._corpora = OrderedDict[str, NgramIndex]()

    def for_tenant(self, tenant: str) -> NgramIndex | None:
        return self._corpora.get(tenant)

    def add(self, tenant: str, answer: Sequence[int]) -> None:
        corpus = self._corpora.pop(tenant, None)
        if corpus is None or len(corpus.tokens) + len(answer) > _RECENT_TOKENS:
            kept = corpus.tokens[-_RECENT_TOKENS // 2 :] if corpus else ()
            corpus = NgramIndex(kept, _RECENT_TOKENS - 1 - len(kept))
        corpus.extend([*answer[-_RECENT_TOKENS // 2 :], SEPARATOR])
        self._corpora[tenant] = corpus
        if len(self._corpora) > _RECENT_TENANTS:
            self._corpora.popitem(last=False)
