"""Everything that happens, as frozen events. Their JSON is the recording format."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import CostModel, Count, MeasuredSteps, Seconds
from scheduler.core.length_distribution import EDGES
from scheduler.core.settings import DEFAULT_CROWD, Settings

FORMAT = 1

Source = Literal["real", "simulated", "mock"]
Outcome = Literal["completed", "rejected", "cancelled", "timed_out", "failed"]
OUTCOMES: tuple[Outcome, ...] = ("completed", "rejected", "cancelled", "timed_out", "failed")
Origin = Literal["api", "typed", "injected", "workload"]
Phase = Literal["waiting", "prefill", "decode", "paused"]
ModelState = Literal["unloaded", "loading", "loaded", "failed"]
ReplicaState = Literal["waiting", "loading", "serving", "draining", "drained", "lost"]
MissReason = Literal["new", "evicted", "changed"]
Level = Literal["info", "warning", "error"]
Tokens = Annotated[int, Meta(ge=1, le=2**53)]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    """`t` is seconds since the run began. `run` and `seq` are set on publication."""

    t: Seconds
    run: str = ""
    seq: Count = 0


HOST = "host"  # the place that is no device


class MemoryFootprint(Struct, frozen=True):
    """What a model takes on one device, or in host memory."""

    place: str
    layers: Count = 0
    weights_bytes: Count = 0
    pool_bytes: Count = 0  # cells, and each sequence's recurrent state
    buffer_bytes: Count = 0

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.pool_bytes + self.buffer_bytes


class ModelInfo(Struct, frozen=True):
    name: str
    device: str = "none"
    gpu_layers: Count = 0
    layers: Count = 0
    context_tokens: Count = 0
    kv_bytes_per_token: Count = 0
    warning: str = ""
    memory: tuple[MemoryFootprint, ...] = ()
    chat_format: str = ""
    notices: tuple[str, ...] = ()  # worth knowing, though serving works
    draft: str = ""  # the model that drafts for it


class RunStarted(Event, frozen=True, kw_only=True, tag="run_started"):
    format: int
    source: Source
    started_at: Annotated[float, Meta(ge=0, le=2e11)]  # Unix time
    model: ModelInfo
    settings: Settings
    cost: CostModel
    address: str = ""


class RunEnded(Event, frozen=True, kw_only=True, tag="run_ended"):
    pass


class Arrived(Event, frozen=True, kw_only=True, tag="arrived"):
    id: Count
    prompt_tokens: Count
    max_tokens: Tokens  # the least of the request's own cap, the ceiling and the context
    tenant: str = "local"
    service_class: str = "default"
    weight: Annotated[float, Meta(gt=0)] = 1.0
    origin: Origin = "workload"
    forced: bool = False  # its length was set beforehand, so it says nothing of the model
    text: str = ""
    private: bool = False  # its text is left out of recordings
    model: str = ""
    crowd: Annotated[float, Meta(ge=1)] = (
        DEFAULT_CROWD  # the most weights that its key's people get
    )
    streams: bool = True
    before_s: Seconds = 0.0  # since its first byte, which counts as waiting
    prepared_s: Seconds = 0.0  # of that, the work of making it a task
    # The shape of reuse, with nothing of the text. A conversation has the id of its first request.
    conversation: Count | None = None
    earlier: Count | None = None  # the request whose prompt begins most like this one
    common_tokens: Count = 0  # of the two, to a multiple of 16
    request_id: str = ""  # as its client was told
    key_class: str = ""  # its key's own, if it asked for a lower one
    image_tokens: Count = 0  # of the prompt's
    inputs: Count = 0  # that it embeds or reranks
    has_prediction: bool = False  # its client said what it expects the answer to be


class Declined(Event, frozen=True, kw_only=True, tag="declined"):
    """An HTTP request that never became a task: it had no valid key, or no valid body."""

    request_id: str
    status: Count
    code: str
    tenant: str = ""


class Predicted(Event, frozen=True, kw_only=True, tag="predicted"):
    id: Count
    survival: Annotated[
        tuple[Annotated[float, Meta(ge=1e-12, le=1)], ...],
        Meta(min_length=2, max_length=len(EDGES)),
    ]
    cap: Tokens
    by: str


class Started(Event, frozen=True, kw_only=True, tag="started"):
    """A request got a slot, for the first time or after a pause."""

    id: Count
    cached_tokens: Count = 0
    decoding: bool = False
    range_held: bool | None = None  # whether it began within the first range it was given
    replica: str = ""
    restored_tokens: Count = 0  # of the cached, those that came from host memory
    miss: MissReason | None = (
        None  # why more was not cached; none for a conversation's turn that was
    )
    changed_at: Count | None = None  # the first token that differs from its last turn


class Prefilled(Event, frozen=True, kw_only=True, tag="prefilled"):
    """A prefill ended and gave a token."""

    id: Count
    replica: str = ""


class Paused(Event, frozen=True, kw_only=True, tag="paused"):
    id: Count
    reason: str
    kept: Literal["host", "recompute", "restart"]
    generated: Count
    cost_s: Seconds  # by the cost model, to put it away and bring it back
    replica: str = ""
    gave_way_to: Count | None = None  # a request


class DraftStats(Struct, frozen=True, omit_defaults=True):
    """What speculation did for one answer, in tokens."""

    drafted: Count = 0
    accepted: Count = 0
    from_prediction: tuple[Count, Count] = (0, 0)  # the same two
    # Likely guesses from known text, whether they were drafted or not. A simulation goes by these.
    foreseen: Count = 0
    missed: Count = 0


class Ended(Event, frozen=True, kw_only=True, tag="ended"):
    id: Count
    outcome: Outcome
    reason: str
    output_tokens: Count = 0
    retry_after_s: Seconds = 0.0  # It is zero where no time can be told.
    replica: str = ""  # none, if it never started
    called: bool = False  # its answer calls a tool
    drafts: DraftStats | None = None


class ProgressRow(Struct, frozen=True, array_like=True):
    id: Count
    computed: Count
    generated: Count
    text: str = ""  # since the last one
    private: bool = False


TextSpans = tuple[tuple[Count, Count], ...]  # of a text, from one character up to another


class Progress(Event, frozen=True, kw_only=True, tag="progress"):
    rows: tuple[ProgressRow, ...]
    drafted: dict[int, TextSpans] = {}  # by id: where its row's text came of accepted drafts


class QueuePosition(Struct, frozen=True, array_like=True):
    """A waiting request, why it stands there, and an 80% range for the `t` of its start.

    The range is empty where no time can be told, as when the operator holds the request.
    """

    id: Count
    reason: str
    earliest_s: Seconds
    latest_s: Seconds

    def starts_in_s(self, now: float) -> tuple[float, float] | None:
        """Returns the range from `now`, or None if it is empty or has passed."""
        if self.reason == "held" or self.latest_s <= max(now, self.earliest_s):
            return None
        return max(0.0, self.earliest_s - now), self.latest_s - now


class Ranked(Event, frozen=True, kw_only=True, tag="ranked"):
    """With `head_only`, the other waiting requests stand behind these, as they were."""

    places: tuple[QueuePosition, ...]
    head_only: bool = False


class ConversationCells(Struct, frozen=True, array_like=True):
    """The cells that are one conversation's alone."""

    conversation: Count
    pool: Count
    host: Count
    running: bool


