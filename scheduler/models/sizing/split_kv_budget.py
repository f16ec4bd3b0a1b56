"""Divides a device's room among several models' pools. Every size comes measured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.models.sizing.fit_to_memory import (
    DEFAULT_KV_TOKENS,
    KV_TOKENS_MULTIPLE,
    largest_kv_tokens,
)

_SMALLEST_POOL = 4096  # to fit beside the others. Below that it is better to take turns
_COMPANIONS = 0.25  # of the room, for small models that stay while large ones take turns


class MemoryEstimate(NamedTuple):
    base_bytes: int  # with no pool
    kv_bytes_per_token: int = 0
    max_kv_tokens: int = 0  # that it could use
    is_fixed: bool = True  # and it must have just so many
    pinned: bool = False

    def kv_tokens(self, level: int) -> int:
        return self.max_kv_tokens if self.is_fixed else min(level, self.max_kv_tokens)

    def size_bytes(self, level: int) -> int:
        return self.base_bytes + self.kv_bytes_per_token * self.kv_tokens(level)


def _level(models: Sequence[MemoryEstimate], room_bytes: int) -> int:
    """The most tokens that each can have together; 0 if not even the smallest pool."""
    most = max(_SMALLEST_POOL, *(model.max_kv_tokens + KV_TOKENS_MULTIPLE for model in models))
    level = largest_kv_tokens(0, most, lambda n: sum(m.size_bytes(n) for m in models) <= room_bytes)
    return level if level >= _SMALLEST_POOL else 0


def split_kv_budget(
    models: Sequence[MemoryEstimate], room_bytes: int, max_loaded: int | None
) -> list[int]:
    """Each model's pool: so that all fit together, or else each beside the pinned and the small."""
    count = max_loaded or len(models)
    if count >= len(models) and (level := _level(models, room_bytes)):
        return [model.kv_tokens(level) for model in models]
    by_size = sorted(range(len(models)), key=lambda n: models[n].size_bytes(DEFAULT_KV_TOKENS))
    staying = [n for n in by_size if models[n].pinned]
    for n in by_size:
        small = sum(models[m].size_bytes(DEFAULT_KV_TOKENS) for m in {*staying, n})
        if n not in staying and small <= _COMPANIONS * room_bytes and len(staying) < count - 1:
            staying.append(n)
    pools = []
    for n, model in enumerate(models):
        beside = sum(models[m].size_bytes(DEFAULT_KV_TOKENS) for m in staying if m != n)
        level = DEFAULT_KV_TOKENS if n in staying else _level([model], room_bytes - beside)
        pools.append(model.kv_tokens(level or _level([model], room_bytes) or DEFAULT_KV_TOKENS))
    return pools
