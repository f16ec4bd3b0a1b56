"""A row for each request, with its phases laid along time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby

from rich.text import Text

from iq_console.reports import formatting
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import (
    PHASE_INKS,
    PHASES,
    ModelLabels,
    PaneContent,
    paragraph,
    position_of,
    who,
    window_of,
)
from scheduler.core.events import RequestRecord
from workloads.simulate.what_if import RequestTimeline, timeline_of

_LABEL = 16
_LEGEND = "  ".join(f"{glyph} {phase}" for phase, (glyph, _) in PHASES.items()) + "  x ended early"
_INKS = PHASE_INKS | {"x": "red"}
_MARKED = ("burst", "policy", "hold", "dial", "traffic")
_MAX_FITTED_S = 300.0


def bounds(ui: UiState) -> tuple[float, float]:
    """The stretch of time on show."""
    request_log = ui.dashboard.request_log
    last = request_log.ended[-1].end if request_log.ended and not request_log.live else None
    end_s = ui.timeline_end_s or (last.t if last else ui.dashboard.now)
    if ui.timeline_span_s:
        return end_s - ui.timeline_span_s, end_s
    arrivals = (r.arrival.t for r in chain(request_log.ended, request_log.live.values()))
    fitted = (t for t in arrivals if t > end_s - _MAX_FITTED_S)
    start_s = ui.dashboard.memoized(
        ("fit", end_s), lambda: min(fitted, default=end_s - _MAX_FITTED_S)
    )
    return min(start_s, end_s - 5), end_s


def rows(ui: UiState) -> list[RequestRecord]:
    """By arrival. Those refused on the spot would crowd out the rest, and take a filter to see."""
    if ui.side_by_side:
        return _burst(ui, -1)
    span = bounds(ui)
    return ui.memoized(("timeline", span), lambda: _within(ui, *span))


def _within(ui: UiState, start_s: float, end_s: float) -> list[RequestRecord]:
    request_log = ui.dashboard.request_log
    records = [
        record
        for record in (*request_log.ended, *request_log.live.values())
        if record.arrival.t <= end_s
        and (record.end is None or record.end.t >= start_s)
        and (ui.filter or record.end is None or record.end.t > record.arrival.t)
    ]
    return sorted(ui.matching(records), key=lambda record: record.arrival.id)


def strip(spans: RequestTimeline, start_s: float, end_s: float, now: float, width: int) -> Text:
    phases, ended_s = spans
    times = [t for t, _ in phases]
    step_s = max(end_s - start_s, 1e-9) / max(1, width)
    last_s = now if ended_s is None else ended_s
    cells: list[str | None] = []
    for x in range(width):
        left_s = start_s + x * step_s
        present = times[0] < left_s + step_s and left_s <= last_s
        # The last cell shows how it ended, so that even the briefest service is seen.
        at_s = last_s if last_s < left_s + step_s else left_s + step_s / 2
        cells.append(phases[max(0, bisect_right(times, at_s) - 1)][1] if present else None)
    line = Text()
    for phase, run in groupby(cells):
        glyph, style = PHASES[phase] if phase else (" ", "")
        line.append(glyph * len(list(run)), style)
    return line


def _indent(models: ModelLabels) -> int:
    return _LABEL + (models.column.width + 1 if models.column.shown else 0)


def _label(record: RequestRecord, models: ModelLabels) -> Text:
    early = record.end is not None and record.end.outcome != "completed"
    label = Text.assemble(f"#{record.arrival.id}", ("x" * early, "bold red"), " ", who(record, 9))
    label.truncate(_LABEL - 1, overflow="ellipsis", pad=True)
    if models.column.shown:
        label.append(f" {models.of(record.arrival.model)}")
    label.truncate(_indent(models), pad=True)
    return label


def _axis(labels: Sequence[tuple[float, str]], start_s: float, end_s: float, width: int) -> str:
    line = ""
    for t, label in labels:
        x = min(width - 1, int((t - start_s) / max(end_s - start_s, 1e-9) * width))
        if start_s <= t <= end_s:
            line = line[:x].ljust(x) + label
    return line[:width]


def _ticks(start_s: float, end_s: float, width: int, zero_s: float = 0.0) -> str:
    count = max(1, width // 14)
    times = [start_s + (end_s - start_s) * i / count for i in range(count)]
    fine = end_s - start_s < 2 * count
    labels = [
        (t, f"|{t - zero_s:.1f}s" if fine else f"|{formatting.stopwatch(t - zero_s)}")
        for t in times
        if t >= zero_s
    ]
    return _axis(labels, start_s, end_s, width)


def _page(ui: UiState, records: Sequence[RequestRecord], height: int, newest: bool) -> range:
    position = position_of(ui.selected_request, records)
    return window_of(len(records), len(records) * newest if position is None else position, height)


def timeline(ui: UiState, width: int, height: int) -> PaneContent:
    if ui.side_by_side:
        return _side_by_side(ui, width, height)
    dashboard = ui.dashboard
    records = rows(ui)
    indent = _indent(models := ModelLabels(dashboard, 8))
    room = width - indent
    start_s, end_s = bounds(ui)
    marks = [
        (max(m.t, start_s), f"▼{formatting.sanitize(m.text)} ")
        for m in dashboard.marks
        if m.kind in _MARKED and m.t > start_s - 0.5
    ]
    page = _page(ui, records, height - 2, newest=True)
    shown = f"rows {page.start + 1}-{page.stop} of {len(records)}" if records else "no requests"
    picture = PaneContent(
        [
            Text(" " * indent + _axis(marks, start_s, end_s, room), "bold cyan"),
            Text(" " * indent + _ticks(start_s, end_s, room), "dim"),
        ],
        f"Timeline  {dashboard.source_label}  {formatting.seconds(end_s - start_s)}, {shown}",
        _LEGEND,
        _INKS,
    )
    for record in (records[i] for i in page):
        key = ("strip", record.arrival.id, start_s, end_s, room)
        line = dashboard.memoized(
            key, partial(strip, timeline_of(record), start_s, end_s, dashboard.now, room)
        )
        picture.add_request(_label(record, models) + line, record, ui, width)
    return picture


def _burst(ui: UiState, which: int) -> list[RequestRecord]:
    """The requests of a burst, counting back from the last: those that arrived with its mark."""
    dashboard = ui.dashboard
    marks = [mark for mark in dashboard.marks if mark.kind == "burst"]
    if len(marks) < -which:
        return []
    size = next(
        (int(word) for word in marks[which].text.replace(",", " ").split() if word.isdigit()), 0
    )
    records = (
        r
        for r in (*dashboard.request_log.ended, *dashboard.request_log.live.values())
        if r.arrival.origin == "injected"
    )
    after = [record for record in records if record.arrival.seq > marks[which].seq]
    return sorted(after, key=lambda record: record.arrival.id)[:size]


def _side_by_side(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    last = _burst(ui, -1)
    before = _burst(ui, -2)
    picture = PaneContent(
        title="The same burst under two policies", footnote=_LEGEND, legend_colours=_INKS
    )
    simulated = ui.what_if.policies[ui.policy_to_compare].timelines if ui.what_if else {}
    repeated = [r.arrival.text for r in before] == [r.arrival.text for r in last]
    if not last or not (repeated or last[0].arrival.id in simulated):
        hint = (
            "Press b for a burst. It is shown beside its simulation under another policy (p "
            "picks which), or beside its real repeat if you switch policy and press a."
        )
        picture.lines = paragraph(hint, width, "dim")
        return picture

    def real(records: list[RequestRecord]) -> tuple[str, list[RequestTimeline | None]]:
        policies = ", ".join(
            dict.fromkeys(formatting.sanitize(record.policy) for record in records)
        )
        return f"{dashboard.source_label} {policies}", [timeline_of(record) for record in records]

    other = (f"SIMULATED {ui.policy_to_compare}", [simulated.get(r.arrival.id) for r in last])
    sides = (
        [real(before), real(last)] if repeated and not ui.compared_policy else [real(last), other]
    )
    indent = _indent(models := ModelLabels(dashboard, 8))
    room = (width - indent - 1) // 2
    starts = [min(s[0][0][0] for s in spans if s) for _, spans in sides if any(spans)]
    latencies = [[(s[1] or dashboard.now) - s[0][0][0] for s in spans if s] for _, spans in sides]
    # A simulation runs to its end, while a real burst may still be under way.
    leads = ["mean" if all(s[1] for s in spans if s) else "so far" for _, spans in sides]
    span_s = max(max(side, default=0.0) for side in latencies)
    titles = (
        f"{lead} {formatting.seconds(sum(side) / max(1, len(side)))}  {name}"[:room].ljust(room)
        for lead, (name, _), side in zip(leads, sides, latencies, strict=True)
    )
    picture.lines = [
        Text(" " * indent + "│".join(titles), "bold"),
        Text(" " * indent + "│".join([_ticks(0.0, span_s, room).ljust(room)] * 2), "dim"),
    ]
    for i in _page(ui, last, height - 2, newest=False):
        strips = (
            strip(own, start_s, start_s + span_s, dashboard.now, room)
            if (own := spans[i])
            else Text(" " * room)
            for (_, spans), start_s in zip(sides, starts, strict=False)
        )
        line = _label(last[i], models) + Text("│").join(strips)
        picture.add_request(line, last[i], ui, width)
    return picture
