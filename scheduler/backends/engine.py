"""What the runtime needs of something that generates text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from scheduler.core.cost import CostModel
from scheduler.core.events import ModelInfo, Source
from scheduler.core.plan import Plan, StepResult

Message = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The defaults are llama-server's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None
    grammar: Any = None  # from `Codec.compile`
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
    template: str

    def encode(self, text: str) -> list[int]: ...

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

    @property
    def codec(self) -> Codec: ...

    def open(self, id: int, tokens: Sequence[int], sampling: Sampling) -> None: ...

    def forget(self, id: int) -> None:
        """Its cells stay until a plan drops them."""

    def execute(self, plan: Plan) -> Generated: ...

    def close(self) -> None: ...
