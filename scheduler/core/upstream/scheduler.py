"""The scheduler of one model on one upstream. It chooses what to send, and never preempts.

The simulator steps it as it does any `Scheduler`. A live upstream takes its own steps, so the live
replica calls `start_requests` after each command, after each end and at `next_check_s`:

    for request in scheduler.start_requests(now):
        send(request)  # This leads to `note_progress`, and then to `finish` or `requeue`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec.structs import replace

from scheduler.core.cost_model import CostModel
from scheduler.core.events import Outcome, UpstreamUsage
from scheduler.core.length_distribution import MAX_TOKENS
from scheduler.core.queueing.policy import FOREVER, Policy
from scheduler.core.request import Prompt, ReplicaRequest
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.scheduler_commands import (
    AddRequest,
    Command,
    SchedulerStats,
    SetBacklog,
    UpstreamLimit,
)
from scheduler.core.settings import NO_KV_CACHE, Settings
from scheduler.core.step_plan import RequestOutput
from scheduler.core.upstream.cache_estimate import UpstreamCache
from scheduler.core.upstream.reserved_slot import ReservedSlot, is_favoured

# The tokens of a live answer are not known, so this stands for each in the prefix tree.
_UNKNOWN_TOKEN = 0
# While the first waiting requests are held back, this many are considered in their place.
_LOOKAHEAD = 64
# A hold is at least this long, and is considered again at least this often.
_MIN_HOLD_S = 0.01
_MAX_CHECK_S = 0.5
# A cold turn is held back for up to this many times the recomputing that it would cause.
_COLD_HOLD_FACTOR = 16.0
_MAX_COLD_HOLD_S = 60.0
# The upstream is left idle for that only up to this many times the recomputing.
_IDLE_HOLD_FACTOR = 2.0


class UpstreamScheduler(Scheduler):
    """Holds requests back until the upstream can run them at once."""

    kv_cache: UpstreamCache
    _cache_class = UpstreamCache

    def __init__(
        self, name: str, settings: Settings, policies: Mapping[str, Policy], cost: CostModel
    ) -> None:
        super().__init__(name, replace(settings, draft_rows=0), policies, cost)
        # The caller puts the number of a request's answers here, if it asks for several.
        self.answers: dict[int, int] = {}
        self.next_check_s = math.inf  # When time alone may next let a request start.
        self._slots = settings.slots
        self._is_probing = False
        self._blocked_until_s = -math.inf
        self._ended_at_s = -math.inf  # When a running request last ended.
        # The id and the start of each of the latest requests that evicted conversations in use.
        self._evictions: deque[tuple[int, float]] = deque(maxlen=_LOOKAHEAD)
        self._reserved_slot = ReservedSlot(self.view)
        self._reported: tuple[UpstreamLimit, str] | None = None  # The last limit and obstacle.
        self._usages: dict[int, UpstreamUsage] = {}  # For each request that has been sent.

    @property
    def limit(self) -> UpstreamLimit:
        return UpstreamLimit(self._slots, self.kv_cache.kv_tokens, self._is_probing)

    def handle(self, command: Command, now: float, prompt: Prompt | None = None) -> None:
        if isinstance(command, SetBacklog):
            self._reserved_slot.backlog = command.requests
        super().handle(command, now, prompt)

    # The live interface.

    def set_limit(
        self,
        slots: int,
        kv_tokens: int = 0,
        is_probing: bool = False,
        is_ollama: bool = False,
        overflow_fails: bool = False,
    ) -> None:
        """Sets how many requests the upstream takes at once, and its KV cache's size if known.

        `--slots N` overrides `slots`, unless that is 0, which keeps every request from starting.
        While the limit `is_probing`, every slot is filled. Ollama caches one prompt in each slot.
        With `overflow_fails`, the upstream fails its requests when its KV cache is full.
        """
        settings = self.view.settings
        if slots:
            slots = min(slots, settings.slots) if settings.auto_slots else settings.slots
        self._slots = slots
        self._is_probing = is_probing and settings.auto_slots
        self.kv_cache.kv_tokens = kv_tokens or NO_KV_CACHE
        self.kv_cache.overflow_fails = overflow_fails
        self.kv_cache.max_prompts = slots if is_ollama and slots else FOREVER

    def start_requests(self, now: float) -> list[ReplicaRequest]:
        """Starts the requests that should be sent now, and returns them."""
        self._set_clock(now)
        started = []
        for request in self._start_allowed():
            self._note_sent(request)  # The next one then finds any prefix that they share.
            started.append(request)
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
        self._advance(request, RequestOutput(request.tokens - 1))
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
        if request.prefilling:  # All that it advances by would otherwise be charged as prefill.
            request.computed = cells
        self._advance(request, RequestOutput(cells, new, [_UNKNOWN_TOKEN] * new))
        self.kv_cache.grow_for_next_token([request])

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
        self.note_progress(id, min(output_tokens, MAX_TOKENS), now)  # Each token takes memory.
        correction_s = self.view.estimates.token_s * (output_tokens - request.generated)
        if usage.prompt_tokens is not None:
            ratio = usage.prompt_tokens / max(1, request.prompt_tokens)
            cached = usage.cached_tokens
            if cached is None:
                cached = round(ratio * request.cached_tokens)
            correction_s += self.cost.prompt_s(max(0, usage.prompt_tokens - cached), cached)
            correction_s -= self._estimated_prefill_s(request)
        self.kv_cache.learn(request, usage)
        request.generated = output_tokens
        self._charge(request, correction_s)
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
        self._charge(request, -self._estimated_prefill_s(request))
        self._stats.preempted(request, now, "replica", "recompute", 0.0, None)
        self._stats.returned(request, None)

    def _estimated_prefill_s(self, request: ReplicaRequest) -> float:
        """Returns what a request's fair share was charged for its prompt when it was sent."""
        cached = request.cached_tokens
        return self.cost.prompt_s(request.prompt_tokens - cached, cached)

    def _charge(self, request: ReplicaRequest, work_s: float) -> None:
        self.waiting.shares.charge(request, work_s)
        self._stats.progressed(request, work_s)

    def take_stats(self) -> SchedulerStats:
        stats = super().take_stats()
        stats.free_cells = max(0, self.limit.kv_tokens - self.kv_cache.running_cells)
        stats.limit = self.limit
        self._reported = (stats.limit, stats.obstacle)
        return stats

    @property
    def has_updates(self) -> bool:
        return super().has_updates or self._reported != (self.limit, self._stats.obstacle)

    # Choosing who runs.

    def _reschedule(self) -> None:
        list(self._start_allowed())
        self._steps_until_reschedule = FOREVER
        self._next_reschedule_s = self.next_check_s

    def _start_allowed(self) -> Iterator[ReplicaRequest]:
        """Starts each request that may start now, and yields it before choosing the next."""
        while request := self._choose():
            if self._stats.obstacle != "cache" and self.kv_cache.recompute_s(request):
                self._evictions.append((request.id, self.view.now))
            self._start(request)
            yield request
        self._reserved_slot.note_state(is_kept=self._stats.obstacle == "reserved")

    def _choose(self) -> ReplicaRequest | None:
        """Returns the next request to start, or records why there is none."""
        view = self.view
        self._stats.obstacle = ""
        self.next_check_s = math.inf
        self.kv_cache.evict()
        self._refresh_cache_hits()
        if not self._slots or view.now < self._blocked_until_s:
            self._hold("upstream", self._blocked_until_s - view.now if self._slots else math.inf)
            return None
        if view.held or not self.waiting:
            return None
        running = self.running.values()
        used_slots = sum(self.answers.get(id, 1) for id in self.running)
        if used_slots >= self._slots:
            return None
        for request in islice(self.waiting.newcomers_first(running), _LOOKAHEAD):
            slots_left = self._slots - used_slots - self.answers.get(request.id, 1)
            if running and slots_left < 0:
                return None
            # The batch size is only for the lowest mean latency, so a newcomer may exceed it.
            is_over_batch_size = len(running) >= view.slots and not is_favoured(request, running)
            if is_over_batch_size or not view.policy.admits(request, view):
                return None
            if self._hold("cache", self._cache_hold_s(request)):
                continue
            if not self.kv_cache.has_space(request, running):
                self._hold("memory", _MAX_CHECK_S)
                return None
            may_reserve = not (slots_left or self._is_probing)
            if not (may_reserve and self._hold("reserved", self._reserved_slot.hold_s(request))):
                return request
        return None

    def _cache_hold_s(self, request: ReplicaRequest) -> float:
        """Returns for how much longer a request may be held back to spare others' prefixes."""
        view = self.view
        # A hold must not make a request time out, or an interactive one miss its target for TTFT.
        latest_s = request.arrival_s + (view.settings.queue_timeout_s or math.inf) / 2
        if request.account.service_class == "interactive":
            latest_s = min(latest_s, (request.arrival_s + request.spec.ttft_deadline_s) / 2)
        if request.at_front or view.now >= latest_s:
            return 0.0
        recompute_s = self.kv_cache.recompute_s(request)
        if not recompute_s:
            return 0.0
        if not self.running:
            latest_s = min(latest_s, self._ended_at_s + _IDLE_HOLD_FACTOR * recompute_s)
        # A turn that ends its hold renews those of later arrivals, to get some use of the cache.
        # It renews no earlier one's, which could then wait for ever.
        since_s = max(
            [request.arrival_s, *(at_s for id, at_s in self._evictions if id < request.id)]
        )
        hold_s = min(_MAX_COLD_HOLD_S, _COLD_HOLD_FACTOR * recompute_s)
        return min(latest_s, since_s + hold_s) - view.now

    def _hold(self, obstacle: str, seconds: float) -> bool:
        """Records that a request is held back, and returns True, unless the time is too short."""
        if seconds < _MIN_HOLD_S and obstacle != "upstream":
            return False
        self._stats.obstacle = self._stats.obstacle or obstacle
        self.next_check_s = min(self.next_check_s, self.view.now + min(seconds, _MAX_CHECK_S))
        return True

    def _add(self, command: AddRequest, prompt: Prompt | None) -> None:
        self._reserved_slot.note_arrival(command.build_request(None), self._slots)
        super()._add(command, prompt)

    def _return_to_dispatcher(self, request: ReplicaRequest, with_kv: bool = False) -> None:
        self.answers.pop(request.id, None)
        super()._return_to_dispatcher(request, with_kv=False)

    def _wait(self, request: ReplicaRequest) -> None:
        if request.token_ids is not None:  # A request from before a restart may have an answer.
            request.token_ids.extend([_UNKNOWN_TOKEN] * (request.tokens - len(request.token_ids)))
        super()._wait(request)

    def _finish(
        self, request: ReplicaRequest, outcome: Outcome, reason: str, called_tool: bool = False
    ) -> None:
        if request.id in self.running:
            self._ended_at_s = self.view.now
        super()._finish(request, outcome, reason, called_tool)
        self.answers.pop(request.id, None)
        if usage := self._usages.pop(request.id, None):
            self._stats.set_usage_of_last_end(usage)
