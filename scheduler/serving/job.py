"""What is submitted to the runtime, and what comes back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from scheduler.backends.engine import Logprob, Sampling
from scheduler.core.events import Origin, Outcome
from scheduler.predictors.cues import Question


@dataclass(frozen=True, slots=True)
class Result:
    outcome: Outcome
    reason: str
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    wait_s: float = 0.0
    service_s: float = 0.0
    retry_after_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Update:
    """The first is empty and says that the job was accepted. The last has the result."""

    text: str = ""
    logprobs: Sequence[Logprob] = ()
    result: Result | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One thread calls every `listener`, so it must not wait."""

    tokens: Sequence[int]
    question: Question
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    tenant: str = "local"
    service_class: str = "default"
    weight: float = 1.0
    cache_scope: str | None = ""  # prefixes are shared within one; None turns reuse off
    origin: Origin = "typed"
    text: str = ""
    streams: bool = False
    marked: bool = False  # the listener reads a chat format, so special tokens reach it as marks
    listener: Callable[[Update], None] | None = None

    @property
    def forced(self) -> bool:
        """Whether its length was set beforehand."""
        return self.sampling.ignore_eos or self.sampling.forced_tokens is not None
