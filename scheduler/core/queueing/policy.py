"""What a policy decides, and what it may look at."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import msgspec

from scheduler.core.batch_size import BatchSize
from scheduler.core.estimate.request_work import Estimates
from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.queueing.waiting_queue import WaitingQueue
from scheduler.core.request import Rank, Request, Tier
from scheduler.core.settings import Settings

FOREVER = 1 << 30


@dataclass(slots=True)
class QueueView:
    """The requests that wait and run: all of them at the dispatcher. Policies only read it."""

    settings: Settings
    policy: Policy
    estimates: Estimates
    queue: WaitingQueue = field(default_factory=WaitingQueue)
    running: dict[int, Request] = field(default_factory=dict)
    now: float = 0.0
    draining: bool = False  # nothing more will arrive
    held: bool = False  # the operator lets nothing start
    estimates_by_model: dict[str, Estimates] = field(
        default_factory=dict
    )  # `estimates` are the first's
    replicas: int = 1  # that take requests

    def at(self, now: float) -> QueueView:
        return replace(self, now=now)

    def estimates_of(self, model: str) -> Estimates:
        return self.estimates_by_model.get(model, self.estimates)

    def for_model(self, model: str, slots: int) -> QueueView:
        """The part that is one model's."""
        if not self.queue.split:
            return self
        return replace(
            self,
            settings=msgspec.structs.replace(self.settings, slots=slots),
            estimates=self.estimates_of(model),
            queue=self.queue.for_model(model),
            running={id: r for id, r in self.running.items() if r.model == model},
        )

    def rank_of(self, request: Request) -> Rank:
        tier = Tier.FRONT if request.at_front else self.policy.tier(request)
        return tier, self.policy.key(request, self.estimates_of(request.model)), request.id

    def update_rank(self, request: Request) -> None:
        request.rank = self.rank_of(request)

    def enqueue(self, request: Request) -> None:
        self.update_rank(request)
        self.queue.add(request, self.estimates_of(request.model).size_s(request))


@dataclass(slots=True, kw_only=True)
class ReplicaView(QueueView):
    """One replica's own requests, and its memory."""

    kv_cache: KVCacheManager
    stalled: dict[int, Request] = field(default_factory=dict)  # paused after their first token
    shares_device: bool = False  # another model has work on the same device
    batch_size: BatchSize | None = None  # under `--slots auto`, as the dispatcher last chose it

    @property
    def slots(self) -> int:
        """How many may run at once now."""
        return self.batch_size.slots if self.batch_size else self.settings.slots

    @property
    def batch_rows(self) -> int:
        """How many share the machine while others wait."""
        return max(1, len(self.running)) if self.settings.auto_slots else self.settings.slots


class Policy:
    """Memory safety, limits and fairness are the scheduler's, and hold under every policy."""

    name: ClassVar[str]
    promise: ClassVar[str]  # what it promises and what it does not, in a line
    pauses: ClassVar[bool] = False  # a running request, for a better one
    ages: ClassVar[bool] = False  # its key is an arrival time, less some head start
    restarts: ClassVar[bool] = False  # what overflows the pool, in place of a pause
    evicts_by_age: ClassVar[bool] = False  # the least recently used, whoever is about to need it

    def key(self, request: Request, estimates: Estimates) -> float:
        """The smallest goes first."""
        raise NotImplementedError

    def tier(self, request: Request) -> Tier:
        return Tier.PROMOTED if request.promoted else Tier.NORMAL

    def admits(self, request: Request, floor: ReplicaView) -> bool:
        """Whether the head of the queue may start now, given room for it."""
        return True

    def review(self, view: QueueView) -> Iterable[Request]:
        """Waiting requests to promote, or to demote if they are promoted."""
        return ()

    def overtaking_cutoff_s(self, request: Request, estimates: Estimates) -> float:
        """What arrives after this may not start before it, even to spare a swap of models."""
        return request.arrival_s if request.promoted else math.inf

    def steady_steps(self, floor: ReplicaView) -> int:
        """For how many steps these answers hold while something waits and nothing else happens."""
        return FOREVER

    def wait_reason(self, request: Request, view: QueueView) -> str:
        """Why a waiting request stands where it does, in a word, if not for its size."""
        return ""
