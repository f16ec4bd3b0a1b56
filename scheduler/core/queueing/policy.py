"""The interface of a scheduling policy, and the views of the requests that a policy may read.

The policies themselves are in `scheduler/policies`. The dispatcher owns the one `QueueView`, and
each replica's scheduler owns a `ReplicaView`. Everything else only reads them.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic

import msgspec

from scheduler.core.batch_size import BatchSize
from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.queueing.waiting_queue import RequestT, WaitingQueue
from scheduler.core.request import PriorityBand, Rank, ReplicaRequest, Request, State
from scheduler.core.settings import Settings

FOREVER = 1 << 30  # A number of steps or tokens that stands for no limit.

# Python reads a global several times as fast as a member of an enum.
_FRONT = PriorityBand.FRONT
_PROMOTED = PriorityBand.PROMOTED
_NORMAL = PriorityBand.NORMAL


class Policy:
    """A scheduling policy, which decides the order in which requests are served.

    A subclass needs only a `name`, a one-line description for users (`promise`) and a sort `key`.
    No policy can override the KV cache's size, the queue limits or the tenants' fair shares.
    """

    name: ClassVar[str]
    promise: ClassVar[str]  # One line for users, on what the policy guarantees and what it cannot.
    pauses: ClassVar[bool] = False  # It preempts a running request for one that ranks better.
    ages: ClassVar[bool] = False  # Its key is the arrival time less a head start.
    restarts: ClassVar[bool] = False  # A preempted request loses its answer, and starts again.
    evicts_by_age: ClassVar[bool] = False  # The prefix cache evicts the least recently used.
    waits_for_batch: ClassVar[bool] = False  # It leaves slots free until a whole batch can start.

    def key(self, request: Request, estimates: Estimates) -> float:
        """Returns a request's sort key within its priority band. The smallest is served first."""
        raise NotImplementedError

    def priority_band(self, request: Request) -> PriorityBand:
        """Returns whether a request has normal priority, or has been promoted by the policy.

        Promoted requests, such as those that have waited too long, sort first whatever their `key`.
        """
        return _PROMOTED if request.promoted else _NORMAL

    def admits(self, request: ReplicaRequest, view: ReplicaView) -> bool:
        """Returns whether the first waiting request, which fits in the KV cache, may start now."""
        return True

    def review(self, view: QueueView) -> Iterable[Request]:
        """Returns the waiting requests whose `promoted` flag the dispatcher should flip.

        A promoted request goes ahead of the rest, as when it has waited too long or nears a
        deadline.
        """
        return ()

    @property
    def promotes(self) -> bool:
        """Whether the policy has a `review` of its own."""
        return type(self).review is not Policy.review

    def overtaking_cutoff_s(self, request: Request, estimates: Estimates) -> float:
        """Returns the latest arrival time at which another request may still overtake `request`.

        When `request` needs a model that is not loaded, this bounds how long the loaded model may
        go on serving new arrivals. Infinity means no bound.
        """
        return request.arrival_s if request.promoted else math.inf

    def steady_steps(self, view: ReplicaView) -> int:
        """Returns how many decode steps a replica may run before it tries to start requests again.

        A policy overrides this if a request could become able to start before any other ends.
        """
        return FOREVER

    def wait_reason(self, request: Request, view: QueueView) -> str:
        """Returns a policy's own code for why a request waits, such as "aged", to show to users.

        With "", the wait is explained by the request's predicted amount of work instead.
        """
        return ""


