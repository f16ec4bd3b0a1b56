"""Plans the head of the queue onto several replicas, each request where it will finish first.

It changes nothing. Only those that can start are bound by it, and the rest are planned anew.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Request, State
from scheduler.core.routing.conversations import ConversationTracker
from scheduler.core.routing.replica_backlog import Backlog, Opening
from scheduler.core.routing.single_replica import owed

MOST_MOVED_BYTES = 256 << 20
_LINK_BYTES_PER_S = 100e6  # assumed, by way of the dispatcher
_WEIGHED = 4  # of the replicas that hold nothing of a request's, those that look best
_FURTHEST, _PASSED_OVER = 256, 4  # in the queue; and once no slot is left
_RECALL_S = 0.05
# In a crowded cache, what is read anew pushes out others' prefixes, which push out more in turn.
_EVICTIONS = 100  # more gains little on Claude Code's traces


class Placing(NamedTuple):
    request: Request
    seat: ModelInstance
    with_state: bool  # its cells are sent there, and not computed again


class _Option(NamedTuple):
    cost_s: float
    backlog: Backlog
    opening: Opening
    reading_s: float
    with_state: bool
    displaces: bool

    @property
    def is_now(self) -> bool:
        return self.displaces or not (self.opening.ended or self.backlog.blocked)


def soonest(
    view: QueueView,
    backlogs: dict[ModelInstance, Backlog],
    lineage: ConversationTracker,
    homeless: Iterable[Request],
    was_put_off: Callable[[Request], bool],
) -> Iterator[Placing]:
    """Those that may start, and where. `view` is of one model, and the `backlogs` are used up.

    One that `was_put_off` has been free to start for a while, so no pause is counted on for it.
    """
    named = {instance.name: own for instance, own in backlogs.items()}
    free = {own for own in backlogs.values() if own.has_a_slot or own.paused}
    passed = 0
    planned = set()

    def head() -> Iterator[Request]:
        for request in islice(view.queue.in_order(), _FURTHEST + len(free) * view.settings.slots):
            if passed > _PASSED_OVER:
                return
            yield request

    for request in chain(head(), homeless, *(owed(view.queue, instance) for instance in backlogs)):
        holder = named.get(request.replica)
        if request in planned or (request.replica and not _is_settled(request, holder)):
            continue
        planned.add(request)
        options = _options(request, view, backlogs, holder, lineage, was_put_off(request))
        if (best := _choose(request, options, holder)) is None:
            continue
        own = best.backlog
        paused = request.state is State.PAUSED
        if holder and paused:
            holder.paused -= 1
        # Where it must wait for cells, or a worse one might take its slot, the replica decides.
        is_next = not own.blocked and (own.has_a_slot or own.paused or own.gives_way(request, view))
        stays = own is holder or not request.replica
        if best.is_now or (stays and (is_next or paused)):
            yield Placing(request, own.seat, best.with_state)
        else:
            passed += not free
        own.add(request, best.opening, best.reading_s)
        if not own.has_a_slot and (own.blocked or not own.paused):
            free.discard(own)


def can_send(paused: Request, source: ModelInstance, target: ModelInstance) -> bool:
    return (
        source.kv_format == target.kv_format
        and source.kv_bytes(paused.cached_tokens) <= MOST_MOVED_BYTES
    )


def _is_settled(request: Request, holder: Backlog | None) -> bool:
    return holder is not None and request.id not in holder.seat.recalled


def _choose(request: Request, options: list[_Option], holder: Backlog | None) -> _Option | None:
    best = min(options, key=attrgetter("cost_s"), default=None)
    here = next((option for option in options if option.backlog is holder), None)
    if best is None or here is None:
        return best
    starting = here.is_now and holder and request.id not in holder.seat.standby
    if starting or here.cost_s < best.cost_s + _RECALL_S:
        return here
    return best if best.is_now or request.state is State.WAITING else here


def _options(
    request: Request,
    view: QueueView,
    backlogs: dict[ModelInstance, Backlog],
    holder: Backlog | None,
    lineage: ConversationTracker,
    put_off: bool,
) -> list[_Option]:
    """A cost is the request's time to finish, and what its moving takes from others."""
    paused = request.state is State.PAUSED
    able = [
        own for instance, own in backlogs.items() if own is holder or instance.is_eligible(request)
    ]
    if len(able) > _WEIGHED:
        home = lineage.home_of(request)
        special = (own for own in (holder, home and backlogs.get(home)) if own and own in able)
        able = [*special, *heapq.nsmallest(_WEIGHED, able, attrgetter("prospect_s"))]
    readings = {own: _reading(request, own.seat, holder, lineage) for own in able}
    least_s = min((s for s, _ in readings.values()), default=0.0)
    left = request.steps_left
    options = []
    for own, (reading_s, with_state) in readings.items():
        cleared = own is holder and request.id not in own.seat.standby
        opening = own.opening(request.tokens, after=cleared and own.seat.obstacle == "memory")
        wait_s = opening.wait_s
        work_s = reading_s + left * opening.step_s
        displaces = bool(
            opening.ended and not (paused or put_off) and own.gives_way(request, view)
        ) and (work_s < wait_s)
        cost_s = max(work_s if displaces else wait_s, own.reading_s) + work_s
        cost_s += (reading_s - least_s) * (
            opening.beside + _EVICTIONS * view.estimates.recompute_share
        )
        options.append(_Option(cost_s, own, opening, reading_s, with_state, displaces))
    return options


def _reading(
    request: Request, instance: ModelInstance, holder: Backlog | None, lineage: ConversationTracker
) -> tuple[float, bool]:
    """The time to have its cells there, and whether they are best sent."""
    cost = instance.cost
    here = holder is not None and holder.seat is instance
    if here and request.state is State.PAUSED:
        cached = request.cached_tokens
    else:
        cached = max(request.spec.cached_tokens, lineage.cached_at(request, instance))
    left = max(0, request.tokens - 1 - cached)
    reading_s = cost.prompt_s(left, cached) + cost.image_s * min(left, request.image_tokens)
    if here or holder is None or request.state is not State.PAUSED:
        return reading_s + here * cost.copy_s * request.offloaded_tokens, False
    cells = request.cached_tokens
    source = holder.seat
    if not can_send(request, source, instance):
        return reading_s, False
    sending_s = (source.cost.copy_s + cost.copy_s) * cells
    sending_s += source.kv_bytes(cells) / _LINK_BYTES_PER_S
    sending_s += cost.prompt_s(max(0, request.tokens - 1 - cells), cells)
    return min(reading_s, sending_s), sending_s < reading_s
