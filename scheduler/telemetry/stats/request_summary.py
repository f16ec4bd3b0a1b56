"""Summarizes a set of requests: their outcomes, latency, TTFT, throughput and starvation.

`Summary` is what `report --json` and `compare --json` print for each group of requests.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from operator import add
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from scheduler.core.events import OUTCOMES, Handover, RequestRecord, RunStarted
from scheduler.telemetry.request_log import estimate_summary, served_s
from scheduler.telemetry.stats.active_time import ActiveTime
from scheduler.telemetry.stats.percentiles import Percentiles, PercentileTable

# A request is starved if a newer one overtakes it after it has waited this many mean service times.
STARVATION_FACTOR = 20.0
# A summary with bounded memory has exact percentiles for up to this many requests.
MAX_EXACT_REQUESTS = 4096


class Summary(Struct, frozen=True, kw_only=True):
    """The statistics of a group of requests. Times are in seconds, and cover completed requests."""

    offered: int  # All the requests that arrived. The next six fields add up to it.
    completed: int
    rejected: int
    cancelled: int
    timed_out: int
    failed: int
    unfinished: int
    latency: Percentiles
    wait: Percentiles  # The time queued or preempted.
    service: Percentiles  # The time in prefill or decode.
    ttft: Percentiles
    wait_to_service: Percentiles
    stall: Percentiles  # Each answer's longest preemption after its first token.
    tokens_per_s: float
    starved: int
    pauses: int  # The number of preemptions.
    pause_cost_s: float  # The cost model's estimate of the time that preemptions wasted.
    start_range_held: float | None  # The share of requests that started within their first ETA.
    prompt_tokens: int  # This counts only the requests that started.
    cached_tokens: int
    # These count what no upstream has told: the prompt and output tokens that are estimates, and
    # the requests whose cached tokens are.
    estimated_tokens: int = 0
    cache_estimates: int = 0


def summarize(
    records: Sequence[RequestRecord], now: float, starved_after: float = STARVATION_FACTOR
) -> Summary:
    """Returns the latency, TTFT, throughput and outcomes of some requests, as of the time `now`.

    A request counts as starved if a newer one overtook it after it had already waited
    `starved_after` times the requests' mean running time.
    """
    builder = SummaryBuilder()
    for record in records:
        builder.add(summary_entry(record, now))
    return builder.build(builder.starvation_limit_s(starved_after))


def completed(records: Sequence[RequestRecord]) -> list[RequestRecord]:
    """Returns the requests that ended with a whole answer."""
    return [record for record in records if record.end and record.end.outcome == "completed"]


def latency_s(record: RequestRecord) -> float:
    """Returns a finished request's latency, from the first byte received to the last token."""
    return record.wait_s + record.service_s


def age_s(record: RequestRecord, now: float) -> float:
    """Returns the time from a request's first byte to `now`, which may span several runs."""
    return now - record.arrival.t + record.arrival.before_s


def started_after_s(record: RequestRecord) -> float | None:
    """Returns a request's time from the first byte received to its first start, if it has one."""
    earlier = record.arrival.handover
    if earlier and earlier.started_after_s is not None:
        return earlier.started_after_s
    return None if record.started_s is None else age_s(record, record.started_s)


def ttft_s(record: RequestRecord) -> float | None:
    """Returns a request's time from the first byte received to its first token, if it has one."""
    earlier = record.arrival.handover
    if earlier and earlier.ttft_s is not None:
        return earlier.ttft_s
    return None if record.first_token_s is None else age_s(record, record.first_token_s)


def longest_stall_s(record: RequestRecord) -> float:
    """Returns the longest time for which preemption interrupted an answer that was decoding."""
    longest_s, _ = _stalls(record)
    return longest_s


def _stalls(record: RequestRecord) -> tuple[float, float | None]:
    """Returns an answer's longest stall that has ended, and its age when the current one began."""
    earlier = record.arrival.handover
    longest_s = earlier.longest_stall_s if earlier else 0.0
    stalled_after_s = earlier.stalled_after_s if earlier else None
    was_decoding = False
    for t, phase in record.phases:
        is_decoding = phase == "decode"
        if is_decoding and stalled_after_s is not None:
            longest_s = max(longest_s, age_s(record, t) - stalled_after_s)
            stalled_after_s = None
        elif was_decoding and not is_decoding:
            stalled_after_s = age_s(record, t)
        was_decoding = is_decoding
    return longest_s, stalled_after_s


