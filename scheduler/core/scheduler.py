"""The scheduler: requests and results go in, plans and events come out."""

from __future__ import annotations

import math
from array import array
from collections import deque
from typing import Literal

from scheduler.core import room
from scheduler.core.batching import fill_step
from scheduler.core.cost import CostModel
from scheduler.core.estimates import SizeHistory
from scheduler.core.events import (
    AnyEvent,
    Arrived,
    Ended,
    Outcome,
    Paused,
    Place,
    Predicted,
    Prefilled,
    Started,
)
from scheduler.core.forecast import Forecaster
from scheduler.core.lengths import Lengths, tokens_to_next_edge
from scheduler.core.plan import Plan, StepResult
from scheduler.core.policy import FOREVER, Policy, View
from scheduler.core.pool import KvPool
from scheduler.core.request import Request, State, Tier
from scheduler.core.settings import Settings

_SLACK_SIZES = 2.0
_MIN_RERANK_STEPS = 8
_SHARE_REVIEW_STEPS = 16
_REPRICED = 16
_LONG_QUEUE = 256


class Scheduler:
    """Call `plan`, have a backend execute it, and `apply` the result. Other calls go between."""

    def __init__(self, settings: Settings, policy: Policy, cost: CostModel) -> None:
        self.policy = policy
        self.dial = settings.dial
        self.cost = cost
        self.requests: dict[int, Request] = {}
        self._sizes = SizeHistory()
        estimates = self._sizes.estimate(cost, settings.slots, self.dial)
        self.view = View(settings, estimates, KvPool(settings))
        self.view.queue.slack_s = _SLACK_SIZES * estimates.mean_size_s
        self._forecaster = Forecaster()
        self._events: list[AnyEvent] = []
        self._expiries: deque[tuple[float, int]] = deque()
        self._steady_steps = 0  # until who runs is decided again
        self._estimates_due = False
        self._steps_since_sort = 0

    def take_events(self) -> list[AnyEvent]:
        events, self._events = self._events, []
        return events

    def submit(
        self,
        arrival: Arrived,
        lengths: Lengths,
        by: str,
        *,
        token_ids: array[int] | None = None,
        cache_scope: str = "",
        reusable: int = 0,
    ) -> Ended | None:
        """Queue a request, or return its rejection.

        `reusable` stands in for `token_ids` in a simulation.
        """
        view = self.view
        view.now = max(view.now, arrival.t)
        request = Request.of(arrival, lengths)
        service_class = view.settings.class_of(arrival.service_class)
        request.weight = arrival.weight * service_class.weight
        request.due_s = arrival.t + service_class.first_token_s
        request.token_ids, request.cache_scope, request.reusable = token_ids, cache_scope, reusable
        self._events.append(arrival)
        if refusal := self._refusal(request):
            self._events.append(refusal)
            return refusal
        self.requests[request.id] = request
        self._announce(request, by)
        self._forecaster.arrived(request)
        view.queue.join(request.account, view.running.values())
        self._enqueue(request, reprice=True)
        if view.settings.queue_timeout_s is not None:
            self._expiries.append((arrival.t + view.settings.queue_timeout_s, request.id))
        return None

    def refuse(self, arrival: Arrived, reason: str) -> None:
        """Count a request that a limit outside the scheduler turned away."""
        self._events += [
            arrival,
            Ended(t=arrival.t, id=arrival.id, outcome="rejected", reason=reason),
        ]

    def predict(self, id: int, lengths: Lengths, by: str, now: float) -> None:
        if (request := self.requests.get(id)) is not None:
            self.view.now = now
            request.lengths = lengths.capped(request.max_tokens)
            self._announce(request, by)
            self._forecaster.withdraw(request)
            self._rerank(request)

    def end(self, id: int, outcome: Outcome, reason: str, now: float) -> None:
        """End a request and release all that it holds. An ended one is left as it is."""
        if (request := self.requests.pop(id, None)) is None:
            return
        view = self.view
        if view.running.pop(id, None) is None:
            view.queue.remove(request)
        request.move(State.ENDED, now)
        if outcome == "completed":
            view.pool.retire(request)
            self._sizes.add(request)
            self._estimates_due |= self._sizes.seen % min(64, 1 + self._sizes.seen // 8) == 0
        else:
            view.pool.drop(request)
        self._forecaster.withdraw(request)
        self._steady_steps = 0
        self._events.append(
            Ended(t=now, id=id, outcome=outcome, reason=reason, output_tokens=request.generated)
        )

    def move_to_front(self, id: int) -> None:
        if (request := self.requests.get(id)) is not None:
            request.front = True
            self._rerank(request)

    def steer(self, policy: Policy, dial: float, held: bool, draining: bool) -> None:
        """Take the operator's controls. The queue is in its new order when this returns."""
        view = self.view
        view.held, view.draining = held, draining
        self._steady_steps = 0
        if policy is not self.policy or dial != self.dial:
            waiting = view.queue.clear()
            if policy is not self.policy:
                for request in self.requests.values():
                    request.promoted = False
            self.policy, self.dial = policy, dial
            view.estimates = self._sizes.estimate(self.cost, view.settings.slots, dial)
            for request in waiting:
                self._forecaster.withdraw(request)
                self._enqueue(request)

    def set_cost(self, cost: CostModel) -> None:
        self.cost = cost
        self._estimates_due = True

    def forecast(self, now: float, most: int | None = None) -> tuple[Place, ...]:
        self.view.now = now
        self._review()
        return self._forecaster.places(self.view, self.policy, most)

    @property
    def next_expiry_s(self) -> float:
        return self._expiries[0][0] if self._expiries else math.inf

    def plan(self, now: float) -> Plan:
        view = self.view
        view.now = now
        self._expire()
        self._grow()
        if self._steady_steps <= 0 or not view.running:
            self._refresh_estimates()
            self._decide()
        feeds, work = fill_step(view, self.cost)
        steps = 1
        if feeds and not work.prefill:
            to_cap = min(r.max_tokens - r.generated for r in view.running.values())
            steps = min(self._steady_steps, to_cap, view.pool.free // len(feeds) + 1)
        return Plan(view.pool.take_ops(), feeds, work, steps)

    def apply(self, plan: Plan, result: StepResult, now: float) -> None:
        view = self.view
        view.now = now
        self._steady_steps -= result.steps
        self._steps_since_sort += result.steps
        view.pool.shortest_prefixes = result.shortest_prefixes
        for id, why in result.failed.items():
            self.end(id, "failed", why, now)
        for id in result.lost:
            if (request := self.requests.get(id)) is not None:
                self._lose(request)
        for feed in plan.feeds:
            request = view.running.get(feed.id)
            if request is None or feed.id in result.lost:
                continue
            if request.prefilling:
                view.queue.charge(request, self.cost.prompt_s(feed.tokens, feed.start))
            request.computed += feed.tokens * result.steps
            if feed.samples:
                self._advance(request, result)

    def _advance(self, request: Request, result: StepResult) -> None:
        view = self.view
        if request.prefilling:
            request.prefilling = False
            self._steady_steps = 0
            self._events.append(Prefilled(t=view.now, id=request.id))
        request.generated += result.steps
        view.queue.charge(request, view.estimates.token_s * result.steps)
        if result.steps > 1:
            view.pool.hold(request, request.computed)
        if request.token_ids is not None:
            request.token_ids.extend(result.outputs[request.id])
        if request.id in result.finished or request.generated >= request.max_tokens:
            self.end(request.id, "completed", result.finished.get(request.id, "length"), view.now)

    def _lose(self, request: Request) -> None:
        """Its cells did not come back, so it is queued to compute them again."""
        if request.state is State.RUNNING:
            self._pause(request, "lost", keep=False)
        else:
            self.view.pool.drop(request)
            request.prefilling = True
            self._rerank(request)

    def _refusal(self, request: Request) -> Ended | None:
        view, settings = self.view, self.view.settings
        queued = len(self.requests) - settings.slots
        excess_s = view.queue.work_s - (settings.max_queued_work_s or math.inf)
        if request.prompt_tokens > settings.kv_tokens:
            reason, retry_s = "context", 0.0
        elif view.draining:
            reason, retry_s = "draining", 0.0
        elif settings.max_queue is not None and queued >= settings.max_queue:
            reason, retry_s = "queue_full", self._forecaster.next_start_s(view)
        elif queued >= 0 and excess_s > 0:
            reason, retry_s = "work_limit", self._forecaster.next_start_s(view) + excess_s
        else:
            return None
        return Ended(
            t=view.now, id=request.id, outcome="rejected", reason=reason, retry_after_s=retry_s
        )

    def _announce(self, request: Request, by: str) -> None:
        survival, cap = request.lengths.survival, request.lengths.cap
        self._events.append(
            Predicted(t=self.view.now, id=request.id, survival=survival, cap=cap, by=by)
        )

    def _rank(self, request: Request) -> None:
        tier = Tier.FRONT if request.front else self.policy.tier(request)
        request.rank = (tier, self.policy.key(request, self.view.estimates), request.id)

    def _enqueue(self, request: Request, reprice: bool = False) -> None:
        view = self.view
        if reprice and request.token_ids is not None:
            request.reusable = view.pool.best_prefix(request, view.running.values())[1]
        self._rank(request)
        view.queue.add(request, view.estimates.size_s(request))
        self._steady_steps = 0

    def _rerank(self, request: Request) -> None:
        self._steady_steps = 0
        if request.state is not State.RUNNING:
            self.view.queue.remove(request)
            self._enqueue(request)

    def _refresh_estimates(self) -> None:
        view = self.view
        # Sorting costs by the length of the queue, so a long one is sorted that much less often.
        rest = max(len(view.queue) // 16, 2 * (len(view.queue) - _LONG_QUEUE))
        if not self._estimates_due or self._steps_since_sort < rest:
            return
        self._estimates_due = False
        estimates = self._sizes.estimate(self.cost, view.settings.slots, self.dial)
        if not estimates.near(view.estimates):
            view.estimates = estimates
            view.queue.slack_s = _SLACK_SIZES * estimates.mean_size_s
            self._steps_since_sort = 0
            for request in view.queue.clear():
                self._enqueue(request)

    def _expire(self) -> None:
        while self._expiries:
            due_s, id = self._expiries[0]
            request = self.requests.get(id)
            if request is not None and request.state is State.WAITING:
                if due_s > self.view.now:
                    return
                self.end(id, "timed_out", "queue_timeout", self.view.now)
            self._expiries.popleft()

    def _grow(self) -> None:
        """Give each running request the cell for its next token, pausing the worst to find it."""
        view = self.view
        while view.pool.available < sum(not r.prefilling for r in view.running.values()):
            for request in view.running.values():
                self._rank(request)
            self._pause(room.worst_first(view)[0], "memory")
        for request in view.running.values():
            view.pool.hold(request, request.tokens)

    def _review(self) -> None:
        for request in list(self.policy.review(self.view)):
            self.view.queue.remove(request)
            request.promoted = not request.promoted
            self._enqueue(request)

    def _decide(self) -> None:
        view, policy = self.view, self.policy
        self._review()
        for request in view.running.values():
            if view.queue or request.prefilling:
                self._rank(request)
        started: set[int] = set()
        while not view.held and (head := view.queue.head()) and policy.admits(head, view):
            if self._prefix_is_gone(head):
                continue
            if not room.fits(head, view, []):
                victims = room.displaced_by(head, view, started) if policy.pauses else None
                if victims is None:
                    break
                for victim in victims:
                    self._pause(victim, "policy")
            self._start(head)
            started.add(head.id)
        self._steady_steps = self._steps_until_review() if view.queue else FOREVER

    def _prefix_is_gone(self, request: Request) -> bool:
        """Rank a request again if the prefix that made it cheap was evicted while it waited."""
        view = self.view
        if request.token_ids is None or request.computed or request.reusable < _REPRICED:
            return False
        if view.pool.best_prefix(request, view.running.values())[1] >= request.reusable:
            return False
        view.queue.remove(request)
        self._enqueue(request, reprice=True)
        return True

    def _steps_until_review(self) -> int:
        view = self.view
        steps = self.policy.steady_steps(view)
        if self.policy.pauses:
            for request in view.running.values():
                edge = max(_MIN_RERANK_STEPS, tokens_to_next_edge(request.generated))
                shared = len(view.queue.lanes) > 1 or request.account not in view.queue.lanes
                steps = min(steps, edge, _SHARE_REVIEW_STEPS if shared else FOREVER)
        return steps

    def _start(self, request: Request) -> None:
        view = self.view
        view.queue.remove(request)
        first = request.state is State.WAITING
        view.pool.admit(request, view.running.values())
        request.move(State.RUNNING, view.now)
        view.running[request.id] = request
        self._events.append(
            Started(
                t=view.now,
                id=request.id,
                cached_tokens=request.computed if first else 0,
                decoding=not request.prefilling,
                range_held=self._forecaster.started(request, view.now),
            )
        )

    def _pause(self, request: Request, reason: str, keep: bool = True) -> None:
        view = self.view
        cost_s = room.pause_cost_s(request, view)
        kept: Literal["host", "recompute", "restart"] = "host"
        if keep and not self.policy.restarts and view.pool.can_save(request):
            view.pool.save(request)
        else:
            kept = "restart" if self.policy.restarts else "recompute"
            view.pool.drop(request)
            request.prefilling = True
            if self.policy.restarts:
                request.generated = 0
        del view.running[request.id]
        request.move(State.PAUSED, view.now)
        self._enqueue(request, reprice=kept != "host")
        self._events.append(
            Paused(
                t=view.now,
                id=request.id,
                reason=reason,
                kept=kept,
                generated=request.generated,
                cost_s=cost_s,
            )
        )
