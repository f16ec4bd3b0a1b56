"""The scheduler of one model on one replica, which does continuous batching with preemption.

A replica's worker, or the simulator, runs this loop, and passes the dispatcher's commands to
`handle` between its rounds:

    plan = scheduler.schedule(now)
    result = engine.execute(plan)
    scheduler.apply(result, now)
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from operator import attrgetter

from msgspec.structs import replace

from scheduler.core import scheduler_commands
from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.disk_cache.tier import DiskTier
from scheduler.core.estimate.remaining_work import TrafficHistory
from scheduler.core.events import Outcome
from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.kvcache.migration import export_kv, import_kv
from scheduler.core.kvcache.reuse_prediction import turn_kind
from scheduler.core.queueing.policy import Policy, ReplicaView
from scheduler.core.request import Account, Prompt, ReplicaRequest, State
from scheduler.core.schedule import (
    batching,
    multi_step_decode,
    preempted_time_limit,
    preemption,
    start_conditions,
)
from scheduler.core.schedule.chunked_kv_copies import ChunkedCopy, allocate
from scheduler.core.schedule.stats_collector import KVFate, StatsCollector
from scheduler.core.settings import NO_KV_CACHE, Settings
from scheduler.core.step_plan import CacheOp, RequestOutput, StepPlan, StepResult

_IS_PREFILLING = attrgetter("prefilling")


class Scheduler:
    """Decides which requests run in each step, and owns those requests and their KV cache.

    It holds only the first few of the dispatcher's waiting requests, and ranks them by the same
    policy. So it starts and preempts requests between two steps without asking the dispatcher.
    """

    _cache_class = KVCacheManager

    def __init__(
        self, name: str, settings: Settings, policies: Mapping[str, Policy], cost: CostModel
    ) -> None:
        self.cost = cost
        self.loaded = True
        self.kv_cache = self._cache_class(settings, cost)
        estimates = TrafficHistory().estimates([(settings.single_model, cost)], settings.dial)[""]
        # The policy and the other modules of this package read the scheduler's state through this.
        self.view = ReplicaView(
            settings, policies[settings.policy], estimates, kv_cache=self.kv_cache
        )
        self.waiting = self.view.queue  # Preempted requests wait here too.
        self.running = self.view.running
        self.requests: dict[int, ReplicaRequest] = {}  # Both the waiting and the running ones.
        self.disk: DiskTier | None = None
        self._policies = policies
        self._stats = StatsCollector(name)
        self._suspect_id = -1  # The last request that came as a suspect of an engine's crash.
        # While a starting request's KV copies are spread over several steps, no other starts.
        self._copy: ChunkedCopy | None = None
        # Starts and preemptions are next considered after this many steps, or at this time.
        self._steps_until_reschedule = 0
        self._next_reschedule_s = math.inf
        self.min_decode_steps = 0  # Only a coarse simulation raises this.
        # While one tenant has all the requests, its fair share is not kept up to date here. The
        # dispatcher sends its own counters along with another tenant's first request.
        self._lone_account: Account | None = None

    def schedule(self, now: float) -> StepPlan:
        """Starts and preempts requests, and returns the next step's cache operations and batch."""
        self._set_clock(now)
        while victim := preemption.victim_for_memory(self.view):
            self._preempt(victim, "memory")
        self._allocate_decode_cells()
        self._refresh_cache_hits()
        if self.disk is not None and self._copy is None:
            self.disk.advance(self.view.settings.token_gap_s, self._refresh_cache_hits)
        if not self.loaded:
            return StepPlan(self.take_ops(), [], StepWork())
        is_due = self._steps_until_reschedule <= 0 or now >= self._next_reschedule_s
        if self._copy is None and (is_due or not self.running):
            self._reschedule()
        if self._copy is not None:
            return self._plan_with_copies(self._copy)
        plan = self._build_batch()
        if plan.batch and not plan.work.prefill:
            self._allow_drafts_and_repeats(plan)
        plan.ops = self.take_ops()
        return plan

    def apply(self, result: StepResult, now: float) -> None:
        """Applies the engine's result of the last step, and frees the requests that finished.

        Each finished request gets an `Ended` event in the next report to the dispatcher
        (`take_stats`). A request whose KV cache the engine lost is preempted.
        """
        self._set_clock(now)
        self._steps_until_reschedule -= max(result.steps, result.most_generated)
        self._stats.add_steps(result.steps)
        for id, output in result.requests.items():
            request = self.running.get(id)
            if request is not None:  # Otherwise it was aborted or preempted while the step ran.
                has_progress = output.cells > request.computed or output.generated or output.stopped
                if has_progress and output.cells:
                    self._advance(request, output)
                if output.lost and id in self.running:
                    self._preempt(request, "lost")
            if output.failure and id in self.requests:
                self._finish(self.requests[id], "failed", output.failure)

    def handle(
        self, command: scheduler_commands.Command, now: float, prompt: Prompt | None = None
    ) -> None:
        """Carries out one of the dispatcher's commands, or ignores it if it no longer applies.

        With prefix caching, an `AddRequest` comes with the `prompt`'s tokens and any answer so far.
        """
        self._set_clock(now)
        self._steps_until_reschedule = 0
        match command:
            case scheduler_commands.AddRequest():
                self._add(command, prompt)
            case scheduler_commands.SetFairShares():
                self._set_fair_shares(command)
            case scheduler_commands.UpdateRequest(id) if id in self.requests:
                self._update(self.requests[id], command)
            case scheduler_commands.RevokeRequest(id) if self._is_in_state(id, State.WAITING):
                self._return_to_dispatcher(self.requests[id])
            case scheduler_commands.MigrateRequest(id, with_kv) if self._is_in_state(
                id, State.PAUSED
            ):
                self._return_to_dispatcher(self.requests[id], with_kv)
            case scheduler_commands.AbortRequest(id, outcome, reason) if id in self.requests:
                self._finish(self.requests[id], outcome, reason)
            case scheduler_commands.SetControls():
                self._set_controls(command)
            case scheduler_commands.SetBatchSize(batch_size):
                self.view.batch_size = batch_size
            case scheduler_commands.SetReuseForecast(forecast):
                self.kv_cache.set_reuse_forecast(forecast)

    def take_stats(self) -> scheduler_commands.SchedulerStats:
        """Returns the report for the dispatcher, of all that has happened since the last one."""
        return self._stats.take(free_cells=self.kv_cache.available)

    def take_ops(self) -> list[CacheOp]:
        """Returns and clears the pending KV cache operations, such as copies, for the engine."""
        ops = self.kv_cache.take_ops()
        if self._copy is not None:
            ops = self._copy.take_all(ops)
            self._copy = None
        return ops

    def unload(self, now: float) -> None:
        """Preempts every request so the model can unload. The next plan offloads the KV cache."""
        self._set_clock(now)
        self.loaded = False
        self._stats.obstacle = ""
        for request in list(self.requests.values()):
            if request.state is State.WAITING:
                self._return_to_dispatcher(request)
            elif request.state is State.RUNNING:
                self._preempt(request, "swap")
        if self.disk is not None:
            self.disk.before_unload(self.requests.values())
        self._evict_all()

    def use_disk(self, disk: DiskTier) -> None:
        """Adds the disk cache as a tier below host memory."""
        self.disk = disk
        self.view.awaiting_disk = disk.reader.waiting

    def set_host_limit(self, cells: int) -> None:
        """Limits the cache in host memory, evicting at once, even while the model is unloaded."""
        if self.kv_cache.capacity != NO_KV_CACHE:
            self.kv_cache.set_host_limit(cells)

    @property
    def batch_size(self) -> BatchSize | None:
        """How many requests may run at once, and what limits that number, such as KV cache memory.

        It is None unless the batch size is chosen automatically (`--slots auto`).
        """
        if self.view.batch_size and self._stats.obstacle == "memory" and not self.view.held:
            return BatchSize(len(self.running), "memory")
        return self.view.batch_size

    @property
    def has_updates(self) -> bool:
        """Whether the next report to the dispatcher is urgent, as it has more than token counts.

        A suspect's token counts are urgent too, since they tell where in it the engine crashes.
        """
        suspect = self.running.get(self._suspect_id)
        return self._stats.has_updates or (suspect is not None and suspect.is_suspect)

    @property
    def has_pending_cache_work(self) -> bool:
        """Whether KV copies or prefix lookups are pending, so `schedule` is due even if idle."""
        has_writes = self.disk is not None and self.disk.writer.is_due
        return self._copy is not None or self.kv_cache.has_pending_work or has_writes

    # Choosing who runs.

    def _reschedule(self) -> None:
        """Starts and preempts requests, and decides when to consider that again."""
        self._rerank_running()
        self._preempt_over_batch_size()
        if self.view.stalled:
            self._resume_stalled()
        self._start_waiting()  # This preempts worse-ranked requests where that pays.
        self._stats.obstacle = "" if self._copy else start_conditions.obstacle(self.view)
        self._steps_until_reschedule = multi_step_decode.steps_until_reschedule(self.view)
        self._next_reschedule_s = multi_step_decode.next_reschedule_s(self.view)

    def _allocate_decode_cells(self) -> None:
        """Allocates KV cache for each running request's next token, and leaves some for drafts."""
        self.kv_cache.grow_for_next_token(self.running.values())
        draft_rows = self.view.settings.draft_rows
        if self.running and draft_rows:
            self.kv_cache.keep_free(min(draft_rows, self.kv_cache.capacity // 16))

    def _read_from_disk(self, request: ReplicaRequest) -> bool:
        """Begins any read that the first request in the queue still needs.

        Returns whether that may have changed the queue.
        """
        if self.disk is None or not self.disk.reader.is_candidate(request):
            return False
        if not start_conditions.has_cells(request, self.view):
            return False
        self.disk.reader.begin(request, is_next=True)
        has_changed = bool(self.kv_cache.stale_claims)
        self._refresh_cache_hits()
        return has_changed

    def _rerank_running(self) -> None:
        """Updates the running requests' ranks, if they may be preempted or are prefilling."""
        view = self.view
        queued = len(self.waiting)
        may_preempt = queued > 0
        if queued == 1 and not view.stalled and self.disk is None:
            # A lone request that fits starts without preempting any, and leaves the queue empty.
            (request,) = self.waiting.unordered()
            may_preempt = not start_conditions.fits(request, view)
        running = self.running.values()
        view.update_ranks(running if may_preempt else filter(_IS_PREFILLING, running))

    def _preempt_over_batch_size(self) -> None:
        """Preempts the lowest-priority requests if far more run than the batch size allows."""
        for victim in preemption.victims_of_oversized_batch(self.view):
            if preempted_time_limit.allows_preempting([victim], victim, self.view):
                self._preempt(victim, "batch")

    def _resume_stalled(self) -> None:
        """Resumes each preempted answer that is near `--max-stall`, preempting others for it."""
        view = self.view
        while self._copy is None:
            due_s, stalled = preempted_time_limit.next_due(view)
            if stalled is None or due_s > view.now:
                return
            victims = preemption.victims_for_time_slice(stalled, view)
            if victims is None:
                return
            for victim in victims:
                self._preempt(victim, "stall", stalled)
            if start_conditions.has_cells(stalled, view):
                slice_ends_s = view.now + preempted_time_limit.slice_s(stalled, view)
                self._start(stalled)
                stalled.slice_ends_s = slice_ends_s

    def _start_waiting(self) -> None:
        """Starts requests from the head of the queue until the next one cannot start.

        If one does not fit, lower-priority running requests may be preempted to make room.
        """
        view = self.view
        just_started: set[int] = set()
        while not view.held and self._copy is None:
            request = self.waiting.head()
            if request is None or not view.policy.admits(request, view):
                return
            if self._read_from_disk(request):
                continue
            if self.kv_cache.awaits_prefix(request):
                request = start_conditions.next_past_prefix_waiters(view)
                if request is None:
                    return
            elif start_conditions.fits(request, view):
                request = preempted_time_limit.stalled_instead_of(request, view) or request
            elif not self._preempt_for(request, just_started):
                return
            elif not start_conditions.has_cells(request, view):
                continue  # The preemptions evicted a checkpoint that its cache hit depended on.
            self._start(request)
            just_started.add(request.id)

    def _preempt_for(self, request: ReplicaRequest, just_started: set[int]) -> bool:
        """Preempts lower-priority running requests to make room for a waiting `request`.

        Returns False, and preempts none, if there are no suitable victims or they could not resume
        within `--max-stall`. Requests in `just_started` are spared.
        """
        victims = preemption.victims_for(request, self.view, just_started)
        if victims is None:
            return False
        if not request.at_front and not preempted_time_limit.allows_preempting(
            victims, request, self.view
        ):
            return False
        worst_ranked = max(self.running.values(), key=lambda running: running.rank)
        for victim in victims:
            self._preempt(victim, "policy", request)
            victim.preempted_out_of_order = worst_ranked not in victims
        return True

    # Building the step.

    def _build_batch(self) -> StepPlan:
        return batching.build_batch(self.view, self.cost)

    def _allow_drafts_and_repeats(self, plan: StepPlan) -> None:
        """Sets a decode-only plan's speculative draft budget, and its number of steps.

        The engine repeats the same batch for that many steps without calling the scheduler.
        """
        view = self.view
        if view.settings.draft_rows:
            plan.draft_budget = batching.draft_budget(plan.batch, view, self.cost.step_s(plan.work))
        steps_in_time = math.inf
        if self._next_reschedule_s < math.inf:
            step_s = max(self.cost.step_s(plan.work), 1e-9)
            steps_in_time = (self._next_reschedule_s - view.now) / step_s
        plan.steps = multi_step_decode.repeats(
            view, plan.batch, self._steps_until_reschedule, steps_in_time, self.min_decode_steps
        )

    def _plan_with_copies(self, copy: ChunkedCopy) -> StepPlan:
        """Plans a step that decodes, and restores part of one request's KV cache from host memory.

        The copy takes the place of the step's prefill chunks, and that request does not decode.
        """
        plan = batching.decode_batch(self.view, self.cost, without=copy.request_id)
        ops = copy.take_for_step(plan, self.view, self.cost)
        if copy.is_done:
            self._copy = None
            self._steps_until_reschedule = 0
        if not plan.batch:
            plan = self._build_batch()
        plan.ops = ops
        return plan

    # The changes in a request's state.

    def _add(self, command: scheduler_commands.AddRequest, prompt: Prompt | None) -> None:
        request = command.build_request(prompt)
        self.requests[request.id] = request
        if request.account != self._lone_account:
            self._lone_account = None
        if request.is_suspect:
            self._suspect_id = request.id
        if command.resume and command.resume.kv_layout:
            import_kv(self.kv_cache, request, command.resume.kv_layout)
        if self.disk is not None:
            self.disk.reader.add(request, at_once=True)
        self._wait(request)

    def _start(self, request: ReplicaRequest) -> None:
        """Moves a waiting or preempted request into the running batch."""
        self._stop_waiting(request)
        offloaded_tokens = request.offloaded_tokens
        common_tokens = self.kv_cache.common_tokens(request)
        disk_tokens = self.disk.before_start(request) if self.disk else 0
        self._copy = allocate(request, self.view, self.cost)
        self._stats.started(request, self.view.now, offloaded_tokens, common_tokens, disk_tokens)
        request.set_state(State.RUNNING, self.view.now)
        self.running[request.id] = request
        self._refresh_cache_hits()

    def _advance(self, request: ReplicaRequest, output: RequestOutput) -> None:
        """Records a request's new tokens after a step, and charges the work to its fair share."""
        now = self.view.now
        token_s = self.view.estimates.token_s
        saved_tokens = output.accepted - output.drafts_s / token_s
        work_s = token_s * (output.generated - saved_tokens) + output.extra_s
        if request.prefilling:
            prefilled = output.cells - request.computed
            work_s += self.cost.prompt_s(prefilled, request.computed)
            if batching.is_at_image(request):
                work_s += self.cost.image_s * prefilled
        if self._lone_account is None:
            self.waiting.shares.charge(request, work_s)
        if output.generated or output.stopped:
            if request.prefilling:
                request.prefilling = False
                self._steps_until_reschedule = 0
                self._stats.prefilled(request, now)
            if not request.generated:
                request.first_token_s = now
            request.last_token_s = now
            if request.token_ids is not None:
                request.token_ids.extend(output.tokens)
        self.kv_cache.advance(request, output.cells, output.tokens)
        request.computed = output.cells
        request.generated += output.generated
        request.draft_savings += saved_tokens
        request.drafts = output.drafts or request.drafts
        self._stats.progressed(request, work_s)
        if output.stopped or request.generated >= request.max_tokens:
            reason = "stop" if output.stopped else "length"
            self._finish(request, "completed", reason, output.called_tool)

    def _preempt(
        self, request: ReplicaRequest, reason: str, in_favor_of: ReplicaRequest | None = None
    ) -> None:
        """Moves a running request back to the queue. Its KV cache is kept if there is space."""
        view = self.view
        cost_s = preemption.preemption_cost_s(request, view)
        fate: KVFate = "recompute"
        if reason == "lost" or view.policy.restarts:
            # An engine that has lost one request's cells may have lost any that are idle.
            self.kv_cache.discard(request, all_idle=reason == "lost")
        else:
            if self.kv_cache.can_offload(request):
                fate = "host"
            self.kv_cache.preempt(request)
        if view.policy.restarts:
            fate = "restart"
            request.generated = 0
            if request.token_ids is not None:
                del request.token_ids[request.prompt_tokens :]
        del self.running[request.id]
        request.set_state(State.PAUSED, view.now)
        request.slice_ends_s = None
        request.preempted_out_of_order = False
        if self.disk is not None and reason != "lost":  # What the engine refused is not read again.
            self.disk.reader.add(request, at_once=False)
        self._wait(request)
        self._refresh_cache_hits()
        self._stats.preempted(request, view.now, reason, fate, cost_s, in_favor_of)
        if request.tokens > self.kv_cache.capacity:
            self._return_to_dispatcher(request)  # It continues on a replica with a larger cache.

    def _finish(
        self, request: ReplicaRequest, outcome: Outcome, reason: str, called_tool: bool = False
    ) -> None:
        del self.requests[request.id]
        if self.running.pop(request.id, None) is None:
            self._stop_waiting(request)
        request.set_state(State.ENDED, self.view.now)
        kind = turn_kind(request.spec.pace, called_tool)
        self.kv_cache.release(request, kind)
        if self.disk is not None:
            self.disk.after_release(request, None if outcome == "failed" else kind)
        self._steps_until_reschedule = 0
        self._stats.ended(request, self.view.now, outcome, reason, called_tool)

    def _return_to_dispatcher(self, request: ReplicaRequest, with_kv: bool = False) -> None:
        """Gives up a request that is not running, so that another replica can take it."""
        self._stop_waiting(request)
        kv_layout = export_kv(self.kv_cache, request) if with_kv else None
        del self.requests[request.id]
        self.kv_cache.release(request)
        if self.disk is not None:
            self.disk.after_release(request, None)
        self._stats.returned(request, kv_layout)

    def _evict_all(self) -> None:
        self.kv_cache.evict_all()

    # The waiting queue.

    def _wait(self, request: ReplicaRequest) -> None:
        """Adds a request to the waiting queue, at a rank that allows for its prefix cache hit."""
        if request in self.view.awaiting_disk:
            self.view.stalled.pop(request.id, None)
        elif request.generated:
            self.view.stalled[request.id] = request
        self.kv_cache.claim(request)
        if request.token_ids is not None or request.state is State.PAUSED:
            self._stats.cache_hit_changed(request)
        self.view.enqueue(request)
        self._steps_until_reschedule = 0

    def _stop_waiting(self, request: ReplicaRequest) -> None:
        self.waiting.remove(request)
        self.view.stalled.pop(request.id, None)

    def _refresh_cache_hits(self) -> None:
        """Looks up and ranks again each waiting request whose prefix cache hit may have changed."""
        if self.kv_cache.stale_claims:
            for request in list(self.kv_cache.stale_claims):
                self.waiting.remove(request)
                self._wait(request)

    def _update(self, request: ReplicaRequest, update: scheduler_commands.UpdateRequest) -> None:
        if request.state is State.RUNNING:
            update.apply_to(request)
        else:
            self.waiting.remove(request)
            update.apply_to(request)
            self.view.enqueue(request)

    def _set_controls(self, controls: scheduler_commands.SetControls) -> None:
        """Applies new settings from the dispatcher, and sorts the waiting queue again.

        They include the policy, the traffic statistics that it ranks by, and the tenants whose
        requests the operator has blocked from starting.
        """
        view = self.view
        queued = self.waiting.clear()
        policy = self._policies[controls.policy]
        if policy is not view.policy:
            for request in self.requests.values():
                request.promoted = False
        view.policy = policy
        view.estimates = controls.estimates
        view.held = controls.held
        view.draining = controls.draining
        view.settings = replace(
            view.settings, max_stall_s=controls.max_stall_s, token_gap_s=controls.token_gap_s
        )
        self.waiting.set_held_tenants(controls.held_tenants)
        self.waiting.shares.set_slack(controls.estimates.slack_s)
        for request in queued:
            view.enqueue(request)

    def _set_fair_shares(self, command: scheduler_commands.SetFairShares) -> None:
        """Adopts the dispatcher's fair-share counters, plus the work not yet reported to it."""
        lone_account = command.usage[0].account if len(command.usage) == 1 else None
        if lone_account is not None and lone_account == self._lone_account:
            return
        self._lone_account = lone_account
        self.waiting.replace_shares(command.usage, self.view.estimates.slack_s)
        for progress in self._stats.unreported_progress():
            if progress.id in self.requests:
                self.waiting.shares.charge(self.requests[progress.id], progress.work_s)

    def _is_in_state(self, id: int, state: State) -> bool:
        return id in self.requests and self.requests[id].state is state

    def _set_clock(self, now: float) -> None:
        self.view.now = now
        self.kv_cache.set_conditions(now, self.cost, lru=self.view.policy.evicts_by_age)
