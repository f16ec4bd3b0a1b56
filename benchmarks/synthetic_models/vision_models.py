"""Tiny vision models with random weights: a language model and its multimodal projector."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.synthetic_models import architectures
from benchmarks.synthetic_models.architectures import WIDTH, Architecture, write_random_model
from benchmarks.synthetic_models.gguf_writer import Shapes, write_gguf

_ENCODER_WIDTH = 32
_FEED_FORWARD = 64
_PATCH_PIXELS = 8
_IMAGE_PIXELS = 64


def _projector_shapes(projector_type: str) -> Shapes:
    width = _ENCODER_WIDTH
    layer: Shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (width, width))
    layer |= {"ffn_up": (_FEED_FORWARD, width), "ffn_down": (width, _FEED_FORWARD)}
    layer |= {"ln1": (width,), "ln2": (width,)}
    shapes = {f"v.blk.0.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {f"v.blk.0.{name}.bias": shape[:1] for name, shape in layer.items()}
    patch = (width, 3, _PATCH_PIXELS, _PATCH_PIXELS)
    shapes["v.patch_embd.weight"] = patch
    if projector_type == "gemma3":
        shapes["v.position_embd.weight"] = ((_IMAGE_PIXELS // _PATCH_PIXELS) ** 2, width)
        shapes["mm.input_projection.weight"] = (width, WIDTH)
        shapes["mm.soft_emb_norm.weight"] = (width,)
    else:
        shapes["v.patch_embd.weight.1"] = patch
        shapes |= {"mm.0.weight": (4 * width, 4 * width), "mm.0.bias": (4 * width,)}
        shapes |= {"mm.2.weight": (WIDTH, 4 * width), "mm.2.bias": (WIDTH,)}
    return shapes


def _write_projector(path: Path, projector_type: str, seed: int) -> Path:
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, shape in _projector_shapes(projector_type).items():
        if len(shape) > 1:
            scale = np.float32(math.prod(shape[1:]) ** 0.5)
            tensors[name] = rng.standard_normal(shape, np.float32) / scale
        elif name.endswith("weight"):
            tensors[name] = np.ones(shape, np.float32)
        else:
            tensors[name] = np.zeros(shape, np.float32)
    keys: dict[str, Any] = {
        ".vision.image_size": _IMAGE_PIXELS,
        ".vision.patch_size": _PATCH_PIXELS,
        ".vision.projection_dim": WIDTH,
        ".vision.block_count": 1,
        ".vision.embedding_length": _ENCODER_WIDTH,
        ".vision.feed_forward_length": _FEED_FORWARD,
        ".vision.attention.head_count": 2,
        ".vision.attention.layer_norm_epsilon": 1e-6,
        ".vision.projector.scale_factor": 2,
        ".vision.image_mean": [0.5] * 3,
        ".vision.image_std": [0.5] * 3,
        ".has_vision_encoder": True,
        ".projector_type": projector_type,
        ".use_gelu": True,
    }
    return write_gguf(path, "clip", keys, tensors, architectures.VOCABULARY)


def _qwen2vl() -> Architecture:
    llama = architectures.full_attention(layers=2)
    biases = {f"attn_{name}.bias": (WIDTH,) for name in "qkv"}
    keys = llama.keys | {".rope.dimension_sections": [4, 6, 6, 0]}
    return Architecture("qwen2vl", keys, [layer | biases for layer in llama.layers])


# Each entry has the language model and the type of its projector. Gemma's image tokens have
# non-causal attention, and Qwen's have M-RoPE positions.
VISION_ARCHITECTURES = {
    "gemma3": (architectures.sliding_window, "gemma3"),
    "qwen2vl": (_qwen2vl, "qwen2vl_merger"),
    "qwen35": (architectures.hybrid, "qwen2vl_merger"),
}


def write_vision_model(folder: Path, name: str, seed: int = 1) -> tuple[Path, Path]:
    """Write one of `VISION_ARCHITECTURES`, and return the paths of the model and its projector."""
    describe, projector_type = VISION_ARCHITECTURES[name]
    model = write_random_model(folder / f"{name}.gguf", describe())
    return model, _write_projector(folder / f"{name}-mmproj.gguf", projector_type, seed)
