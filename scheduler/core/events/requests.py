"""The events in a request's life, from its arrival to its end."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from scheduler.core.cost_model import Count, Seconds
from scheduler.core.events.base import Event, MissReason, Origin, Outcome, PositiveCount
from scheduler.core.length_distribution import EDGES
from scheduler.core.settings import DEFAULT_CROWD

# Each span of a text runs from one character up to another.
TextSpans = tuple[tuple[Count, Count], ...]


class Handover(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a request had been through in earlier runs, when a restart handed it to this one.

    The figures are totals over all those runs, and the times count from the request's first byte.
    """

    run: str  # The run that handed it over.
    id: Count  # Its id in that run.
    restarts: PositiveCount = 1  # How many restarts it has crossed, with this one.
    output_tokens: Count = 0
    queued_after_s: Seconds = 0.0  # When it arrived in its first run.
    service_s: Seconds = 0.0  # The part of `Arrived.before_s` in which it ran.
    started_after_s: Seconds | None = None
    ttft_s: Seconds | None = None
    stalled_after_s: Seconds | None = None  # When its answer last stopped decoding.
    longest_stall_s: Seconds = 0.0  # The longest of the stalls that had ended.
    # The rest are the fields of the same names in its `RequestRecord`.
    policy: str = ""
    passed_after_s: Seconds = 0.0
    cached_tokens: Count = 0
    restored_tokens: Count = 0
    disk_tokens: Count = 0
    miss: MissReason | None = None
    changed_at: Count | None = None
    range_held: bool | None = None
    pauses: Count = 0
    pause_cost_s: Seconds = 0.0
    losses: Count = 0
    replicas: tuple[str, ...] = ()


class Arrived(Event, frozen=True, kw_only=True, tag="arrived"):
    """A request reached the dispatcher. One `Ended` or `HandedOver` with the same id follows."""

    id: Count
    prompt_tokens: Count
    max_tokens: PositiveCount  # The least of its own cap, the server's ceiling and the context.
    tenant: str = "local"
    service_class: str = "default"
    weight: Annotated[float, Meta(gt=0)] = 1.0
    origin: Origin = "workload"
    forced: bool = False  # Its length was set beforehand, and so says nothing about the model.
    text: str = ""
    private: bool = False  # Its text is left out of recordings.
    model: str = ""
    # The people behind its API key together get at most this many times `weight`.
    crowd: Annotated[float, Meta(ge=1)] = DEFAULT_CROWD
    streams: bool = True
    before_s: Seconds = 0.0  # The time since its first byte, in earlier runs too.
    prepared_s: Seconds = 0.0  # The part of `before_s` that was work, such as tokenizing.
    # The next three let a simulation reproduce prefix reuse without any of the text.
    conversation: Count | None = None  # The id of the conversation's first request.
    earlier: Count | None = None  # The earlier request whose prompt begins most like this one.
    common_tokens: Count = 0  # The length of those two prompts' common prefix, to a multiple of 16.
    request_id: str = ""  # The id that the client was given.
    key_class: str = ""  # The class of its API key, if the request asked for a lower one.
    image_tokens: Count = 0  # How many of the prompt's tokens are images.
    inputs: Count = 0  # How many inputs it embeds or reranks.
    has_prediction: bool = False  # The client sent the text that it expects the answer to be.
    handover: Handover | None = None  # This is set if the request comes from the previous run.
    forwarded: bool = False  # An upstream runs it, so its tokens are estimates until `Ended.usage`.
    answers: PositiveCount = 1  # An upstream is given all of a request's answers as one.

    @property
    def first_arrival_s(self) -> float:
        """When the request first reached a dispatcher, which may be before this run began."""
        if self.handover is None:
            return self.t
        return self.t - self.before_s + self.handover.queued_after_s


class LimitReached(Struct, frozen=True, omit_defaults=True):
    """The limit of an API key for which a request was refused or ended, and when it lifts."""

    name: str  # The key's field in the config, such as "tokens_per_day", or "fixed" if it has none.
    text: str  # This completes "The limit was ...", as in "60 requests a minute".
    # This is a Unix time. It is None if the limit lifts as other requests end, or never does.
    lifts_at: float | None = None


class HttpRequestRefused(Event, frozen=True, kw_only=True, tag="declined"):
    """An HTTP request was refused before it reached the queue, for a bad API key or a bad body."""

    request_id: str
    status: Count
    code: str
    tenant: str = ""
    limit: LimitReached | None = None  # This is set if the key has expired, or lacks the model.


class Predicted(Event, frozen=True, kw_only=True, tag="predicted"):
    """A request got a predicted answer length, as a distribution (see `LengthDistribution`)."""

    id: Count
    survival: Annotated[
        tuple[Annotated[float, Meta(ge=1e-12, le=1)], ...],
        Meta(min_length=2, max_length=len(EDGES)),
    ]
    cap: PositiveCount
    by: str  # What made the prediction, such as "distilbert" or "prior".


