"""Measures what a model would take, to share a device with others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from scheduler.backends.engine import EngineOptions
from scheduler.backends.llama import devices, embedder
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.memory import Sizer, counts_for
from scheduler.backends.llama.sizing import cap_within, whole_on_one_gpu
from scheduler.core.events import Footprint
from scheduler.models.fit import USUAL_POOL
from scheduler.models.pools import Appetite

_PROBED_TOKENS = 4096


def _in_the_room(memory: Sequence[Footprint]) -> int:
    return sum(place.total_bytes for place in (memory[:-1] if devices.gpus() else memory))


def appetite(
    options: EngineOptions, codec: LlamaCodec, on_gpu: bool, room_bytes: int
) -> tuple[Appetite, int, int]:
    """Also the longest context that it can have, and its slots."""
    if codec.kind != "generates":
        context, memory = embedder.measure(options, codec)
        return Appetite(_in_the_room(memory)), context, options.slots
    with closing(Sizer(Path(options.model or ""), devices.gpus(), options.kv_type)) as sizer:
        options = replace(options, slots=cap_within(sizer, options, room_bytes, on_gpu))
        # Until the pool is larger than all the sequences' windows, those grow with it too.
        windows = sizer.outline.window_tokens * counts_for(sizer.outline, options).sequences
        least = min(windows, options.kv_tokens or windows) + _PROBED_TOKENS
        small, large = (
            whole_on_one_gpu(sizer, options, n).total_bytes for n in (least, least + _PROBED_TOKENS)
        )
        context = sizer.outline.context_tokens or USUAL_POOL
        layers = sizer.outline.layers
    share = (
        min(1.0, options.gpu_layers / layers) if on_gpu and options.gpu_layers is not None else 1
    )
    each = -(-max(0, large - small) // _PROBED_TOKENS)
    base = small - each * least + options.reserved_bytes
    most = options.kv_tokens or (
        options.full_contexts * context if on_gpu and share else USUAL_POOL
    )
    return (
        Appetite(int(share * base), int(share * each), most, bool(options.kv_tokens)),
        context,
        options.slots,
    )
