"""Writes a run as CSV that is safe in a spreadsheet, or as one self-contained HTML page."""

from __future__ import annotations

import csv
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

import jinja2
from msgspec.structs import astuple

from iq_console.reports.formatting import sanitize
from iq_console.reports.report_tables import build_tables, headline_lines
from scheduler.core.events import RequestRecord, RunStarted, Sample
from scheduler.errors import InferQueueError
from scheduler.file_utils import atomic_write, describe_os_error
from scheduler.telemetry.recordings.run_archive import ReportInput
from scheduler.telemetry.stats.request_summary import latency_s, ttft_s
from workloads.analysis.run_report import Report, ReportBuilder
from workloads.analysis.usage_totals import UsageReport, UsageTotals

_COLUMNS = (
    *("id", "source", "arrival_s", "tenant", "class", "origin", "policy", "outcome", "reason"),
    *("prompt_tokens", "cached_tokens", "output_tokens", "wait_s", "service_s", "ttft_s"),
    *("latency_s", "pauses", "prompt_text", "run", "arrived_at", "request_id"),
)
_GAUGES = ("waiting", "running", "kv_running", "kv_paused", "kv_idle")
_WITH_MARK = "utf-8-sig"  # without it, Excel misreads UTF-8
_MAX_POINTS = 600
Points = Sequence[tuple[float, float]]


@contextmanager
def _writing(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        if path.exists() and not path.is_file():
            with path.open("w", encoding=encoding, newline="") as file:
                yield file
        else:
            with atomic_write(path) as draft:
                draft.touch(0o600)  # it has people's names, and may have their text
                with draft.open("w", encoding=encoding, newline="") as file:
                    yield file
    except OSError as error:
        raise InferQueueError(
            f"Cannot write {path}: {describe_os_error(error)}. Choose another path."
        ) from None


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless a quote stands before it."""
    if isinstance(value, str):
        text = sanitize(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
    return round(value, 6) if isinstance(value, float) else value


def _writer(file: IO[str], columns: Sequence[str]) -> Callable[[Iterable[object]], object]:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    return lambda row: writer.writerow(map(_cell, row))


def writing_csv(facts: Iterable[ReportInput], path: Path) -> Iterator[ReportInput]:
    """Passes them on, and writes a row for each request."""
    with _writing(path, _WITH_MARK) as file:
        write = _writer(file, _COLUMNS)
        for fact in facts:
            if isinstance(fact, RunStarted):
                header = fact
            elif isinstance(fact, RequestRecord):
                write(_request_row(fact, header))
            yield fact


def _request_row(record: RequestRecord, header: RunStarted) -> tuple[object, ...]:
    arrival = record.arrival
    end = record.end
    at = datetime.fromtimestamp(min(header.started_at + arrival.t, 2e11), UTC)
    return (
        *(arrival.id, header.source, arrival.t, arrival.tenant, arrival.service_class),
        *(arrival.origin, record.policy),
        *((end.outcome, end.reason) if end else ("unfinished", "")),
        *(arrival.prompt_tokens, record.cached_tokens, record.generated),
        *(record.wait_s, record.service_s, ttft_s(record)),
        *(latency_s(record) if end else None, record.pauses, arrival.text),
        *(header.run, at.isoformat(timespec="seconds"), arrival.request_id),
    )


def write_usage(usage: UsageReport, target: Path | IO[str]) -> None:
    counts = UsageTotals.__struct_fields__[:-2]
    with _writing(target, _WITH_MARK) if isinstance(target, Path) else nullcontext(target) as file:
        write = _writer(file, ("tenant", "source", *counts, "wait_mean_s", "wait_p95_s"))
        for name, use in usage.tenants.items():
            write((name, usage.source, *astuple(use)[:-2], use.wait.mean, use.wait.p95))


class Curves:
    """The page's curves over time. Each keeps the peaks of ever longer stretches."""

    def __init__(self) -> None:
        self._points: defaultdict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
        self._stretch_s = 0.01

    def following(self, facts: Iterable[ReportInput]) -> Iterator[ReportInput]:
        began = None
        for fact in facts:
            if isinstance(fact, RunStarted):
                began = began or fact.started_at
                offset_s = fact.started_at - began
            elif isinstance(fact, Sample):
                for name in _GAUGES:
                    self._add(name, offset_s + fact.t, getattr(fact, name))
            elif isinstance(fact, RequestRecord) and (first_s := ttft_s(fact)) is not None:
                self._add("first token", offset_s + fact.arrival.t, first_s)
            yield fact

    def _add(self, name: str, t: float, value: float) -> None:
        points = self._points[name]
        stretch = int(t / self._stretch_s)
        if stretch not in points or value > points[stretch][1]:
            points[stretch] = t, value
        if len(points) > _MAX_POINTS:
            self._stretch_s *= 2
            kept = self._points
            self._points = defaultdict(dict)
            for other, points in kept.items():
                for point in points.values():
                    self._add(other, *point)

    def named(self, *names: str) -> dict[str, Points]:
        return {name.removeprefix("kv_"): sorted(self._points[name].values()) for name in names}


class _Plot(NamedTuple):
    title: str
    curves: dict[str, Points]
    right: float
    top: float


def _plot(title: str, curves: dict[str, Points]) -> _Plot:
    every = [point for points in curves.values() for point in points]
    right, top = (
        float(f"{1.05 * max((p[axis] for p in every), default=0):.2g}") or 1.0 for axis in (0, 1)
    )
    return _Plot(title, curves, 100.0 if "percentile" in title else right, top)


def write_html(report: Report, digest: ReportBuilder, curves: Curves, path: Path) -> None:
    label = report.source.upper()
    percentiles: dict[str, Points] = {
        policy: list(enumerate(latencies))
        for policy, builder in digest.policies.items()
        if (latencies := builder.latency_percentiles(range(101)))
    }
    plots = [
        _plot(f"Latency (s) by percentile, {label}", percentiles),
        _plot(f"First token (s) by arrival time (s), {label}", curves.named("first token")),
        _plot(f"Requests over time (s), {label}", curves.named(*_GAUGES[:2])),
        _plot(f"KV tokens over time (s), {label}", curves.named(*_GAUGES[2:])),
    ]
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: sanitize(value) if isinstance(value, str) else value
    )
    template = environment.from_string((Path(__file__).parent / "data" / "report.html").read_text())
    with _writing(path, "utf-8") as file:
        file.write(
            template.render(
                report=report,
                headline=headline_lines(report),
                plots=plots,
                sections=build_tables(report),
            )
        )
