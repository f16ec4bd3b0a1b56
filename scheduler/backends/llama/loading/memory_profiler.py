"""Measures the memory that a model takes on each device, by asking llama.cpp.

GGUF metadata is not enough to compute this, since newer models differ from layer to layer. So
`MemoryProfiler` has llama.cpp lay the model out in a dry run that allocates nothing.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from scheduler.backends.llama.bindings import POINTER, llama, native_function
from scheduler.backends.llama.devices import Device
from scheduler.backends.llama.loading.create_model_and_context import (
    ContextSizes,
    open_context,
    open_model,
    read_metadata,
)
from scheduler.core.events import HOST, MemoryFootprint
from scheduler.core.settings import CACHED_PREFIXES
from scheduler.core.spec_decode.draft_lengths import max_draft_rows
from scheduler.errors import InferQueueError
from scheduler.models.sizing.fit_to_memory import (
    LoadOptions,
    MemoryLayout,
    ModelShape,
    cpu_expert_layer_indices,
)

# A model with a recurrent state or a sliding window pays for each sequence, whether used or not.
# So it keeps only this many idle prefixes in the KV cache.
_STATEFUL_CACHED_PREFIXES = 3
# The bytes for each token are the slope between two KV cache sizes that are this far apart.
_PROBE_TOKENS = 4096
_LOGIT_BYTES = 4
# For these architectures, llama.cpp aborts if only a part of a sequence is copied.
_WHOLE_SEQUENCE_ARCHITECTURES = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")


class _StdMap(ctypes.Structure):
    """The raw memory of a C++ `std::map`, in which llama.cpp returns its memory breakdown."""

    _fields_ = (("words", ctypes.c_size_t * 6),)


# The only call that gives sizes by device returns a `std::map`, which has no C interface. Both C++
# standard libraries make it a tree whose nodes have 4 words of links and then the entry.
_NODE_WORDS = 8
_ENTRY_WORDS = slice(4, 8)
if sys.platform == "darwin":
    _ROOT_WORD = 1
    _CHILD_WORDS = slice(0, 2)
else:
    _ROOT_WORD = 2
    _CHILD_WORDS = slice(2, 4)

_memory_breakdown = native_function(
    "_Z26llama_get_memory_breakdownPK13llama_context", _StdMap, POINTER
)
_operator_delete = native_function("_ZdlPv", None, POINTER)
_expert_count = native_function("_Z20llama_model_n_expertPK11llama_model", ctypes.c_int32, POINTER)
_buffer_is_host = native_function("ggml_backend_buft_is_host", ctypes.c_bool, POINTER)
_buffer_device = native_function("ggml_backend_buft_get_device", POINTER, POINTER)


class _BufferUse(NamedTuple):
    """The bytes that a context takes in one type of ggml buffer."""

    buffer_type: int
    weights_bytes: int
    kv_bytes: int
    compute_bytes: int


def _buffer_uses(context: Any) -> Iterator[_BufferUse]:
    """Yields a context's weight, KV and compute bytes in each ggml buffer type.

    It walks the C++ map that llama.cpp returns, and frees each node.
    """
    nodes = [_memory_breakdown(context).words[_ROOT_WORD]]
    while nodes:
        node = nodes.pop()
        if node:
            words = list((ctypes.c_size_t * _NODE_WORDS).from_address(node))
            _operator_delete(node)
            nodes += words[_CHILD_WORDS]
            yield _BufferUse(*words[_ENTRY_WORDS])


def _sum_uses(place: str, layers: int, uses: Sequence[_BufferUse]) -> MemoryFootprint:
    return MemoryFootprint(
        place,
        layers,
        weights_bytes=sum(use.weights_bytes for use in uses),
        pool_bytes=sum(use.kv_bytes for use in uses),
        buffer_bytes=sum(use.compute_bytes for use in uses),
    )


def context_footprints(
    context: Any, devices: Sequence[Device], layout: MemoryLayout, logit_rows: int = 0
) -> tuple[MemoryFootprint, ...]:
    """Returns a llama.cpp context's memory use on each of its GPUs, and then on the host."""
    offloads = list(zip(devices, layout.layers_per_device, strict=False))
    device_uses: dict[int, list[_BufferUse]] = {device.handle: [] for device, _ in offloads}
    # llama.cpp's breakdown leaves out the logits, which are in host memory.
    vocab = llama.llama_model_get_vocab(llama.llama_get_model(context))
    logit_rows = logit_rows or llama.llama_n_seq_max(context)
    logit_bytes = llama.llama_vocab_n_tokens(vocab) * logit_rows * _LOGIT_BYTES
    host_uses = [_BufferUse(0, weights_bytes=0, kv_bytes=0, compute_bytes=logit_bytes)]
    for use in _buffer_uses(context):
        if _buffer_is_host(use.buffer_type):
            host_uses.append(use)
        else:
            device_uses.get(_buffer_device(use.buffer_type), host_uses).append(use)
    on_devices = [_sum_uses(d.name, layers, device_uses[d.handle]) for d, layers in offloads]
    return (*on_devices, _sum_uses(HOST, 0, host_uses))


