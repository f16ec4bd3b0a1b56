"""The panes that list requests: the queue, the running jobs, and their waits."""

from __future__ import annotations

from collections import Counter
from functools import partial
from itertools import islice

from rich.cells import cell_len
from rich.text import Text

from iq_console.reports import formatting
from iq_console.screen.panes.request_detail import why_waiting
from iq_console.screen.state.dashboard import DashboardState, predicted_lengths, sender_name
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.pane_content import (
    DRAFT_COLOUR,
    PHASE_INKS,
    PHASES,
    Column,
    ModelLabels,
    PaneContent,
    RowDemand,
    Table,
    answer_lines,
    answer_of,
    fitting,
    gauge,
    position_of,
    prompt_of,
    who,
    who_width,
    window_of,
)
from scheduler.core.events import RequestRecord
from scheduler.telemetry.request_log import served_s, waited_s

_ORDERS: SortKeys[RequestRecord] = {
    "": lambda _: 0,
    "wait": lambda r: r.arrival.t + r.service_s,
    "tenant": sender_name,
    "predicted length": lambda r: -predicted_lengths(r).interval()[1],
    "prompt length": lambda r: -r.arrival.prompt_tokens,
}


def listed(ui: UiState, records: list[RequestRecord]) -> list[RequestRecord]:
    """`records` are the board's queue, or its running requests."""

    def compute() -> list[RequestRecord]:
        found = ui.matching(records)
        return ui.sorted(found, _ORDERS) if ui.view in ui.sorts else found

    return ui.memoized(id(records), compute)


def queue_need(ui: UiState) -> RowDemand:
    rows = 1 + ui.dashboard.recent_peaks()[0]
    return RowDemand(min(rows, 4), min(rows, 8), rows, stretch=int(rows > 1))


def running_need(ui: UiState) -> RowDemand:
    count = ui.dashboard.recent_peaks()[1]
    return RowDemand(max(1, min(count, 4)), min(count, 8), 4 * count)


def waits_need(ui: UiState) -> RowDemand:
    count = len(ui.dashboard.request_log.ended) + len(ui.dashboard.running())
    return RowDemand(max(1, min(count, 3)), min(count, 3), min(count, 12), stretch=2)


def _predicted(record: RequestRecord) -> Text:
    low, median, high = map(
        formatting.short_count, predicted_lengths(record).interval(record.generated)
    )
    if inputs := record.arrival.inputs:
        return Text(f"{formatting.short_count(inputs):>4} to read", "dim")
    if record.looping:
        return Text("looping", "red")
    if record.prediction is not None and record.prediction.by == "prior":
        return Text(f"{median:>4} (prior)", "dim")
    return Text.assemble(f"{median:>4} ", (f"({low}-{high})" * (low != high), "dim"))


def _welcome(ui: UiState, width: int) -> list[Text]:
    header = ui.dashboard.request_log.header
    if ui.filter or not ui.controls_server or header is None or ui.dashboard.request_log.totals:
        return [Text("Nothing that matches waits." if ui.filter else "Nothing waits.", "dim")]
    tips = "b sends a burst, n types a prompt, ? explains"
    url = f". Clients: http://{header.address}/v1" * bool(header.address)
    return [Text(formatting.sanitize(fitting(width, tips + url, tips)), "dim")]


def _positions(dashboard: DashboardState) -> dict[int, int]:
    """Each waiting request's place in the order of service, by id."""
    return dashboard.memoized(
        "positions", lambda: {r.arrival.id: i for i, r in enumerate(dashboard.queue())}
    )


