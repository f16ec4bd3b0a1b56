"""Tiny models with random weights, one for each way in which llama.cpp stores a sequence.

Each function describes an architecture, which `write_random_model` turns into a GGUF file.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from benchmarks.synthetic_models.gguf_writer import LlamaShape, Shapes, byte_vocabulary, write_gguf

WIDTH = 64
HEADS = 2
HEAD = 32  # The width of an attention head.
WINDOW = 128
VOCABULARY = byte_vocabulary([("<|im_start|>", TokenType.CONTROL)])
MLP: Shapes = {"ffn_gate": (128, WIDTH), "ffn_up": (128, WIDTH), "ffn_down": (WIDTH, 128)}

# Tensors with this many values are shared between layers, since drawing them takes time.
_SHARED_TENSOR_VALUES = 1 << 20


class Architecture(NamedTuple):
    """What distinguishes one kind of tiny model in its GGUF file."""

    name: str  # The value of `general.architecture`.
    keys: dict[str, Any]
    layers: list[Shapes]


def _attention(heads: int = HEADS, kv_heads: int = HEADS, head: int = HEAD) -> Shapes:
    return {
        "attn_norm": (WIDTH,),
        "attn_q": (heads * head, WIDTH),
        "attn_k": (kv_heads * head, WIDTH),
        "attn_v": (kv_heads * head, WIDTH),
        "attn_output": (WIDTH, heads * head),
    }


def _experts(count: int, width: int) -> Shapes:
    return {
        "ffn_gate_inp": (count, WIDTH),
        "ffn_gate_exps": (count, width, WIDTH),
        "ffn_up_exps": (count, width, WIDTH),
        "ffn_down_exps": (count, WIDTH, width),
    }


def _gemma_norms(head: int) -> Shapes:
    norms: Shapes = dict.fromkeys(("post_attention_norm", "ffn_norm", "post_ffw_norm"), (WIDTH,))
    return norms | {"attn_q_norm": (head,), "attn_k_norm": (head,)}


def full_attention(layers: int = 4, feed_forward: int = 128) -> Architecture:
    """Describe a plain Llama, in which every layer attends to the whole context."""
    mlp: Shapes = {"ffn_gate": (feed_forward, WIDTH), "ffn_up": (feed_forward, WIDTH)}
    mlp |= {"ffn_down": (WIDTH, feed_forward), "ffn_norm": (WIDTH,)}
    return Architecture(
        "llama", {".feed_forward_length": feed_forward}, [_attention() | mlp] * layers
    )


def mixture_of_experts(layers: int = 4, width: int = 128, count: int = 8) -> Architecture:
    """Describe a Mixtral with `count` experts of this `width` in each layer."""
    keys: dict[str, Any] = {
        ".expert_count": count,
        ".expert_used_count": 2,
        ".feed_forward_length": width,
    }
    return Architecture(
        "llama", keys, [_attention() | {"ffn_norm": (WIDTH,)} | _experts(count, width)] * layers
    )


def sliding_window() -> Architecture:
    """Describe a Gemma 3, with five sliding-window layers and one of full attention."""
    layer = _attention() | _gemma_norms(HEAD) | MLP
    return Architecture("gemma3", {".attention.sliding_window": WINDOW}, [layer] * 6)


def gpt_oss(layers: int = 4) -> Architecture:
    """Describe a gpt-oss, which has attention sinks and a window in every other layer."""
    keys: dict[str, Any] = {
        ".expert_count": 4,
        ".expert_used_count": 2,
        ".expert_feed_forward_length": 64,
    }
    layer = _attention() | _experts(4, 64)
    layer |= {f"{name}.bias": shape[:-1] for name, shape in _experts(4, 64).items()}
    layer |= {"post_attention_norm": (WIDTH,), "attn_sinks": (HEADS,), "attn_output.bias": (WIDTH,)}
    return Architecture("gpt-oss", keys | {".attention.sliding_window": WINDOW}, [layer] * layers)


def gemma_4() -> Architecture:
    """Describe a tiny model with the KV cache of Gemma 4 26B.

    It has five sliding-window layers to each of full attention, and their heads differ in size.
    """
    is_sliding = ([True] * 5 + [False]) * 5
    heads = [(8, 256) if sliding else (2, 512) for sliding in is_sliding]
    keys: dict[str, Any] = {
        ".attention.head_count": 8,
        ".attention.head_count_kv": [count for count, _ in heads],
        ".attention.sliding_window": 1024,
        ".attention.sliding_window_pattern": is_sliding,
        ".embedding_length_per_layer_input": 0,
    }
    for name, size in (("length", 512), ("length_swa", 256)):
        keys |= {f".attention.key_{name}": size, f".attention.value_{name}": size}
        keys[f".rope.dimension_count{name.removeprefix('length')}"] = size
    return Architecture(
        "gemma4", keys, [_attention(8, *pair) | _gemma_norms(pair[1]) | MLP for pair in heads]
    )


def hybrid(
    layers: int = 4, state: int = 32, states: int = 2, kv_heads: int = HEADS, head: int = HEAD
) -> Architecture:
    """Describe a Qwen 3.5, which has three recurrent layers to each with attention."""
    groups = states // 2
    values = states * state
    qkv_width = (2 * groups + states) * state
    keys: dict[str, Any] = {
        ".attention.head_count": kv_heads,
        ".attention.head_count_kv": kv_heads,
        ".attention.key_length": head,
        ".attention.value_length": head,
        ".rope.dimension_count": 16,
        ".rope.dimension_sections": [3, 3, 2, 0],
        ".ssm.conv_kernel": 4,
        ".ssm.inner_size": values,
        ".ssm.state_size": state,
        ".ssm.time_step_rank": states,
        ".ssm.group_count": groups,
    }
    common: Shapes = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,)} | MLP
    attention_layer = _attention(kv_heads, kv_heads, head) | {
        "attn_q": (2 * kv_heads * head, WIDTH)
    }
    attention_layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    recurrent_layer: Shapes = {
        "attn_qkv": (qkv_width, WIDTH),
        "attn_gate": (values, WIDTH),
        "ssm_conv1d": (qkv_width, 4),
        "ssm_dt.bias": (states,),
        "ssm_a": (states,),
        "ssm_beta": (states, WIDTH),
        "ssm_alpha": (states, WIDTH),
        "ssm_norm": (state,),
        "ssm_out": (WIDTH, values),
    }
    return Architecture(
        "qwen35",
        keys,
        [common | (attention_layer if i % 4 == 3 else recurrent_layer) for i in range(layers)],
    )


def qwen_35_9b() -> Architecture:
    """Describe a tiny model with the KV cache and recurrent states of Qwen 3.5 9B."""
    return hybrid(layers=32, state=128, states=32, kv_heads=4, head=256)


def recurrent(layers: int = 4) -> Architecture:
    """Describe a Mamba, which has a recurrent state and no KV cells."""
    keys: dict[str, Any] = {
        ".attention.head_count": 0,
        ".attention.head_count_kv": 0,
        ".ssm.conv_kernel": 4,
        ".ssm.inner_size": 128,
        ".ssm.state_size": 16,
        ".ssm.time_step_rank": 4,
    }
    layer: Shapes = {
        "attn_norm": (WIDTH,),
        "ssm_in": (256, WIDTH),
        "ssm_conv1d": (128, 4),
        "ssm_conv1d.bias": (128,),
        "ssm_x": (36, 128),
        "ssm_dt": (128, 4),
        "ssm_dt.bias": (128,),
        "ssm_a": (128, 16),
        "ssm_d": (128,),
        "ssm_out": (WIDTH, 128),
    }
    return Architecture("mamba", keys, [layer] * layers)


def mla(layers: int = 4) -> Architecture:
    """Describe a DeepSeek 2, whose multi-head latent attention caches compressed keys."""
    keys: dict[str, Any] = {
        ".leading_dense_block_count": layers,
        ".expert_feed_forward_length": 64,
        ".expert_shared_count": 0,
        ".rope.dimension_count": 64,
        ".attention.head_count_kv": 1,
        ".attention.q_lora_rank": 32,
        ".attention.kv_lora_rank": 512,
        ".attention.key_length": 576,
        ".attention.value_length": 512,
        ".attention.key_length_mla": 192,
        ".attention.value_length_mla": 128,
    }
    layer = MLP | {
        "attn_norm": (WIDTH,),
        "attn_q_a_norm": (32,),
        "attn_kv_a_norm": (512,),
        "attn_q_a": (32, WIDTH),
        "attn_q_b": (HEADS * 192, 32),
        "attn_kv_a_mqa": (576, WIDTH),
        "attn_k_b": (HEADS, 512, 128),
        "attn_v_b": (HEADS, 128, 512),
        "attn_output": (WIDTH, HEADS * 128),
        "ffn_norm": (WIDTH,),
    }
    return Architecture("deepseek2", keys, [layer] * layers)


def write_random_model(
    path: Path, architecture: Architecture, keys: dict[str, Any] | None = None
) -> Path:
    """Write a GGUF of this architecture with seeded random weights, adding any further `keys`."""
    shapes: Shapes = dict.fromkeys(("token_embd", "output"), (len(VOCABULARY), WIDTH))
    shapes["output_norm"] = (WIDTH,)
    for index, layer in enumerate(architecture.layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    if architecture.name == "gemma4":
        shapes["rope_freqs"] = (256,)

    rng = np.random.default_rng(0)
    tensors = {}
    large_tensors: dict[tuple[int, ...], NDArray[np.float32]] = {}
    for name, shape in shapes.items():
        values = large_tensors.get(shape)
        if values is None:
            values = rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if values.size >= _SHARED_TENSOR_VALUES:
            large_tensors[shape] = values
        if name.endswith(("norm", "freqs")):
            values = np.ones(shape, np.float32)
        elif name.endswith("ssm_a"):  # A recurrent state must decay.
            values = -np.abs(values)
        has_full_name = name.endswith((".bias", "ssm_a", "ssm_d"))
        tensors[name if has_full_name else f"{name}.weight"] = values

    sizes = LlamaShape(len(architecture.layers), WIDTH, HEADS, HEADS, 128, len(VOCABULARY), 32768)
    all_keys = sizes.keys | architecture.keys | (keys or {})
    return write_gguf(path, architecture.name, all_keys, tensors, VOCABULARY)
