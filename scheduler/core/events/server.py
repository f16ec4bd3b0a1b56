"""The events about the server as a whole: its run, controls, models, replicas and health."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from scheduler.core.cost_model import CostModel, Count, Seconds
from scheduler.core.events.base import Event, Level, ModelState, ReplicaState, Source
from scheduler.core.settings import DEFAULT_CROWD, Settings

# This is the `MemoryFootprint.place` of host memory. Any other place is the name of a device.
HOST = "host"


class MemoryFootprint(Struct, frozen=True):
    """The memory that a model takes on one device, or on the host."""

    place: str
    layers: Count = 0
    weights_bytes: Count = 0
    pool_bytes: Count = 0  # The KV cache, with each sequence's recurrent state.
    buffer_bytes: Count = 0

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.pool_bytes + self.buffer_bytes


class ModelInfo(Struct, frozen=True):
    """What users are told about a loaded model: where it runs, its sizes and its chat format."""

    name: str
    device: str = "none"
    gpu_layers: Count = 0
    layers: Count = 0
    context_tokens: Count = 0
    kv_bytes_per_token: Count = 0
    warning: str = ""
    memory: tuple[MemoryFootprint, ...] = ()
    chat_format: str = ""
    notices: tuple[str, ...] = ()  # Facts that an operator should know, although serving works.
    draft: str = ""  # The name of its draft model.


class RunStarted(Event, frozen=True, kw_only=True, tag="run_started"):
    """The first event after a server starts, which gives its model, settings and address."""

    format: int
    source: Source
    started_at: Annotated[float, Meta(ge=0, le=2e11)]  # In Unix time.
    model: ModelInfo
    settings: Settings
    cost: CostModel
    address: str = ""  # The API's "host:port", or "" if there is no API.
    tls: bool = False

    @property
    def url(self) -> str:
        """The root URL of the API, or "" if there is no API."""
        return f"{'https' if self.tls else 'http'}://{self.address}" if self.address else ""


class RunEnded(Event, frozen=True, kw_only=True, tag="run_ended"):
    """The last event of a server that shuts down cleanly."""


class Controls(Event, frozen=True, kw_only=True, tag="controls"):
    """The operator's settings, published on each change.

    They are the scheduling policy, whose waiting requests may not start, whether new requests are
    rejected, and the rate of test traffic.
    """

    policy: str
    dial: Annotated[float, Meta(gt=0)]
    held: bool = False  # No waiting request may start.
    draining: bool = False  # No new request is admitted.
    traffic_per_s: Seconds = 0.0  # The rate of the synthetic requests that the console sends.
    held_tenants: tuple[str, ...] = ()


class KeyLimits(Struct, frozen=True, omit_defaults=True):
    """One API key's fair-share weight, priority class and rate limits, without its secret."""

    tenant: str
    weight: Annotated[float, Meta(gt=0)] = 1.0
    service_class: str = "default"
    crowd: Annotated[float, Meta(ge=1)] = DEFAULT_CROWD
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    concurrency: Count | None = None


class Configured(Event, frozen=True, kw_only=True, tag="configured"):
    """The config that is in force, published at the start and after each edit of its file."""

    settings: Settings
    grants: tuple[KeyLimits, ...] = ()


class ModelStateChanged(Event, frozen=True, kw_only=True, tag="model_moved"):
    """A model began to load, finished loading, failed to load, or was unloaded."""

    model: str
    state: ModelState
    replica: str = ""
    why: str = ""  # A reason in one word, "asked by" and a tenant, or the cause of a failure.
    load_s: Seconds = 0.0  # The last load's time, with that of unloading the models it replaced.
    loads: Count = 0  # How many times this model has been loaded.


class ModelFreed(Event, frozen=True, kw_only=True, tag="model_freed"):
    """A replica has carried out an unload, so the model's weights have left its memory.

    `ModelStateChanged` says "unloaded" earlier, when the replica is told to do it.
    """

    model: str
    replica: str = ""


class UpstreamServer(Struct, frozen=True, omit_defaults=True):
    """Which server an upstream is. Both fields are empty until it has first answered."""

    kind: str = ""  # An `UpstreamKind`, such as "vLLM".
    version: str = ""


class ReplicaChanged(Event, frozen=True, kw_only=True, tag="replica_changed"):
    """A replica changed its state. A server with one local replica and no other publishes none.

    A `waiting` replica has no GPU or node yet. An upstream is `lost` while it is down, and
    `drained` once it has been removed from the config.
    """

    replica: str
    state: ReplicaState
    box: str = ""  # The node that it runs on.
    device: str = ""
    why: str = ""  # The cause of its last loss, until it serves again.
    upstream: UpstreamServer | None = None  # This is set if the replica is an upstream.

    @property
    def is_working(self) -> bool:
        return self.state in ("serving", "draining")


class Mark(Event, frozen=True, kw_only=True, tag="mark"):
    """A timestamped note in the event stream, such as an operator's action or a demo's caption."""

    kind: str
    text: str


class Status(Event, frozen=True, kw_only=True, tag="status"):
    """Whether one part of the server works, with a message for the operator.

    The part is the model worker, the length predictor, the event recording or the usage database.
    """

    part: str
    ok: bool
    text: str


class Log(Event, frozen=True, kw_only=True, tag="log"):
    """A line of the server's log."""

    level: Level
    text: str
