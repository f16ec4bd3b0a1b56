"""Totals a period's requests and tokens by month, tenant and model, for `iq-console usage`.

There are two sources. The usage record is a SQLite file of totals for each quarter hour, which is
kept for longer. The event logs (recordings, or a database of them) have every request, so they can
total a period that starts or ends at any moment. A database may also reach further back than the
state directory, whose usage record began with the recordings that remained.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, datetime
from itertools import pairwise

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict

from scheduler.core import events as ev
from scheduler.telemetry.recordings.search_past_runs import (
    BULK_EVENT_TYPES,
    FolderArchive,
    Period,
    RunArchive,
    report_inputs,
)
from scheduler.telemetry.recordings.sequential_reader import iso_time
from scheduler.telemetry.stats.percentiles import Percentiles, weighted_percentiles
from scheduler.telemetry.usage.sqlite_store import UsageStore, uncounted_usage
from scheduler.telemetry.usage.token_meter import period_end
from scheduler.telemetry.usage.totals import (
    COUNTER_NAMES,
    ESTIMATE_NAMES,
    QUARTER_S,
    UsageCounts,
    UsageKey,
)


class UsageTotals(Struct, frozen=True, kw_only=True):
    """The requests, tokens and engine time of one tenant or model, whatever their outcome."""

    requests: int  # Those that ended, with any of the five outcomes.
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
    wait: Percentiles  # The queue waits of the completed requests.
    refusals: dict[str, int]  # The rejected requests, by reason.
    estimated_tokens: int  # The prompt and output tokens that no upstream has told.
    cache_estimates: int  # The requests whose cached tokens no upstream has told.


class UsageRow(UsageTotals, frozen=True, kw_only=True):
    """What one tenant or person used of one model in one month."""

    month: str  # This is a local calendar month, such as "2026-10".
    tenant: str
    model: str


class MonthTotals(UsageTotals, frozen=True, kw_only=True):
    """What everyone used in one month, and how much of that month the figures cover."""

    since: str
    until: str
    partial: bool  # Either of those two cuts the month short, or the month has not ended yet.


class UsageReport(Struct, frozen=True):
    """The totals that `iq-console usage` prints, under their JSON keys."""

    source: ev.Source  # This is "mock" if any of the runs was.
    runs: int
    data_since: str  # Nothing is known of any earlier time.
    tenants: dict[str, UsageTotals]  # The tenant with the most service time comes first.
    models: dict[str, UsageTotals]
    total: UsageTotals
    months: dict[str, MonthTotals]  # These are in order, and include the months without use.
    rows: list[UsageRow]  # These are in the order of `months`, then `tenants`, then `models`.


def month_period(day: date) -> Period:
    """Returns the local calendar month that has this day, from midnight to midnight."""
    return Period(datetime(day.year, day.month, 1).timestamp(), period_end("month", day))


class UsageSums:
    """A period's usage by month, tenant and model, to which each source adds its part."""

    def __init__(self, period: Period, data_since: float) -> None:
        self.period = period
        self.data_since = data_since
        self.cells = defaultdict[tuple[str, str, str], UsageCounts](UsageCounts)
        self.source_by_run: dict[str, ev.Source] = {}
        # A state directory has the requests of these runs that had not ended by these Unix times.
        self.kept_from: dict[str, float] = {}

    def add(self, rows: Iterable[tuple[UsageKey, UsageCounts]]) -> None:
        for key, counts in rows:
            self._cell(key).add(counts)

    def add_events(self, archive: RunArchive, period: Period) -> None:
        """Adds each request that event logs have in a period, unless `kept_from` covers it."""
        for item in report_inputs(archive, period, BULK_EVENT_TYPES | {"sample"}):
            if isinstance(item, ev.RunStarted):
                header = item
                self.source_by_run[header.run] = header.source
            elif isinstance(item, ev.RequestRecord):
                kept_from = self.kept_from.get(header.run)
                if kept_from is None or (item.end and header.started_at + item.end.t <= kept_from):
                    self._cell(UsageKey.for_request(item.arrival, header)).add_request(item)

    def add_earlier(self, database: RunArchive) -> None:
        """Adds what a database has from before the state directory's history begins."""
        earlier = Period(self.period.since, min(self.period.until, self.data_since))
        self.add_events(database, earlier)
        self.data_since = database.data_since(earlier)

    def _cell(self, key: UsageKey) -> UsageCounts:
        tenant = f"{key.tenant}/{key.person}" if key.person else key.tenant
        return self.cells[_month_name(key.quarter), tenant, key.model]


