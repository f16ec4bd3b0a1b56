"""The figures of a set of requests: the SUMMARY of `report --json` and `compare --json`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from operator import add
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from scheduler.core.events import OUTCOMES, RequestRecord
from scheduler.telemetry.stats.percentiles import Percentiles, PercentileTable

STARVATION_FACTOR = 20.0
MAX_EXACT_REQUESTS = 4096  # requests, in a summary that must not grow
_LATENCY, _SERVICE, _PASSED = 0, 2, 6  # among an entry's times


class Summary(Struct, frozen=True, kw_only=True):
    """Times are in seconds, over the completed requests."""

    offered: int
    completed: int
    rejected: int
    cancelled: int
    timed_out: int
    failed: int
    unfinished: int
    latency: Percentiles
    wait: Percentiles
    service: Percentiles
    ttft: Percentiles
    wait_to_service: Percentiles
    stall: Percentiles  # each answer's longest pause after its first token
    tokens_per_s: float
    starved: int
    pauses: int
    pause_cost_s: float
    start_range_held: float | None
    prompt_tokens: int  # of those that started
    cached_tokens: int


def completed(records: Sequence[RequestRecord]) -> list[RequestRecord]:
    return [r for r in records if r.end is not None and r.end.outcome == "completed"]


def latency_s(record: RequestRecord) -> float:
    return record.wait_s + record.service_s


def ttft_s(record: RequestRecord) -> float | None:
    if record.first_token_s is None:
        return None
    return record.first_token_s - record.arrival.t + record.arrival.before_s


def longest_stall_s(record: RequestRecord) -> float:
    """From leaving off decoding to taking it up again, at the longest."""
    longest_s = 0.0
    left_s = None
    decoding = False
    for t, phase in record.phases:
        if phase == "decode" and left_s is not None:
            longest_s = max(longest_s, t - left_s)
            left_s = None
        elif phase != "decode" and decoding:
            left_s = t
        decoding = phase == "decode"
    return longest_s


def span_s(records: Sequence[RequestRecord], now: float) -> float:
    """From the first arrival to the last end."""
    ends = (now if record.end is None else record.end.t for record in records)
    return max(ends, default=0.0) - min((record.arrival.t for record in records), default=0.0)


def starvation_limit_s(run: Sequence[RequestRecord]) -> float:
    services = [record.service_s for record in completed(run)]
    return STARVATION_FACTOR * fmean(services) if services else math.inf


def meets_objective(record: RequestRecord, objective_s: float) -> bool:
    seconds = ttft_s(record)
    return seconds is not None and seconds <= objective_s


class SummaryEntry(NamedTuple):
    """What a summary takes from one request."""

    outcome: str
    arrived_s: float
    ended_s: float
    times: tuple[float, ...]
    counts: tuple[float, ...]


def summary_entry(record: RequestRecord, now: float, objective_s: float = math.inf) -> SummaryEntry:
    end = record.end
    first_s = ttft_s(record)
    times = (math.nan,) * 6
    if end is not None and end.outcome == "completed":
        wait_s = record.wait_s
        service_s = record.service_s
        times = (
            *(wait_s + service_s, wait_s, service_s),
            math.nan if first_s is None else first_s,
            wait_s / service_s if service_s > 0 else math.nan,
            longest_stall_s(record),
        )
    counts = (
        *(record.generated, record.pauses, record.pause_cost_s),
        *(record.range_held is not None, bool(record.range_held)),
        record.arrival.prompt_tokens * (record.started_s is not None),
        record.cached_tokens,
        first_s is not None and first_s <= objective_s,
    )
    outcome, ended_s = (end.outcome, end.t) if end else ("unfinished", now)
    return SummaryEntry(outcome, record.arrival.t, ended_s, (*times, record.passed_after_s), counts)


class SummaryBuilder:
    """Adds requests up, one at a time."""

    def __init__(self, most_exact: float = math.inf) -> None:
        self._outcomes: Counter[str] = Counter()
        self._times = PercentileTable(7, most_exact)
        self._counts: list[float] = [0] * 8
        self._run = 0
        self._earlier_s = 0.0
        self._first_s = math.inf
        self._last_s = -math.inf

    def add(self, entry: SummaryEntry, run: int = 0) -> None:
        """Each run has a clock of its own."""
        if run != self._run:
            self._run = run
            self._earlier_s = self._span_s
            self._first_s = math.inf
            self._last_s = -math.inf
        self._outcomes[entry.outcome] += 1
        self._first_s = min(self._first_s, entry.arrived_s)
        self._last_s = max(self._last_s, entry.ended_s)
        self._times.add(entry.times)
        self._counts = list(map(add, self._counts, entry.counts))

    @property
    def _span_s(self) -> float:
        return self._earlier_s + max(0.0, self._last_s - self._first_s)

    @property
    def met_objective(self) -> float:
        return self._counts[-1]

    @property
    def service_variation(self) -> float | None:
        return self._times.squared_variation(_SERVICE)

    def latency_percentiles(self, percents: Sequence[float]) -> list[float]:
        return self._times.percentiles(_LATENCY, percents)

    def starvation_limit_s(self, starved_after: float) -> float:
        mean_s = self._times.summarize(_SERVICE).mean
        return math.inf if mean_s is None else starved_after * mean_s

    def build(self, limit_s: float) -> Summary:
        """`limit_s` is the whole's starvation limit, where these are only a part."""
        generated, pauses, pause_cost_s, ranges, held, prompt, cached, _ = self._counts
        latency, wait, service, ttft, ratio, stall = map(self._times.summarize, range(_PASSED))
        return Summary(
            offered=self._outcomes.total(),
            **{name: self._outcomes[name] for name in (*OUTCOMES, "unfinished")},
            latency=latency,
            wait=wait,
            service=service,
            ttft=ttft,
            wait_to_service=ratio,
            stall=stall,
            tokens_per_s=generated / self._span_s if self._span_s > 0 else 0.0,
            starved=self._times.count_above(_PASSED, limit_s),
            pauses=int(pauses),
            pause_cost_s=float(pause_cost_s),
            start_range_held=held / ranges if ranges else None,
            prompt_tokens=int(prompt),
            cached_tokens=int(cached),
        )


def summarize(
    records: Sequence[RequestRecord], now: float, starved_after: float = STARVATION_FACTOR
) -> Summary:
    builder = SummaryBuilder()
    for record in records:
        builder.add(summary_entry(record, now))
    return builder.build(builder.starvation_limit_s(starved_after))
