"""Compiles grammars for structured output into llguidance matchers for one vocabulary.

llguidance reports a bad grammar as an error, where llama.cpp's own grammar sampler can abort.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.tokenizer.run_on_large_stack import call_with_stack
from scheduler.errors import RequestError

# llguidance recurses along a chain of `$ref`, which can be as long as a 64 KiB schema allows.
_STACK_BYTES = 256 << 20
# llguidance takes a token for special if its text starts with this byte.
_SPECIAL_MARKER = b"\xff"
# Looking ahead for forced text can hold up a step for seconds, as for a{1000}{1000}.
_GRAMMAR_OPTIONS = '%llguidance {"no_forcing": true}\n'
_MAX_ERROR_CHARS = 300


class GrammarCompiler:
    """Compiles Lark grammars against a model's vocabulary. Any thread may call it."""

    def __init__(
        self,
        vocab: Any,
        pieces: Sequence[bytes],
        special_ids: Container[int],
        eog_tokens: Sequence[int],
    ) -> None:
        self._vocab = vocab
        self._pieces = pieces
        self._special_ids = special_ids
        self._eog_tokens = eog_tokens
        self._tokenizer: Any = None  # This is slow to build, so the first grammar builds it.
        self._lock = threading.Lock()

    def compile(self, lark: str) -> Any:
        """Returns llguidance's matcher for a Lark grammar, or raises `RequestError`."""
        return call_with_stack(_STACK_BYTES, partial(self._compile, lark))

    def _compile(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self._build_tokenizer()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, _GRAMMAR_OPTIONS + lark, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some errors show only at the first mask.
        if matcher.is_error():
            first_line = matcher.get_error().strip().splitlines()[0]
            cause = first_line[:_MAX_ERROR_CHARS].partition(" Enable ")[0]
            raise RequestError(f"It cannot become a grammar: {cause}")
        return matcher

    def _build_tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        tokens = [
            _SPECIAL_MARKER + piece if piece and id in self._special_ids else piece
            for id, piece in enumerate(self._pieces)
        ]
        tokenize = ctypes.cast(llama.llama_cpp._lib.llama_tokenize, ctypes.c_void_p).value
        from_llamacpp: Any = getattr(LLTokenizer, "from_llamacpp")  # noqa: B009  (stubs lack it)
        return from_llamacpp(
            tokens=tokens,
            vocab_ptr=self._vocab,
            tokenize_fptr=tokenize,
            eos_token=self._eog_tokens,
            slices=None,
        )
