"""Decides which of a replica's models are in memory. It changes nothing.

A swap is a set-up time. So a loaded model serves its work before it leaves, and leaves early only
once the waiting on the other side has cost more than the swap would cost its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from scheduler.core.policy import View
from scheduler.core.request import Request, State
from scheduler.core.seats import Seat

_SLOWER = 1.25  # than the last, that a load is allowed to be where a stall's limit is at stake
_TURN_S = 1.0  # from a load's end to a paused answer's next token
_FIRST_RETRY_S, _LAST_RETRY_S = 10.0, 600.0


@dataclass
class Moves:
    load: Seat | None = None
    unload: list[Seat] = field(default_factory=list)
    why: str = ""
    open_until_s: dict[Seat, float] = field(default_factory=dict)
    hopeless: list[Seat] = field(default_factory=list)  # their requests cannot be served


class _Side(NamedTuple):
    """What waits for one model, or runs on it."""

    seat: Seat
    voices: list[Request]  # each account has as many as there are slots, so a flood is no louder
    running: list[Request]
    stalled_since_s: float  # of the answer that has stood still longest
    work_s: float

    @property
    def since_s(self) -> float:
        return min((request.arrival_s for request in self.voices), default=math.inf)


def _side(seat: Seat, view: View) -> _Side:
    queue, estimates = view.queue.of(seat.model), view.estimates_of(seat.model)
    paused = [r for r in seat.waiting.values() if r.state is State.PAUSED]
    running = list(seat.begun.values())
    voices: list[Request] = []
    for lane in () if view.held else queue.lanes.values():
        own = dict.fromkeys((*lane.unpromoted[:1], *lane.by_rank[: seat.slots]))
        voices += list(own)[: max(2, seat.slots)]
    return _Side(
        seat,
        voices,
        running,
        min((r.since_s for r in paused if r.generated), default=math.inf),
        queue.work_s + sum(map(estimates.size_s, running)),
    )


def _fit(seats: Sequence[Seat], view: View) -> bool:
    settings = view.settings
    room = math.inf if settings.room_bytes is None else settings.room_bytes
    together = sum(seat.terms.size_bytes for seat in seats) <= room or len(seats) == 1
    return together and len(seats) <= (settings.max_loaded or math.inf)


def _rivals(seat: Seat, loaded: Sequence[_Side], view: View) -> list[_Side] | None:
    """Those that must leave for it: the idle before the busy, and no more than need be."""

    def dearness(side: _Side) -> tuple[bool, float, float]:
        return side.seat.terms.pinned, side.work_s, side.seat.used_s

    staying, leaving = [seat], []
    begun = any(request.state is State.PAUSED for request in seat.waiting.values())
    for side in sorted(loaded, key=dearness, reverse=True):
        if _fit([*staying, side.seat], view):
            staying.append(side.seat)
        elif side.seat.terms.pinned and not begun:  # no pin ends an answer that has begun
            return None
        else:
            leaving.append(side)
    return leaving


def _may_retry(seat: Seat, now: float) -> bool:
    """Each try may push out a model that works."""
    rest_s = min(_LAST_RETRY_S, _FIRST_RETRY_S * 2 ** min(seat.failures - 1, 16))
    return seat.state != "failed" or now >= seat.since_s + rest_s


def _visit_s(seat: Seat) -> float:
    return _SLOWER * seat.load_s + _TURN_S


def _back_by_s(sides: Iterable[_Side], view: View) -> float:
    """When their loads must begin, one after another, to keep the limit on stalls."""
    limit_s = view.settings.max_stall_s or math.inf
    due_s, ahead_s = math.inf, 0.0
    for side in sorted(sides, key=attrgetter("stalled_since_s")):
        ahead_s += _visit_s(side.seat)
        due_s = min(due_s, side.stalled_since_s + limit_s - ahead_s)
    return due_s


def _had_their_turn(rivals: Sequence[_Side], view: View) -> bool:
    return all(view.now >= side.seat.since_s + _TURN_S for side in rivals)


def _is_worth_it(wanted: _Side, rivals: Sequence[_Side], view: View) -> bool:
    now = view.now
    from_s = max(side.seat.since_s for side in rivals)
    waited = sum(r.weight * (now - max(r.arrival_s, from_s)) for r in wanted.voices)
    cost = 0.0
    for side in rivals:
        away_s = wanted.seat.load_s + wanted.work_s + side.seat.load_s
        present = side.voices + side.running
        cost += away_s * sum(request.weight for request in present)
        # More will come meanwhile, if they have kept coming while the other side waited.
        came = [t for t in side.seat.arrivals if t > max(wanted.since_s, now - away_s)]
        if came and (present or now - came[-1] < min(side.seat.load_s, 2 * away_s / len(came))):
            cost += away_s * min(len(came) / 2, side.seat.slots) * wanted.voices[0].weight
    return waited >= cost


def _may_pause(wanted: _Side, rivals: Sequence[_Side], others: Sequence[_Side], view: View) -> bool:
    """Whether what has begun is put away now, or is let finish."""
    now, begun = view.now, [request for side in rivals for request in side.running]
    if not view.policy.pauses or any(side.stalled_since_s < math.inf for side in others):
        return False
    if wanted.seat.terms.pinned or _cannot_return(rivals):  # A pinned model would not leave again.
        return False
    if not _had_their_turn(rivals, view):
        return False
    sizes = [view.estimates_of(r.model).size_s(r) for r in begun]
    stalled = (
        side._replace(stalled_since_s=min(now, side.stalled_since_s))
        for side in filter(_has_begun, rivals)
    )
    stay_s = _back_by_s(stalled, view) - now - _SLOWER * wanted.seat.load_s
    waited_s = now - max(wanted.since_s, *(side.seat.since_s for side in rivals))
    # If they must come back before the other's work is done, that takes two swaps more.
    swaps_s = wanted.seat.load_s + max(side.seat.load_s for side in rivals)
    extra_s = swaps_s * (0.5 if wanted.work_s < stay_s else 2.0)
    return stay_s > _TURN_S + swaps_s / 4 and max(sum(sizes), waited_s / 4) > extra_s


def _cannot_return(sides: Sequence[_Side]) -> bool:
    return any(side.seat.blocked and _has_begun(side) for side in sides)


def _has_begun(side: _Side) -> bool:
    return bool(side.running) or any(r.state is State.PAUSED for r in side.seat.waiting.values())


def _swap(wanted: _Side, rivals: list[_Side], others: list[_Side], view: View) -> Moves:
    seat, estimates = wanted.seat, view.estimates_of(wanted.seat.model)
    leaving = [side.seat for side in rivals]
    bars = (view.policy.bars_from_s(request, estimates) for request in wanted.voices)
    bar_s = min(bars, default=math.inf)
    owed = any(
        r.arrival_s <= bar_s for side in rivals for r in side.voices if r.state is State.WAITING
    )
    urged = seat.wish or seat.terms.pinned or any(request.front for request in wanted.voices)
    # A model that has only just come serves what it came for.
    fresh = any(side.voices and side.seat.used_s <= side.seat.since_s for side in rivals)
    # Where the policy lets nobody pass, those of the loaded model that came first go first too.
    in_order = owed and bar_s <= wanted.since_s
    worth_it = wanted.voices and not (fresh or in_order) and _is_worth_it(wanted, rivals, view)
    if not (urged or worth_it or (bar_s <= view.now and not owed)):
        return Moves(open_until_s=dict.fromkeys(leaving, bar_s))
    if any(map(_has_begun, rivals)) and not _may_pause(wanted, rivals, others, view):
        return Moves(open_until_s=dict.fromkeys(leaving, -math.inf))
    return Moves(seat, leaving, "crowded")


def _next(away: Sequence[_Side], loaded: Sequence[_Side], view: View) -> Moves:
    for side in away:
        if not _rivals(side.seat, loaded, view):
            return Moves(side.seat)
    wanted, *others = away
    return _swap(wanted, _rivals(wanted.seat, loaded, view) or [], others, view)


def _next_in_time(away: Sequence[_Side], loaded: Sequence[_Side], view: View) -> Moves:
    """No load begins that would keep a paused answer away for too long."""
    now, is_due = view.now, view.now >= _back_by_s(away, view)
    if not is_due:
        decided = _next(away, loaded, view)
        others = (side for side in away if side.seat is not decided.load)
        if decided.load is None or now + _visit_s(decided.load) <= _back_by_s(others, view):
            return decided
    first = min(away, key=attrgetter("stalled_since_s")).seat
    rivals = _rivals(first, loaded, view) or []
    leaving, busy = [side.seat for side in rivals], list(filter(_has_begun, rivals))
    if not busy or (is_due and _had_their_turn(busy, view) and not _cannot_return(busy)):
        return Moves(first, leaving, "stall")
    return Moves(open_until_s=dict.fromkeys(leaving, -math.inf))


def moves(seats: Sequence[Seat], elsewhere: set[str], view: View) -> Moves:
    """One replica's next. The models `elsewhere` are in memory on another."""
    now, sides = view.now, [_side(seat, view) for seat in seats]
    loaded = [side for side in sides if side.seat.state == "loaded"]
    for side in loaded:
        seat, keep_s = side.seat, side.seat.terms.keep_alive_s
        if not (side.running or seat.waiting or view.queue.of(seat.model)):
            if seat.wish is False:
                return Moves(unload=[seat], why="operator")
            if keep_s is not None and not seat.terms.pinned and now - seat.used_s >= keep_s:
                return Moves(unload=[seat], why="idle")
    away = [
        side
        for side in sides
        if side.seat.state in ("unloaded", "failed")
        and (
            side.seat.wish
            or side.seat.terms.pinned
            or side.stalled_since_s < math.inf
            or (side.voices and side.seat.model not in elsewhere)
        )
    ]
    hopeless = [
        side.seat
        for side in away
        if side.seat.blocked
        or not _may_retry(side.seat, now)
        or _rivals(side.seat, loaded, view) is None
    ]
    away = [side for side in away if side.seat not in hopeless]
    if not away or any(seat.state == "loading" for seat in seats):
        return Moves(hopeless=hopeless)
    away.sort(key=lambda side: (not side.seat.wish, side.since_s))
    decided = _next_in_time(away, loaded, view)
    decided.hopeless = hopeless
    return decided
