"""What any thread may read of the service: its models, its replicas' states and its health."""

from __future__ import annotations

import asyncio
from typing import Literal

from scheduler.core import events as ev
from scheduler.predictors.subprocess_client import PredictorProcessClient
from scheduler.serving.registry.apply_model_changes import ModelManager
from scheduler.serving.registry.catalog import ModelCatalog
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.replica_messages import UpstreamChanged
from scheduler.serving.replicas.replica_manager import ReplicaManager
from scheduler.serving.replicas.supervisor import ReplicaSupervisor
from scheduler.serving.requests.length_predictions import LengthPredictions
from scheduler.serving.upstream.upstream_manager import UpstreamManager
from scheduler.telemetry.event_bus import EventBus
from scheduler.upstream.server_info import UpstreamInfo

# After the first replica is up, the service waits this long for the others before it is ready.
_STARTUP_GRACE_S = 30.0

ServiceHealth = Literal["ok", "degraded", "loading", "draining", "failed"]


class ServiceStatus:
    """The part of `Service` that only reads the state of its models and replicas."""

    bus: EventBus
    controls: ev.Controls
    failure: str
    _registry: ModelRegistry
    _models: ModelManager
    _supervisor: ReplicaSupervisor
    _replicas: ReplicaManager
    _upstreams: UpstreamManager
    _predictions: LengthPredictions
    _waits_for_predictor: bool

    @property
    def catalog(self) -> ModelCatalog:
        """An immutable snapshot of the models that are served now, for looking one up by name."""
        return self._registry.catalog

    @property
    def predictor(self) -> PredictorProcessClient | None:
        return self._predictions.client

    @property
    def is_suspended(self) -> bool:
        """Whether the replicas have freed their memory, after a call of `suspend`."""
        return self._replicas.is_suspended

    @property
    def has_replica(self) -> bool:
        """Whether one of this server's own engines is up."""
        return bool(self._replicas.serving_names)

    @property
    def upstream_loop(self) -> asyncio.AbstractEventLoop:
        return self._upstreams.loop

    def upstream_info(self, name: str) -> UpstreamInfo | None:
        """Returns what an upstream has told about itself, or None while it is down."""
        state = self._upstreams.states.get(name, UpstreamChanged())
        return state.info if state.is_up else None

    @property
    def upstream_problems(self) -> dict[str, str]:
        """Why each upstream that is down is so, by its name."""
        return {name: one.problem for name, one in self._upstreams.states.items() if one.problem}

    @property
    def ready(self) -> bool:
        """Whether the replicas and the length predictor are up, or have had time to start."""
        if self.bus.now() < _STARTUP_GRACE_S and self._supervisor.is_starting:
            return False
        if self.predictor is None or not self._waits_for_predictor:
            return True
        return self.predictor.start_attempted.is_set()

    @property
    def health(self) -> ServiceHealth:
        """Whether requests are being answered. It is `degraded` if only some models answer."""
        models = self._models.health()
        if self.failure or models == "failed":
            return "failed"
        if self.controls.draining:
            return "draining"
        if self.catalog.local_models and not self.has_replica:
            return self._with_upstreams(self._replicas.health_while_down())
        if not self.ready:
            return "loading"
        has_only_upstreams = self._upstreams.states and not self.catalog.local_models
        return self._with_upstreams(None if has_only_upstreams else models)

    def _with_upstreams(self, local: ServiceHealth | None) -> ServiceHealth:
        """Returns the server's health, given that of its local replicas if it has any."""
        states = self._upstreams.states.values()
        if local in ("ok", "degraded") or any(state.is_up for state in states):
            is_whole = local in ("ok", None) and all(state.is_up for state in states)
            return "ok" if is_whole else "degraded"
        is_loading = any(state.is_loading or not state.problem for state in states)
        return "loading" if is_loading else local or "failed"
