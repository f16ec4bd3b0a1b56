"""The questions that callers can ask the dispatcher about its queue, models and replicas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from scheduler.core.cost_model import CostModel
from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Account, DispatcherRequest, Request
from scheduler.core.settings import ModelSettings, Settings


class DispatcherStatus:
    """The read-only part of `Dispatcher`. Callers must not write to anything that it returns."""

    def __init__(self, view: QueueView, replicas: ReplicaTable) -> None:
        self._view = view
        self._replicas = replicas
        self._requests: dict[int, DispatcherRequest] = {}

    # Requests.

    @property
    def requests(self) -> Mapping[int, DispatcherRequest]:
        """Every request that has been admitted and has not ended, by id, oldest first."""
        return self._requests

    @property
    def running(self) -> Mapping[int, Request]:
        return self._view.running

    @property
    def queue_length(self) -> int:
        """How many requests are queued or preempted.

        It leaves out tenants on hold, whose requests the operator has forbidden to start.
        """
        return len(self._view.queue)

    @property
    def waiting_count(self) -> int:
        """How many admitted requests are not running.

        This counts the queued, the preempted, and those of tenants that the operator has put on
        hold.
        """
        return len(self._requests) - len(self._view.running)

    def waiting_in_order(self) -> Iterator[Request]:
        """Yields the queued requests in the order in which they would start."""
        return self._view.queue.in_order()

    def held_request_ids(self) -> list[int]:
        """Returns the requests that cannot start because the operator put their tenant on hold."""
        return list(self._view.queue.held)

    def in_flight_by_account(self) -> Counter[Account]:
        """Returns how many unfinished requests each tenant has, in each priority class."""
        return self._view.queue.shares.in_flight.copy()

    def has_work(self, model: str) -> bool:
        """Returns whether a model has running or queued requests.

        Queued requests do not count if the operator has forbidden their tenant to start any.
        """
        is_running = any(instance.running for instance in self.instances_of(model))
        return is_running or bool(self._view.queue.for_model(model))

    def has_backlog(self) -> bool:
        """Returns whether more requests are queued than the loaded models have free slots for."""
        usable_slots = sum(
            instance.free_slots
            for instance in self.instances()
            if instance.generates_now and not instance.obstacle
        )
        return len(self._view.queue) > usable_slots

    # Settings and controls.

    @property
    def settings(self) -> Settings:
        return self._view.settings

    @property
    def policy(self) -> Policy:
        return self._view.policy

    @property
    def held(self) -> bool:
        """Whether the operator has put the whole queue on hold, so that no request starts."""
        return self._view.held

    @property
    def draining(self) -> bool:
        """Whether new requests are rejected, while those in flight finish."""
        return self._view.draining

    @property
    def estimates(self) -> Estimates:
        """The step times and recent traffic statistics of the first configured model.

        The scheduling policy uses them to rank that model's requests.
        """
        return self._view.estimates

    # Models and replicas.

    @property
    def models(self) -> Mapping[str, ModelSettings]:
        """The configured models, and those that were removed but still have requests."""
        return self._replicas.models

    def cost_of(self, model: str) -> CostModel:
        """Returns the cost model, which predicts step times, for the LLM named `model`."""
        return self._replicas.cost_of(model)

    @property
    def replica_names(self) -> Collection[str]:
        return self._replicas.replica_names

    def instances(self) -> list[ModelInstance]:
        """Returns a `ModelInstance`, the state of one model on one replica, for every such pair.

        Any thread may call this.
        """
        return self._replicas.instances()

    def instances_of(self, model: str) -> list[ModelInstance]:
        return self._replicas.instances_of(model)

    def instances_on(self, replica: str) -> list[ModelInstance]:
        return self._replicas.instances_on(replica)

    def find_instance(self, name: str) -> ModelInstance | None:
        """Returns the state of one model on one replica, given a name of the form "replica/model".

        The result is None if the replica or the model has been removed.
        """
        return self._replicas.find(name)

    def is_replica_draining(self, name: str) -> bool:
        return any(each.draining and not each.is_leaving for each in self.instances_on(name))

    def is_replica_idle(self, name: str) -> bool:
        """Returns whether a replica has no request and loads no model, so that it can stop."""
        return all(instance.is_idle for instance in self.instances_on(name))
