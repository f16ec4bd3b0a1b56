"""The one account of memory that serving, `doctor` and `plan` share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scheduler.backends.llama.memory import Sizer
from scheduler.core.events import Footprint
from scheduler.errors import InferQueueError
from scheduler.models import host
from scheduler.models.fit import (
    POOL_STEP,
    USUAL_POOL,
    Layout,
    Outline,
    Wishes,
    fit,
    largest_pool,
    slots_cap,
)
from scheduler.models.footprints import size_of

# llama.cpp keeps books on each cell even of a pool that it only measures.
_MOST_TOKENS = 1 << 24


def lay_out(sizer: Sizer, wishes: Wishes, rooms: Sequence[int] | None = None) -> Layout:
    """Raises where the host's part cannot fit: that would end in the kernel's killing us."""
    outline, memory = sizer.outline, host.total_bytes()
    if rooms is None and wishes.budgeted:
        free = [device.free_bytes for device in sizer.devices]
        free[:1] = [max(0, size - wishes.reserved_bytes) for size in free[:1]]
        # A model that spills would fill whatever it is given, so that one leaves a margin again.
        if is_whole(outline, layout := lay_out(sizer, wishes, free)):
            return layout
    if rooms is None:
        rooms = [device.room_bytes for device in sizer.devices]
        rooms[:1] = [max(0, room - wishes.reserved_bytes) for room in rooms[:1]]
    asked = wishes.kv_tokens or 0
    if asked > _MOST_TOKENS or asked * outline.kv_bytes_per_token > memory + sum(rooms):
        raise InferQueueError(
            f"A pool of {asked} tokens takes {size_of(asked * outline.kv_bytes_per_token)}, of "
            f"{size_of(memory + sum(rooms))}, and none can be over {_MOST_TOKENS} tokens. "
            "Lower --kv-tokens."
        )
    layout = fit(
        outline, wishes, rooms, lambda one: [f.total_bytes for f in sizer.measure(one, wishes)[:-1]]
    )
    beside = 0 if sizer.devices else wishes.reserved_bytes
    if (needed := sizer.measure(layout, wishes)[-1].total_bytes + beside) > memory:
        raise InferQueueError(
            f"{sizer.path.name} needs {size_of(needed)} of host memory with {layout.kv_tokens} KV "
            f"tokens, of {size_of(memory)}. Lower --kv-tokens or --slots, or choose a smaller "
            "model."
        )
    return layout


def is_whole(outline: Outline, layout: Layout) -> bool:
    return sum(layout.layers) == outline.layers and not layout.host_experts


def whole_on_one_gpu(sizer: Sizer, wishes: Wishes, kv_tokens: int) -> Footprint:
    """Measured on this machine's first GPU. Where it has none, the CPU's layout stands in."""
    layers = (sizer.outline.layers,) if sizer.devices else ()
    return sizer.measure(Layout(kv_tokens, layers), wishes)[0]


def cap_within(sizer: Sizer, wishes: Wishes, room_bytes: int, on_gpu: bool) -> int:
    """The most slots that `--slots auto` may use, in so much memory."""
    if not (wishes.auto_slots and (sizer.outline.state_bytes or sizer.outline.window_bytes)):
        return wishes.slots
    pool = min(wishes.kv_tokens or USUAL_POOL, _MOST_TOKENS)
    least_bytes = whole_on_one_gpu(sizer, replace(wishes, slots=1), pool).total_bytes
    spare_bytes = room_bytes - least_bytes - wishes.reserved_bytes
    return slots_cap(sizer.outline, wishes.slots, spare_bytes, on_gpu)


def pool_within(sizer: Sizer, wishes: Wishes, room_bytes: int) -> int:
    """The largest pool beside the whole model on one GPU; 0 if there is no room for any."""
    outline = sizer.outline
    each = outline.kv_bytes_per_token
    most = room_bytes // each if each else wishes.full_contexts * outline.context_tokens
    return largest_pool(
        0,
        min(most, _MOST_TOKENS),
        lambda tokens: whole_on_one_gpu(sizer, wishes, tokens).total_bytes <= room_bytes,
    )


def step_down(
    sizer: Sizer, wishes: Wishes, failed: Layout, share: float
) -> tuple[Wishes, Layout] | None:
    """What to try when memory ran out: `share` of what the devices held, or else half the pool."""
    if failed.layers:
        rooms = [int(share * one.total_bytes) for one in sizer.measure(failed, wishes)[:-1]]
        wishes = replace(wishes, gpu_layers=None)
        return wishes, lay_out(sizer, wishes, rooms)
    if failed.kv_tokens <= POOL_STEP:
        return None
    return wishes, Layout(max(POOL_STEP, failed.kv_tokens // 2))


def expert_notice(outline: Outline, layout: Layout) -> str:
    if not layout.host_experts:
        return ""
    layers = f"{layout.host_experts} of {outline.layers - 1} layers"
    return f"To fit, the experts in {layers} are on the CPU."


def quantized_pool_notice(wishes: Wishes, layout: Layout) -> str:
    if wishes.kv_type == "f16" or not layout.layers:
        return ""
    return (
        f"With --kv-type {wishes.kv_type}, a GPU converts the whole used pool to f16 at each step, "
        "so steps slow down as it fills. Leave the flag out, unless the pool is too small without."
    )


def fit_warning(sizer: Sizer, wishes: Wishes, layout: Layout, places: Sequence[Footprint]) -> str:
    """Layers on the CPU are no fault where the operator asked for that."""
    for device, place in zip(sizer.devices, places[:-1], strict=False):
        if place.total_bytes > device.free_bytes:
            return f"{device.name} has only {size_of(device.free_bytes)} free. Lower --gpu-layers."
    offloaded, layers = sum(layout.layers), sizer.outline.layers
    if not sizer.devices or offloaded in (layers, wishes.gpu_layers):
        return ""
    return (
        f"Only {offloaded} of {layers} layers are on the GPU, so answers are slow. "
        "Free GPU memory, lower --kv-tokens, or choose a smaller quantization of the model."
    )
