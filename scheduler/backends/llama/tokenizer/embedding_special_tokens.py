"""Finds the special tokens that `transformers` puts around an embedding or reranking input."""

from __future__ import annotations

from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.create_model_and_context import read_metadata
from scheduler.backends.llama.metadata.model_kind import is_wordpiece


def text_affixes(model: Any) -> tuple[list[int], list[int]]:
    """Returns the tokens that go before and after a text to embed."""
    vocab = llama.llama_model_get_vocab(model)
    bos = llama.llama_vocab_bos(vocab)
    eos = llama.llama_vocab_eos(vocab)
    if is_wordpiece(model):
        return [bos], [llama.llama_vocab_sep(vocab)]
    before = [bos] if llama.llama_vocab_get_add_bos(vocab) and bos >= 0 else []
    after = [eos] if llama.llama_vocab_get_add_eos(vocab) and eos >= 0 else []
    return before, after


def pair_affixes(model: Any) -> tuple[list[int], list[int], list[int]]:
    """Returns the tokens that go before, between and after a reranker's query and document."""
    before, after = text_affixes(model)
    sep = llama.llama_vocab_sep(llama.llama_model_get_vocab(model))
    separator = [sep] if sep >= 0 else after
    if _has_two_separators(model):
        return before, after + separator, after
    return before, after or separator, after


def _has_two_separators(model: Any) -> bool:
    """Whether a model has two separators between a query and a document, as RoBERTa and XLM-R do.

    BERT and ModernBERT have one. The GGUF's flag cannot be trusted: many files ask for a second
    separator for ModernBERT, or say nothing for XLM-R.
    """
    architecture = read_metadata(model, "general.architecture")
    if is_wordpiece(model) or architecture == "modern-bert":
        return False
    if architecture == "bert" and read_metadata(model, "tokenizer.ggml.add_sep_token") is None:
        return True
    return bool(llama.llama_vocab_get_add_sep(llama.llama_model_get_vocab(model)))
