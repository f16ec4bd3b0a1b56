"""Says in a word why each waiting request stands where it does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from scheduler.core.policy import View
from scheduler.core.request import Account, Request, State
from scheduler.core.seats import Seat


def reasons(order: Sequence[Request], view: View, seats: Sequence[Seat]) -> Iterator[str]:
    """`order` is the head of the queue. The policy's word counts only where no other holds."""
    # As many as there are free slots wait for something else than a slot.
    obstacles = [s.obstacle for s in seats if s.obstacle for _ in range(s.free_slots)]
    shares, yielding = view.queue.shares, view.queue.far_ahead()
    served = {request.account for request in view.running.values()}

    @cache
    def is_over(account: Account) -> bool:
        leads = (shares.lead_s(account, other) for other in served)
        return account in yielding or max(leads, default=0.0) > shares.slack_s

    worst = order[0].rank  # of those ahead: only the shares put a worse rank before a better
    newest = max(view.running, default=0)  # of those ahead
    oldest_from = list(accumulate((request.id for request in reversed(order)), min))[::-1]
    for position, request in enumerate(order):
        size = "long" if newest > request.id else "short" * (oldest_from[position] < request.id)
        newest = max(newest, request.id)
        passed, worst = request.rank < worst, max(worst, request.rank)
        if view.held:
            yield "held"
        elif seats and not any(seat.is_open_to(request) for seat in seats):
            yield "model"
        elif request.front:
            yield "front"
        elif position < len(obstacles):
            yield obstacles[position]
        elif passed or is_over(request.account):
            yield "share"
        elif request.state is State.PAUSED:
            yield "paused"
        else:
            yield view.policy.reason(request, view) or size or "in turn"
