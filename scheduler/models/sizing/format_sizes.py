"""Says what of a model went where."""

from __future__ import annotations

from collections.abc import Sequence

from scheduler.core.events import MemoryFootprint


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def describe_memory_use(
    kv_tokens: int, kv_bytes_per_token: int, places: Sequence[MemoryFootprint]
) -> str:
    lines = [
        f"{one.place} {format_bytes(one.total_bytes)} ({f'{one.layers} layers, ' * bool(one.layers)}"
        f"weights {format_bytes(one.weights_bytes)}, pool {format_bytes(one.pool_bytes)}, "
        f"buffers {format_bytes(one.buffer_bytes)})"
        for one in places
    ]
    return f"{kv_tokens} KV tokens at {kv_bytes_per_token:,} bytes each; {'; '.join(lines)}"
