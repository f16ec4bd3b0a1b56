"""The dispatcher: it admits, keeps the shares, ranks the one queue, and feeds the replicas.

It alone says that a request has ended. Whatever a replica says of one afterwards is ignored.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.dispatch import admission
from scheduler.core.dispatch.expiries import Expiries
from scheduler.core.dispatch.queue_timeouts import OversizedRequests
from scheduler.core.estimate.length_calibration import LengthCalibration
from scheduler.core.estimate.request_work import Estimates
from scheduler.core.eta.queue_positions import Forecasts
from scheduler.core.eta.start_time import reliable_seats
from scheduler.core.kvcache.reuse_prediction import FIRST_TURN
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.messages import (
    AbortRequest,
    Command,
    SchedulerStats,
    SetFairShares,
    SetReuseForecast,
)
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.replicas.model_instance import LoadedModelInfo, ModelInstance
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Account, Request, RequestSpec, State
from scheduler.core.routing.conversations import ConversationTracker, PromptFingerprint
from scheduler.core.routing.router import Router
from scheduler.core.settings import ModelSettings, Settings
from scheduler.core.step_plan import KVLayout

_LONG_QUEUE = 256
_MOST_LOSSES = 2  # one that outlives so many replicas may be what ends them
_STANDINGS_S = 0.25  # with several replicas, each hears of the shares at least so often


class Dispatcher:
    """Tell it what has happened, then call `decide` and deliver the orders, each in its order."""

    def __init__(self, settings: Settings, policy: Policy, cost: CostModel) -> None:
        self.requests: dict[int, Request] = {}
        self.roster = roster = ReplicaTable(settings, cost)
        self.seats = roster.seats
        self._orders = roster.orders
        self._events = roster.events
        self._dial = settings.dial
        estimates = roster.estimates(self._dial)
        self.view = QueueView(settings, policy, next(iter(estimates.values())))
        self._forecasts = Forecasts()
        self._calibration = LengthCalibration()
        self._lineage = ConversationTracker()
        self._usher = Router(roster, self._lineage)
        self._endings: dict[int, tuple[ev.Outcome, str]] = {}  # that a replica has been told of
        self._expiries = Expiries()
        self._stranded = OversizedRequests()
        self._shares_moved = self._estimates_due = False
        self._untold, self._told_s = set[str](), -math.inf  # the seats with old standings
        self._steps_since_sort = 0
        self._adopt([])

    @property
    def running(self) -> Mapping[int, Request]:
        return self.view.running

    @property
    def queue_length(self) -> int:
        return len(self.view.queue)

    @property
    def waiting_count(self) -> int:
        return len(self.requests) - len(self.view.running)

    def held_request_ids(self) -> list[int]:
        return list(self.view.queue.held)

    def waiting_in_order(self) -> Iterator[Request]:
        return self.view.queue.in_order()

    def has_backlog(self) -> bool:
        usable = (each for each in self.seats.values() if each.generates_now and not each.obstacle)
        return len(self.view.queue) > sum(instance.free_slots for instance in usable)

    def has_work(self, model: str) -> bool:
        is_running = any(instance.running for instance in self.roster.of(model))
        return is_running or bool(self.view.queue.for_model(model))

    def in_flight_by_account(self) -> Counter[Account]:
        return self.view.queue.shares.in_flight.copy()

    @property
    def settings(self) -> Settings:
        return self.view.settings

    @property
    def policy(self) -> Policy:
        return self.view.policy

    @property
    def draining(self) -> bool:
        return self.view.draining

    @property
    def held(self) -> bool:
        return self.view.held

    @property
    def estimates(self) -> Estimates:
        return self.view.estimates

    @property
    def models(self) -> Mapping[str, ModelSettings]:
        return self.roster.terms

    def cost_of(self, model: str) -> CostModel:
        return self.roster.costs[model]

    @property
    def replica_names(self) -> Collection[str]:
        return self.roster.replicas.keys()

    def instances(self) -> list[ModelInstance]:
        return list(self.seats.values())

    def instances_of(self, model: str) -> list[ModelInstance]:
        return self.roster.of(model)

    def instances_on(self, replica: str) -> list[ModelInstance]:
        return self.roster.at(replica)

    def find_instance(self, name: str) -> ModelInstance | None:
        return self.seats.get(name)

    def load_failed(self, name: str, cause: str, now: float) -> None:
        self.roster.failed(self.seats[name], cause, now)

    def block_load(self, name: str, why: str, now: float) -> None:
        self.roster.block(self.seats[name], why, now)

    def load_model(self, model: str, now: float) -> None:
        self.roster.wish(model, True, now)

    def unload_model(self, model: str, now: float) -> None:
        self.roster.wish(model, False, now)

    def set_replica_draining(self, name: str, draining: bool) -> None:
        self.roster.drain(name, draining)

    def is_replica_draining(self, name: str) -> bool:
        return any(instance.draining for instance in self.roster.at(name))

    def is_replica_idle(self, name: str) -> bool:
        return not any(i.running or i.waiting or i.state == "loading" for i in self.roster.at(name))

    def take_events(self) -> list[ev.AnyEvent]:
        events = self._events.copy()
        self._events.clear()
        return events

    def add_replica(self, name: str, fittings: LoadedModelInfo, model: str | None = None) -> None:
        self.roster.add_replica(name, fittings, model, self.view.now)
        self._brief(self.roster.at(name))

    def lose_replica(
        self,
        name: str,
        reason: str,
        now: float,
        resumes: bool = False,
        silent_s: float = 0.0,
        generated: Callable[[int], int] | None = None,
    ) -> None:
        """What it had begun `resumes` elsewhere, as paused since it fell silent, or fails."""
        self.view.now = max(self.view.now, now)
        for instance in self.roster.at(name):
            for request in [*instance.running.values(), *instance.waiting.values()]:
                request.replicas_lost += (runs := request.state is State.RUNNING)
                begun = request.state is not State.WAITING
                if begun and generated is not None:
                    request.generated = generated(request.id)
                if begun and (not resumes or request.replicas_lost > _MOST_LOSSES):
                    self._close(replace(request.ended_event("failed", reason, now), replica=name))
                    continue
                if runs:
                    cost_s = instance.cost.prompt_s(request.computed)
                    self._follow(
                        request, instance, request.interrupted(name, cost_s, now - silent_s)
                    )
                self._take_back(request)
        self.roster.lose_replica(name)

    def model_loaded(self, name: str, fittings: LoadedModelInfo, took_s: float, now: float) -> None:
        """A seat's model has come into memory."""
        self.roster.loaded(self.seats[name], fittings, took_s, now)
        self._brief([self.seats[name]])

    def _brief(self, instances: list[ModelInstance]) -> None:
        self.roster.steer(self.view, instances)
        self.roster.tell(
            (instance.name for instance in instances),
            SetReuseForecast(self._lineage.returns.forecast),
        )
        self._shares_moved = True

    def submit(
        self,
        arrival: ev.Arrived,
        lengths: LengthDistribution,
        by: str,
        cached: int | PromptFingerprint = 0,
    ) -> ev.Ended | None:
        """Queue a request, or return its rejection. With `Clues`, a replica says what is cached."""
        view = self.view
        view.now = max(view.now, arrival.t)
        reusable = cached if isinstance(cached, int) else 0
        pace = FIRST_TURN
        if isinstance(cached, PromptFingerprint):
            arrival, pace = self._lineage.trace(arrival, cached)
        model = arrival.model if view.settings.models else ""
        share = self.roster.sizes.draft_savings.token_share(arrival, model)
        request = Request.from_spec(
            RequestSpec.from_arrival(arrival, view.settings, reusable, pace, share), lengths
        )
        self._events.append(arrival)
        if refusal := self._refusal(request):
            self._lineage.end(refusal)
            self._events.append(refusal)
            return refusal
        self.requests[request.id] = request
        self._expect(request, lengths, by)
        self._forecasts.of(request).arrived(request)
        for instance in self.roster.of(request.model):
            instance.arrivals.append(arrival.t)
        view.queue.shares.add_request(request, view.queue.by_account)
        view.queue.shares.charge(request, arrival.prepared_s)
        view.enqueue(request)
        self._usher.due = self._shares_moved = True
        if isinstance(cached, PromptFingerprint):
            self._usher.welcome(request)
        self._expiries.add([request], view.settings)
        return None

    def record_rejection(self, arrival: ev.Arrived, reason: str) -> None:
        """Count a request that was turned away before it reached the queue."""
        ended = ev.Ended(t=arrival.t, id=arrival.id, outcome="rejected", reason=reason)
        self._events += [arrival, ended]

    def set_prediction(self, id: int, lengths: LengthDistribution, by: str, now: float) -> None:
        if (request := self.requests.get(id)) is not None:
            self.view.now = now
            self._expect(request, lengths, by)
            self._forecasts.of(request).withdraw(request)
            self._amend(request)

    def end_request(
        self, id: int, outcome: ev.Outcome, reason: str, now: float, retry_after_s: float = 0.0
    ) -> None:
        """One that has begun ends once its replica has said how far it got."""
        if (request := self.requests.get(id)) is not None:
            if request.replica:
                self._orders[request.replica].append(AbortRequest(id, outcome, reason))
                self._endings.setdefault(id, (outcome, reason))
            if request.state is State.WAITING or not request.replica:
                ended = request.ended_event(outcome, reason, now)
                self._close(replace(ended, retry_after_s=retry_after_s))

    def move_to_front(self, id: int) -> None:
        if (request := self.requests.get(id)) is not None:
            request.at_front = True
            self._amend(request)

    def set_controls(self, policy: Policy, dial: float, held: bool, draining: bool) -> None:
        """Take the operator's controls. The queue is in its new order when this returns."""
        view = self.view
        view.held = held
        view.draining = draining
        if policy is not view.policy or dial != self._dial:
            waiting = view.queue.clear()
            for request in self.requests.values():
                request.promoted &= policy is view.policy
                self._forecasts.of(request).withdraw(request)
            view.policy = policy
            self._dial = dial
            self._adopt(waiting)
        self.roster.steer(self.view)

    def hold_tenants(self, tenants: Iterable[str]) -> None:
        """Nothing of these tenants' begins, and those held before are released."""
        queue = self.view.queue
        if (tenants := frozenset(tenants)) != frozenset(queue.held_tenants):
            parked = {request.account: request for request in queue.held.values()}
            waiting = list(queue.by_account)
            requests = queue.clear()
            queue.held_tenants = tenants
            for request in parked.values():  # time held earns no credit
                queue.shares.catch_up(request.account, waiting)
            self._adopt(requests, self.view.estimates_by_model)
            self._shares_moved = True
            self.roster.steer(self.view)

    def configure(self, configured: ev.Configured) -> None:
        """New limits, classes and weights. They hold for the requests in flight too."""
        models = self.view.settings.models
        settings = configured.settings
        self.view.settings = settings
        if settings.models != models:
            self.roster.follow(settings, configured.t)
            self._adopt(self.view.queue.clear())
        grants = {Account(g.tenant, g.service_class): g for g in configured.grants}
        for request in self.requests.values():
            if grant := grants.get(request.account.key_account):
                weight = grant.weight * settings.service_class(grant.service_class).weight
                if (weight, grant.crowd) != (request.weight, request.max_people):
                    request.weight = weight
                    request.max_people = grant.crowd
                    self._amend(request)
        self._expiries = Expiries()
        self._expiries.add(self.requests.values(), settings)
        self._events.append(configured)
        self.roster.steer(self.view)

    def set_cost(self, replica: str, model: str, cost: CostModel) -> None:
        self.roster.set_cost(replica, model, cost)
        self._estimates_due = True

    def queue_positions(
        self, now: float, most: int | None, quoted: bool
    ) -> tuple[ev.QueuePosition, ...]:
        """Unless the ranges are `quoted`, to be judged when they start, it changes nothing."""
        return self._forecasts.places(self.view.at(now), self.roster, most, quoted)

    @property
    def next_decision_s(self) -> float:
        """When `decide` must be called, even if nothing has happened."""
        return min(self._expiries.next_s, self.roster.next_review_s(self.view))

    def apply_stats(self, name: str, tally: SchedulerStats) -> None:
        if (instance := self.seats.get(name)) is None:
            return
        instance.free_cells = tally.free_cells
        instance.obstacle = tally.obstacle
        self._steps_since_sort += tally.steps
        view = self.view
        for id, computed, generated, work_s, saved in tally.progress:
            if (request := self.requests.get(id)) is not None:
                request.computed = computed
                request.generated = generated
                request.draft_savings = saved
                if computed > request.max_computed:
                    request.max_computed = computed
                    instance.has_served = True
                view.queue.shares.charge(request, work_s)
        shared = bool(tally.progress) and len(view.queue.shares.in_flight) > 1
        self._usher.heard_from(instance, reorders=shared and len(view.queue.by_account) > 1)
        self._shares_moved |= shared and len(self.seats) > 1
        for event in tally.events:
            if (request := self.requests.get(event.id)) is not None:
                self._follow(request, instance, event)
        for id, price in tally.cache_matches.items():
            if (request := self.requests.get(id)) is not None and id not in view.running:
                request.set_cached(*price)
                self._lineage.priced(request, instance)
                self._requeue(request)
        for id in tally.returned:
            if (request := self.requests.get(id)) is not None:
                self._take_back(request, tally.kv_layouts.get(id))

    def decide(self, now: float) -> dict[str, list[Command]]:
        """The orders for each replica."""
        view = self.view
        view.now = now
        for request in self._expiries.due(now):
            retry_s = now - request.arrival_s if self._can_foresee(request) else 0.0
            self.end_request(request.id, "timed_out", "queue_timeout", now, retry_s)
        if self.roster.changed:
            view.replicas = self.roster.breadth
            self._estimates_due |= view.replicas != view.estimates.replicas
            self._stranded.follow(self.roster, now)
        for request, why in self._stranded.due(self.requests.values(), now):
            self.end_request(request.id, "failed", why, now)
        self._refresh_estimates()
        if (outlook := self._lineage.returns.refit_if_due(now)) is not None:
            self.roster.tell(self.seats, SetReuseForecast(outlook))
        for request in list(view.policy.review(view)):
            view.queue.remove(request)
            request.promoted = not request.promoted
            view.enqueue(request)
            self._amend(request)
        for model in self.roster.review(view):
            for request in [r for r in self.requests.values() if r.model == model]:
                self.end_request(request.id, "failed", "model", now)
        self._usher.resize(view)
        self._usher.place(view)
        self._tell_standings()
        orders = dict(self._orders)
        self._orders.clear()
        return orders

    def _tell_standings(self) -> None:
        if self._shares_moved:
            self._untold = set(self.seats)
            self._shares_moved = False
        now = self.view.now
        shares = self.view.queue.shares
        told = self._untold
        if len(self.roster.replicas) > 1 and now < self._told_s + _STANDINGS_S:
            told = told & self._orders.keys()
        else:
            self._told_s = now
        if told:
            self.roster.tell(sorted(told), SetFairShares(shares.usage_of(shares.in_flight)))
            self._untold = self._untold - told

    def _follow(
        self,
        request: Request,
        instance: ModelInstance,
        event: ev.Started | ev.Prefilled | ev.Paused | ev.Ended,
    ) -> None:
        view = self.view
        if isinstance(event, ev.Ended):
            self._close(event)
            return
        if isinstance(event, ev.Started):
            view.queue.remove(request)
            view.running[request.id] = request
            self._usher.started(request, instance)
            instance.last_used_s = event.t
            if request.state is State.WAITING:
                request.cache_hit_tokens = request.cached_tokens = event.cached_tokens
                event, request.recomputed_tokens = self._lineage.explain(event)
            request.offloaded_tokens = 0
            request.prefilling = not event.decoding
            request.set_state(State.RUNNING, event.t)
            event = replace(event, range_held=self._forecasts.of(request).started(request, event.t))
        elif isinstance(event, ev.Paused):
            self._usher.paused(view.running.pop(request.id), instance)
            request.set_state(State.PAUSED, event.t)
            request.generated = event.generated
            if event.reason == "swap":
                instance.restore_s += event.cost_s
            view.enqueue(request)
        else:
            request.prefilling = False
        self._usher.due |= not isinstance(event, ev.Prefilled)
        self._events.append(event)

    def _close(self, ended: ev.Ended) -> None:
        view = self.view
        request = self.requests.pop(ended.id)
        if view.running.pop(request.id, None) is None:
            view.queue.remove(request)
            self.roster.withdraw(request.replica, request.id)
        else:
            self.seats[request.replica].last_used_s = ended.t
        self._usher.forget(request)
        request.set_state(State.ENDED, ended.t)
        view.queue.shares.remove_request(request)
        self._shares_moved |= request.account not in view.queue.shares.in_flight
        self._endings.pop(request.id, None)
        self._forecasts.of(request).withdraw(request)
        self._calibration.record_answer(request.id, ended)
        self._lineage.end(ended)
        if ended.outcome == "completed":
            (sizes := self.roster.sizes).add(request)
            self._estimates_due |= sizes.completed % min(64, 1 + sizes.completed // 8) == 0
        self._events.append(ended)

    def _take_back(self, request: Request, luggage: KVLayout | None = None) -> None:
        if ending := self._endings.get(request.id):
            self._close(request.ended_event(*ending, self.view.now))
        elif request.state is State.WAITING and len(self.roster.replicas) == 1:
            self._usher.forget(request)  # its price still holds
        else:
            self.view.queue.remove(request)
            self._usher.take_back(request, luggage)
            self.view.enqueue(request)

    def _refusal(self, request: Request) -> ev.Ended | None:
        view = self.view
        instances = list(self.seats.values())
        terms = self.roster.terms.get(request.model)
        if view.draining or terms is None or request.prompt_tokens > terms.kv_tokens:
            reason = "draining" if view.draining else "context" if terms else "unlisted"
            return request.ended_event("rejected", reason, view.now)
        if admission.is_at_a_limit(view):  # In a burst, the width was chosen for far fewer.
            self._usher.resize(view)
        made_room = False
        while limit := admission.limit_met(request, view, instances):
            loser = admission.gives_up_its_place(request, view, limit)
            if loser is None and made_room:
                break
            retry_s = self._retry_after_s(loser or request)
            if loser is None:
                return replace(
                    request.ended_event("rejected", limit, view.now), retry_after_s=retry_s
                )
            self.end_request(loser.id, "rejected", limit, view.now, retry_s)
            made_room = True
            if limit == "queue_full":
                break
        return None

    def _can_foresee(self, request: Request) -> bool:
        """Whether a time can be told for its start."""
        instances = reliable_seats(self.roster.of(request.model), self.view)
        return bool(instances) and not self.view.queue.is_held(request)

    def _retry_after_s(self, request: Request) -> float:
        """Returns the time until the queue has room for it, or zero if none can be told."""
        if not self._can_foresee(request):
            return 0.0
        own = self.view.for_model(request.model, self.roster.terms[request.model].slots)
        return self._forecasts.of(request).next_start_s(own) + admission.excess_s(self.view)

    def _expect(self, request: Request, lengths: LengthDistribution, by: str) -> None:
        lengths = self._calibration.correct(request.id, lengths, by, request.model)
        lengths = lengths.capped(request.max_tokens)
        request.predicted_length = lengths
        now = self.view.now
        self._events.append(
            ev.Predicted(t=now, id=request.id, survival=lengths.survival, cap=lengths.cap, by=by)
        )

    def _requeue(self, request: Request) -> None:
        if request.state is not State.RUNNING:
            self.view.queue.remove(request)
            self.view.enqueue(request)
            self._usher.due = True

    def _amend(self, request: Request) -> None:
        self._requeue(request)
        self._usher.amend(request)

    def _adopt(self, waiting: list[Request], estimates: dict[str, Estimates] | None = None) -> None:
        view = self.view
        view.estimates_by_model = estimates or self.roster.estimates(self._dial)
        view.estimates = next(iter(view.estimates_by_model.values()))
        view.queue.shares.slack_s = view.estimates.slack_s
        view.queue.split |= len(view.estimates_by_model) > 1
        for request in waiting:
            view.enqueue(request)
        self._steps_since_sort = 0
        self._usher.due = True

    def _refresh_estimates(self) -> None:
        view = self.view
        # Sorting costs by the length of the queue, so a long one is sorted that much less often.
        rest = max(len(view.queue) // 16, 2 * (len(view.queue) - _LONG_QUEUE))
        if self._estimates_due and self._steps_since_sort >= rest:
            self._estimates_due = False
            estimates = self.roster.estimates(self._dial)
            if not all(new.is_close_to(view.estimates_of(name)) for name, new in estimates.items()):
                self._adopt(view.queue.clear(), estimates)
                self.roster.steer(self.view)
