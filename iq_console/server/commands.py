"""What an operator can tell a running server, and the one interface that a screen has to it."""

from __future__ import annotations

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from scheduler.core.events import AnyEvent
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from workloads.traffic.built_in_prompts import PromptMix

BURST_SIZE = 24
MAX_BURST = 5000
MAX_TRAFFIC_PER_S = 100.0


class _Command(Struct, frozen=True, tag=True):
    pass


class SetPolicy(_Command, frozen=True):
    policy: str


class SetDial(_Command, frozen=True):
    dial: Annotated[float, Meta(ge=MIN_DIAL, le=MAX_DIAL)]


class Hold(_Command, frozen=True):
    held: bool


class SetTraffic(_Command, frozen=True):
    per_s: Annotated[float, Meta(ge=0, le=MAX_TRAFFIC_PER_S)]


class Burst(_Command, frozen=True):
    size: Annotated[int, Meta(ge=1, le=MAX_BURST)] = BURST_SIZE
    mix: PromptMix = "mixed"
    workload: str = ""
    again: bool = False  # the very requests of the last burst


class TypePrompt(_Command, frozen=True):
    text: str


class Cancel(_Command, frozen=True):
    id: int


class HoldTenant(_Command, frozen=True):
    tenant: str
    held: bool


class CancelTenant(_Command, frozen=True):
    tenant: str


class MoveToFront(_Command, frozen=True):
    id: int


class LoadModel(_Command, frozen=True):
    model: str
    loaded: bool = True  # or unloaded, once it has no work


class PinModel(_Command, frozen=True):
    model: str
    pinned: bool


class DrainReplica(_Command, frozen=True):
    replica: str
    draining: bool = True  # or put back to work


class AddReplica(_Command, frozen=True):
    pass


class ReloadConfig(_Command, frozen=True):
    """The config has been written whole, so the server need not wait to see that it stays so."""


class Stop(_Command, frozen=True):
    drain_s: Annotated[float, Meta(ge=0)] | None = None  # None: as the server was told at its start


Command = (
    SetPolicy
    | SetDial
    | Hold
    | HoldTenant
    | SetTraffic
    | Burst
    | TypePrompt
    | Cancel
    | CancelTenant
    | MoveToFront
    | LoadModel
    | PinModel
    | DrainReplica
    | AddReplica
    | ReloadConfig
    | Stop
)


class ServerLink(Protocol):
    """Commands in, events out. Neither call waits."""

    def take_events(self) -> list[AnyEvent] | None:
        """None once the server has gone."""

    def send(self, command: Command) -> None: ...