@dataclass(slots=True)
class _View(Generic[RequestT]):
    """The queued and running requests, with the policy and the estimates that rank them."""

    settings: Settings
    policy: Policy
    estimates: Estimates
    queue: WaitingQueue[RequestT] = field(default_factory=WaitingQueue)
    running: dict[int, RequestT] = field(default_factory=dict)
    now: float = 0.0
    draining: bool = False  # No more requests will arrive.
    held: bool = False  # The operator lets no request start.

    def estimates_of(self, model: str) -> Estimates:
        return self.estimates

    def rank_of(self, request: Request) -> Rank:
        """Returns the sort key by which a request would be queued now, without storing it."""
        band = _FRONT if request.at_front else self.policy.priority_band(request)
        return band, self.policy.key(request, self.estimates_of(request.model)), request.id

    def update_rank(self, request: Request) -> None:
        """Recomputes and stores a request's sort key. The request must not be in the queue."""
        request.rank = self.rank_of(request)

    def update_ranks(self, requests: Iterable[Request], model: str = "") -> None:
        """Does `update_rank` for a batch of one model's requests."""
        policy = self.policy
        estimates = self.estimates_of(model)
        for request in requests:
            band = _FRONT if request.at_front else policy.priority_band(request)
            request.rank = band, policy.key(request, estimates), request.id


@dataclass(slots=True)
class QueueView(_View[Request]):
    """What a policy sees at the dispatcher: every request, for every model and replica."""

    # The field `estimates` holds those of the first model.
    estimates_by_model: dict[str, Estimates] = field(default_factory=dict)
    replicas: int = 1  # How many replicas take requests.

    def estimates_of(self, model: str) -> Estimates:
        return self.estimates_by_model.get(model, self.estimates)

    def at(self, now: float) -> QueueView:
        """Returns a copy of this view with its clock set to `now`."""
        return replace(self, now=now)

    def for_model(self, model: str, slots: int, replicas: int = 0) -> QueueView:
        """Returns a view of one model's requests, with `slots` as each replica's batch size.

        `replicas` is how many of them serve the model, if not all do. Otherwise, if the queue is
        not split by model, the result is this view, unchanged.
        """
        if not (replicas or self.queue.is_split_by_model):
            return self
        return replace(
            self,
            settings=msgspec.structs.replace(self.settings, slots=slots),
            estimates=self.estimates_of(model),
            queue=self.queue.for_model(model),
            replicas=replicas or self.replicas,
            running={id: request for id, request in self.running.items() if request.model == model},
        )

    def enqueue(self, request: Request) -> None:
        """Ranks a request, and adds it to the queue."""
        self.update_rank(request)
        self.queue.add(request, self.estimates_of(request.model).size_s(request))

    def rerank(self, estimates_by_model: dict[str, Estimates]) -> None:
        """Stores each model's new speed and traffic statistics, and sorts the whole queue again."""
        waiting = self.queue.clear()
        self.estimates_by_model = estimates_by_model
        self.estimates = next(iter(estimates_by_model.values()))
        self.queue.shares.set_slack(self.estimates.slack_s)
        if len(estimates_by_model) > 1:
            self.queue.split_by_model()
        for request in waiting:
            self.enqueue(request)


@dataclass(slots=True, kw_only=True)
class ReplicaView(_View[ReplicaRequest]):
    """What a policy sees on a replica: one model's waiting and running requests, and KV cache."""

    kv_cache: KVCacheManager
    # The requests that were preempted after their first token.
    stalled: dict[int, ReplicaRequest] = field(default_factory=dict)
    awaiting_disk: Collection[ReplicaRequest] = ()  # These may not start until a read has ended.
    shares_device: bool = False  # Another model has work on the same device.
    batch_size: BatchSize | None = None  # The dispatcher's last choice, under `--slots auto`.

    @property
    def slots(self) -> int:
        """How many requests may run at once now."""
        return self.batch_size.slots if self.batch_size else self.settings.slots

    @property
    def batch_rows(self) -> int:
        """How many requests share each step when the batch is full."""
        return max(1, len(self.running)) if self.settings.auto_slots else self.settings.slots

    def enqueue(self, request: ReplicaRequest) -> None:
        """Ranks a request, and adds it to the queue.

        With several replicas, the dispatcher may send a request early, on standby, so that the
        replica does not evict its cached prefix. It starts only once the dispatcher clears
        `standby`. A preempted request ignores the flag.
        """
        self.update_rank(request)
        standby = request.standby and request.state is State.WAITING
        is_apart = standby or request in self.awaiting_disk
        self.queue.add(request, self.estimates.size_s(request), is_apart)
