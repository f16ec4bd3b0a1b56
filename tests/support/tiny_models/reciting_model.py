"""Writes a real GGUF model that recites scripts, through a real chat template and real sampling.

The model's next token depends only on its position. Each script starts at a position of its own, so
a test chooses the answer by padding its prompt to end where that script starts.
"""

import re

import gguf
import numpy as np

from benchmarks.synthetic_models.gguf_writer import byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model
from scheduler.models.chat.special_token_placeholders import trie_regex

# Consecutive scripts start this many positions apart, so each must be shorter than this.
SCRIPT_TOKENS = 450
_END_OF_TURN_ID = 2


def special_tokens(sample):
    """Return a vocabulary of single bytes and of the special tokens of a model family's sample."""
    control = [(text, gguf.TokenType.CONTROL) for text in sample.controls.split()]
    user_defined = [(text, gguf.TokenType.USER_DEFINED) for text in sample.defined.split()]
    return byte_vocabulary(control + user_defined, end=sample.end)


def write_reciter(path, vocabulary, template, scripts=(), first=0, keys=None):
    """Write a model that answers a prompt of `first + n * SCRIPT_TOKENS` tokens with script n."""
    ids = {text: token_id for token_id, (text, _) in enumerate(vocabulary)}
    special_types = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    specials = [text for text, token_type in vocabulary if token_type in special_types]
    special_pattern = re.compile(f"({trie_regex(specials)})")
    next_tokens = np.full(first + SCRIPT_TOKENS * (len(scripts) + 1), _END_OF_TURN_ID)
    for number, script in enumerate(scripts):
        tokens = []
        for piece in special_pattern.split(script):
            if piece in specials:
                tokens.append(ids[piece])
            else:
                tokens += [ids[f"<0x{byte:02X}>"] for byte in piece.encode()]
        assert len(tokens) < SCRIPT_TOKENS
        start = first + number * SCRIPT_TOKENS - 1
        next_tokens[start : start + len(tokens)] = tokens
    return write_scripted_model(path, vocabulary, template, next_tokens, keys=keys)


def padding_for(script, script_names, first, prompt_tokens):
    """Return the text to add to a prompt of so many tokens, so that the model recites `script`."""
    missing = first + list(script_names).index(script) * SCRIPT_TOKENS - prompt_tokens
    assert missing >= 0, "the prompt is already past the script"
    return "x" * missing
