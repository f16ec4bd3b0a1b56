"""The models: which are in memory, who waits for each, and what loading has cost."""

from __future__ import annotations

from collections import Counter

from rich.text import Text

from iq_console.reports import words
from iq_console.reports.journal import describe
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import Column, Need, Picture, Table, paragraph, window_of
from iq_console.screen.roster import LIGHTS, Listed
from scheduler.core.events import ModelMoved
from scheduler.core.settings import NO_POOL


def rows(desk: Desk) -> list[Listed]:
    wanted = desk.filter.casefold()
    return [one for one in desk.board.models() if wanted in one.terms.name.casefold()]


def models_need(desk: Desk) -> Need:
    count = 1 + max(1, len(rows(desk)))
    return Need(min(count, 3), min(count, 10), count)


def model_need(desk: Desk) -> Need:
    """The cause of a failure may be long."""
    failed = any(one.state == "failed" and one.terms.name == desk.model for one in rows(desk))
    return Need(2, 7, 7) if failed else Need(2, 2, 2)


def _room(desk: Desk) -> str:
    if (header := desk.board.ledger.header) is None:
        return ""
    held = [one.terms for one in desk.board.models() if one.state in ("loaded", "loading")]
    room, most = header.settings.room_bytes, header.settings.max_loaded
    if desk.board.ledger.replicas:
        return f"{len(held)} loaded" + (f", {words.size(room)} on each replica" if room else "")
    count = f"{len(held)} loaded" + f" of at most {most}" * bool(most)
    taken = words.size(sum(terms.size_bytes for terms in held))
    return f"{count}, {taken} of {words.size(room)}" if room else count


def models(desk: Desk, width: int, height: int) -> Picture:
    board, listed = desk.board, rows(desk)
    title = f"Models: {_room(desk)}  {board.source}"
    if not listed:
        return Picture(paragraph("No model matches.", width, "dim"), title)
    running, waiting = (
        Counter(r.arrival.model for r in own) for own in (board.running(), board.queue())
    )
    names = max(len(one.terms.name) for one in listed)
    figures = (("memory", 9, 0), ("pool", 5, 3), ("run", 3, 0), ("queue", 5, 0))
    columns = (
        Column("model", 0, least=min(names, 14)),
        Column("kind", 9, 2),
        Column("state", 12 if board.ledger.replicas else 10),
        *(Column(*column, right=True) for column in (*figures, ("loads", 5, 0), ("takes", 5, 1))),
    )
    table = Table(columns, width)
    picture = Picture([table.heading], title, "takes: the time of its last load")
    position = next((i for i, one in enumerate(listed) if one.terms.name == desk.model), None)
    for terms, state, moved, copies in (
        listed[i] for i in window_of(len(listed), position, height - 1)
    ):
        light, style = LIGHTS[state]
        said = "pinned" if terms.pinned and state == "loaded" else state
        known = bool(terms.size_bytes)
        line = table.row(
            words.harmless(terms.name),
            terms.kind if known or state != "failed" else "",
            Text(f"{light} {said}" + f" x{copies}" * (copies > 1), style),
            Text(words.size(terms.size_bytes) if known else "-", "dim" * (state != "loaded")),
            words.count(terms.kv_tokens) if known and terms.kv_tokens < NO_POOL else "-",
            *(
                words.count(own[terms.name]) if own[terms.name] else "-"
                for own in (running, waiting)
            ),
            str(moved.loads),
            words.seconds(moved.load_s if moved.loads else None),
        )
        picture.add_row(line, "model", terms.name, terms.name == desk.model, width)
    return picture


def model(desk: Desk, width: int, height: int) -> Picture:
    if (one := next((one for one in rows(desk) if one.terms.name == desk.model), None)) is None:
        keys = " l loads it, u unloads it, and p pins it." * desk.steers
        return Picture(paragraph(f"↑/↓ selects a model.{keys}", width, "dim"), "Selected")
    terms = one.terms
    if one.state == "failed":
        return Picture(paragraph(one.moved.why, width, "red"), words.harmless(terms.name))
    stay = "until it is crowded out"
    if terms.keep_alive_s is not None:
        stay += f", or has been idle for {words.seconds(terms.keep_alive_s)}"
    slots = f"up to {terms.slots}" if terms.auto_slots else terms.slots
    facts = (
        f"It {terms.kind}, on {slots} slots. It stays {'pinned' if terms.pinned else stay}."
        + f" Also known as {', '.join(terms.aliases)}." * bool(terms.aliases)
    )
    return Picture(paragraph(facts, width), words.harmless(terms.name))


def loads(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    began = board.ledger.header.started_at if board.ledger.header else 0.0
    moves: list[ModelMoved] = [move for move in board.moves if move.state != "loading"]
    lines = [
        Text.assemble(
            (words.time_of_day(began + move.t), "dim"),
            " ",
            words.harmless(describe(move, "", bool(board.ledger.replicas))[1]),
        )
        for move in moves[::-1][:height]
    ]
    return Picture(lines or [Text("None since this screen opened.", "dim")], "Loads and unloads")
