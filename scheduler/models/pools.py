"""Divides a device's room among several models' pools. Every size comes measured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.models.fit import POOL_STEP, USUAL_POOL, largest_pool

_SMALLEST_POOL = 4096  # to fit beside the others. Below that it is better to take turns
_COMPANIONS = 0.25  # of the room, for small models that stay while large ones take turns


class Appetite(NamedTuple):
    base_bytes: int  # with no pool
    token_bytes: int = 0
    most_tokens: int = 0  # that it could use
    fixed: bool = True  # and it must have just so many
    pinned: bool = False

    def tokens(self, level: int) -> int:
        return self.most_tokens if self.fixed else min(level, self.most_tokens)

    def size_bytes(self, level: int) -> int:
        return self.base_bytes + self.token_bytes * self.tokens(level)


def _level(models: Sequence[Appetite], room_bytes: int) -> int:
    """The most tokens that each can have together; 0 if not even the smallest pool."""
    most = max(_SMALLEST_POOL, *(model.most_tokens + POOL_STEP for model in models))
    level = largest_pool(0, most, lambda n: sum(m.size_bytes(n) for m in models) <= room_bytes)
    return level if level >= _SMALLEST_POOL else 0


def divide(models: Sequence[Appetite], room_bytes: int, max_loaded: int | None) -> list[int]:
    """Each model's pool: so that all fit together, or else each beside the pinned and the small."""
    count = max_loaded or len(models)
    if count >= len(models) and (level := _level(models, room_bytes)):
        return [model.tokens(level) for model in models]
    by_size = sorted(range(len(models)), key=lambda n: models[n].size_bytes(USUAL_POOL))
    staying = [n for n in by_size if models[n].pinned]
    for n in by_size:
        small = sum(models[m].size_bytes(USUAL_POOL) for m in {*staying, n})
        if n not in staying and small <= _COMPANIONS * room_bytes and len(staying) < count - 1:
            staying.append(n)
    pools = []
    for n, model in enumerate(models):
        beside = sum(models[m].size_bytes(USUAL_POOL) for m in staying if m != n)
        level = USUAL_POOL if n in staying else _level([model], room_bytes - beside)
        pools.append(model.tokens(level or _level([model], room_bytes) or USUAL_POOL))
    return pools
