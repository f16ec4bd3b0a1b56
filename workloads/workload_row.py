"""Defines `WorkloadRow`, one request of a workload, whatever kind of file it was read from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import DEFAULT_CROWD
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.simulation.simulator import ExternalEnd, TextBlocks

# A trace's longer pauses between two turns are cut to this, since the user had walked away.
MAX_THINK_S = 300.0
# Text is turned into tokens at this rate when no tokenizer is at hand.
CHARS_PER_TOKEN = 4
# A chat template adds about this many tokens around each message.
TEMPLATE_TOKENS_PER_MESSAGE = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadRow:
    """One request of a workload. A file may give its text, its token counts, or both."""

    line: int = 0  # The row's line in its file, for error messages.
    arrival_s: float | None = None
    model: str = ""
    model_load_s: float | None = None  # How long its model took to load, in a recording.
    # If an upstream ran it in a recording: that upstream's limit, or 0 before any was recorded.
    upstream_slots: int | None = None

    # The prompt.
    messages: Sequence[Message] = ()
    prompt_tokens: int | None = None
    image_tokens: int = 0
    inputs: int = 0  # How many texts it embeds or reranks. A request that generates has 0.
    has_predicted_output: bool = False  # The client sent a predicted output to draft from.

    # The answer.
    max_tokens: int | None = None
    output_tokens: int | None = None
    censored: bool = False  # The answer was cut off, so `output_tokens` is only a lower bound.
    interrupted: bool = False  # The recorded server stopped while this request was in flight.
    forced_length: bool = False  # The length was forced, so it says nothing about a model.
    calls_tool: bool = False
    streams: bool = True
    early_exit: ExternalEnd | None = None  # A recorded cancel, failure or rate limit, to replay.
    lengths_by_model: Mapping[str, Sequence[int]] | None = None  # A dataset may have several.
    ngram_hits_and_misses: tuple[int, int] = (
        0,
        0,
    )  # Speculative decoding's right and wrong draft tokens.

    # The predicted length.
    predicted_tokens: float | None = None  # This comes from a column of the file.
    predicted: LengthDistribution | None = None  # This comes from a recording.

    # Who sent it, for fair shares.
    tenant: str = "local"
    service_class: str = "default"
    weight: float = 1.0
    max_people: float = DEFAULT_CROWD

    # Its conversation.
    conversation: str = ""
    is_follow_up: bool = False  # It is the next turn after the row before it.
    think_s: float | None = None  # The time from that row's answer until this row is sent.

    # The prefix cache.
    cached_tokens: int = 0
    # Some traces say which prompts begin alike, by ids of blocks of tokens. A row that has blocks
    # describes its whole prompt, even if it is a follow-up.
    blocks: TextBlocks | None = None
    cache_scope: str = ""  # Only rows with the same scope can share blocks.

    @property
    def prompt_length(self) -> int:
        """The prompt's length in tokens: as the file gives it, or else estimated from its text."""
        if self.prompt_tokens is not None:
            return max(1, self.prompt_tokens)
        text_tokens = sum(estimate_tokens(str(message["content"])) for message in self.messages)
        return max(1, text_tokens + TEMPLATE_TOKENS_PER_MESSAGE * len(self.messages))

    @property
    def prompt_summary(self) -> PromptSummary:
        """The features of this request from which its output length is predicted."""
        return PromptSummary.from_messages(
            self.messages,
            prompt_tokens=self.prompt_length,
            tenant=self.tenant,
            max_tokens=self.max_tokens,
        )

    def scaled(self, factor: float) -> WorkloadRow:
        """Returns this row with a prompt that is `factor` times as long."""
        return replace(
            self,
            prompt_tokens=max(1, round(self.prompt_length * factor)),
            cached_tokens=int(self.cached_tokens * factor),
            blocks=self.blocks and self.blocks.scaled(factor),
        )


def estimate_tokens(text: str) -> int:
    return max(1, round(len(text) / CHARS_PER_TOKEN))


def user_turn(text: str) -> list[Message]:
    """Returns a chat that holds one message from the user."""
    return [{"role": "user", "content": text}]
