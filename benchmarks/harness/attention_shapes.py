"""Records the attention shapes in llama.cpp's graphs, which show a step's work without a clock."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from scheduler.backends.llama.bindings import POINTER, llama, native_function


class _Tensor(ctypes.Structure):
    """The first fields of a `ggml_tensor`."""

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
    """The size of one layer's attention in one forward pass."""

    rows: int
    attended: int  # The KV cells that each row goes over.
    view: (
        int  # The cells of K that are passed in. A GPU converts all of them if they are quantized.
    )


_operation_name = native_function("ggml_op_desc", ctypes.c_char_p, POINTER)


@contextmanager
def record_attention_shapes() -> Iterator[list[AttentionShape]]:
    """Yield a list that collects the attention shapes of every context created meanwhile.

    Those contexts must also be freed meanwhile, since they point to a callback that lives here.
    """
    shapes: list[AttentionShape] = []

    def on_graph_node(tensor: int, _is_asking: bool, _user_data: object) -> bool:
        if _operation_name(tensor) == b"FLASH_ATTN_EXT":
            sources = _Tensor.from_address(tensor).src
            keys = _Tensor.from_address(sources[1]).ne
            mask = _Tensor.from_address(sources[3]).ne
            shapes.append(AttentionShape(rows=mask[1] * mask[3], attended=mask[0], view=keys[1]))
        return False

    callback = llama.ggml_backend_sched_eval_callback(on_graph_node)
    default_params = llama.llama_context_default_params

    def params_with_callback() -> Any:
        params = default_params()
        params.cb_eval = callback
        return params

    with mock.patch.object(llama, "llama_context_default_params", params_with_callback):
        yield shapes
