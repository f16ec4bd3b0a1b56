"""Fits one model into GPU memory: chooses its KV cache size, and which layers go on which GPU.

No size is estimated from metadata. The caller passes a function that asks llama.cpp what a layout
would take, and the choices here are binary searches over that function.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

# This is the KV cache's size on a CPU, and the least that is chosen on a GPU.
DEFAULT_KV_TOKENS = 16384
# llama.cpp rounds the KV cache's size up to a multiple of this.
KV_TOKENS_MULTIPLE = 256
# This much of a GPU's memory is left free, or an eighth of it on a small GPU.
_MARGIN_BYTES = 1 << 30
# With `--slots auto`, the KV cache is never made larger than this many full contexts.
_MAX_AUTO_CONTEXTS = 16
# With `--slots auto`, the slots' fixed state may take this share of the spare memory. A CPU's share
# is smaller, because it gains less from a large batch.
_GPU_SLOT_STATE_SHARE = 1 / 2
_CPU_SLOT_STATE_SHARE = 1 / 8
# However little memory is spare, `--slots auto` allows this many slots, and this much slot state.
_MIN_AUTO_SLOTS = 4
_MIN_SLOT_STATE_BYTES = 256 << 20


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The settings that decide how much memory a model takes. None means "choose what fits"."""

    slots: int = 4
    # With `--slots auto` the scheduler chooses the batch size, and `slots` is its upper limit.
    auto_slots: bool = False
    kv_tokens: int | None = None
    kv_type: str = "f16"
    gpu_layers: int | None = None
    # The prefix cache needs extra llama.cpp sequences, and speculative decoding extra output rows.
    reuse_prefixes: bool = True
    speculates: bool = True
    # This much is kept free on the first device, for a multimodal projector and a draft model.
    reserved_bytes: int = 0
    # Whether `kv_tokens` comes from an earlier fit, which has already left the safety margin.
    kv_tokens_fitted: bool = False
    # Whether a sequence may be rolled back beyond its sliding window, as a draft model's is.
    needs_full_rollback: bool = False

    @property
    def max_full_contexts(self) -> int:
        """The largest useful KV cache, as a multiple of the model's context length.

        That is one full context for each slot, up to a fixed limit under `--slots auto`.
        """
        return min(self.slots, _MAX_AUTO_CONTEXTS) if self.auto_slots else self.slots


@dataclass(frozen=True)
class ModelShape:
    """The properties of a model's architecture that its memory use depends on."""

    layers: int  # This count includes the output layer.
    context_tokens: int
    has_experts: bool  # Whether it is a mixture of experts.
    kv_bytes_per_token: int = 0
    state_bytes: int = 0  # The size of each sequence's recurrent state, whatever its length.
    window_tokens: int = 0  # How many tokens of a sequence the sliding-window layers keep.
    window_bytes: int = 0  # The size of each sequence's sliding window.
    whole_sequences_only: bool = False  # Whether a part of a sequence cannot be copied or removed.


@dataclass(frozen=True)
class MemoryLayout:
    """The size of a model's KV cache, and how its layers are divided among GPUs and the CPU."""

    kv_tokens: int
    layers_per_device: tuple[int, ...] = ()  # This is empty if the model runs on the CPU alone.
    cpu_expert_layers: int = 0  # This many layers keep their experts in host memory.


# A function that returns the bytes that a layout would take on each GPU.
MeasureLayout = Callable[[MemoryLayout], Sequence[int]]


