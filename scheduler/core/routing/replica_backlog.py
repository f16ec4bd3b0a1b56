"""Predicts when a replica will have a free slot and enough KV cache for one more request."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Rank, Request
from scheduler.core.schedule.preemption import reason_to_preempt
from scheduler.core.schedule.start_conditions import headroom

# Instances are shortlisted by how soon they would finish an answer of this length.
_TYPICAL_ANSWER_TOKENS = 100


class EarliestStart(NamedTuple):
    """The earliest point at which a replica could start one more request."""

    wait_s: float
    must_end: int  # How many of the requests ahead of it must end first.
    step_s: float  # The length of a decode step once it has joined the batch.
    batch_mates: int  # How many others would run beside it.


@dataclass(slots=True, eq=False)
class ReplicaLoadForecast:
    """A forecast of one replica's work: its running requests, and those being routed to it.

    All times are seconds from now.
    """

    instance: ModelInstance
    ends: list[tuple[float, int]]  # When each request should end, and the KV cache that it frees.
    free_cells: int
    prefill_s: float  # The time until all the prompts so far are prefilled.
    worst_ranks: tuple[tuple[Account, Rank], ...]  # Each tenant's likeliest to be preempted.
    unplanned_paused: int  # The paused requests there that the router has not planned yet.
    last_start_s: float = 0.0  # When the last request that was planned starts.
    has_queue: bool = False  # A request that was planned has to wait for another to end.
    typical_finish_s: float = 0.0  # When a typical request would finish, if it were planned next.

    @classmethod
    def from_instance(cls, instance: ModelInstance, view: QueueView) -> ReplicaLoadForecast:
        """Forecasts a replica's work from the requests that one of its models is running now."""
        running = instance.running.values()
        step_s = instance.cost.decode_step_s(len(running), sum(each.tokens for each in running))
        prefill_s = sum(_prefill_left_s(each, instance) for each in running if each.prefilling)
        ends = sorted((prefill_s + step_s * each.steps_left, each.tokens) for each in running)
        worst_ranks: dict[Account, Rank] = {}
        if view.policy.pauses and not instance.is_upstream:
            for request in running:
                rank = view.rank_of(request)
                worst_ranks[request.account] = max(rank, worst_ranks.get(request.account, rank))
        paused = len(instance.paused_requests())
        backlog = cls(
            instance, ends, instance.free_cells, prefill_s, tuple(worst_ranks.items()), paused
        )
        backlog._update_typical_finish()
        return backlog

    def copy(self) -> ReplicaLoadForecast:
        """Returns a copy of the forecast, to which the router can add requests independently."""
        return ReplicaLoadForecast(
            self.instance,
            self.ends.copy(),
            self.free_cells,
            self.prefill_s,
            self.worst_ranks,
            self.unplanned_paused,
            typical_finish_s=self.typical_finish_s,
        )

    @property
    def has_free_slot(self) -> bool:
        return not self.has_queue and len(self.ends) < self.instance.slots

    def earliest_start(self, cells: int, must_end: int = 0) -> EarliestStart:
        """Returns when a request of `cells` tokens would get a slot and KV cache on this replica.

        Even if there is room sooner, the forecast has it wait until `must_end` of the requests
        ahead of it have ended.
        """
        instance = self.instance
        free_cells = self.free_cells
        wait_s = self.last_start_s
        ended = 0
        left = len(self.ends)
        while left and (
            ended < must_end
            or left >= instance.slots
            or free_cells < cells + headroom(left, instance.kv_tokens)
        ):
            end_s, freed_cells = self.ends[ended]
            wait_s = max(wait_s, end_s)
            free_cells += freed_cells
            ended += 1
            left -= 1
        context = max(0, instance.kv_tokens - free_cells) + cells
        return EarliestStart(wait_s, ended, instance.cost.decode_step_s(left + 1, context), left)

    def may_preempt_for(self, request: Request, view: QueueView) -> bool:
        """Returns whether the replica may preempt one of its running requests for this one."""
        shares = view.queue.shares
        for account, rank in self.worst_ranks:
            if reason_to_preempt(request, account, rank, shares):
                return True
        return False

    def note_paused_planned(self) -> None:
        """Lowers the count of this replica's preempted requests that the router has yet to place.

        The router calls this once it has chosen where one will resume, on this replica or another.
        """
        self.unplanned_paused -= 1

    def add(self, request: Request, opening: EarliestStart, prefill_s: float) -> None:
        """Adds a request to the forecast, so that requests routed later are forecast behind it.

        `opening` is its start, as `earliest_start` gave it, and `prefill_s` is its prefill time.
        """
        self.free_cells += sum(cells for _, cells in self.ends[: opening.must_end]) - request.tokens
        del self.ends[: opening.must_end]
        self.last_start_s = opening.wait_s
        self.prefill_s = max(self.prefill_s, opening.wait_s) + prefill_s
        if opening.must_end:
            self.has_queue = True
            self.worst_ranks = ()
        insort(self.ends, (self.prefill_s + opening.step_s * request.steps_left, request.tokens))
        self._update_typical_finish()

    def _update_typical_finish(self) -> None:
        mean_cells = sum(cells for _, cells in self.ends) // max(1, len(self.ends))
        opening = self.earliest_start(mean_cells)
        start_s = max(opening.wait_s, self.prefill_s)
        self.typical_finish_s = start_s + _TYPICAL_ANSWER_TOKENS * opening.step_s


def _prefill_left_s(request: Request, instance: ModelInstance) -> float:
    done = request.computed or request.cached_tokens
    return instance.cost.prompt_s(max(0, request.tokens - done), done)
