"""Routes the head of the queue over several replicas, each request to where it would end first.

This is greedy list scheduling. The requests are taken in queue order. For each, every replica is
given a cost: the wait for a slot, the prefill of what is not cached there, the decoding, and the
harm that any recomputing does to others. The request is planned onto the cheapest, which lengthens
that replica's backlog for the next one. Only a request that can start about now is really sent. The
rest are planned afresh at the next change, so a wrong prediction commits nothing.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Request, State
from scheduler.core.routing.prefix_affinity import ConversationTracker
from scheduler.core.routing.replica_backlog import EarliestStart, ReplicaLoadForecast
from scheduler.core.routing.request_placement import Placement, PlacementTable
from scheduler.core.routing.single_replica_routing import requests_to_serve_before_swap
from scheduler.core.routing.upstream_candidates import narrow_upstreams

# A paused request with more KV state than this is recomputed on its new replica, and not sent.
_MAX_MIGRATED_BYTES = 256 << 20
# The speed that is assumed for KV state, which travels between replicas through the dispatcher.
_LINK_BYTES_PER_S = 100e6
# Of the instances that have nothing cached for a request, only this many of the best are costed.
_SHORTLIST = 4
# Planning looks this far into the queue, beyond the requests that could fill the free slots.
_LOOKAHEAD = 256
# Once no slot is left, planning stops after this many more requests that cannot start.
_MAX_PASSED_OVER = 4
# A request leaves its replica only for one that is faster by more than this, the time of a revoke.
_REVOKE_S = 0.05
# A request that could have started for this long, and has not, is not expected to preempt another.
_PREEMPTION_OVERDUE_S = 1.0
# In a full cache, a recomputed prompt evicts other prefixes, whose recomputing evicts more. So its
# time counts up to this many times over. A higher factor gains little on Claude Code's traces.
_EVICTION_FACTOR = 100


class Assignment(NamedTuple):
    """A request that should start about now, and the replica on which it should."""

    request: Request
    instance: ModelInstance
    with_kv: bool  # Its KV state is sent there, and not recomputed.


class _Prefill(NamedTuple):
    """The time to get a request's KV cache onto a replica, and whether it is sent or computed."""

    seconds: float
    with_kv: bool


class _Option(NamedTuple):
    """One replica that a request could be routed to, with the cost of running it there."""

    cost_s: float
    backlog: ReplicaLoadForecast
    opening: EarliestStart
    prefill: _Prefill
    preempts: bool

    @property
    def starts_now(self) -> bool:
        return self.preempts or not (self.opening.must_end or self.backlog.has_queue)


def can_send_kv(paused: Request, source: ModelInstance, target: ModelInstance) -> bool:
    """Returns whether a preempted request's KV cache can be sent from one replica to another."""
    if source.kv_format != target.kv_format:
        return False
    return source.kv_bytes(paused.cached_tokens) <= _MAX_MIGRATED_BYTES


