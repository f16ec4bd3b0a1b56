"""One request of a workload, whatever file it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scheduler.core.lengths import Lengths
from scheduler.core.settings import DEFAULT_CROWD
from scheduler.models.chat.history import Message
from scheduler.predictors.cues import Question

_CHARS_A_TOKEN = 4
_TOKENS_A_TURN = 5


def estimate_tokens(text: str) -> int:
    return max(1, round(len(text) / _CHARS_A_TOKEN))


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    line: int = 0
    messages: Sequence[Message] = ()
    arrival_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    censored: bool = False
    predicted_tokens: float | None = None
    max_tokens: int | None = None
    tenant: str = "local"
    service_class: str = "default"
    follows: bool = False  # it is the next turn of the row before it
    forced: bool = False  # no model chose its length
    cached_tokens: int = 0
    weight: float = 1.0
    crowd: float = DEFAULT_CROWD
    streams: bool = True
    predicted: Lengths | None = None  # as recorded
    answers: Mapping[str, Sequence[int]] | None = None  # lengths, by who answered

    @property
    def prompt_size(self) -> int:
        """Its `prompt_tokens`, or an estimate from its text."""
        if self.prompt_tokens is not None:
            return max(1, self.prompt_tokens)
        turns = (estimate_tokens(str(m["content"])) + _TOKENS_A_TURN for m in self.messages)
        return max(1, sum(turns))

    @property
    def question(self) -> Question:
        return Question.of(
            self.messages,
            prompt_tokens=self.prompt_size,
            tenant=self.tenant,
            max_tokens=self.max_tokens,
        )


def user_turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
