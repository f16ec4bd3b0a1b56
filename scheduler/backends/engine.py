"""What a replica needs of something that generates text."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from scheduler.core.cost import CostModel
from scheduler.core.events import ModelInfo, Source
from scheduler.core.plan import Plan, StepResult
from scheduler.core.settings import PauseSize
from scheduler.models.chat.format import ChatFormat
from scheduler.models.chat.history import Message
from scheduler.task import Sampling, Task


class Compiled:
    """A grammar, ready to sample with. Its codec finds it again for as long as anyone holds it."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher


class Codec(Protocol):
    """Between text and tokens. Safe to call from any thread."""

    pieces: Sequence[bytes]  # each token's text; nothing for a control token
    chat: ChatFormat
    defaults: Sampling

    def encode(self, text: str) -> list[int]: ...

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        """Within a `scope`, what an earlier prompt held need not be tokenized again."""

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]: ...

    def compile(self, lark: str) -> Compiled: ...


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

    def open(self, id: int, task: Task) -> None: ...

    def forget(self, id: int) -> None:
        """Its cells stay until a plan drops them."""

    def execute(self, plan: Plan) -> StepResult: ...

    def gpu_use(self) -> tuple[int, int, int] | None:
        """Bytes used, bytes in all and percent busy, over the devices that hold the model."""

    def close(self) -> None: ...
