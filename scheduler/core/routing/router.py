"""Sends queued requests to replicas, and revokes or migrates them when another is a better place.

A replica is sent only the few requests that it may soon start. Where several replicas have a model,
a request is bound to one only when it can start. Until then it may be on *standby* at the replica
that has its prefix cached: it may not start there, but it keeps the prefix from eviction.

A request that is suspected of crashing an engine is not routed here, but sent by `send_now`.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from operator import attrgetter

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.dispatcher_outbox import Outbox
from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request, State
from scheduler.core.routing.earliest_finish import EarliestFinishPlanner, can_send_kv
from scheduler.core.routing.prefix_affinity import ConversationTracker
from scheduler.core.routing.replica_backlog import ReplicaLoadForecast
from scheduler.core.routing.request_placement import (
    READY,
    REVOKING_STANDBY,
    STANDBY,
    PlacementTable,
)
from scheduler.core.routing.single_replica_routing import (
    MAX_PROTECTED_REQUESTS,
    PROTECTED_PREFIX_TOKENS,
    SURPLUS_KEPT,
    choose_candidates,
)
from scheduler.core.scheduler_commands import (
    AddRequest,
    MigrateRequest,
    ResumeState,
    RevokeRequest,
    UpdateRequest,
)
from scheduler.core.step_plan import KVLayout

# While running requests only make progress, the routing is planned again at most this often.
_REPLAN_S = 0.25
# The `sticky` baseline remembers the replica of this many conversations.
_MAX_STICKY_CONVERSATIONS = 65536


class Router:
    """Decides on which replica each request waits and runs, and sends the commands for that."""

    def __init__(
        self, replicas: ReplicaTable, conversations: ConversationTracker, outbox: Outbox
    ) -> None:
        self._replicas = replicas
        self._conversations = conversations
        self._outbox = outbox
        self._placements = PlacementTable()
        self._arrivals: dict[int, Request] = {}  # New requests whose cache hit is not known yet.
        # An instance's backlog is kept until the instance reports, or its requests change.
        self._backlogs: dict[ModelInstance, ReplicaLoadForecast] = {}
        self._must_route = False  # The queue has changed, or a replica's capacity has.
        self._has_progress = False  # Running requests have advanced since the last routing.
        self._routed_s = -math.inf
        self._reserved_replica: str | None = None  # It takes only suspects.
        # These two are for the `round-robin` and `sticky` baselines.
        self._round_robin_turns: Counter[str] = Counter()  # by model
        self._sticky_instances: OrderedDict[int, ModelInstance] = OrderedDict()  # by conversation

    def route(self, view: QueueView) -> None:
        """Chooses replicas for the head of each model's queue, if anything has changed.

        `_send` puts an `AddRequest` for each request in the outbox, which `Dispatcher.decide`
        empties and returns. With one replica, which is the default, `_route_to_one` decides.
        """
        is_stale = self._has_progress and view.now >= self._routed_s + _REPLAN_S
        if not (self._must_route or self._replicas.changed or is_stale):
            return
        by_model = group_by_model(self._replicas.instances())
        if not by_model:
            return
        if self._replicas.changed:
            self._backlogs.clear()
        self._routed_s = view.now
        for model, instances in by_model.items():
            for instance in instances:
                self._revoke_ineligible(instance, instances)
            accepting = [instance for instance in instances if self._is_open(instance)]
            if accepting and view.queue.for_model(model):
                self._route_model(view, model, accepting)
        self._arrivals.clear()
        self._must_route = False
        self._has_progress = False
        self._replicas.clear_changed()

    def _is_open(self, instance: ModelInstance) -> bool:
        return instance.accepts_requests and instance.replica != self._reserved_replica

    def _route_model(self, view: QueueView, model: str, instances: list[ModelInstance]) -> None:
        """Routes one model's queue over the replicas that have the model loaded."""
        arrivals = [request for request in self._arrivals.values() if request.model == model]
        paused = [each for each in self._placements.unplaced_paused() if each.model == model]
        if len(instances) == 1:
            self._route_to_one(view, instances[0], arrivals + paused)
            return
        view = view.for_model(model, instances[0].slots)
        if view.settings.placement == "soonest":
            self._route_by_finish_time(view, instances, paused)
            self._protect_prefixes(arrivals, instances)
        else:
            self._route_round_robin(view, instances)

    def _route_to_one(
        self, view: QueueView, instance: ModelInstance, urgent: list[Request]
    ) -> None:
        """Keeps a model's only replica supplied with the head of that model's queue."""
        queue = view.queue.for_model(instance.model)
        to_send: list[Request] = []
        to_revoke: list[Request] = []
        keeps_whole_queue = len(queue) == len(instance.waiting) <= SURPLUS_KEPT
        if view.queue.held or not keeps_whole_queue:
            to_send, to_revoke = choose_candidates(queue, instance, urgent, self._placements)
        for request in to_revoke:
            self._revoke(request, instance)
        # Any request on standby dates from a time when the model had other instances.
        for id in sorted(self._placements.ids_in(instance, STANDBY, REVOKING_STANDBY)):
            self._set_standby(instance.waiting[id], False)
        for request in to_send:
            self._send(request, instance)

    def _route_by_finish_time(
        self, view: QueueView, instances: Sequence[ModelInstance], paused: list[Request]
    ) -> None:
        """Sends each request that can start now to the replica where it would finish first.

        Any other request that is already on a replica is told not to start there yet.
        """
        placements = self._placements
        backlogs = self._fresh_backlogs(view, instances)
        planner = EarliestFinishPlanner(view, backlogs, placements, self._conversations)
        assignments = planner.plan(paused)

        staying = {
            request.id
            for request, instance, _ in assignments
            if placements[request].instance is instance
        }
        for instance in instances:
            for id in sorted(placements.ids_in(instance, READY) - staying):
                self._set_standby(instance.waiting[id], True)
        for request, instance, with_kv in assignments:
            placements.note_chosen(request, view.now)
            holder = placements[request].instance
            if holder is None:
                self._send(request, instance)
            elif holder is instance:
                self._set_standby(request, False)
            else:
                self._revoke(request, holder, with_kv, destination=instance)

    def _fresh_backlogs(
        self, view: QueueView, instances: Sequence[ModelInstance]
    ) -> dict[ModelInstance, ReplicaLoadForecast]:
        """Returns a forecast of when each replica can start more requests.

        Each counts the requests that are migrating to its replica. The forecasts are copies, so the
        caller may add requests to them.
        """
        backlogs = {}
        for instance in instances:
            if instance not in self._backlogs:
                self._backlogs[instance] = ReplicaLoadForecast.from_instance(instance, view)
            backlogs[instance] = self._backlogs[instance].copy()
        for placement in self._placements.with_destination():
            if placement.destination in backlogs:
                backlog = backlogs[placement.destination]
                backlog.add(
                    placement.request, backlog.earliest_start(placement.request.tokens), 0.0
                )
        return backlogs

    def _protect_prefixes(self, arrivals: list[Request], instances: list[ModelInstance]) -> None:
        """Sends each new request that must wait to the replica that caches its prefix.

        That keeps the prefix from eviction. The request may not start there until it is told to.
        """
        for request in arrivals:
            if self._placements.is_placed(request):
                continue
            instance = self._conversations.instance_with_prefix(request)
            if instance is None or instance not in instances or not instance.is_eligible(request):
                continue
            on_standby = self._placements.count_in(instance, STANDBY, REVOKING_STANDBY)
            cached_tokens = self._conversations.cached_tokens_on(request, instance)
            if on_standby < MAX_PROTECTED_REQUESTS and cached_tokens >= PROTECTED_PREFIX_TOKENS:
                self._send(request, instance, standby=True)

    def _route_round_robin(self, view: QueueView, instances: Sequence[ModelInstance]) -> None:
        """Sends all of a model's queued requests to its replicas in rotation, as a proxy would.

        With "sticky" placement, a conversation goes back to the replica that it was last sent to.
        """
        if sum(len(instance.waiting) for instance in instances) >= len(view.queue):
            return
        model = instances[0].model
        unplaced = [each for each in view.queue.unordered() if not self._placements.is_placed(each)]
        for request in sorted(unplaced, key=attrgetter("id")):
            conversation = request.spec.conversation
            instance = self._sticky_instances.pop(conversation, None)
            if instance is None or instance not in instances:
                instance = instances[self._round_robin_turns[model] % len(instances)]
                self._round_robin_turns[model] += 1
            if view.settings.placement == "sticky":
                self._sticky_instances[conversation] = instance
                if len(self._sticky_instances) > _MAX_STICKY_CONVERSATIONS:
                    self._sticky_instances.popitem(last=False)
            self._send(request, instance)

    def _revoke_ineligible(self, instance: ModelInstance, peers: list[ModelInstance]) -> None:
        """Asks a replica to give back the queued requests that it will not start.

        That happens when the replica is being taken out of service, is about to unload the model,
        or is reserved for suspects. A preempted request is asked for only if one of `peers`, the
        model's replicas, can take it.
        """
        if not instance.waiting:
            return
        if self._is_open(instance) and instance.arrival_cutoff_s == math.inf:
            return
        # From a draining replica, requests also go to one that has yet to load the model.
        if instance.draining:
            targets = [peer for peer in peers if not peer.draining]
        else:
            targets = [peer for peer in peers if peer.accepts_requests]
        for request in instance.waiting.values():
            must_make_way = instance.replica == self._reserved_replica and not request.is_suspect
            is_shut_out = instance.draining or must_make_way or not instance.is_eligible(request)
            if request.state is State.WAITING and is_shut_out:
                self._revoke(request, instance)
            elif not instance.accepts_requests:
                eligible = [target for target in targets if target.is_eligible(request)]
                if eligible:
                    with_kv = any(can_send_kv(request, instance, target) for target in eligible)
                    self._revoke(request, instance, with_kv)

    # Each of these changes a placement, and sends the replica the command that goes with it.

    def _send(self, request: Request, instance: ModelInstance, standby: bool = False) -> None:
        """Sends a request to a replica, with its progress so far if it was preempted elsewhere."""
        resume = None
        if request.state is State.PAUSED:
            placement = self._placements[request]
            kv_layout = placement.kv_layout if placement.kv_format == instance.kv_format else None
            resume = ResumeState(
                request.generated, request.draft_savings, request.state_since_s, kv_layout
            )
            self._backlogs.pop(instance, None)
        self._placements.place(request, instance, standby, self._routed_s)
        update = UpdateRequest.from_request(request, standby)
        self._outbox.send(instance, AddRequest(request.spec, update, resume))

    def _set_standby(self, request: Request, standby: bool) -> None:
        if request.state is State.WAITING and standby != self._placements[request].is_standby:
            self._placements.set_standby(request, standby)
            self.send_update(request)

    def _revoke(
        self,
        request: Request,
        holder: ModelInstance,
        with_kv: bool = False,
        destination: ModelInstance | None = None,
    ) -> None:
        """Asks a replica to give back a waiting or preempted request, unless already asked."""
        if self._placements[request].is_revoking:
            return
        self._placements.revoke(request, destination)
        if request.state is State.WAITING:
            self._outbox.send(holder, RevokeRequest(request.id))
        else:
            self._outbox.send(holder, MigrateRequest(request.id, with_kv))

    # The dispatcher calls the rest, to ask where a request is and to report what has happened.

    def instance_of(self, request: Request) -> ModelInstance | None:
        """Returns the model and replica to which a request has been sent, or None."""
        return self._placements[request].instance

    def is_placed(self, request: Request) -> bool:
        return self._placements.is_placed(request)

    def sent_s(self, request: Request) -> float:
        """Returns when a request was last sent to a replica."""
        return self._placements[request].sent_s

    @property
    def has_reserved_replica(self) -> bool:
        return self._reserved_replica is not None

    def reserve_for_suspects(self, replica: str | None) -> None:
        """Routes no request to `replica` from now on. None opens every replica again."""
        self._must_route |= replica != self._reserved_replica
        self._reserved_replica = replica

    def send_now(self, request: Request, instance: ModelInstance, now: float) -> None:
        """Sends a request to a replica that the caller has chosen, whatever the queue's order."""
        self._routed_s = now
        self._must_route = True
        self._send(request, instance)

    def add_request(self, request: Request, may_be_cached: bool) -> None:
        """Registers a newly admitted request for routing.

        If it `may_be_cached`, it may be sent to a replica long before it can start, so that its
        prefix cache hit is looked up early and kept from eviction.
        """
        self._placements.add(request)
        if may_be_cached:
            self._arrivals[request.id] = request
        self._must_route = True

    def send_update(self, request: Request) -> None:
        """Sends a request's predicted length and priority to its replica, if it has one."""
        placement = self._placements[request]
        if placement.instance is not None:
            update = UpdateRequest.from_request(request, placement.is_standby)
            self._outbox.send(placement.instance, update)

    def note_queue_changed(self) -> None:
        """Makes the next `route` call plan again, because queue order or capacity has changed."""
        self._must_route = True

    def note_progress(self, instance: ModelInstance, reorders_queue: bool) -> None:
        """Notes that a replica's requests have advanced, so that the routing may be out of date.

        `reorders_queue` is True if the queue's order may have changed too, because the work counts
        against a tenant's fair share.
        """
        had_backlog = self._backlogs.pop(instance, None) is not None
        if had_backlog or reorders_queue:
            self._has_progress = True
        if reorders_queue and len(self._replicas.replica_names) == 1:
            self._must_route = True

    def note_started(self, request: Request) -> None:
        self._placements.start(request)
        self._must_route = True

    def note_paused(self, request: Request) -> None:
        self._placements.pause(request)
        self._must_route = True

    def take_back(self, request: Request, kv_layout: KVLayout | None) -> None:
        """Records that a replica has given a request back to the central queue.

        If the request is migrating, and the replica chosen for it still accepts it, it is sent
        there. `kv_layout` describes any KV cache that was exported with the request.
        """
        destination = self._placements[request].destination
        self._forget_routing(request)
        self._placements.take_back(request, kv_layout)
        if destination is None or self._replicas.find(destination.name) is not destination:
            return
        if (
            self._is_open(destination)
            and destination.is_eligible(request)
            and not request.is_suspect
        ):
            self._send(request, destination)

    def remove_request(self, request: Request) -> None:
        """Forgets a request that has ended."""
        self._forget_routing(request)
        self._placements.remove(request)

    def _forget_routing(self, request: Request) -> None:
        instance = self.instance_of(request)
        if instance is not None:
            self._backlogs.pop(instance, None)
        self._arrivals.pop(request.id, None)
        self._must_route = True
