"""Carries out the core's operations on llama.cpp's sequences."""

from __future__ import annotations

import ctypes
from typing import Any

from scheduler.backends.llama.library import llama
from scheduler.core.plan import Drop, Op, Restore, Save, Share


class Sequences:
    def __init__(self, context: Any, count: int, window_tokens: int) -> None:
        self.ids: dict[int, int] = {}  # from a request's to its sequence's
        self._context, self._window_tokens = context, window_tokens
        self._memory = llama.llama_get_memory(context)
        self._free = list(reversed(range(count)))
        self._saved: dict[int, ctypes.Array[ctypes.c_uint8]] = {}

    def __len__(self) -> int:
        return len(self.ids) + len(self._saved)

    def claim(self, id: int) -> int:
        self.ids[id] = self._free.pop()
        return self.ids[id]

    def drop(self, id: int) -> None:
        self._saved.pop(id, None)
        if (sequence := self.ids.pop(id, None)) is not None:
            llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
            self._free.append(sequence)

    def apply(self, op: Op) -> bool:
        """False if the request's cells were lost."""
        match op:
            case Drop():
                self.drop(op.id)
            case Save():
                return self._save(op.id)
            case Restore():
                return self._restore(op.id)
            case Share():
                source = self.ids.get(op.source)
                if source is None or op.cells < self._shortest_prefix(source):
                    return False
                llama.llama_memory_seq_cp(self._memory, source, self.claim(op.id), 0, op.cells)
        return True

    def shortest_prefixes(self) -> dict[int, int]:
        if not self._window_tokens:
            return {}
        return {
            id: n for id, sequence in self.ids.items() if (n := self._shortest_prefix(sequence))
        }

    def _shortest_prefix(self, sequence: int) -> int:
        """Cells that have left a sliding window may be overwritten, and are never saved.

        A prefix is sound only if the whole window before its end is still there.
        """
        first: int = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return first + self._window_tokens if first > 0 else 0

    def _save(self, id: int) -> bool:
        if (sequence := self.ids.get(id)) is None:
            return False
        try:
            state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, sequence))()
            saved = llama.llama_state_seq_get_data(self._context, state, len(state), sequence)
        except MemoryError:
            saved = 0
        self.drop(id)
        if saved:
            self._saved[id] = state
        return bool(saved)

    def _restore(self, id: int) -> bool:
        if (state := self._saved.pop(id, None)) is None:
            return False
        if llama.llama_state_seq_set_data(self._context, state, len(state), self.claim(id)):
            return True
        self.drop(id)
        return False
