"""What `report` says of a run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from scheduler.core import events as ev
from scheduler.telemetry.diagnosis import Diagnosis, busy_s, diagnose, slowdown
from scheduler.telemetry.ledger import served_s, waited_s
from scheduler.telemetry.summary import (
    STARVED_AFTER,
    Summary,
    completed,
    meets_objective,
    span_s,
    starvation_limit_s,
    summarize,
)
from workloads.analysis.run import Run
from workloads.analysis.theory import mg1_wait_s, squared_variation

BATCHING_NOTE = (
    "M/G/1 serves one request at a time, in order, from Poisson arrivals. Batching serves several "
    "at once and slows each, so read it as a baseline and not as a prediction."
)


class Group(Summary, frozen=True, kw_only=True):
    service_scv: float | None
    prefix_reuse: float | None  # the share of prompt tokens that were found cached
    objectives_met: float | None


class Queueing(Struct, frozen=True):
    span_s: float
    arrivals_per_s: float
    utilisation: float  # the share of the time in which a step ran
    slot_utilisation: float
    in_system_sampled: float | None  # Little's L, from the gauges
    in_system_by_little: float  # the arrival rate times the mean time in the system
    mg1_wait_s: float | None


class Held(Struct, frozen=True):
    mean_tokens: float
    peak_tokens: int
    mean_bytes: float
    peak_bytes: int


class Memory(Struct, frozen=True):
    pool_tokens: int
    bytes_per_token: int
    running: Held
    paused: Held
    idle: Held
    oldest_reservation_s: float


class Report(Struct, frozen=True):
    source: ev.Source
    policies: dict[str, Summary]
    total: Summary
    run: str
    model: ev.ModelInfo
    slots: int
    injected: int
    forced: int
    classes: dict[str, Group]
    tenants: dict[str, Group]
    queueing: Queueing
    kv: Memory
    diagnosis: Diagnosis


def grouped(
    records: Sequence[ev.Record], key: Callable[[ev.Record], str]
) -> dict[str, list[ev.Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return dict(sorted(groups.items()))


def queueing(
    records: Sequence[ev.Record], samples: Sequence[ev.Sample], slots: int, now: float
) -> Queueing:
    admitted = [r for r in records if r.end is None or r.end.outcome != "rejected"]
    span = span_s(admitted, now)
    if span <= 0:
        return Queueing(0.0, 0.0, 0.0, 0.0, None, 0.0, None)
    first_s = min(record.arrival.t for record in admitted)
    served = sum(served_s(record, now) for record in admitted)
    waited = sum(waited_s(record, now) for record in admitted)
    within = [sample for sample in samples if first_s <= sample.t <= first_s + span]
    # An idle run is sampled less often, so each sample counts for the time until the next.
    weights = np.diff([sample.t for sample in within], append=first_s + span)
    counts = [sample.waiting + sample.running for sample in within]
    services = [record.service_s / slots for record in completed(admitted)]
    rate, variation = len(admitted) / span, squared_variation(services)
    return Queueing(
        span,
        rate,
        min(1.0, busy_s([sample for sample in samples if sample.t > first_s]) / span),
        served / (span * slots),
        float(np.average(counts, weights=weights)) if weights.sum() > 0 else None,
        (served + waited) / span,
        None if variation is None else mg1_wait_s(rate, float(np.mean(services)), variation),
    )


def _memory(run: Run) -> Memory:
    size = run.header.model.kv_bytes_per_token
    samples = [sample for sample in run.samples if sample.steps] or [ev.Sample(t=0.0)]

    pause = run.header.settings.pause

    def held(cells: list[int], size: int = size) -> Held:
        mean = float(np.mean(cells))
        return Held(mean, max(cells), mean * size, max(cells) * size)

    return Memory(
        run.header.settings.kv_tokens,
        size,
        held([sample.kv_running for sample in samples]),
        held([sample.kv_paused for sample in samples], pause.unit_bytes if pause else size),
        held([sample.kv_idle for sample in samples]),
        max(sample.oldest_reservation_s for sample in samples),
    )


def report(run: Run, starved_after: float = STARVED_AFTER) -> Report:
    records, now, settings = run.records, run.ledger.now, run.header.settings
    limit_s = starvation_limit_s(records, starved_after)

    def group(members: list[ev.Record]) -> Group:
        summary = summarize(members, now, limit_s)
        started = [record for record in members if record.started_s is not None]
        prompts = sum(record.arrival.prompt_tokens for record in started)
        met = [
            meets_objective(r, settings.class_of(r.arrival.service_class).first_token_s)
            for r in members
        ]
        return Group(
            **{name: getattr(summary, name) for name in Summary.__struct_fields__},
            service_scv=squared_variation([record.service_s for record in completed(members)]),
            prefix_reuse=sum(r.cached_tokens for r in started) / prompts if prompts else None,
            objectives_met=sum(met) / len(met),
        )

    by_policy = grouped(records, lambda record: record.policy)
    classes = grouped(records, lambda record: record.arrival.service_class)
    tenants = grouped(records, lambda record: record.arrival.tenant)
    return Report(
        run.header.source,
        {
            name: summarize(by_policy.get(name, []), now, limit_s)
            for name in dict.fromkeys([*run.ledger.policies, *by_policy])
        },
        summarize(records, now, limit_s),
        run.header.run,
        run.header.model,
        settings.slots,
        sum(record.arrival.origin == "injected" for record in records),
        sum(record.arrival.forced for record in records),
        {name: group(members) for name, members in classes.items()},
        {name: group(members) for name, members in tenants.items()},
        queueing(records, run.samples, settings.slots, now),
        _memory(run),
        slowdown(run.samples) or diagnose(records, run.samples, settings, now),
    )
