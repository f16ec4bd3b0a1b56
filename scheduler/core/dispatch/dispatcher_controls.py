"""The dispatcher's settings: the operator's controls, the config, and the replicas' models."""

from __future__ import annotations

from collections.abc import Iterable

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.dispatch.dispatcher_queries import DispatcherStatus
from scheduler.core.dispatch.fair_share_sync import ShareUpdater
from scheduler.core.dispatch.queue_timeouts import QueueTimeouts
from scheduler.core.dispatch.when_to_rerank_queue import EstimateRefresher
from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.eta.queue_positions import QueueEta
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.replicas.dispatcher_outbox import Outbox
from scheduler.core.replicas.model_instance import LoadedModelInfo, ModelInstance, instance_name
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Account, Request, State
from scheduler.core.routing.prefix_affinity import ConversationTracker
from scheduler.core.routing.router import Router
from scheduler.core.scheduler_commands import (
    SetReuseForecast,
)
from scheduler.core.settings import ModelSettings, Settings


class DispatcherControls(DispatcherStatus):
    """The part of `Dispatcher` that changes how requests are served, but starts and ends none."""

    def __init__(self, settings: Settings, policy: Policy, cost: CostModel) -> None:
        self._outbox = Outbox()
        replicas = ReplicaTable(settings, cost, self._outbox)
        self._dial = settings.dial
        self._refresher = EstimateRefresher(replicas)
        estimates = self._refresher.compute(self._dial)
        super().__init__(QueueView(settings, policy, next(iter(estimates.values()))), replicas)
        self._conversations = ConversationTracker()
        self._router = Router(replicas, self._conversations, self._outbox)
        self._eta = QueueEta(replicas)
        self._timeouts = QueueTimeouts(settings.queue_timeout_s)
        self._share_updater = ShareUpdater(replicas, self._outbox)
        self.has_several_keys = False  # Some tenant may arrive behind another's requests.
        self._rerank(estimates)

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

    def send_to(self, id: int, replica: str) -> None:
        """Sends a request that was just submitted to the upstream that already runs it."""
        request = self._requests[id]
        instance = self._replicas.find(instance_name(replica, request.model))
        if instance is not None:
            self._router.send_now(request, instance, self._view.now)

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
            self._share_updater.note_changed()
            self._rerank(self._refresher.compute(self._dial))
        keys = {Account(key.tenant, key.service_class): key for key in configured.grants}
        self.has_several_keys = len(keys) > 1
        for request in self._requests.values():
            key = keys.get(request.account.key_account)
            if key:
                weight = key.weight * settings.service_class(key.service_class).weight
                if weight != request.weight or key.crowd != request.max_people:
                    request.weight = weight
                    request.max_people = key.crowd
                    self._priority_changed(request)
        self._timeouts.set_timeout(settings.queue_timeout_s, self._requests.values())
        self._outbox.publish(configured)
        self._replicas.send_controls(self._view)

    def pause_timeouts(self, paused: bool, now: float) -> None:
        """Stops or restarts the timers of `--queue-timeout`, while no replica is meant to serve."""
        self._timeouts.set_paused(paused, now)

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

    def add_upstream(self, name: str) -> None:
        """Adds an upstream, which serves the models that list it. `lose_replica` removes it."""
        self._replicas.add_upstream(name, self._view.now)
        self._initialize(self.instances_on(name))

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

    def unload_model(self, model: str, why: str = "operator") -> None:
        """Asks every replica to unload a model, once that model has no requests left."""
        self._replicas.request_unload(model, why)

    def mark_outdated(self, model: str, last_request_id: int) -> None:
        """Keeps a model's requests with higher ids in the queue, until `replace_model`.

        The caller must check that their prompts fit the new version's KV cache.
        """
        self._replicas.mark_outdated(model, last_request_id)

    def replace_model(self, settings: ModelSettings, now: float) -> None:
        """Drops a model's old version, which must be idle, so that its new one can be loaded."""
        self._replicas.replace_model(settings, now)
        self._rerank(self._refresher.compute(self._dial))
        if settings.upstreams:  # No load follows, which would otherwise do this.
            self._initialize(self.instances_of(settings.name))

    def model_loaded(self, name: str, info: LoadedModelInfo, took_s: float, now: float) -> None:
        """Records that a replica has finished loading a model, which can now take requests."""
        self._initialize([self._replicas.model_loaded(name, info, took_s, now)])

    def load_failed(self, name: str, cause: str, now: float, tries: int = 1) -> None:
        """Records that a replica failed to load a model. The backoff grows with `tries`."""
        self._replicas.load_failed(name, cause, now, tries)

    def block_load(self, name: str, why: str, now: float, is_brief: bool = False) -> None:
        """Forbids one replica to load one model, or allows it again if `why` is empty.

        `name` identifies that pair of replica and model, and `why` is the reason for the ban.
        Requests that need the load fail, unless the ban `is_brief`.
        """
        self._replicas.block_load(name, why, now, is_brief)

    def _initialize(self, instances: list[ModelInstance]) -> None:
        """Sends the current scheduling settings to models that replicas have just added or loaded.

        It also sends the forecast of prefix reuse, and marks the fair shares as due for sending.
        """
        self._replicas.send_controls(self._view, instances)
        forecast = SetReuseForecast(self._conversations.reuse_forecast)
        self._replicas.send_if_loaded(instances, forecast)
        self._share_updater.note_changed()
