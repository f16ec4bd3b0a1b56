"""Truncates or rejects an embedding or reranking input that is longer than the model's context."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

from iq_console.api.errors import invalid_value
from iq_console.api.http.json_decoding import reject_if_far_too_long
from iq_console.api.prompts.raw_prompt import detokenize
from scheduler.backends.interface import Codec
from scheduler.errors import ContextLengthError
from scheduler.serving.registry.catalog import ServedModel

# The first attempt at a long text tokenizes this many characters for each token that is needed.
_INITIAL_CHARS_PER_TOKEN = 6
# A word that is cut in two tokenizes differently, so a text is read this far past the limit.
_MARGIN_TOKENS = 128

_TextOrIds = TypeVar("_TextOrIds", str, Sequence[int])


class TokenizedText(NamedTuple):
    """A text and its tokens, which are truncated together."""

    text: str
    tokens: Sequence[int]


class Truncation(NamedTuple):
    """How one embedding or rerank request treats an input that is too long: cut, or rejected."""

    codec: Codec
    limit: int  # One input may have this many tokens, including the special ones.
    enabled: bool = False  # If this is false, an input over the limit is rejected.
    drop_start: bool = False  # If this is false, the end of a text is dropped.

    def tokenize(self, text: str, parse_special: bool, param: str) -> TokenizedText:
        """Tokenizes a text, skipping most of the part that truncation would drop anyway."""
        if not self.enabled:
            reject_if_far_too_long(len(text), self.limit, param)
            return TokenizedText(text, self.codec.encode_part(text, parse_special))
        needed_tokens = self.limit + _MARGIN_TOKENS
        chars = _INITIAL_CHARS_PER_TOKEN * needed_tokens
        while True:
            kept_text = self.keep(text, chars)
            tokens = self.codec.encode_part(kept_text, parse_special)
            if len(tokens) > needed_tokens or chars >= len(text):
                return TokenizedText(kept_text, tokens)
            chars *= 4

    def text_tokens_to_keep(self, text_tokens: int, total_tokens: int, param: str) -> int:
        """Returns how many tokens of an input's text to keep, so that the input fits the limit.

        `total_tokens` includes the special tokens and the template around the text. If truncation
        is off, an input over the limit raises.
        """
        excess = max(0, total_tokens - self.limit)
        if excess and not self.enabled:
            raise ContextLengthError(total_tokens, self.limit, param)
        if excess and excess >= text_tokens:
            problem = f"{self.limit} tokens leave no room for text beside the model's special ones"
            raise invalid_value("truncate_prompt_tokens", problem)
        return text_tokens - excess

    def keep(self, items: _TextOrIds, count: int) -> _TextOrIds:
        """Cuts a text or a token list to `count` items, from the side that the request chose."""
        if self.drop_start:
            return items[max(0, len(items) - count) :]
        return items[:count]

    def cut(self, text: TokenizedText, max_tokens: int) -> TokenizedText:
        """Truncates a text's tokens to `max_tokens`, and its characters to match."""
        if len(text.tokens) <= max_tokens:
            return text
        tokens = self.keep(text.tokens, max_tokens)
        chars = len(detokenize(tokens, self.codec.pieces_with_special))
        return TokenizedText(self.keep(text.text, chars), tokens)

    def cut_pair(
        self, query: TokenizedText, document: TokenizedText, max_tokens: int
    ) -> tuple[TokenizedText, TokenizedText]:
        """Truncates a query and a document to `max_tokens` in all, cutting the longer one first.

        The `transformers` library does the same.
        """
        shorter = min(len(query.tokens), len(document.tokens), max_tokens // 2)
        query_is_longer = len(query.tokens) > len(document.tokens)
        query_tokens = max_tokens - shorter if query_is_longer else shorter
        return self.cut(query, query_tokens), self.cut(document, max_tokens - query_tokens)


class TruncationFields(Struct, kw_only=True):
    """The request fields that control truncation, in the APIs of Ollama, vLLM, TEI and NVIDIA."""

    truncate: bool | Literal["NONE", "START", "END"] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 means the context.
    truncation_side: Literal["left", "right"] = "right"
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"

    def to_truncation(self, served_model: ServedModel, by_default: bool = False) -> Truncation:
        """Returns whether, to what length and from which side this request's inputs are cut.

        `by_default` says whether to truncate when the request does not say.
        """
        limit = served_model.context_tokens
        enabled = by_default if self.truncate is None else self.truncate not in (False, "NONE")
        if self.truncate_prompt_tokens is not None:
            enabled = True
            if self.truncate_prompt_tokens != -1:
                limit = min(self.truncate_prompt_tokens, limit)
        drop_start = (
            self.truncate == "START"
            or self.truncation_side == "left"
            or self.truncation_direction.lower() == "left"
        )
        return Truncation(served_model.codec, limit, enabled, drop_start)
