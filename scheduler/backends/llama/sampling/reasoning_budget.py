"""Enforces a reasoning budget, by forcing the tokens that close the model's reasoning."""

from __future__ import annotations

import codecs
import weakref
from collections import deque

from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.task import ReasoningBudget


class ReasoningLimiter:
    """Counts one answer's reasoning tokens, and closes the reasoning when its budget is used up.

    It follows the answer with the same output parser that the API uses, so that both agree on
    where reasoning starts and ends.
    """

    def __init__(self, budget: ReasoningBudget, codec: LlamaCodec) -> None:
        self._codec = codec
        self._tokens_left = budget.tokens
        chat = codec.chat
        self._parser = chat.output_parser({name: {} for name in budget.tools}, budget.stage)
        weakref.finalize(self, self._parser.close)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._closing_tag = chat.special_tokens.to_placeholders(chat.family.reasoning_tags.close)
        self._recent_text = ""  # The end of the answer, no longer than the closing tag.
        self._forced_tokens: deque[int] = deque()

    def take_forced_token(self) -> int | None:
        """Returns the next token of the tag that closes the reasoning, once the budget is spent.

        The result is None while the model may choose freely.
        """
        if not self._forced_tokens and self._tokens_left <= 0 and self._parser.in_reasoning:
            undecoded_bytes, _ = self._decoder.getstate()
            if not undecoded_bytes:  # A character that is half written is finished first.
                self._queue_closing_tag()
        return self._forced_tokens.popleft() if self._forced_tokens else None

    def _queue_closing_tag(self) -> None:
        """Queues the tokens that close the reasoning, less any part that the model has written."""
        chat = self._codec.chat
        tag = self._closing_tag
        written = max(n for n in range(len(tag)) if self._recent_text.endswith(tag[:n]))
        separator = "" if written or chat.family.has_channels else "\n"
        for part in chat.special_tokens.split(separator + tag[written:]):
            if isinstance(part, int):
                self._forced_tokens.append(part)
            else:
                self._forced_tokens.extend(self._codec.encode_continuation(part))

    def accept(self, token: int) -> None:
        """Tracks the answer's next token, and counts it against the budget if it is reasoning."""
        if self._parser.in_reasoning:
            self._tokens_left -= 1
        placeholder = self._codec.chat.special_tokens.placeholder_by_token.get(token)
        text = placeholder or self._decoder.decode(self._codec.pieces[token])
        self._recent_text = (self._recent_text + text)[-len(self._closing_tag) :]
        self._parser.feed(text)