def can_truncate(shape: ModelShape) -> bool:
    """Whether a sequence's last tokens can be removed. A recurrent state cannot forget a token."""
    return not (shape.state_bytes or shape.whole_sequences_only)


def max_draft_tokens(shape: ModelShape, options: LoadOptions) -> int:
    """Returns the most draft tokens that a step may verify, which is 0 without speculation."""
    return max_draft_rows(options.slots) if options.speculates and can_truncate(shape) else 0


def context_sizes(shape: ModelShape, options: LoadOptions) -> ContextSizes:
    """Returns how many sequences and rows of logits a model's llama.cpp context needs.

    It has a sequence for each running request, for each cached prefix, and one as scratch space.
    """
    if not options.reuse_prefixes:
        idle_prefixes = 0
    elif shape.state_bytes or shape.window_bytes:
        idle_prefixes = _STATEFUL_CACHED_PREFIXES
    else:
        idle_prefixes = CACHED_PREFIXES
    sequences = options.slots + idle_prefixes + 1
    return ContextSizes(
        sequences,
        logit_rows=max(sequences, options.slots + max_draft_tokens(shape, options)),
        full_windows=shape.whole_sequences_only or options.needs_full_rollback,
    )


class MemoryProfiler:
    """Measures a model's memory use at any KV cache size and GPU split, by a llama.cpp dry run.

    No weights are read or allocated.
    """

    def __init__(self, path: Path, devices: Sequence[Device], kv_type: str) -> None:
        self.path = path
        self.devices = devices
        self._kv_type = kv_type
        self.model = open_model(path, weights=False)
        self._placement = MemoryLayout(0)  # Where `model` has its layers. It has no KV cache.
        try:
            self.shape = self._measure_shape()
        except InferQueueError:
            self.close()
            raise

    def measure(self, layout: MemoryLayout, options: LoadOptions) -> tuple[MemoryFootprint, ...]:
        """Returns the memory that this KV size and GPU split take on each GPU, then the host."""
        return self._dry_run(layout, context_sizes(self.shape, options))

    def open_with_layout(self, layout: MemoryLayout, weights: bool) -> Any:
        """Returns a new `llama_model`, with its layers and experts on the given GPUs or the CPU."""
        offloads = list(zip(self.devices, layout.layers_per_device, strict=False))
        cpu_expert_layers = cpu_expert_layer_indices(self.shape, layout)
        return open_model(self.path, offloads, cpu_expert_layers, weights=weights)

    def close(self) -> None:
        if self.model:
            llama.llama_model_free(self.model)
            self.model = None

    def _dry_run(self, layout: MemoryLayout, sizes: ContextSizes) -> tuple[MemoryFootprint, ...]:
        placement = replace(layout, kv_tokens=0)
        if placement != self._placement:
            self.close()
            self.model = self.open_with_layout(layout, weights=False)
            self._placement = placement
        context = open_context(self.model, layout, sizes, self._kv_type)
        try:
            return context_footprints(context, self.devices, layout, sizes.logit_rows)
        finally:
            llama.llama_free(context)

    def _measure_shape(self) -> ModelShape:
        """Measures the model's KV bytes for each token and each sequence, by a few dry runs."""
        model = self.model
        architecture = read_metadata(model, "general.architecture")
        is_causal = read_metadata(model, f"{architecture}.attention.causal") != "false"
        has_encoder = llama.llama_model_has_encoder(model)
        if has_encoder or not is_causal or not llama.llama_model_has_decoder(model):
            raise InferQueueError(
                f"{self.path} is not a model that generates text. Choose a chat model."
            )
        whole_sequences_only = architecture in _WHOLE_SEQUENCE_ARCHITECTURES
        window_tokens = 0 if whole_sequences_only else llama.llama_model_n_swa(model)
        # The probes must be larger than two windows, or the windows would grow with them.
        base_tokens = _PROBE_TOKENS + 2 * window_tokens

        def kv_bytes(kv_tokens: int, sequences: int, full_windows: bool) -> int:
            sizes = ContextSizes(sequences, sequences, full_windows)
            return self._dry_run(MemoryLayout(kv_tokens), sizes)[-1].pool_bytes

        def bytes_per_token(full_windows: bool) -> int:
            small = kv_bytes(base_tokens, 1, full_windows)
            large = kv_bytes(base_tokens + _PROBE_TOKENS, 1, full_windows)
            return round((large - small) / _PROBE_TOKENS)

        all_layers = bytes_per_token(full_windows=True)
        full_attention_layers = bytes_per_token(full_windows=False) if window_tokens else all_layers
        return ModelShape(
            layers=llama.llama_model_n_layer(model) + llama.llama_model_n_layer_nextn(model) + 1,
            context_tokens=llama.llama_model_n_ctx_train(model),
            has_experts=_expert_count(model) > 1,
            kv_bytes_per_token=full_attention_layers,
            state_bytes=kv_bytes(base_tokens, 2, True) - kv_bytes(base_tokens, 1, True),
            window_tokens=window_tokens,
            window_bytes=window_tokens * (all_layers - full_attention_layers),
            whole_sequences_only=whole_sequences_only,
        )
