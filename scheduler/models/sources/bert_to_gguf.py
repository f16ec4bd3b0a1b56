"""Converts a BERT embedding or reranking model from safetensors to a GGUF.

llama.cpp's own converter drops the pooler layer, which a reranker needs to compute its score.
"""

from __future__ import annotations

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from scheduler.models.sources.smollm_to_gguf import write_and_close

SOURCE_FILES = ("config.json", "vocab.txt", "model.safetensors")
# These are the GGUF names of the layers that only a reranker uses.
_RERANKER_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def convert(folder: Path, name: str, target: Path) -> None:
    """Converts the Hugging Face BERT in `folder` to a GGUF, with its weight matrices in F16."""
    config = json.loads((folder / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors")
    tensors = {key.removeprefix("bert."): values for key, values in weights.items()}
    is_reranker = "classifier.weight" in tensors
    writer = gguf.GGUFWriter(target, "bert")
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if is_reranker else gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    _add_tokenizer(writer, (folder / "vocab.txt").read_bytes().decode().split("\n")[:-1])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for key, values in sorted(tensors.items()):
        part, _, suffix = key.rpartition(".")
        if part in _RERANKER_HEAD and is_reranker:
            writer.add_tensor(f"{_RERANKER_HEAD[part]}.{suffix}", values)
        elif part not in _RERANKER_HEAD and suffix != "position_ids":
            as_f16 = values.ndim == 2 and "position" not in key and "token_type" not in key
            gguf_name = f"{names.get_name(part)}.{suffix}"
            writer.add_tensor(gguf_name, values.astype(np.float16 if as_f16 else np.float32))
    write_and_close(writer)


def _add_tokenizer(writer: gguf.GGUFWriter, words: list[str]) -> None:
    controls = {word for word in words if word.startswith("[") and word.endswith("]")}
    writer.add_tokenizer_model("bert")
    writer.add_token_list([word if word in controls else _respell(word) for word in words])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if word in controls else kinds.NORMAL for word in words])
    writer.add_bos_token_id(words.index("[CLS]"))
    writer.add_eos_token_id(words.index("[SEP]"))
    writer.add_sep_token_id(words.index("[SEP]"))
    writer.add_unk_token_id(words.index("[UNK]"))
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)


def _respell(piece: str) -> str:
    """Converts from WordPiece, where "##" continues a word, to llama.cpp, where "▁" starts one."""
    return piece.removeprefix("##") if piece.startswith("##") else f"▁{piece}"
