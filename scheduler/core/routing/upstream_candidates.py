"""Narrows down the upstreams that a request may be routed to, before their costs are compared.

An upstream's step times are known only roughly, and one that gets no requests is never measured.
So costs alone would move conversations for a guessed gain, and could leave an upstream idle.
"""

from __future__ import annotations

from scheduler.core.routing.prefix_affinity import ConversationTracker
from scheduler.core.routing.replica_backlog import ReplicaLoadForecast
from scheduler.core.routing.request_placement import Placement

# Upstreams that each hold a request back pass it between them at most once in this time.
_MIN_STAY_S = 0.25
# A turn waits for the upstream that has its conversation for this many times the prefill it saves.
_WAIT_FACTOR = 4.0


def narrow_upstreams(
    backlogs: list[ReplicaLoadForecast],
    placement: Placement,
    conversations: ConversationTracker,
    now: float,
) -> list[ReplicaLoadForecast]:
    """Returns the upstream that has a request's conversation, or else the least loaded ones."""
    request = placement.request
    backlogs = [each for each in backlogs if each.instance.obstacle != "upstream"] or backlogs
    holders = [each for each in backlogs if each.instance is placement.instance]
    if holders and now < placement.sent_s + _MIN_STAY_S:
        return holders
    home = None
    if request.spec.conversation != request.id:
        instance = conversations.instance_with_prefix(request)
        home = next((each for each in backlogs if each.instance is instance), None)
    if home is not None:
        cached_tokens = conversations.cached_tokens_on(request, home.instance)
        saved_s = home.instance.cost.prompt_s(cached_tokens)
        has_space = home.has_free_slot and not home.instance.obstacle
        if cached_tokens and (has_space or now < request.arrival_s + _WAIT_FACTOR * saved_s):
            return [home, *holders]
    least_load = min((_load(each) for each in backlogs if each.has_free_slot), default=None)
    if least_load is None:
        return backlogs
    kept = (home, *holders)
    return [each for each in backlogs if each in kept or _load(each) == least_load]


def _load(backlog: ReplicaLoadForecast) -> float:
    return len(backlog.ends) / backlog.instance.max_slots
