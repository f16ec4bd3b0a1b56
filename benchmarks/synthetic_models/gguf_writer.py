"""Writes GGUF files from tensors and metadata, and Llama models with random 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Token = tuple[str, gguf.TokenType]
Shapes = dict[str, tuple[int, ...]]  # This maps the names of tensors to their shapes.
# These are the weights in a Q4_K block, and its size.
_Q4_K_VALUES, _Q4_K_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]


def byte_vocabulary(more: Sequence[Token] = (), end: str = "<|im_end|>") -> list[Token]:
    """Return a vocabulary with a token for each byte, followed by the tokens in `more`.

    Token 1 is BOS, token 2 ends an answer, and byte b is token b + 3.
    """
    kinds = gguf.TokenType
    tokens = [("<unk>", kinds.UNKNOWN), ("<s>", kinds.CONTROL), (end, kinds.CONTROL)]
    tokens += [(f"<0x{byte:02X}>", kinds.BYTE) for byte in range(256)]
    tokens.append(("▁", kinds.NORMAL))
    known = dict(tokens)
    return tokens + [token for token in dict(more).items() if token[0] not in known]


def write_gguf(
    path: Path,
    architecture: str,
    keys: Mapping[str, Any],
    tensors: Mapping[str, NDArray[Any]],
    vocabulary: Sequence[Token],
) -> Path:
    """Write a GGUF file, and return its path.

    A key that begins with a dot gets the architecture's name in front. A tensor of bytes is Q4_K.
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in vocabulary])
    writer.add_token_types([kind for _, kind in vocabulary])
    writer.add_token_scores([0.0] * len(vocabulary))
    default_keys = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.chat_template": CHATML}
    adders: dict[type, Any] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in {**default_keys, **keys}.items():
        adders[type(value)](architecture + key if key.startswith(".") else key, value)
    for name, values in tensors.items():
        raw_type = gguf.GGMLQuantizationType.Q4_K if values.dtype == np.uint8 else None
        writer.add_tensor(name, values, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@dataclass(frozen=True)
class LlamaShape:
    """The sizes of a Llama model, from which its GGUF keys and tensor shapes follow."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    feed_forward: int
    vocabulary: int
    context: int

    @property
    def keys(self) -> dict[str, Any]:
        return {
            ".block_count": self.layers,
            ".context_length": self.context,
            ".embedding_length": self.width,
            ".feed_forward_length": self.feed_forward,
            ".attention.head_count": self.heads,
            ".attention.head_count_kv": self.kv_heads,
            ".attention.layer_norm_rms_epsilon": 1e-5,
        }

    @property
    def tensors(self) -> Shapes:
        width = self.width
        kv = self.width // self.heads * self.kv_heads
        layer: Shapes = {
            "attn_norm": (width,),
            "attn_q": (width, width),
            "attn_k": (kv, width),
            "attn_v": (kv, width),
            "attn_output": (width, width),
            "ffn_norm": (width,),
            "ffn_gate": (self.feed_forward, width),
            "ffn_up": (self.feed_forward, width),
            "ffn_down": (width, self.feed_forward),
        }
        shapes: Shapes = dict.fromkeys(("token_embd", "output"), (self.vocabulary, width))
        shapes["output_norm"] = (width,)
        shapes |= {f"blk.{i}.{name}": s for i in range(self.layers) for name, s in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_quantized_model(path: Path, shape: LlamaShape) -> Path:
    """Write a Llama model with random Q4_K weights.

    Every matrix is a slice of the same random blocks, so gigabytes take only seconds to write.
    """
    shapes = shape.tensors
    count = max(int(np.prod(size)) for size in shapes.values()) // _Q4_K_VALUES
    blocks = np.random.default_rng(0).integers(0, 256, (count, _Q4_K_BYTES), np.uint8)
    # A block has a scale, an offset, sixteen packed factors (here all 1), and 4-bit values.
    scale = 0.2 / shape.width**0.5
    blocks[:, :4] = np.array([scale, 7.5 * scale], np.float16).view(np.uint8)
    blocks[:, 4:16] = [1] * 8 + [0x11] * 4
    tensors: dict[str, NDArray[Any]] = {}
    for name, size in shapes.items():
        if len(size) == 1:
            tensors[name] = np.ones(size, np.float32)
        else:
            rows, columns = size
            tensors[name] = blocks[: rows * columns // _Q4_K_VALUES].reshape(rows, -1)
    vocabulary = byte_vocabulary([("<|im_start|>", gguf.TokenType.CONTROL)])
    words = range(shape.vocabulary - len(vocabulary))
    vocabulary += [(f"▁w{number}", gguf.TokenType.NORMAL) for number in words]
    return write_gguf(path, "llama", shape.keys, tensors, vocabulary)
