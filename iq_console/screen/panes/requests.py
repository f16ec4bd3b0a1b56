"""The panes that list requests: the queue, the running jobs, and their waits."""

from __future__ import annotations

from itertools import islice

from rich.text import Text

from iq_console.reports import words
from iq_console.screen.board import lengths_of
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import (
    PHASES,
    POLICY_RANGE,
    Column,
    Picture,
    Table,
    fitting,
    gauge,
    paragraph,
    position_of,
    prompt_of,
    who,
    window_of,
)
from scheduler.core.events import Record
from scheduler.telemetry.ledger import served_s, waited_s

_QUEUE = (
    Column("who", 9, need=5),
    Column("predicted", 15),
    Column("wait", 5, right=True),
    Column("starts", 6, need=1, right=True),
    Column("why", 7, need=2),
    Column("prompt", 0, need=4),
)


def _predicted(record: Record) -> Text:
    low, median, high = map(words.count, lengths_of(record).interval(record.generated))
    if record.looping:
        return Text("looping", "red")
    if record.prediction is not None and record.prediction.by == "prior":
        return Text(f"{median:>4} (prior)", "dim")
    return Text.assemble(f"{median:>4} ", (f"({low}-{high})" * (low != high), "dim"))


def _welcome(desk: Desk, width: int) -> list[Text]:
    if desk.player or desk.filter:
        return [
            Text("Nothing waits that matches." if desk.filter else "Nothing is waiting.", "dim")
        ]
    tips = (
        ("b", "sends a burst of prompts"),
        (POLICY_RANGE, "then switch the policy"),
        ("n", "types a prompt of your own"),
        ("?", "explains everything here"),
    )
    lines = [Text.assemble((f"{key:>4} ", "bold cyan"), tip) for key, tip in tips]
    header = desk.board.ledger.header
    url = f"OpenAI clients: http://{header.address}/v1" if header and header.address else ""
    return [Text("Nothing is waiting. Press:"), *lines, *paragraph(url, width, "dim")]


def queue(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    everyone = board.queue()
    records = desk.matching(everyone)
    picture = Picture(title=f"Queue {len(records)}" + f" of {len(everyone)}" * bool(desk.filter))
    if not records:
        picture.lines = _welcome(desk, width)
        return picture
    digits = (len(str(len(everyone))), len(str(max(board.ledger.live))))
    table = Table((Column("#", digits[0] + 1), Column("id", digits[1] + 1, need=3), *_QUEUE), width)
    picture.lines.append(table.heading)
    rows = window_of(len(records), position_of(desk.selected, records), height - 1)
    for i in rows:
        record = records[i]
        id = record.arrival.id
        position = (position_of(id, everyone) or 0) if desk.filter else i
        place, moved = board.places.get(id), board.moved(id)
        arrow = Text("↑", "bold green") if moved > 0 else Text("↓" * (moved < 0), "bold red")
        line = table.row(
            Text.assemble(str(position + 1), arrow),
            f"#{id}",
            who(record),
            _predicted(record),
            words.seconds(waited_s(record, board.now)),
            words.seconds_range(place.earliest_s - board.now, place.latest_s - board.now)
            if place and place.reason != "held"
            else "",
            words.harmless(place.reason) if place else "new",
            prompt_of(record),
        )
        picture.add_request(line, record, desk, width)
    if len(rows) < len(records):
        picture.note = f"{rows.start + 1}-{rows.stop} of {len(records)}"
    return picture


def _tail(record: Record, width: int) -> Text:
    answer = words.harmless(record.answer)
    tail = answer[-width:]
    while tail and Text(tail).cell_len >= width:
        tail = tail[1:]
    return Text("…" * (len(tail) < len(answer)) + tail)


def _progress(record: Record, width: int, with_text: bool) -> Text:
    phase = record.phases[-1][1]
    if phase == "prefill":
        done, whole, about = record.computed, record.arrival.prompt_tokens + record.generated, ""
    else:
        done, whole, about = record.generated, lengths_of(record).interval()[1], "~"
    style = "red" if record.looping else "yellow" if done > whole else PHASES[phase][1]
    columns = (
        Column("id", max(4, 1 + len(str(record.arrival.id)))),
        Column("who", 9, need=2),
        Column("phase", 7, need=1 + 2 * with_text),
        Column("bar", 4 if with_text else 0),
        Column("count", 9, right=True),
        *[Column("text", 0)] * with_text,
    )
    table = Table(columns, width)
    return table.row(
        Text(f"#{record.arrival.id}", "bold"),
        who(record),
        Text("looping" if record.looping else phase, style),
        gauge(done / max(1, whole), 4 if with_text else table.spare, style),
        f"{words.count(done)}/{about}{words.count(whole)}",
        *[_tail(record, table.spare)] * with_text,
    )


def running(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    slots = board.ledger.header.settings.slots if board.ledger.header else 0
    picture = Picture(title=f"Running {len(board.running())}/{slots}")
    if not (records := desk.matching(board.running())):
        picture.lines = [Text("No job is running.", "dim")]
        return picture
    each = max(1, min(8, height // min(slots, max(len(records), 4))))
    each = max(each, min(2, height // len(records)))
    rows = window_of(len(records), position_of(desk.selected, records), height // each)
    for position in rows:
        record = records[position]
        picture.add_request(_progress(record, width, with_text=each == 1), record, desk, width)
        below = [Text(prompt_of(record), "dim")] if each > 2 or not record.answer else []
        if each - len(below) > 2:
            below += paragraph(record.answer, width)[len(below) + 1 - each :]
        else:
            below.append(_tail(record, width))
        picture.lines += [*below, *[Text()] * each][: each - 1]
    if len(rows) < len(records):
        picture.note = f"{len(records) - len(rows)} more"
    return picture


def waits(desk: Desk, width: int, height: int) -> Picture:
    """The running requests, then those that ended last. Every bar is on one scale of time."""
    board = desk.board
    served = (record for record in reversed(board.ledger.ended) if record.started_s is not None)
    records = desk.matching([*board.running(), *islice(served, 200)])[:height]
    picture = Picture(title="Wait / service")
    picture.note = fitting(width - 2, "░ wait  █ service  ratio", "░ wait █ service")
    times = [(waited_s(record, board.now), served_s(record, board.now)) for record in records]
    longest = max((wait + service for wait, service in times), default=0.0) or 1.0
    columns = (Column("id", 5), Column("who", 9, need=2), Column("bar", 0))
    table = Table((*columns, Column("times", 11, 1, True), Column("ratio", 5, right=True)), width)
    for record, (wait, service) in zip(records, times, strict=True):
        waiting = min(table.spare - 1, round(wait / longest * table.spare))
        serving = max(1, min(table.spare - waiting, round(service / longest * table.spare)))
        ratio = wait / service if service else 0.0
        line = table.row(
            f"#{record.arrival.id}",
            who(record),
            Text.assemble(("░" * waiting, "yellow"), ("█" * serving, "green")),
            f"{words.seconds(wait)}/{words.seconds(service)}",
            Text(
                f"{ratio:.1f}" if ratio < 100 else words.count(ratio), "red" if ratio > 10 else ""
            ),
        )
        picture.add_request(line, record, desk, width)
    picture.lines = picture.lines or [Text("No request has run yet.", "dim")]
    return picture
