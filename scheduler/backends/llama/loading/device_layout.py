"""The one account of memory that serving, `doctor` and `plan` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
from scheduler.core.events import MemoryFootprint
from scheduler.errors import InferQueueError
from scheduler.models.hardware import host_memory_limits
from scheduler.models.sizing.fit_to_memory import (
    DEFAULT_KV_TOKENS,
    KV_TOKENS_MULTIPLE,
    LoadOptions,
    MemoryLayout,
    ModelShape,
    fit_to_memory,
    largest_kv_tokens,
    max_auto_slots,
)
from scheduler.models.sizing.format_sizes import format_bytes

# llama.cpp keeps books on each cell even of a pool that it only measures.
_MOST_TOKENS = 1 << 24


def choose_layout(
    profiler: MemoryProfiler, wishes: LoadOptions, rooms: Sequence[int] | None = None
) -> MemoryLayout:
    """Raises where the host's part cannot fit: that would end in the kernel's killing us."""
    outline = profiler.outline
    memory = host_memory_limits.total_bytes()
    if rooms is None and wishes.kv_tokens_fitted:
        free = [device.free_bytes for device in profiler.devices]
        free[:1] = [max(0, size - wishes.reserved_bytes) for size in free[:1]]
        # A model that spills would fill whatever it is given, so that one leaves a margin again.
        if is_fully_offloaded(outline, layout := choose_layout(profiler, wishes, free)):
            return layout
    if rooms is None:
        rooms = [device.room_bytes for device in profiler.devices]
        rooms[:1] = [max(0, room - wishes.reserved_bytes) for room in rooms[:1]]
    asked = wishes.kv_tokens or 0
    if asked > _MOST_TOKENS or asked * outline.kv_bytes_per_token > memory + sum(rooms):
        raise InferQueueError(
            f"A pool of {asked} tokens takes {format_bytes(asked * outline.kv_bytes_per_token)}, of "
            f"{format_bytes(memory + sum(rooms))}, and none can be over {_MOST_TOKENS} tokens. "
            "Lower --kv-tokens."
        )
    layout = fit_to_memory(
        outline,
        wishes,
        rooms,
        lambda one: [f.total_bytes for f in profiler.measure(one, wishes)[:-1]],
    )
    beside = 0 if profiler.devices else wishes.reserved_bytes
    if (needed := profiler.measure(layout, wishes)[-1].total_bytes + beside) > memory:
        raise InferQueueError(
            f"{profiler.path.name} needs {format_bytes(needed)} of host memory with {layout.kv_tokens} KV "
            f"tokens, of {format_bytes(memory)}. Lower --kv-tokens or --slots, or choose a smaller "
            "model."
        )
    return layout


def is_fully_offloaded(outline: ModelShape, layout: MemoryLayout) -> bool:
    return sum(layout.layers_per_device) == outline.layers and not layout.cpu_expert_layers


def single_gpu_footprint(
    profiler: MemoryProfiler, wishes: LoadOptions, kv_tokens: int
) -> MemoryFootprint:
    """Measured on this machine's first GPU. Where it has none, the CPU's layout stands in."""
    layers = (profiler.outline.layers,) if profiler.devices else ()
    return profiler.measure(MemoryLayout(kv_tokens, layers), wishes)[0]


def max_slots_within(
    profiler: MemoryProfiler, wishes: LoadOptions, room_bytes: int, on_gpu: bool
) -> int:
    """The most slots that `--slots auto` may use, in so much memory."""
    if not (wishes.auto_slots and (profiler.outline.state_bytes or profiler.outline.window_bytes)):
        return wishes.slots
    pool = min(wishes.kv_tokens or DEFAULT_KV_TOKENS, _MOST_TOKENS)
    least_bytes = single_gpu_footprint(profiler, replace(wishes, slots=1), pool).total_bytes
    spare_bytes = room_bytes - least_bytes - wishes.reserved_bytes
    return max_auto_slots(profiler.outline, wishes.slots, spare_bytes, on_gpu)


def max_kv_tokens_within(profiler: MemoryProfiler, wishes: LoadOptions, room_bytes: int) -> int:
    """The largest pool beside the whole model on one GPU; 0 if there is no room for any."""
    outline = profiler.outline
    each = outline.kv_bytes_per_token
    most = room_bytes // each if each else wishes.max_full_contexts * outline.context_tokens
    return largest_kv_tokens(
        0,
        min(most, _MOST_TOKENS),
        lambda tokens: single_gpu_footprint(profiler, wishes, tokens).total_bytes <= room_bytes,
    )


def smaller_layout(
    profiler: MemoryProfiler, wishes: LoadOptions, failed: MemoryLayout, share: float
) -> tuple[LoadOptions, MemoryLayout] | None:
    """What to try when memory ran out: `share` of what the devices held, or else half the pool."""
    if failed.layers_per_device:
        rooms = [int(share * one.total_bytes) for one in profiler.measure(failed, wishes)[:-1]]
        wishes = replace(wishes, gpu_layers=None)
        return wishes, choose_layout(profiler, wishes, rooms)
    if failed.kv_tokens <= KV_TOKENS_MULTIPLE:
        return None
    return wishes, MemoryLayout(max(KV_TOKENS_MULTIPLE, failed.kv_tokens // 2))


def expert_notice(outline: ModelShape, layout: MemoryLayout) -> str:
    if not layout.cpu_expert_layers:
        return ""
    layers = f"{layout.cpu_expert_layers} of {outline.layers - 1} layers"
    return f"To fit, the experts in {layers} are on the CPU."


def quantized_kv_notice(wishes: LoadOptions, layout: MemoryLayout) -> str:
    if wishes.kv_type == "f16" or not layout.layers_per_device:
        return ""
    return (
        f"With --kv-type {wishes.kv_type}, a GPU converts the whole used pool to f16 at each step, "
        "so steps slow down as it fills. Leave the flag out, unless the pool is too small without."
    )


def fit_warning(
    profiler: MemoryProfiler,
    wishes: LoadOptions,
    layout: MemoryLayout,
    places: Sequence[MemoryFootprint],
) -> str:
    """Layers on the CPU are no fault where the operator asked for that."""
    for device, place in zip(profiler.devices, places[:-1], strict=False):
        if place.total_bytes > device.free_bytes:
            return f"{device.name} has only {format_bytes(device.free_bytes)} free. Lower --gpu-layers."
    offloaded = sum(layout.layers_per_device)
    layers = profiler.outline.layers
    if not profiler.devices or offloaded in (layers, wishes.gpu_layers):
        return ""
    return (
        f"Only {offloaded} of {layers} layers are on the GPU, so answers are slow. "
        "Free GPU memory, lower --kv-tokens, or choose a smaller quantization of the model."
    )
