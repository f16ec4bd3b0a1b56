"""Formats byte counts, and a loaded model's memory use on each device, for the operator."""

from __future__ import annotations

from collections.abc import Sequence

from scheduler.core.events import MemoryFootprint


def format_bytes(count: float) -> str:
    """Formats a number of bytes in GiB, or in MiB if it is under one GiB."""
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def describe_memory_use(
    kv_tokens: int, kv_bytes_per_token: int, footprints: Sequence[MemoryFootprint]
) -> str:
    """Returns one line with a model's KV cache size, and what the model takes on each device."""
    devices = "; ".join(map(_describe_device, footprints))
    return f"{kv_tokens} KV tokens at {kv_bytes_per_token:,} bytes each; {devices}"


def _describe_device(footprint: MemoryFootprint) -> str:
    parts = [
        f"weights {format_bytes(footprint.weights_bytes)}",
        f"KV cache {format_bytes(footprint.pool_bytes)}",
        f"buffers {format_bytes(footprint.buffer_bytes)}",
    ]
    if footprint.layers:
        parts.insert(0, f"{footprint.layers} layers")
    return f"{footprint.place} {format_bytes(footprint.total_bytes)} ({', '.join(parts)})"
