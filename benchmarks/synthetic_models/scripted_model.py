"""Writes a real GGUF model whose output is scripted in advance.

The model is a GPT-2 whose one layer does nothing, so it sees only its position and its last token.
Each token has a random code of plus and minus ones, which is its row of the output matrix. The
embedding of a position is the code of the token that should follow, so that token scores highest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.synthetic_models.gguf_writer import Token, write_gguf

_WIDTH = 64


def write_scripted_model(
    path: Path,
    vocabulary: Sequence[Token],
    template: str,
    by_position: NDArray[np.int64],
    by_token: Mapping[int, int] | None = None,
    keys: Mapping[str, Any] | None = None,
) -> Path:
    """Write a model that predicts `by_position[p]` after position p.

    After a token that is a key of `by_token`, the model predicts that key's value instead.
    """
    codes = np.random.default_rng(0).choice(
        np.array([-1, 1], np.float32), (len(vocabulary), _WIDTH)
    )
    embeddings = np.zeros_like(codes)
    for token, following in (by_token or {}).items():
        embeddings[token] = 16 * codes[following]
    tensors = {
        "token_embd.weight": embeddings,
        "position_embd.weight": codes[by_position],
        "output.weight": codes,
    }
    layer = {"attn_qkv": 3 * _WIDTH, "attn_output": _WIDTH, "ffn_up": _WIDTH, "ffn_down": _WIDTH}
    for name, rows in layer.items():
        tensors[f"blk.0.{name}.weight"] = np.zeros((rows, _WIDTH), np.float32)
        tensors[f"blk.0.{name}.bias"] = np.zeros(rows, np.float32)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(_WIDTH, np.float32)
        tensors[f"{name}.bias"] = np.zeros(_WIDTH, np.float32)
    model_keys = {
        ".block_count": 1,
        ".context_length": len(by_position),
        ".embedding_length": _WIDTH,
        ".feed_forward_length": _WIDTH,
        ".attention.head_count": 1,
        ".attention.layer_norm_epsilon": 1e-5,
        "tokenizer.chat_template": template,
    }
    return write_gguf(path, "gpt2", {**model_keys, **(keys or {})}, tensors, vocabulary)
