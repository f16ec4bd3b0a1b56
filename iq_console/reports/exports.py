"""Writes a run as CSV that is safe in a spreadsheet, or as one self-contained HTML page."""

from __future__ import annotations

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import jinja2
import numpy as np

from iq_console.reports.sections import headline, sections
from iq_console.reports.words import harmless
from scheduler.errors import InferQueueError
from scheduler.files import explain, replacing
from scheduler.telemetry.summary import completed, latency_s, ttft_s
from workloads.analysis.report import Report, grouped
from workloads.analysis.run import Run

_COLUMNS = (
    *("id", "source", "arrival_s", "tenant", "class", "origin", "policy", "outcome", "reason"),
    *("prompt_tokens", "cached_tokens", "output_tokens", "wait_s", "service_s", "ttft_s"),
    *("latency_s", "pauses", "prompt_text"),
)
_MAX_POINTS = 600
Points = Sequence[tuple[float, float]]


@contextmanager
def _writing(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        if path.exists() and not path.is_file():
            with path.open("w", encoding=encoding, newline="") as file:
                yield file
        else:
            with replacing(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
                yield file
    except OSError as error:
        raise InferQueueError(
            f"Cannot write {path}: {explain(error)}. Choose another path."
        ) from None


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless a quote stands before it."""
    if isinstance(value, str):
        text = harmless(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
    return round(value, 6) if isinstance(value, float) else value


def write_csv(run: Run, path: Path) -> None:
    with _writing(path, "utf-8-sig") as file:  # without the mark, Excel misreads UTF-8
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_COLUMNS)
        for record in sorted(run.records, key=lambda record: record.arrival.id):
            arrival, end = record.arrival, record.end
            row = (
                *(arrival.id, run.header.source, arrival.t, arrival.tenant, arrival.service_class),
                *(arrival.origin, record.policy),
                *((end.outcome, end.reason) if end else ("unfinished", "")),
                *(arrival.prompt_tokens, record.cached_tokens, record.generated),
                *(record.wait_s, record.service_s, ttft_s(record)),
                *(latency_s(record) if end else None, record.pauses, arrival.text),
            )
            writer.writerow(map(_cell, row))


class _Plot(NamedTuple):
    title: str
    curves: dict[str, Points]
    right: float
    top: float


def _plot(title: str, curves: dict[str, Points]) -> _Plot:
    def peaks(points: Points) -> Points:
        stride = len(points) // _MAX_POINTS + 1
        return [
            max(points[i : i + stride], key=lambda p: p[1]) for i in range(0, len(points), stride)
        ]

    every = [point for points in curves.values() for point in points]
    right, top = (
        float(f"{1.05 * max((p[axis] for p in every), default=0):.2g}") or 1.0 for axis in (0, 1)
    )
    right = 100.0 if "percentile" in title else right
    return _Plot(title, {name: peaks(points) for name, points in curves.items()}, right, top)


def write_html(run: Run, report: Report, path: Path) -> None:
    done = sorted(completed(run.records), key=lambda record: record.arrival.t)
    label, samples = report.source.upper(), run.samples
    percentiles = {
        policy: list(enumerate(np.percentile([latency_s(r) for r in own], range(101)).tolist()))
        for policy, own in grouped(done, lambda record: record.policy).items()
    }

    def gauges(*names: str) -> dict[str, Points]:
        return {
            name.removeprefix("kv_"): [(s.t, getattr(s, name)) for s in samples] for name in names
        }

    firsts = [(record.arrival.t, ttft_s(record) or 0.0) for record in done]
    plots = [
        _plot(f"Latency (s) by percentile, {label}", dict(percentiles)),
        _plot(f"First token (s) by arrival time (s), {label}", {"first token": firsts}),
        _plot(f"Requests over time (s), {label}", gauges("waiting", "running")),
        _plot(f"KV tokens over time (s), {label}", gauges("kv_running", "kv_paused", "kv_idle")),
    ]
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: harmless(value) if isinstance(value, str) else value
    )
    template = environment.from_string((Path(__file__).parent / "data" / "report.html").read_text())
    with _writing(path, "utf-8") as file:
        file.write(
            template.render(
                report=report, headline=headline(report), plots=plots, sections=sections(report)
            )
        )
