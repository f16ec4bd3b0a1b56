"""The replicas of a cluster: where each is, what it runs, and what has become of them."""

from __future__ import annotations

from rich.text import Text

from iq_console.reports import words
from iq_console.reports.journal import describe
from iq_console.screen.board import Board, name_of
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import Column, Need, Picture, Table, paragraph, window_of
from scheduler.core.events import Duty, Record, ReplicaChanged
from scheduler.telemetry.diagnosis import tokens_per_s

# A light, its style, and what it means.
_DUTIES: dict[Duty, tuple[str, str, str]] = {
    "serving": ("●", "green", "It takes requests."),
    "draining": ("▶", "yellow", "It finishes what it runs, and then frees its GPU."),
    "loading": ("▶", "yellow", "It is fetching or loading its model."),
    "waiting": ("○", "yellow", "It starts as soon as the cluster has a GPU or cores for it."),
    "drained": ("○", "dim", "It holds nothing, until it is put back to work."),
    "lost": ("!", "bold red", "It restarts, unless lost thrice in ten minutes: then s does it."),
}


def rows(desk: Desk) -> list[ReplicaChanged]:
    every, wanted = desk.board.ledger.replicas.values(), desk.filter.casefold()
    return [r for r in every if wanted in f"{r.replica} {r.state} {r.box} {r.device}".casefold()]


def replicas_need(desk: Desk) -> Need:
    count = 1 + max(1, len(rows(desk)))
    return Need(min(count, 3), min(count, 10), count)


def _running(board: Board, name: str) -> list[Record]:
    return [record for record in board.running() if record.replicas[-1:] == (name,)]


def _loaded(board: Board, name: str) -> list[str]:
    moves = board.ledger.models.values()
    return [move.model for move in moves if move.replica == name and move.state == "loaded"]


def replicas(desk: Desk, width: int, height: int) -> Picture:
    board, listed = desk.board, rows(desk)
    every = board.ledger.replicas.values()
    title = f"Replicas: {sum(one.works for one in every)} of {len(every)} work  {board.source}"
    if not listed:
        why = "No replica matches." if every else "This run is one process, with no cluster."
        return Picture(paragraph(why, width, "dim"), title)
    columns = (
        Column("#", 2, right=True),
        Column("state", 10),
        Column("box", min(15, max(3, *(len(one.box) for one in listed))), 1),
        Column("device", min(22, max(6, *(len(one.device) for one in listed))), 3),
        Column("run", 3, right=True),
        Column("KV", 4, right=True),
        Column("tok/s", 5, right=True),
        Column("GPU", 9, 4, right=True),
        Column("models", 0, 2, least=8),
    )
    table, lately = Table(columns, width), board.lately()
    picture = Picture([table.heading], title, "tok/s: while it is busy")
    position = next((i for i, one in enumerate(listed) if one.replica == desk.replica), None)
    for one in (listed[i] for i in window_of(len(listed), position, height - 1)):
        name, (light, style, _) = one.replica, _DUTIES[one.state]
        own = board.gauges.get(name) if one.works else None
        line = table.row(
            words.harmless(name),
            Text(f"{light} {one.state}", style),
            words.harmless(one.box) if one.state != "waiting" else "",
            words.harmless(one.device).removeprefix("NVIDIA ") * one.works,
            str(len(_running(board, name))) if one.works else "-",
            words.share(own.kv_running / own.kv_tokens) if own and own.kv_tokens else "-",
            f"{tokens_per_s(lately.get(name, ())):.0f}" if one.works else "-",
            words.size(own.gpu[0]) if own and own.gpu else "-",
            words.harmless(", ".join(_loaded(board, name))),
        )
        picture.add_row(line, "replica", name, name == desk.replica, width)
    return picture


def replica(desk: Desk, width: int, height: int) -> Picture:
    if (one := desk.board.ledger.replicas.get(desk.replica or "")) is None:
        keys = " d drains it, s puts it back to work, and n adds one." * desk.steers
        return Picture(paragraph(f"↑/↓ selects a replica.{keys}", width, "dim"), "Selected")
    text = f"It stopped: {one.why.rstrip('.')}. " * bool(one.why) + _DUTIES[one.state][2]
    if running := _running(desk.board, one.replica):
        text += f" Running: {', '.join(f'#{r.arrival.id} {name_of(r)}' for r in running)}."
    title = f"Replica {words.harmless(one.replica)}"
    return Picture(paragraph(text, width, "red" * bool(one.why))[:height], title)


def changes(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    began = board.ledger.header.started_at if board.ledger.header else 0.0
    lines = [
        Text.assemble(
            (words.time_of_day(began + one.t), "dim"), " ", words.harmless(describe(one)[1])
        )
        for one in list(board.changes)[::-1][:height]
    ]
    return Picture(lines or [Text("None since this screen opened.", "dim")], "Changes")
