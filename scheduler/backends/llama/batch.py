"""A `llama_batch` over arrays that Python fills without a call per token."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from scheduler.backends.llama.library import llama


class Batch:
    def __init__(self, capacity: int, sequences: int) -> None:
        self.size = 0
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

    def add(self, sequence: int, start: int, tokens: Sequence[int], logits: bool) -> int:
        """Returns the row of the last token."""
        first, count = self.size, len(tokens)
        end = first + count
        if end > self._capacity:  # llama.cpp would abort the process
            raise AssertionError(f"a batch of {end} tokens is over {self._capacity}")
        self._tokens[first:end] = tokens
        self._positions[first:end] = range(start, start + count)
        self._sequence_of[first:end] = [ctypes.addressof(self._sequence_ids) + 4 * sequence] * count
        self._logits[first:end] = [0] * (count - 1) + [logits]
        self.size = self.struct.n_tokens = end
        return end - 1
