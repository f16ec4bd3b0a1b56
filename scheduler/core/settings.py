"""The settings of the dispatcher and of each replica's scheduler. Recordings store them."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from scheduler.core.cost_model import CostModel, Seconds

ModelKind = Literal["generates", "embeds", "reranks"]
# This is how requests are routed to replicas. All but "soonest" are baselines for simulations.
Placement = Literal["soonest", "round-robin", "sticky"]
BatchLimit = Literal["compute", "memory", "cap"]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Size = Annotated[int, Meta(ge=0, le=2**53)]

# A lower dial brings `boost` nearer to shortest-first. Much below this default, its p99 latency on
# the reference workload is over 1.2 times FIFO's.
DEFAULT_DIAL = 0.4
MIN_DIAL = 0.01
MAX_DIAL = 100.0
MAX_SLOTS = 128
MAX_UPSTREAM_SLOTS = 1024
MAX_MODELS = 64
MAX_REPLICAS = 64
# By default the KV cache keeps this many idle prefixes, beyond one for each slot.
CACHED_PREFIXES = 32
# This is the `kv_tokens` of a model that has no KV cache. It is so large that it limits nothing.
NO_KV_CACHE = 1 << 40
# The people behind one trusted API key together get at most this many times the key's weight.
DEFAULT_CROWD = 4.0
DEFAULT_MAX_STALL_S = 30.0


class ServiceClass(Struct, frozen=True, forbid_unknown_fields=True):
    """A priority class: a multiplier for its requests' fair share, and a target for their TTFT."""

    weight: Positive
    first_token_s: Positive


CLASSES = {
    "interactive": ServiceClass(weight=4.0, first_token_s=2.0),
    "default": ServiceClass(weight=1.0, first_token_s=15.0),
    "batch": ServiceClass(weight=0.25, first_token_s=600.0),
}


class OffloadSize(Struct, frozen=True, kw_only=True):
    """A model's per-token and fixed byte sizes, which give an offloaded prefix's host memory.

    Results are in units of `unit_bytes`, normally one token's KV cache, so that host memory and the
    KV cache are both counted in tokens.
    """

    unit_bytes: Annotated[int, Meta(ge=1)]
    state_bytes: Size = 0  # The recurrent state, whose size does not depend on the prefix's length.
    cell_bytes: Size = 0  # For each token, in the layers with full attention.
    window_bytes: Size = 0  # For each of the last `window_tokens`, in the sliding-window layers.
    window_tokens: Size = 0
    checkpoints: bool = False  # The model can continue a prefix only from a saved state.

    def page_size(self, cells: int) -> int:
        """Returns the host memory that `cells` tokens of offloaded KV cache take.

        The result is in units of `unit_bytes` (normally one token's KV cache), rounded up.
        """
        return max(1, -(-cells * self.cell_bytes // self.unit_bytes))

    def checkpoint_size(self, cells: int) -> int:
        """Returns the host memory for the recurrent or sliding-window state after `cells` tokens.

        The result is in units of `unit_bytes` (normally one token's KV cache), rounded up.
        """
        window_bytes = min(cells, self.window_tokens) * self.window_bytes
        return -(-(self.state_bytes + window_bytes) // self.unit_bytes)


class ModelSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the scheduler must know about one of several served models."""

    name: str
    kind: ModelKind = "generates"
    slots: Annotated[int, Meta(ge=1, le=MAX_UPSTREAM_SLOTS)] = 4
    auto_slots: bool = False
    kv_tokens: Annotated[int, Meta(ge=1)] = 8192
    size_bytes: Size = 0  # How much of `Settings.room_bytes` the model takes while it is loaded.
    load_s: Seconds = 0.0  # An estimate of its load time, used until a load has been timed.
    cost: CostModel | None = None
    pinned: bool = False  # The model is never unloaded to make space for another.
    keep_alive_s: Seconds | None = None  # With None, it stays until another model needs its memory.
    aliases: tuple[str, ...] = ()
    # The replicas that serve it, if those are upstreams. Any other model is on every other replica.
    upstreams: tuple[str, ...] = ()


class Settings(Struct, frozen=True, kw_only=True):
    """All that the scheduler is configured with. A limit of None means no limit."""

    policy: str = "boost"
    slots: Annotated[int, Meta(ge=1, le=MAX_UPSTREAM_SLOTS)] = 4  # How many may run at once.
    auto_slots: bool = False  # The scheduler chooses how many run at once, up to `slots`.
    kv_tokens: Annotated[int, Meta(ge=1)] = 8192  # The size of the KV cache.
    host_tokens: Annotated[int, Meta(ge=0)] | None = None  # Host memory for offloaded prefixes.
    disk_tokens: Annotated[int, Meta(ge=0)] = 0  # The size of a simulation's disk cache.
    pause: OffloadSize | None = None  # With None, an offloaded token takes one of `host_tokens`.
    # The KV cache keeps this many idle prefixes, beyond one for each slot.
    cached_prefixes: Annotated[int, Meta(ge=0)] = 0
    dial: Positive = DEFAULT_DIAL
    patience: Positive = 10.0  # `adaptive` promotes a request after this many mean service times.
    token_gap_s: Positive = 0.05  # How much a prefill may add to others' inter-token latency.
    step_tokens: Annotated[int, Meta(ge=1)] | None = None  # The token budget of one step.
    small_chunks_dear: bool = False  # Small prefill chunks cost more for each token, as on a CPU.
    # A step may verify this many draft tokens. Zero turns speculative decoding off.
    draft_rows: Annotated[int, Meta(ge=0)] = 0
    max_queue: Annotated[int, Meta(ge=0)] | None = None
    max_queued_work_s: Positive | None = None
    queue_timeout_s: Positive | None = None
    max_stall_s: Positive | None = None  # How long a started answer may go without a token.
    classes: dict[str, ServiceClass] = field(default_factory=CLASSES.copy)
    models: tuple[ModelSettings, ...] = ()  # If empty, there is one model, with the sizes above.
    max_loaded: Annotated[int, Meta(ge=1)] | None = None  # How many models may be loaded at once.
    room_bytes: Size | None = None  # The memory that all the loaded models must fit in.
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1  # Each has the sizes above.
    placement: Placement = "soonest"

    @property
    def displayed_kv_tokens(self) -> int:
        """The first model's KV cache size in tokens, for display: 0 if the model has no KV cache.

        Such a model, an embedding model for instance, has the placeholder `NO_KV_CACHE` as its
        size.
        """
        return 0 if self.kv_tokens == NO_KV_CACHE else self.kv_tokens

    @property
    def single_model(self) -> ModelSettings:
        """The settings of the one unnamed model that is served when `models` is empty."""
        return ModelSettings(
            name="", slots=self.slots, auto_slots=self.auto_slots, kv_tokens=self.kv_tokens
        )

    def for_model(self, model: ModelSettings) -> Settings:
        """Returns a copy with one model's slots and KV cache size, for that model's scheduler."""
        return replace(
            self, slots=model.slots, auto_slots=model.auto_slots, kv_tokens=model.kv_tokens
        )

    def service_class(self, name: str) -> ServiceClass:
        """Returns the priority class with this name, or the default class if there is none."""
        return self.classes.get(name) or CLASSES["default"]
