"""Says for how long a replica's choice of who runs holds, while others wait."""

from __future__ import annotations

from scheduler.core import room
from scheduler.core.lengths import tokens_to_next_edge
from scheduler.core.policy import FOREVER, Floor

MIN_RERANK_STEPS = 8
_SHARE_REVIEW_STEPS = 16


def steps_until_review(floor: Floor) -> int:
    steps, lanes = floor.policy.steady_steps(floor), floor.queue.lanes
    heads = (lane.by_rank[0] for lane in lanes.values())
    if len(lanes) > 1 and not floor.held and any(room.fits(r, floor, []) for r in heads):
        return 1  # the next token may make it the turn of one that fits
    if floor.policy.pauses:
        for request in floor.running.values():
            edge = max(MIN_RERANK_STEPS, tokens_to_next_edge(request.generated))
            shared = len(lanes) > 1 or request.account not in lanes
            steps = min(steps, edge, _SHARE_REVIEW_STEPS if shared else FOREVER)
    return steps
