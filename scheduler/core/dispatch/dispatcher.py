"""The dispatcher admits requests, ranks them in one queue, and feeds them to the replicas.

A request comes in by `submit`, goes out to a replica in `decide`, and is followed to its end in
`apply_stats`. Only the dispatcher says that a request has ended, and it says so exactly once.
Whatever a replica reports of that request afterwards is ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.dispatch import admission
from scheduler.core.dispatch.auto_batch_size import AutoBatchSizer
from scheduler.core.dispatch.dispatcher_queries import DispatcherStatus
from scheduler.core.dispatch.fair_share_sync import ShareUpdater
from scheduler.core.dispatch.queue_timeouts import OversizedRequests, QueueTimeouts
from scheduler.core.dispatch.when_to_rerank_queue import EstimateRefresher
from scheduler.core.estimate.length_calibration import LengthCalibration
from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.eta.queue_positions import QueueEta
from scheduler.core.kvcache.reuse_prediction import FIRST_TURN
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.replicas.dispatcher_outbox import Outbox
from scheduler.core.replicas.model_instance import LoadedModelInfo, ModelInstance
from scheduler.core.replicas.model_swap_coordination import next_swap_check_s, order_swaps
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Account, DispatcherRequest, Request, RequestSpec, State
from scheduler.core.routing.prefix_affinity import ConversationTracker, PromptFingerprint
from scheduler.core.routing.router import Router
from scheduler.core.scheduler_commands import (
    AbortRequest,
    Command,
    SchedulerStats,
    SetBatchSize,
    SetReuseForecast,
)
from scheduler.core.settings import Settings
from scheduler.core.step_plan import KVLayout

# A request that was running when more replicas than this died is failed, as it may be the cause.
_MAX_REPLICAS_LOST = 2


class Dispatcher(DispatcherStatus):
    """Owns the queue and every request in flight. It does no I/O, and reads no clock.

    The caller reports what has happened, calls `decide`, and delivers the commands that come back.
    `take_events` then gives the events to publish. Only one thread may call these methods.
    """

    def __init__(self, settings: Settings, policy: Policy, cost: CostModel) -> None:
        self._outbox = Outbox()
        replicas = ReplicaTable(settings, cost, self._outbox)
        self._dial = settings.dial
        self._refresher = EstimateRefresher(replicas)
        estimates = self._refresher.compute(self._dial)
        super().__init__(QueueView(settings, policy, next(iter(estimates.values()))), replicas)
        self._conversations = ConversationTracker()
        self._router = Router(replicas, self._conversations, self._outbox)
        self._calibration = LengthCalibration()
        self._eta = QueueEta(replicas)
        self._timeouts = QueueTimeouts(settings.queue_timeout_s)
        self._oversized = OversizedRequests()
        self._batch_sizer = AutoBatchSizer()
        self._share_updater = ShareUpdater(replicas, self._outbox)
        # The outcome and reason for each request whose replica has been told to abort it.
        self._aborting: dict[int, tuple[ev.Outcome, str]] = {}
        self._rerank(estimates)

    # 1. A request arrives.

    def submit(
        self,
        arrival: ev.Arrived,
        predicted_length: LengthDistribution,
        predicted_by: str,
        cache_hint: int | PromptFingerprint = 0,
    ) -> ev.Ended | None:
        """Queues a new request, and returns None, or its `Ended` event if it is rejected.

        `predicted_by` names the predictor that gave `predicted_length`. With prefix caching on,
        `cache_hint` is the prompt's block hashes. A simulation has no token ids, and passes the
        number of cached prompt tokens instead.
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
        self._outbox.publish(arrival)
        rejection = self._check_admission(request)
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
        self._timeouts.add(request)
        self._eta.note_arrival(request)
        for instance in self.instances_of(request.model):
            instance.note_arrival(arrival.t)
        return None

    def _check_admission(self, request: DispatcherRequest) -> ev.Ended | None:
        """Applies admission control to a new request, and returns its rejection or None.

        If the queue is full, queued requests of a tenant with a larger share of the queue may be
        rejected to make room for the new one.
        """
        view = self._view
        if view.draining:
            return request.ended_event("rejected", "draining", view.now)
        if request.model not in self.models:
            return request.ended_event("rejected", "unlisted", view.now)
        if request.prompt_tokens > self.models[request.model].kv_tokens:
            return request.ended_event("rejected", "context", view.now)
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

    def record_rejection(self, arrival: ev.Arrived, reason: str) -> None:
        """Publishes the events of a request that was rejected before it reached the queue."""
        self._outbox.publish(arrival)
        self._outbox.publish(
            ev.Ended(t=arrival.t, id=arrival.id, outcome="rejected", reason=reason)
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
        self._router.route(view)  # This puts each `AddRequest` in the outbox.
        self._share_updater.send_updates(view.queue.shares, now)
        return self._outbox.take_commands()

    @property
    def next_decision_s(self) -> float:
        """When `decide` must next be called, even if nothing has happened."""
        return min(self._timeouts.next_deadline_s, next_swap_check_s(self._replicas, self._view))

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
        for id, computed, generated, work_s, draft_savings in stats.progress:
            request = self._requests.get(id)
            if request:
                request.computed = computed
                request.generated = generated
                request.draft_savings = draft_savings
                if computed > request.max_computed:
                    request.max_computed = computed
                    advanced = True
                queue.shares.charge(request, work_s)
        instance.note_stats(stats.free_cells, stats.obstacle, advanced)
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

    def _pause(self, request: Request, instance: ModelInstance, event: ev.Paused) -> None:
        del self._view.running[request.id]
        self._router.note_paused(request)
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

    def _finish(self, ended: ev.Ended) -> None:
        """Removes an ended request from the dispatcher, and publishes its `Ended` event.

        It also updates the statistics on output lengths and traffic.
        """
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
        request.set_state(State.ENDED, ended.t)
        view.queue.shares.remove_request(request)
        if request.account not in view.queue.shares.in_flight:
            self._share_updater.note_changed()
        self._eta.forget_eta(request)
        self._calibration.record_answer(request.id, ended)
        self._conversations.note_ended(ended)
        if ended.outcome == "completed":
            self._refresher.note_completed(request)
        self._outbox.publish(ended)

    # The queue's order, and the operator's controls over it.

    def queue_positions(
        self, now: float, limit: int | None, quoted: bool
    ) -> tuple[ev.QueuePosition, ...]:
        """Returns the first `limit` waiting requests, each with why it waits and when it may start.

        The start is estimated as a range of times. Pass `quoted` if users will be shown the ranges:
        they are then compared with the real starts, to calibrate later estimates. Otherwise the
        call changes nothing.
        """
        return self._eta.positions(self._view.at(now), limit, quoted)

    def move_to_front(self, id: int) -> None:
        request = self._requests.get(id)
        if request:
            request.at_front = True
            self._priority_changed(request)

    def set_controls(self, policy: Policy, dial: float, held: bool, draining: bool) -> None:
        """Applies the operator's scheduling settings, and re-sorts the queue if need be.

        A low `dial` makes the `boost` policy nearly shortest-first, and a high one nearly FIFO.
        While `held` is true, no waiting request starts. While `draining` is true, new requests are
        rejected.
        """
        view = self._view
        view.held = held
        view.draining = draining
        if policy is not view.policy or dial != self._dial:
            for request in self._requests.values():
                self._eta.forget_eta(request)
                if policy is not view.policy:
                    request.promoted = False
            view.policy = policy
            self._dial = dial
            self._rerank(self._refresher.compute(dial))
        self._replicas.send_controls(view)

    def hold_tenants(self, tenants: Iterable[str]) -> None:
        """Keeps these tenants' waiting requests from starting, and lets all others start again."""
        queue = self._view.queue
        tenants = frozenset(tenants)
        if tenants == queue.held_tenants:
            return
        for account in dict.fromkeys(request.account for request in queue.held.values()):
            queue.shares.catch_up(account, queue.by_account)  # Time spent held earns no credit.
        queue.set_held_tenants(tenants)
        self._rerank(self._view.estimates_by_model)
        self._share_updater.note_changed()
        self._replicas.send_controls(self._view)

    def configure(self, configured: ev.Configured) -> None:
        """Applies a new config: its models, queue limits, priority classes and API key weights.

        Requests already in flight get the new weights and the new queue timeout too.
        """
        settings = configured.settings
        models_changed = settings.models != self.settings.models
        self._view.settings = settings
        if models_changed:
            self._replicas.set_models(settings, configured.t)
            self._rerank(self._refresher.compute(self._dial))
        keys = {Account(key.tenant, key.service_class): key for key in configured.grants}
        for request in self._requests.values():
            key = keys.get(request.account.key_account)
            if key:
                weight = key.weight * settings.service_class(key.service_class).weight
                if weight != request.weight or key.crowd != request.max_people:
                    request.weight = weight
                    request.max_people = key.crowd
                    self._priority_changed(request)
        self._timeouts = QueueTimeouts(settings.queue_timeout_s, self._requests.values())
        self._outbox.publish(configured)
        self._replicas.send_controls(self._view)

    def _priority_changed(self, request: Request) -> None:
        self._requeue(request)
        self._router.send_update(request)

    def _requeue(self, request: Request) -> None:
        if request.state is not State.RUNNING:
            self._view.queue.remove(request)
            self._view.enqueue(request)
            self._router.note_queue_changed()

    def _rerank(self, estimates: dict[str, Estimates]) -> None:
        self._view.rerank(estimates)
        self._refresher.note_sorted()
        self._router.note_queue_changed()

    # Replicas and their models.

    def add_replica(self, name: str, info: LoadedModelInfo, model: str | None = None) -> None:
        """Adds a replica that has loaded `model`, or the first configured model if that is None."""
        self._replicas.add_replica(name, info, model, self._view.now)
        self._initialize(self.instances_on(name))

    def lose_replica(
        self,
        name: str,
        now: float,
        resumes: bool = False,
        silent_s: float = 0.0,
        generated: Callable[[int], int] | None = None,
    ) -> None:
        """Removes a replica that has died, and puts its waiting requests back in the queue.

        Its started requests fail, unless `resumes` is true. They then resume on another replica,
        and count as preempted from when this one stopped responding, `silent_s` seconds ago. A
        request that has lost too many replicas fails anyway. `generated` maps a request's id to its
        count of output tokens, in case the dispatcher's own count is behind.
        """
        self._view.now = max(self._view.now, now)
        for instance in self.instances_on(name):
            for id in [*instance.running, *instance.waiting]:
                request = self._requests[id]
                if request.state is State.WAITING:
                    self._take_back(request)
                    continue
                if generated is not None:
                    request.generated = generated(id)
                if request.state is State.RUNNING:
                    request.replicas_lost += 1
                if not resumes or request.replicas_lost > _MAX_REPLICAS_LOST:
                    ended = request.ended_event("failed", "worker", now)
                    self._finish(replace(ended, replica=name))
                    continue
                if request.state is State.RUNNING:
                    recompute_s = instance.cost.prompt_s(request.computed)
                    paused = request.interrupted_event(name, recompute_s, now - silent_s)
                    self._pause(request, instance, paused)
                self._take_back(request)
        self._replicas.remove_replica(name)

    def set_replica_draining(self, name: str, draining: bool) -> None:
        """Starts or stops draining a replica.

        A draining replica finishes its running requests, and gives back those that have not
        started.
        """
        self._replicas.set_draining(name, draining)

    def set_cost(self, replica: str, model: str, cost: CostModel) -> None:
        """Stores the newly fitted cost model (the measured speed) of one model on one replica."""
        self._replicas.set_cost(replica, model, cost)
        self._refresher.note_capacity_changed()

    def load_model(self, model: str, now: float) -> None:
        """Asks every replica to load a model, whether or not any request is waiting for it."""
        self._replicas.request_load(model, now)

    def unload_model(self, model: str) -> None:
        """Asks every replica to unload a model, once that model has no requests left."""
        self._replicas.request_unload(model)

    def model_loaded(self, name: str, info: LoadedModelInfo, took_s: float, now: float) -> None:
        """Records that a replica has finished loading a model, which can now take requests."""
        self._initialize([self._replicas.model_loaded(name, info, took_s, now)])

    def load_failed(self, name: str, cause: str, now: float) -> None:
        """Records that a replica failed to load a model. The load is retried after a backoff."""
        self._replicas.load_failed(name, cause, now)

    def block_load(self, name: str, why: str, now: float) -> None:
        """Forbids one replica to load one model, or allows it again if `why` is empty.

        `name` identifies that pair of replica and model, and `why` is the reason for the ban.
        """
        self._replicas.block_load(name, why, now)

    def _initialize(self, instances: list[ModelInstance]) -> None:
        """Sends the current scheduling settings to models that replicas have just added or loaded.

        It also sends the forecast of prefix reuse, and marks the fair shares as due for sending.
        """
        self._replicas.send_controls(self._view, instances)
        forecast = SetReuseForecast(self._conversations.reuse_forecast)
        self._replicas.send_if_loaded(instances, forecast)
        self._share_updater.note_changed()
