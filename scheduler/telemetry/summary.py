"""The figures of a set of requests: the SUMMARY of `report --json` and `compare --json`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from scheduler.core.events import Record

STARVED_AFTER = 20.0


class Spread(Struct, frozen=True):
    """All None where there is nothing to measure."""

    mean: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread:
        if not values:
            return cls()
        return cls(float(np.mean(values)), *np.percentile(values, [50, 95, 99, 100]).tolist())


class Summary(Struct, frozen=True, kw_only=True):
    """Times are in seconds, over the completed requests."""

    offered: int
    completed: int
    rejected: int
    cancelled: int
    timed_out: int
    failed: int
    unfinished: int
    latency: Spread
    wait: Spread
    service: Spread
    ttft: Spread
    wait_to_service: Spread
    stall: Spread  # each answer's longest pause after its first token
    tokens_per_s: float
    starved: int
    pauses: int
    pause_cost_s: float
    start_range_held: float | None
    prompt_tokens: int  # of those that started
    cached_tokens: int


def completed(records: Sequence[Record]) -> list[Record]:
    return [r for r in records if r.end is not None and r.end.outcome == "completed"]


def latency_s(record: Record) -> float:
    return record.wait_s + record.service_s


def ttft_s(record: Record) -> float | None:
    if record.first_token_s is None:
        return None
    return record.first_token_s - record.arrival.t + record.arrival.before_s


def stall_s(record: Record) -> float:
    """From leaving off decoding to taking it up again, at the longest."""
    longest_s, left_s, decoding = 0.0, None, False
    for t, phase in record.phases:
        if phase == "decode" and left_s is not None:
            longest_s, left_s = max(longest_s, t - left_s), None
        elif phase != "decode" and decoding:
            left_s = t
        decoding = phase == "decode"
    return longest_s


def span_s(records: Sequence[Record], now: float) -> float:
    """From the first arrival to the last end."""
    ends = (now if record.end is None else record.end.t for record in records)
    return max(ends, default=0.0) - min((record.arrival.t for record in records), default=0.0)


def starvation_limit_s(run: Sequence[Record], starved_after: float = STARVED_AFTER) -> float:
    services = [record.service_s for record in completed(run)]
    return starved_after * float(np.mean(services)) if services else float("inf")


def summarize(records: Sequence[Record], now: float, limit_s: float | None = None) -> Summary:
    """`limit_s` is the whole run's starvation limit, where these records are only part of it."""
    limit_s = starvation_limit_s(records) if limit_s is None else limit_s
    counts = Counter(record.end.outcome if record.end else "unfinished" for record in records)
    done = completed(records)
    ranges = [record.range_held for record in records if record.range_held is not None]
    span = span_s(records, now)
    return Summary(
        offered=len(records),
        completed=counts["completed"],
        rejected=counts["rejected"],
        cancelled=counts["cancelled"],
        timed_out=counts["timed_out"],
        failed=counts["failed"],
        unfinished=counts["unfinished"],
        latency=Spread.of([latency_s(r) for r in done]),
        wait=Spread.of([r.wait_s for r in done]),
        service=Spread.of([r.service_s for r in done]),
        ttft=Spread.of([seconds for r in done if (seconds := ttft_s(r)) is not None]),
        wait_to_service=Spread.of([r.wait_s / r.service_s for r in done if r.service_s > 0]),
        stall=Spread.of([stall_s(r) for r in done]),
        tokens_per_s=sum(r.generated for r in records) / span if span > 0 else 0.0,
        starved=sum(r.passed_after_s > limit_s for r in records),
        pauses=sum(r.pauses for r in records),
        pause_cost_s=float(sum(r.pause_cost_s for r in records)),
        start_range_held=sum(ranges) / len(ranges) if ranges else None,
        prompt_tokens=sum(r.arrival.prompt_tokens for r in records if r.started_s is not None),
        cached_tokens=sum(r.cached_tokens for r in records),
    )


def meets_objective(record: Record, objective_s: float) -> bool:
    seconds = ttft_s(record)
    return seconds is not None and seconds <= objective_s
