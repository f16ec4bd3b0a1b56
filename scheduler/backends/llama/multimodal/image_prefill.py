"""Reads images into the KV cache without holding up the other streams.

The core feeds an image one whole tile at a time. A tile is first decoded and encoded in the
background, and then read in pieces, one in each step. Until the last piece is in, its feed is
reported as put off, so the core knows nothing of the cells that are already there. They are taken
back as soon as the core stops the request or changes its line.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from scheduler.backends.llama.background_jobs import BackgroundJobs
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.kv_cache_ops import SequenceTable
from scheduler.core.step_plan import (
    BatchItem,
    CacheOp,
    ExportKV,
    RequestOutput,
    SavePage,
    StepResult,
)
from scheduler.task import ImageInput

if TYPE_CHECKING:
    from scheduler.backends.llama.multimodal.projector import Chunks, Projector, Tile

_PIECE_S = 0.15  # About this much of a step goes to reading images.
_FEWEST_CELLS = 16


@dataclass
class _Reading:
    """One request's progress through one image."""

    picture: ImageInput
    line: int
    chunks: Chunks | None = None
    # These are of the current tile.
    start: int = -1
    encoding: Future[Tile | str] | None = None
    cells_read: int = 0
    piece_cells: int = 2 * _FEWEST_CELLS


class ImagePrefiller:
    def __init__(
        self,
        projector: Projector,
        context: Any,
        sequences: SequenceTable,
        background: BackgroundJobs,
    ) -> None:
        self._projector = projector
        self._context = context
        self._sequences = sequences
        self._background = background
        self._readings: dict[int, _Reading] = {}

    def feed(
        self, feed: BatchItem, line: int, pictures: Sequence[ImageInput], result: StepResult
    ) -> RequestOutput | None:
        """None if `llama_decode` failed."""
        picture = max(picture for picture in pictures if picture.start <= feed.start)
        reading = self._readings.get(feed.id)
        if reading is None or reading.picture is not picture:
            reading = _Reading(picture, line)
        if (reading.start, reading.line) != (feed.start, line):
            reading = _Reading(picture, line, reading.chunks, feed.start)
        self._readings[feed.id] = reading
        if reading.encoding is None:
            source = reading.chunks or picture.data
            first = feed.start - picture.start
            encode = partial(self._projector.encode, source, first, feed.num_tokens)
            reading.encoding = self._background.start("images", encode)
        if (
            reading.encoding is None
            or not reading.encoding.done()
            or result.engine_s > _PIECE_S / 2
        ):
            return RequestOutput(feed.start)
        if isinstance(tile := reading.encoding.result(), str):
            return RequestOutput(failure=tile)
        reading.chunks = tile.chunks
        return self._read_piece(feed, reading, tile, result)

    def _read_piece(
        self, feed: BatchItem, reading: _Reading, tile: Tile, result: StepResult
    ) -> RequestOutput | None:
        sequences = self._sequences
        line = reading.line
        began = perf_counter()
        position = sequences.position(line, feed.start)
        wanted = reading.piece_cells if tile.is_causal else feed.num_tokens
        cells = range(reading.cells_read, min(feed.num_tokens, reading.cells_read + wanted))
        if not tile.read(cells, self._context, position, sequences.of(line)):
            del self._readings[feed.id]
            return None
        result.engine_s += (spent_s := perf_counter() - began)
        if cells.stop < feed.num_tokens:
            in_time = max(_FEWEST_CELLS, int(len(cells) * _PIECE_S / spent_s))
            reading.piece_cells = min(in_time, llama.llama_n_ubatch(self._context))
            reading.cells_read = cells.stop
            return RequestOutput(feed.start)
        end = feed.start + feed.num_tokens
        sequences.note_position(line, end, position + tile.positions)
        reading.cells_read = 0
        reading.encoding = None
        if feed.start - reading.picture.start == max(tile.chunks.tiles):
            del self._readings[feed.id]
        result.image_s += tile.encoding_s
        result.image_cells += feed.num_tokens
        return RequestOutput(end, extra_s=tile.decoding_s)

    def keep_only(self, running: Container[int]) -> None:
        for id in [id for id in self._readings if id not in running]:
            self._drop(id)

    def before(self, op: CacheOp) -> None:
        """Copying a line's earlier cells is safe. Other operations need it as the core has it."""
        if not isinstance(op, SavePage | ExportKV):
            line = getattr(op, "seq_id", None)
            for id in [id for id, one in self._readings.items() if one.line == line]:
                if self._readings[id].cells_read:
                    self._drop(id)

    def _drop(self, id: int) -> None:
        if (reading := self._readings.pop(id)).cells_read:
            self._sequences.rewind(reading.line, reading.start)