def queue(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    everyone = dashboard.queue()
    records = listed(ui, everyone)
    count = f"{len(records)}" + f" of {len(everyone)}" * bool(ui.filter)
    picture = PaneContent(title=f"Queue {count}{ui.sorted_by(_ORDERS)}")
    if not records:
        picture.lines = _welcome(ui, width)
        return picture
    rows = window_of(len(records), position_of(ui.selected_request, records), height - 1)
    shown = [records[i] for i in rows]
    whys = [why_waiting(r, dashboard) for r in shown]
    names = who_width(shown, max(8, width // 5))
    models = ModelLabels(dashboard, max(8, width // 7))
    columns = (
        Column("#", len(str(len(everyone))) + 1),
        Column("id", len(str(max(dashboard.request_log.live))) + 1, need=3),
        Column("who", names),
        models.column,
        Column("predicted", 15, need=1),
        Column("wait", 5, right=True),
        Column("starts", 6, need=2, right=True),
        Column("why", max(10, min(width // 3, max(map(len, whys))))),
        Column("prompt", 0, need=4),
    )
    table = Table(columns, width)
    picture.lines.append(table.heading)

    def row(record: RequestRecord, position: int, why: str) -> Text:
        id = record.arrival.id
        place = dashboard.places.get(id)
        moved = dashboard.places_moved(id)
        starts = place.starts_in_s(dashboard.now) if place else None
        arrow = Text("↑", "bold green") if moved > 0 else Text("↓" * (moved < 0), "bold red")
        return table.row(
            Text.assemble(str(position + 1), arrow),
            f"#{id}",
            who(record, names),
            models.of(record.arrival.model),
            _predicted(record),
            formatting.seconds(waited_s(record, dashboard.now)),
            formatting.seconds_range(*starts) if starts else "",
            why,
            Text(prompt_of(record), "dim"),
        )

    for i, record, why in zip(rows, shown, whys, strict=True):
        position = i if records is everyone else _positions(dashboard)[record.arrival.id]
        line = dashboard.memoized(
            ("row", position, columns, width), partial(row, record, position, why)
        )
        picture.add_request(line, record, ui, width)
    if len(rows) < len(records):
        tenants = ui.memoized("tenants", lambda: Counter(map(sender_name, records)).most_common(3))
        whose = formatting.sanitize(", ".join(f"{name[:20]} {count}" for name, count in tenants))
        page = f"{rows.start + 1}-{rows.stop} of {len(records)}"
        picture.footnote = fitting(width - 2, f"{page}: {whose}", page)
    return picture


def _tail(record: RequestRecord, width: int) -> Text:
    answer = answer_of(record)
    start = max(0, len(answer) - max(1, width))
    while start < len(answer) and cell_len(answer.plain[start:]) >= width:
        start += 1
    return Text("…" * (start > 0)) + answer[start:]


def _progress(
    record: RequestRecord, width: int, names: int, models: ModelLabels, with_text: bool
) -> Text:
    phase = record.phases[-1][1]
    if phase == "prefill":
        done = record.computed
        whole = record.arrival.prompt_tokens + record.generated
        about = ""
    else:
        done = record.generated
        whole = predicted_lengths(record).interval()[1]
        about = "~"
    style = "red" if record.looping else "yellow" if done > whole else PHASES[phase][1]
    columns = (
        Column("id", max(4, 1 + len(str(record.arrival.id)))),
        Column("who", names),
        models.column,
        Column("phase", 7, need=1 + 2 * with_text),
        Column("bar", 8 if with_text else 0, need=2),
        Column("count", 10, right=True),
        *[Column("text", 0, need=4, least=16)] * with_text,
    )
    table = Table(columns, width)
    return table.row(
        Text(f"#{record.arrival.id}", "bold"),
        who(record, names),
        models.of(record.arrival.model),
        Text("looping" if record.looping else phase, style),
        gauge(done / max(1, whole), 8 if with_text else table.spare, style),
        f"{formatting.short_count(done)}/{about}{formatting.short_count(whole)}",
        *[_tail(record, table.spare)] * with_text,
    )


def running(ui: UiState, width: int, height: int) -> PaneContent:
    key = ("running", width, height, position_of(ui.selected_request, ui.dashboard.running()))
    return ui.memoized(key, lambda: _running(ui, width, height))


def _running(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    slots = dashboard.slots
    picture = PaneContent(
        title=f"Running {len(dashboard.running())}/{slots}" if slots else "Running 0"
    )
    if limit := dashboard.batch_limit:
        if limit != "cap" or len(dashboard.running()) >= slots:
            picture.title += f", limit: {limit}"
        elif not dashboard.queue():  # What waits under the cap has a reason of its own.
            picture.title += ", under the cap"
    if not (records := listed(ui, dashboard.running())):
        nothing = "Nothing that matches is running." if ui.filter else "No job is running."
        picture.lines = [Text(nothing, "dim")]
        return picture
    each = max(1, min(8, height // max(len(records), min(height, dashboard.recent_peaks()[1]))))
    names = who_width(records, max(8, width // 5))
    models = ModelLabels(dashboard, max(8, width // 7))
    rows = window_of(len(records), position_of(ui.selected_request, records), height // each)
    for position in rows:
        record = records[position]
        line = _progress(record, width, names, models, each == 1)
        picture.add_request(line, record, ui, width)
        below = [Text(prompt_of(record), "dim")] if each > 2 or not record.answer else []
        if each - len(below) > 2:
            below += answer_lines(record, width)[len(below) + 1 - each :]
        else:
            below.append(_tail(record, width))
        picture.lines += [*below, *[Text()] * each][: each - 1]
    if len(rows) < len(records):
        picture.footnote = f"{len(records) - len(rows)} more"
    elif any(record.drafted for record in records):
        picture.footnote = "█ accepted drafts"
        picture.legend_colours = {"█": DRAFT_COLOUR}
    return picture


def waits(ui: UiState, width: int, height: int) -> PaneContent:
    """The running requests, then those that ended last. Every bar is on one scale of time."""
    dashboard = ui.dashboard
    served = (
        record for record in reversed(dashboard.request_log.ended) if record.started_s is not None
    )
    records = ui.matching([*dashboard.running(), *islice(served, 200)])[:height]
    key = ("waits", width, height, position_of(ui.selected_request, records))
    return ui.memoized(key, lambda: _waits(ui, records, width))


def _waits(ui: UiState, records: list[RequestRecord], width: int) -> PaneContent:
    dashboard = ui.dashboard
    picture = PaneContent(title="Wait / service", legend_colours=PHASE_INKS)
    times = [
        (waited_s(record, dashboard.now), served_s(record, dashboard.now)) for record in records
    ]
    longest = max((wait + service for wait, service in times), default=0.0) or 1.0
    names = who_width(records, max(8, width // 5))
    digits = max((len(str(record.arrival.id)) for record in records), default=0)
    models = ModelLabels(dashboard, max(8, width // 7), need=3)
    columns = (
        Column("id", digits + 1, need=2),
        Column("who", names),
        models.column,
        Column("bar", 0, least=6),
        Column("times", 11, 1, True),
        Column("ratio", 5, 3, True),
    )
    table = Table(columns, width)
    picture.footnote = ("░ wait  █ service" + "  ratio" * table.has("ratio")) * bool(records)
    for record, (wait, service) in zip(records, times, strict=True):
        waiting = min(table.spare - 1, round(wait / longest * table.spare))
        serving = max(1, min(table.spare - waiting, round(service / longest * table.spare)))
        ratio = wait / service if service else 0.0
        line = table.row(
            f"#{record.arrival.id}",
            who(record, names),
            models.of(record.arrival.model),
            Text.assemble(("░" * waiting, "yellow"), ("█" * serving, "green")),
            f"{formatting.seconds(wait)}/{formatting.seconds(service)}",
            Text(
                f"{ratio:.1f}" if ratio < 100 else formatting.short_count(ratio),
                "red" if ratio > 10 else "",
            ),
        )
        picture.add_request(line, record, ui, width)
    picture.lines = picture.lines or [Text("No request has run yet.", "dim")]
    return picture