class Started(Event, frozen=True, kw_only=True, tag="started"):
    """A request joined the running batch, for the first time or after a preemption."""

    id: Count
    cached_tokens: Count = 0  # The prompt tokens that it found in the prefix cache.
    decoding: bool = False  # It resumed with nothing to prefill.
    range_held: bool | None = None  # Whether it started within its first estimated range.
    replica: str = ""
    restored_tokens: Count = 0  # How many of the cached tokens came from host memory.
    miss: MissReason | None = None  # None if its conversation's previous turn was cached.
    changed_at: Count | None = None  # The first token that differs from the previous turn.
    disk_tokens: Count = 0  # How many of the cached tokens were read from disk for it.
    kept_tokens: Count = 0  # When it resumes, the tokens whose KV cache it did not recompute.


class Prefilled(Event, frozen=True, kw_only=True, tag="prefilled"):
    """A request finished its prefill, and generated a token."""

    id: Count
    replica: str = ""


class Paused(Event, frozen=True, kw_only=True, tag="paused"):
    """A running request was preempted."""

    id: Count
    reason: str  # "policy", "memory", "stall", "batch", "swap", "lost", "replica" or "restart".
    # Its KV cache is offloaded if need be, or is recomputed, or the whole answer starts again.
    kept: Literal["host", "recompute", "restart"]
    generated: Count
    cost_s: Seconds  # The cost model's estimate of the time to offload and restore, or recompute.
    replica: str = ""
    gave_way_to: Count | None = None  # The request that it was preempted for.


class DraftStats(Struct, frozen=True, omit_defaults=True):
    """What speculative decoding did for one answer, in tokens."""

    drafted: Count = 0
    accepted: Count = 0
    from_prediction: tuple[Count, Count] = (0, 0)  # The same two, for the client's `prediction`.
    # The n-gram proposer's confident proposals that were right and wrong, whether or not they were
    # drafted. A simulation reproduces the answer's speculation from these.
    foreseen: Count = 0
    missed: Count = 0


class UpstreamUsage(Struct, frozen=True, omit_defaults=True):
    """A request's tokens by its upstream's own count, which replaces the estimates until then."""

    prompt_tokens: Count | None = None  # With None, `Arrived.prompt_tokens` stays an estimate.
    cached_tokens: Count | None = None  # With None, `Started.cached_tokens` stays an estimate.
    is_output_estimated: bool = False  # This is about `Ended.output_tokens`.


class Ended(Event, frozen=True, kw_only=True, tag="ended"):
    """A request was completed, rejected, cancelled, timed out or failed."""

    id: Count
    outcome: Outcome
    reason: str
    output_tokens: Count = 0
    retry_after_s: Seconds = 0.0  # This is zero if no time can be estimated.
    replica: str = ""  # This is empty if the request never started.
    called: bool = False  # The answer calls a tool.
    drafts: DraftStats | None = None
    limit: LimitReached | None = None  # This goes with the reasons "rate_limit" and "budget".
    usage: UpstreamUsage | None = None  # This is set for each request that an upstream has run.


class HandedOver(Event, frozen=True, kw_only=True, tag="handed_over"):
    """An unfinished request left this run in a restart, and arrives again in the next run.

    It is counted only in the run in which it ends, with all its tokens and all its time.
    """

    id: Count


class ProgressRow(Struct, frozen=True, array_like=True):
    """How many tokens one running request has prefilled and generated, with its new text."""

    id: Count
    computed: Count  # Its tokens that are in the KV cache.
    generated: Count
    text: str = ""  # The text that it has generated since its previous row.
    private: bool = False


class Progress(Event, frozen=True, kw_only=True, tag="progress"):
    """Some running requests have prefilled or generated more tokens."""

    rows: tuple[ProgressRow, ...]
    drafted: dict[int, TextSpans] = {}  # By request id, the text that came from accepted drafts.


class QueuePosition(Struct, frozen=True, array_like=True):
    """A waiting request, the reason why it waits, and an 80% range for the time of its start.

    The range is empty if no start can be estimated, as when the operator has blocked the request
    from starting.
    """

    id: Count
    reason: str
    earliest_s: Seconds
    latest_s: Seconds

    def starts_in_s(self, now: float) -> tuple[float, float] | None:
        """Returns the earliest and latest estimated start, in seconds from `now`.

        The result is None if there is no estimate, or if the whole range has passed.
        """
        if self.reason == "held" or self.latest_s <= max(now, self.earliest_s):
            return None
        return max(0.0, self.earliest_s - now), self.latest_s - now


class Ranked(Event, frozen=True, kw_only=True, tag="ranked"):
    """The waiting requests, in the order in which they will start."""

    places: tuple[QueuePosition, ...]
    head_only: bool = False  # The other waiting requests follow these, in their previous order.
