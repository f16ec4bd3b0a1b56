"""Chooses each model's KV cache size, when several models share one device's memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.models.sizing.fit_to_memory import (
    DEFAULT_KV_TOKENS,
    KV_TOKENS_MULTIPLE,
    largest_kv_tokens,
)

# Models are swapped rather than loaded together with KV caches smaller than this.
_MIN_KV_TOKENS = 4096
# Small models may take this share of the memory, and stay loaded while the large ones are swapped.
_RESIDENT_SHARE = 0.25


class MemoryEstimate(NamedTuple):
    """How much memory a model takes, as a linear function of the size of its KV cache."""

    base_bytes: int  # The weights and buffers, without any KV cache.
    kv_bytes_per_token: int = 0
    max_kv_tokens: int = 0  # The largest KV cache that the model could use.
    is_fixed: bool = True  # Whether the KV cache must have exactly that size.
    pinned: bool = False

    def kv_tokens(self, offered_tokens: int) -> int:
        """Returns the tokens of KV cache that the model takes when it is allowed `offered_tokens`.

        It never takes more than its own maximum, and a model with a fixed size always takes that
        size.
        """
        return self.max_kv_tokens if self.is_fixed else min(offered_tokens, self.max_kv_tokens)

    def size_bytes(self, offered_tokens: int) -> int:
        """Returns the model's total memory, when its KV cache is allowed `offered_tokens`."""
        return self.base_bytes + self.kv_bytes_per_token * self.kv_tokens(offered_tokens)


def split_kv_budget(
    models: Sequence[MemoryEstimate], budget_bytes: int, max_loaded: int | None
) -> list[int]:
    """Returns the size of each model's KV cache, in tokens.

    If all the models can be loaded together, each gets the same size, as far as its own limit
    allows. Otherwise the pinned (never swapped out) and the small models are assumed to stay
    loaded, with KV caches of the default size. Each other model then gets the largest KV cache that
    fits beside those.
    """
    max_loaded = max_loaded or len(models)
    if max_loaded >= len(models):
        offered_tokens = _largest_equal_offer(models, budget_bytes)
        if offered_tokens:
            return [model.kv_tokens(offered_tokens) for model in models]
    residents = _resident_models(models, budget_bytes, max_loaded)
    resident_bytes = sum(models[index].size_bytes(DEFAULT_KV_TOKENS) for index in residents)
    sizes = []
    for index, model in enumerate(models):
        if index in residents:
            offered_tokens = DEFAULT_KV_TOKENS
        else:
            offered_tokens = (
                _largest_equal_offer([model], budget_bytes - resident_bytes)
                or _largest_equal_offer([model], budget_bytes)
                or DEFAULT_KV_TOKENS
            )
        sizes.append(model.kv_tokens(offered_tokens))
    return sizes


def _largest_equal_offer(models: Sequence[MemoryEstimate], budget_bytes: int) -> int:
    """Returns the largest KV cache size that all the models can have at once, in tokens.

    The result is 0 if that size is too small to be useful.
    """

    def fits(offered_tokens: int) -> bool:
        return sum(model.size_bytes(offered_tokens) for model in models) <= budget_bytes

    maximum = max(_MIN_KV_TOKENS, *(model.max_kv_tokens + KV_TOKENS_MULTIPLE for model in models))
    offered_tokens = largest_kv_tokens(0, maximum, fits)
    return offered_tokens if offered_tokens >= _MIN_KV_TOKENS else 0


def _resident_models(
    models: Sequence[MemoryEstimate], budget_bytes: int, max_loaded: int
) -> set[int]:
    """Returns the indices of the models that are never swapped out: pinned and small ones."""
    sizes = [model.size_bytes(DEFAULT_KV_TOKENS) for model in models]
    residents = {index for index, model in enumerate(models) if model.pinned}
    for candidate in sorted(range(len(models)), key=lambda index: sizes[index]):
        total_bytes = sum(sizes[index] for index in residents | {candidate})
        leaves_a_place_to_swap = len(residents) < max_loaded - 1
        if total_bytes <= _RESIDENT_SHARE * budget_bytes and leaves_a_place_to_swap:
            residents.add(candidate)
    return residents
