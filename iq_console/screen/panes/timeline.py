"""Draws the Timeline view: a Gantt chart of each request's waiting, prefill and decode.

Its side-by-side mode shows the last burst of injected test requests under two policies.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import PHASE_LEGEND_COLOURS, PHASE_SYMBOLS, phase_strip
from iq_console.screen.widgets.model_labels import ModelLabels
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.request_labels import add_request_row, selected_index, sender_label
from iq_console.screen.widgets.table import visible_rows
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import RequestRecord
from workloads.simulate.policy_what_if import RequestTimeline, timeline_of

_PHASE_LEGEND = "  ".join(f"{symbol.char} {phase}" for phase, symbol in PHASE_SYMBOLS.items())
_LEGEND = f"{_PHASE_LEGEND}  x ended early"
_LEGEND_COLOURS = PHASE_LEGEND_COLOURS | {"x": "red"}
_SHOWN_MARK_KINDS = ("burst", "policy", "hold", "dial", "traffic")
_ID_AND_SENDER_WIDTH = 16
_COLUMNS_PER_TICK = 14
# Until the operator zooms, the timeline spans the recent requests, within these bounds.
_MIN_FITTED_S = 5.0
_MAX_FITTED_S = 300.0


class _RowLabels:
    """Formats the left margin of each row: a request's id, its sender and its model."""

    def __init__(self, dashboard: DashboardState) -> None:
        self._models = ModelLabels(dashboard, max_width=8)
        self.width = _ID_AND_SENDER_WIDTH
        if self._models.column.shown:
            self.width += self._models.column.width + 1
        self.blank = " " * self.width

    def label(self, record: RequestRecord) -> Text:
        label = Text(f"#{record.arrival.id}")
        if record.end is not None and record.end.outcome != "completed":
            label.append("x", "bold red")
        label.append(" ").append(sender_label(record, 9))
        label.truncate(_ID_AND_SENDER_WIDTH - 1, overflow="ellipsis", pad=True)
        if self._models.column.shown:
            label.append(f" {self._models.label(record.arrival.model)}")
        label.truncate(self.width, pad=True)
        return label


def time_range(ui: UiState) -> tuple[float, float]:
    """Returns the start and end time of the Timeline view's axis.

    Unless the operator has panned, the axis ends now, or with the last request if the server is
    idle.
    """
    dashboard = ui.dashboard
    request_log = dashboard.request_log
    last_end = request_log.ended[-1].end if request_log.ended and not request_log.live else None
    end_s = ui.timeline_end_s or (last_end.t if last_end else dashboard.now)
    if ui.timeline_span_s:
        return end_s - ui.timeline_span_s, end_s

    def first_arrival_s() -> float:
        earliest_s = end_s - _MAX_FITTED_S
        arrivals = (record.arrival.t for record in dashboard.all_requests())
        return min((t for t in arrivals if t > earliest_s), default=earliest_s)

    start_s = dashboard.memoized(("first arrival", end_s), first_arrival_s)
    return min(start_s, end_s - _MIN_FITTED_S), end_s


def listed_requests(ui: UiState) -> list[RequestRecord]:
    """Returns the requests that the Timeline view shows, in order of arrival."""
    if ui.timeline_side_by_side:
        return _burst_requests(ui.dashboard, bursts_ago=0)
    start_s, end_s = time_range(ui)
    return ui.memoized(("timeline", start_s, end_s), lambda: _requests_within(ui, start_s, end_s))


def _requests_within(ui: UiState, start_s: float, end_s: float) -> list[RequestRecord]:
    def is_shown(record: RequestRecord) -> bool:
        if record.arrival.t > end_s:
            return False
        if record.end is None:
            return True
        # Requests rejected on arrival would crowd out the rest, so only a filter shows them.
        rejected_on_arrival = record.end.t <= record.arrival.t
        return record.end.t >= start_s and (bool(ui.filter) or not rejected_on_arrival)

    records = ui.filter_requests(list(filter(is_shown, ui.dashboard.all_requests())))
    return sorted(records, key=lambda record: record.arrival.id)


