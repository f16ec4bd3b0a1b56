"""Wraps the multimodal projector (`--mmproj`), which turns an image into input embeddings."""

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
from scheduler.backends.llama.loading.create_model_and_context import load_error
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.errors import InferQueueError, RequestError
from scheduler.models import image_decoding
from scheduler.models.sources.pull import check_gguf

mtmd: Any = mtmd_cpp
mtmd.mtmd_helper_log_set(bindings.log_callback, None)

_TEXT_CHUNK = 0  # This is MTMD_INPUT_CHUNK_TYPE_TEXT.
# An image with non-causal attention must be prefilled in one step, so it is limited to this size.
_MAX_NON_CAUSAL_TOKENS = 512


class ImageChunks:
    """An image as mtmd lays it out for a model: one or more tiles, with text tokens around them.

    Without `pixels`, the layout is known but the tiles cannot be encoded.
    """

    def __init__(self, mtmd_context: Any, width: int, height: int, pixels: bytes | None) -> None:
        data = pixels and ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(width, height, data)
        chunks = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, chunks).atexit = False
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        bitmaps = (ctypes.c_void_p * 1)(bitmap)
        status = mtmd.mtmd_tokenize(mtmd_context, chunks, ctypes.byref(text), bitmaps, 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise RequestError(f"The model cannot take an image of {width} by {height} pixels.")

        # Each part is a list of text tokens, or a tile's number of KV cells.
        self.parts: list[list[int] | int] = []
        # This maps the offset of a tile's first cell to the tile's mtmd chunk.
        self.tiles: dict[int, Any] = {}
        offset = 0
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == _TEXT_CHUNK:
                ids = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))
                self.parts.append(ids[:count])
            else:
                self.parts.append(count)
                self.tiles[offset] = chunk
            offset += count


@dataclass
class EncodedTile:
    """A whole image, or one tile of it, as input embeddings for the language model."""

    mtmd_context: Any
    image: ImageChunks  # This owns the memory of `chunk`.
    chunk: Any
    embeddings: NDArray[np.float32]  # It has one row for each KV cell.
    file_decode_s: float  # The CPU time that turning the image file into pixels took.
    encode_s: float  # The time that the projector took.

    @property
    def is_causal(self) -> bool:
        """Whether the tile has causal attention. If not, it must be prefilled all at once."""
        return not mtmd.mtmd_decode_use_non_causal(self.mtmd_context, self.chunk)

    @property
    def num_positions(self) -> int:
        """How many RoPE positions the image tile takes. M-RoPE uses fewer than one a token."""
        return int(mtmd.mtmd_input_chunk_get_n_pos(self.chunk))

    def prefill(self, cells: range, context: Any, tile_position: int, llama_id: int) -> bool:
        """Runs `llama_decode` on the range `cells` of an image tile's embeddings.

        `tile_position` is the tile's first RoPE position, and `llama_id` is the llama.cpp sequence.
        Returns whether the decode succeeded.
        """
        positions = self._positions(cells, tile_position)
        embeddings = self.embeddings[cells.start :]
        batch = TokenBatch(len(cells), llama_id + 1)
        batch.fill([(llama_id, 0, [0] * len(cells), 0)])
        batch.struct.token = None
        batch.struct.embd = embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        batch.struct.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        llama.llama_set_causal_attn(context, self.is_causal)
        status = llama.llama_decode(context, batch.struct)
        llama.llama_synchronize(context)
        llama.llama_set_causal_attn(context, True)
        return not status

    def _positions(self, cells: range, tile_position: int) -> NDArray[np.int32]:
        """Returns the RoPE positions of an image tile's tokens. M-RoPE has four axes for each."""
        if not mtmd.mtmd_decode_use_mrope(self.mtmd_context):
            return tile_position + np.array(cells, np.int32)
        tokens = mtmd.mtmd_input_chunk_get_tokens_image(self.chunk)
        points = (mtmd.mtmd_image_tokens_get_decoder_pos(tokens, tile_position, c) for c in cells)
        return np.array([(p.t, p.y, p.x, p.z) for p in points], np.int32).T.copy()


class Projector:
    """A loaded multimodal projector. Loading raises if it was made for another model."""

    def __init__(self, path: Path, model: Any, on_gpu: bool, threads: int) -> None:
        check_gguf(path)
        self._embedding_width = llama.llama_model_n_embd_inp(model)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = on_gpu
        params.n_threads = threads
        params.print_timings = False
        params.warmup = False
        self._open(path, model, params)
        if not mtmd.mtmd_support_vision(self._context):
            raise InferQueueError(f"{path} is not a projector for images. Give --mmproj another.")
        if mtmd.mtmd_decode_use_non_causal(self._context, None):
            self.close()
            params.image_max_tokens = _MAX_NON_CAUSAL_TOKENS
            self._open(path, model, params)

    def _open(self, path: Path, model: Any, params: Any) -> None:
        bindings.log_messages.clear()
        self._context = mtmd.mtmd_init_from_file(os.fsencode(path), model, params)
        if not self._context:
            raise load_error(
                f"load the projector {path}", "Give --mmproj the one made for this model."
            )
        self.close = weakref.finalize(self, mtmd.mtmd_free, self._context)
        self.close.atexit = False

    def tokenize(self, image: image_decoding.Image) -> array[int]:
        """Returns an image's prompt tokens, without decoding its pixels.

        Each position that an image embedding will fill gets a negative placeholder token. These are
        derived from the image's content, so that the prefix cache can match images as it does text.
        """
        tokens = array("i")
        for part in ImageChunks(self._context, image.width, image.height, None).parts:
            if isinstance(part, int):
                tokens.extend(image_decoding.placeholder_tokens(image, len(tokens), part))
            else:
                tokens.extend(part)
        return tokens

    def encode_tile(self, image: ImageChunks | bytes, offset: int, num_cells: int) -> EncodedTile:
        """Runs the vision encoder on the tile that starts `offset` tokens into an image.

        `image` is the image file's bytes, or the `ImageChunks` decoded for an earlier tile. This is
        not thread-safe.
        """
        started = thread_time()
        if isinstance(image, bytes):
            pixels = image_decoding.decode_image(image)
            image = ImageChunks(self._context, *pixels.size, pixels.tobytes())
        file_decode_s = thread_time() - started

        started = perf_counter()
        chunk = image.tiles.get(offset)
        is_as_tokenized = chunk is not None and num_cells in image.parts
        if not is_as_tokenized or mtmd.mtmd_encode_chunk(self._context, chunk):
            raise RequestError("an image could not be encoded")
        output = mtmd.mtmd_get_output_embd(self._context)
        values = np.ctypeslib.as_array(output, (num_cells * self._embedding_width,))
        embeddings = values.reshape(num_cells, -1).copy()
        encode_s = perf_counter() - started
        return EncodedTile(self._context, image, chunk, embeddings, file_decode_s, encode_s)
