"""Carries out the core's operations on llama.cpp's sequences.

A line that an operation failed on is spoiled, and so is whatever is made from it. The core hears
of that when a request would go on from such a line, so no answer ever does.
"""

from __future__ import annotations

import ctypes
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.llama import bindings
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.core import step_plan as ops
from scheduler.core.settings import OffloadSize

_STATE_ONLY = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_FAR = 1 << 25  # a position that no pool reaches
_FREED_BUFFERS = 2
_LARGEST_FREED_BYTES = 512 << 20
_Blob = NDArray[np.uint8]
# Under M-RoPE an image has fewer positions than cells. From each of these cells on, so many fewer.
_Lags = tuple[tuple[int, int], ...]


@dataclass
class HostPageStore:
    """Host memory, which outlasts the model's stay on its devices."""

    pages: dict[int, _Blob] = field(default_factory=dict)
    lags: dict[int, _Lags] = field(default_factory=dict)  # by page
    # The first write to a new buffer faults on every page of it, so the last ones freed are reused.
    freed: deque[_Blob] = field(default_factory=lambda: deque(maxlen=_FREED_BUFFERS))

    def release(self, page: int) -> None:
        blob = self.pages.pop(page, None)
        if blob is not None and blob.flags.owndata and len(blob) <= _LARGEST_FREED_BYTES:
            self.freed.append(blob)

    def buffer(self, size: int) -> _Blob:
        for position, blob in enumerate(self.freed):
            if len(blob) == size:
                del self.freed[position]
                return blob
        return np.empty(size, np.uint8)


