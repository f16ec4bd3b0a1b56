"""A row for each request, with its phases laid along time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import chain, groupby

from rich.text import Text

from iq_console.reports import words
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import (
    PHASE_INKS,
    PHASES,
    ModelLabels,
    Picture,
    paragraph,
    position_of,
    who,
    window_of,
)
from scheduler.core.events import Record
from workloads.analysis.whatif import Spans, spans_of

_LABEL = 16
_LEGEND = "  ".join(f"{glyph} {phase}" for phase, (glyph, _) in PHASES.items()) + "  x ended early"
_INKS = PHASE_INKS | {"x": "red"}
_MARKED = ("burst", "policy", "hold", "dial", "traffic")
_MAX_FITTED_S = 300.0


def bounds(desk: Desk) -> tuple[float, float]:
    """The stretch of time on show."""
    ledger = desk.board.ledger
    last = ledger.ended[-1].end if ledger.ended and not ledger.live else None
    end_s = desk.timeline_end_s or (last.t if last else desk.board.now)
    if desk.timeline_span_s:
        return end_s - desk.timeline_span_s, end_s
    arrivals = (r.arrival.t for r in chain(ledger.ended, ledger.live.values()))
    fitted = (t for t in arrivals if t > end_s - _MAX_FITTED_S)
    start_s = desk.board.cached(("fit", end_s), lambda: min(fitted, default=end_s - _MAX_FITTED_S))
    return min(start_s, end_s - 5), end_s


def rows(desk: Desk) -> list[Record]:
    """By arrival. Those refused on the spot would crowd out the rest, and take a filter to see."""
    if desk.side_by_side:
        return _burst(desk, -1)
    span = bounds(desk)
    return desk.cached(("timeline", span), lambda: _within(desk, *span))


def _within(desk: Desk, start_s: float, end_s: float) -> list[Record]:
    ledger = desk.board.ledger
    records = [
        record
        for record in (*ledger.ended, *ledger.live.values())
        if record.arrival.t <= end_s
        and (record.end is None or record.end.t >= start_s)
        and (desk.filter or record.end is None or record.end.t > record.arrival.t)
    ]
    return sorted(desk.matching(records), key=lambda record: record.arrival.id)


def strip(spans: Spans, start_s: float, end_s: float, now: float, width: int) -> Text:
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


def _label(record: Record, models: ModelLabels) -> Text:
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
        (t, f"|{t - zero_s:.1f}s" if fine else f"|{words.clock(t - zero_s)}")
        for t in times
        if t >= zero_s
    ]
    return _axis(labels, start_s, end_s, width)


def _page(desk: Desk, records: Sequence[Record], height: int, newest: bool) -> range:
    position = position_of(desk.selected, records)
    return window_of(len(records), len(records) * newest if position is None else position, height)


def timeline(desk: Desk, width: int, height: int) -> Picture:
    if desk.side_by_side:
        return _side_by_side(desk, width, height)
    board, records = desk.board, rows(desk)
    indent = _indent(models := ModelLabels(board, 8))
    room = width - indent
    start_s, end_s = bounds(desk)
    marks = [
        (max(m.t, start_s), f"▼{words.harmless(m.text)} ")
        for m in board.marks
        if m.kind in _MARKED and m.t > start_s - 0.5
    ]
    page = _page(desk, records, height - 2, newest=True)
    shown = f"rows {page.start + 1}-{page.stop} of {len(records)}" if records else "no requests"
    picture = Picture(
        [
            Text(" " * indent + _axis(marks, start_s, end_s, room), "bold cyan"),
            Text(" " * indent + _ticks(start_s, end_s, room), "dim"),
        ],
        f"Timeline  {board.source}  {words.seconds(end_s - start_s)}, {shown}",
        _LEGEND,
        _INKS,
    )
    for record in (records[i] for i in page):
        key = ("strip", record.arrival.id, start_s, end_s, room)
        line = board.cached(key, partial(strip, spans_of(record), start_s, end_s, board.now, room))
        picture.add_request(_label(record, models) + line, record, desk, width)
    return picture


def _burst(desk: Desk, which: int) -> list[Record]:
    """The requests of a burst, counting back from the last: those that arrived with its mark."""
    board = desk.board
    marks = [mark for mark in board.marks if mark.kind == "burst"]
    if len(marks) < -which:
        return []
    size = next(
        (int(word) for word in marks[which].text.replace(",", " ").split() if word.isdigit()), 0
    )
    records = (
        r
        for r in (*board.ledger.ended, *board.ledger.live.values())
        if r.arrival.origin == "injected"
    )
    after = [record for record in records if record.arrival.seq > marks[which].seq]
    return sorted(after, key=lambda record: record.arrival.id)[:size]


def _side_by_side(desk: Desk, width: int, height: int) -> Picture:
    board, last, before = desk.board, _burst(desk, -1), _burst(desk, -2)
    picture = Picture(title="The same burst under two policies", note=_LEGEND, inks=_INKS)
    simulated = desk.what_if.policies[desk.rival_policy].spans if desk.what_if else {}
    repeated = [r.arrival.text for r in before] == [r.arrival.text for r in last]
    if not last or not (repeated or last[0].arrival.id in simulated):
        hint = (
            "Press b for a burst. It is shown beside its simulation under another policy (p "
            "picks which), or beside its real repeat if you switch policy and press a."
        )
        picture.lines = paragraph(hint, width, "dim")
        return picture

    def real(records: list[Record]) -> tuple[str, list[Spans | None]]:
        policies = ", ".join(dict.fromkeys(words.harmless(record.policy) for record in records))
        return f"{board.source} {policies}", [spans_of(record) for record in records]

    other = (f"SIMULATED {desk.rival_policy}", [simulated.get(r.arrival.id) for r in last])
    sides = [real(before), real(last)] if repeated and not desk.rival else [real(last), other]
    indent = _indent(models := ModelLabels(board, 8))
    room = (width - indent - 1) // 2
    starts = [min(s[0][0][0] for s in spans if s) for _, spans in sides if any(spans)]
    latencies = [[(s[1] or board.now) - s[0][0][0] for s in spans if s] for _, spans in sides]
    # A simulation runs to its end, while a real burst may still be under way.
    leads = ["mean" if all(s[1] for s in spans if s) else "so far" for _, spans in sides]
    span_s = max(max(side, default=0.0) for side in latencies)
    titles = (
        f"{lead} {words.seconds(sum(side) / max(1, len(side)))}  {name}"[:room].ljust(room)
        for lead, (name, _), side in zip(leads, sides, latencies, strict=True)
    )
    picture.lines = [
        Text(" " * indent + "│".join(titles), "bold"),
        Text(" " * indent + "│".join([_ticks(0.0, span_s, room).ljust(room)] * 2), "dim"),
    ]
    for i in _page(desk, last, height - 2, newest=False):
        strips = (
            strip(own, start_s, start_s + span_s, board.now, room)
            if (own := spans[i])
            else Text(" " * room)
            for (_, spans), start_s in zip(sides, starts, strict=False)
        )
        line = _label(last[i], models) + Text("│").join(strips)
        picture.add_request(line, last[i], desk, width)
    return picture
