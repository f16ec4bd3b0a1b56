"""Chooses the KV cache's size and the layers on each GPU, for the memory of this machine.

Serving, `doctor` and `plan` all use this module, so they agree on what fits.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
from scheduler.core.events import MemoryFootprint
from scheduler.errors import InferQueueError
from scheduler.models.hardware import host_memory_limits
from scheduler.models.sizing.describe_memory_use import format_bytes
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

# Even in a dry run llama.cpp allocates bookkeeping for each KV cell, so the size must be limited.
_MAX_KV_TOKENS = 1 << 24


def choose_layout(
    profiler: MemoryProfiler, options: LoadOptions, device_bytes: Sequence[int] | None = None
) -> MemoryLayout:
    """Chooses a KV cache size, and how many of the model's layers go on each GPU.

    They must fit in `device_bytes`, a budget for each GPU, or by default in the GPUs' free memory.
    It raises if what stays on the CPU exceeds host memory, since the kernel would kill the server.
    """
    shape = profiler.shape
    if device_bytes is None:
        if options.kv_tokens_fitted:
            # A margin was left when `kv_tokens` was fitted, so none is left again. But a model that
            # spills to the CPU fills whatever it is given, so that case falls through.
            free_bytes = [device.free_bytes for device in profiler.devices]
            layout = choose_layout(profiler, options, _minus_reserved(free_bytes, options))
            if is_fully_offloaded(shape, layout):
                return layout
        device_bytes = _minus_reserved(
            [device.usable_bytes for device in profiler.devices], options
        )

    host_bytes = host_memory_limits.total_bytes()
    _check_kv_tokens(shape, options.kv_tokens or 0, host_bytes + sum(device_bytes))

    def bytes_on_each_gpu(candidate: MemoryLayout) -> list[int]:
        return [footprint.total_bytes for footprint in profiler.measure(candidate, options)[:-1]]

    layout = fit_to_memory(shape, options, device_bytes, bytes_on_each_gpu)
    needed_bytes = profiler.measure(layout, options)[-1].total_bytes
    if not profiler.devices:
        needed_bytes += options.reserved_bytes
    if needed_bytes > host_bytes:
        raise InferQueueError(
            f"{profiler.path.name} needs {format_bytes(needed_bytes)} of host memory with "
            f"{layout.kv_tokens} KV tokens, of {format_bytes(host_bytes)}. Lower --kv-tokens or "
            "--slots, or choose a smaller model."
        )
    return layout


def _minus_reserved(device_bytes: list[int], options: LoadOptions) -> list[int]:
    """Returns each GPU's bytes, less the first GPU's reserve for a draft model and an mmproj."""
    if not device_bytes:
        return []
    return [max(0, device_bytes[0] - options.reserved_bytes), *device_bytes[1:]]


def _check_kv_tokens(shape: ModelShape, kv_tokens: int, total_bytes: int) -> None:
    kv_bytes = kv_tokens * shape.kv_bytes_per_token
    if kv_tokens > _MAX_KV_TOKENS or kv_bytes > total_bytes:
        raise InferQueueError(
            f"A KV cache of {kv_tokens} tokens takes {format_bytes(kv_bytes)}, of "
            f"{format_bytes(total_bytes)}, and none can be over {_MAX_KV_TOKENS} tokens. "
            "Lower --kv-tokens."
        )


def is_fully_offloaded(shape: ModelShape, layout: MemoryLayout) -> bool:
    """Whether every layer, with all of its experts, is on a GPU."""
    return sum(layout.layers_per_device) == shape.layers and not layout.cpu_expert_layers


def single_gpu_footprint(
    profiler: MemoryProfiler, options: LoadOptions, kv_tokens: int
) -> MemoryFootprint:
    """Returns the memory that the whole model and a KV cache of `kv_tokens` take on one GPU.

    On a machine with no GPU, it returns the host memory that they take.
    """
    layers = (profiler.shape.layers,) if profiler.devices else ()
    return profiler.measure(MemoryLayout(kv_tokens, layers), options)[0]


def max_slots_within(
    profiler: MemoryProfiler, options: LoadOptions, room_bytes: int, on_gpu: bool
) -> int:
    """Chooses the number of slots (concurrent requests) for `--slots auto`.

    It goes by a share of what the model leaves of `room_bytes`, up to `options.slots`.

    A slot takes memory of its own only if the model has recurrent state or sliding-window
    attention. For any other model, or a fixed `--slots`, the result is `options.slots`.
    """
    shape = profiler.shape
    if not (options.auto_slots and (shape.state_bytes or shape.window_bytes)):
        return options.slots
    kv_tokens = min(options.kv_tokens or DEFAULT_KV_TOKENS, _MAX_KV_TOKENS)
    one_slot = single_gpu_footprint(profiler, replace(options, slots=1), kv_tokens)
    spare_bytes = room_bytes - one_slot.total_bytes - options.reserved_bytes
    return max_auto_slots(shape, options.slots, spare_bytes, on_gpu)


def max_kv_tokens_within(profiler: MemoryProfiler, options: LoadOptions, room_bytes: int) -> int:
    """Returns the largest KV cache that fits on one GPU beside the whole model, or else 0."""
    shape = profiler.shape
    if shape.kv_bytes_per_token:
        upper_bound = room_bytes // shape.kv_bytes_per_token
    else:
        upper_bound = options.max_full_contexts * shape.context_tokens

    def fits(kv_tokens: int) -> bool:
        return single_gpu_footprint(profiler, options, kv_tokens).total_bytes <= room_bytes

    return largest_kv_tokens(0, min(upper_bound, _MAX_KV_TOKENS), fits)


def smaller_layout(
    profiler: MemoryProfiler, options: LoadOptions, failed: MemoryLayout, share: float
) -> tuple[LoadOptions, MemoryLayout] | None:
    """Returns the options and a smaller memory layout for retrying a load that ran out of memory.

    Each GPU is given the fraction `share` of the bytes that the `failed` layout put on it. On a CPU
    the KV cache is halved instead, and the result is None if it is already at its minimum.
    """
    if failed.layers_per_device:
        on_gpus = profiler.measure(failed, options)[:-1]
        device_bytes = [int(share * footprint.total_bytes) for footprint in on_gpus]
        options = replace(options, gpu_layers=None)
        return options, choose_layout(profiler, options, device_bytes)
    if failed.kv_tokens <= KV_TOKENS_MULTIPLE:
        return None
    return options, MemoryLayout(max(KV_TOKENS_MULTIPLE, failed.kv_tokens // 2))


def expert_notice(shape: ModelShape, layout: MemoryLayout) -> str:
    """Returns a notice of how many layers keep their MoE experts on the CPU, or "" if none do."""
    if not layout.cpu_expert_layers:
        return ""
    layers = f"{layout.cpu_expert_layers} of {shape.layers - 1} layers"
    return f"To fit, the experts in {layers} are on the CPU."


def quantized_kv_notice(options: LoadOptions, layout: MemoryLayout) -> str:
    """Returns a notice that a quantized KV cache slows a GPU down, or "" if that does not apply."""
    if options.kv_type == "f16" or not layout.layers_per_device:
        return ""
    return (
        f"With --kv-type {options.kv_type}, a GPU converts the whole used KV cache to f16 at each "
        "step, so steps slow down as it fills. Leave the flag out, unless the KV cache is too "
        "small without it."
    )


def fit_warning(
    profiler: MemoryProfiler,
    options: LoadOptions,
    layout: MemoryLayout,
    footprints: Sequence[MemoryFootprint],
) -> str:
    """Returns a warning if a GPU is overcommitted or layers spilled to the CPU, or else ""."""
    for device, footprint in zip(profiler.devices, footprints[:-1], strict=False):
        if footprint.total_bytes > device.free_bytes:
            free = format_bytes(device.free_bytes)
            return f"{device.name} has only {free} free. Lower --gpu-layers."
    offloaded = sum(layout.layers_per_device)
    layers = profiler.shape.layers
    if not profiler.devices or offloaded in (layers, options.gpu_layers):
        return ""
    return (
        f"Only {offloaded} of {layers} layers are on the GPU, so answers are slow. "
        "Free GPU memory, lower --kv-tokens, or choose a smaller quantization of the model."
    )
