"""Reads the shapes of attention from llama.cpp's graphs. They show a step's work, untimed."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from scheduler.backends.llama.bindings import POINTER, llama, native_function


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", POINTER),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", POINTER * 10),
    )


class AttentionShape(NamedTuple):
    """One layer's, in one pass."""

    rows: int
    attended: int  # The cells that each row goes over.
    view: int  # The cells of K that it is given, all of which a GPU converts if they are quantized.


_operation = native_function("ggml_op_desc", ctypes.c_char_p, POINTER)


@contextmanager
def record_attention_shapes() -> Iterator[list[AttentionShape]]:
    """Of the contexts that are made meanwhile, which must also be closed meanwhile."""
    seen: list[AttentionShape] = []

    def look(tensor: int, _asking: bool, _data: object) -> bool:
        if _operation(tensor) == b"FLASH_ATTN_EXT":
            sources = _Tensor.from_address(tensor).src
            keys, mask = (_Tensor.from_address(sources[n]).ne for n in (1, 3))
            seen.append(AttentionShape(rows=mask[1] * mask[3], attended=mask[0], view=keys[1]))
        return False

    callback = llama.ggml_backend_sched_eval_callback(look)
    defaults = llama.llama_context_default_params

    def watched() -> Any:
        params = defaults()
        params.cb_eval = callback
        return params

    with mock.patch.object(llama, "llama_context_default_params", watched):
        yield seen