def fit_to_memory(
    shape: ModelShape, options: LoadOptions, budgets: Sequence[int], measure: MeasureLayout
) -> MemoryLayout:
    """Chooses a model's KV cache size and its layers on each GPU, within each GPU's byte budget.

    It starts with every layer on the GPUs and a KV cache of the default size. If that does not fit,
    it moves as few MoE experts as it can to the CPU, and if need be whole layers. If all the layers
    fit, it grows the KV cache into the memory that is left. It never overrides a value in
    `options`.
    """
    if not any(budgets) or options.gpu_layers == 0:
        return MemoryLayout(options.kv_tokens or DEFAULT_KV_TOKENS)
    max_kv_tokens = options.max_full_contexts * (shape.context_tokens or DEFAULT_KV_TOKENS)
    kv_tokens = options.kv_tokens or min(DEFAULT_KV_TOKENS, max_kv_tokens)
    gpu_layers = min(options.gpu_layers or shape.layers, shape.layers)
    expert_layers = shape.layers - 1 if shape.has_experts else 0

    @cache
    def place(gpu_layers: int, cpu_expert_layers: int) -> MemoryLayout | None:
        layout = MemoryLayout(kv_tokens, _split_layers(gpu_layers, budgets), cpu_expert_layers)
        return _rebalance(layout, budgets, measure)

    if place(gpu_layers, 0):
        cpu_expert_layers = 0
    elif place(gpu_layers, expert_layers):
        cpu_expert_layers = _count_until(range(expert_layers), lambda n: bool(place(gpu_layers, n)))
    elif options.gpu_layers:  # The operator's number is tried even though it seems not to fit.
        return MemoryLayout(kv_tokens, _split_layers(gpu_layers, budgets), expert_layers)
    else:
        cpu_expert_layers = expert_layers
        gpu_layers = _count_until(range(1, gpu_layers), lambda n: not place(n, expert_layers))

    layout = place(gpu_layers, cpu_expert_layers) if gpu_layers else None
    if layout is None:
        return MemoryLayout(kv_tokens)
    if options.kv_tokens or gpu_layers < shape.layers:
        return layout

    def fits(candidate_tokens: int) -> bool:
        needs = measure(replace(layout, kv_tokens=candidate_tokens))
        return all(need <= budget for need, budget in zip(needs, budgets, strict=True))

    return replace(layout, kv_tokens=largest_kv_tokens(kv_tokens, max_kv_tokens, fits))


def usable_bytes(free_bytes: int, total_bytes: int) -> int:
    """Returns a GPU's free memory, less a margin for the scratch memory that kernels allocate."""
    return max(0, free_bytes - min(_MARGIN_BYTES, total_bytes // 8))


def max_auto_slots(shape: ModelShape, limit: int, spare_bytes: int, on_gpu: bool) -> int:
    """Returns how many slots a recurrent or sliding-window model gets.

    That is as many as fit in half of `spare_bytes` (an eighth on a CPU), with a floor of 4 even if
    they do not fit, and never over `limit`.

    llama.cpp allocates such a model's state for every possible sequence, used or not. `spare_bytes`
    is the memory that is left beside the weights and the smallest KV cache.
    """
    share = _GPU_SLOT_STATE_SHARE if on_gpu else _CPU_SLOT_STATE_SHARE
    budget_bytes = max(share * spare_bytes, _MIN_SLOT_STATE_BYTES)
    affordable = int(budget_bytes / (shape.state_bytes + shape.window_bytes))
    return min(limit, max(_MIN_AUTO_SLOTS, affordable))


def largest_kv_tokens(minimum: int, maximum: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest KV cache size up to `maximum` that fits, but at least `minimum`."""
    first = (minimum // KV_TOKENS_MULTIPLE + 1) * KV_TOKENS_MULTIPLE
    sizes = range(first, maximum + 1, KV_TOKENS_MULTIPLE)
    if sizes and fits(sizes[-1]):
        return sizes[-1]
    fitting_count = _count_until(sizes, lambda size: not fits(size))
    return sizes[fitting_count - 1] if fitting_count else minimum


def cpu_expert_layer_indices(shape: ModelShape, layout: MemoryLayout) -> list[int]:
    """Returns the layers whose MoE experts stay on the CPU, evenly spaced to relieve every GPU."""
    blocks = shape.layers - 1
    count = layout.cpu_expert_layers
    return [(index + 1) * blocks // count - 1 for index in range(count)]


def _count_until(candidates: range, predicate: Callable[[int], bool]) -> int:
    """Returns how many candidates precede the first for which a monotonic predicate is true."""
    return bisect_left(candidates, True, key=predicate)


def _split_layers(layers: int, budgets: Sequence[int]) -> tuple[int, ...]:
    """Divides a number of layers among the GPUs, in proportion to their memory."""
    ends = [round(layers * sum(budgets[:i]) / sum(budgets)) for i in range(len(budgets) + 1)]
    return tuple(ends[i + 1] - ends[i] for i in range(len(budgets)))


def _rebalance(
    layout: MemoryLayout, budgets: Sequence[int], measure: MeasureLayout
) -> MemoryLayout | None:
    """Moves layers from the fullest GPU to the emptiest until the model fits, or returns None.

    A proportional split may not fit at first, because layers differ in size.
    """
    tried = set()
    while layout not in tried:
        tried.add(layout)
        spare = [budget - need for need, budget in zip(measure(layout), budgets, strict=True)]
        if min(spare) >= 0:
            return layout
        layers = list(layout.layers_per_device)
        fullest = spare.index(min(spare))
        emptiest = spare.index(max(spare))
        if sum(spare) < 0 or not layers[fullest]:
            break
        layers[fullest] -= 1
        layers[emptiest] += 1
        layout = replace(layout, layers_per_device=tuple(layers))
    return None
