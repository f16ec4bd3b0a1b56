"""Keeps the books on who holds each waiting request, and gives the orders that change that.

With several replicas, a request on *standby* only keeps its prefix where it is. It is *cleared*
to start when its turn has come and there is room, so that nothing is bound early.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from operator import attrgetter

from scheduler.core.messages import (
    AddRequest,
    MigrateRequest,
    ResumeState,
    RevokeRequest,
    SetBatchSize,
    UpdateRequest,
)
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request, State
from scheduler.core.routing.auto_batch_size import Widths
from scheduler.core.routing.conversations import ConversationTracker
from scheduler.core.routing.earliest_finish import can_send, soonest
from scheduler.core.routing.replica_backlog import Backlog
from scheduler.core.routing.single_replica import KEPT_WARM, WARM_TOKENS, candidates
from scheduler.core.step_plan import KVLayout

_REPLANNED_S = 0.25  # when nothing but progress has been heard of
_PUT_OFF_S = 1.0
_STUCK_CONVERSATIONS = 65536
_ID = attrgetter("id")


class Router:
    def __init__(self, roster: ReplicaTable, lineage: ConversationTracker) -> None:
        self.due = False  # the queue or a replica's room has changed
        self._roster = roster
        self._lineage = lineage
        self._seats = roster.seats
        self._orders = roster.orders
        self._newcomers: dict[int, Request] = {}  # to be offered, whatever their rank
        self._homeless: dict[int, Request] = {}  # begun, and held by none
        self._bound: dict[Request, ModelInstance] = {}  # the recalled that a place is kept for
        self._luggage: dict[int, tuple[str, KVLayout]] = {}  # with its stamp
        self._cleared_s: dict[int, float] = {}
        self._backlogs: dict[ModelInstance, Backlog] = {}
        self._widths = Widths()
        self._placed_s = -math.inf
        self._stale = False
        self._turns = Counter[str]()
        self._stuck = OrderedDict[int, ModelInstance]()

    def welcome(self, request: Request) -> None:
        self._newcomers[request.id] = request

    def heard_from(self, instance: ModelInstance, reorders: bool) -> None:
        """Progress `reorders` a queue of several accounts."""
        self._stale |= self._backlogs.pop(instance, None) is not None or reorders
        self.due |= reorders and len(self._roster.replicas) == 1

    def started(self, request: Request, instance: ModelInstance) -> None:
        instance.running[request.id] = instance.waiting.pop(request.id)
        self._unbind(request, instance)
        self._lineage.settle(request, instance)

    def paused(self, request: Request, instance: ModelInstance) -> None:
        instance.waiting[request.id] = instance.running.pop(request.id)

    def amend(self, request: Request) -> None:
        if (instance := self._seats.get(request.replica)) is not None:
            self._orders[instance.name].append(
                UpdateRequest.from_request(request, request.id in instance.standby)
            )

    def take_back(self, request: Request, luggage: KVLayout | None = None) -> None:
        """Its replica no longer has it. It must not be in the queue, since its price may change."""
        bound = self._bound.get(request)
        source = self._seats[request.replica]
        self.forget(request)
        if luggage is not None:
            self._luggage[request.id] = source.kv_format, luggage
        if request.state is State.PAUSED:
            self._homeless[request.id] = request
        request.set_cached(request.spec.cached_tokens * (request.state is State.WAITING), 0)
        if bound and self._seats.get(bound.name) is bound and bound.accepts(request):
            self._offer(request, bound)

    def forget(self, request: Request) -> None:
        if (instance := self._seats.get(request.replica)) is not None:
            instance.waiting.pop(request.id, None)
            instance.running.pop(request.id, None)
            self._unbind(request, instance)
            self._backlogs.pop(instance, None)
        for books in (self._newcomers, self._homeless, self._luggage):
            books.pop(request.id, None)
        request.replica = ""
        self.due = True

    def _unbind(self, request: Request, instance: ModelInstance) -> None:
        instance.recalled.discard(request.id)
        instance.standby.discard(request.id)
        self._bound.pop(request, None)
        self._cleared_s.pop(request.id, None)

    def resize(self, view: QueueView) -> None:
        choosing = (s for s in self._seats.values() if s.settings.auto_slots and s.accepts_requests)
        for instances in group_by_model(choosing).values():
            for instance, width in self._widths.revise(view, instances):
                self.due |= width.slots > instance.slots
                instance.batch_size = width
                self._orders[instance.name].append(SetBatchSize(width))

    def place(self, view: QueueView) -> None:
        stale = self._stale and view.now >= self._placed_s + _REPLANNED_S
        if not (self.due or self._roster.changed or stale) or not self._seats:
            return
        if self._roster.changed:
            self._backlogs.clear()
        for model, every in group_by_model(self._seats.values()).items():
            for instance in every:
                self._recall_the_barred(instance, every)
            if not view.queue.for_model(model):
                continue
            instances = [instance for instance in every if instance.accepts_requests]
            newcomers = [r for r in self._newcomers.values() if r.model == model]
            homeless = [r for r in self._homeless.values() if r.model == model]
            if len(instances) == 1:
                self._place_alone(view, instances[0], newcomers + homeless)
            elif instances and view.settings.placement == "soonest":
                self._place_soonest(
                    view.for_model(model, instances[0].slots), instances, newcomers, homeless
                )
            elif instances:
                self._place_at_once(view.for_model(model, instances[0].slots), instances)
        self._newcomers.clear()
        self._placed_s = view.now
        self._stale = False
        self.due = self._roster.changed = False

    def _recall_the_barred(self, instance: ModelInstance, every: list[ModelInstance]) -> None:
        if not instance.waiting or (
            instance.accepts_requests and instance.arrival_cutoff_s == math.inf
        ):
            return
        others = [
            one for one in every if one.accepts_requests or (instance.draining and not one.draining)
        ]
        for request in instance.waiting.values():
            if request.state is State.WAITING and (
                instance.draining or not instance.is_eligible(request)
            ):
                self._recall(request)
            elif not instance.accepts_requests and (
                takers := [one for one in others if one.is_eligible(request)]
            ):
                self._recall(request, any(can_send(request, instance, one) for one in takers))

    def _place_alone(
        self, view: QueueView, instance: ModelInstance, newcomers: list[Request]
    ) -> None:
        offers, recalls = candidates(view.queue.for_model(instance.model), instance, newcomers)
        for request in recalls:
            self._recall(request)
        for id in sorted(instance.standby):
            self._set_standby(instance.waiting[id], False)
        for request in offers:
            self._offer(request, instance)

    def _place_soonest(
        self,
        view: QueueView,
        instances: Sequence[ModelInstance],
        newcomers: list[Request],
        homeless: list[Request],
    ) -> None:
        for instance in instances:
            if instance not in self._backlogs:
                self._backlogs[instance] = Backlog.of(instance, view)
        backlogs = {instance: self._backlogs[instance].copy() for instance in instances}
        for request, instance in self._bound.items():
            if own := backlogs.get(instance):
                own.add(request, own.opening(request.tokens), 0.0)

        def was_put_off(request: Request) -> bool:
            return view.now - self._cleared_s.get(request.id, math.inf) > _PUT_OFF_S

        spots = list(soonest(view, backlogs, self._lineage, homeless, was_put_off))
        cleared = {
            request.id for request, instance, _ in spots if request.replica in ("", instance.name)
        }
        for instance in instances:
            for id in sorted(
                instance.waiting.keys() - instance.standby - instance.recalled - cleared
            ):
                self._set_standby(instance.waiting[id], True)
        for request, instance, with_state in spots:
            self._cleared_s.setdefault(request.id, view.now)
            if not request.replica:
                self._offer(request, instance)
            elif request.replica == instance.name:
                self._set_standby(request, False)
            else:
                self._bound[request] = instance
                self._recall(request, with_state)
        for request in newcomers:
            home = None if request.replica else self._lineage.home_of(request)
            if home is None or home not in backlogs or len(home.standby) >= KEPT_WARM:
                continue
            if home.is_eligible(request) and self._lineage.cached_at(request, home) >= WARM_TOKENS:
                self._offer(request, home, standby=True)

    def _place_at_once(self, view: QueueView, instances: Sequence[ModelInstance]) -> None:
        """The baselines, as a proxy does it: each in turn, or each conversation in turn."""
        if sum(len(instance.waiting) for instance in instances) >= len(view.queue):
            return
        model = instances[0].model
        queued = (lane.by_rank for lane in view.queue.by_account.values())
        for request in sorted((r for own in queued for r in own if not r.replica), key=_ID):
            if (
                instance := self._stuck.pop(request.conversation, None)
            ) not in instances or instance is None:
                instance = instances[self._turns[model] % len(instances)]
                self._turns[model] += 1
            if view.settings.placement == "sticky":
                self._stuck[request.conversation] = instance
                if len(self._stuck) > _STUCK_CONVERSATIONS:
                    self._stuck.popitem(last=False)
            self._offer(request, instance)

    def _set_standby(self, request: Request, standby: bool) -> None:
        instance = self._seats[request.replica]
        if request.state is State.WAITING and standby != (request.id in instance.standby):
            instance.standby ^= {request.id}
            self.amend(request)

    def _recall(self, request: Request, with_state: bool = False) -> None:
        if request.id not in (instance := self._seats[request.replica]).recalled:
            instance.recalled.add(request.id)
            waits = request.state is State.WAITING
            self._orders[instance.name].append(
                RevokeRequest(request.id) if waits else MigrateRequest(request.id, with_state)
            )

    def _offer(self, request: Request, instance: ModelInstance, standby: bool = False) -> None:
        request.replica = instance.name
        instance.waiting[request.id] = request
        instance.standby |= {request.id} if standby else set()
        resumption = None
        if self._homeless.pop(request.id, None):
            stamp, luggage = self._luggage.pop(request.id, ("", None))
            so_far = (request.generated, request.draft_savings, request.state_since_s)
            resumption = ResumeState(*so_far, luggage if stamp == instance.kv_format else None)
            self._backlogs.pop(instance, None)
        self._orders[instance.name].append(
            AddRequest(request.spec, UpdateRequest.from_request(request, standby), resumption)
        )
