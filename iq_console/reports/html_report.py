"""Writes the self-contained page of `report --html`: the report's tables, and four plots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from iq_console.reports.atomic_export_file import open_export
from iq_console.reports.formatting import sanitize
from iq_console.reports.report_tables import ReportTable
from scheduler.core.events import RequestRecord, RunStarted, Sample
from scheduler.telemetry.recordings.search_past_runs import ReportInput
from scheduler.telemetry.stats.request_summary import ttft_s
from workloads.analysis.run_report import Report, ReportBuilder

_TEMPLATE = Path(__file__).parent / "data" / "report.html"
# These are the fields of a `Sample` that are plotted over time.
_REQUEST_GAUGES = ("waiting", "running")
_KV_GAUGES = ("kv_running", "kv_paused", "kv_idle")
# A plot is about 400 units wide, so more points than this would not show.
_MAX_POINTS = 600

Points = Sequence[tuple[float, float]]


class TimeSeries:
    """Collects the HTML report's plots over time (requests, KV use, TTFT) in bounded memory.

    Time is cut into buckets, and each curve keeps only its peak in each bucket. When a curve has
    too many points, the buckets of all curves double in length.
    """

    def __init__(self) -> None:
        self._peaks: defaultdict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
        self._bucket_s = 0.01

    def collect(self, inputs: Iterable[ReportInput]) -> Iterator[ReportInput]:
        """Yields `inputs` unchanged, and meanwhile collects points for the plots over time.

        The points are request counts, KV cache use and each request's TTFT.
        """
        first_started_at = None
        for item in inputs:
            if isinstance(item, RunStarted):
                first_started_at = first_started_at or item.started_at
                offset_s = item.started_at - first_started_at
            elif isinstance(item, Sample):
                for name in (*_REQUEST_GAUGES, *_KV_GAUGES):
                    self._add(name, offset_s + item.t, getattr(item, name))
            elif isinstance(item, RequestRecord):
                first_token_s = ttft_s(item)
                if first_token_s is not None:
                    self._add("TTFT", offset_s + item.arrival.t, first_token_s)
            yield item

    def curves(self, *names: str) -> dict[str, Points]:
        """Returns each named curve, such as "TTFT", as points in time order, by legend label."""
        return {name.removeprefix("kv_"): sorted(self._peaks[name].values()) for name in names}

    def _add(self, name: str, t: float, value: float) -> None:
        peaks = self._peaks[name]
        bucket = int(t / self._bucket_s)
        if bucket not in peaks or value > peaks[bucket][1]:
            peaks[bucket] = t, value
        if len(peaks) > _MAX_POINTS:
            self._double_buckets()

    def _double_buckets(self) -> None:
        self._bucket_s *= 2
        old_peaks = self._peaks
        self._peaks = defaultdict(dict)
        for name, peaks in old_peaks.items():
            for t, value in peaks.values():
                self._add(name, t, value)


class _Plot(NamedTuple):
    """One plot of the HTML report, as the page's template draws it."""

    title: str
    curves: dict[str, Points]
    right: float  # The x axis runs from 0 to this value.
    top: float  # The y axis runs from 0 to this value.


def write_html(
    report: Report,
    headline: Sequence[str],
    tables: Sequence[ReportTable],
    builder: ReportBuilder,
    series: TimeSeries,
    path: Path,
) -> None:
    """Writes a report to `path` as an HTML page with its headline, its tables and plots.

    `builder` supplies each policy's latency percentiles, and `series` the curves over time.
    """
    label = report.source.upper()
    latency_curves: dict[str, Points] = {}
    for policy, summary_builder in builder.policies.items():
        latencies = summary_builder.latency_percentiles(range(101))
        if latencies:
            latency_curves[policy] = list(enumerate(latencies))
    plots = [
        _plot(f"Latency (s) by percentile, {label}", latency_curves)._replace(right=100.0),
        _plot(f"Time to first token (s) by arrival time (s), {label}", series.curves("TTFT")),
        _plot(f"Requests over time (s), {label}", series.curves(*_REQUEST_GAUGES)),
    ]
    if not report.has_only_upstreams:
        plots.append(_plot(f"KV tokens over time (s), {label}", series.curves(*_KV_GAUGES)))
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: sanitize(value) if isinstance(value, str) else value
    )
    page = environment.from_string(_TEMPLATE.read_text()).render(
        report=report, headline=headline, plots=plots, sections=tables
    )
    with open_export(path, "utf-8") as file:
        file.write(page)


def _plot(title: str, curves: dict[str, Points]) -> _Plot:
    points = [point for curve in curves.values() for point in curve]
    return _Plot(title, curves, _axis_end(x for x, _ in points), _axis_end(y for _, y in points))


def _axis_end(values: Iterable[float]) -> float:
    """Returns the upper end of a plot's axis: a round number a little above the largest value."""
    return float(f"{1.05 * max(values, default=0):.2g}") or 1.0
