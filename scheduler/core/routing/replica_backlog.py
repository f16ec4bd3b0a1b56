"""Foresees when one replica will have room, as requests are planned onto it."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Rank, Request, State
from scheduler.core.schedule.preemption import headroom

_USUAL_TOKENS = 100


class Opening(NamedTuple):
    """Room for one more, once so many of those before it have ended."""

    wait_s: float
    ended: int
    step_s: float  # with it
    beside: int  # others


@dataclass(slots=True, eq=False)
class Backlog:
    """Times are from now."""

    seat: ModelInstance
    ends: list[tuple[float, int]]  # when each is expected to end, and the cells that it frees
    cells: int  # free
    reading_s: float  # until the prompts before it are read
    rivals: tuple[tuple[Rank, Account], ...]  # each account's worst that runs
    paused: int  # that have yet to be planned
    from_s: float = 0.0  # the start of the last that was planned
    blocked: bool = False  # one that was planned has to wait
    prospect_s: float = 0.0  # when a usual request would finish

    @classmethod
    def of(cls, instance: ModelInstance, view: QueueView) -> Backlog:
        running = instance.running.values()
        cost = instance.cost
        step_s = cost.decode_step_s(len(running), sum(r.tokens for r in running))
        reading_s = sum(
            cost.prompt_s(max(0, r.tokens - done), done)
            for r in running
            if r.prefilling
            for done in [r.computed or r.cached_tokens]
        )
        ends = sorted((reading_s + step_s * r.steps_left, r.tokens) for r in running)
        worst: dict[Account, Rank] = {}
        for request in running if view.policy.pauses else ():
            rank = view.rank_of(request)
            if not request.at_front:
                worst[request.account] = max(rank, worst.get(request.account, rank))
        rivals = tuple((rank, account) for account, rank in worst.items())
        paused = sum(r.state is State.PAUSED for r in instance.waiting.values())
        backlog = cls(instance, ends, instance.free_cells, reading_s, rivals, paused)
        backlog._look_ahead()
        return backlog

    def copy(self) -> Backlog:
        known = (self.cells, self.reading_s, self.rivals, self.paused)
        return Backlog(self.seat, self.ends.copy(), *known, prospect_s=self.prospect_s)

    @property
    def has_a_slot(self) -> bool:
        return not self.blocked and len(self.ends) < self.seat.slots

    def opening(self, cells: int, after: int = 0) -> Opening:
        """No sooner than `after` so many have ended."""
        instance = self.seat
        ends = self.ends
        free = self.cells
        ended = 0
        wait_s = self.from_s
        while (left := len(ends) - ended) and (
            ended < after
            or left >= instance.slots
            or free < cells + headroom(left, instance.kv_tokens)
        ):
            wait_s = max(wait_s, ends[ended][0])
            free = free + ends[ended][1]
            ended = ended + 1
        context = max(0, instance.kv_tokens - free) + cells
        return Opening(wait_s, ended, instance.cost.decode_step_s(left + 1, context), left)

    def gives_way(self, request: Request, view: QueueView) -> bool:
        """Whether the replica would think of pausing another for it."""
        shares = view.queue.shares
        for rank, account in self.rivals:
            lead_s = shares.lead_s(account, request.account)
            if request.at_front or lead_s > shares.slack_s:
                return True
            if request.rank < rank and lead_s >= -shares.slack_s / 2:
                return True
        return False

    def add(self, request: Request, opening: Opening, reading_s: float) -> None:
        self.cells += sum(cells for _, cells in self.ends[: opening.ended]) - request.tokens
        del self.ends[: opening.ended]
        self.from_s = opening.wait_s
        self.reading_s = max(self.reading_s, opening.wait_s) + reading_s
        if opening.ended:
            self.blocked = True
            self.rivals = ()
        insort(self.ends, (self.reading_s + opening.step_s * request.steps_left, request.tokens))
        self._look_ahead()

    def _look_ahead(self) -> None:
        opening = self.opening(sum(cells for _, cells in self.ends) // max(1, len(self.ends)))
        self.prospect_s = max(opening.wait_s, self.reading_s) + _USUAL_TOKENS * opening.step_s
