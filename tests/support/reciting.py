"""A real model that recites scripts, through the real template, control tokens and sampler.

Each position names the next token. A test pads its prompt to end where a script begins.
"""

import re

import gguf
import numpy as np

from benchmarks.synthetic_models.gguf_writer import byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model
from scheduler.models.chat.special_tokens import trie_regex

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
    specials = re.compile(f"({trie_regex(text for text, kind in vocabulary if kind in kinds)})")
    following = np.full(first + SCRIPT_TOKENS * (len(scripts) + 1), 2)  # the end of a turn
    for number, script in enumerate(scripts):
        tokens = []
        for at, run in enumerate(specials.split(script)):
            tokens += [ids[run]] if at % 2 else [ids[f"<0x{byte:02X}>"] for byte in run.encode()]
        assert len(tokens) < SCRIPT_TOKENS
        start = first + number * SCRIPT_TOKENS - 1
        following[start : start + len(tokens)] = tokens
    return write_scripted_model(path, vocabulary, template, following, keys=keys)


class Cues:
    """Makes a request's prompt end where one of the scripts begins."""

    def __init__(self, client, scripts, first):
        self._client = client
        self._scripts = list(scripts)
        self._first = first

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
