"""The special tokens that `transformers` puts around a text, or a query and a document."""

from __future__ import annotations

from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.open_gguf import read_metadata
from scheduler.backends.llama.tokenizer.wordpiece import is_wordpiece


def around_text(model: Any) -> tuple[list[int], list[int]]:
    """The tokens before and after a text."""
    vocab = llama.llama_model_get_vocab(model)
    bos = llama.llama_vocab_bos(vocab)
    eos = llama.llama_vocab_eos(vocab)
    if is_wordpiece(model):
        return [bos], [llama.llama_vocab_sep(vocab)]
    start = [bos] if llama.llama_vocab_get_add_bos(vocab) and bos >= 0 else []
    end = [eos] if llama.llama_vocab_get_add_eos(vocab) and eos >= 0 else []
    return start, end


def around_pair(model: Any) -> tuple[list[int], list[int], list[int]]:
    """The tokens before, between and after a query and a document.

    BERT and ModernBERT have one separator between them, and RoBERTa and XLM-R have two. Many
    GGUFs ask for a second one for ModernBERT, or say nothing of it for XLM-R.
    """
    vocab = llama.llama_model_get_vocab(model)
    start, end = around_text(model)
    separator = llama.llama_vocab_sep(vocab)
    separators = [separator] if separator >= 0 else end
    architecture = read_metadata(model, "general.architecture")
    if is_wordpiece(model) or architecture == "modern-bert":
        doubled = False
    elif architecture == "bert" and read_metadata(model, "tokenizer.ggml.add_sep_token") is None:
        doubled = True
    else:
        doubled = llama.llama_vocab_get_add_sep(vocab)
    return start, end + separators if doubled else end or separators, end
