"""The panes that list requests: the queue, the running jobs, and their waits."""

from __future__ import annotations

from collections import Counter
from functools import partial
from itertools import islice

from rich.cells import cell_len
from rich.text import Text

from iq_console.reports import words
from iq_console.screen.board import Board, lengths_of, name_of
from iq_console.screen.desk import Desk, Orders
from iq_console.screen.drawing import (
    DRAFT_INK,
    PHASE_INKS,
    PHASES,
    Column,
    ModelLabels,
    Need,
    Picture,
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
from iq_console.screen.panes.detail import why_waiting
from scheduler.core.events import Record
from scheduler.telemetry.ledger import served_s, waited_s

_ORDERS: Orders[Record] = {
    "": lambda _: 0,
    "wait": lambda r: r.arrival.t + r.service_s,
    "tenant": name_of,
    "predicted length": lambda r: -lengths_of(r).interval()[1],
    "prompt length": lambda r: -r.arrival.prompt_tokens,
}


def listed(desk: Desk, records: list[Record]) -> list[Record]:
    """`records` are the board's queue, or its running requests."""

    def compute() -> list[Record]:
        found = desk.matching(records)
        return desk.sorted(found, _ORDERS) if desk.view in desk.sorts else found

    return desk.cached(id(records), compute)


def queue_need(desk: Desk) -> Need:
    rows = 1 + desk.board.peaks()[0]
    return Need(min(rows, 4), min(rows, 8), rows, stretch=int(rows > 1))


def running_need(desk: Desk) -> Need:
    count = desk.board.peaks()[1]
    return Need(max(1, min(count, 4)), min(count, 8), 4 * count)


def waits_need(desk: Desk) -> Need:
    count = len(desk.board.ledger.ended) + len(desk.board.running())
    return Need(max(1, min(count, 3)), min(count, 3), min(count, 12), stretch=2)


def _predicted(record: Record) -> Text:
    low, median, high = map(words.count, lengths_of(record).interval(record.generated))
    if inputs := record.arrival.inputs:
        return Text(f"{words.count(inputs):>4} to read", "dim")
    if record.looping:
        return Text("looping", "red")
    if record.prediction is not None and record.prediction.by == "prior":
        return Text(f"{median:>4} (prior)", "dim")
    return Text.assemble(f"{median:>4} ", (f"({low}-{high})" * (low != high), "dim"))


def _welcome(desk: Desk, width: int) -> list[Text]:
    header = desk.board.ledger.header
    if desk.filter or not desk.steers or header is None or desk.board.ledger.totals:
        return [Text("Nothing that matches waits." if desk.filter else "Nothing waits.", "dim")]
    tips = "b sends a burst, n types a prompt, ? explains"
    url = f". Clients: http://{header.address}/v1" * bool(header.address)
    return [Text(words.harmless(fitting(width, tips + url, tips)), "dim")]


def _positions(board: Board) -> dict[int, int]:
    """Each waiting request's place in the order of service, by id."""
    return board.cached("positions", lambda: {r.arrival.id: i for i, r in enumerate(board.queue())})


def queue(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    everyone = board.queue()
    records = listed(desk, everyone)
    count = f"{len(records)}" + f" of {len(everyone)}" * bool(desk.filter)
    picture = Picture(title=f"Queue {count}{desk.sorted_by(_ORDERS)}")
    if not records:
        picture.lines = _welcome(desk, width)
        return picture
    rows = window_of(len(records), position_of(desk.selected, records), height - 1)
    shown = [records[i] for i in rows]
    whys, names = [why_waiting(r, board) for r in shown], who_width(shown, max(8, width // 5))
    models = ModelLabels(board, max(8, width // 7))
    columns = (
        Column("#", len(str(len(everyone))) + 1),
        Column("id", len(str(max(board.ledger.live))) + 1, need=3),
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

    def row(record: Record, position: int, why: str) -> Text:
        id = record.arrival.id
        place, moved = board.places.get(id), board.moved(id)
        starts = place.starts_in_s(board.now) if place else None
        arrow = Text("↑", "bold green") if moved > 0 else Text("↓" * (moved < 0), "bold red")
        return table.row(
            Text.assemble(str(position + 1), arrow),
            f"#{id}",
            who(record, names),
            models.of(record.arrival.model),
            _predicted(record),
            words.seconds(waited_s(record, board.now)),
            words.seconds_range(*starts) if starts else "",
            why,
            Text(prompt_of(record), "dim"),
        )

    for i, record, why in zip(rows, shown, whys, strict=True):
        position = i if records is everyone else _positions(board)[record.arrival.id]
        line = board.cached(("row", position, columns, width), partial(row, record, position, why))
        picture.add_request(line, record, desk, width)
    if len(rows) < len(records):
        tenants = desk.cached("tenants", lambda: Counter(map(name_of, records)).most_common(3))
        whose = words.harmless(", ".join(f"{name[:20]} {count}" for name, count in tenants))
        page = f"{rows.start + 1}-{rows.stop} of {len(records)}"
        picture.note = fitting(width - 2, f"{page}: {whose}", page)
    return picture


def _tail(record: Record, width: int) -> Text:
    answer = answer_of(record)
    start = max(0, len(answer) - max(1, width))
    while start < len(answer) and cell_len(answer.plain[start:]) >= width:
        start += 1
    return Text("…" * (start > 0)) + answer[start:]


def _progress(record: Record, width: int, names: int, models: ModelLabels, with_text: bool) -> Text:
    phase = record.phases[-1][1]
    if phase == "prefill":
        done, whole, about = record.computed, record.arrival.prompt_tokens + record.generated, ""
    else:
        done, whole, about = record.generated, lengths_of(record).interval()[1], "~"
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
        f"{words.count(done)}/{about}{words.count(whole)}",
        *[_tail(record, table.spare)] * with_text,
    )


def running(desk: Desk, width: int, height: int) -> Picture:
    key = ("running", width, height, position_of(desk.selected, desk.board.running()))
    return desk.cached(key, lambda: _running(desk, width, height))


def _running(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    slots = board.slots
    picture = Picture(title=f"Running {len(board.running())}/{slots}" if slots else "Running 0")
    if limit := board.batch_limit:
        if limit != "cap" or len(board.running()) >= slots:
            picture.title += f", limit: {limit}"
        elif not board.queue():  # What waits under the cap has a reason of its own.
            picture.title += ", under the cap"
    if not (records := listed(desk, board.running())):
        nothing = "Nothing that matches is running." if desk.filter else "No job is running."
        picture.lines = [Text(nothing, "dim")]
        return picture
    each = max(1, min(8, height // max(len(records), min(height, board.peaks()[1]))))
    names = who_width(records, max(8, width // 5))
    models = ModelLabels(board, max(8, width // 7))
    rows = window_of(len(records), position_of(desk.selected, records), height // each)
    for position in rows:
        record = records[position]
        line = _progress(record, width, names, models, each == 1)
        picture.add_request(line, record, desk, width)
        below = [Text(prompt_of(record), "dim")] if each > 2 or not record.answer else []
        if each - len(below) > 2:
            below += answer_lines(record, width)[len(below) + 1 - each :]
        else:
            below.append(_tail(record, width))
        picture.lines += [*below, *[Text()] * each][: each - 1]
    if len(rows) < len(records):
        picture.note = f"{len(records) - len(rows)} more"
    elif any(record.drafted for record in records):
        picture.note, picture.inks = "█ accepted drafts", {"█": DRAFT_INK}
    return picture


def waits(desk: Desk, width: int, height: int) -> Picture:
    """The running requests, then those that ended last. Every bar is on one scale of time."""
    board = desk.board
    served = (record for record in reversed(board.ledger.ended) if record.started_s is not None)
    records = desk.matching([*board.running(), *islice(served, 200)])[:height]
    key = ("waits", width, height, position_of(desk.selected, records))
    return desk.cached(key, lambda: _waits(desk, records, width))


def _waits(desk: Desk, records: list[Record], width: int) -> Picture:
    board = desk.board
    picture = Picture(title="Wait / service", inks=PHASE_INKS)
    times = [(waited_s(record, board.now), served_s(record, board.now)) for record in records]
    longest = max((wait + service for wait, service in times), default=0.0) or 1.0
    names = who_width(records, max(8, width // 5))
    digits = max((len(str(record.arrival.id)) for record in records), default=0)
    models = ModelLabels(board, max(8, width // 7), need=3)
    columns = (
        Column("id", digits + 1, need=2),
        Column("who", names),
        models.column,
        Column("bar", 0, least=6),
        Column("times", 11, 1, True),
        Column("ratio", 5, 3, True),
    )
    table = Table(columns, width)
    picture.note = ("░ wait  █ service" + "  ratio" * table.has("ratio")) * bool(records)
    for record, (wait, service) in zip(records, times, strict=True):
        waiting = min(table.spare - 1, round(wait / longest * table.spare))
        serving = max(1, min(table.spare - waiting, round(service / longest * table.spare)))
        ratio = wait / service if service else 0.0
        line = table.row(
            f"#{record.arrival.id}",
            who(record, names),
            models.of(record.arrival.model),
            Text.assemble(("░" * waiting, "yellow"), ("█" * serving, "green")),
            f"{words.seconds(wait)}/{words.seconds(service)}",
            Text(
                f"{ratio:.1f}" if ratio < 100 else words.count(ratio), "red" if ratio > 10 else ""
            ),
        )
        picture.add_request(line, record, desk, width)
    picture.lines = picture.lines or [Text("No request has run yet.", "dim")]
    return picture
