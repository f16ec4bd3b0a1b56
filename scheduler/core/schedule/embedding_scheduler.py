"""Schedules an embedding or reranking model, whose requests are lists of independent inputs."""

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

# The engine gives each input of a step a sequence of its own, and has this many.
MAX_INPUTS_PER_STEP = 64


class EmbeddingScheduler(Scheduler):
    """A scheduler that treats a request's inputs as one long prompt, cut only between inputs.

    The model keeps no state between steps. So preemption is free, and the KV cache is unlimited and
    serves only to remember how far each request has got.
    """

    def __init__(
        self, name: str, settings: Settings, policies: Mapping[str, Policy], cost: CostModel
    ) -> None:
        unlimited = replace(
            settings, kv_tokens=NO_KV_CACHE, host_tokens=None, cached_prefixes=FOREVER, pause=None
        )
        super().__init__(name, unlimited, policies, cost)
        # The caller puts the position at which each input ends here, before it adds the request.
        self.input_ends: dict[int, Sequence[int]] = {}

    def _build_batch(self) -> StepPlan:
        """Returns the next step's batch of whole inputs, from the most urgent requests first.

        The batch is sized to take at most `--token-gap` seconds, since other models' streams on the
        GPU wait for it. It always has at least one input, however long.
        """
        view = self.view
        self.input_ends = {id: ends for id, ends in self.input_ends.items() if id in self.requests}
        running = list(self.running.values())
        over_share = self.waiting.shares.over_share({request.account for request in running})
        for request in running:
            view.update_rank(request)
        running.sort(
            key=lambda request: (not request.at_front, request.account in over_share, request.rank)
        )
        tokens_in_gap = int(view.settings.token_gap_s / max(self.cost.prefill_s, 1e-12))
        token_budget = min(tokens_in_gap, view.settings.step_tokens or FOREVER)
        input_budget = MAX_INPUTS_PER_STEP
        batch: list[BatchItem] = []
        for request in running:
            ends = self.input_ends[request.id]
            start = request.computed
            done = bisect_right(ends, start)
            inputs = min(bisect_right(ends, start + token_budget) - done, input_budget)
            if inputs <= 0:
                if batch:
                    break
                inputs = 1  # A step takes at least one input, however long.
            tokens = ends[done + inputs - 1] - start
            batch.append(BatchItem(request.id, start, tokens, samples=done + inputs == len(ends)))
            token_budget -= tokens
            input_budget -= inputs
        return StepPlan([], batch, StepWork(prefill=sum(item.num_tokens for item in batch)))

    def _evict_all(self) -> None:
        """Evicts nothing, so that inputs which are done stay done while the model is unloaded."""

    def _return_to_dispatcher(self, request: ReplicaRequest, with_kv: bool = False) -> None:
        super()._return_to_dispatcher(request, with_kv=False)  # There is no KV cache to export.
