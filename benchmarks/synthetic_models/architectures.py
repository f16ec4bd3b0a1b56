"""Tiny models of random weights, one for each way in which llama.cpp keeps a sequence."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from benchmarks.synthetic_models.gguf_writer import LlamaShape, Shapes, byte_vocabulary, write_gguf

Architecture = tuple[str, dict[str, Any], list[Shapes]]  # an architecture, its keys, and its layers
WIDTH = 64
HEADS = 2
HEAD = 32
WINDOW = 128
VOCABULARY = byte_vocabulary([("<|im_start|>", TokenType.CONTROL)])
MLP: Shapes = {"ffn_gate": (128, WIDTH), "ffn_up": (128, WIDTH), "ffn_down": (WIDTH, 128)}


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
    mlp: Shapes = {"ffn_gate": (feed_forward, WIDTH), "ffn_up": (feed_forward, WIDTH)}
    mlp |= {"ffn_down": (WIDTH, feed_forward), "ffn_norm": (WIDTH,)}
    return "llama", {".feed_forward_length": feed_forward}, [_attention() | mlp] * layers


def mixture_of_experts(layers: int = 4, width: int = 128, count: int = 8) -> Architecture:
    keys: dict[str, Any] = {
        ".expert_count": count,
        ".expert_used_count": 2,
        ".feed_forward_length": width,
    }
    return "llama", keys, [_attention() | {"ffn_norm": (WIDTH,)} | _experts(count, width)] * layers


def sliding_window() -> Architecture:
    layer = _attention() | _gemma_norms(HEAD) | MLP
    return "gemma3", {".attention.sliding_window": WINDOW}, [layer] * 6


def gpt_oss(layers: int = 4) -> Architecture:
    keys: dict[str, Any] = {
        ".expert_count": 4,
        ".expert_used_count": 2,
        ".expert_feed_forward_length": 64,
    }
    layer = _attention() | _experts(4, 64)
    layer |= {f"{name}.bias": shape[:-1] for name, shape in _experts(4, 64).items()}
    layer |= {"post_attention_norm": (WIDTH,), "attn_sinks": (HEADS,), "attn_output.bias": (WIDTH,)}
    return "gpt-oss", keys | {".attention.sliding_window": WINDOW}, [layer] * layers


def gemma_4() -> Architecture:
    """The cache of Gemma 4 26B: five windowed layers to each full one, with other heads."""
    slides = ([True] * 5 + [False]) * 5
    heads = [(8, 256) if sliding else (2, 512) for sliding in slides]
    keys: dict[str, Any] = {
        ".attention.head_count": 8,
        ".attention.head_count_kv": [count for count, _ in heads],
        ".attention.sliding_window": 1024,
        ".attention.sliding_window_pattern": slides,
        ".embedding_length_per_layer_input": 0,
    }
    for name, size in (("length", 512), ("length_swa", 256)):
        keys |= {f".attention.key_{name}": size, f".attention.value_{name}": size}
        keys[f".rope.dimension_count{name.removeprefix('length')}"] = size
    return "gemma4", keys, [_attention(8, *pair) | _gemma_norms(pair[1]) | MLP for pair in heads]


def hybrid(
    layers: int = 4, state: int = 32, states: int = 2, kv_heads: int = HEADS, head: int = HEAD
) -> Architecture:
    """Qwen 3.5: three recurrent layers to each with attention."""
    groups = states // 2
    values = states * state
    mixed = (2 * groups + states) * state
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
    both: Shapes = {"attn_norm": (WIDTH,), "post_attention_norm": (WIDTH,)} | MLP
    attends = _attention(kv_heads, kv_heads, head) | {"attn_q": (2 * kv_heads * head, WIDTH)}
    attends |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    recurs: Shapes = {
        "attn_qkv": (mixed, WIDTH),
        "attn_gate": (values, WIDTH),
        "ssm_conv1d": (mixed, 4),
        "ssm_dt.bias": (states,),
        "ssm_a": (states,),
        "ssm_beta": (states, WIDTH),
        "ssm_alpha": (states, WIDTH),
        "ssm_norm": (state,),
        "ssm_out": (WIDTH, values),
    }
    return "qwen35", keys, [both | (attends if i % 4 == 3 else recurs) for i in range(layers)]


def qwen_35_9b() -> Architecture:
    """Its cache alone."""
    return hybrid(layers=32, state=128, states=32, kv_heads=4, head=256)


def recurrent(layers: int = 4) -> Architecture:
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
    return "mamba", keys, [layer] * layers


def mla(layers: int = 4) -> Architecture:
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
    return "deepseek2", keys, [layer] * layers


def write_random_model(
    path: Path, design: Architecture, keys: dict[str, Any] | None = None
) -> Path:
    architecture, own, layers = design
    shapes: Shapes = dict.fromkeys(("token_embd", "output"), (len(VOCABULARY), WIDTH))
    shapes |= {"output_norm": (WIDTH,)}
    shapes |= {f"blk.{i}.{k}": s for i, layer in enumerate(layers) for k, s in layer.items()}
    if architecture == "gemma4":
        shapes["rope_freqs"] = (256,)
    draw = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        values = draw.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if name.endswith(("norm", "freqs")):
            values = np.ones(shape, np.float32)
        elif name.endswith("ssm_a"):
            values = -np.abs(values)
        tensors[name if name.endswith((".bias", "ssm_a", "ssm_d")) else f"{name}.weight"] = values
    usual = LlamaShape(len(layers), WIDTH, HEADS, HEADS, 128, len(VOCABULARY), 32768).keys
    return write_gguf(path, architecture, usual | own | (keys or {}), tensors, VOCABULARY)
