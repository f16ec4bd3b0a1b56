"""Turns images into cells, through llama.cpp's multimodal library."""

from __future__ import annotations

import ctypes
import os
import weakref
from array import array
from pathlib import Path
from typing import Any

from llama_cpp import mtmd_cpp

from scheduler.backends.llama import library
from scheduler.backends.llama.opening import failure
from scheduler.errors import InferQueueError, RequestError
from scheduler.models import images
from scheduler.models.pull import check_gguf

mtmd: Any = mtmd_cpp
mtmd.mtmd_helper_log_set(library.callback, None)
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


class Projector:
    def __init__(self, path: Path, model: Any, on_gpu: bool, threads: int) -> None:
        check_gguf(path)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads = on_gpu, threads
        params.print_timings = params.warmup = False
        self._open(path, model, params)
        if not mtmd.mtmd_support_vision(self._context):
            raise InferQueueError(f"{path} is no projector for images. Give --mmproj another.")
        if mtmd.mtmd_decode_use_non_causal(self._context, None):
            self.close()
            params.image_max_tokens = _ONE_STEP
            self._open(path, model, params)

    def _open(self, path: Path, model: Any, params: Any) -> None:
        library.messages.clear()
        if not (context := mtmd.mtmd_init_from_file(os.fsencode(path), model, params)):
            raise failure(
                f"load the projector {path}", "Give --mmproj the one made for this model."
            )
        self._context, self.close = context, weakref.finalize(self, mtmd.mtmd_free, context)
        self.close.atexit = False

    def tokens(self, image: images.Image) -> array[int]:
        """It needs no pixels. The cells' tokens stand for the image's content."""
        tokens = array("i")
        for run in Chunks(self._context, image.width, image.height, None).runs:
            tokens.extend(images.cells(image, len(tokens), run) if isinstance(run, int) else run)
        return tokens

    def chunks(self, data: bytes) -> Chunks:
        picture = images.decoded(data)
        return Chunks(self._context, *picture.size, picture.tobytes())

    def encode(self, tile: Any) -> int:
        return int(mtmd.mtmd_encode_chunk(self._context, tile))

    def read(self, tile: Any, context: Any, position: int, sequence: int) -> int | None:
        """The tile that was last encoded. Returns the position after it, unless that failed."""
        after, rows = ctypes.c_int32(), mtmd.mtmd_get_output_embd(self._context)
        where = (position, sequence, _ONE_STEP, ctypes.byref(after))
        nothing = mtmd.mtmd_helper_post_decode_callback()
        failed = mtmd.mtmd_helper_decode_image_chunk(
            self._context, context, tile, rows, *where, nothing, None
        )
        return None if failed else after.value
