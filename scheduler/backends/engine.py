"""What the runtime needs of something that generates text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from scheduler.core.cost import CostModel
from scheduler.core.events import ModelInfo, Source
from scheduler.core.plan import Plan, StepResult
from scheduler.core.settings import PauseSize
from scheduler.models.chat.format import ChatFormat
from scheduler.models.chat.history import Message
from scheduler.models.chat.reader import Stage


class Budget(NamedTuple):
    """For thinking."""

    tokens: int
    stage: Stage
    tools: tuple[str, ...] = ()  # a call of one is never cut short


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The defaults are llama-server's, for a model that names none."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    repeat_penalty: float = 1.0
    repeat_window: int = 64
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    order: tuple[str, ...] = ("top_k", "top_p", "min_p", "xtc", "temperature")
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    grammar: Any = None  # from `Codec.compile`
    budget: Budget | None = None
    forced_tokens: int | None = None  # an exact length that the scheduler is not told


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Generated(StepResult):
    tokens: dict[int, int] = field(default_factory=dict)  # of the last step
    logprobs: dict[int, Logprob] = field(default_factory=dict)


class Codec(Protocol):
    """Between text and tokens. Safe to call from any thread."""

    pieces: Sequence[bytes]  # each token's text; nothing for a control token
    chat: ChatFormat
    defaults: Sampling

    def encode(self, text: str) -> list[int]: ...

    def encode_spans(self, spans: Sequence[str]) -> list[int]: ...

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]: ...

    def compile(self, lark: str) -> Any: ...


class Engine(Protocol):
    """Only one thread may call it."""

    source: Source
    info: ModelInfo
    prior: CostModel
    step_tokens: int
    cached_prefixes: int
    pause: PauseSize | None

    @property
    def codec(self) -> Codec: ...

    def open(self, id: int, tokens: Sequence[int], sampling: Sampling) -> None: ...

    def forget(self, id: int) -> None:
        """Its cells stay until a plan drops them."""

    def execute(self, plan: Plan) -> Generated: ...

    def gpu_use(self) -> tuple[int, int, int] | None:
        """Bytes used, bytes in all and percent busy, over the devices that hold the model."""

    def close(self) -> None: ...
