"""Tokenizes for a WordPiece GGUF with the `tokenizers` library, as `transformers` does.

llama.cpp's own WordPiece turns each Hangul syllable into its first consonant, and drops the vowel
signs of Indic scripts. Different words would then get the same embedding.
"""

from __future__ import annotations

import os
import re
from array import array
from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.create_model_and_context import read_metadata

_BERT_UNKNOWN_ID = 100
_SPECIAL_ATTRIBUTES = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
# Some converters mark these as control tokens, but `transformers` reads them as plain text.
_UNUSED_TOKEN = re.compile(r"\[unused\d+\]")
# The library needs some 300 bytes for each token of a call, so a long text is cut between words.
# A word of over 100 letters is one unknown token, so the rest of such a word is left out.
_TEXT_PART = re.compile(r"(?s)(.{1,65536}(?=[ \n]|\Z)|.{65536}[A-Za-z0-9]{0,101})[A-Za-z0-9]*")


def _to_wordpiece_spelling(text: str) -> str:
    """Converts a token from GGUF's spelling ("▁word", "ing") to WordPiece's ("word", "##ing")."""
    return text[1:] if text.startswith("▁") and len(text) > 1 else f"##{text}"


def _normalizer_flag(model: Any, name: str) -> bool | None:
    value = read_metadata(model, f"tokenizer.ggml.normalizer.{name}")
    return None if value is None else value == "true"


class WordPieceTokenizer:
    """BERT's tokenizer, rebuilt from the vocabulary in a GGUF."""

    def __init__(self, model: Any) -> None:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        # The library then works on the caller's thread, and not in a pool that all API keys share.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        vocab = llama.llama_model_get_vocab(model)
        tokens = []
        special_tokens = []
        added_tokens = []
        for id in range(llama.llama_vocab_n_tokens(vocab)):
            text = llama.llama_vocab_get_text(vocab, id).decode(errors="replace")
            attributes = llama.llama_vocab_get_attr(vocab, id)
            is_special = attributes & _SPECIAL_ATTRIBUTES
            token = text if is_special else _to_wordpiece_spelling(text)
            tokens.append(token)
            if is_special and not _UNUSED_TOKEN.fullmatch(text):
                special_tokens.append(token)
            elif attributes & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
                added_tokens.append(token)
        ids = {token: id for id, token in enumerate(tokens)}

        lowercase = _normalizer_flag(model, "lowercase")
        strip_accents = _normalizer_flag(model, "strip_accents")
        if lowercase is None:
            # Most files do not say. A vocabulary holds only what its normalizer lets through.
            lowercase = "A" not in ids
            strip_accents = lowercase and ids.keys().isdisjoint("éü가")
        unknown = int(read_metadata(model, "tokenizer.ggml.unknown_token_id") or _BERT_UNKNOWN_ID)
        self._tokenizer = Tokenizer(models.WordPiece(ids, unk_token=tokens[unknown]))
        self._tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=strip_accents
        )
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer.add_special_tokens(special_tokens)
        self._tokenizer.add_tokens(added_tokens)

    def encode(self, text: str) -> array[int]:
        """Tokenizes a text, parsing the special tokens that it spells."""
        ids = array("i")
        for part in _TEXT_PART.findall(text):
            # Unlike `encode`, this releases the GIL.
            ids.extend(self._tokenizer.encode_batch_fast([part])[0].ids)
        return ids
