"""Asks llama.cpp what a model takes on each device, with or without allocating it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scheduler.backends.llama.bindings import POINTER, llama, native_function
from scheduler.backends.llama.devices import Device
from scheduler.backends.llama.loading.open_gguf import (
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

_CACHED_STATES = 3
_PROBED_TOKENS = 4096
_LOGIT_BYTES = 4
# llama.cpp ends the process if a part of a sequence of these is copied.
_COPIED_WHOLE = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")


class _Map(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 6),)


# The one call that gives sizes by device returns a C++ std::map, which has no C interface. Both
# standard libraries make it a tree with each entry 4 words into its node; the links differ.
_ROOT, _CHILDREN = (1, slice(0, 2)) if sys.platform == "darwin" else (2, slice(2, 4))
_breakdown = native_function("_Z26llama_get_memory_breakdownPK13llama_context", _Map, POINTER)
_delete = native_function("_ZdlPv", None, POINTER)
_experts = native_function("_Z20llama_model_n_expertPK11llama_model", ctypes.c_int32, POINTER)
_is_host = native_function("ggml_backend_buft_is_host", ctypes.c_bool, POINTER)
_device_of = native_function("ggml_backend_buft_get_device", POINTER, POINTER)


def _entries(context: Any) -> Iterator[list[int]]:
    """A type of buffer, and its bytes of weights, of the pool, and for computing."""
    nodes = [_breakdown(context).words[_ROOT]]
    for node in filter(None, nodes):
        words = list((ctypes.c_size_t * 8).from_address(node))
        _delete(node)
        nodes += words[_CHILDREN]
        yield words[4:]


def context_footprints(
    context: Any, devices: Sequence[Device], layout: MemoryLayout, rows: int = 0
) -> tuple[MemoryFootprint, ...]:
    """Each device's, and last the host's."""
    vocab = llama.llama_model_get_vocab(llama.llama_get_model(context))
    logits = (
        llama.llama_vocab_n_tokens(vocab) * (rows or llama.llama_n_seq_max(context)) * _LOGIT_BYTES
    )
    used = list(zip(devices, layout.layers_per_device, strict=False))
    sizes: dict[int, list[list[int]]] = {device.handle: [[0, 0, 0]] for device, _ in used}
    host = [[0, 0, logits]]
    for kind, *own in _entries(context):
        (host if _is_host(kind) else sizes.get(_device_of(kind), host)).append(own)
    places = [(device.name, layers, sizes[device.handle]) for device, layers in used]
    return tuple(
        MemoryFootprint(name, layers, *map(sum, zip(*rows, strict=True)))
        for name, layers, rows in (*places, (HOST, 0, host))
    )


def can_truncate(outline: ModelShape) -> bool:
    """A recurrent state keeps something of every token that it has met."""
    return not (outline.state_bytes or outline.whole_sequences_only)


def rows_for_drafts(outline: ModelShape, wishes: LoadOptions) -> int:
    return max_draft_rows(wishes.slots) if wishes.speculates and can_truncate(outline) else 0


def context_sizes(outline: ModelShape, wishes: LoadOptions) -> ContextSizes:
    """Copies go by way of a spare sequence. Each costs a state or a window, used or not."""
    idle = _CACHED_STATES if outline.state_bytes or outline.window_bytes else CACHED_PREFIXES
    sequences = wishes.slots + idle * wishes.reuse_prefixes + 1
    rows = max(sequences, wishes.slots + rows_for_drafts(outline, wishes))
    return ContextSizes(
        sequences, rows, full_windows=outline.whole_sequences_only or wishes.needs_full_rollback
    )


class MemoryProfiler:
    """Lays a model out as serving would, but reads no weights and allocates nothing."""

    def __init__(self, path: Path, devices: Sequence[Device], kv_type: str) -> None:
        self.path = path
        self.devices = devices
        self._kv_type = kv_type
        self.model = open_model(path, weights=False)
        self._laid_out = MemoryLayout(0)
        try:
            self.outline = self._outline()
        except InferQueueError:
            self.close()
            raise

    def _outline(self) -> ModelShape:
        model = self.model
        architecture = read_metadata(model, "general.architecture")
        causal = read_metadata(model, f"{architecture}.attention.causal")
        decodes = llama.llama_model_has_decoder(model) and not llama.llama_model_has_encoder(model)
        if not decodes or causal == "false":
            raise InferQueueError(
                f"{self.path} is not a model that generates text. Choose a chat model."
            )
        whole = architecture in _COPIED_WHOLE
        window_tokens = 0 if whole else llama.llama_model_n_swa(model)
        probed = _PROBED_TOKENS + 2 * window_tokens  # It must be more than two windows take.

        def pool_bytes(kv_tokens: int, sequences: int, full_windows: bool) -> int:
            counts = ContextSizes(sequences, sequences, full_windows)
            return self._footprints(MemoryLayout(kv_tokens), counts)[-1].pool_bytes

        def token_bytes(full_windows: bool) -> int:
            small, large = (
                pool_bytes(n, 1, full_windows) for n in (probed, probed + _PROBED_TOKENS)
            )
            return round((large - small) / _PROBED_TOKENS)

        every_layer = token_bytes(full_windows=True)
        full_attention = token_bytes(full_windows=False) if window_tokens else every_layer
        return ModelShape(
            layers=llama.llama_model_n_layer(model) + llama.llama_model_n_layer_nextn(model) + 1,
            context_tokens=llama.llama_model_n_ctx_train(model),
            has_experts=_experts(model) > 1,
            kv_bytes_per_token=full_attention,
            state_bytes=pool_bytes(probed, 2, True) - pool_bytes(probed, 1, True),
            window_tokens=window_tokens,
            window_bytes=window_tokens * (every_layer - full_attention),
            whole_sequences_only=whole,
        )

    def open(self, layout: MemoryLayout, weights: bool) -> Any:
        layers = list(zip(self.devices, layout.layers_per_device, strict=False))
        experts = cpu_expert_layer_indices(self.outline, layout)
        return open_model(self.path, layers, experts, weights=weights)

    def measure(self, layout: MemoryLayout, wishes: LoadOptions) -> tuple[MemoryFootprint, ...]:
        return self._footprints(layout, context_sizes(self.outline, wishes))

    def _footprints(
        self, layout: MemoryLayout, counts: ContextSizes
    ) -> tuple[MemoryFootprint, ...]:
        if (placed := replace(layout, kv_tokens=0)) != self._laid_out:
            self.close()
            self.model = self.open(layout, weights=False)
            self._laid_out = placed
        context = open_context(self.model, layout, counts, self._kv_type)
        try:
            return context_footprints(context, self.devices, layout, counts.rows)
        finally:
            llama.llama_free(context)

    def close(self) -> None:
        if self.model:
            llama.llama_model_free(self.model)
            self.model = None
