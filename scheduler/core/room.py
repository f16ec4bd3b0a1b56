"""Decides whether a request fits, and who is paused so that it does."""

from __future__ import annotations

from scheduler.core.policy import View
from scheduler.core.request import Request, Tier

_PAYBACK = 2.0


def pause_cost_s(request: Request, view: View) -> float:
    cost = view.estimates.cost
    if view.pool.can_save(request):
        return 2 * cost.copy_s * view.pool.saved_cells(request)
    return cost.prompt_s(request.computed)


def fits(request: Request, view: View, without: list[Request]) -> bool:
    staying = len(view.running) - len(without)
    # Room for everyone to grow a little, or a start would be undone a step later.
    headroom = (staying + 1) * min(16, view.pool.capacity // 128) if staying else 0
    cells = view.pool.available + sum(map(view.pool.held_by, without))
    return staying < view.settings.slots and request.tokens + headroom <= cells


def worst_first(view: View) -> list[Request]:
    """The running requests, from the first to give way. Their ranks must be fresh."""
    ahead = {
        request.account
        for request in view.running.values()
        for waiting in view.queue.lanes
        if view.queue.lead_s(request.account, waiting) > view.queue.slack_s
    }
    return sorted(
        view.running.values(),
        key=lambda r: (r.account in ahead and not r.front, r.rank),
        reverse=True,
    )


def _gives_way(running: Request, waiting: Request, view: View) -> bool:
    if running.front or waiting.front:
        return not running.front
    # Between half the slack and the whole, neither unseats the other; so they cannot take turns.
    lead_s = view.queue.lead_s(running.account, waiting.account)
    unfair = lead_s > view.queue.slack_s
    if not unfair and (waiting.rank > running.rank or lead_s < -view.queue.slack_s / 2):
        return False
    gain_s = view.estimates.index_s(running) * view.settings.slots
    if not unfair and waiting.rank[0] is running.rank[0]:
        gain_s = min(gain_s, running.rank[1] - waiting.rank[1])
        if waiting.rank[0] is Tier.PROMOTED:
            return False
    # A copy stalls every running request.
    return gain_s > _PAYBACK * pause_cost_s(running, view) * len(view.running)


def displaced_by(waiting: Request, view: View, spared: set[int]) -> list[Request] | None:
    """Whom to pause for this request, or None if no swap is both enough and worth its cost."""
    victims: list[Request] = []
    for running in worst_first(view):
        if running.id not in spared and _gives_way(running, waiting, view):
            victims.append(running)
            if fits(waiting, view, victims):
                return victims
    return None
