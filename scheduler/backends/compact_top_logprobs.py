"""Compact storage for `top_logprobs`, of which one answer may hold millions of entries."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class TopLogprobs(Sequence[tuple[int, float]]):
    """A sequence of (token, log-probability) pairs that takes a tenth of a list's memory."""

    __slots__ = ("_logprobs", "_tokens")

    def __init__(self, tokens: Iterable[int], logprobs: Iterable[float]) -> None:
        self._tokens = array("i", tokens)
        self._logprobs = array("d", logprobs)

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self._tokens, self._logprobs, strict=True)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]
