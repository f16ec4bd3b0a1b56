"""Chooses a pool's size, and what of a model goes on which device. Every size is measured."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

DEFAULT_KV_TOKENS = 16384  # a CPU's, and the least that a GPU is given
KV_TOKENS_MULTIPLE = 256  # llama.cpp rounds a pool up to this
_MARGIN_BYTES = 1 << 30
_AUTO_CONTEXTS = 16
_LEAST_CAP = 4
_LEAST_SLOTS_BYTES = 256 << 20
_GPU_SLOTS_SHARE, _CPU_SLOTS_SHARE = 1 / 2, 1 / 8  # A CPU gains less from a wide batch.


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """What the operator asked for. `None` leaves the choice to `fit`."""

    slots: int = 4
    auto_slots: bool = False  # `slots` is then the most that the scheduler may choose
    kv_tokens: int | None = None
    kv_type: str = "f16"
    gpu_layers: int | None = None
    reuse_prefixes: bool = True
    speculates: bool = True
    reserved_bytes: int = 0  # on the first device, for a projector and a draft model
    kv_tokens_fitted: bool = (
        False  # `kv_tokens` was fitted by us, so a margin has been left already
    )
    needs_full_rollback: bool = (
        False  # A draft model goes back by any number of tokens, past any window.
    )

    @property
    def max_full_contexts(self) -> int:
        """A pool is no larger than this many of the model's contexts."""
        return min(self.slots, _AUTO_CONTEXTS) if self.auto_slots else self.slots


@dataclass(frozen=True)
class ModelShape:
    """A model, as llama.cpp describes it."""

    layers: int  # the output layer among them
    context_tokens: int
    has_experts: bool
    kv_bytes_per_token: int = 0
    state_bytes: int = 0  # for each sequence, whatever its length
    window_tokens: int = 0  # Its sliding-window layers keep so many cells of each sequence,
    window_bytes: int = 0  # which take this much.
    whole_sequences_only: bool = False  # a part of a sequence cannot be copied, or removed


@dataclass(frozen=True)
class MemoryLayout:
    kv_tokens: int
    layers_per_device: tuple[int, ...] = ()  # how many on each device; none at all on a CPU
    cpu_expert_layers: int = 0  # in this many layers, the experts stay in host memory


MeasureLayout = Callable[[MemoryLayout], Sequence[int]]  # the bytes on each device


def usable_bytes(free_bytes: int, total_bytes: int) -> int:
    """A back end takes scratch memory as it runs, which it does not report beforehand."""
    return max(0, free_bytes - min(_MARGIN_BYTES, total_bytes // 8))


def max_auto_slots(outline: ModelShape, most: int, spare_bytes: int, on_gpu: bool) -> int:
    """Each slot has a recurrent state or a sliding window set aside for it, used or not.

    `spare_bytes` is what is left beside the weights and the least pool.
    """
    slot_bytes = outline.state_bytes + outline.window_bytes
    share = _GPU_SLOTS_SHARE if on_gpu else _CPU_SLOTS_SHARE
    return min(
        most, max(_LEAST_CAP, int(max(share * spare_bytes, _LEAST_SLOTS_BYTES) / slot_bytes))
    )


def largest_kv_tokens(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """`least`, if nothing above it fits."""
    sizes = range(
        (least // KV_TOKENS_MULTIPLE + 1) * KV_TOKENS_MULTIPLE, most + 1, KV_TOKENS_MULTIPLE
    )
    if sizes and fits(sizes[-1]):
        return sizes[-1]
    fitting = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[fitting - 1] if fitting else least


def fit_to_memory(
    outline: ModelShape, wishes: LoadOptions, rooms: Sequence[int], measure: MeasureLayout
) -> MemoryLayout:
    """The pool gives way first, down to the usual one; then experts; then whole layers."""
    if not any(rooms) or wishes.gpu_layers == 0:
        return MemoryLayout(wishes.kv_tokens or DEFAULT_KV_TOKENS)
    usable = wishes.max_full_contexts * (outline.context_tokens or DEFAULT_KV_TOKENS)
    pool = wishes.kv_tokens or min(DEFAULT_KV_TOKENS, usable)
    layers = min(wishes.gpu_layers or outline.layers, outline.layers)
    experts = outline.layers - 1 if outline.has_experts else 0

    @cache
    def spread(layers: int, host_experts: int) -> MemoryLayout | None:
        return _balanced(MemoryLayout(pool, _divide(layers, rooms), host_experts), rooms, measure)

    if spread(layers, 0):
        experts = 0
    elif spread(layers, experts):
        experts = bisect_left(range(experts), True, key=lambda n: bool(spread(layers, n)))
    elif wishes.gpu_layers:
        return MemoryLayout(pool, _divide(layers, rooms), experts)
    else:
        layers = bisect_left(range(1, layers), True, key=lambda n: not spread(n, experts))
    if not layers or (layout := spread(layers, experts)) is None:
        return MemoryLayout(pool)
    if wishes.kv_tokens or layers < outline.layers:
        return layout

    def holds(kv_tokens: int) -> bool:
        needs = measure(replace(layout, kv_tokens=kv_tokens))
        return all(need <= room for need, room in zip(needs, rooms, strict=True))

    return replace(layout, kv_tokens=largest_kv_tokens(pool, usable, holds))


def _divide(layers: int, rooms: Sequence[int]) -> tuple[int, ...]:
    ends = [round(layers * sum(rooms[:i]) / sum(rooms)) for i in range(len(rooms) + 1)]
    return tuple(ends[i + 1] - ends[i] for i in range(len(rooms)))


def _balanced(
    layout: MemoryLayout, rooms: Sequence[int], measure: MeasureLayout
) -> MemoryLayout | None:
    """Layers differ in size, so they move from the fullest device to the emptiest until all fit."""
    tried = set()
    while layout not in tried:
        tried.add(layout)
        spare = [room - need for need, room in zip(measure(layout), rooms, strict=True)]
        if min(spare) >= 0:
            return layout
        layers = list(layout.layers_per_device)
        fullest = spare.index(min(spare))
        if sum(spare) < 0 or not layers[fullest]:
            break
        layers[fullest] -= 1
        layers[spare.index(max(spare))] += 1
        layout = replace(layout, layers_per_device=tuple(layers))
    return None


def cpu_expert_layer_indices(outline: ModelShape, layout: MemoryLayout) -> list[int]:
    """Evenly spaced, so that every device is relieved alike."""
    blocks = outline.layers - 1
    return [
        (i + 1) * blocks // layout.cpu_expert_layers - 1 for i in range(layout.cpu_expert_layers)
    ]
