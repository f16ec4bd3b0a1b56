"""Spreads a starting request's KV copies over several steps, so that other requests keep decoding.

The copies restore its prefix from host memory, and offload other prefixes to make space. The KV
cache manager records them all as done at once, and the engine carries them out over the next steps.
Meanwhile the running requests put their new tokens in a few cells that were freed for them first.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

from scheduler.core.cost_model import CostModel
from scheduler.core.queueing.policy import ReplicaView
from scheduler.core.request import ReplicaRequest
from scheduler.core.step_plan import CacheOp, CopyOp, StepPlan


class ChunkedCopy:
    """The KV cache copies that one starting request needs, handed out a few in each step.

    The running requests need space for new tokens meanwhile. So the first step runs `spare_ops`,
    the cache operations that free `spare_cells` tokens of KV cache for them.
    """

    def __init__(self, request_id: int, spare_ops: list[CacheOp], spare_cells: int) -> None:
        self.request_id = request_id
        self._spare_ops = spare_ops
        self._spare_cells = spare_cells
        self._queued = deque[CacheOp]()

    @property
    def is_done(self) -> bool:
        return not self._queued

    def take_for_step(self, decodes: StepPlan, view: ReplicaView, cost: CostModel) -> list[CacheOp]:
        """Removes and returns the KV copies to make before the next decode step.

        They take about `--token-gap` seconds, or the step's own time if that is longer. All
        remaining copies are returned if nothing is decoding, or if the decoding requests have used
        up the KV cache that was set aside for them.
        """
        self._queued += view.kv_cache.take_ops()
        self._spare_cells -= len(decodes.batch)
        if not decodes.batch or self._spare_cells < 0:
            return self.take_all(())
        ops = self._spare_ops
        self._spare_ops = []
        budget_s = max(view.settings.token_gap_s, cost.step_s(decodes.work))
        budget_cells = budget_s / max(cost.copy_s, 1e-12)
        budget_cells -= sum(op.size for op in ops if isinstance(op, CopyOp))
        has_progressed = bool(ops)  # Each step makes some progress, even beyond its budget.
        while self._queued:
            op = self._queued[0]
            if isinstance(op, CopyOp):
                if has_progressed and op.size > budget_cells:
                    break
                budget_cells -= op.size
                has_progressed = True
            ops.append(self._queued.popleft())
        return ops

    def take_all(self, later_ops: Iterable[CacheOp]) -> list[CacheOp]:
        """Removes and returns all KV cache operations not yet handed out, then `later_ops`."""
        ops = [*self._spare_ops, *self._queued, *later_ops]
        self._spare_ops = []
        self._queued.clear()
        return ops


def allocate(request: ReplicaRequest, view: ReplicaView, cost: CostModel) -> ChunkedCopy | None:
    """Allocates a starting request's KV cache.

    Returns a `ChunkedCopy` if the copies to and from host memory would delay the running answers
    too much for one step, and otherwise None.
    """
    cache = view.kv_cache
    offload_idle = _should_offload_idle(request, view)
    if offload_idle:
        evicted_cells = cache.idle_cells
    else:
        needed_cells = request.tokens - request.cached_tokens + request.offloaded_tokens
        evicted_cells = min(cache.idle_cells, max(0, needed_cells - cache.free))
    copy_s = cost.copy_s * (request.offloaded_tokens + evicted_cells)
    copy_steps = copy_s / view.settings.token_gap_s
    streams = sum(1 for other in view.running.values() if not other.prefilling)
    if not streams or copy_steps <= 1:
        cache.allocate(request, offload_idle)
        return None
    # Whole pages fill a step's budget badly, so the copies may take twice as many steps.
    stream_growth = streams * (2 * math.ceil(copy_steps) + 1)
    spare_cells = max(0, min(stream_growth, cache.cells_left_after(request)))
    spare_ops = cache.allocate(request, offload_idle, spare_cells)
    return ChunkedCopy(request.id, spare_ops, spare_cells)


def _should_offload_idle(request: ReplicaRequest, view: ReplicaView) -> bool:
    """Returns whether to move unused cached prefixes to host memory as a request starts.

    On some backends, every token in the KV cache slows each step, even if no request uses it. The
    move is made if the time saved over this request exceeds that of copying out and back.
    """
    cost = view.estimates.cost
    cell_step_s = cost.idle_cell_s(len(view.running) + 1)
    if not cell_step_s:
        return False
    cell_s = cell_step_s * request.predicted_length.expected_remaining(request.generated)
    if cost.dense:
        cell_s += cost.masked_s * max(0, request.tokens - request.cached_tokens)
    return cell_s > 2 * cost.copy_s
