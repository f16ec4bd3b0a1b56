"""A `llama_batch` over arrays that Python fills without a call per token."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from scheduler.backends.llama.bindings import llama


class TokenBatch:
    def __init__(self, capacity: int, sequences: int) -> None:
        self._capacity = capacity
        self._tokens: Any = (ctypes.c_int32 * capacity)()
        self._positions: Any = (ctypes.c_int32 * capacity)()
        self._logits: Any = (ctypes.c_int8 * capacity)()
        self._sequence_ids = (ctypes.c_int32 * sequences)(*range(sequences))
        self._sequence_of = (ctypes.c_void_p * (capacity + 1))()
        self._ones = (ctypes.c_int32 * capacity)(*[1] * capacity)
        self.struct = llama.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=self._ones,
            seq_id=ctypes.cast(self._sequence_of, ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))),
            logits=self._logits,
        )

    def fill(
        self, runs: Iterable[tuple[int, int, Sequence[int], int]], every_row: bool = False
    ) -> None:
        """Each run is a sequence, a position, its tokens, and how many of the last need logits."""
        first = ctypes.addressof(self._sequence_ids)
        rows = [
            (token, start + i, first + 4 * sequence, every_row or i >= len(tokens) - logits)
            for sequence, start, tokens, logits in runs
            for i, token in enumerate(tokens)
        ]
        if (size := len(rows)) > self._capacity:  # llama.cpp would abort the process
            raise AssertionError(f"a batch of {size} tokens is over {self._capacity}")
        arrays = (self._tokens, self._positions, self._sequence_of, self._logits)
        for array, column in zip(arrays, zip(*rows, strict=True), strict=True):
            array[:size] = column
        self.struct.n_tokens = size
