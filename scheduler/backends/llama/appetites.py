"""Measures what a model would take, to share a device with others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from scheduler.backends.engine import EngineOptions
from scheduler.backends.llama import devices, embedder
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.memory import Sizer
from scheduler.backends.llama.sizing import whole_on_one_gpu
from scheduler.core.events import Footprint
from scheduler.models.fit import USUAL_POOL
from scheduler.models.pools import Appetite

_PROBES = (4096, 8192)
_HOST_SHARE = 0.8


def host_room_bytes(host_memory_bytes: float) -> int:
    """For all models, where there is no GPU: what the cache leaves of the host's memory."""
    total = devices.host_bytes()
    return int(max(total / 4, _HOST_SHARE * total - host_memory_bytes))


def _in_the_room(memory: Sequence[Footprint]) -> int:
    return sum(place.total_bytes for place in (memory[:-1] if devices.gpus() else memory))


def appetite(options: EngineOptions, codec: LlamaCodec, on_gpu: bool) -> tuple[Appetite, int]:
    """And the longest context that it can have."""
    if codec.kind != "generates":
        context, memory = embedder.measure(options, codec)
        return Appetite(_in_the_room(memory)), context
    with closing(Sizer(Path(options.model or ""), devices.gpus(), options.kv_type)) as sizer:
        small, large = (whole_on_one_gpu(sizer, options, n).total_bytes for n in _PROBES)
        context = sizer.outline.context_tokens or USUAL_POOL
        layers = sizer.outline.layers
    share = (
        min(1.0, options.gpu_layers / layers) if on_gpu and options.gpu_layers is not None else 1
    )
    each = -(-max(0, large - small) // (_PROBES[1] - _PROBES[0]))
    base = small - each * _PROBES[0] + options.reserved_bytes
    most = options.kv_tokens or (options.slots * context if on_gpu and share else USUAL_POOL)
    return Appetite(int(share * base), int(share * each), most, bool(options.kv_tokens)), context