def usage_from_events(archive: RunArchive, period: Period) -> UsageSums:
    """Totals a period's usage request by request, from event logs in files or in a database."""
    sums = UsageSums(period, archive.data_since(period))
    sums.add_events(archive, period)
    if isinstance(archive, FolderArchive):
        sums.kept_from = _recording_starts(archive)
    return sums


def usage_from_record(store: UsageStore, recordings: FolderArchive, period: Period) -> UsageSums:
    """Totals a period's usage from the stored quarter-hour totals.

    The odd minutes at each end of the period are counted from the event logs.
    """
    whole_since = min(_next_quarter(period.since), period.until)
    whole = Period(whole_since, max(whole_since, _previous_quarter(period.until)))
    counted_runs = store.runs()
    starts = _recording_starts(recordings)
    starts |= {id: run.counted_from for id, run in counted_runs.items()}
    sums = UsageSums(period, min(starts.values()))

    sums.source_by_run = {span.header.run: span.header.source for span in recordings.spans(period)}
    for run in counted_runs.values():
        if run.counted_from < period.until and run.counted_until >= period.since:
            sums.source_by_run[run.run] = run.source

    recorded = Period(sums.data_since, max(run.counted_until for run in counted_runs.values()))
    month_edges = {edge for month in _months_within(recorded) for edge in month}
    edges = sorted({*whole, *(edge for edge in month_edges if whole.since < edge < whole.until)})
    for month in pairwise(edges):
        sums.add(store.totals(Period(*month)))
    # A server that was killed leaves requests in its recording that the usage record lacks.
    for accumulator, _ in uncounted_usage(recordings, counted_runs, whole):
        changes = accumulator.changes().items()
        sums.add((key, one) for key, one in changes if whole.since <= key.quarter < whole.until)
    for end in (Period(period.since, whole.since), Period(whole.until, period.until)):
        if end.since < end.until:
            sums.add_events(recordings, end)
    sums.kept_from = starts
    return sums


def _recording_starts(recordings: FolderArchive) -> dict[str, float]:
    return {span.header.run: span.begins_at for span in recordings.spans(Period())}


def widen_to_quarter_hours(period: Period, recordings: FolderArchive) -> Period:
    """Returns `period`, with an end rounded out to a quarter hour if its event logs are gone.

    Without those logs, usage is known only from totals that are stored per quarter hour.
    """
    first = Period(_previous_quarter(period.since), _next_quarter(period.since))
    last = Period(_previous_quarter(period.until), _next_quarter(period.until))
    return Period(
        first.since if recordings.gaps(first) else period.since,
        last.until if recordings.gaps(last) else period.until,
    )


def _previous_quarter(unix_s: float) -> float:
    return math.floor(unix_s / QUARTER_S) * QUARTER_S if math.isfinite(unix_s) else unix_s


def _next_quarter(unix_s: float) -> float:
    return math.ceil(unix_s / QUARTER_S) * QUARTER_S if math.isfinite(unix_s) else unix_s


def _months_within(period: Period) -> Iterator[Period]:
    """Yields each whole calendar month that a finite period touches."""
    month = month_period(date.fromtimestamp(period.since))
    while month.since <= period.until:
        yield month
        month = month_period(date.fromtimestamp(month.until))