class EarliestFinishPlanner:
    """Picks a replica for each request at the head of one model's queue, in a single pass.

    `backlogs` holds a forecast of each replica's load. The planner adds each request to the chosen
    replica's forecast, and changes nothing else.
    """

    def __init__(
        self,
        view: QueueView,
        backlogs: dict[ModelInstance, ReplicaLoadForecast],
        placements: PlacementTable,
        conversations: ConversationTracker,
    ) -> None:
        self._view = view
        self._backlogs = backlogs
        self._placements = placements
        self._conversations = conversations
        # These may yet take a request at once: into a free slot, or in the place of a paused one.
        self._open = {
            each for each in backlogs.values() if each.has_free_slot or each.unplanned_paused
        }
        self._passed_over = 0

    def plan(self, unplaced_paused: Iterable[Request]) -> list[Assignment]:
        """Returns the requests that should start about now, each with its replica."""
        owed = [
            requests_to_serve_before_swap(self._view.queue, instance) for instance in self._backlogs
        ]
        planned: set[Request] = set()
        assignments = []
        for request in chain(self._head_of_queue(), unplaced_paused, *owed):
            if request not in planned:
                planned.add(request)
                assignment = self._plan_one(request)
                if assignment:
                    assignments.append(assignment)
        return assignments

    def _head_of_queue(self) -> Iterator[Request]:
        furthest = _LOOKAHEAD + len(self._open) * self._view.settings.slots
        queued = self._view.queue.in_order()
        if any(instance.is_upstream for instance in self._backlogs):
            queued = self._view.queue.newcomers_first(self._view.running.values())
        for request in islice(queued, furthest):
            if self._passed_over > _MAX_PASSED_OVER:
                return
            yield request

    def _plan_one(self, request: Request) -> Assignment | None:
        """Picks a request's best replica, and adds the request to that replica's load forecast.

        Returns the assignment if the request should be sent now, or else None.
        """
        placement = self._placements[request]
        holder = None  # The backlog of the instance that holds the request.
        if placement.instance is not None:
            holder = self._backlogs.get(placement.instance)
            if holder is None or placement.is_revoking:
                return None
        best = _choose(self._options(placement, holder), placement, holder)
        if best is None:
            return None

        backlog = best.backlog
        if backlog is holder and _is_held_back(placement):
            return Assignment(request, backlog.instance, False)  # It leaves the slot to the next.
        is_paused = request.state is State.PAUSED
        if holder is not None and is_paused:
            holder.note_paused_planned()
        # A request that is next in line is sent too, unless that takes a revoke. It may be waiting
        # only for KV cache, or be able to preempt another, and the replica can judge that better.
        needs_no_revoke = holder is None or holder is backlog
        goes = best.starts_now or (
            needs_no_revoke and (is_paused or self._is_next(request, backlog))
        )
        if not goes and not self._open:
            self._passed_over += 1

        backlog.add(request, best.opening, best.prefill.seconds)
        if not backlog.has_free_slot and (backlog.has_queue or not backlog.unplanned_paused):
            self._open.discard(backlog)
        return Assignment(request, backlog.instance, best.prefill.with_kv) if goes else None

    def _is_next(self, request: Request, backlog: ReplicaLoadForecast) -> bool:
        if backlog.has_queue:
            return False
        if backlog.has_free_slot or backlog.unplanned_paused:
            return True
        return backlog.may_preempt_for(request, self._view)

    def _options(self, placement: Placement, holder: ReplicaLoadForecast | None) -> list[_Option]:
        """Returns each candidate replica for a request, with a cost in seconds.

        The cost is the request's time to finish there, plus the delay that extra prefill causes
        other requests. `holder` is the replica that the request has already been sent to, if any.
        """
        view = self._view
        request = placement.request
        candidates = self._shortlist(request, holder)
        if candidates and candidates[0].instance.is_upstream:
            candidates = narrow_upstreams(candidates, placement, self._conversations, view.now)
        prefills = {
            backlog: self._prefill(request, backlog.instance, placement.instance)
            for backlog in candidates
        }
        least_prefill_s = min((prefill.seconds for prefill in prefills.values()), default=0.0)
        steps_left = request.steps_left
        is_overdue = view.now - placement.chosen_s > _PREEMPTION_OVERDUE_S
        can_preempt = request.state is not State.PAUSED and not is_overdue
        options = []
        for backlog, prefill in prefills.items():
            is_ready_here = backlog is holder and not placement.is_standby
            lacks_memory = is_ready_here and backlog.instance.obstacle == "memory"
            must_wait = lacks_memory or (is_ready_here and _is_held_back(placement))
            opening = backlog.earliest_start(request.tokens, must_end=1 if must_wait else 0)
            work_s = prefill.seconds + steps_left * opening.step_s
            preempts = (
                can_preempt
                and opening.must_end > 0
                and work_s < opening.wait_s
                and backlog.may_preempt_for(request, view)
            )
            # A request that preempts does not wait, but delays the preempted one by its own work.
            delay_s = work_s if preempts else opening.wait_s
            cost_s = max(delay_s, backlog.prefill_s) + work_s
            # Prefill that another instance would spare holds up the batch, and evicts prefixes.
            harm = opening.batch_mates + _EVICTION_FACTOR * view.estimates.recompute_share
            cost_s += (prefill.seconds - least_prefill_s) * harm
            options.append(_Option(cost_s, backlog, opening, prefill, preempts))
        return options

    def _shortlist(
        self, request: Request, holder: ReplicaLoadForecast | None
    ) -> list[ReplicaLoadForecast]:
        """Returns the replicas worth scoring for a request, to keep routing fast in a big cluster.

        They are the one that has the request, the one that caches its prefix, and the least busy.
        """
        eligible = [
            backlog
            for instance, backlog in self._backlogs.items()
            if backlog is holder or (instance.is_eligible(request) and not request.is_suspect)
        ]
        if len(eligible) <= _SHORTLIST:
            return eligible
        shortlist = [] if holder is None else [holder]
        cached_on = self._conversations.instance_with_prefix(request)
        if cached_on in self._backlogs and self._backlogs[cached_on] in eligible:
            shortlist.append(self._backlogs[cached_on])
        return shortlist + heapq.nsmallest(_SHORTLIST, eligible, attrgetter("typical_finish_s"))

    def _prefill(
        self, request: Request, target: ModelInstance, source: ModelInstance | None
    ) -> _Prefill:
        """Finds the quicker way to get a request's KV state to `target`: computing or sending."""
        cost = target.cost
        is_paused = request.state is State.PAUSED
        if is_paused and source is target:
            cached = request.cached_tokens
        else:
            known = self._conversations.cached_tokens_on(request, target)
            cached = max(request.spec.cached_tokens, known)
        left = max(0, request.tokens - 1 - cached)
        compute_s = cost.prompt_s(left, cached) + cost.image_s * min(
            left, request.spec.image_tokens
        )
        if source is target:
            return _Prefill(compute_s + cost.copy_s * request.offloaded_tokens, False)
        if source is None or not is_paused or not can_send_kv(request, source, target):
            return _Prefill(compute_s, False)
        cells = request.cached_tokens
        send_s = (source.cost.copy_s + cost.copy_s) * cells
        send_s += source.kv_bytes(cells) / _LINK_BYTES_PER_S
        send_s += cost.prompt_s(max(0, request.tokens - 1 - cells), cells)
        return _Prefill(min(compute_s, send_s), send_s < compute_s)


def _is_held_back(placement: Placement) -> bool:
    instance = placement.instance
    return instance is not None and instance.is_holding_back and not placement.is_standby


def _choose(
    options: list[_Option], placement: Placement, holder: ReplicaLoadForecast | None
) -> _Option | None:
    """Returns the routing option with the lowest cost in seconds, or None if there are none.

    A request already sent to a replica (`holder`) stays there if it is about to start, or if moving
    gains too little. A preempted request moves only if it can resume at once.
    """
    best = min(options, key=attrgetter("cost_s"), default=None)
    here = next((option for option in options if option.backlog is holder), None)
    if best is None or here is None:
        return best
    is_about_to_start = here.starts_now and not placement.is_standby
    if is_about_to_start or here.cost_s < best.cost_s + _REVOKE_S:
        return here
    # A paused request migrates only to start at once, since its state is costly to move twice.
    return best if best.starts_now or placement.request.state is State.WAITING else here
