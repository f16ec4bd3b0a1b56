"""Collects a scheduler's events and progress into the next `SchedulerStats` for the dispatcher."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from scheduler.core.events import Ended, Outcome, Paused, Prefilled, Started, UpstreamUsage
from scheduler.core.request import ReplicaRequest, State
from scheduler.core.scheduler_commands import RequestProgress, SchedulerStats
from scheduler.core.step_plan import KVLayout

# This is what becomes of a preempted request's KV cache, as `Paused.kept` reports it.
KVFate = Literal["host", "recompute", "restart"]


class StatsCollector:
    """Holds all that a scheduler has done since it last reported to the dispatcher."""

    def __init__(self, replica: str) -> None:
        self.obstacle = ""  # Why the next request cannot take a free slot. It outlasts a report.
        self._replica = replica
        self._stats = SchedulerStats(free_cells=0)
        self._progress: dict[int, RequestProgress] = {}

    @property
    def has_updates(self) -> bool:
        """Whether there is more to report than token counts, such as a start or an end."""
        return bool(self._stats.events or self._stats.cache_matches or self._stats.returned)

    def unreported_progress(self) -> Iterable[RequestProgress]:
        return self._progress.values()

    def take(self, free_cells: int) -> SchedulerStats:
        """Returns the collected stats, and starts collecting anew."""
        stats = self._stats
        stats.free_cells = free_cells
        stats.progress = list(self._progress.values())
        stats.obstacle = self.obstacle
        self._stats = SchedulerStats(free_cells=0)
        self._progress.clear()
        return stats

    def add_steps(self, steps: int) -> None:
        self._stats.steps += steps

    def progressed(self, request: ReplicaRequest, work_s: float) -> None:
        """Records how far a request has got, and `work_s` more seconds of work done for it."""
        if request.id in self._progress:
            work_s += self._progress[request.id].work_s
        self._progress[request.id] = RequestProgress(
            request.id, request.computed, request.generated, work_s, request.draft_savings
        )

    def cache_hit_changed(self, request: ReplicaRequest) -> None:
        self._stats.cache_matches[request.id] = (request.cached_tokens, request.offloaded_tokens)

    def returned(self, request: ReplicaRequest, kv_layout: KVLayout | None) -> None:
        """Records that this replica gives an unfinished request back, to be routed again.

        `kv_layout` describes the KV cache that was exported with the request, if any.
        """
        self._stats.returned.append(request.id)
        if kv_layout is not None:
            self._stats.kv_layouts[request.id] = kv_layout

    def started(
        self,
        request: ReplicaRequest,
        now: float,
        offloaded_tokens: int,
        common_tokens: int,
        disk_tokens: int,
    ) -> None:
        """Records that a request has started or resumed running.

        Call it after the request's KV cache is allocated, and before `request.state` changes. The
        prefix cache hit is reported only for a request's first start.
        """
        is_first = request.state is State.WAITING
        disk_tokens = min(disk_tokens, request.computed)
        host_tokens = max(0, min(offloaded_tokens, request.computed) - disk_tokens)
        self._stats.events.append(
            Started(
                t=now,
                id=request.id,
                cached_tokens=request.computed if is_first else 0,
                decoding=not request.prefilling,
                replica=self._replica,
                restored_tokens=host_tokens if is_first else 0,
                disk_tokens=disk_tokens if is_first else 0,
                kept_tokens=0 if is_first else request.computed,
                changed_at=common_tokens if is_first else None,
            )
        )

    def prefilled(self, request: ReplicaRequest, now: float) -> None:
        self._stats.events.append(Prefilled(t=now, id=request.id, replica=self._replica))

    def preempted(
        self,
        request: ReplicaRequest,
        now: float,
        reason: str,
        fate: KVFate,
        cost_s: float,
        in_favor_of: ReplicaRequest | None,
    ) -> None:
        self._stats.events.append(
            Paused(
                t=now,
                id=request.id,
                reason=reason,
                kept=fate,
                generated=request.generated,
                cost_s=cost_s,
                gave_way_to=in_favor_of.id if in_favor_of else None,
                replica=self._replica,
            )
        )

    def ended(
        self, request: ReplicaRequest, now: float, outcome: Outcome, reason: str, called_tool: bool
    ) -> None:
        self._stats.events.append(
            Ended(
                t=now,
                id=request.id,
                outcome=outcome,
                reason=reason,
                output_tokens=request.generated,
                called=called_tool,
                drafts=request.drafts,
                replica=self._replica,
            )
        )

    def set_usage_of_last_end(self, usage: UpstreamUsage) -> None:
        """Adds an upstream's own token counts to the event that `ended` has just recorded."""
        self._stats.events[-1] = replace(self._stats.events[-1], usage=usage)
