"""Tracks the replicas, the configured models, and the load state of each model on each replica.

Every replica has a `ModelInstance` for every model. It goes from "unloaded" to "loading", and on to
"loaded" or "failed". Each such change is published as a `ModelStateChanged` event.

Upstreams are the exception. A model that lists upstreams has instances on those alone, an upstream
has no others, and they are always "loaded".
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.dispatcher_outbox import Outbox
from scheduler.core.replicas.model_instance import LoadedModelInfo, ModelInstance
from scheduler.core.replicas.model_swap_policy import SwapDecision
from scheduler.core.scheduler_commands import Command, LoadModel, SetControls, UnloadModel
from scheduler.core.settings import ModelSettings, Settings


class ReplicaTable:
    """Keeps the state of each model on each replica, as a `ModelInstance`.

    It also sends replicas the commands that load, unload and configure their models.
    """

    def __init__(self, settings: Settings, cost: CostModel, outbox: Outbox) -> None:
        self._outbox = outbox
        self._default_cost = cost
        self._instances: dict[str, ModelInstance] = {}  # by name
        self._by_replica: dict[str, dict[str, ModelInstance]] = {}  # and then by model
        self._upstreams: set[str] = set()  # The replicas that are upstreams.
        self._configured: dict[str, ModelSettings] = {}
        self._models: dict[str, ModelSettings] = {}  # The configured, and then the retired.
        self._costs: dict[str, CostModel] = {}
        self._last_request_ids: dict[str, int] = {}  # For each model that is being replaced.
        self._changed = False
        self.set_models(settings, 0.0)

    # Looking things up.

    @property
    def models(self) -> Mapping[str, ModelSettings]:
        """The configured models, and those that were removed but still have requests."""
        return self._models

    @property
    def replica_names(self) -> Collection[str]:
        return self._by_replica.keys()

    @property
    def instance_count(self) -> int:
        return len(self._instances)

    @property
    def serving_count(self) -> int:
        """How many replicas are not draining."""
        return len({each.replica for each in self._instances.values() if not each.draining})

    @property
    def has_upstreams(self) -> bool:
        return bool(self._upstreams)

    @property
    def changed(self) -> bool:
        """Whether a replica or a model has changed state since `clear_changed` was last called.

        If so, the queued requests need to be routed again.
        """
        return self._changed

    def clear_changed(self) -> None:
        self._changed = False

    def find(self, name: str) -> ModelInstance | None:
        return self._instances.get(name)

    def instances(self) -> list[ModelInstance]:
        return list(self._instances.values())

    def instances_of(self, model: str) -> list[ModelInstance]:
        return [instance for instance in self._instances.values() if instance.model == model]

    def instances_on(self, replica: str) -> list[ModelInstance]:
        return list(self._by_replica.get(replica, {}).values())

    def sized_model(self, model: str) -> ModelSettings:
        """Returns a model's settings, with the sizes that the largest of its upstreams reports."""
        settings = self._models[model]
        if not settings.upstreams:
            return settings
        limit = max((each.limit for each in self.instances_of(model) if each.limit), default=None)
        if limit is None or not limit.slots:
            return settings
        return replace(settings, slots=limit.slots, kv_tokens=limit.kv_tokens)

    def is_outdated(self, model: str) -> bool:
        """Returns whether a model's new requests wait for `replace_model`."""
        return model in self._last_request_ids

    def cost_of(self, model: str) -> CostModel:
        """Returns the cost model, which predicts step times, for the LLM named `model`."""
        return self._costs[model]

    # Replicas.

    def add_replica(
        self, replica: str, info: LoadedModelInfo, model: str | None, now: float
    ) -> None:
        """Registers a new replica, which starts with one model already loaded.

        That is `model`, or the first configured model without upstreams if `model` is None.
        """
        self._by_replica[replica] = {}
        for settings in self._models.values():
            self._add_instance(replica, settings, now)
        if model is None:
            model = next(iter(self._by_replica[replica]), "")
        instance = self._by_replica[replica].get(model)
        if instance is not None:
            self._mark_loaded(instance, info, instance.load_s, now)
            instance.has_served = True  # No request caused this load, so none is owed service.

    def add_upstream(self, replica: str, now: float) -> None:
        self._upstreams.add(replica)
        self._by_replica[replica] = {}
        for settings in self._models.values():
            self._add_instance(replica, settings, now)

    def remove_replica(self, replica: str) -> None:
        self._upstreams.discard(replica)
        for instance in self._by_replica.pop(replica, {}).values():
            del self._instances[instance.name]
            self._outbox.discard_commands(instance)
        self._changed = True

    def set_draining(self, replica: str, draining: bool) -> None:
        """Starts or stops draining a replica, which then gives back its queued requests."""
        for instance in self.instances_on(replica):
            instance.draining = draining or instance.is_leaving
        self._changed = True

    def set_cost(self, replica: str, model: str, cost: CostModel) -> None:
        """Stores the cost model (the step times) that one replica has measured for one LLM.

        The queue's estimates for that LLM then use the cost model of its median replica by speed.
        """
        instance = self._by_replica.get(replica, {}).get(model)
        if instance is None:
            return
        instance.cost = cost
        measured = [
            each.cost for each in self.instances_of(model) if each.loads or each is instance
        ]
        measured.sort(key=lambda each: each.batch_s(instance.max_slots))
        self._costs[model] = measured[len(measured) // 2]

    # The configured models.

    def set_models(self, settings: Settings, now: float) -> None:
        """Applies a new config's list of models. One that it drops stays until its requests end."""
        configured = settings.models
        if not configured and not any(self._models):  # No model has ever had a name.
            configured = (settings.single_model,)
        self._configured = {model.name: model for model in configured}
        retired = {name: old for name, old in self._models.items() if name not in self._configured}
        self._models = self._configured | retired
        for name, model in self._configured.items():
            self._costs.setdefault(name, model.cost or self._default_cost)
            for replica, instances in self._by_replica.items():
                if name not in instances:
                    self._add_instance(replica, model, now)
                elif not self._has_place_on(replica, model):
                    instances[name].draining = instances[name].is_leaving = True
                elif name:
                    instances[name].settings = model
                    if instances[name].is_leaving:
                        instances[name].draining = instances[name].is_leaving = False
        for instance in self._instances.values():
            instance.retired = instance.model not in self._configured
            lacked_memory = not (instance.failures or instance.load_blocker)
            if instance.state == "failed" and lacked_memory:  # It may fit under the new config.
                self._set_state(instance, "unloaded", now)
        self._changed = True

    def remove_retired_models(self, view: QueueView) -> None:
        """Unloads and forgets each model that is no longer configured, once it has no requests.

        So too for an instance on a replica that no longer serves its model.
        """
        for instance in [each for each in self._instances.values() if each.is_leaving]:
            if instance.is_idle:
                self._drop_instance(instance, view.now, why="unlisted")
        if len(self._models) == len(self._configured):
            return
        for model in [name for name in self._models if name not in self._configured]:
            instances = self.instances_of(model)
            has_held = any(request.model == model for request in view.queue.held.values())
            is_busy = not all(instance.is_idle for instance in instances)
            if is_busy or has_held or view.queue.for_model(model):
                continue
            del self._models[model]
            self._drop_version(model, view.now, why="unlisted")

    def mark_outdated(self, model: str, last_request_id: int) -> None:
        """Keeps a model's requests with higher ids in the queue, until `replace_model`."""
        self._last_request_ids[model] = last_request_id
        for instance in self.instances_of(model):
            instance.last_request_id = last_request_id

    def replace_model(self, settings: ModelSettings, now: float) -> None:
        """Unloads a model and drops its cache, and puts a new version with `settings` in its place.

        No replica may be loading the old version, or hold a request for it.
        """
        model = settings.name
        self._drop_version(model, now, why="changed")
        self._models[model] = self._configured[model] = settings
        self._costs[model] = settings.cost or self._default_cost
        for replica in self._by_replica:
            self._add_instance(replica, settings, now)

    def _drop_version(self, model: str, now: float, why: str) -> None:
        del self._costs[model]
        self._last_request_ids.pop(model, None)
        for instance in self.instances_of(model):
            self._drop_instance(instance, now, why)

    def _drop_instance(self, instance: ModelInstance, now: float, why: str) -> None:
        del self._by_replica[instance.replica][instance.model]
        del self._instances[instance.name]
        self._set_state(instance, "unloaded", now, why)
        self._outbox.send(instance, UnloadModel(drop_cache=True))

    def _has_place_on(self, replica: str, model: ModelSettings) -> bool:
        return replica in model.upstreams if model.upstreams else replica not in self._upstreams

    def _add_instance(self, replica: str, settings: ModelSettings, now: float) -> None:
        if not self._has_place_on(replica, settings):
            return
        on_replica = self._by_replica[replica]
        instance = ModelInstance(
            replica,
            settings,
            self._costs[settings.name],
            state_since_s=now,
            load_s=settings.load_s,
            draining=any(other.draining and not other.is_leaving for other in on_replica.values()),
            retired=settings.name not in self._configured,
            last_request_id=self._last_request_ids.get(settings.name, math.inf),
            free_cells=settings.kv_tokens,
        )
        on_replica[settings.name] = instance
        self._instances[instance.name] = instance
        if instance.is_upstream:
            self._mark_loaded(instance, LoadedModelInfo(), 0.0, now)

    # Loading and unloading.

    def model_loaded(
        self, name: str, info: LoadedModelInfo, took_s: float, now: float
    ) -> ModelInstance:
        """Records that a replica has loaded a model, and returns the model's state on that replica.

        `name` has the form "replica/model", and `took_s` is how long the load took.
        """
        instance = self._instances[name]
        self._mark_loaded(instance, info, took_s, now)
        return instance

    def load_failed(self, name: str, cause: str, now: float, tries: int) -> None:
        instance = self._instances[name]
        if instance.blocker_is_brief:  # The blocker explains the failure, and will soon be gone.
            self._set_state(instance, "unloaded", now, why=cause)
            return
        instance.failures += tries
        instance.wanted_loaded = None
        self._set_state(instance, "failed", now, why=cause)

    def block_load(self, name: str, why: str, now: float, is_brief: bool = False) -> None:
        """Forbids a replica to load a model, for this reason. An empty reason allows it again.

        Requests that need the load fail, unless the blocker `is_brief`.
        """
        instance = self._instances[name]
        if instance.load_blocker and not why and instance.state == "failed":
            instance.failures = 0
            self._set_state(instance, "unloaded", now)
        instance.load_blocker = why
        instance.blocker_is_brief = is_brief

    def request_load(self, model: str, now: float) -> None:
        """Records that the operator wants a model loaded on every replica, even after a failure.

        Nothing is loaded here. The policy that swaps models in and out of memory decides when.
        """
        for instance in self.instances_of(model):
            instance.wanted_loaded = None if instance.state in ("loaded", "loading") else True
            instance.last_used_s = now
            if instance.state == "failed":
                instance.state = "unloaded"

    def request_unload(self, model: str, why: str) -> None:
        """Records that a model is to be unloaded for this reason, once it has no work left."""
        for instance in self.instances_of(model):
            if instance.is_upstream:
                continue
            if instance.state in ("loaded", "loading"):
                instance.wanted_loaded = False
                instance.unload_reason = why
            else:
                instance.wanted_loaded = None
                # The replica may still be freeing it, and confirms this command once it has.
                self._outbox.send(instance, UnloadModel())

    def apply_swap(self, decision: SwapDecision, replica: str, view: QueueView) -> None:
        """Sends one replica the model loads and unloads that the swap policy has decided on."""
        now = view.now
        for instance in self.instances_on(replica):
            max_stall_s = decision.max_stall_s.get(instance)
            if max_stall_s != instance.max_stall_s:
                instance.max_stall_s = max_stall_s
                self.send_controls(view, [instance])
            cutoff_s = decision.arrival_cutoff_s.get(instance, math.inf)
            if cutoff_s != instance.arrival_cutoff_s:
                instance.arrival_cutoff_s = cutoff_s
                self._changed = True
        for instance in decision.cannot_load:
            if instance.state != "failed":
                instance.wanted_loaded = None
                instance.failures = 0
                why = instance.load_blocker or "The pinned models leave it no room."
                self._set_state(instance, "failed", now, why)
        for instance in decision.unload:
            instance.wanted_loaded = None
            instance.restore_s = 0.0
            self._set_state(instance, "unloaded", now, decision.why)
            if decision.load is None:  # Otherwise the `LoadModel` below names it.
                self._outbox.send(instance, UnloadModel())
        if decision.load is not None:
            self._set_state(decision.load, "loading", now)
            replaces = tuple(instance.model for instance in decision.unload)
            self._outbox.send(decision.load, LoadModel(replaces))

    def _mark_loaded(
        self, instance: ModelInstance, info: LoadedModelInfo, took_s: float, now: float
    ) -> None:
        instance.loaded_info = info
        instance.batch_size = None
        if not instance.loads:
            instance.free_cells = instance.kv_tokens
        instance.load_s = took_s
        instance.loads += 1
        instance.failures = 0
        instance.last_used_s = now
        instance.has_served = False
        if instance.wanted_loaded:  # A request to unload it, made meanwhile, still stands.
            instance.wanted_loaded = None
        self._set_state(instance, "loaded", now)

    def _set_state(
        self, instance: ModelInstance, state: ev.ModelState, now: float, why: str = ""
    ) -> None:
        instance.state = state
        instance.state_since_s = now
        instance.arrival_cutoff_s = math.inf
        self._changed = True
        if instance.model:
            moved = ev.ModelStateChanged(
                t=now,
                model=instance.model,
                state=state,
                replica=instance.replica,
                why=why,
                load_s=instance.load_s,
                loads=instance.loads,
            )
            self._outbox.publish(moved)

    # Commands to many instances.

    def send_controls(
        self, view: QueueView, instances: Iterable[ModelInstance] | None = None
    ) -> None:
        """Sends the current scheduling settings to the replicas' schedulers.

        The settings are the policy, traffic estimates, latency limits, whose requests the operator
        has forbidden to start, and whether the server is draining. Each of `instances` is one model
        on one replica. By default, all of them get the settings.
        """
        if instances is None:
            instances = self._instances.values()
        for instance in instances:
            controls = SetControls(
                policy=view.policy.name,
                estimates=view.estimates_of(instance.model),
                held=view.held,
                draining=view.draining,
                held_tenants=view.queue.held_tenants,
                max_stall_s=instance.max_stall_s or view.settings.max_stall_s,
                token_gap_s=view.settings.token_gap_s,
            )
            self._outbox.send(instance, controls)

    def send_if_loaded(self, instances: Iterable[ModelInstance], command: Command) -> None:
        """Sends a command to each of `instances` (one model on one replica) that is loaded now."""
        for instance in instances:
            if instance.state == "loaded":
                self._outbox.send(instance, command)
