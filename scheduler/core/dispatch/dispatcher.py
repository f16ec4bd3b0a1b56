"""The dispatcher admits requests, ranks them in one queue, and feeds them to the replicas.

A request comes in by `submit`, goes out to a replica in `decide`, and is followed to its end in
`apply_stats`. Only the dispatcher says that a request has ended, and it says so exactly once.
Whatever a replica reports of that request afterwards is ignored. At a restart, `hand_over` takes
the place of the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.dispatch import admission
from scheduler.core.dispatch.auto_batch_size import AutoBatchSizer
from scheduler.core.dispatch.crash_suspects import CrashSuspects, may_have_caused_crash
from scheduler.core.dispatch.dispatcher_controls import DispatcherControls
from scheduler.core.dispatch.queue_timeouts import OversizedRequests
from scheduler.core.estimate.length_calibration import LengthCalibration
from scheduler.core.kvcache.reuse_prediction import FIRST_TURN
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.queueing.policy import Policy
from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.replicas.model_swap_coordination import (
    is_settled,
    next_swap_check_s,
    order_swaps,
)
from scheduler.core.request import DispatcherRequest, Request, RequestSpec, State
from scheduler.core.routing.prefix_affinity import PromptFingerprint
from scheduler.core.scheduler_commands import (
    AbortRequest,
    Command,
    SchedulerStats,
    SetBacklog,
    SetBatchSize,
    SetReuseForecast,
)
from scheduler.core.settings import Settings
from scheduler.core.step_plan import KVLayout


class Dispatcher(DispatcherControls):
    """Owns the queue and every request in flight. It does no I/O, and reads no clock.

    The caller reports what has happened, calls `decide`, and delivers the commands that come back.
    `take_events` then gives the events to publish. Only one thread may call these methods.
    """

    def __init__(self, settings: Settings, policy: Policy, cost: CostModel) -> None:
        super().__init__(settings, policy, cost)
        self._calibration = LengthCalibration()
        self._oversized = OversizedRequests()
        self._batch_sizer = AutoBatchSizer()
        self._suspects = CrashSuspects(self._replicas, self._router)
        # The outcome and reason for each request whose replica has been told to abort it.
        self._aborting: dict[int, tuple[ev.Outcome, str]] = {}

    # 1. A request arrives.

    def submit(
        self,
        arrival: ev.Arrived,
        predicted_length: LengthDistribution,
        predicted_by: str,
        cache_hint: int | PromptFingerprint = 0,
        has_limits: bool = True,
    ) -> ev.Ended | None:
        """Queues a new request, and returns None, or its `Ended` event if it is rejected.

        `predicted_by` names the predictor that gave `predicted_length`. With prefix caching on,
        `cache_hint` is the prompt's block hashes. A simulation has no token ids, and passes the
        number of cached prompt tokens instead.

        A request whose `arrival` has a `handover` was admitted by the previous run, so no queue
        limit applies to it. If it has output tokens, it resumes after them. Neither a limit nor
        the queue timeout applies without `has_limits`, which is for a request that a restart has
        kept waiting.
        """
        view = self._view
        view.now = max(view.now, arrival.t)
        if isinstance(cache_hint, PromptFingerprint):
            arrival, pace = self._conversations.identify(arrival, cache_hint)
            cached_tokens = 0
        else:
            pace = FIRST_TURN
            cached_tokens = cache_hint
        model = arrival.model if view.settings.models else ""
        token_cost = self._refresher.usual_token_cost(arrival, model)
        spec = RequestSpec.from_arrival(arrival, view.settings, cached_tokens, pace, token_cost)
        request = DispatcherRequest.from_spec(spec, predicted_length)
        if arrival.handover:
            request.continue_from(arrival.handover)
        self._outbox.publish(arrival)
        rejection = self._check_admission(request, has_limits and arrival.handover is None)
        if rejection:
            self._conversations.note_ended(rejection)
            self._outbox.publish(rejection)
            return rejection

        self._requests[request.id] = request
        self._store_prediction(request, predicted_length, predicted_by)
        view.queue.shares.add_request(request, view.queue.by_account)
        view.queue.shares.charge(request, arrival.prepared_s)
        view.enqueue(request)
        self._router.add_request(request, may_be_cached=isinstance(cache_hint, PromptFingerprint))
        self._share_updater.note_changed()
        if has_limits:
            self._timeouts.add(request)
        self._eta.note_arrival(request)
        for instance in self.instances_of(request.model):
            instance.note_arrival(arrival.t)
        return None

    def _check_admission(self, request: DispatcherRequest, has_limits: bool) -> ev.Ended | None:
        """Applies admission control to a new request, and returns its rejection or None.

        If the queue is full, queued requests of a tenant with a larger share of the queue may be
        rejected to make room for the new one.
        """
        view = self._view
        if view.draining and has_limits:
            return request.ended_event("rejected", "draining", view.now)
        if request.model not in self.models:
            return request.ended_event("rejected", "unlisted", view.now)
        model = self.models[request.model]
        is_too_long = request.tokens > model.kv_tokens and not model.upstreams
        if is_too_long and not self._replicas.is_outdated(request.model):
            return request.ended_event("rejected", "context", view.now)
        if not has_limits:
            return None
        if admission.is_at_a_limit(view):  # In a burst, the batch size was chosen for far fewer.
            self._update_batch_sizes()
        has_rejected_another = False
        while limit := admission.exceeded_limit(request, view, self.instances()):
            other = admission.request_to_reject_instead(request, view, limit)
            if other is None:
                if has_rejected_another:
                    break
                rejection = request.ended_event("rejected", limit, view.now)
                return replace(rejection, retry_after_s=self._retry_after_s(request))
            self.end_request(other.id, "rejected", limit, view.now, self._retry_after_s(other))
            has_rejected_another = True
            if limit == "queue_full":  # One place is enough, where work may take several.
                break
        return None

    def _retry_after_s(self, request: Request) -> float:
        """Returns a rejected request's Retry-After: the seconds until the queue should have room.

        The result is 0 if that time cannot be estimated.
        """
        view = self._view
        if not self._eta.can_estimate(request, view):
            return 0.0
        return self._eta.next_free_slot_s(request.model, view) + admission.excess_work_s(view)

    def record_rejection(
        self, arrival: ev.Arrived, reason: str, limit: ev.LimitReached | None = None
    ) -> None:
        """Publishes the events of a request that was rejected before it reached the queue."""
        self._outbox.publish(arrival)
        self._outbox.publish(
            ev.Ended(t=arrival.t, id=arrival.id, outcome="rejected", reason=reason, limit=limit)
        )

    def set_prediction(self, id: int, lengths: LengthDistribution, by: str, now: float) -> None:
        """Takes a new predicted answer length for a request, and re-ranks the request by it."""
        request = self._requests.get(id)
        if request:
            self._view.now = now
            self._store_prediction(request, lengths, by)
            self._eta.forget_eta(request)
            self._priority_changed(request)

    def _store_prediction(self, request: Request, lengths: LengthDistribution, by: str) -> None:
        lengths = self._calibration.correct(request.id, lengths, by, request.model)
        lengths = request.predicted_length = lengths.capped(request.max_tokens)
        predicted = ev.Predicted(
            t=self._view.now, id=request.id, survival=lengths.survival, cap=lengths.cap, by=by
        )
        self._outbox.publish(predicted)

    # 2. It is sent to a replica.

    def decide(self, now: float) -> dict[str, list[Command]]:
        """Runs one round of timeouts, model swaps, batch sizing and routing.

        Returns the commands for the caller to deliver. They are keyed by the name of the model
        instance (one model on one replica) that must get them.
        """
        view = self._view
        view.now = now
        self._end_expired_requests()
        estimates = self._refresher.refresh_if_due(view, self._dial)
        if estimates:
            self._rerank(estimates)
            self._replicas.send_controls(view)
        forecast = self._conversations.refit_reuse_forecast(now)
        if forecast:
            self._replicas.send_if_loaded(self.instances(), SetReuseForecast(forecast))
        self._update_promotions()
        self._swap_models()
        self._update_batch_sizes()
        if self._replicas.has_upstreams:
            self._update_backlogs()
        self._suspects.update(view)
        self._router.route(view)  # This puts each `AddRequest` in the outbox.
        self._share_updater.send_updates(view.queue.shares, now)
        return self._outbox.take_commands()

    @property
    def next_decision_s(self) -> float:
        """When `decide` must next be called, even if nothing has happened."""
        return min(self._timeouts.next_deadline_s, next_swap_check_s(self._replicas, self._view))

    @property
    def ignores_progress_until_s(self) -> float:
        """Until when, after a `decide`, reports of token counts alone would lead to no command.

        Progress matters to the routing among several replicas or models, to the order of several
        tenants, and to whatever else is waiting for steps or time to pass.
        """
        view = self._view
        instances = self._replicas.instances()
        if (
            len(instances) != 1
            or not is_settled(instances[0])
            or len(view.queue.shares.in_flight) > 1
            or (view.policy.promotes and view.queue)
            or self._refresher.is_stale
            or self._suspects.follows_a_crash
        ):
            return -math.inf
        return self._batch_sizer.next_choice_s

    def take_events(self) -> list[ev.AnyEvent]:
        """Removes and returns the events since the last call, in order."""
        return self._outbox.take_events()

    def _end_expired_requests(self) -> None:
        """Ends the requests that have timed out in the queue, or that no longer fit anywhere.

        A request stops fitting when every replica with a large enough KV cache has gone.
        """
        view = self._view
        now = view.now
        for request in self._timeouts.take_expired(now):
            retry_s = now - request.arrival_s if self._eta.can_estimate(request, view) else 0.0
            self.end_request(request.id, "timed_out", "queue_timeout", now, retry_s)
        if self._replicas.changed:
            view.replicas = max(1, self._replicas.serving_count)
            if view.replicas != view.estimates.replicas:
                self._refresher.note_capacity_changed()
            self._oversized.update(self.instances(), now)
        in_flight = self._requests.values()
        for request, why in self._oversized.expired(in_flight, self._router.is_placed, now):
            self.end_request(request.id, "failed", why, now)

    def _update_promotions(self) -> None:
        """Asks the policy which queued requests to promote or demote, and re-ranks those.

        A promoted request goes ahead of the others, because it has waited too long or is near its
        deadline.
        """
        view = self._view
        for request in list(view.policy.review(view)):
            view.queue.remove(request)
            request.promoted = not request.promoted
            view.enqueue(request)
            self._priority_changed(request)

    def _swap_models(self) -> None:
        """Tells replicas to load or unload models as needed.

        It also fails every request for a model that cannot be loaded.
        """
        for model in order_swaps(self._replicas, self._view, self._router.is_placed):
            for id in [id for id, request in self._requests.items() if request.model == model]:
                self.end_request(id, "failed", "model", self._view.now)

    def _update_batch_sizes(self) -> None:
        for instance, batch_size in self._batch_sizer.changes(self._view, self.instances()):
            if batch_size.slots > instance.slots:
                self._router.note_queue_changed()
            instance.set_batch_size(batch_size)
            self._outbox.send(instance, SetBatchSize(batch_size))

    def _update_backlogs(self) -> None:
        upstreams = (each for each in self.instances() if each.is_upstream and not each.draining)
        for model, instances in group_by_model(upstreams).items():
            queued = len(self._view.queue.for_model(model)) if self.has_several_keys else 0
            backlog = queued / len(instances)
            for instance in instances:
                if instance.backlog != backlog:
                    instance.set_backlog(backlog)
                    self._outbox.send(instance, SetBacklog(backlog))

    # 3. The replica reports on it.

    def apply_stats(self, name: str, stats: SchedulerStats) -> None:
        """Applies a replica's report of its requests' progress, starts, preemptions and ends."""
        instance = self._replicas.find(name)
        if instance is None:
            return
        self._apply_progress(instance, stats)
        for event in stats.events:
            request = self._requests.get(event.id)
            if request:
                self._apply_event(request, instance, event)
        for id, (cached_tokens, offloaded_tokens) in stats.cache_matches.items():
            request = self._requests.get(id)
            if request is not None and request.state is not State.RUNNING:
                request.set_cached(cached_tokens, offloaded_tokens)
                self._conversations.note_cache_match(request, instance)
                self._requeue(request)
        for id in stats.returned:
            request = self._requests.get(id)
            if request:
                self._take_back(request, stats.kv_layouts.get(id))

    def _apply_progress(self, instance: ModelInstance, stats: SchedulerStats) -> None:
        """Copies the running requests' token counts from a replica's report.

        Each request's new seconds of work count against its tenant's fair share.
        """
        queue = self._view.queue
        advanced = False
        for progress in stats.progress:
            request = self._requests.get(progress.id)
            if request is not None:
                request.computed = progress.computed
                request.generated = progress.generated
                request.draft_savings = progress.draft_savings
                if progress.computed > request.max_computed:
                    request.max_computed = progress.computed
                    advanced = True
                queue.shares.charge(request, progress.work_s)
        if stats.limit != instance.limit:
            self._refresher.note_capacity_changed()
        if instance.is_upstream and instance.changes_routing(stats):
            self._router.note_queue_changed()
        instance.note_stats(stats, advanced)
        self._refresher.note_steps(stats.steps)
        is_multi_tenant = bool(stats.progress) and len(queue.shares.in_flight) > 1
        self._router.note_progress(instance, is_multi_tenant and len(queue.by_account) > 1)
        if is_multi_tenant:
            self._share_updater.note_multi_tenant_work()

    def _apply_event(
        self,
        request: DispatcherRequest,
        instance: ModelInstance,
        event: ev.Started | ev.Prefilled | ev.Paused | ev.Ended,
    ) -> None:
        """Mirrors a replica's start, prefill, preemption or end of a request in the dispatcher."""
        match event:
            case ev.Started():
                self._start(request, instance, event)
            case ev.Prefilled():
                request.prefilling = False
                self._outbox.publish(event)
            case ev.Paused():
                self._pause(request, instance, event)
            case ev.Ended():
                self._finish(event)

    def _start(
        self, request: DispatcherRequest, instance: ModelInstance, event: ev.Started
    ) -> None:
        self._view.queue.remove(request)
        self._view.running[request.id] = request
        self._router.note_started(request)
        self._conversations.note_started(request, instance)
        instance.note_use(event.t)
        if request.state is State.WAITING:
            request.cache_hit_tokens = request.cached_tokens = event.cached_tokens
            event, request.recomputed_tokens = self._conversations.explain_miss(event)
        request.offloaded_tokens = 0
        request.prefilling = not event.decoding
        request.set_state(State.RUNNING, event.t)
        self._outbox.publish(replace(event, range_held=self._eta.score_eta(request, event.t)))

    def _pause(self, request: DispatcherRequest, instance: ModelInstance, event: ev.Paused) -> None:
        del self._view.running[request.id]
        self._router.note_paused(request)
        if instance.is_upstream and not event.generated:
            request.wait_again(event.t)
            self._timeouts.add_again(request)
        else:
            request.set_state(State.PAUSED, event.t)
        request.generated = event.generated
        if event.reason == "swap":
            instance.note_swap_preemption(event.cost_s)
        self._view.enqueue(request)
        self._outbox.publish(event)

    def _take_back(self, request: DispatcherRequest, kv_layout: KVLayout | None = None) -> None:
        """Makes a request routable again, after its replica has given it back or has died.

        A request that was being aborted ends instead. `kv_layout` describes the KV cache that the
        replica exported for the request, if any.
        """
        view = self._view
        if request.id in self._aborting:  # No replica is left to confirm the abort.
            outcome, reason = self._aborting[request.id]
            self._finish(request.ended_event(outcome, reason, view.now))
            return
        is_waiting = request.state is State.WAITING
        # With one replica, a waiting request will go back to the same cache, and its hit stands.
        if not (is_waiting and len(self.replica_names) == 1):
            view.queue.remove(request)
            request.set_cached(request.spec.cached_tokens if is_waiting else 0, 0)
            view.enqueue(request)
        self._router.take_back(request, kv_layout)

    def lose_replica(
        self,
        name: str,
        now: float,
        silent_s: float = 0.0,
        generated: Callable[[int], int] | None = None,
        crashed: bool = True,
        was_killed: bool = False,
    ) -> bool:
        """Removes a replica that has stopped, and puts its requests back in the queue.

        The running ones count as preempted from when it stopped responding, `silent_s` seconds
        ago. `generated` maps a request's id to its count of output tokens, in case the dispatcher's
        own count is behind.

        If the replica `crashed`, a request that keeps causing that fails, as `crash_suspects.py`
        describes. `was_killed` means that a signal ended it, which may have come from outside. The
        result says whether some request is suspected of this crash.
        """
        view = self._view
        view.now = max(view.now, now)
        instances = self.instances_on(name)
        held = [
            (self._requests[id], each) for each in instances for id in each.running | each.waiting
        ]
        for request, _ in held:
            if generated is not None:
                request.generated = generated(request.id)
        involved = [
            request
            for request, _ in held
            if crashed
            and may_have_caused_crash(request, self._router.sent_s(request), now - silent_s)
        ]
        is_found = crashed and self._suspects.note_crash(name, involved, view, was_killed)
        for request, instance in held:
            if is_found and request in involved:
                self._finish(replace(request.ended_event("failed", "crash", now), replica=name))
                continue
            if request.state is State.RUNNING:
                reason = "replica" if crashed else "restart"
                recompute_s = instance.cost.prompt_s(request.computed)
                paused = request.interrupted_event(name, reason, recompute_s, now - silent_s)
                self._pause(request, instance, paused)
            self._take_back(request)
        self._replicas.remove_replica(name)
        return any(request.is_suspect for request in involved)

    # 4. It ends.

    def end_request(
        self, id: int, outcome: ev.Outcome, reason: str, now: float, retry_after_s: float = 0.0
    ) -> None:
        """Ends a request early, as when it is cancelled or times out.

        A request that has started on a replica ends only once that replica confirms the abort.
        """
        request = self._requests.get(id)
        if request is None:
            return
        instance = self._router.instance_of(request)
        if instance is not None:
            self._outbox.send(instance, AbortRequest(id, outcome, reason))
            self._aborting.setdefault(id, (outcome, reason))
        if instance is None or request.state is State.WAITING:
            ended = request.ended_event(outcome, reason, now)
            self._finish(replace(ended, retry_after_s=retry_after_s))

    def hand_over(self, id: int, now: float) -> None:
        """Forgets a request that is on no replica, since the next run is to serve it."""
        self._remove(self._requests[id].ended_event("cancelled", "shutdown", now))
        self._outbox.publish(ev.HandedOver(t=now, id=id))

    def _finish(self, ended: ev.Ended) -> None:
        self._remove(ended)
        self._outbox.publish(ended)

    def _remove(self, ended: ev.Ended) -> None:
        """Removes an ended request, and updates the statistics on output lengths and traffic."""
        view = self._view
        request = self._requests.pop(ended.id)
        was_running = view.running.pop(request.id, None) is not None
        if not was_running:
            view.queue.remove(request)
        instance = self._router.instance_of(request)
        if instance:
            if was_running:
                instance.note_use(ended.t)
            else:
                self._outbox.withdraw_request(instance, request.id)
        self._router.remove_request(request)
        self._aborting.pop(request.id, None)
        self._suspects.forget(request.id)
        request.set_state(State.ENDED, ended.t)
        view.queue.shares.remove_request(request)
        if request.account not in view.queue.shares.in_flight:
            self._share_updater.note_changed()
        self._eta.forget_eta(request)
        self._calibration.record_answer(request.id, ended)
        self._conversations.note_ended(ended)
        if ended.outcome == "completed":
            self._refresher.note_completed(request)
