"""The periodic `Sample` event, which reports a replica's load, memory use and measured speed."""

from __future__ import annotations

from msgspec import Struct

from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import CostModel, Count, MeasuredSteps, Seconds
from scheduler.core.events.base import Event, PositiveCount


class ConversationCells(Struct, frozen=True, array_like=True):
    """How many cached tokens belong to one conversation alone, on the device and on the host."""

    conversation: Count
    pool: Count  # In the KV cache.
    host: Count  # In host memory.
    running: bool


class CacheUsage(Struct, frozen=True):
    """How the prefix cache's tokens are divided among conversations."""

    largest: tuple[ConversationCells, ...]
    conversations: Count  # How many have cells cached, whether or not they are among the largest.
    shared_pool: Count  # Cells that several conversations share, in the KV cache.
    shared_host: Count  # The same, in host memory.
    host: Count  # All the cells in host memory.


class DiskUsage(Struct, frozen=True):
    """The state of the prefix cache on disk, for all of a replica's models together."""

    used_bytes: Count
    limit_bytes: Count
    # These two count from the previous report that had this struct.
    read_bytes: Count = 0
    written_bytes: Count = 0
    problem: str = ""  # Why it cannot be written or read just now.


class HostUsage(Struct, frozen=True, array_like=True):
    """The CPU and memory use of the machine that the server runs on."""

    cpu_percent: Seconds
    used_bytes: Count
    total_bytes: Count


class ReplicaGauges(Struct, frozen=True, array_like=True):
    """One replica's part of the gauges that a cluster's `Sample` sums over all replicas."""

    running: Count
    kv_running: Count
    kv_idle: Count
    kv_tokens: Count
    gpu: tuple[Count, Count, Count] | None


class ModelKvUse(Struct, frozen=True, array_like=True):
    """One loaded model's part of the KV cache gauges that a `Sample` sums over all models."""

    kv_running: Count = 0
    kv_idle: Count = 0
    kv_tokens: Count = 0


class UpstreamGauges(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An upstream's concurrency limit for one model, and what the upstream tells of its load."""

    slots: PositiveCount  # How many of the model's requests it is sent at once.
    slots_from: str  # Where that number comes from, which is "--slots" or a `LimitSource`.
    busy_s: Seconds = 0.0  # For how long the model had a request running, since the last sample.
    # The rest are the upstream's own figures, with any other clients' requests. None was not told.
    running: Count | None = None
    waiting: Count | None = None
    kv_used: Seconds | None = None  # The fraction of its KV cache that is in use.


class Sample(Event, frozen=True, kw_only=True, tag="sample"):
    """A periodic report of the queue's length, memory use, and the steps since the last report."""

    waiting: Count = 0
    running: Count = 0
    kv_running: Count = 0  # KV cells that running requests hold.
    kv_idle: Count = 0  # KV cells that hold idle prefixes.
    kv_paused: Count = 0  # Host memory that is reserved for preempted requests, in cells.
    oldest_reservation_s: Seconds = 0.0  # The longest time that any request has held its slot.
    generated: Count = 0
    steps: tuple[MeasuredSteps, ...] = ()
    copy_s: Seconds = 0.0
    overhead_s: Seconds = 0.0  # The part of the steps' time that was outside `llama_decode`.
    drafted: Count = 0  # Draft tokens, which also count among the steps' decodes.
    accepted: Count = 0  # Accepted draft tokens, which also count in `generated`.
    drafting_s: Seconds = 0.0  # Time in the draft model, which is not part of the steps' time.
    cost: CostModel | None = None
    # Decode and prefill have lately been this many times slower than usual.
    decode_slowdown: Seconds = 1.0
    prefill_slowdown: Seconds = 1.0
    window_s: Seconds = 0.0  # The largest head start that `boost` gives.
    gpu: tuple[Count, Count, Count] | None = None  # Bytes used, total bytes, and percent busy.
    cache: CacheUsage | None = None  # This is sent when it has changed, and now and then.
    model: str = ""
    replica: str = ""
    host: HostUsage | None = None
    kv_tokens: Count = 0  # With several KV caches, this and the cells above are totals.
    kv_by_model: dict[str, ModelKvUse] = {}
    own: ReplicaGauges | None = None  # On a cluster, the gauges of this replica alone.
    replicas: PositiveCount = 1
    width: BatchSize | None = None  # Under `--slots auto`, this model's on this replica.
    # These are the cache in host memory and its limit, for all the replica's models together.
    host_tokens: Count = 0
    host_limit_tokens: Count = 0
    host_bytes: Count = 0
    host_limit_bytes: Count = 0
    disk: DiskUsage | None = None  # This is None without `--disk-cache`.
    # An upstream's sample has this, and none of its own KV cache, host memory or GPU gauges.
    upstream: UpstreamGauges | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the replica has run any request since its last sample."""
        return bool(self.upstream.busy_s if self.upstream else self.steps)
