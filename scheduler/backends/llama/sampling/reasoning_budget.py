"""Ends a thought that has used up its budget, by writing its closer for the model."""

from __future__ import annotations

import codecs
import weakref
from collections import deque

from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.task import ReasoningBudget


class ReasoningLimiter:
    """It follows the answer with the reader that the client's text goes through."""

    def __init__(self, budget: ReasoningBudget, codec: LlamaCodec) -> None:
        self._codec = codec
        self._left = budget.tokens
        self._reader = codec.chat.output_parser({name: {} for name in budget.tools}, budget.stage)
        weakref.finalize(self, self._reader.close)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._closer = codec.chat.special_tokens.to_placeholders(
            codec.chat.family.reasoning_tags.close
        )
        self._latest = ""
        self._owed: deque[int] = deque()

    def forced(self) -> int | None:
        """The token that must come next, if any."""
        in_a_character = self._decoder.getstate()[0]
        if not self._owed and self._left <= 0 and self._reader.in_reasoning and not in_a_character:
            closer = self._closer
            begun = max(n for n in range(len(closer)) if self._latest.endswith(closer[:n]))
            gap = "" if begun or self._codec.chat.family.has_channels else "\n"
            for run in self._codec.chat.special_tokens.split(gap + closer[begun:]):
                self._owed += (
                    [run] if isinstance(run, int) else self._codec.encode_continuation(run)
                )
        return self._owed.popleft() if self._owed else None

    def note(self, token: int) -> None:
        self._left -= self._reader.in_reasoning
        mark = self._codec.chat.special_tokens.placeholder_by_token.get(token)
        text = mark or self._decoder.decode(self._codec.pieces[token])
        self._latest = (self._latest + text)[-len(self._closer) :]
        self._reader.feed(text)
