"""Converts SmolLM2, the small model for a first run, from safetensors to a Q8_0 GGUF."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray
from tqdm import tqdm

SOURCE_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def convert(folder: Path, name: str, target: Path) -> None:
    """Converts the Hugging Face SmolLM2 in `folder` to a Q8_0 GGUF. `name` goes in its metadata."""
    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_bytes())
    heads = config["num_attention_heads"]
    kv_heads = config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_tokenizer(writer, tokenizer, config)
    writer.add_chat_template(tokenizer_config["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    weights = (folder / "model.safetensors").read_bytes()
    tensors = sorted(safetensors.deserialize(weights))  # type: ignore[no-untyped-call]
    for key, tensor in tqdm(tensors, desc="Converting to GGUF", unit="tensor"):
        values = _to_float32(tensor)
        if key.endswith("q_proj.weight"):
            values = _permute_for_rope(values, heads)
        elif key.endswith("k_proj.weight"):
            values = _permute_for_rope(values, kv_heads)
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        gguf_name = str(names.get_name(key, try_suffixes=(".weight",)))
        writer.add_tensor(gguf_name, gguf.quantize(values, kind), raw_dtype=kind)
    write_and_close(writer)


def write_and_close(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, config: Any) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    control_ids = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if id in control_ids else gguf.TokenType.NORMAL
            for id in range(len(vocabulary))
        ]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _to_float32(tensor: dict[str, Any]) -> NDArray[np.float32]:
    if tensor["dtype"] != "BF16":
        raise ValueError(f"expected bfloat16 weights, found {tensor['dtype']}")
    # A bfloat16 is the upper half of a float32.
    bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
    return bits.view(np.float32).reshape(tensor["shape"])


def _permute_for_rope(rows: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Reorders each head's rows for llama.cpp's RoPE, which pairs neighbours and not two halves."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
