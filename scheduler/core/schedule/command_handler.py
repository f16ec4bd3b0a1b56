"""Carries out the dispatcher's commands on a replica, whether that is real or simulated.

Most commands go straight to one model's `Scheduler`. Loads, unloads, new requests and migrations
also need an engine, which the live worker and the simulated replica each supply in a subclass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from scheduler.core.cost_model import CostModel
from scheduler.core.queueing.policy import Policy
from scheduler.core.request import Prompt
from scheduler.core.schedule.embedding_scheduler import EmbeddingScheduler
from scheduler.core.schedule.model_time_slicing import ModelTimeSlicer
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.scheduler_commands import (
    AddRequest,
    Command,
    LoadModel,
    MigrateRequest,
    UnloadModel,
)
from scheduler.core.settings import ModelKind, Settings
from scheduler.core.step_plan import StepPlan

# What travels with each `AddRequest`: a whole task to a worker, or only a prompt in a simulation.
Payload = TypeVar("Payload")


class ReplicaCommandHandler(ABC, Generic[Payload]):
    """The base class of a replica, which passes each command to the right model's scheduler."""

    def __init__(self) -> None:
        self.time_slicer = ModelTimeSlicer()

    def handle_command(
        self, model: str, command: Command, payloads: Mapping[int, Payload], now: float
    ) -> None:
        """Carries out one of the dispatcher's commands for `model`, between two engine steps.

        `payloads` has the input of each request being added, by request id. That is a `Task`, with
        its prompt and sampling parameters, on a real replica, and only the prompt on a simulated
        one.
        """
        if isinstance(command, LoadModel):
            unload_s = sum(self._unload(name, now) for name in command.replaces)
            self.start_load(model, unload_s, now)
            return
        scheduler = self.time_slicer.schedulers.get(model)
        if scheduler is None:  # The model has never been loaded here, so it has nothing to change.
            return
        if isinstance(command, AddRequest):
            self.add_request(model, command, payloads[command.spec.id], now)
        elif isinstance(command, UnloadModel):
            self._unload(model, now)
            if command.drop_cache:
                del self.time_slicer.schedulers[model]
                self.discard_model(model)
        else:
            scheduler.handle(command, now)
            if isinstance(command, MigrateRequest):
                self.export_kv(model)

    def _unload(self, model: str, now: float) -> float:
        """Preempts a model's requests and frees its engine. Returns how long that took."""
        scheduler = self.time_slicer.schedulers[model]
        if not scheduler.loaded:
            return 0.0
        scheduler.unload(now)
        return self.unload_engine(model, scheduler.schedule(now))

    @abstractmethod
    def add_request(self, model: str, command: AddRequest, payload: Payload, now: float) -> None:
        """Gives a new request to the model's engine, and to its scheduler by `enqueue_request`."""

    @abstractmethod
    def start_load(self, model: str, unload_s: float, now: float) -> None:
        """Starts loading a model while the others keep running.

        `unload_s` is the time already spent on unloading the models that it replaces.
        """

    @abstractmethod
    def unload_engine(self, model: str, offload_plan: StepPlan) -> float:
        """Offloads a model's KV cache to host memory, and frees its weights.

        It returns the seconds that this took.
        """

    def discard_model(self, model: str) -> None:
        """Releases what a replica keeps for an unloaded model, once it is no longer served."""

    def export_kv(self, model: str) -> None:
        """Copies out the KV cache contents of a request that is about to migrate."""


def make_scheduler(
    kind: ModelKind,
    replica: str,
    settings: Settings,
    policies: Mapping[str, Policy],
    cost: CostModel,
) -> Scheduler:
    """Returns the scheduler for a model that generates, or for one that embeds or reranks."""
    if kind == "generates":
        return Scheduler(replica, settings, policies, cost)
    return EmbeddingScheduler(replica, settings, policies, cost)


def enqueue_request(
    scheduler: Scheduler,
    command: AddRequest,
    prompt: Prompt | None,
    input_ends: Sequence[int],
    now: float,
) -> None:
    """Queues a new request at a model's scheduler.

    `input_ends` is where each input of an embedding request ends. Other requests do not use it.
    """
    if isinstance(scheduler, EmbeddingScheduler):
        scheduler.input_ends[command.spec.id] = input_ends
    scheduler.handle(command, now, prompt)