class CacheUsage(Struct, frozen=True):
    largest: tuple[ConversationCells, ...]
    conversations: Count
    shared_pool: Count
    shared_host: Count
    host: Count  # in all


class HostUsage(Struct, frozen=True, array_like=True):
    """The box that the server runs on."""

    cpu_percent: Seconds
    used_bytes: Count
    total_bytes: Count


class ReplicaGauges(Struct, frozen=True, array_like=True):
    """One replica's own."""

    running: Count
    kv_running: Count
    kv_idle: Count
    kv_tokens: Count
    gpu: tuple[Count, Count, Count] | None


class Sample(Event, frozen=True, kw_only=True, tag="sample"):
    """The gauges, and the steps measured since the last sample."""

    waiting: Count = 0
    running: Count = 0
    kv_running: Count = 0
    kv_idle: Count = 0
    kv_paused: Count = 0  # in cells' worth of host memory, which they take once the pool is full
    oldest_reservation_s: Seconds = 0.0
    generated: Count = 0
    steps: tuple[MeasuredSteps, ...] = ()
    copy_s: Seconds = 0.0
    overhead_s: Seconds = 0.0  # of those steps, outside `llama_decode`
    drafted: Count = 0  # they count among the steps' decodes
    accepted: Count = 0  # and these among the generated
    drafting_s: Seconds = 0.0  # in a draft model, beside the steps
    cost: CostModel | None = None
    decode_slowdown: Seconds = 1.0
    prefill_slowdown: Seconds = 1.0
    window_s: Seconds = 0.0
    gpu: tuple[Count, Count, Count] | None = None  # bytes used, bytes in all, percent busy
    cache: CacheUsage | None = None  # when it has changed, and now and then
    model: str = ""
    replica: str = ""
    host: HostUsage | None = None
    kv_tokens: Count = 0  # with several pools, the cells above are of them all, this many
    own: ReplicaGauges | None = None  # on a cluster, where the others are of all replicas
    replicas: Tokens = 1
    width: BatchSize | None = None  # under `--slots auto`, of this model on this replica
    # These are the cache in host memory and its limit, for all the replica's models together.
    host_tokens: Count = 0
    host_limit_tokens: Count = 0
    host_bytes: Count = 0
    host_limit_bytes: Count = 0


