"""What a policy decides, and what it may look at."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from scheduler.core.estimates import Estimates
from scheduler.core.pool import KvPool
from scheduler.core.queue import Queue
from scheduler.core.request import Request, Tier
from scheduler.core.settings import Settings

FOREVER = 1 << 30


@dataclass(slots=True)
class View:
    """The scheduler's state. Policies only read it."""

    settings: Settings
    estimates: Estimates
    pool: KvPool
    queue: Queue = field(default_factory=Queue)
    running: dict[int, Request] = field(default_factory=dict)
    now: float = 0.0
    draining: bool = False  # nothing more will arrive
    held: bool = False  # the operator lets nothing start


class Policy:
    """Memory safety, limits and fairness are the scheduler's, and hold under every policy."""

    name: ClassVar[str]
    promise: ClassVar[str]  # what it promises and what it does not, in a line
    pauses: ClassVar[bool] = False  # a running request, for a better one
    ages: ClassVar[bool] = False  # its key is an arrival time, less some head start
    restarts: ClassVar[bool] = False  # what overflows the pool, in place of a pause

    def key(self, request: Request, estimates: Estimates) -> float:
        """The smallest goes first."""
        raise NotImplementedError

    def tier(self, request: Request) -> Tier:
        return Tier.PROMOTED if request.promoted else Tier.NORMAL

    def admits(self, request: Request, view: View) -> bool:
        """Whether the head of the queue may start now, given room for it."""
        return True

    def review(self, view: View) -> Iterable[Request]:
        """Waiting requests to promote, or to demote if they are promoted."""
        return ()

    def steady_steps(self, view: View) -> int:
        """For how many steps these answers hold while something waits and nothing else happens."""
        return FOREVER

    def reason(self, request: Request, view: View) -> str:
        """Why a waiting request stands where it does, in a word."""
        return "short" if view.queue.size_s(request) < view.estimates.mean_size_s else "long"
