"""What each tenant and each model has used."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
from msgspec import Struct

from scheduler.core import events as ev
from scheduler.telemetry.recordings.run_archive import (
    BULK_EVENT_TYPES,
    FolderArchive,
    Period,
    RunArchive,
    report_inputs,
)
from scheduler.telemetry.recordings.sequential_reader import iso_time
from scheduler.telemetry.stats.percentiles import Percentiles, weighted_percentiles
from scheduler.telemetry.usage.sqlite_store import UsageStore, uncounted_usage
from scheduler.telemetry.usage.totals import COUNTER_NAMES, QUARTER_S, UsageCounts, UsageKey

_Rows = Iterable[tuple[UsageKey, UsageCounts]]


class UsageTotals(Struct, frozen=True, kw_only=True):
    """Tokens and service are those of requests that started, however they ended."""

    requests: int  # that ended, in any of the five ways
    completed: int
    rejected: int
    cancelled: int
    timed_out: int
    failed: int
    unfinished: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    service_s: float
    wait: Percentiles  # of the completed
    refusals: dict[str, int]  # the rejected, by reason


class UsageReport(Struct, frozen=True):
    source: ev.Source  # mock, if any of it is
    runs: int
    data_since: str  # Nothing is known of any earlier time.
    tenants: dict[str, UsageTotals]  # by service, the most first
    models: dict[str, UsageTotals]
    total: UsageTotals


def usage_from_events(archive: RunArchive, period: Period) -> UsageReport:
    """For a database, or for recordings that have no usage record beside them."""
    sources: dict[str, ev.Source] = {}
    rows = _recorded_rows(archive, period, sources)
    return _summed(rows, sources, archive.data_since(period))


def widen_to_quarter_hours(period: Period, folder: FolderArchive) -> Period:
    """Widen the period to a whole quarter hour at an end where the recordings are gone."""
    first, last = (Period(_rounded(at, math.floor), _rounded(at, math.ceil)) for at in period)
    return Period(
        first.since if folder.gaps(first) else period.since,
        last.until if folder.gaps(last) else period.until,
    )


def usage_from_record(store: UsageStore, folder: FolderArchive, period: Period) -> UsageReport:
    """Whole quarter hours come from the record, and the parts at each end from the recordings."""
    since = min(_rounded(period.since, math.ceil), period.until)
    whole = Period(since, max(since, _rounded(period.until, math.floor)))
    counted = store.runs()
    spans = folder.spans(Period())
    sources = {span.header.run: span.header.source for span in folder.spans(period)} | {
        run.run: run.source
        for run in counted.values()
        if run.counted_from < period.until and run.counted_until >= period.since
    }
    later = (
        (key, counts)
        for fold, _ in uncounted_usage(folder, counted, whole)
        for key, counts in fold.changes().items()
        if whole.since <= key.quarter < whole.until
    )
    ends = (Period(period.since, whole.since), Period(whole.until, period.until))
    parts = (_recorded_rows(folder, end, sources) for end in ends if end.since < end.until)
    starts = [*(run.counted_from for run in counted.values()), *(s.begins_at for s in spans)]
    return _summed(chain(store.rows(whole), later, *parts), sources, min(starts))


def _rounded(moment: float, way: Callable[[float], int]) -> float:
    return way(moment / QUARTER_S) * QUARTER_S if math.isfinite(moment) else moment


def _recorded_rows(
    archive: RunArchive, period: Period, sources: dict[str, ev.Source]
) -> Iterator[tuple[UsageKey, UsageCounts]]:
    """A row for each request. Each run that is met is noted in `sources`."""
    for fact in report_inputs(archive.runs(period, BULK_EVENT_TYPES | {"sample"}), period):
        if isinstance(fact, ev.RunStarted):
            header = fact
            sources[header.run] = header.source
        elif isinstance(fact, ev.RequestRecord):
            counts = UsageCounts()
            counts.add_request(fact)
            yield UsageKey.for_request(fact.arrival, header), counts


def _summed(rows: _Rows, sources: dict[str, ev.Source], data_since: float) -> UsageReport:
    tenants, models = (defaultdict[str, UsageCounts](UsageCounts) for _ in range(2))
    for key, counts in rows:
        tenants[f"{key.tenant}/{key.person}" if key.person else key.tenant].add(counts)
        models[key.model].add(counts)
    total = UsageCounts()
    for counts in models.values():
        total.add(counts)
    source: ev.Source = "mock" if "mock" in sources.values() else "real"
    return UsageReport(
        source, len(sources), iso_time(data_since), _uses(tenants), _uses(models), _use(total)
    )


def _uses(groups: dict[str, UsageCounts]) -> dict[str, UsageTotals]:
    names = sorted(groups, key=lambda name: (-groups[name].service_s, name))
    return {name: _use(groups[name]) for name in names}


def _use(counts: UsageCounts) -> UsageTotals:
    wait = Percentiles()
    if completed := counts.totals["completed"]:
        seconds, times = np.array(sorted(counts.waits.items()), dtype=float).T
        capped = np.minimum(seconds, counts.max_wait_s)
        p50, p95, p99 = weighted_percentiles(capped, times, (50, 95, 99))
        wait = Percentiles(counts.wait_s / completed, p50, p95, p99, counts.max_wait_s)
    return UsageTotals(
        requests=sum(counts.totals[outcome] for outcome in ev.OUTCOMES),
        **{name: counts.totals[name] for name in COUNTER_NAMES},
        service_s=counts.service_s,
        wait=wait,
        refusals=dict(counts.refusals),
    )
