"""What is done with an input to embed or rerank that is too long: it is cut, or refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

from msgspec import Meta, Struct

from iq_console.api.errors import invalid
from iq_console.api.http.json_decoding import reject_if_far_too_long
from iq_console.api.prompts.raw_prompt import detokenize
from scheduler.backends.interface import Codec
from scheduler.errors import ContextLengthError
from scheduler.serving.registry.catalog import ServedModel

_USUAL_CHARS_A_TOKEN = 6
# A word that is cut in two may give other tokens, so a text is read this far past the limit.
_MARGIN_TOKENS = 128
_Items = TypeVar("_Items", str, Sequence[int])


class TokenizedText(NamedTuple):
    text: str
    tokens: Sequence[int]


class Truncation(NamedTuple):
    codec: Codec
    limit: int  # on the tokens of one input, special ones included
    enabled: bool = False  # Otherwise an input over the limit is refused.
    left: bool = False  # The start of a text is dropped, and not its end.

    def keep(self, items: _Items, count: int) -> _Items:
        return items[max(0, len(items) - count) :] if self.left else items[:count]

    def tokenize(self, text: str, controls: bool, param: str) -> TokenizedText:
        """Tokenize a text, or as much of a long one as might be kept."""
        if not self.enabled:
            reject_if_far_too_long(len(text), self.limit, param)
            return TokenizedText(text, self.codec.encode_part(text, controls))
        enough = self.limit + _MARGIN_TOKENS
        chars = _USUAL_CHARS_A_TOKEN * enough
        while True:
            tokens = self.codec.encode_part(part := self.keep(text, chars), controls)
            if len(tokens) > enough or chars >= len(text):
                return TokenizedText(part, tokens)
            chars *= 4

    def cut(self, given: TokenizedText, count: int) -> TokenizedText:
        if len(given.tokens) <= count:
            return given
        tokens = self.keep(given.tokens, count)
        return TokenizedText(
            self.keep(given.text, len(detokenize(tokens, self.codec.pieces_with_special))), tokens
        )

    def room(self, text_tokens: int, input_tokens: int, param: str) -> int:
        """How many of an input's `text_tokens` can stay. It raises if the input is refused."""
        excess = max(0, input_tokens - self.limit)
        if excess and not self.enabled:
            raise ContextLengthError(input_tokens, self.limit, param)
        if excess and excess >= text_tokens:
            problem = f"{self.limit} tokens leave no room for text beside the model's special ones"
            raise invalid("truncate_prompt_tokens", problem)
        return text_tokens - excess

    def cut_pair(
        self, query: TokenizedText, document: TokenizedText, room: int
    ) -> tuple[TokenizedText, TokenizedText]:
        """The longer text loses tokens first, as with `longest_first` in `transformers`."""
        shorter = min(len(query.tokens), len(document.tokens), room // 2)
        for_query = room - shorter if len(query.tokens) > len(document.tokens) else shorter
        return self.cut(query, for_query), self.cut(document, room - for_query)


class TruncationFields(Struct, kw_only=True):
    """The fields by which Ollama's, vLLM's, TEI's and NVIDIA's clients ask for truncation."""

    truncate: bool | Literal["NONE", "START", "END"] | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None  # -1 is the context
    truncation_side: Literal["left", "right"] = "right"
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"

    def truncation(self, served_model: ServedModel, by_default: bool = False) -> Truncation:
        limit = served_model.context_tokens
        asked = self.truncate_prompt_tokens
        enabled = by_default if self.truncate is None else self.truncate not in (False, "NONE")
        if asked is not None:
            enabled = True
            limit = limit if asked == -1 else min(asked, limit)
        sides = (self.truncation_side, self.truncation_direction.lower())
        return Truncation(
            served_model.codec, limit, enabled, "left" in sides or self.truncate == "START"
        )