class Controls(Event, frozen=True, kw_only=True, tag="controls"):
    """Where the operator's controls stand, whenever one moves."""

    policy: str
    dial: Annotated[float, Meta(gt=0)]
    held: bool = False
    draining: bool = False
    traffic_per_s: Seconds = 0.0
    held_tenants: tuple[str, ...] = ()


class KeyLimits(Struct, frozen=True, omit_defaults=True):
    """What one key may do. It holds nothing of the key."""

    tenant: str
    weight: Annotated[float, Meta(gt=0)] = 1.0
    service_class: str = "default"
    crowd: Annotated[float, Meta(ge=1)] = DEFAULT_CROWD
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    concurrency: Count | None = None


class Configured(Event, frozen=True, kw_only=True, tag="configured"):
    """The config in force: at the start, and after each edit."""

    settings: Settings
    grants: tuple[KeyLimits, ...] = ()


class ModelMoved(Event, frozen=True, kw_only=True, tag="model_moved"):
    """Into memory, or out."""

    model: str
    state: ModelState
    replica: str = ""
    why: str = ""  # a word, or the cause of a failure
    load_s: Seconds = 0.0  # as last measured, with putting away what made room
    loads: Count = 0  # of this model, so far


class ReplicaChanged(Event, frozen=True, kw_only=True, tag="replica_changed"):
    """Only on a cluster. One that is `waiting` has no GPU or box yet."""

    replica: str
    state: ReplicaState
    box: str = ""
    device: str = ""
    why: str = ""  # the cause of its last loss, until it serves again

    @property
    def is_working(self) -> bool:
        return self.state in ("serving", "draining")


class Mark(Event, frozen=True, kw_only=True, tag="mark"):
    """An operator's action, or a caption."""

    kind: str
    text: str


class Status(Event, frozen=True, kw_only=True, tag="status"):
    """The health of a part: the worker, predictor, recording or database."""

    part: str
    ok: bool
    text: str


class Log(Event, frozen=True, kw_only=True, tag="log"):
    level: Level
    text: str


class RequestRecord(Struct, omit_defaults=True):
    """The history of one request: what its events add up to."""

    arrival: Arrived
    phases: Annotated[list[tuple[Seconds, Phase]], Meta(min_length=1)]
    policy: str  # that started it, or until then the one that it arrived under
    prediction: Predicted | None = None
    end: Ended | None = None
    started_s: Seconds | None = None
    first_token_s: Seconds | None = None
    wait_s: Seconds = 0.0  # in the phases that are over, like `service_s`
    service_s: Seconds = 0.0
    passed_after_s: Seconds = 0.0  # how long it had waited when a later arrival last passed it
    cached_tokens: Count = 0
    computed: Count = 0
    generated: Count = 0
    pauses: Count = 0
    pause_cost_s: Seconds = 0.0
    range_held: bool | None = None
    looping: bool = False
    answer: str = ""  # its last few lines
    restored_tokens: Count = 0
    miss: MissReason | None = None
    changed_at: Count | None = None
    paused_for: str = ""  # at its last pause: a tenant, or with none the pause's reason
    gave_way_to: Count | None = None
    drafted: TextSpans = ()  # of `answer`
    replicas: tuple[str, ...] = ()  # that it ran on in turn, on a cluster
    losses: Count = 0  # of its pauses, those by the loss of its replica


class Snapshot(Event, frozen=True, kw_only=True, tag="snapshot"):
    """Enough to start following the run from here."""

    live: tuple[RequestRecord, ...]
    totals: dict[str, Count]
    controls: Controls
    statuses: tuple[Status, ...] = ()
    configured: Configured | None = None
    models: tuple[ModelMoved, ...] = ()
    replicas: tuple[ReplicaChanged, ...] = ()


AnyEvent = (
    RunStarted
    | RunEnded
    | Arrived
    | Declined
    | Configured
    | Predicted
    | Started
    | Prefilled
    | Paused
    | Ended
    | Progress
    | Ranked
    | Sample
    | Controls
    | ModelMoved
    | ReplicaChanged
    | Mark
    | Status
    | Log
    | Snapshot
)
