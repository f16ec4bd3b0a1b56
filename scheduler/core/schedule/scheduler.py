"""One replica's scheduler: orders and results go in, plans and tallies come out."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from scheduler.core import messages
from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.estimate.request_work import SizeHistory
from scheduler.core.events import Ended, Outcome, Paused, Prefilled, Started
from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.kvcache.migration import export_kv, import_kv
from scheduler.core.kvcache.reuse_prediction import turn_kind
from scheduler.core.messages import (
    AddRequest,
    Command,
    RequestProgress,
    SchedulerStats,
    SetControls,
    UpdateRequest,
)
from scheduler.core.queueing.policy import Policy, ReplicaView
from scheduler.core.request import Prompt, ReplicaRequest, State
from scheduler.core.schedule import multi_step, preemption, stall_limit
from scheduler.core.schedule.batching import decodes_only, fill_step, image_cells, leeway_for
from scheduler.core.schedule.chunked_copies import ChunkedCopy
from scheduler.core.settings import Settings
from scheduler.core.step_plan import CacheOp, KVLayout, RequestOutput, StepPlan, StepResult


class Scheduler:
    """Call `plan`, have a backend execute it, and `apply` the result. Orders go between.

    It holds only a few of the waiting requests, but ranks them as the dispatcher does. So it
    starts and pauses between two steps, without asking.
    """

    def __init__(
        self, name: str, settings: Settings, policies: Mapping[str, Policy], cost: CostModel
    ) -> None:
        self.cost = cost
        self.requests: dict[int, ReplicaRequest] = {}
        estimates = SizeHistory().estimates([(settings.single_model, cost)], settings.dial)[""]
        pool = KVCacheManager(settings, cost)
        self.view = ReplicaView(settings, policies[settings.policy], estimates, kv_cache=pool)
        self.loaded = True
        self._name = name
        self._policies = policies
        self._tally = SchedulerStats(0)
        self._gains: dict[int, RequestProgress] = {}
        self._obstacle = ""
        self._transfer: ChunkedCopy | None = None  # Nothing else starts until it is done.
        self._steady_steps = 0  # until who runs is decided again
        self._steady_until_s = math.inf  # or a stalled answer's turn begins or ends

    def take_stats(self) -> SchedulerStats:
        tally = self._tally
        self._tally = SchedulerStats(0)
        tally.free_cells = self.view.kv_cache.available
        tally.progress = list(self._gains.values())
        tally.obstacle = self._obstacle
        self._gains.clear()
        return tally

    @property
    def batch_size(self) -> BatchSize | None:
        """Under `--slots auto`: how many may run now, and what keeps more from running."""
        if self.view.batch_size and self._obstacle == "memory" and not self.view.held:
            return BatchSize(len(self.view.running), "memory")
        return self.view.batch_size

    @property
    def has_updates(self) -> bool:
        """Whether the next tally holds more than progress."""
        return bool(self._tally.events or self._tally.cache_matches or self._tally.returned)

    @property
    def has_pending_cache_work(self) -> bool:
        """Whether its next plan would do something, even with nothing to run."""
        return bool(
            self._transfer or self.view.kv_cache.store.ops or self.view.kv_cache.stale_claims
        )

    def handle(self, order: Command, now: float, prompt: Prompt | None = None) -> None:
        """An offer comes with its prompt and any answer so far, where prefixes are reused."""
        self._set_clock(now)
        self._steady_steps = 0
        match order:
            case AddRequest():
                self._accept(order.build_request(prompt), order.resume and order.resume.kv_layout)
            case UpdateRequest(id) if id in self.requests:
                self._amend(self.requests[id], order)
            case messages.RevokeRequest(id) if self._is(id, State.WAITING):
                self._give_back(self.requests[id])
            case messages.MigrateRequest(id, with_state) if self._is(id, State.PAUSED):
                self._give_back(self.requests[id], with_state)
            case messages.AbortRequest(id, outcome, reason):
                self._end(id, outcome, reason)
            case SetControls():
                self._steer(order)
            case messages.SetBatchSize(width):
                self.view.batch_size = width
            case messages.SetReuseForecast(outlook):
                self.view.kv_cache.eviction.reuse = outlook
            case messages.SetFairShares(rows):
                self.view.queue.replace_shares(rows, self.view.estimates.slack_s)
                shares = self.view.queue.shares
                for gain in self._gains.values():  # the dispatcher has yet to hear of these
                    if gain.id in self.requests:
                        shares.charge(self.requests[gain.id], gain.work_s)

    def _is(self, id: int, state: State) -> bool:
        return id in self.requests and self.requests[id].state is state

    def _accept(self, request: ReplicaRequest, luggage: KVLayout | None) -> None:
        self.requests[request.id] = request
        if request.generated:
            self.view.stalled[request.id] = request
        if luggage is not None:
            import_kv(self.view.kv_cache, request, luggage)
        self._enqueue(request, reprice=True)

    def schedule(self, now: float) -> StepPlan:
        floor = self.view
        self._set_clock(now)
        self._grow()
        self._reprice()
        if not self.loaded:
            return StepPlan(self.take_ops(), [], StepWork())
        due = self._steady_steps <= 0 or not floor.running or now >= self._steady_until_s
        if due and self._transfer is None:
            self._decide()
        if self._transfer is not None:
            return self._beside(self._transfer)
        plan = self._fill()
        if plan.batch and not plan.work.prefill:
            step_s = self.cost.step_s(plan.work)
            if floor.settings.draft_rows:
                plan.draft_budget = leeway_for(plan.batch, floor, step_s)
            in_time = (self._steady_until_s - now) / max(step_s, 1e-9)
            plan.steps = multi_step.steps_that_hold(
                floor, len(plan.batch), self._steady_steps, in_time
            )
        plan.ops = self.take_ops()
        return plan

    def _fill(self) -> StepPlan:
        return fill_step(self.view, self.cost)

    def _beside(self, transfer: ChunkedCopy) -> StepPlan:
        """Copies take the place of prompts in this step, and have their budget."""
        floor = self.view
        plan = decodes_only(floor, self.cost, without=transfer.id)
        budget_s = max(floor.settings.token_gap_s, self.cost.step_s(plan.work))
        copied_cells = budget_s / max(self.cost.copy_s, 1e-12)
        ops = transfer.take(floor.kv_cache.store.take_ops(), len(plan.batch), copied_cells)
        if transfer.is_done:
            self._transfer = None
            self._steady_steps = 0
        if not plan.batch:
            plan = self._fill()
        plan.ops = ops
        return plan

    def take_ops(self) -> list[CacheOp]:
        """All that the engine has yet to carry out."""
        transfer = self._transfer
        self._transfer = None
        ops = self.view.kv_cache.store.take_ops()
        return transfer.take_all(ops) if transfer else ops

    def set_host_limit(self, cells: int) -> None:
        """Shrinks the cache in host memory to this at once, even while the model is unloaded."""
        if self.view.settings.displayed_kv_tokens:
            self.view.kv_cache.store.set_host_limit(cells)

    def unload(self, now: float) -> None:
        """Its model is leaving. The next plan moves what is worth keeping to host memory."""
        self._set_clock(now)
        self.loaded = False
        self._obstacle = ""
        for request in list(self.requests.values()):
            if request.state is State.WAITING:
                self._give_back(request)
            elif request.state is State.RUNNING:
                self._pause(request, "swap")
        self._empty_pool()

    def _empty_pool(self) -> None:
        self.view.kv_cache.store.empty()

    def _give_back(self, request: ReplicaRequest, with_state: bool = False) -> None:
        self.view.queue.remove(request)
        self.view.stalled.pop(request.id, None)
        if with_state and (luggage := export_kv(self.view.kv_cache, request)):
            self._tally.kv_layouts[request.id] = luggage
        self.view.kv_cache.release(self.requests.pop(request.id), 0)
        self._tally.returned.append(request.id)

    def apply(self, result: StepResult, now: float) -> None:
        self._set_clock(now)
        self._steady_steps -= max(result.steps, result.most_generated)
        self._tally.steps += result.steps
        for id, stepped in result.requests.items():
            if (request := self.requests.get(id)) is None:
                continue
            moved = stepped.cells > request.computed or stepped.generated or stepped.stopped
            if moved and stepped.cells and request.state is State.RUNNING:
                self._advance(request, stepped)
            if stepped.lost and request.state is State.RUNNING:
                self._pause(request, "lost")
            if stepped.failure:
                self._end(id, "failed", stepped.failure)

    def _set_clock(self, now: float) -> None:
        appraiser = self.view.kv_cache.eviction
        self.view.now = appraiser.now = now
        appraiser.cost = self.cost
        appraiser.lru = self.view.policy.evicts_by_age

    def _advance(self, request: ReplicaRequest, stepped: RequestOutput) -> None:
        floor = self.view
        saved = stepped.accepted - stepped.drafts_s / floor.estimates.token_s
        work_s = floor.estimates.token_s * (stepped.generated - saved) + stepped.extra_s
        request.draft_savings = request.draft_savings + saved
        request.drafts = stepped.drafts or request.drafts
        if request.prefilling:
            read = stepped.cells - request.computed
            work_s += self.cost.prompt_s(read, request.computed)
            work_s += self.cost.image_s * image_cells(request, read)
        floor.queue.shares.charge(request, work_s)
        if stepped.generated or stepped.stopped:
            if request.prefilling:
                request.prefilling = False
                self._steady_steps = 0
                self._tally.events.append(Prefilled(t=floor.now, id=request.id, replica=self._name))
            request.first_token_s = request.first_token_s if request.generated else floor.now
            request.last_token_s = floor.now
            if request.token_ids is not None:
                request.token_ids.extend(stepped.tokens)
        floor.kv_cache.advance(request, stepped.cells, stepped.tokens)
        request.computed = stepped.cells
        request.generated += stepped.generated
        if before := self._gains.get(request.id):
            work_s += before.work_s
        progress = (request.computed, request.generated, work_s, request.draft_savings)
        self._gains[request.id] = RequestProgress(request.id, *progress)
        if stepped.stopped or request.generated >= request.max_tokens:
            reason = "stop" if stepped.stopped else "length"
            self._end(request.id, "completed", reason, stepped.called_tool)

    def _end(self, id: int, outcome: Outcome, reason: str, called: bool = False) -> None:
        if (request := self.requests.pop(id, None)) is None:
            return
        floor = self.view
        if floor.running.pop(id, None) is None:
            floor.queue.remove(request)
            floor.stalled.pop(id, None)
        request.set_state(State.ENDED, floor.now)
        floor.kv_cache.release(request, turn_kind(request.spec.pace, called))
        self._steady_steps = 0
        self._tally.events.append(
            Ended(
                t=floor.now,
                id=id,
                outcome=outcome,
                reason=reason,
                output_tokens=request.generated,
                called=called,
                drafts=request.drafts,
                replica=self._name,
            )
        )

    def _amend(self, request: ReplicaRequest, terms: UpdateRequest) -> None:
        if waits := request.state is not State.RUNNING:
            self.view.queue.remove(request)
        terms.apply_to(request)
        if waits:
            self._enqueue(request)

    def _steer(self, order: SetControls) -> None:
        floor = self.view
        policy = self._policies[order.policy]
        waiting = floor.queue.clear()
        if policy is not floor.policy:
            for request in self.requests.values():
                request.promoted = False
        floor.policy = policy
        floor.held = order.held
        floor.draining = order.draining
        floor.queue.set_held_tenants(order.held_tenants)
        floor.settings = replace(
            floor.settings, max_stall_s=order.max_stall_s, token_gap_s=order.token_gap_s
        )
        floor.estimates = order.estimates
        floor.queue.shares.set_slack(order.estimates.slack_s)
        for request in waiting:
            self._enqueue(request)

    def _enqueue(self, request: ReplicaRequest, reprice: bool = False) -> None:
        if reprice:
            self.view.kv_cache.claim(request)
            if request.token_ids is not None or request.state is State.PAUSED:
                self._tally.cache_matches[request.id] = (
                    request.cached_tokens,
                    request.offloaded_tokens,
                )
        self.view.enqueue(request)
        self._steady_steps = 0

    def _reprice(self) -> None:
        """Rank again those for whom the cache has changed."""
        for request in list(self.view.kv_cache.stale_claims):
            self.view.queue.remove(request)
            self._enqueue(request, reprice=True)

    def _grow(self) -> None:
        """Give each running request the cell for its next token, pausing the worst to find it."""
        floor = self.view
        while victim := preemption.short_of_cells(floor):
            self._pause(victim, "memory")
        for request in floor.running.values():
            floor.kv_cache.grow(request, request.tokens)
        if floor.running and floor.settings.draft_rows:
            floor.kv_cache.keep_free(min(floor.settings.draft_rows, floor.kv_cache.capacity // 16))

    def _decide(self) -> None:
        floor = self.view
        policy = self.view.policy
        for request in floor.running.values():
            if floor.queue or request.prefilling:
                floor.update_rank(request)
        for request in preemption.surplus(floor):
            if stall_limit.can_afford([request], request, floor):
                self._pause(request, "batch")
        self._give_turns()
        started: set[int] = set()
        while not floor.held and (head := floor.queue.head()) and policy.admits(head, floor):
            if self._transfer is not None:
                break
            if floor.kv_cache.awaits_prefix(head):
                if (other := preemption.behind_followers(floor)) is None:
                    break
                self._start(other)
                started.add(other.id)
                continue
            if preemption.fits(head, floor):
                head = stall_limit.in_its_place(head, floor)
            elif not self._make_room(head, started):
                break
            if preemption.has_cells(head, floor):  # the pauses may have cost it a checkpoint
                self._start(head)
                started.add(head.id)
        self._obstacle = ""
        if not self._transfer and len(floor.running) < floor.slots and (head := floor.queue.head()):
            self._obstacle = "prefix" if floor.kv_cache.awaits_prefix(head) else "memory"
        self._steady_steps = multi_step.steps_until_review(floor)
        self._steady_until_s = multi_step.next_review_s(floor)

    def _make_room(self, head: ReplicaRequest, spared: set[int]) -> bool:
        floor = self.view
        lent = any(request.slice_ends_s is not None for request in floor.running.values())
        if not floor.policy.pauses and not lent:
            return False
        victims = preemption.displaced_by(head, floor, spared, floor.policy.pauses)
        if victims is None or not (head.at_front or stall_limit.can_afford(victims, head, floor)):
            return False
        worst = max(floor.running.values(), key=lambda request: request.rank)
        for victim in victims:
            self._pause(victim, "policy", head)
            victim.preempted_out_of_order = worst not in victims
        return True

    def _give_turns(self) -> None:
        floor = self.view
        while self._transfer is None:
            due_s, stalled = stall_limit.next_due(floor)
            if stalled is None or due_s > floor.now:
                return
            if (lenders := preemption.lenders_to(stalled, floor)) is None:
                return
            for lender in lenders:
                self._pause(lender, "stall", stalled)
            if preemption.has_cells(stalled, floor):
                ends_s = floor.now + stall_limit.turn_s(stalled, floor)
                self._start(stalled)
                stalled.slice_ends_s = ends_s

    def _start(self, request: ReplicaRequest) -> None:
        floor = self.view
        floor.queue.remove(request)
        floor.stalled.pop(request.id, None)
        first = request.state is State.WAITING
        restored = request.offloaded_tokens
        common = floor.kv_cache.common_tokens(request)
        self._admit(request)
        request.set_state(State.RUNNING, floor.now)
        floor.running[request.id] = request
        self._tally.events.append(
            Started(
                t=floor.now,
                id=request.id,
                cached_tokens=request.computed if first else 0,
                decoding=not request.prefilling,
                replica=self._name,
                restored_tokens=min(restored, request.computed) if first else 0,
                changed_at=common if first else None,
            )
        )
        self._reprice()

    def _admit(self, request: ReplicaRequest) -> None:
        floor = self.view
        pool = self.view.kv_cache
        cost = self.cost
        offloads = preemption.should_offload_idle(request, floor)
        streams = sum(not other.prefilling for other in floor.running.values())
        wanted = request.tokens - request.cached_tokens + request.offloaded_tokens
        evicted = pool.idle_cells if offloads else min(pool.idle_cells, max(0, wanted - pool.free))
        steps = cost.copy_s * (request.offloaded_tokens + evicted) / floor.settings.token_gap_s
        if not streams or steps <= 1:
            pool.allocate(request, offloads)
            return
        spare = max(0, min(streams * (2 * math.ceil(steps) + 1), pool.cells_left_after(request)))
        self._transfer = ChunkedCopy(request.id, pool.allocate(request, offloads, spare), spare)

    def _pause(
        self, request: ReplicaRequest, reason: str, taker: ReplicaRequest | None = None
    ) -> None:
        floor = self.view
        cost_s = preemption.pause_cost_s(request, floor)
        kept: Literal["host", "recompute", "restart"] = "recompute"
        if reason == "lost" or floor.policy.restarts:
            floor.kv_cache.discard(request, doubted=reason == "lost")
        else:
            kept = "host" if floor.kv_cache.can_offload(request) else kept
            floor.kv_cache.preempt(request)
        if floor.policy.restarts:
            kept = "restart"
            request.generated = 0
            if request.token_ids is not None:
                del request.token_ids[request.prompt_tokens :]
        del floor.running[request.id]
        request.set_state(State.PAUSED, floor.now)
        request.slice_ends_s = None
        request.preempted_out_of_order = False
        if request.generated:
            floor.stalled[request.id] = request
        self._enqueue(request, reprice=True)
        self._reprice()
        self._tally.events.append(
            Paused(
                t=floor.now,
                id=request.id,
                reason=reason,
                kept=kept,
                generated=request.generated,
                cost_s=cost_s,
                gave_way_to=taker.id if taker else None,
                replica=self._name,
            )
        )
        if request.tokens > floor.kv_cache.capacity:  # It goes on at a replica with a larger pool.
            self._give_back(request)