def _month_name(unix_s: float) -> str:
    return time.strftime("%Y-%m", time.localtime(unix_s))


def build_report(sums: UsageSums) -> UsageReport:
    """Returns the totals of each month, tenant and model, and of each combination of the three."""
    # A cell is empty if a restart has handed over its only request, which has not yet arrived.
    used = {names: counts for names, counts in sums.cells.items() if any(counts.totals.values())}

    months, tenants, models = (defaultdict[str, UsageCounts](UsageCounts) for _ in range(3))
    for (month, tenant, model), counts in used.items():
        months[month].add(counts)
        tenants[tenant].add(counts)
        models[model].add(counts)
    total = UsageCounts()
    for counts in models.values():
        total.add(counts)

    report_rows = [
        UsageRow(month=month, tenant=tenant, model=model, **asdict(_totals(counts)))
        for (month, tenant, model), counts in used.items()
    ]
    report_rows.sort(
        key=lambda row: (
            row.month,
            _weight_order(tenants, row.tenant),
            _weight_order(models, row.model),
        )
    )
    return UsageReport(
        source="mock" if "mock" in sums.source_by_run.values() else "real",
        runs=len(sums.source_by_run),
        data_since=iso_time(sums.data_since),
        tenants=_heaviest_first(tenants),
        models=_heaviest_first(models),
        total=_totals(total),
        months=_month_totals(months, sums.period, sums.data_since),
        rows=report_rows,
    )


def _month_totals(
    months: dict[str, UsageCounts], period: Period, data_since: float
) -> dict[str, MonthTotals]:
    """Returns the totals of each month that had use, or that the data shows to have had none."""
    known = Period(max(period.since, data_since), min(period.until, time.time()))
    names = set(months)
    if known.since < known.until:
        touched = _months_within(known)
        names |= {_month_name(month.since) for month in touched if month.since < known.until}
    totals = {}
    for name in sorted(names):
        month = month_period(date.fromisoformat(f"{name}-01"))
        # Before a gap in the recordings, it is not known from when a month's figures are whole.
        since = max(month.since, known.since if known.since < month.until else period.since)
        until = min(month.until, period.until)
        totals[name] = MonthTotals(
            since=iso_time(since),
            until=iso_time(until),
            partial=known.since > month.since or known.until < month.until,
            **asdict(_totals(months.get(name, UsageCounts()))),
        )
    return totals


def _weight_order(groups: dict[str, UsageCounts], name: str) -> tuple[float, str]:
    return -groups[name].service_s, name


def _heaviest_first(groups: dict[str, UsageCounts]) -> dict[str, UsageTotals]:
    names = sorted(groups, key=lambda name: _weight_order(groups, name))
    return {name: _totals(groups[name]) for name in names}


def _totals(counts: UsageCounts) -> UsageTotals:
    return UsageTotals(
        requests=sum(counts.totals[outcome] for outcome in ev.OUTCOMES),
        **{name: counts.totals[name] for name in (*COUNTER_NAMES, *ESTIMATE_NAMES)},
        service_s=counts.service_s,
        wait=_wait_percentiles(counts),
        refusals=dict(counts.refusals),
    )


def _wait_percentiles(counts: UsageCounts) -> Percentiles:
    """Returns the mean, p50, p95, p99 and maximum of completed requests' waits, in seconds.

    The percentiles come from a histogram, so only the mean and the maximum are exact.
    """
    completed = counts.totals["completed"]
    if not completed:
        return Percentiles()
    waits_s, frequencies = np.array(sorted(counts.waits.items()), dtype=float).T
    waits_s = np.minimum(waits_s, counts.max_wait_s)
    p50, p95, p99 = weighted_percentiles(waits_s, frequencies, (50, 95, 99))
    return Percentiles(counts.wait_s / completed, p50, p95, p99, counts.max_wait_s)