def handover_of(record: RequestRecord, now: float, output_tokens: int) -> Handover:
    """Returns what the next run must know of an unfinished request, to count all of it there.

    `output_tokens` is the length of its answer so far, which the record may lag behind.
    """
    arrival = record.arrival
    longest_s, stalled_after_s = _stalls(record)
    if record.phases[-1][1] == "decode":
        stalled_after_s = age_s(record, now)
    return Handover(
        run=arrival.run,
        id=arrival.id,
        restarts=arrival.handover.restarts + 1 if arrival.handover else 1,
        output_tokens=output_tokens,
        queued_after_s=max(0.0, age_s(record, arrival.first_arrival_s)),
        service_s=served_s(record, now),
        started_after_s=started_after_s(record),
        ttft_s=ttft_s(record),
        stalled_after_s=stalled_after_s,
        longest_stall_s=longest_s,
        policy=record.policy,
        passed_after_s=record.passed_after_s,
        cached_tokens=record.cached_tokens,
        restored_tokens=record.restored_tokens,
        disk_tokens=record.disk_tokens,
        miss=record.miss,
        changed_at=record.changed_at,
        range_held=record.range_held,
        pauses=record.pauses,
        pause_cost_s=record.pause_cost_s,
        losses=record.losses,
        replicas=record.replicas,
    )


def span_s(records: Sequence[RequestRecord], now: float) -> float:
    """Returns the time from the first arrival to the last end. Unfinished requests end at `now`."""
    ends = (now if record.end is None else record.end.t for record in records)
    return max(ends, default=0.0) - min((record.arrival.t for record in records), default=0.0)


def starvation_limit_s(records: Sequence[RequestRecord]) -> float:
    """Returns how long a request may wait before being overtaken counts as starvation.

    It is a fixed multiple of the mean time that these requests took to run.
    """
    service_times = [record.service_s for record in completed(records)]
    return STARVATION_FACTOR * fmean(service_times) if service_times else math.inf


def meets_objective(record: RequestRecord, objective_s: float) -> bool:
    """Returns whether a request's time to first token was within a target of `objective_s`."""
    seconds = ttft_s(record)
    return seconds is not None and seconds <= objective_s


class _Times(NamedTuple):
    """The values of one request that a summary gives percentiles of. NaN is a missing value."""

    overtaken_after_s: float
    latency_s: float = math.nan
    wait_s: float = math.nan
    service_s: float = math.nan
    ttft_s: float = math.nan
    wait_to_service: float = math.nan
    stall_s: float = math.nan


class _Counts(NamedTuple):
    """The token and preemption totals of one request, or of many.

    It also counts the requests that started within the time range first quoted to them, and those
    that met their TTFT target.
    """

    output_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    estimated_tokens: int = 0
    cache_estimates: int = 0
    preemptions: int = 0
    preemption_cost_s: float = 0.0
    had_eta: int = 0
    started_within_eta: int = 0
    met_objective: int = 0


class SummaryEntry(NamedTuple):
    """One request's times and counts, computed once for use in several groups' statistics."""

    outcome: str
    arrived_s: float
    ended_s: float
    times: _Times
    counts: _Counts


