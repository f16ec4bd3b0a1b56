"""Says for how long a replica's choice of who runs holds, while others wait."""

from __future__ import annotations

import math

from scheduler.core.length_distribution import tokens_to_next_edge
from scheduler.core.queueing.policy import FOREVER, ReplicaView
from scheduler.core.schedule import preemption, stall_limit

MIN_RERANK_STEPS = 8
_SHARE_REVIEW_STEPS = 16


def steps_until_review(floor: ReplicaView) -> int:
    if not floor.queue:
        return FOREVER
    steps = floor.policy.steady_steps(floor)
    lanes = floor.queue.by_account
    heads = (lane.by_rank[0] for lane in lanes.values())
    if len(lanes) > 1 and not floor.held and any(preemption.fits(r, floor) for r in heads):
        return 1  # the next token may make it the turn of one that fits
    if floor.policy.pauses:
        for request in floor.running.values():
            edge = max(MIN_RERANK_STEPS, tokens_to_next_edge(request.generated))
            shared = len(lanes) > 1 or request.account not in lanes
            steps = min(steps, edge, _SHARE_REVIEW_STEPS if shared else FOREVER)
    return steps


def next_review_s(floor: ReplicaView) -> float:
    """When a stalled answer's turn begins or ends."""
    turns = (r.slice_ends_s or 0.0 for r in floor.running.values() if floor.queue)
    return min(
        (t for t in (stall_limit.next_due(floor)[0], *turns) if t > floor.now), default=math.inf
    )


def steps_that_hold(floor: ReplicaView, decodes: int, steady: int, in_time: float) -> int:
    """Of a plan that only decodes. So many steps are `in_time` for the next review."""
    to_cap = min(r.max_tokens - r.generated for r in floor.running.values())
    steps = min(steady, to_cap, floor.kv_cache.free // decodes + 1)
    if decodes < len(floor.running):  # a prompt waits for these to end, but not for ever
        steps = min(steps, MIN_RERANK_STEPS)
    return max(1, min(steps, int(0.9 * in_time))) if in_time < math.inf else steps
