"""A real model that recites scripts, through the real template, control tokens and sampler.

It is a GPT-2 whose layer does nothing, so all that it knows is its position, and each position
names the next token. A test pads its prompt to end where a script begins.
"""

import re

import gguf
import numpy as np

from benchmarks.weights import byte_vocabulary, write_gguf
from scheduler.models.chat.marks import any_of

_WIDTH = 64
SCRIPT_TOKENS = 450


def special_tokens(sample):
    kinds = gguf.TokenType
    more = [(text, kinds.CONTROL) for text in sample.controls.split()]
    more += [(text, kinds.USER_DEFINED) for text in sample.defined.split()]
    return byte_vocabulary(more, end=sample.end)


def write_reciter(path, vocabulary, template, scripts=(), first=0, keys=None):
    """Script n is the answer to a prompt of `first + n * SCRIPT_TOKENS` tokens."""
    ids = {text: id for id, (text, _) in enumerate(vocabulary)}
    kinds = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    specials = re.compile(f"({any_of(text for text, kind in vocabulary if kind in kinds)})")
    following = np.full(first + SCRIPT_TOKENS * (len(scripts) + 1), 2)  # the end of a turn
    for number, script in enumerate(scripts):
        tokens = []
        for at, run in enumerate(specials.split(script)):
            tokens += [ids[run]] if at % 2 else [ids[f"<0x{byte:02X}>"] for byte in run.encode()]
        assert len(tokens) < SCRIPT_TOKENS
        start = first + number * SCRIPT_TOKENS - 1
        following[start : start + len(tokens)] = tokens
    codes = np.random.default_rng(0).choice(np.float32([-1, 1]), (len(vocabulary), _WIDTH))
    tensors = {
        "token_embd.weight": np.zeros_like(codes),
        "position_embd.weight": codes[following],
        "output.weight": codes,
    }
    layer = {"attn_qkv": 3 * _WIDTH, "attn_output": _WIDTH, "ffn_up": _WIDTH, "ffn_down": _WIDTH}
    for name, rows in layer.items():
        tensors[f"blk.0.{name}.weight"] = np.zeros((rows, _WIDTH), np.float32)
        tensors[f"blk.0.{name}.bias"] = np.zeros(rows, np.float32)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = np.ones(_WIDTH, np.float32)
        tensors[f"{name}.bias"] = np.zeros(_WIDTH, np.float32)
    design = {
        ".block_count": 1,
        ".context_length": len(following),
        ".embedding_length": _WIDTH,
        ".feed_forward_length": _WIDTH,
        ".attention.head_count": 1,
        ".attention.layer_norm_epsilon": 1e-5,
        "tokenizer.chat_template": template,
    }
    return write_gguf(path, "gpt2", design | (keys or {}), tensors, vocabulary)


class Cues:
    """Makes a request's prompt end where one of the scripts begins."""

    def __init__(self, client, scripts, first):
        self._client, self._scripts, self._first = client, list(scripts), first

    def padding(self, script, tokens):
        missing = self._first + self._scripts.index(script) * SCRIPT_TOKENS - tokens
        assert missing >= 0, "the prompt is already past the script"
        return "x" * missing

    def __call__(self, script, messages, **request):
        request |= {"model": "any", "temperature": 0}
        probe = self._client.chat.completions.create(
            messages=messages, **request | {"max_tokens": 1}
        )
        padding = self.padding(script, probe.usage.prompt_tokens)
        first = {**messages[0], "content": messages[0]["content"] + padding}
        return request | {"messages": [first, *messages[1:]]}
