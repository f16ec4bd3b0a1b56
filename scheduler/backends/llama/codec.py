"""A model's vocabulary, chat template and grammars."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jinja2

from scheduler.backends.engine import Message
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.stack import with_stack
from scheduler.backends.template import ChatTemplate
from scheduler.errors import InferQueueError, RequestError

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
# Some models mark these as control tokens, but the reader of an answer has to see them.
_MARKUP = {"<think>", "</think>", "<tool_call>", "</tool_call>"}
# Many vocabularies split words with std::regex, which recurses for each character of a word.
_STACK_PER_CHAR = 2048
# llguidance recurses along a chain of references, as long as a schema of 64 KiB can make it.
_GRAMMAR_STACK = 256 << 20


class LlamaCodec:
    def __init__(self, model: Any) -> None:
        self._vocab = vocab = llama.llama_model_get_vocab(model)
        pieces = []
        controls = {}
        buffer: Any = ctypes.create_string_buffer(4096)
        for id in range(llama.llama_vocab_n_tokens(vocab)):
            piece = buffer[: llama.llama_token_to_piece(vocab, id, buffer, len(buffer), 0, True)]
            text = piece.decode(errors="replace")
            if text and llama.llama_vocab_get_attr(vocab, id) & llama.LLAMA_TOKEN_ATTR_CONTROL:
                controls[text] = id
            pieces.append(b"" if controls.get(text) == id and text not in _MARKUP else piece)
        self.pieces: Sequence[bytes] = pieces
        self.ends = [id for id in range(len(pieces)) if llama.llama_vocab_is_eog(vocab, id)]
        for id in self.ends:
            pieces[id] = b""
        bos, eos = llama.llama_vocab_bos(vocab), llama.llama_vocab_eos(vocab)
        self._bos = bos if llama.llama_vocab_get_add_bos(vocab) and bos >= 0 else None
        names = {id: text for text, id in controls.items()}
        source = llama.llama_model_chat_template(model, None)
        self.template: str = source.decode(errors="replace") if source else _CHATML
        try:
            self._chat = ChatTemplate(
                self.template, controls, names.get(bos, ""), names.get(eos, "")
            )
        except jinja2.TemplateError as error:
            raise InferQueueError(
                f"The model's chat template does not parse: {error}. Use another GGUF of it."
            ) from None
        self._grammar_tokenizer: Any = None
        self._grammar_lock = threading.Lock()

    def _tokenize(self, text: str, controls: bool) -> list[int]:
        data = text.encode(errors="replace")
        ids = (ctypes.c_int32 * (len(data) + 8))()
        arguments = (self._vocab, data, len(data), ids, len(ids), False, controls)
        count = with_stack(_STACK_PER_CHAR * len(text), partial(llama.llama_tokenize, *arguments))
        return list(ids[:count])

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self._bos is None or ids[:1] == [self._bos] else [self._bos, *ids]

    def encode(self, text: str) -> list[int]:
        """A raw prompt. Its writer does the templating, so its control strings are tokens."""
        return self._with_bos(self._tokenize(text, controls=True))

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        prompt = self._chat.render(messages, variables or {})
        if isinstance(prompt, str):
            return self.encode(prompt)
        ids: list[int] = []
        for span in prompt:
            ids += [span] if isinstance(span, int) else self._tokenize(span, controls=False)
        return self._with_bos(ids)

    def compile(self, lark: str) -> Any:
        """llguidance reports a bad grammar as an error, where llama.cpp's sampler can abort."""
        return with_stack(_GRAMMAR_STACK, partial(self._compile, lark))

    def _compile(self, lark: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits
        from llguidance.llamacpp import lltokenizer_from_vocab

        with self._grammar_lock:
            if self._grammar_tokenizer is None:
                self._grammar_tokenizer = lltokenizer_from_vocab(self._vocab, eos_token=self.ends)
        # Looking ahead for forced text can hold a step for seconds, as for a{1000}{1000}.
        lark = f'%llguidance {{"no_forcing": true}}\n{lark}'
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._grammar_tokenizer, lark, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            cause = matcher.get_error().strip().splitlines()[0][:300]
            raise RequestError(f"It cannot become a grammar: {cause}")
        return matcher
