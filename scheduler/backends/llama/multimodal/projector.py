"""Turns images into cells, through llama.cpp's multimodal library."""

from __future__ import annotations

import ctypes
import os
import weakref
from array import array
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from llama_cpp import mtmd_cpp
from numpy.typing import NDArray

from scheduler.backends.llama import bindings
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.open_gguf import load_error
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.errors import InferQueueError, RequestError
from scheduler.models import image_decoding
from scheduler.models.sources.pull import check_gguf

mtmd: Any = mtmd_cpp
mtmd.mtmd_helper_log_set(bindings.callback, None)
_TEXT = 0
_ONE_STEP = 512  # an image whose cells see each other must be read in one


class Chunks:
    """One image as its model takes it: runs of tokens, and between them the image or its tiles."""

    def __init__(self, context: Any, width: int, height: int, pixels: bytes | None) -> None:
        data = pixels and ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(width, height, data)
        chunks = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks).atexit = False
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        status = mtmd.mtmd_tokenize(
            context, chunks, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1
        )
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise RequestError(f"The model cannot take an image of {width} by {height} pixels.")
        self.runs: list[list[int] | int] = []  # tokens, or how many cells
        self.tiles: dict[int, Any] = {}  # by their first cell
        cells = 0
        for number in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, number)
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == _TEXT:
                ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))
                self.runs.append(ids[:count])
            else:
                self.runs.append(count)
                self.tiles[cells] = chunk
            cells += count


@dataclass
class Tile:
    """An image, or one of its tiles, as rows for the language model."""

    _projector: Any
    chunks: Chunks  # It owns the memory of `_chunk`.
    _chunk: Any
    _rows: NDArray[np.float32]
    decoding_s: float
    encoding_s: float

    @property
    def is_causal(self) -> bool:
        """If not, its cells see each other, and must be read together."""
        return not mtmd.mtmd_decode_use_non_causal(self._projector, self._chunk)

    @property
    def positions(self) -> int:
        return int(mtmd.mtmd_input_chunk_get_n_pos(self._chunk))

    def read(self, cells: range, context: Any, position: int, sequence: int) -> bool:
        """Decode some of its cells. `position` is that of its first. False if that failed."""
        positions = self._positions_of(cells, position)
        batch = TokenBatch(len(cells), sequence + 1)
        batch.fill([(sequence, 0, [0] * len(cells), 0)])
        batch.struct.token = None
        batch.struct.embd = self._rows[cells.start :].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        batch.struct.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        llama.llama_set_causal_attn(context, self.is_causal)
        status = llama.llama_decode(context, batch.struct)
        llama.llama_synchronize(context)
        llama.llama_set_causal_attn(context, True)
        return not status

    def _positions_of(self, cells: range, first: int) -> NDArray[np.int32]:
        """Under M-RoPE a cell has four coordinates, and a batch lists them one axis at a time."""
        if not mtmd.mtmd_decode_use_mrope(self._projector):
            return first + np.array(cells, np.int32)
        image = mtmd.mtmd_input_chunk_get_tokens_image(self._chunk)
        points = (mtmd.mtmd_image_tokens_get_decoder_pos(image, first, cell) for cell in cells)
        return np.array([(p.t, p.y, p.x, p.z) for p in points], np.int32).T.copy()


class Projector:
    def __init__(self, path: Path, model: Any, on_gpu: bool, threads: int) -> None:
        check_gguf(path)
        self._width = llama.llama_model_n_embd_inp(model)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = on_gpu
        params.n_threads = threads
        params.print_timings = params.warmup = False
        self._open(path, model, params)
        if not mtmd.mtmd_support_vision(self._context):
            raise InferQueueError(f"{path} is no projector for images. Give --mmproj another.")
        if mtmd.mtmd_decode_use_non_causal(self._context, None):
            self.close()
            params.image_max_tokens = _ONE_STEP
            self._open(path, model, params)

    def _open(self, path: Path, model: Any, params: Any) -> None:
        bindings.log_messages.clear()
        if not (context := mtmd.mtmd_init_from_file(os.fsencode(path), model, params)):
            raise load_error(
                f"load the projector {path}", "Give --mmproj the one made for this model."
            )
        self._context, self.close = context, weakref.finalize(self, mtmd.mtmd_free, context)
        self.close.atexit = False

    def tokens(self, image: image_decoding.Image) -> array[int]:
        """It needs no pixels. The cells' tokens stand for the image's content."""
        tokens = array("i")
        for run in Chunks(self._context, image.width, image.height, None).runs:
            tokens.extend(
                image_decoding.placeholder_tokens(image, len(tokens), run)
                if isinstance(run, int)
                else run
            )
        return tokens

    def encode(self, image: Chunks | bytes, first_cell: int, cells: int) -> Tile:
        """One tile of an image, which is decoded first if need be. Only one thread may call it."""
        began = thread_time()
        if isinstance(image, bytes):
            picture = image_decoding.decode_image(image)
            image = Chunks(self._context, *picture.size, picture.tobytes())
        decoding_s = thread_time() - began
        began = perf_counter()
        chunk = image.tiles.get(first_cell)
        if chunk is None or cells not in image.runs or mtmd.mtmd_encode_chunk(self._context, chunk):
            raise RequestError("an image could not be encoded")
        output = mtmd.mtmd_get_output_embd(self._context)
        rows = np.ctypeslib.as_array(output, (cells * self._width,)).reshape(cells, -1).copy()
        return Tile(self._context, image, chunk, rows, decoding_s, perf_counter() - began)
