"""Reads what a model is for from its GGUF, without loading it."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.interface import Pooling
from scheduler.backends.llama.bindings import POINTER, llama, native_function
from scheduler.backends.llama.loading.open_gguf import read_metadata
from scheduler.backends.llama.tokenizer.wordpiece import is_wordpiece
from scheduler.core.settings import ModelKind
from scheduler.errors import InferQueueError

_F32 = 0
_POOLINGS = {
    "mean": llama.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama.LLAMA_POOLING_TYPE_CLS,
    "last": llama.LLAMA_POOLING_TYPE_LAST,
}


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", POINTER))


_open = native_function("gguf_init_from_file", POINTER, ctypes.c_char_p, _Params)
_free = native_function("gguf_free", None, POINTER)
_find = native_function("gguf_find_tensor", ctypes.c_int64, POINTER, ctypes.c_char_p)
_data_offset = native_function("gguf_get_data_offset", ctypes.c_size_t, POINTER)
_offset = native_function("gguf_get_tensor_offset", ctypes.c_size_t, POINTER, ctypes.c_int64)
_size = native_function("gguf_get_tensor_size", ctypes.c_size_t, POINTER, ctypes.c_int64)
_type = native_function("gguf_get_tensor_type", ctypes.c_int, POINTER, ctypes.c_int64)


class Purpose(NamedTuple):
    kind: ModelKind = "generates"
    pooling: int = llama.LLAMA_POOLING_TYPE_NONE
    # What BERT adds to each token of a pair's second text. llama.cpp itself adds nothing.
    second_text: NDArray[np.float32] | None = None
    notice: str = ""


def purpose_of(path: Path, model: Any, chosen: Pooling | None = None) -> Purpose:
    """The pooling that the operator has `chosen` takes the place of the file's own."""
    if chosen:
        return Purpose("embeds", _POOLINGS[chosen])
    architecture = read_metadata(model, "general.architecture")
    pooling = int(read_metadata(model, f"{architecture}.pooling_type") or 0)
    ranks = pooling == llama.LLAMA_POOLING_TYPE_RANK
    if not ranks and read_metadata(model, f"{architecture}.attention.causal") != "false":
        return Purpose("embeds", pooling) if pooling > 0 else Purpose()
    if not (file := _open(os.fsencode(path), _Params(True, None))):
        raise InferQueueError(f"Cannot read {path}. If it is cut short, download it again.")
    try:
        pooler, head = (_find(file, name) >= 0 for name in (b"cls.weight", b"cls.output.weight"))
        types = read_metadata(model, "tokenizer.ggml.token_type_count")
        # RoBERTa's and XLM-R's tokenizers give both texts the first type, even if there are two.
        second = _second_text(file, path, types) if is_wordpiece(model) else None
    finally:
        _free(file)
    in_later_shard = ranks and int(read_metadata(model, "split.count") or 0) > 1
    # Only Jina's rerankers give their score from the first of the two layers.
    if head or in_later_shard or (pooler and architecture == "jina-bert-v2"):
        notice = ""
        if architecture == "bert" and not pooler:
            notice = (
                f"{path.name} has no pooler, which llama.cpp's converter drops from BERT. If the "
                "model had one, its scores are not the original's, and its order may differ."
            )
        return Purpose("reranks", llama.LLAMA_POOLING_TYPE_RANK, second, notice)
    if ranks:
        raise InferQueueError(
            f"{path.name} has no classification head, so it cannot rerank. Use another GGUF, or "
            'set its `pooling` to "mean", "cls" or "last" to make embeddings with it.'
        )
    if pooling > 0:
        return Purpose("embeds", pooling)
    notice = f"{path.name} names no pooling, so the mean is used. Its `pooling` can set another."
    return Purpose("embeds", llama.LLAMA_POOLING_TYPE_MEAN, notice=notice)


def _second_text(file: int, path: Path, types: str | None) -> NDArray[np.float32] | None:
    if types != "2" or (id := _find(file, b"token_types.weight")) < 0 or _type(file, id) != _F32:
        return None
    count = _size(file, id) // 4
    start = _data_offset(file) + _offset(file, id)
    if len(values := np.fromfile(path, np.float32, count, offset=start)) < count:
        return None  # loading it will say that it is cut short
    first, second = values.reshape(2, -1)
    return np.asarray(second - first)
