"""Tiny models that see: projectors of random weights, and the models that go with them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.synthetic_models import architectures
from benchmarks.synthetic_models.architectures import WIDTH, Architecture, write_random_model
from benchmarks.synthetic_models.gguf_writer import write_gguf

_INNER = 32
_PATCH = 8
_SIDE = 64


def _projector(path: Path, kind: str, seed: int) -> Path:
    square = (_INNER, _INNER)
    layer: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("attn_q", "attn_k", "attn_v", "attn_out"), square
    )
    layer |= {"ffn_up": (64, _INNER), "ffn_down": (_INNER, 64), "ln1": (_INNER,), "ln2": (_INNER,)}
    shapes = {f"v.blk.0.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {f"v.blk.0.{name}.bias": shape[:1] for name, shape in layer.items()}
    shapes["v.patch_embd.weight"] = patch = (_INNER, 3, _PATCH, _PATCH)
    if kind == "gemma3":
        shapes["v.position_embd.weight"] = ((_SIDE // _PATCH) ** 2, _INNER)
        shapes["mm.input_projection.weight"] = (_INNER, WIDTH)
        shapes["mm.soft_emb_norm.weight"] = (_INNER,)
    else:
        shapes["v.patch_embd.weight.1"] = patch
        shapes |= {"mm.0.weight": (4 * _INNER, 4 * _INNER), "mm.0.bias": (4 * _INNER,)}
        shapes |= {"mm.2.weight": (WIDTH, 4 * _INNER), "mm.2.bias": (WIDTH,)}
    draw = np.random.default_rng(seed)
    tensors = {
        name: np.full(shape, name.endswith("weight"), np.float32)
        if len(shape) == 1
        else draw.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        for name, shape in shapes.items()
    }
    sizes: dict[str, Any] = {
        "image_size": _SIDE,
        "patch_size": _PATCH,
        "projection_dim": WIDTH,
        "block_count": 1,
    }
    sizes |= {"embedding_length": _INNER, "feed_forward_length": 64, "attention.head_count": 2}
    sizes |= {"attention.layer_norm_epsilon": 1e-6, "projector.scale_factor": 2}
    sizes |= dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)
    keys = {f".vision.{name}": value for name, value in sizes.items()}
    keys |= {".has_vision_encoder": True, ".projector_type": kind, ".use_gelu": True}
    return write_gguf(path, "clip", keys, tensors, architectures.VOCABULARY)


def _qwen2vl() -> Architecture:
    _, keys, layers = architectures.full_attention()
    biases = {f"attn_{name}.bias": (WIDTH,) for name in "qkv"}
    return "qwen2vl", keys | {".rope.dimension_sections": [4, 6, 6, 0]}, [layers[0] | biases] * 2


# An image's cells see each other in Gemma, and have positions in two dimensions in Qwen.
VISION_ARCHITECTURES = {
    "gemma3": (architectures.sliding_window, "gemma3"),
    "qwen2vl": (_qwen2vl, "qwen2vl_merger"),
    "qwen35": (architectures.hybrid, "qwen2vl_merger"),
}


def write_vision_model(folder: Path, name: str, seed: int = 1) -> tuple[Path, Path]:
    """Returns the paths of the model and its projector."""
    design, kind = VISION_ARCHITECTURES[name]
    model = write_random_model(folder / f"{name}.gguf", design())
    return model, _projector(folder / f"{name}-mmproj.gguf", kind, seed)
