"""Says what of a model went where."""

from __future__ import annotations

from collections.abc import Sequence

from scheduler.core.events import Footprint


def size_of(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def describe(kv_tokens: int, kv_bytes_per_token: int, places: Sequence[Footprint]) -> str:
    lines = [
        f"{one.place} {size_of(one.total_bytes)} ({f'{one.layers} layers, ' * bool(one.layers)}"
        f"weights {size_of(one.weights_bytes)}, pool {size_of(one.pool_bytes)}, "
        f"buffers {size_of(one.buffer_bytes)})"
        for one in places
    ]
    return f"{kv_tokens} KV tokens at {kv_bytes_per_token:,} bytes each; {'; '.join(lines)}"
