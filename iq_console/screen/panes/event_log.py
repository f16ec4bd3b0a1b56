"""Draws the Log view: the server's events and llama.cpp's messages, newest at the bottom."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.log_lines import describe_event
from iq_console.screen.state.ui_state import TENANT_FILTER, UiState
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import AnyEvent

_STYLE_BY_KIND = {
    "error": "bold red",
    "warning": "yellow",
    "action": "bold cyan",
    "paused": "magenta",
}


def draw_log(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws the log entries that match the operator's filter, newest at the bottom.

    It also clamps `ui.log_scroll`, so that the view cannot scroll past the oldest entry.
    """
    dashboard = ui.dashboard
    wanted = ui.filter.removeprefix(TENANT_FILTER).casefold()
    on_cluster = bool(dashboard.request_log.replicas)
    upstreams = dashboard.request_log.upstreams
    newest_first = (
        (event.t, *describe_event(event, tenant, on_cluster, upstreams))
        for event, tenant in reversed(dashboard.logged_events)
    )
    matching = (
        (t, kind, text) for t, kind, text in newest_first if wanted in f"{kind} {text}".casefold()
    )
    entries = list(islice(matching, ui.log_scroll + height))
    ui.log_scroll = max(0, min(ui.log_scroll, len(entries) - height))

    lines: list[Text] = []
    for t, kind, text in reversed(entries[ui.log_scroll :]):
        prefix = Text.assemble(
            (f"{fmt.time_of_day(dashboard.unix_time(t))} ", "dim"),
            (f"{kind:<10}", _STYLE_BY_KIND.get(kind, "")),
        )
        indent = " " * prefix.cell_len
        for number, line in enumerate(paragraph(text[:1000], width - prefix.cell_len)):
            lines.append(Text.assemble(prefix if number == 0 else indent, line))
    footnote = f"{ui.log_scroll} newer below" if ui.log_scroll else ""
    return PaneContent(lines[-height:], "Log", footnote)


def draw_events(ui: UiState, events: Iterable[AnyEvent], title: str, height: int) -> PaneContent:
    """Draws a small log pane, with one line for each of the first events that fit."""
    dashboard = ui.dashboard
    on_cluster = bool(dashboard.request_log.replicas)
    lines = []
    for event in islice(events, height):
        _, text = describe_event(event, "", on_cluster, dashboard.request_log.upstreams)
        time = fmt.time_of_day(dashboard.unix_time(event.t))
        lines.append(Text.assemble((time, "dim"), " ", fmt.sanitize(text)))
    return PaneContent(lines or [Text("None since this screen opened.", "dim")], title)
