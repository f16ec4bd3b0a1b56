"""Creates a llama.cpp model and context from a GGUF file, and explains why if that fails."""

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

_UBATCH_TOKENS = 512
# Experts in host memory are uploaded for every micro-batch, so a few large ones are best.
_CPU_EXPERTS_UBATCH_TOKENS = 2048
# Several GPUs pipeline the micro-batches of one step, so a step holds this many.
_PIPELINED_UBATCHES = 4
_MAX_DEFAULT_THREADS = 16
_GGML_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}

_cpu_buffer_type = native_function("ggml_backend_cpu_buffer_type", POINTER)


class ContextSizes(NamedTuple):
    """The limits of a llama.cpp context, other than the size of its KV cache."""

    sequences: int
    logit_rows: int  # The most tokens that get logits in one step.
    full_windows: bool = False  # If set, sliding-window layers keep every cell, as the others do.


class OutOfMemoryError(InferQueueError):
    """llama.cpp failed to allocate memory, so a smaller layout may still load."""


def default_threads() -> int:
    """Counts the physical cores that this process may use. Hyperthreads only slow llama.cpp."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 2) // 2)
    cpus = os.sched_getaffinity(0)
    paths = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings") for cpu in cpus]
    cores = {path.read_text() for path in paths if path.exists()}
    return min(_MAX_DEFAULT_THREADS, len(cores) or len(cpus))


def load_error(action: str, fix: str) -> InferQueueError:
    """Builds the error for a llama.cpp call that has just failed, with the cause from its log."""
    cause = bindings.first_error().rstrip(".")
    if bindings.ran_out_of_memory():
        return OutOfMemoryError(f"llama.cpp ran out of memory, and cannot {action}: {cause}.")
    return InferQueueError(f"llama.cpp cannot {action}: {cause}. {fix}")


def open_model(
    path: Path,
    offloads: Sequence[tuple[Device, int]] = (),
    cpu_expert_layers: Sequence[int] = (),
    *,
    weights: bool = True,
    vocab_only: bool = False,
) -> Any:
    """Loads a GGUF, and returns the `llama_model` pointer, which the caller must free.

    `offloads` gives the number of layers for each GPU. `cpu_expert_layers` lists the layers whose
    experts stay in host memory. Without `weights`, no tensor is read or allocated.
    """
    check_gguf(path)
    params = llama.llama_model_default_params()
    params.no_alloc = not weights
    params.vocab_only = vocab_only
    # The file is not mapped, since overwriting it would change answers or crash the process.
    params.load_mode = llama.LLAMA_LOAD_MODE_NONE
    params.lazy_mode = llama.LLAMA_LAZY_MODE_OFF

    # The arrays below end with a null entry, and must stay alive until the model has loaded.
    handles = (POINTER * (len(offloads) + 1))(*(device.handle for device, _ in offloads))
    split = (ctypes.c_float * llama.llama_max_devices())(*(layers for _, layers in offloads))
    params.devices = ctypes.addressof(handles)
    params.tensor_split = split
    params.n_gpu_layers = sum(layers for _, layers in offloads)
    if cpu_expert_layers:
        indices = "|".join(map(str, cpu_expert_layers))
        pattern = ctypes.create_string_buffer(rf"^blk\.({indices})\.ffn_\w+_(ch)?exps".encode())
        overrides = (POINTER * 4)(ctypes.addressof(pattern), _cpu_buffer_type())
        params.tensor_buft_overrides = ctypes.addressof(overrides)

    bindings.log_messages.clear()
    model = llama.llama_model_load_from_file(os.fsencode(path), params)
    if model:
        return model
    if ollama_store.is_weights_link(path):
        raise load_error(f"load {path}", ollama_store.UNLOADABLE_HINT)
    raise load_error(f"load {path}", "If the file is corrupt or cut short, download it again.")


def open_context(
    model: Any, layout: MemoryLayout, sizes: ContextSizes, kv_type: str, threads: int = 1
) -> Any:
    """Creates a context with one KV cache for all sequences. The caller must free the pointer."""
    params = llama.llama_context_default_params()
    # A smaller context would cap the batch below the number of sequences.
    params.n_ctx = max(layout.kv_tokens, KV_TOKENS_MULTIPLE)
    params.n_seq_max = sizes.sequences
    params.n_outputs_max = sizes.logit_rows
    params.swa_full = sizes.full_windows
    params.n_ubatch = _CPU_EXPERTS_UBATCH_TOKENS if layout.cpu_expert_layers else _UBATCH_TOKENS
    ubatches = _PIPELINED_UBATCHES if len(layout.layers_per_device) > 1 else 1
    params.n_batch = max(params.n_ubatch, _UBATCH_TOKENS * ubatches)
    params.n_threads = params.n_threads_batch = threads
    params.type_k = params.type_v = _GGML_TYPES[kv_type]
    params.kv_unified = True
    context = llama.llama_init_from_model(model, params)
    if context:
        return context
    raise load_error(
        f"make a KV cache of {layout.kv_tokens} tokens in {kv_type}",
        "Try another --kv-type or --kv-tokens.",
    )


def read_metadata(model: Any, key: str) -> str | None:
    """Returns a short GGUF metadata value as text, or None for a missing key or an array."""
    buffer = ctypes.create_string_buffer(512)
    found = llama.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer)) >= 0
    return buffer.value.decode(errors="replace") if found else None
