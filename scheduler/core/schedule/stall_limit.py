"""Keeps a begun answer from standing still for longer than `max_stall_s`.

Before that it gets a turn: a slot that nobody may take, for long enough to be worth the copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter

from scheduler.core.queueing.policy import ReplicaView
from scheduler.core.request import ReplicaRequest
from scheduler.core.schedule.preemption import PAYBACK, fits, pause_cost_s

TURNS_PER_LIMIT = 30  # that a slot can give within the limit, where copies are cheap
_CHUNKED = 3.0  # a prompt is read that much slower beside running answers
# The turns may take so much of the slots' time, by whom a pause is for. So a key's own pauses
# never use up what another key needs.
_OWN_LOAD = 0.5
_FELLOWS_LOAD = 0.6
_STRANGERS_LOAD = 0.75


def _return_s(request: ReplicaRequest, floor: ReplicaView) -> float:
    """From getting a slot to its next token."""
    cost = floor.estimates.cost
    step_s = floor.estimates.step_s + floor.settings.token_gap_s
    if request.prefilling:
        return _CHUNKED * floor.estimates.prefill_s(request) + step_s
    copy_s = 2 * cost.copy_s * floor.kv_cache.offload_size(request)
    # Copies longer than a gap are spread over steps, which may then take as long again.
    return (2 * copy_s if copy_s > floor.settings.token_gap_s else copy_s) + step_s


def turn_s(request: ReplicaRequest, floor: ReplicaView) -> float:
    return _turn_s(_return_s(request, floor), floor.settings.max_stall_s or 0.0)


def _turn_s(return_s: float, limit_s: float) -> float:
    return max(limit_s / TURNS_PER_LIMIT, min(PAYBACK * return_s, limit_s / 4), return_s)


def next_due(floor: ReplicaView) -> tuple[float, ReplicaRequest | None]:
    """When the longest stalled must get its turn, so that each of those behind it still can."""
    limit_s = floor.settings.max_stall_s
    if limit_s is None or not floor.stalled:
        return math.inf, None
    stalled = sorted(floor.stalled.values(), key=lambda request: request.last_token_s)
    due_s = math.inf
    ahead_s = 0.0
    # Memory may hold fewer than the slots do.
    lanes = max(1, min(floor.batch_rows, floor.kv_cache.capacity // max(r.tokens for r in stalled)))
    for request in stalled:
        return_s = _return_s(request, floor)
        own_s = _turn_s(return_s, limit_s)
        latest_s = request.last_token_s + limit_s - return_s
        due_s = min(due_s, latest_s - own_s - ahead_s)
        ahead_s += own_s / lanes
    return due_s, stalled[0]


def _load(floor: ReplicaView, more: Sequence[ReplicaRequest] = ()) -> float:
    """The share of the slots' time that the stalled need for their turns."""
    turns_s = sum(turn_s(request, floor) for request in (*floor.stalled.values(), *more))
    return turns_s / (floor.batch_rows * (floor.settings.max_stall_s or math.inf))


def _allowed_load(paused: ReplicaRequest, waiting: ReplicaRequest) -> float:
    if paused.account == waiting.account:
        return _OWN_LOAD
    return (
        _FELLOWS_LOAD
        if paused.account.key_account == waiting.account.key_account
        else _STRANGERS_LOAD
    )


def can_afford(victims: list[ReplicaRequest], waiting: ReplicaRequest, floor: ReplicaView) -> bool:
    """Whether these may be paused by choice: their turns, with the others', must fit the limit."""
    begun = [request for request in victims if request.generated]
    if (limit_s := floor.settings.max_stall_s) is None or not begun:
        return True
    back_in_time = all(_CHUNKED * pause_cost_s(r, floor) < limit_s / 2 for r in begun)
    return back_in_time and _load(floor, begun) <= min(_allowed_load(r, waiting) for r in begun)


def in_its_place(head: ReplicaRequest, floor: ReplicaView) -> ReplicaRequest:
    """Whoever has too many answers paused goes on with one of those, and begins no other."""
    if head.generated or head.at_front or (load := _load(floor)) <= _OWN_LOAD:
        return head
    own = (r for r in floor.stalled.values() if r.account.key_account == head.account.key_account)
    owed = [r for r in own if load > _allowed_load(r, head) and fits(r, floor)]
    return min(owed, key=attrgetter("rank"), default=head)
