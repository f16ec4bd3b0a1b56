"""Loads a GGUF, on the GPU as far as it fits, and makes its context."""

from __future__ import annotations

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scheduler.backends.llama import library
from scheduler.backends.llama.library import llama
from scheduler.core.events import ModelInfo
from scheduler.errors import InferQueueError
from scheduler.models.gpu import build_warning, find_gpu
from scheduler.models.shape import Shape, check_gguf, weight_bytes

_STEP_TOKENS = 512
_ALL_LAYERS = 9999
_GGML_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}


@dataclass(frozen=True)
class Loaded:
    model: Any
    context: Any
    info: ModelInfo
    sequences: int
    trims: bool  # whether a sequence can be cut back to a prefix


def default_threads() -> int:
    """The physical cores that this process may use: a second thread on a core only slows it."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 2) // 2)
    cpus = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings") for n in cpus]
    return min(16, len({path.read_text() for path in siblings if path.exists()}) or len(cpus))


def open_model(path: Path, gpu_layers: int = 0, vocab_only: bool = False) -> Any:
    check_gguf(path)
    params = llama.llama_model_default_params()
    params.n_gpu_layers, params.vocab_only = gpu_layers, vocab_only
    library.messages.clear()
    if model := llama.llama_model_load_from_file(os.fsencode(path), params):
        return model
    raise InferQueueError(
        f"llama.cpp cannot load {path}: {library.last_error().rstrip('.')}. If the file is corrupt "
        "or cut short, download it again; if memory ran out, lower --gpu-layers."
    )


def _shape(model: Any, path: Path) -> Shape:
    def get(key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        found = llama.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer)) >= 0
        return buffer.value.decode(errors="replace") if found else None

    return Shape.of(get, weight_bytes(path))


def _layers_for_gpu(path: Path, kv_tokens: int, kv_type: str) -> int:
    if (gpu := find_gpu()) is None:
        return _ALL_LAYERS
    model = open_model(path, vocab_only=True)
    shape = _shape(model, path)
    llama.llama_model_free(model)
    return shape.layers_that_fit(gpu.free_bytes, kv_tokens, kv_type)


def load(
    path: Path,
    *,
    sequences: int,
    kv_tokens: int,
    kv_type: str = "f16",
    threads: int | None = None,
    gpu_layers: int | None = None,
) -> Loaded:
    if gpu_layers is None:
        gpu_layers = _layers_for_gpu(path, kv_tokens, kv_type) if library.offloads() else 0
    model = open_model(path, gpu_layers)
    shape = _shape(model, path)
    # The log says what was offloaded, not what was asked for.
    counts = re.search(r"offloaded (\d+)/\d+ layers", "\n".join(t for _, t in library.messages))
    offloaded = int(counts[1]) if counts else min(gpu_layers, shape.layers + 1)
    offloaded = offloaded if library.offloads() else 0
    if llama.llama_model_has_encoder(model) or not llama.llama_model_has_decoder(model):
        llama.llama_model_free(model)
        raise InferQueueError(f"{path} is not a model that generates text. Choose a chat model.")
    recurrent = llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model)

    params = llama.llama_context_default_params()
    params.n_ctx, params.n_seq_max = kv_tokens, sequences
    params.n_batch = params.n_ubatch = _STEP_TOKENS
    params.n_threads = params.n_threads_batch = threads or default_threads()
    params.type_k = params.type_v = _GGML_TYPES[kv_type]
    params.kv_unified = params.swa_full = True
    params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    # A small context would cap the batch below the number of sequences.
    params.n_ctx = max(params.n_ctx, 256)
    if not (context := llama.llama_init_from_model(model, params)):
        llama.llama_model_free(model)
        needed = kv_tokens * shape.kv_bytes_per_token(kv_type) / 1e9
        raise InferQueueError(
            f"llama.cpp cannot make a pool of {kv_tokens} tokens ({needed:.1f} GB): "
            f"{library.last_error().rstrip('.')}. Lower --kv-tokens or --slots."
        )

    gpu = find_gpu()
    warning = build_warning(gpu, library.offloads())
    if gpu and library.offloads() and offloaded <= shape.layers:
        warning = (
            f"Only {offloaded} of {shape.layers + 1} layers are on the GPU, so answers are slow. "
            "Free GPU memory, or lower --kv-tokens."
        )
    info = ModelInfo(
        name=re.sub(r"(-00001-of-\d+)?\.gguf$", "", path.name),
        device=(gpu.name if gpu else "GPU") if offloaded else "CPU",
        gpu_layers=offloaded,
        layers=shape.layers + 1,
        context_tokens=min(shape.context_tokens or kv_tokens, kv_tokens),
        kv_bytes_per_token=shape.kv_bytes_per_token(kv_type),
        warning=warning,
    )
    return Loaded(model, context, info, sequences, trims=not recurrent)
