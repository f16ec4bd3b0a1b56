"""Opens a GGUF and makes its context: for serving, or only to see what they would take."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scheduler.backends.llama import bindings
from scheduler.backends.llama.bindings import POINTER, llama, native_function
from scheduler.backends.llama.devices import Device
from scheduler.errors import InferQueueError
from scheduler.models.sizing.fit_to_memory import KV_TOKENS_MULTIPLE, MemoryLayout
from scheduler.models.sources import ollama_store
from scheduler.models.sources.pull import check_gguf

_STEP_TOKENS = 512
_UPLOADING_STEP_TOKENS = 2048  # Each step uploads the experts that are on the CPU, so few are best.
_OVERLAPPED_STEPS = 4  # several devices work on the parts of a larger step at once
_GGML_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}
_host_buffers = native_function("ggml_backend_cpu_buffer_type", POINTER)


class ContextSizes(NamedTuple):
    sequences: int
    rows: int  # of logits, in one step
    full_windows: bool = False  # Sliding-window layers keep every cell, as the others do.


class OutOfMemoryError(InferQueueError):
    pass


def default_threads() -> int:
    """The physical cores that this process may use: a second thread on a core only slows it."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 2) // 2)
    cpus = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings") for n in cpus]
    return min(16, len({path.read_text() for path in siblings if path.exists()}) or len(cpus))


def load_error(doing: str, fix: str) -> InferQueueError:
    cause = bindings.last_error().rstrip(".")
    if bindings.ran_out_of_memory():
        return OutOfMemoryError(f"llama.cpp ran out of memory, and cannot {doing}: {cause}.")
    return InferQueueError(f"llama.cpp cannot {doing}: {cause}. {fix}")


def open_model(
    path: Path,
    layers: Sequence[tuple[Device, int]] = (),
    host_experts: Sequence[int] = (),
    *,
    weights: bool = True,
    vocab_only: bool = False,
) -> Any:
    """`host_experts` are layers' numbers. Without `weights`, nothing is read or allocated."""
    check_gguf(path)
    params = llama.llama_model_default_params()
    params.no_alloc = not weights
    params.vocab_only = vocab_only
    # A mapped file that is overwritten in place changes the answers, or ends the process.
    params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    params.lazy_mode = llama.LLAMA_LAZY_MODE_OFF
    handles = (POINTER * (len(layers) + 1))(*(device.handle for device, _ in layers))
    split = (ctypes.c_float * llama.llama_max_devices())(*(count for _, count in layers))
    params.devices = ctypes.addressof(handles)
    params.tensor_split = split
    params.n_gpu_layers = sum(count for _, count in layers)
    numbers = "|".join(map(str, host_experts))
    pattern = ctypes.create_string_buffer(rf"^blk\.({numbers})\.ffn_\w+_(ch)?exps".encode())
    overrides = (POINTER * 4)(ctypes.addressof(pattern), _host_buffers())  # a pair, and the end
    if host_experts:
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    bindings.log_messages.clear()
    if model := llama.llama_model_load_from_file(os.fsencode(path), params):
        return model
    fix = "If the file is corrupt or cut short, download it again."
    raise load_error(
        f"load {path}", ollama_store.UNLOADABLE_HINT if ollama_store.is_weights_link(path) else fix
    )


def open_context(
    model: Any, layout: MemoryLayout, counts: ContextSizes, kv_type: str, threads: int = 1
) -> Any:
    params = llama.llama_context_default_params()
    kv_tokens = layout.kv_tokens
    # A smaller context would cap the batch below the number of sequences.
    params.n_ctx = max(kv_tokens, KV_TOKENS_MULTIPLE)
    params.n_seq_max, params.n_outputs_max, params.swa_full = counts
    params.n_ubatch = _UPLOADING_STEP_TOKENS if layout.cpu_expert_layers else _STEP_TOKENS
    overlapped = _OVERLAPPED_STEPS if len(layout.layers_per_device) > 1 else 1
    params.n_batch = max(params.n_ubatch, _STEP_TOKENS * overlapped)
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = _GGML_TYPES[kv_type]
    params.kv_unified = True
    if context := llama.llama_init_from_model(model, params):
        return context
    raise load_error(
        f"make a pool of {kv_tokens} tokens in {kv_type}", "Try another --kv-type or --kv-tokens."
    )


def read_metadata(model: Any, key: str) -> str | None:
    """A short value, and never an array."""
    buffer = ctypes.create_string_buffer(512)
    found = llama.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer)) >= 0
    return buffer.value.decode(errors="replace") if found else None
