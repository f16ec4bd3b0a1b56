"""Decides which of a replica's models are in memory. It changes nothing.

A swap is a set-up time, so a loaded model serves its work before it leaves. It leaves early once
the waiting on the other side has cost more than the swap would cost its own requests, or once the
swap is within the fair share of the keys on the other side. Whatever else is due, a model that
was loaded for some requests stays until it has advanced one of them, so no load is wasted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Request, State
from scheduler.core.schedule.stall_limit import TURNS_PER_LIMIT

_SLOWER = 1.25  # than the last, that a load is allowed to be where a stall's limit is at stake
_TURN_S = 1.0  # from a load's end to a paused answer's next token
_SWAPS_A_TURN = 4.0  # Keys with endless work take turns of this many times the swaps' time.
_FIRST_RETRY_S = 10.0
_LAST_RETRY_S = 600.0


@dataclass
class Moves:
    load: ModelInstance | None = None
    unload: list[ModelInstance] = field(default_factory=list)
    why: str = ""
    open_until_s: dict[ModelInstance, float] = field(default_factory=dict)
    max_stall_s: dict[ModelInstance, float] = field(
        default_factory=dict
    )  # It is lower than the usual.
    hopeless: list[ModelInstance] = field(default_factory=list)  # their requests cannot be served


class _Side(NamedTuple):
    """What waits for one model, or runs on it."""

    seat: ModelInstance
    voices: list[Request]  # each account has as many as there are slots, so a flood is no louder
    running: list[Request]
    begun: list[Request]  # These are the running and the paused.
    stalled_since_s: float  # of the answer that has stood still longest
    work_s: float

    @property
    def since_s(self) -> float:
        return min((request.arrival_s for request in self.voices), default=math.inf)

    @property
    def is_fresh(self) -> bool:
        """Whether it has served nothing since it was loaded, and has something to serve."""
        instance = self.seat
        if instance.has_served:
            return False
        unplaced = (
            r
            for r in self.voices
            if not r.replica and instance.accepts_requests and instance.can_fit(r)
        )
        offered = (r for r in self.voices if r.replica == instance.name)
        return any(chain(self.running, offered, unplaced))


def _side(instance: ModelInstance, view: QueueView) -> _Side:
    queue = view.queue.for_model(instance.model)
    estimates = view.estimates_of(instance.model)
    paused = [r for r in instance.waiting.values() if r.state is State.PAUSED]
    running = list(instance.running.values())
    voices: list[Request] = []
    for lane in () if view.held else queue.by_account.values():
        own = dict.fromkeys((*lane.unpromoted[:1], *lane.by_rank[: instance.slots]))
        voices += list(own)[: max(2, instance.slots)]
    return _Side(
        instance,
        voices,
        running,
        running + paused,
        min((r.state_since_s for r in paused if r.generated), default=math.inf),
        queue.work_s + sum(map(estimates.size_s, running)),
    )


def _fit(instances: Sequence[ModelInstance], view: QueueView) -> bool:
    settings = view.settings
    room = math.inf if settings.room_bytes is None else settings.room_bytes
    together = (
        sum(instance.settings.size_bytes for instance in instances) <= room or len(instances) == 1
    )
    return together and len(instances) <= (settings.max_loaded or math.inf)


def _rivals(
    instance: ModelInstance, loaded: Sequence[_Side], view: QueueView
) -> list[_Side] | None:
    """Those that must leave for it: the idle before the busy, and no more than need be."""

    def dearness(side: _Side) -> tuple[bool, float, float]:
        return side.seat.settings.pinned, side.work_s, side.seat.last_used_s

    staying = [instance]
    leaving = []
    begun = any(request.state is State.PAUSED for request in instance.waiting.values())
    for side in sorted(loaded, key=dearness, reverse=True):
        if _fit([*staying, side.seat], view):
            staying.append(side.seat)
        elif side.seat.settings.pinned and not begun:  # no pin ends an answer that has begun
            return None
        else:
            leaving.append(side)
    return leaving


def _may_retry(instance: ModelInstance, now: float) -> bool:
    """Each try may push out a model that works."""
    rest_s = min(_LAST_RETRY_S, _FIRST_RETRY_S * 2 ** min(instance.failures - 1, 16))
    return instance.state != "failed" or now >= instance.state_since_s + rest_s


def _return_s(instance: ModelInstance) -> float:
    """Returns the time to load its model, and to restore the answers that a swap paused."""
    return instance.load_s + instance.restore_s


def _visit_s(side: _Side, view: QueueView) -> float:
    """Returns the time from ordering its load until each of its begun answers has had a token."""
    instance = side.seat
    begun = side.begun
    largest = max((request.tokens for request in begun), default=1)
    at_once = max(1, min(instance.slots, instance.kv_tokens // largest))
    rounds = max(0, math.ceil(len(begun) / at_once) - 1)
    turns_s = rounds * (view.settings.max_stall_s or 0.0) / TURNS_PER_LIMIT
    return _SLOWER * _return_s(instance) + _TURN_S + turns_s


def _back_by_s(sides: Iterable[_Side], view: QueueView) -> float:
    """When their loads must begin, one after another, to keep the limit on stalls."""
    limit_s = view.settings.max_stall_s or math.inf
    due_s = math.inf
    ahead_s = 0.0
    for side in sorted(sides, key=attrgetter("stalled_since_s")):
        ahead_s += _visit_s(side, view)
        due_s = min(due_s, side.stalled_since_s + limit_s - ahead_s)
    return due_s


def _served_s(rivals: Sequence[_Side], view: QueueView) -> float:
    """Returns for how long they have all been loaded, with their paused answers restored."""
    return view.now - max(side.seat.state_since_s + side.seat.restore_s for side in rivals)


def _swaps_s(wanted: _Side, rivals: Sequence[_Side]) -> float:
    """Returns the time that the swap, and the swap back, take from everyone."""
    return _return_s(wanted.seat) + max(_return_s(side.seat) for side in rivals)


def _is_worth_it(wanted: _Side, rivals: Sequence[_Side], view: QueueView) -> bool:
    now = view.now
    served_s = max(0.0, _served_s(rivals, view))
    waited = sum(r.weight * min(now - r.arrival_s, served_s) for r in wanted.voices)
    cost = 0.0
    for side in rivals:
        away_s = _swaps_s(wanted, [side]) + wanted.work_s
        present = side.voices + side.running
        cost += away_s * sum(request.weight for request in present)
        # More will come meanwhile, if they have kept coming while the other side waited.
        since_s = max(wanted.since_s, now - away_s)
        came = [t for t in side.seat.arrivals if t > since_s]
        if came and (present or now - came[-1] < min(side.seat.load_s, 2 * away_s / len(came))):
            cost += away_s * min(len(came) / 2, side.seat.slots) * wanted.voices[0].weight
    return waited >= cost


def _has_earned_it(wanted: _Side, rivals: Sequence[_Side], view: QueueView) -> bool:
    """Whether the time of the swaps and of its turn is within the wanted side's fair share.

    Each key counts by its weight, however many requests it has. It divides that among its people,
    and each of them among their requests on the two sides.
    """
    present = [request for side in rivals for request in side.voices + side.running]
    counts = Counter(request.account for request in (*present, *wanted.voices))
    if not present or len(counts) < 2:
        return False
    people = Counter(account.key_account for account in counts)
    heads = view.queue.shares.people_counted
    wanted_weight, rival_weight = (
        sum(
            r.weight * heads(r.account) / people[r.account.key_account] / counts[r.account]
            for r in side
        )
        for side in (wanted.voices, present)
    )
    swaps_s = _swaps_s(wanted, rivals)
    away_s = swaps_s + min(wanted.work_s, max(_TURN_S, _SWAPS_A_TURN * swaps_s))
    return _served_s(rivals, view) * wanted_weight >= away_s * rival_weight


def _drain_s(side: _Side) -> float:
    """Returns the time until the last of its running answers is expected to end."""
    running = side.running
    step_s = side.seat.cost.decode_step_s(len(running), sum(r.tokens for r in running))
    return step_s * max((request.steps_left for request in running), default=0.0)


def _cannot_return(sides: Sequence[_Side]) -> bool:
    return any(side.seat.load_blocker and side.begun for side in sides)


def _make_way(wanted: _Side, rivals: list[_Side], others: list[_Side], view: QueueView) -> Moves:
    """The rivals start nothing more. What they have begun is paused, or is let finish."""
    now = view.now
    leaving = [side.seat for side in rivals]
    swap = Moves(wanted.seat, leaving, "crowded")
    wait = Moves(open_until_s=dict.fromkeys(leaving, -math.inf))
    if not (busy := [side for side in rivals if side.begun]):
        return swap
    # A pinned model would not leave again.
    if not view.policy.pauses or wanted.seat.settings.pinned or _cannot_return(busy):
        return wait
    swaps_s = _swaps_s(wanted, rivals)

    def stay_s(stalled: Iterable[_Side]) -> float:
        return _back_by_s([*stalled, *others], view) - now - _SLOWER * _return_s(wanted.seat)

    least_stay_s = _TURN_S + swaps_s / 4
    longest_stay_s = stay_s(side._replace(stalled_since_s=now) for side in busy)
    waited_s = min(now - wanted.since_s, _served_s(rivals, view))
    # If they must come back before the other's work is done, that takes two swaps more.
    extra_s = swaps_s * (0.5 if wanted.work_s < longest_stay_s else 2.0)
    work_s = sum(view.estimates_of(r.model).size_s(r) for side in busy for r in side.begun)
    gain_s = max(work_s, max(waited_s, *map(_drain_s, busy)) / 4)
    if longest_stay_s <= least_stay_s or gain_s <= extra_s:
        return wait
    stalled = (side._replace(stalled_since_s=min(now, side.stalled_since_s)) for side in busy)
    if stay_s(stalled) <= least_stay_s:
        # The answers that are paused already need a token first, to last until they are back.
        limit_s = max(_TURN_S, math.floor(longest_stay_s - least_stay_s))
        wait.max_stall_s = {side.seat: limit_s for side in busy}
        return wait
    return swap if _served_s(busy, view) >= max(_TURN_S, swaps_s / 2) else wait


def _bars(sides: Iterable[_Side], view: QueueView) -> Iterator[tuple[float, Request]]:
    """Yields the requests that have yet to start, each with the last arrival that may pass it."""
    for side in sides:
        estimates = view.estimates_of(side.seat.model)
        for request in side.voices:
            if request.state is State.WAITING:
                yield view.policy.overtaking_cutoff_s(request, estimates), request


def _may_pass(wanted: _Side, others: list[_Side], yielding: set[Account], view: QueueView) -> _Side:
    """Keeps only the voices that the policy lets start before those of the other models.

    Between accounts, the shares come before that order. A policy that pauses goes by them alone.
    """
    firsts: dict[Account, tuple[float, int]] = {}
    for bar_s, request in _bars(others, view):
        bar = bar_s, request.id
        firsts[request.account] = min(bar, firsts.get(request.account, bar))
    never = (math.inf, 0)
    for_all = (bar for a, bar in firsts.items() if not (view.policy.pauses or a in yielding))
    first = min(for_all, default=never)
    voices = [
        r
        for r in wanted.voices
        if r.state is State.PAUSED
        or r.at_front
        or (r.arrival_s, r.id) < min(first, firsts.get(r.account, never))
    ]
    return wanted._replace(voices=voices)


def _bar_s(side: _Side, yielding: set[Account], view: QueueView) -> float:
    """Returns the last arrival that may start before all of its requests have."""
    bars = (bar_s for bar_s, request in _bars([side], view) if request.account not in yielding)
    return min(bars, default=math.inf)


def _is_its_turn(wanted: _Side, rivals: list[_Side], others: list[_Side], view: QueueView) -> bool:
    instance = wanted.seat
    yielding = view.queue.over_share()
    bar_s = _bar_s(wanted, yielding, view)
    wanted = _may_pass(wanted, [*rivals, *others], yielding, view)
    owed = any(request.arrival_s <= bar_s for _, request in _bars(rivals, view))
    if (
        instance.wanted_loaded
        or instance.settings.pinned
        or any(request.at_front for request in wanted.voices)
    ):
        return True
    return bool(wanted.voices) and (
        (bar_s <= view.now and not owed)
        or _is_worth_it(wanted, rivals, view)
        or _has_earned_it(wanted, rivals, view)
    )


def _stay(away: Sequence[_Side], loaded: Sequence[_Side], view: QueueView) -> Moves:
    """Nothing moves, but no request starts that the policy puts behind those of absent models."""
    bars = dict[ModelInstance, float]()
    yielding = view.queue.over_share()
    for wanted in away:
        bar_s = _bar_s(wanted, yielding, view)
        for side in _rivals(wanted.seat, loaded, view) or ():
            arrivals = (r.arrival_s for r in side.voices if r.state is State.WAITING)
            # A model that has just been loaded stays open until one of its requests can start.
            if not side.is_fresh or side.running or min(arrivals, default=math.inf) <= bar_s:
                bars[side.seat] = min(bar_s, bars.get(side.seat, bar_s))
    return Moves(open_until_s=bars)


def _next(away: Sequence[_Side], loaded: Sequence[_Side], view: QueueView) -> Moves:
    for side in away:
        if not _rivals(side.seat, loaded, view):
            return Moves(side.seat)
    for wanted in away:
        rivals = _rivals(wanted.seat, loaded, view) or []
        others = [side for side in away if side is not wanted]
        if _is_its_turn(wanted, rivals, others, view):
            return _make_way(wanted, rivals, others, view)
    return _stay(away, loaded, view)


def _next_in_time(away: Sequence[_Side], loaded: Sequence[_Side], view: QueueView) -> Moves:
    """No load begins that would keep a paused answer away for too long."""
    now = view.now
    is_due = view.now >= _back_by_s(away, view)
    if not is_due:
        decided = _next(away, loaded, view)
        coming = next((side for side in away if side.seat is decided.load), None)
        others = (side for side in away if side is not coming)
        if coming is None or now + _visit_s(coming, view) <= _back_by_s(others, view):
            return decided
    first = min(away, key=attrgetter("stalled_since_s")).seat
    rivals = _rivals(first, loaded, view) or []
    leaving = [side.seat for side in rivals]
    busy = [side for side in rivals if side.begun]
    if not busy or (is_due and _served_s(busy, view) >= _TURN_S and not _cannot_return(busy)):
        return Moves(first, leaving, "stall")
    return Moves(open_until_s=dict.fromkeys(leaving, -math.inf))


def moves(instances: Sequence[ModelInstance], elsewhere: set[str], view: QueueView) -> Moves:
    """One replica's next. The models `elsewhere` are in memory on another."""
    now = view.now
    sides = [_side(instance, view) for instance in instances]
    loaded = [side for side in sides if side.seat.state == "loaded"]
    for side in loaded:
        instance = side.seat
        keep_s = side.seat.settings.keep_alive_s
        if not (side.running or instance.waiting or view.queue.for_model(instance.model)):
            if instance.wanted_loaded is False:
                return Moves(unload=[instance], why="operator")
            if (
                keep_s is not None
                and not instance.settings.pinned
                and now - instance.last_used_s >= keep_s
            ):
                return Moves(unload=[instance], why="idle")
    away = [
        side
        for side in sides
        if side.seat.state in ("unloaded", "failed")
        and (
            side.seat.wanted_loaded
            or side.seat.settings.pinned
            or side.stalled_since_s < math.inf
            or (side.voices and side.seat.model not in elsewhere)
        )
    ]
    hopeless = [
        side.seat
        for side in away
        if side.seat.load_blocker
        or not _may_retry(side.seat, now)
        or _rivals(side.seat, loaded, view) is None
    ]
    away = [side for side in away if side.seat not in hopeless]
    if not away or any(instance.state == "loading" for instance in instances):
        return Moves(hopeless=hopeless)
    away.sort(
        key=lambda side: (not side.seat.wanted_loaded, max(side.since_s, side.seat.state_since_s))
    )
    is_fresh = any(side.is_fresh for side in loaded)
    decided = _stay(away, loaded, view) if is_fresh else _next_in_time(away, loaded, view)
    decided.hopeless = hopeless
    return decided
