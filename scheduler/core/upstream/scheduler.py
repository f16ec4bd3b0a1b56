"""The scheduler of one model on one upstream. It chooses what to send, and never preempts.

The simulator steps it as it does any `Scheduler`. A live upstream takes its own steps, so the live
replica calls `start_requests` after each command, after each end and at `next_check_s`:

    for request in scheduler.start_requests(now):
        send(request)  # This leads to `note_progress`, and then to `finish` or `requeue`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from msgspec.structs import replace

from scheduler.core.cost_model import CostModel
from scheduler.core.events import Outcome, UpstreamUsage
from scheduler.core.queueing.policy import FOREVER, Policy
from scheduler.core.request import ReplicaRequest
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.scheduler_commands import SchedulerStats, UpstreamLimit
from scheduler.core.settings import NO_KV_CACHE, Settings
from scheduler.core.step_plan import RequestOutput

# The tokens of a live answer are not known, so this stands for each in the prefix tree.
_UNKNOWN_TOKEN = 0


class UpstreamScheduler(Scheduler):
    """Holds requests back until the upstream can run them at once.

    Its `kv_cache` is an estimate of what the upstream has cached. That cache has no size of its
    own, since a prompt is never refused on an estimate. Instead, its least recently used prefixes
    are evicted down to the upstream's size, as the upstream's own are.
    """

    def __init__(
        self, name: str, settings: Settings, policies: Mapping[str, Policy], cost: CostModel
    ) -> None:
        unlimited = replace(
            settings, kv_tokens=NO_KV_CACHE, host_tokens=0, pause=None, draft_rows=0
        )
        super().__init__(name, unlimited, policies, cost)
        self.limit = UpstreamLimit(settings.slots, settings.kv_tokens)
        # The caller puts the number of a request's answers here, if it asks for several.
        self.answers: dict[int, int] = {}
        self.next_check_s = math.inf  # When time alone may next let a request start.
        self._blocked_until_s = -math.inf
        self._usages: dict[int, UpstreamUsage] = {}  # For each request that has been sent.

    # The live interface.

    def set_limit(self, slots: int, kv_tokens: int = 0) -> None:
        """Sets how many requests the upstream takes at once, and its KV cache's size if known.

        `--slots N` overrides `slots`, unless that is 0, which keeps every request from starting.
        """
        settings = self.view.settings
        if slots:
            slots = min(slots, settings.slots) if settings.auto_slots else settings.slots
        self.limit = UpstreamLimit(slots, kv_tokens or NO_KV_CACHE)

    def start_requests(self, now: float) -> list[ReplicaRequest]:
        """Starts the requests that should be sent now, and returns them."""
        self._set_clock(now)
        started = self._start_allowed()
        for request in started:
            self._note_sent(request)
        return started

    def start_now(self, id: int, now: float) -> None:
        """Starts a request whatever the limit, since the upstream already runs it."""
        self._set_clock(now)
        self._refresh_cache_hits()
        self._start(self.requests[id])
        self._note_sent(self.requests[id])

    def _note_sent(self, request: ReplicaRequest) -> None:
        # Only the upstream ends an answer, and it does not report the progress of a prefill.
        request.max_tokens = FOREVER
        self._advance(request, RequestOutput(max(request.prompt_tokens, request.tokens - 1)))
        self._usages[request.id] = UpstreamUsage(is_output_estimated=True)
        self.kv_cache.take_ops()

    def note_progress(self, id: int, generated: int, now: float) -> None:
        """Records how many output tokens a running request has had in all."""
        request = self.running.get(id)
        if request is None or generated <= request.generated:
            return
        self._set_clock(now)
        new = generated - request.generated
        self._stats.add_steps(-(-new // len(self.running)))
        cells = request.prompt_tokens + generated - 1
        self._advance(request, RequestOutput(cells, new, [_UNKNOWN_TOKEN] * new))

    def finish(
        self,
        id: int,
        now: float,
        outcome: Outcome,
        reason: str,
        output_tokens: int,
        usage: UpstreamUsage,
        called_tool: bool = False,
    ) -> None:
        """Ends a running request, and corrects its fair share by the upstream's own counts."""
        request = self.running.get(id)
        if request is None:
            return
        self._set_clock(now)
        self.note_progress(id, output_tokens, now)
        correction_s = self.view.estimates.token_s * (output_tokens - request.generated)
        request.generated = output_tokens
        self.waiting.shares.charge(request, correction_s)
        self._stats.progressed(request, correction_s)
        self._usages[id] = usage
        self._finish(request, outcome, reason, called_tool)

    def requeue(self, id: int, now: float, after_s: float = 0.0) -> None:
        """Gives the dispatcher back a request that the upstream did not begin.

        No request starts here for the next `after_s` seconds.
        """
        self._set_clock(now)
        self._blocked_until_s = max(self._blocked_until_s, now + after_s)
        request = self.running.pop(id, None)
        if request is None:
            return
        del self.requests[id], self._usages[id]
        self.answers.pop(id, None)
        self.kv_cache.discard(request, all_idle=False)
        self._stats.preempted(request, now, "replica", "recompute", 0.0, None)
        self._stats.returned(request, None)

    def take_stats(self) -> SchedulerStats:
        stats = super().take_stats()
        stats.free_cells = max(0, self.limit.kv_tokens - self.kv_cache.running_cells)
        stats.limit = self.limit
        return stats

    # Choosing who runs.

    def _reschedule(self) -> None:
        self._start_allowed()
        self._steps_until_reschedule = FOREVER
        self._next_reschedule_s = self.next_check_s

    def _start_allowed(self) -> list[ReplicaRequest]:
        view = self.view
        started: list[ReplicaRequest] = []
        self._stats.obstacle = ""
        self.next_check_s = self._blocked_until_s if view.now < self._blocked_until_s else math.inf
        while not view.held and view.now >= self._blocked_until_s:
            self.kv_cache.evict_down_to(self.limit.kv_tokens)
            self._refresh_cache_hits()
            request = self.waiting.head()
            slots = min(view.slots, self.limit.slots)
            used = sum(self.answers.get(id, 1) for id in self.running)
            if request is None or used + min(slots, self.answers.get(request.id, 1)) > slots:
                break
            if not slots:
                break
            self._start(request)
            started.append(request)
        return started

    def _wait(self, request: ReplicaRequest) -> None:
        if request.token_ids is not None:  # A request from before a restart may have an answer.
            request.token_ids.extend([_UNKNOWN_TOKEN] * (request.tokens - len(request.token_ids)))
        super()._wait(request)

    def _finish(
        self, request: ReplicaRequest, outcome: Outcome, reason: str, called_tool: bool = False
    ) -> None:
        super()._finish(request, outcome, reason, called_tool)
        self.answers.pop(request.id, None)
        if usage := self._usages.pop(request.id, None):
            self._stats.set_usage_of_last_end(usage)

    def _set_clock(self, now: float) -> None:
        self.view.now = now
        self.kv_cache.set_conditions(now, self.cost, lru=True)
