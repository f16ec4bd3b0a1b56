"""Defines the commands that an operator can send to a running server, and a console's link to it.

Commands cross the control socket as JSON, tagged with their class names. So the names of these
classes and their fields must stay the same between releases.
"""

from __future__ import annotations

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from scheduler.core.events import AnyEvent
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from workloads.traffic.built_in_prompts import PromptMix

BURST_SIZE = 24  # The number of requests that the `b` key injects.
MAX_BURST = 5000
MAX_TRAFFIC_PER_S = 100.0


class _Command(Struct, frozen=True, tag=True):
    pass


class SetPolicy(_Command, frozen=True):
    """Switch the scheduling policy, for the requests already waiting as well as new ones."""

    policy: str


class SetDial(_Command, frozen=True):
    """Set the boost policy's dial: lower favours short requests, and higher is nearer FIFO."""

    dial: Annotated[float, Meta(ge=MIN_DIAL, le=MAX_DIAL)]


class Hold(_Command, frozen=True):
    """Hold or release admission. While it is held, requests queue up and none starts."""

    held: bool


class SetTraffic(_Command, frozen=True):
    """Inject built-in prompts at a steady rate. A rate of zero stops them."""

    per_s: Annotated[float, Meta(ge=0, le=MAX_TRAFFIC_PER_S)]


class Burst(_Command, frozen=True):
    """Inject many requests at once, to see how the policy orders them."""

    size: Annotated[int, Meta(ge=1, le=MAX_BURST)] = BURST_SIZE
    mix: PromptMix = "mixed"
    workload: str = ""  # The path of a file to take the prompts from, instead of the built-in ones.
    again: bool = (
        False  # If set, the last burst is repeated exactly, whatever the other fields say.
    )


class TypePrompt(_Command, frozen=True):
    """Submit a prompt that the operator has typed into the console."""

    text: str


class Cancel(_Command, frozen=True):
    """Cancel one waiting or running request."""

    id: int


class HoldTenant(_Command, frozen=True):
    """Hold or release a tenant. While it is held, only its started requests go on."""

    tenant: str
    held: bool


class CancelTenant(_Command, frozen=True):
    """Cancel every request in flight from a tenant, and from the people behind its key."""

    tenant: str


class MoveToFront(_Command, frozen=True):
    """Put a request ahead of the rest of the queue, whatever the policy's order."""

    id: int


class LoadModel(_Command, frozen=True):
    """Load a model or, if `loaded` is false, unload it once it has no requests."""

    model: str
    loaded: bool = True


class PinModel(_Command, frozen=True):
    """Pin or unpin a model. A pinned model is never swapped out for another."""

    model: str
    pinned: bool


class DrainReplica(_Command, frozen=True):
    """Have a replica finish its requests and free its GPU or, if `draining` is false, start it."""

    replica: str
    draining: bool = True


class AddReplica(_Command, frozen=True):
    """Start one more replica, as soon as the cluster has a GPU or cores for it."""


class ReloadConfig(_Command, frozen=True):
    """Reload the config file at once. The sender vouches that the file is completely written."""


class Stop(_Command, frozen=True):
    """Reject new requests, and stop once those in flight have finished or `drain_s` has passed."""

    drain_s: Annotated[float, Meta(ge=0)] | None = None  # None means the server's own `--drain`.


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
    """A console's connection to a server, which may be in the same process or in another."""

    def take_events(self) -> list[AnyEvent] | None:
        """Returns the events since the last call without waiting, or None if the server has gone."""

    def send(self, command: Command) -> None:
        """Sends a command without waiting. Its effect, or its error, comes back as events."""
