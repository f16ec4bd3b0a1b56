"""One request of a workload, whatever file it came from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import DEFAULT_CROWD
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.simulation.simulator import EarlyExit, TextBlocks

MAX_THINK_S = 300.0
CHARS_PER_TOKEN = 4
_TOKENS_A_TURN = 5


def estimate_tokens(text: str) -> int:
    return max(1, round(len(text) / CHARS_PER_TOKEN))


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadRow:
    line: int = 0
    messages: Sequence[Message] = ()
    arrival_s: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    censored: bool = False
    interrupted: bool = False  # The run ended before it did, so it would have gone on.
    predicted_tokens: float | None = None
    max_tokens: int | None = None
    tenant: str = "local"
    service_class: str = "default"
    is_follow_up: bool = False  # it is the next turn of the row before it
    forced_length: bool = False  # no model chose its length
    cached_tokens: int = 0
    weight: float = 1.0
    max_people: float = DEFAULT_CROWD
    streams: bool = True
    predicted: LengthDistribution | None = None  # as recorded
    lengths_by_model: Mapping[str, Sequence[int]] | None = None  # lengths, by who answered
    # Of a trace that says what is reused. Its prompt is whole, even where it `follows` another.
    blocks: TextBlocks | None = None
    cache_scope: str = ""  # blocks are shared only within one
    conversation: str = ""
    think_s: float | None = None  # since the answer that it follows
    calls_tool: bool = False  # its answer calls a tool
    early_exit: EarlyExit | None = None
    model: str = ""
    model_load_s: float | None = None  # of its model, as recorded
    image_tokens: int = 0
    inputs: int = 0  # that it embeds or reranks
    draft_guesses: tuple[int, int] = (0, 0)  # likely guesses at its answer: those right, and wrong
    has_prediction: bool = False

    @property
    def prompt_length(self) -> int:
        """Its `prompt_tokens`, or an estimate from its text."""
        if self.prompt_tokens is not None:
            return max(1, self.prompt_tokens)
        turns = (estimate_tokens(str(m["content"])) + _TOKENS_A_TURN for m in self.messages)
        return max(1, sum(turns))

    @property
    def prompt_summary(self) -> PromptSummary:
        return PromptSummary.from_messages(
            self.messages,
            prompt_tokens=self.prompt_length,
            tenant=self.tenant,
            max_tokens=self.max_tokens,
        )

    def scaled(self, factor: float) -> WorkloadRow:
        """With a prompt that many times as long."""
        return replace(
            self,
            prompt_tokens=max(1, round(self.prompt_length * factor)),
            cached_tokens=int(self.cached_tokens * factor),
            blocks=self.blocks and self.blocks.scaled(factor),
        )


def user_turn(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