def summary_entry(record: RequestRecord, now: float, objective_s: float = math.inf) -> SummaryEntry:
    """Extracts the times and counts of one request. `objective_s` is its target TTFT."""
    outcome = record.end.outcome if record.end else "unfinished"
    if outcome == "completed":
        first_token_s = ttft_s(record)
        times = _Times(
            overtaken_after_s=record.passed_after_s,
            latency_s=latency_s(record),
            wait_s=record.wait_s,
            service_s=record.service_s,
            ttft_s=math.nan if first_token_s is None else first_token_s,
            wait_to_service=record.wait_s / record.service_s if record.service_s > 0 else math.nan,
            stall_s=longest_stall_s(record),
        )
    else:
        times = _Times(overtaken_after_s=record.passed_after_s)
    estimated_tokens, is_cache_estimated = estimate_summary(record)
    counts = _Counts(
        output_tokens=record.generated,
        prompt_tokens=0 if record.started_s is None else record.arrival.prompt_tokens,
        cached_tokens=record.cached_tokens,
        estimated_tokens=estimated_tokens,
        cache_estimates=int(is_cache_estimated),
        preemptions=record.pauses,
        preemption_cost_s=record.pause_cost_s,
        had_eta=0 if record.range_held is None else 1,
        started_within_eta=1 if record.range_held else 0,
        met_objective=1 if meets_objective(record, objective_s) else 0,
    )
    ended_s = record.end.t if record.end else now
    return SummaryEntry(outcome, record.arrival.first_arrival_s, ended_s, times, counts)


class SummaryBuilder:
    """Accumulates latency, TTFT and throughput one request at a time, across server restarts.

    Percentiles are exact for up to `max_exact` requests. Beyond that, memory stops growing.
    """

    def __init__(self, max_exact: float = math.inf) -> None:
        self._outcomes: Counter[str] = Counter()
        self._times = PercentileTable(len(_Times._fields), max_exact)
        self._counts = _Counts()
        self._run: RunStarted | None = None
        self._active_time = ActiveTime()

    def add(self, entry: SummaryEntry, run: RunStarted | None = None) -> None:
        """Adds a request to the statistics.

        `run` is the first event of the run that it is from. Add all of one run's requests before
        the next run's, since each run has its own clock.
        """
        if run and (self._run is None or run.run != self._run.run):
            self._run = run
            self._active_time.start_run(run.started_at)
        self._outcomes[entry.outcome] += 1
        self._active_time.add(entry.arrived_s, entry.ended_s)
        self._times.add(entry.times)
        self._counts = _Counts._make(map(add, self._counts, entry.counts))

    @property
    def met_objective(self) -> int:
        """The number of requests whose time to first token was within their target."""
        return self._counts.met_objective

    @property
    def service_variation(self) -> float | None:
        """The squared coefficient of variation of service times, for queueing formulas."""
        return self._times.squared_coefficient_of_variation(_column("service_s"))

    def latency_percentiles(self, percents: Sequence[float]) -> list[float]:
        return self._times.percentiles(_column("latency_s"), percents)

    def starvation_limit_s(self, factor: float) -> float:
        """Returns the wait beyond which an overtaken request is starved: `factor` mean run times.

        The result is infinity if no request has completed.
        """
        mean_s = self._summarize("service_s").mean
        return math.inf if mean_s is None else factor * mean_s

    def build(self, starvation_limit_s: float) -> Summary:
        """Returns the statistics of the requests added.

        A request counts as starved if a newer one overtook it after a wait of `starvation_limit_s`.
        When summarizing a subset, such as one tenant, pass the limit computed from the whole run,
        so that subsets are comparable.
        """
        counts = self._counts
        active_s = self._active_time.total_s
        return Summary(
            offered=self._outcomes.total(),
            **{name: self._outcomes[name] for name in (*OUTCOMES, "unfinished")},
            latency=self._summarize("latency_s"),
            wait=self._summarize("wait_s"),
            service=self._summarize("service_s"),
            ttft=self._summarize("ttft_s"),
            wait_to_service=self._summarize("wait_to_service"),
            stall=self._summarize("stall_s"),
            tokens_per_s=counts.output_tokens / active_s if active_s > 0 else 0.0,
            starved=self._times.count_above(_column("overtaken_after_s"), starvation_limit_s),
            pauses=counts.preemptions,
            pause_cost_s=counts.preemption_cost_s,
            start_range_held=counts.started_within_eta / counts.had_eta if counts.had_eta else None,
            prompt_tokens=counts.prompt_tokens,
            cached_tokens=counts.cached_tokens,
            estimated_tokens=counts.estimated_tokens,
            cache_estimates=counts.cache_estimates,
        )

    def _summarize(self, field: str) -> Percentiles:
        return self._times.summarize(_column(field))


def _column(field: str) -> int:
    return _Times._fields.index(field)
