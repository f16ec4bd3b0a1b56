"""Measures what a model would take, to share a device with others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from scheduler.backends.interface import EngineOptions
from scheduler.backends.llama import devices, embedding_engine
from scheduler.backends.llama.loading.device_layout import max_slots_within, single_gpu_footprint
from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler, context_sizes
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.events import MemoryFootprint
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS
from scheduler.models.sizing.split_kv_budget import MemoryEstimate

_PROBED_TOKENS = 4096


def _in_the_room(memory: Sequence[MemoryFootprint]) -> int:
    return sum(place.total_bytes for place in (memory[:-1] if devices.gpus() else memory))


def estimate_memory(
    options: EngineOptions, codec: LlamaCodec, on_gpu: bool, room_bytes: int
) -> tuple[MemoryEstimate, int, int]:
    """Also the longest context that it can have, and its slots."""
    if codec.kind != "generates":
        context, memory = embedding_engine.measure(options, codec)
        return MemoryEstimate(_in_the_room(memory)), context, options.slots
    with closing(
        MemoryProfiler(Path(options.model or ""), devices.gpus(), options.kv_type)
    ) as sizer:
        options = replace(options, slots=max_slots_within(sizer, options, room_bytes, on_gpu))
        # Until the pool is larger than all the sequences' windows, those grow with it too.
        windows = sizer.outline.window_tokens * context_sizes(sizer.outline, options).sequences
        least = min(windows, options.kv_tokens or windows) + _PROBED_TOKENS
        small, large = (
            single_gpu_footprint(sizer, options, n).total_bytes
            for n in (least, least + _PROBED_TOKENS)
        )
        context = sizer.outline.context_tokens or DEFAULT_KV_TOKENS
        layers = sizer.outline.layers
    share = (
        min(1.0, options.gpu_layers / layers) if on_gpu and options.gpu_layers is not None else 1
    )
    each = -(-max(0, large - small) // _PROBED_TOKENS)
    base = small - each * least + options.reserved_bytes
    most = options.kv_tokens or (
        options.max_full_contexts * context if on_gpu and share else DEFAULT_KV_TOKENS
    )
    return (
        MemoryEstimate(int(share * base), int(share * each), most, bool(options.kv_tokens)),
        context,
        options.slots,
    )
