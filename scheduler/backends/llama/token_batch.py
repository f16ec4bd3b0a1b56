"""Builds the `llama_batch` that `llama_decode` takes, without a ctypes call for each token."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

from scheduler.backends.llama.bindings import llama

# One sequence's part of a batch: its llama.cpp sequence id, the position of its first token, its
# tokens, and how many of the last tokens need logits.
TokenRun = tuple[int, int, Sequence[int], int]

_SEQ_ID_BYTES = ctypes.sizeof(ctypes.c_int32)


class TokenBatch:
    """A reusable `llama_batch` for up to `capacity` tokens, each of which is in one sequence."""

    def __init__(self, capacity: int, sequences: int) -> None:
        self._capacity = capacity
        self._tokens: Any = (ctypes.c_int32 * capacity)()
        self._positions: Any = (ctypes.c_int32 * capacity)()
        self._wants_logits: Any = (ctypes.c_int8 * capacity)()
        # llama.cpp wants a list of sequence ids for each token. Each list here is one entry of a
        # shared table of all the ids.
        self._seq_id_table = (ctypes.c_int32 * sequences)(*range(sequences))
        self._seq_id_pointers = (ctypes.c_void_p * (capacity + 1))()
        self._seq_id_counts = (ctypes.c_int32 * capacity)(*[1] * capacity)
        pointer_list_type = ctypes.POINTER(ctypes.POINTER(ctypes.c_int32))
        self.struct = llama.llama_batch(
            token=self._tokens,
            pos=self._positions,
            n_seq_id=self._seq_id_counts,
            seq_id=ctypes.cast(self._seq_id_pointers, pointer_list_type),
            logits=self._wants_logits,
        )

    def fill(self, runs: Iterable[TokenRun], all_logits: bool = False) -> None:
        """Replaces the batch's tokens. With `all_logits`, every token gets an output row."""
        table = ctypes.addressof(self._seq_id_table)
        rows = [
            (
                token,
                start + i,
                table + _SEQ_ID_BYTES * sequence,
                all_logits or i >= len(tokens) - num_logits,
            )
            for sequence, start, tokens, num_logits in runs
            for i, token in enumerate(tokens)
        ]
        size = len(rows)
        if size > self._capacity:  # llama.cpp would abort the process.
            raise AssertionError(f"a batch of {size} tokens is over {self._capacity}")
        arrays = (self._tokens, self._positions, self._seq_id_pointers, self._wants_logits)
        for array, column in zip(arrays, zip(*rows, strict=True), strict=True):
            array[:size] = column
        self.struct.n_tokens = size
