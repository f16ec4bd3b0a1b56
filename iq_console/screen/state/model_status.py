"""Works out from the event stream whether each of the server's models is loaded."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from scheduler.core.events import ModelState, ModelStateChanged, RunStarted
from scheduler.core.settings import ModelSettings
from scheduler.telemetry.request_log import RequestLog

# Where replicas differ, a model is shown in the last of these states that any replica has it in.
_STATES_WORST_FIRST: tuple[ModelState, ...] = ("failed", "unloaded", "loading", "loaded")


class ModelStatus(NamedTuple):
    """One model's load state, summed up over all replicas."""

    settings: ModelSettings
    state: ModelState
    last_event: ModelStateChanged  # The event that put the model in `state`.
    loaded_copies: int  # The number of replicas that have the model loaded.

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def takes_memory(self) -> bool:
        return self.state in ("loaded", "loading") and not self.settings.upstreams

    @property
    def is_down(self) -> bool:
        """Whether the model has upstreams, of which none is serving."""
        return bool(self.settings.upstreams) and self.state == "unloaded"


def model_statuses(request_log: RequestLog) -> list[ModelStatus]:
    """Returns the status of every model that the server lists, in the server's order."""
    header = request_log.header
    if header is None:
        return []
    if not (header.settings.models or request_log.has_only_upstreams):
        return [_sole_model_status(header)]

    listed = {model.name: model for model in header.settings.models}
    events = request_log.models.values()
    best_events = {name: ModelStateChanged(t=0.0, model=name, state="unloaded") for name in listed}
    for event in sorted(events, key=lambda event: _STATES_WORST_FIRST.index(event.state)):
        best_events[event.model] = event
    copies = Counter(event.model for event in events if event.state == "loaded")
    return [
        ModelStatus(listed.get(name) or ModelSettings(name=name), event.state, event, copies[name])
        for name, event in best_events.items()
    ]


def _sole_model_status(header: RunStarted) -> ModelStatus:
    """Returns the model's status for an old recording that has no list of models.

    The servers that made such recordings had one model, which was always loaded.
    """
    name = header.model.name
    size_bytes = sum(footprint.total_bytes for footprint in header.model.memory)
    settings = replace(header.settings.single_model, name=name, size_bytes=size_bytes)
    loaded = ModelStateChanged(t=0.0, model=name, state="loaded", loads=1)
    return ModelStatus(settings, "loaded", loaded, loaded_copies=1)
