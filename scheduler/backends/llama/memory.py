"""Asks llama.cpp what a model takes on each device, with or without allocating it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from scheduler.backends.llama.devices import Device
from scheduler.backends.llama.library import POINTER, llama, native
from scheduler.backends.llama.opening import Counts, metadata, open_context, open_model
from scheduler.core.drafts.choosing import draft_rows
from scheduler.core.events import HOST, Footprint
from scheduler.core.settings import CACHED_PREFIXES
from scheduler.errors import InferQueueError
from scheduler.models.fit import Layout, Outline, Wishes, layers_of_host_experts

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
_breakdown = native("_Z26llama_get_memory_breakdownPK13llama_context", _Map, POINTER)
_delete = native("_ZdlPv", None, POINTER)
_experts = native("_Z20llama_model_n_expertPK11llama_model", ctypes.c_int32, POINTER)
_is_host = native("ggml_backend_buft_is_host", ctypes.c_bool, POINTER)
_device_of = native("ggml_backend_buft_get_device", POINTER, POINTER)


def _entries(context: Any) -> Iterator[list[int]]:
    """A type of buffer, and its bytes of weights, of the pool, and for computing."""
    nodes = [_breakdown(context).words[_ROOT]]
    for node in filter(None, nodes):
        words = list((ctypes.c_size_t * 8).from_address(node))
        _delete(node)
        nodes += words[_CHILDREN]
        yield words[4:]


def footprints(
    context: Any, devices: Sequence[Device], layout: Layout, rows: int = 0
) -> tuple[Footprint, ...]:
    """Each device's, and last the host's."""
    vocab = llama.llama_model_get_vocab(llama.llama_get_model(context))
    logits = (
        llama.llama_vocab_n_tokens(vocab) * (rows or llama.llama_n_seq_max(context)) * _LOGIT_BYTES
    )
    used = list(zip(devices, layout.layers, strict=False))
    sizes: dict[int, list[list[int]]] = {device.handle: [[0, 0, 0]] for device, _ in used}
    host = [[0, 0, logits]]
    for kind, *own in _entries(context):
        (host if _is_host(kind) else sizes.get(_device_of(kind), host)).append(own)
    places = [(device.name, layers, sizes[device.handle]) for device, layers in used]
    return tuple(
        Footprint(name, layers, *map(sum, zip(*rows, strict=True)))
        for name, layers, rows in (*places, (HOST, 0, host))
    )


def takes_back(outline: Outline) -> bool:
    """A recurrent state keeps something of every token that it has met."""
    return not (outline.state_bytes or outline.whole)


def rows_for_drafts(outline: Outline, wishes: Wishes) -> int:
    return draft_rows(wishes.slots) if wishes.speculates and takes_back(outline) else 0


def counts_for(outline: Outline, wishes: Wishes) -> Counts:
    """Copies go by way of a spare sequence. Each costs a state or a window, used or not."""
    idle = _CACHED_STATES if outline.state_bytes or outline.window_bytes else CACHED_PREFIXES
    sequences = wishes.slots + idle * wishes.reuse_prefixes + 1
    rows = max(sequences, wishes.slots + rows_for_drafts(outline, wishes))
    return Counts(sequences, rows, full_windows=outline.whole or wishes.rewinds)


class Sizer:
    """Lays a model out as serving would, but reads no weights and allocates nothing."""

    def __init__(self, path: Path, devices: Sequence[Device], kv_type: str) -> None:
        self.path, self.devices, self._kv_type = path, devices, kv_type
        self.model, self._laid_out = open_model(path, weights=False), Layout(0)
        try:
            self.outline = self._outline()
        except InferQueueError:
            self.close()
            raise

    def _outline(self) -> Outline:
        model = self.model
        architecture = metadata(model, "general.architecture")
        causal = metadata(model, f"{architecture}.attention.causal")
        decodes = llama.llama_model_has_decoder(model) and not llama.llama_model_has_encoder(model)
        if not decodes or causal == "false":
            raise InferQueueError(
                f"{self.path} is not a model that generates text. Choose a chat model."
            )
        whole = architecture in _COPIED_WHOLE
        window_tokens = 0 if whole else llama.llama_model_n_swa(model)
        probed = _PROBED_TOKENS + 2 * window_tokens  # It must be more than two windows take.

        def pool_bytes(kv_tokens: int, sequences: int, full_windows: bool) -> int:
            counts = Counts(sequences, sequences, full_windows)
            return self._footprints(Layout(kv_tokens), counts)[-1].pool_bytes

        def token_bytes(full_windows: bool) -> int:
            small, large = (
                pool_bytes(n, 1, full_windows) for n in (probed, probed + _PROBED_TOKENS)
            )
            return round((large - small) / _PROBED_TOKENS)

        every_layer = token_bytes(full_windows=True)
        full_attention = token_bytes(full_windows=False) if window_tokens else every_layer
        return Outline(
            layers=llama.llama_model_n_layer(model) + llama.llama_model_n_layer_nextn(model) + 1,
            context_tokens=llama.llama_model_n_ctx_train(model),
            has_experts=_experts(model) > 1,
            kv_bytes_per_token=full_attention,
            state_bytes=pool_bytes(probed, 2, True) - pool_bytes(probed, 1, True),
            window_tokens=window_tokens,
            window_bytes=window_tokens * (every_layer - full_attention),
            whole=whole,
        )

    def open(self, layout: Layout, weights: bool) -> Any:
        layers = list(zip(self.devices, layout.layers, strict=False))
        experts = layers_of_host_experts(self.outline, layout)
        return open_model(self.path, layers, experts, weights=weights)

    def measure(self, layout: Layout, wishes: Wishes) -> tuple[Footprint, ...]:
        return self._footprints(layout, counts_for(self.outline, wishes))

    def _footprints(self, layout: Layout, counts: Counts) -> tuple[Footprint, ...]:
        if (placed := replace(layout, kv_tokens=0)) != self._laid_out:
            self.close()
            self.model, self._laid_out = self.open(layout, weights=False), placed
        context = open_context(self.model, layout, counts, self._kv_type)
        try:
            return footprints(context, self.devices, layout, counts.rows)
        finally:
            llama.llama_free(context)

    def close(self) -> None:
        if self.model:
            llama.llama_model_free(self.model)
            self.model = None
