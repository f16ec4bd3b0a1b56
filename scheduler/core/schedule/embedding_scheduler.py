"""Schedules a model that embeds or reranks. A request is many inputs, read a few in each step."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.queueing.policy import FOREVER, Policy
from scheduler.core.request import ReplicaRequest
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.settings import NO_KV_CACHE, Settings
from scheduler.core.step_plan import BatchItem, StepPlan

MAX_INPUTS_PER_STEP = 64  # in a step


class EmbeddingScheduler(Scheduler):
    """It keeps nothing between steps, so a pause is free, and its pool is only a count."""

    def __init__(
        self, name: str, settings: Settings, policies: Mapping[str, Policy], cost: CostModel
    ) -> None:
        unbounded = replace(
            settings, kv_tokens=NO_KV_CACHE, host_tokens=None, cached_prefixes=FOREVER, pause=None
        )
        super().__init__(name, unbounded, policies, cost)
        self.input_ends: dict[
            int, Sequence[int]
        ] = {}  # of each request's inputs, set before its offer

    def _empty_pool(self) -> None:
        """What has been read stays read."""

    def _give_back(self, request: ReplicaRequest, with_state: bool = False) -> None:
        """It has no state to send."""
        super()._give_back(request)

    def _fill(self) -> StepPlan:
        """Whole inputs, for no longer than a gap between another model's tokens."""
        floor = self.view
        running = self.view.running.values()
        self.input_ends = {id: ends for id, ends in self.input_ends.items() if id in self.requests}
        yielding = floor.queue.shares.over_share({request.account for request in running})
        for request in running:
            floor.update_rank(request)
        affordable = int(floor.settings.token_gap_s / max(self.cost.prefill_s, 1e-12))
        room = min(affordable, floor.settings.step_tokens or FOREVER)
        places = MAX_INPUTS_PER_STEP
        feeds: list[BatchItem] = []
        for request in sorted(
            running, key=lambda r: (not r.at_front, r.account in yielding, r.rank)
        ):
            ends = self.input_ends[request.id]
            start = request.computed
            first = bisect_right(ends, start)
            fitting = min(bisect_right(ends, start + room), first + places)
            last = max(fitting, first + (not feeds))
            if last == first:
                break
            feeds.append(BatchItem(request.id, start, ends[last - 1] - start, last == len(ends)))
            room = room - feeds[-1].num_tokens
            places = places - (last - first)
        return StepPlan([], feeds, StepWork(prefill=sum(feed.num_tokens for feed in feeds)))
