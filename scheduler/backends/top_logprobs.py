"""A compact form for a token's likeliest alternatives, of which an answer may hold millions."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any


class TopLogprobs(Sequence[tuple[int, float]]):
    """Tokens and their log-probabilities. It takes a tenth of the memory of a list of pairs."""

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
