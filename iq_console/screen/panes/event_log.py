"""Events and llama.cpp's messages, a line each."""

from __future__ import annotations

from itertools import islice

from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.log_lines import describe_event
from iq_console.screen.state.ui_state import TENANT_FILTER, UiState
from iq_console.screen.widgets.pane_content import PaneContent, paragraph

_STYLES = {"error": "bold red", "warning": "yellow", "action": "bold cyan", "paused": "magenta"}


def log(ui: UiState, width: int, height: int) -> PaneContent:
    wanted = ui.filter.removeprefix(TENANT_FILTER).casefold()
    clustered = bool(ui.dashboard.request_log.replicas)
    events = reversed(ui.dashboard.logged_events)
    described = ((event.t, *describe_event(event, who, clustered)) for event, who in events)
    found = (entry for entry in described if wanted in f"{entry[1]} {entry[2]}".casefold())
    entries = list(islice(found, ui.log_back + height))
    ui.log_back = max(0, min(ui.log_back, len(entries) - height))
    lines: list[Text] = []
    began = ui.dashboard.request_log.header.started_at if ui.dashboard.request_log.header else 0.0
    for t, kind, text in reversed(entries[ui.log_back :]):
        lead = Text.assemble(
            (f"{formatting.time_of_day(began + t)} ", "dim"), (f"{kind:<10}", _STYLES.get(kind, ""))
        )
        for i, line in enumerate(paragraph(text[:1000], width - lead.cell_len)):
            lines.append(Text.assemble(" " * lead.cell_len if i else lead, line))
    return PaneContent(lines[-height:], "Log", f"{ui.log_back} newer below" * bool(ui.log_back))
