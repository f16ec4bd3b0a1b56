"""The replicas of a cluster: where each is, what it runs, and what has become of them."""

from __future__ import annotations

from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.log_lines import describe_event
from iq_console.screen.state.dashboard import DashboardState, sender_name
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import (
    Column,
    PaneContent,
    RowDemand,
    Table,
    paragraph,
    window_of,
)
from scheduler.core.events import ReplicaChanged, ReplicaState, RequestRecord
from scheduler.telemetry.stats.bottleneck_diagnosis import tokens_per_s

# A light, its style, and what it means.
_DUTIES: dict[ReplicaState, tuple[str, str, str]] = {
    "serving": ("●", "green", "It takes requests."),
    "draining": ("▶", "yellow", "It finishes what it runs, and then frees its GPU."),
    "loading": ("▶", "yellow", "It is fetching or loading its model."),
    "waiting": ("○", "yellow", "It starts as soon as the cluster has a GPU or cores for it."),
    "drained": ("○", "dim", "It holds nothing, until it is put back to work."),
    "lost": ("!", "bold red", "It restarts, unless lost thrice in ten minutes: then s does it."),
}


def rows(ui: UiState) -> list[ReplicaChanged]:
    every = ui.dashboard.request_log.replicas.values()
    wanted = ui.filter.casefold()
    return [r for r in every if wanted in f"{r.replica} {r.state} {r.box} {r.device}".casefold()]


def replicas_need(ui: UiState) -> RowDemand:
    count = 1 + max(1, len(rows(ui)))
    return RowDemand(min(count, 3), min(count, 10), count)


def _running(dashboard: DashboardState, name: str) -> list[RequestRecord]:
    return [record for record in dashboard.running() if record.replicas[-1:] == (name,)]


def _loaded(dashboard: DashboardState, name: str) -> list[str]:
    moves = dashboard.request_log.models.values()
    return [move.model for move in moves if move.replica == name and move.state == "loaded"]


def replicas(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    listed = rows(ui)
    every = dashboard.request_log.replicas.values()
    title = f"Replicas: {sum(one.is_working for one in every)} of {len(every)} work  {dashboard.source_label}"
    if not listed:
        why = "No replica matches." if every else "This run is one process, with no cluster."
        return PaneContent(paragraph(why, width, "dim"), title)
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
    table = Table(columns, width)
    lately = dashboard.recent_samples()
    picture = PaneContent([table.heading], title, "tok/s: while it is busy")
    position = next((i for i, one in enumerate(listed) if one.replica == ui.selected_replica), None)
    for one in (listed[i] for i in window_of(len(listed), position, height - 1)):
        name, (light, style, _) = one.replica, _DUTIES[one.state]
        own = dashboard.replica_gauges.get(name) if one.is_working else None
        line = table.row(
            formatting.sanitize(name),
            Text(f"{light} {one.state}", style),
            formatting.sanitize(one.box) if one.state != "waiting" else "",
            formatting.sanitize(one.device).removeprefix("NVIDIA ") * one.is_working,
            str(len(_running(dashboard, name))) if one.is_working else "-",
            formatting.percent(own.kv_running / own.kv_tokens) if own and own.kv_tokens else "-",
            f"{tokens_per_s(lately.get(name, ())):.0f}" if one.is_working else "-",
            formatting.byte_size(own.gpu[0]) if own and own.gpu else "-",
            formatting.sanitize(", ".join(_loaded(dashboard, name))),
        )
        picture.add_row(line, "replica", name, name == ui.selected_replica, width)
    return picture


def replica(ui: UiState, width: int, height: int) -> PaneContent:
    if (one := ui.dashboard.request_log.replicas.get(ui.selected_replica or "")) is None:
        keys = " d drains it, s puts it back to work, and n adds one." * ui.controls_server
        return PaneContent(paragraph(f"↑/↓ selects a replica.{keys}", width, "dim"), "Selected")
    text = f"It stopped: {one.why.rstrip('.')}. " * bool(one.why) + _DUTIES[one.state][2]
    if running := _running(ui.dashboard, one.replica):
        text += f" Running: {', '.join(f'#{r.arrival.id} {sender_name(r)}' for r in running)}."
    title = f"Replica {formatting.sanitize(one.replica)}"
    return PaneContent(paragraph(text, width, "red" * bool(one.why))[:height], title)


def changes(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    began = dashboard.request_log.header.started_at if dashboard.request_log.header else 0.0
    lines = [
        Text.assemble(
            (formatting.time_of_day(began + one.t), "dim"),
            " ",
            formatting.sanitize(describe_event(one)[1]),
        )
        for one in list(dashboard.replica_events)[::-1][:height]
    ]
    return PaneContent(lines or [Text("None since this screen opened.", "dim")], "Changes")
