"""Events and llama.cpp's messages, a line each."""

from __future__ import annotations

from itertools import islice

from rich.text import Text

from iq_console.reports import words
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import Picture, paragraph
from scheduler.core import events as ev

_STYLES = {"error": "bold red", "warning": "yellow", "action": "bold cyan", "paused": "magenta"}


def describe(event: ev.AnyEvent) -> tuple[str, str]:
    """Its kind, and what happened."""
    match event:
        case ev.Arrived():
            sender = f"{event.tenant} ({event.service_class}, {event.origin})"
            return "arrived", f"#{event.id} from {sender} with {event.prompt_tokens} prompt tokens"
        case ev.Started():
            cached = f" with {event.cached_tokens} tokens cached" * bool(event.cached_tokens)
            if event.miss in ("evicted", "changed"):
                cached += (
                    f" ({event.miss}{f' at token {event.changed_at}' * (event.miss == 'changed')})"
                )
            return "resumed" if event.decoding else "started", f"#{event.id}{cached}"
        case ev.Paused():
            kept = "to host memory" if event.kept == "host" else f"to {event.kept}"
            return "paused", f"#{event.id} at token {event.generated} for {event.reason}, {kept}"
        case ev.Ended():
            return event.outcome, f"#{event.id} after {event.output_tokens} tokens ({event.reason})"
        case ev.Mark():
            return "caption" if event.kind == "caption" else "action", event.text
        case ev.Status():
            return "info" if event.ok else "error", f"{event.part}: {event.text}"
        case ev.Log():
            return event.level, event.text
    return "info", f"run {event.run} {'began' if isinstance(event, ev.RunStarted) else 'ended'}"


def log(desk: Desk, width: int, height: int) -> Picture:
    wanted = desk.filter.casefold()
    described = ((event.t, *describe(event)) for event in reversed(desk.board.log))
    found = (entry for entry in described if wanted in f"{entry[1]} {entry[2]}".casefold())
    entries = list(islice(found, desk.log_back + height))
    desk.log_back = max(0, min(desk.log_back, len(entries) - height))
    lines: list[Text] = []
    for t, kind, text in reversed(entries[desk.log_back :]):
        lead = Text.assemble(
            (f"{words.clock(t):>8} ", "dim"), (f"{kind:<10}", _STYLES.get(kind, ""))
        )
        for i, line in enumerate(paragraph(text[:1000], width - lead.cell_len)):
            lines.append(Text.assemble(" " * lead.cell_len if i else lead, line))
    return Picture(lines[-height:], "Log", f"{desk.log_back} newer below" * bool(desk.log_back))
