"""Decides from a GGUF's metadata and tensors whether its model generates, embeds or reranks."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.interface import Pooling
from scheduler.backends.llama.bindings import POINTER, llama, native_function
from scheduler.backends.llama.loading.create_model_and_context import read_metadata
from scheduler.core.settings import ModelKind
from scheduler.errors import InferQueueError

_GGML_TYPE_F32 = 0
_POOLING_TYPES = {
    "mean": llama.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama.LLAMA_POOLING_TYPE_CLS,
    "last": llama.LLAMA_POOLING_TYPE_LAST,
}


class _GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", POINTER))


_gguf_open = native_function("gguf_init_from_file", POINTER, ctypes.c_char_p, _GgufInitParams)
_gguf_free = native_function("gguf_free", None, POINTER)
_find_tensor = native_function("gguf_find_tensor", ctypes.c_int64, POINTER, ctypes.c_char_p)
_data_offset = native_function("gguf_get_data_offset", ctypes.c_size_t, POINTER)
_tensor_offset = native_function("gguf_get_tensor_offset", ctypes.c_size_t, POINTER, ctypes.c_int64)
_tensor_size = native_function("gguf_get_tensor_size", ctypes.c_size_t, POINTER, ctypes.c_int64)
_tensor_type = native_function("gguf_get_tensor_type", ctypes.c_int, POINTER, ctypes.c_int64)


class ModelPurpose(NamedTuple):
    """Whether a model generates, embeds or reranks, and how its outputs are pooled."""

    kind: ModelKind = "generates"
    pooling: int = llama.LLAMA_POOLING_TYPE_NONE
    # BERT's embedding for the second token type, minus the first, which is all that llama.cpp adds.
    document_type_offset: NDArray[np.float32] | None = None
    notice: str = ""  # A caveat for the operator.


def is_wordpiece(model: Any) -> bool:
    """Whether a model has BERT's WordPiece vocabulary."""
    vocab = llama.llama_model_get_vocab(model)
    return bool(llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_WPM)


def detect_purpose(path: Path, model: Any, pooling_override: Pooling | None = None) -> ModelPurpose:
    """Works out whether a GGUF's model generates text, embeds or reranks.

    A causal model generates, unless it names a pooling. An encoder reranks if it has a
    classification head, and embeds if not. An operator's `pooling_override` makes any model embed.
    """
    if pooling_override:
        return ModelPurpose("embeds", _POOLING_TYPES[pooling_override])
    architecture = read_metadata(model, "general.architecture")
    pooling = int(read_metadata(model, f"{architecture}.pooling_type") or 0)
    claims_to_rank = pooling == llama.LLAMA_POOLING_TYPE_RANK
    is_causal = read_metadata(model, f"{architecture}.attention.causal") != "false"
    if is_causal and not claims_to_rank:
        return ModelPurpose("embeds", pooling) if pooling > 0 else ModelPurpose()

    gguf = _gguf_open(os.fsencode(path), _GgufInitParams(no_alloc=True))
    if not gguf:
        raise InferQueueError(f"Cannot read {path}. If it is cut short, download it again.")
    try:
        has_pooler = _find_tensor(gguf, b"cls.weight") >= 0
        has_head = _find_tensor(gguf, b"cls.output.weight") >= 0
        document_type_offset = _read_document_type_offset(gguf, path, model)
    finally:
        _gguf_free(gguf)

    head_is_in_later_shard = claims_to_rank and int(read_metadata(model, "split.count") or 0) > 1
    # Jina's rerankers have no head but their pooler.
    pooler_is_head = has_pooler and architecture == "jina-bert-v2"
    if has_head or head_is_in_later_shard or pooler_is_head:
        notice = ""
        if architecture == "bert" and not has_pooler:
            notice = (
                f"{path.name} has no pooler, which llama.cpp's converter drops from BERT. If the "
                "model had one, its scores are not the original's, and its order may differ."
            )
        return ModelPurpose("reranks", llama.LLAMA_POOLING_TYPE_RANK, document_type_offset, notice)
    if claims_to_rank:
        raise InferQueueError(
            f"{path.name} has no classification head, so it cannot rerank. Use another GGUF, or "
            'set its `pooling` to "mean", "cls" or "last" to make embeddings with it.'
        )
    if pooling > 0:
        return ModelPurpose("embeds", pooling)
    notice = f"{path.name} names no pooling, so the mean is used. Its `pooling` can set another."
    return ModelPurpose("embeds", llama.LLAMA_POOLING_TYPE_MEAN, notice=notice)


def _read_document_type_offset(gguf: int, path: Path, model: Any) -> NDArray[np.float32] | None:
    """Returns BERT's token type embedding for a document minus the one for a query.

    A reranker marks the two texts of a pair with those types. The result is None if the model does
    not use both types, or if they cannot be read from the GGUF.
    """
    # RoBERTa's and XLM-R's tokenizers give both texts the first type, even if there are two.
    if not is_wordpiece(model) or read_metadata(model, "tokenizer.ggml.token_type_count") != "2":
        return None
    tensor = _find_tensor(gguf, b"token_types.weight")
    if tensor < 0 or _tensor_type(gguf, tensor) != _GGML_TYPE_F32:
        return None
    count = _tensor_size(gguf, tensor) // np.dtype(np.float32).itemsize
    offset = _data_offset(gguf) + _tensor_offset(gguf, tensor)
    values = np.fromfile(path, np.float32, count, offset=offset)
    if len(values) < count:  # The file is cut short, which loading it will report.
        return None
    query_type, document_type = values.reshape(2, -1)
    return np.asarray(document_type - query_type)
