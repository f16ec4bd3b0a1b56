"""Makes the inputs of a model that embeds or reranks."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from scheduler.backends.llama.library import llama

Encode = Callable[[str, bool], "array[int]"]  # with controls, or without


class Framing:
    """The tokens around a text, or around a query and a document."""

    def __init__(self, vocab: Any, rerank_template: str | None, encode: Encode) -> None:
        bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        separator = llama.llama_vocab_sep(vocab)
        wordpiece = llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_WPM
        start = [bos] if wordpiece or llama.llama_vocab_get_add_bos(vocab) else []
        end = [separator] if wordpiece else [eos] if llama.llama_vocab_get_add_eos(vocab) else []
        between = end + [separator] * (llama.llama_vocab_get_add_sep(vocab) and not wordpiece)
        self.around_text: tuple[Sequence[int], Sequence[int]] = (start, end)
        self.around_pair: Sequence[Sequence[int]] = (start, between or [separator], end)
        if found := re.fullmatch(r"(.*)\{query\}(.*)\{document\}(.*)", rerank_template or "", re.S):
            self.around_pair = [encode(part, True) for part in found.groups()]
