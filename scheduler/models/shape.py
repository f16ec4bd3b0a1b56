"""The memory that a model needs, from its GGUF metadata."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scheduler.errors import InferQueueError
from scheduler.files import explain

# Bytes a value: the quantized types pack 32 values with one 2-byte scale.
KV_TYPES = {"f16": 2.0, "q8_0": 34 / 32, "q4_0": 18 / 32}
# Compute buffers and the CUDA context. An allowance, not a measurement.
OVERHEAD_BYTES = 1 << 30


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int  # summed over the layers
    key_width: int
    value_width: int
    context_tokens: int
    weight_bytes: int

    @classmethod
    def of(cls, get: Callable[[str], Any], weight_bytes: int) -> Shape:
        """`get` returns a metadata value, or None."""
        architecture = get("general.architecture")

        def per_layer(key: str) -> list[int]:
            value = get(f"{architecture}.{key}")
            return [int(v) for v in value] if isinstance(value, list) else [int(value or 0)]

        layers = per_layer("block_count")[0]
        heads = per_layer("attention.head_count")
        kv_heads = per_layer("attention.head_count_kv")
        kv_heads = kv_heads if any(kv_heads) else heads
        width = per_layer("embedding_length")[0] // max(1, *heads)
        return cls(
            layers,
            sum(kv_heads) * (layers if len(kv_heads) == 1 else 1),
            per_layer("attention.key_length")[0] or width,
            per_layer("attention.value_length")[0] or width,
            per_layer("context_length")[0],
            weight_bytes,
        )

    def kv_bytes_per_token(self, kv_type: str = "f16") -> int:
        return round(self.kv_heads * (self.key_width + self.value_width) * KV_TYPES[kv_type])

    def layers_that_fit(self, free_bytes: int, kv_tokens: int, kv_type: str) -> int:
        """Counting the output layer, as llama.cpp does."""
        needed = self.weight_bytes + kv_tokens * self.kv_bytes_per_token(kv_type)
        share = max(0, free_bytes - OVERHEAD_BYTES) / needed
        return min(self.layers + 1, int(share * (self.layers + 1)))


def check_gguf(path: Path) -> None:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise InferQueueError(f"Cannot read the model {path}: {explain(error)}.") from None
    if magic != b"GGUF":
        raise InferQueueError(
            f"{path} is not a GGUF model: it is corrupt or of another format. "
            "Download it again, or give --model a .gguf file."
        )


def weight_bytes(path: Path) -> int:
    stem, split, rest = path.name.rpartition("-00001-of-")
    shards = [p for p in path.parent.iterdir() if p.name.startswith(stem) and p.name.endswith(rest)]
    return sum(shard.stat().st_size for shard in (shards if split else [path]))


def read_shape(path: Path) -> Shape:
    """Without llama.cpp, and without loading the weights."""
    from gguf import GGUFReader

    check_gguf(path)
    try:
        fields = GGUFReader(path).fields
        shape = Shape.of(
            lambda k: fields[k].contents() if k in fields else None, weight_bytes(path)
        )
    except (ValueError, IndexError, KeyError, TypeError, OverflowError) as error:
        raise InferQueueError(f"{path} is corrupt ({error}). Download it again.") from None
    if not shape.kv_bytes_per_token():
        raise InferQueueError(
            f"{path} describes no attention layers, so it has no KV pool to size."
        )
    return shape
