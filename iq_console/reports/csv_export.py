"""Writes the CSV files of `report --csv` and `usage --csv`, safe to open in a spreadsheet."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import IO

from iq_console.reports.atomic_export_file import open_export
from iq_console.reports.formatting import sanitize
from scheduler.core.events import RequestRecord, RunStarted
from scheduler.telemetry.recordings.search_past_runs import ReportInput
from scheduler.telemetry.request_log import estimated_counts
from scheduler.telemetry.stats.request_summary import latency_s, ttft_s
from scheduler.telemetry.usage.totals import ESTIMATE_NAMES
from workloads.analysis.load_recorded_run import wall_clock_time
from workloads.analysis.usage_by_tenant import UsageReport, UsageTotals

# Excel misreads UTF-8 that has no byte order mark.
_ENCODING = "utf-8-sig"
# A spreadsheet runs a cell that begins with one of these as a formula.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_REQUEST_COLUMNS = (
    "id",
    "source",
    "arrival_s",
    "tenant",
    "class",
    "origin",
    "policy",
    "outcome",
    "reason",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "wait_s",
    "service_s",
    "ttft_s",
    "latency_s",
    "pauses",
    "prompt_text",
    "run",
    "arrived_at",
    "request_id",
    "restarts",
    "estimated",
)


def write_requests_csv(inputs: Iterable[ReportInput], path: Path) -> Iterator[ReportInput]:
    """Yields `inputs` unchanged, and writes a CSV row to `path` for each request among them."""
    with open_export(path, _ENCODING) as file:
        write_row = _start_csv(file, _REQUEST_COLUMNS)
        for item in inputs:
            if isinstance(item, RunStarted):
                header = item
            elif isinstance(item, RequestRecord):
                write_row(_request_row(item, header))
            yield item


def write_usage_csv(usage: UsageReport, target: Path | IO[str]) -> None:
    """Writes a row of totals for each month, tenant and model, to a path or to an open file."""
    others = ("wait", "refusals", *ESTIMATE_NAMES)
    counts = [name for name in UsageTotals.__struct_fields__ if name not in others]
    opened = open_export(target, _ENCODING) if isinstance(target, Path) else nullcontext(target)
    with opened as file:
        columns = ("tenant", "source", *counts, "wait_mean_s", "wait_p95_s", "month", "model")
        write_row = _start_csv(file, (*columns, *ESTIMATE_NAMES))
        for row in usage.rows:
            values = [*(getattr(row, name) for name in counts), row.wait.mean, row.wait.p95]
            estimates = (getattr(row, name) for name in ESTIMATE_NAMES)
            write_row((row.tenant, usage.source, *values, row.month, row.model, *estimates))


def _start_csv(file: IO[str], columns: Sequence[str]) -> Callable[[Iterable[object]], object]:
    """Writes the header row, and returns a function that writes one more row."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    return lambda row: writer.writerow(map(_safe_cell, row))


def _safe_cell(value: object) -> object:
    """Rounds a float, and puts a quote before text that a spreadsheet would run as a formula."""
    if isinstance(value, str):
        text = sanitize(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return round(value, 6) if isinstance(value, float) else value


def _request_row(record: RequestRecord, header: RunStarted) -> tuple[object, ...]:
    """Returns a request's CSV cells, in the order of `_REQUEST_COLUMNS`."""
    arrival = record.arrival
    end = record.end
    return (
        arrival.id,
        header.source,
        arrival.first_arrival_s,
        arrival.tenant,
        arrival.service_class,
        arrival.origin,
        record.policy,
        end.outcome if end else "unfinished",
        end.reason if end else "",
        arrival.prompt_tokens,
        record.cached_tokens,
        record.generated,
        record.wait_s,
        record.service_s,
        ttft_s(record),
        latency_s(record) if end else None,
        record.pauses,
        arrival.text,
        header.run,
        wall_clock_time(header, arrival.first_arrival_s).isoformat(timespec="seconds"),
        arrival.request_id,
        arrival.handover.restarts if arrival.handover else 0,
        " ".join(estimated_counts(arrival, end)),
    )