class SequenceTable:
    """With `whole`, llama.cpp cannot copy a part of a sequence, so all of it is the state."""

    def __init__(
        self, context: Any, count: int, size: OffloadSize, whole: bool, shelf: HostPageStore
    ) -> None:
        self.ids: dict[int, int] = {}  # from a line to its sequence
        self._shelf = shelf
        self.pages = shelf.pages
        self._page_lags = shelf.lags
        self._lags: dict[int, _Lags] = {}  # by line
        self.invalid: set[int] = set()
        self._context = context
        self._stateful = size.checkpoints
        self._whole = whole
        self._memory = llama.llama_get_memory(context)
        self._scratch, *self._free = reversed(range(count))
        self._far_window = self._one_far_cell() if size.window_tokens and not whole else None

    def __len__(self) -> int:
        return len(self.ids)

    def of(self, line: int) -> int:
        if line not in self.ids:
            self.ids[line] = self._free.pop()
        return self.ids[line]

    def position(self, line: int, cell: int) -> int:
        return cell - lags[-1][1] if (lags := self._lags_to(line, cell)) else cell

    def take_back(self, line: int, cells: int) -> None:
        if not bindings.remove(self._memory, self.of(line), self.position(line, cells), -1):
            self.invalid.add(line)

    def rewind(self, line: int, cells: int) -> None:
        """Take back any number of cells. A state or a window cannot be, so its line is spoiled."""
        if self._stateful:
            self._clear(self.of(line))
            self.invalid.add(line)
        else:
            self.take_back(line, cells)

    def note_position(self, line: int, cell: int, position: int) -> None:
        """After an image."""
        if position != self.position(line, cell):
            self._lags[line] = (*self._lags.get(line, ()), (cell, cell - position))

    def _lags_to(self, line: int, cell: int) -> _Lags:
        return (
            tuple(lag for lag in self._lags[line] if lag[0] <= cell) if line in self._lags else ()
        )

    def _follow_lags(self, op: ops.CacheOp) -> None:
        match op:
            case ops.ForkSequence(line, source, cells) if source in self._lags:
                self._lags[line] = self._lags_to(source, cells)
            case ops.TrimSequence(line, cells) if line in self._lags:
                self._lags[line] = self._lags_to(line, cells)
            case ops.SavePage(page, line, _, end) if line in self._lags:
                self._page_lags[page] = self._lags_to(line, end)
            case ops.RestorePage(page, line) if page in self._page_lags:
                self._lags[line] = self._page_lags.pop(page)
            case ops.DiscardPage(page):
                self._page_lags.pop(page, None)
            case ops.DropSequence(line):
                self._lags.pop(line, None)

    def pack(self, op: ops.ExportKV) -> ops.KVPayload | None:
        blobs = [self.pages.get(page) for page in op.pages]
        lags = [self._page_lags.get(page, ()) for page in op.pages]
        if op.cells:
            pooled = ops.SavePage(0, op.seq_id, 0, op.cells, op.size)
            blobs.insert(0, None if op.seq_id in self.invalid else self._copy_out(pooled))
            lags.insert(0, self._lags_to(op.seq_id, op.cells))
        pages = tuple(blob.tobytes() for blob in blobs if blob is not None)
        return ops.KVPayload(pages, tuple(lags)) if len(pages) == len(blobs) else None

    def unpack(self, op: ops.ImportKV, parcel: ops.KVPayload) -> None:
        for page, data, lags in zip(op.pages, parcel.pages, parcel.lags, strict=True):
            self.pages[page] = np.frombuffer(data, np.uint8)
            if lags:
                self._page_lags[page] = lags

    def apply(self, op: ops.CacheOp) -> None:
        self._follow_lags(op)
        match op:
            case ops.DiscardPage(page):
                self._shelf.release(page)
            case ops.DropSequence(line):
                self._clear(self.of(line))
                self._free.append(self.ids.pop(line))
                self.invalid.discard(line)
            case ops.SavePage(page, line) | ops.SaveCheckpoint(page, line):
                if line not in self.invalid and (blob := self._copy_out(op)) is not None:
                    self.pages[page] = blob
            case (
                ops.ForkSequence()
                | ops.TrimSequence()
                | ops.RestorePage()
                | ops.LoadCheckpoint()
                | ops.ClearState()
            ):
                if not self._change(op):
                    self.invalid.add(op.seq_id)

    def _copy_out(self, op: ops.SavePage | ops.SaveCheckpoint) -> _Blob | None:
        sequence = self.of(op.seq_id)
        if isinstance(op, ops.SaveCheckpoint):
            return self._read(sequence, 0 if self._whole else _STATE_ONLY)
        if self._whole:
            return np.empty(0, np.uint8)
        start = self.position(op.seq_id, op.start)
        end = self.position(op.seq_id, op.end)
        llama.llama_memory_seq_cp(self._memory, sequence, self._scratch, start, end)
        blob = self._read(self._scratch, 0)
        self._clear(self._scratch)
        return blob

    def _change(self, op: ops.CacheOp) -> bool:
        match op:
            case ops.ForkSequence(line, source, cells):
                sequence = self.of(line)
                if not self._whole:
                    end = self.position(line, cells)
                    llama.llama_memory_seq_cp(self._memory, self.of(source), sequence, 0, end)
                return self._strip(sequence) and source not in self.invalid
            case ops.TrimSequence(line, cells) if not self._whole:
                end = self.position(line, cells)
                return bool(llama.llama_memory_seq_rm(self._memory, self.of(line), end, -1))
            case ops.RestorePage(page, line):
                restored = self._append(self.pages.get(page), self.of(line))
                self._shelf.release(page)
                return restored
            case ops.LoadCheckpoint(page, line):
                flags = 0 if self._whole else _STATE_ONLY
                return self._write(self.pages.get(page), self.of(line), flags)
            case ops.ClearState(line):
                return self._strip(self.of(line))
        return True

    def _append(self, blob: _Blob | None, sequence: int) -> bool:
        """A restore wipes its destination, so it goes by way of the scratch sequence."""
        if self._whole:
            return blob is not None
        if restored := self._write(blob, self._scratch, 0):
            llama.llama_memory_seq_cp(self._memory, self._scratch, sequence, -1, -1)
        self._clear(self._scratch)
        return restored

    def _strip(self, sequence: int) -> bool:
        """Leave a sequence only the cells that can be shared, cut and saved in parts.

        llama.cpp has no call for that. Restoring a window replaces the one that was there, and
        copying from an empty sequence takes a recurrent state away.
        """
        if not self._stateful:
            return True
        if self._whole:
            self._clear(sequence)
            return True
        window = self._far_window
        if window is not None and llama.llama_memory_seq_pos_min(self._memory, sequence) < 0:
            window = None
        replaced = window is None or self._write(window, sequence, _STATE_ONLY)
        llama.llama_memory_seq_cp(self._memory, self._scratch, sequence, -1, -1)
        return replaced and bool(llama.llama_memory_seq_rm(self._memory, sequence, _FAR, -1))

    def _one_far_cell(self) -> _Blob | None:
        batch = TokenBatch(1, self._scratch + 1)
        batch.fill([(self._scratch, _FAR, [0], True)])
        llama.llama_decode(self._context, batch.struct)
        blob = self._read(self._scratch, _STATE_ONLY)
        self._clear(self._scratch)
        return blob

    def _clear(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def _read(self, sequence: int, flags: int) -> _Blob | None:
        size = llama.llama_state_seq_get_size_ext(self._context, sequence, flags)
        try:
            blob = self._shelf.buffer(size)
        except MemoryError:
            return None
        arguments = (self._context, _address(blob), size, sequence, flags)
        return blob if llama.llama_state_seq_get_data_ext(*arguments) else None

    def _write(self, blob: _Blob | None, sequence: int, flags: int) -> bool:
        return blob is not None and bool(
            llama.llama_state_seq_set_data_ext(
                self._context, _address(blob), len(blob), sequence, flags
            )
        )


def _address(blob: _Blob) -> Any:
    return blob.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
