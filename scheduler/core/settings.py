"""How a scheduler is set up."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from scheduler.core.cost_model import CostModel, Seconds

ModelKind = Literal["generates", "embeds", "reranks"]
Placement = Literal["soonest", "round-robin", "sticky"]  # the last two are baselines
BatchLimit = Literal["compute", "memory", "cap"]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Size = Annotated[int, Meta(ge=0, le=2**53)]


class ServiceClass(Struct, frozen=True, forbid_unknown_fields=True):
    weight: Positive
    first_token_s: Positive


CLASSES = {
    "interactive": ServiceClass(weight=4.0, first_token_s=2.0),
    "default": ServiceClass(weight=1.0, first_token_s=15.0),
    "batch": ServiceClass(weight=0.25, first_token_s=600.0),
}
DEFAULT_DIAL = 0.4
MIN_DIAL = 0.01
MAX_DIAL = 100.0
MAX_SLOTS = 128
MAX_MODELS = MAX_REPLICAS = 64
CACHED_PREFIXES = 32
NO_KV_CACHE = 1 << 40  # the `kv_tokens` of a model that keeps nothing
DEFAULT_CROWD = 4.0
DEFAULT_MAX_STALL_S = 30.0


class OffloadSize(Struct, frozen=True, kw_only=True):
    """What a prefix takes in host memory."""

    unit_bytes: Annotated[int, Meta(ge=1)]  # what counts as one cell
    state_bytes: Size = 0  # whatever its length
    cell_bytes: Size = 0
    window_bytes: Size = 0  # more, for each of its last `window_tokens` cells
    window_tokens: Size = 0
    checkpoints: bool = False  # the model can go on only from a state that was kept

    def page_size(self, cells: int) -> int:
        return max(1, -(-cells * self.cell_bytes // self.unit_bytes))

    def checkpoint_size(self, cells: int) -> int:
        windowed = min(cells, self.window_tokens) * self.window_bytes
        return -(-(self.state_bytes + windowed) // self.unit_bytes)


class ModelSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What scheduling must know of one of the models."""

    name: str
    kind: ModelKind = "generates"
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 4
    auto_slots: bool = False
    kv_tokens: Annotated[int, Meta(ge=1)] = 8192
    size_bytes: Size = 0  # of `room_bytes`, while it is loaded
    load_s: Seconds = 0.0  # until one has been measured
    cost: CostModel | None = None
    pinned: bool = False
    keep_alive_s: Seconds | None = None  # with none, it stays until it is crowded out
    aliases: tuple[str, ...] = ()


class Settings(Struct, frozen=True, kw_only=True):
    """A limit of `None` is no limit."""

    policy: str = "boost"
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] = 4
    auto_slots: bool = False  # The scheduler chooses how many run at once, up to `slots`.
    kv_tokens: Annotated[int, Meta(ge=1)] = 8192
    host_tokens: Annotated[int, Meta(ge=0)] | None = None
    pause: OffloadSize | None = None  # with none, a pause takes just its cells
    cached_prefixes: Annotated[int, Meta(ge=0)] = 0  # in the pool, beyond one for each slot
    dial: Positive = DEFAULT_DIAL
    patience: Positive = 10.0  # adaptive's k
    token_gap_s: Positive = 0.05  # what a prompt may add to the gap between others' tokens
    step_tokens: Annotated[int, Meta(ge=1)] | None = None
    small_chunks_dear: bool = False  # as on a CPU
    draft_rows: Annotated[int, Meta(ge=0)] = 0  # in a step; with none, it does not speculate
    max_queue: Annotated[int, Meta(ge=0)] | None = None
    max_queued_work_s: Positive | None = None
    queue_timeout_s: Positive | None = None
    max_stall_s: Positive | None = None
    classes: dict[str, ServiceClass] = field(default_factory=CLASSES.copy)
    models: tuple[ModelSettings, ...] = ()  # with none, there is one, of the sizes above
    max_loaded: Annotated[int, Meta(ge=1)] | None = None
    room_bytes: Size | None = None  # for the models that are loaded
    replicas: Annotated[int, Meta(ge=1, le=MAX_REPLICAS)] = 1  # the sizes above are each one's
    placement: Placement = "soonest"

    @property
    def displayed_kv_tokens(self) -> int:
        """Of the first model, as people are told."""
        return 0 if self.kv_tokens == NO_KV_CACHE else self.kv_tokens

    @property
    def slots_text(self) -> str:
        return f"auto, up to {self.slots}" if self.auto_slots else str(self.slots)

    @property
    def single_model(self) -> ModelSettings:
        """The terms of the one model that there is where none is listed."""
        return ModelSettings(
            name="", slots=self.slots, auto_slots=self.auto_slots, kv_tokens=self.kv_tokens
        )

    def for_model(self, terms: ModelSettings) -> Settings:
        return replace(
            self, slots=terms.slots, auto_slots=terms.auto_slots, kv_tokens=terms.kv_tokens
        )

    def service_class(self, name: str) -> ServiceClass:
        return self.classes.get(name) or CLASSES["default"]