def draw_timeline(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws a bar of phases for each request, under a time axis with the operator's actions."""
    if ui.timeline_side_by_side:
        return _draw_side_by_side(ui, width, height)
    dashboard = ui.dashboard
    records = listed_requests(ui)
    labels = _RowLabels(dashboard)
    strip_width = width - labels.width
    start_s, end_s = time_range(ui)
    marks = [
        (max(mark.t, start_s), f"▼{fmt.sanitize(mark.text)} ")
        for mark in dashboard.marks
        # A burst's mark comes just before its first request, where a fitted timeline starts.
        if mark.kind in _SHOWN_MARK_KINDS and mark.t > start_s - 0.5
    ]
    selected = selected_index(ui, records)
    page = visible_rows(len(records), len(records) if selected is None else selected, height - 2)
    paging = f"rows {page.start + 1}-{page.stop} of {len(records)}" if records else "no requests"
    content = PaneContent(
        [
            Text(labels.blank + _place_labels(marks, start_s, end_s, strip_width), "bold cyan"),
            Text(labels.blank + _time_axis(start_s, end_s, strip_width), "dim"),
        ],
        f"Timeline  {dashboard.source_label}  {fmt.seconds(end_s - start_s)}, {paging}",
        _LEGEND,
        _LEGEND_COLOURS,
    )
    for index in page:
        record = records[index]
        strip = dashboard.memoized(
            ("phase strip", record.arrival.id, start_s, end_s, strip_width),
            partial(phase_strip, timeline_of(record), start_s, end_s, dashboard.now, strip_width),
        )
        add_request_row(content, labels.label(record) + strip, record, ui, width)
    return content


def _place_labels(
    labels: Sequence[tuple[float, str]], start_s: float, end_s: float, width: int
) -> str:
    """Returns a line of the timeline with each label at its time, later ones over earlier."""
    line = ""
    for t, label in labels:
        if start_s <= t <= end_s:
            x = min(width - 1, int((t - start_s) / max(end_s - start_s, 1e-9) * width))
            line = line[:x].ljust(x) + label
    return line[:width]


def _time_axis(start_s: float, end_s: float, width: int) -> str:
    count = max(1, width // _COLUMNS_PER_TICK)
    needs_tenths = end_s - start_s < 2 * count
    ticks = []
    for number in range(count):
        t = start_s + (end_s - start_s) * number / count
        if t >= 0:
            ticks.append((t, f"|{t:.1f}s" if needs_tenths else f"|{fmt.stopwatch(t)}"))
    return _place_labels(ticks, start_s, end_s, width)


# Side by side


class _BurstRun(NamedTuple):
    """One half of the side-by-side timeline: a real or simulated burst of test requests."""

    title: str
    timelines: list[RequestTimeline | None]  # None is for a request that the run lacks.

    @classmethod
    def real(cls, dashboard: DashboardState, records: list[RequestRecord]) -> _BurstRun:
        policies = ", ".join(dict.fromkeys(fmt.sanitize(record.policy) for record in records))
        return cls(f"{dashboard.source_label} {policies}", list(map(timeline_of, records)))

    def arrivals_and_ends(self) -> list[tuple[float, float | None]]:
        return [(phases[0][0], end_s) for phases, end_s in filter(None, self.timelines)]

    def start_s(self) -> float:
        return min((arrival_s for arrival_s, _ in self.arrivals_and_ends()), default=0.0)

    def latencies(self, now: float) -> list[float]:
        return [(end_s or now) - arrival_s for arrival_s, end_s in self.arrivals_and_ends()]

    def heading(self, now: float) -> str:
        """Returns the heading over this run's timeline: its mean latency so far, and its policy."""
        latencies = self.latencies(now)
        finished = all(end_s for _, end_s in self.arrivals_and_ends())
        mean_s = sum(latencies) / max(1, len(latencies))
        return f"{'mean' if finished else 'so far'} {fmt.seconds(mean_s)}  {self.title}"


def _burst_requests(dashboard: DashboardState, bursts_ago: int) -> list[RequestRecord]:
    """Returns the test requests that the operator injected in one burst, where 0 is the latest.

    A `Mark` event comes before each burst, and its text gives the number of requests.
    """
    newest_first = [mark for mark in reversed(dashboard.marks) if mark.kind == "burst"]
    if bursts_ago >= len(newest_first):
        return []
    mark = newest_first[bursts_ago]
    size = next((int(word) for word in mark.text.replace(",", " ").split() if word.isdigit()), 0)
    later = [
        record
        for record in dashboard.all_requests()
        if record.arrival.origin == "injected" and record.arrival.seq > mark.seq
    ]
    return sorted(later, key=lambda record: record.arrival.id)[:size]


def _runs_to_compare(ui: UiState, burst: list[RequestRecord]) -> list[_BurstRun]:
    """Returns two timelines of a burst of test requests to show side by side, or else none.

    If the operator sent the same burst twice, they are the two real runs. If not, or if the
    operator has picked a policy to compare with, they are the real run and a simulation of it under
    another scheduling policy.
    """
    if not burst:
        return []
    dashboard = ui.dashboard
    earlier = _burst_requests(dashboard, bursts_ago=1)
    is_repeat = [r.arrival.text for r in earlier] == [r.arrival.text for r in burst]
    if is_repeat and not ui.compared_policy:
        return [_BurstRun.real(dashboard, earlier), _BurstRun.real(dashboard, burst)]
    simulated = ui.what_if.policies[ui.policy_to_compare].timelines if ui.what_if else {}
    if not is_repeat and burst[0].arrival.id not in simulated:
        return []
    timelines = [simulated.get(record.arrival.id) for record in burst]
    return [
        _BurstRun.real(dashboard, burst),
        _BurstRun(f"SIMULATED {ui.policy_to_compare}", timelines),
    ]


def _draw_side_by_side(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws two timelines of the last burst of test requests, one for each of two policies."""
    now = ui.dashboard.now
    content = PaneContent([], "The same burst under two policies", _LEGEND, _LEGEND_COLOURS)
    burst = listed_requests(ui)
    runs = _runs_to_compare(ui, burst)
    if not runs:
        hint = (
            "Press b for a burst. It is shown beside its simulation under another policy (p "
            "picks which), or beside its real repeat if you switch policy and press a."
        )
        content.lines = paragraph(hint, width, "dim")
        return content

    labels = _RowLabels(ui.dashboard)
    strip_width = (width - labels.width - 1) // 2
    span_s = max(max(run.latencies(now), default=0.0) for run in runs)
    headings = [run.heading(now)[:strip_width].ljust(strip_width) for run in runs]
    axis = _time_axis(0.0, span_s, strip_width).ljust(strip_width)
    content.lines = [
        Text(labels.blank + "│".join(headings), "bold"),
        Text(f"{labels.blank}{axis}│{axis}", "dim"),
    ]
    starts_s = [run.start_s() for run in runs]
    for index in visible_rows(len(burst), selected_index(ui, burst), height - 2):
        strips = []
        for run, start_s in zip(runs, starts_s, strict=True):
            timeline = run.timelines[index]
            if timeline is None:
                strips.append(Text(" " * strip_width))
            else:
                strips.append(phase_strip(timeline, start_s, start_s + span_s, now, strip_width))
        line = labels.label(burst[index]) + Text("│").join(strips)
        add_request_row(content, line, burst[index], ui, width)
    return content
