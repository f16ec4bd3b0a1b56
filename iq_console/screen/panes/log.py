"""Events and llama.cpp's messages, a line each."""

from __future__ import annotations

from itertools import islice

from rich.text import Text

from iq_console.reports import words
from iq_console.reports.journal import describe
from iq_console.screen.desk import TENANT_FILTER, Desk
from iq_console.screen.drawing import Picture, paragraph

_STYLES = {"error": "bold red", "warning": "yellow", "action": "bold cyan", "paused": "magenta"}


def log(desk: Desk, width: int, height: int) -> Picture:
    wanted = desk.filter.removeprefix(TENANT_FILTER).casefold()
    clustered, events = bool(desk.board.ledger.replicas), reversed(desk.board.log)
    described = ((event.t, *describe(event, who, clustered)) for event, who in events)
    found = (entry for entry in described if wanted in f"{entry[1]} {entry[2]}".casefold())
    entries = list(islice(found, desk.log_back + height))
    desk.log_back = max(0, min(desk.log_back, len(entries) - height))
    lines: list[Text] = []
    began = desk.board.ledger.header.started_at if desk.board.ledger.header else 0.0
    for t, kind, text in reversed(entries[desk.log_back :]):
        lead = Text.assemble(
            (f"{words.time_of_day(began + t)} ", "dim"), (f"{kind:<10}", _STYLES.get(kind, ""))
        )
        for i, line in enumerate(paragraph(text[:1000], width - lead.cell_len)):
            lines.append(Text.assemble(" " * lead.cell_len if i else lead, line))
    return Picture(lines[-height:], "Log", f"{desk.log_back} newer below" * bool(desk.log_back))
