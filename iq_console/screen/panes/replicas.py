"""Draws the Replicas view: each replica's or upstream's state and load, and recent changes."""

from __future__ import annotations

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.reason_code_text import LIMIT_SOURCES, replica_state, server_name
from iq_console.screen.panes.event_log import draw_events
from iq_console.screen.state.dashboard import DashboardState, sender_name
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import Symbol
from iq_console.screen.widgets.pane_interface import PaneContent, RowDemand
from iq_console.screen.widgets.table import (
    FILL,
    Column,
    Table,
    index_of,
    number_column,
    visible_rows,
)
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import ReplicaChanged, ReplicaState, RequestRecord, UpstreamGauges
from scheduler.telemetry.stats.bottleneck_diagnosis import tokens_per_s

_STATE_SYMBOLS: dict[ReplicaState, Symbol] = {
    "serving": Symbol("●", "green"),
    "draining": Symbol("▶", "yellow"),
    "loading": Symbol("▶", "yellow"),
    "waiting": Symbol("○", "yellow"),
    "drained": Symbol("○", "dim"),
    "lost": Symbol("!", "bold red"),
}
_STATE_EXPLANATIONS: dict[ReplicaState, str] = {
    "serving": "It takes requests.",
    "draining": "It finishes its running requests, and then frees its GPU.",
    "loading": "It is fetching or loading its model.",
    "waiting": "It starts as soon as the cluster has a GPU or cores for it.",
    "drained": "It uses no GPU or memory until it is started again.",
    "lost": "It restarts by itself. After three losses in ten minutes, press s to start it.",
}
_UPSTREAM_EXPLANATIONS: dict[ReplicaState, str] = {
    "draining": "It finishes its running requests, and is sent no more.",
    "loading": "It is asked again until it is ready.",
    "lost": "It is asked again until it answers.",
}
_UNKNOWN_SOURCE = ("limit", "which is its limit")  # A newer release's recording may have others.


def limit_label(gauges: UpstreamGauges | None) -> str:
    """Gives an upstream's limit with where it comes from, as in "4 slots (measured)"."""
    if gauges is None:
        return ""
    label, _ = LIMIT_SOURCES.get(gauges.slots_from, _UNKNOWN_SOURCE)
    return f"{fmt.slots(gauges.slots, auto=False)} ({label})"


def _device(replica: ReplicaChanged) -> str:
    if replica.upstream:
        return server_name(replica, with_version=True)
    return replica.device.removeprefix("NVIDIA ") if replica.is_working else ""


def listed_replicas(ui: UiState) -> list[ReplicaChanged]:
    """Returns the latest state of each replica that matches the operator's filter."""
    wanted = ui.filter.casefold()

    def searchable_text(one: ReplicaChanged) -> str:
        return f"{one.replica} {replica_state(one)} {one.box} {one.device or _device(one)}"

    replicas = ui.dashboard.request_log.replicas.values()
    return [replica for replica in replicas if wanted in searchable_text(replica).casefold()]


def _running_on(dashboard: DashboardState, name: str) -> list[RequestRecord]:
    return [record for record in dashboard.running() if record.replicas[-1:] == (name,)]


def _models_loaded_on(dashboard: DashboardState, name: str) -> list[str]:
    events = dashboard.request_log.models.values()
    return [event.model for event in events if event.replica == name and event.state == "loaded"]


def table_rows(ui: UiState) -> RowDemand:
    return RowDemand.for_table(1 + max(1, len(listed_replicas(ui))), minimum=3, preferred=10)


def draw_table(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws a row for each replica, with its state, its hardware, its load and its models."""
    dashboard = ui.dashboard
    all_replicas = dashboard.request_log.replicas.values()
    up = sum(1 for replica in all_replicas if replica.is_working)
    title = f"Replicas: {up} of {len(all_replicas)} up  {dashboard.source_label}"
    replicas = listed_replicas(ui)
    if not replicas:
        why = "No replica matches." if all_replicas else "This run is one process, with no cluster."
        return PaneContent(paragraph(why, width, "dim"), title)
    node_width = max(len("node"), *(len(replica.box) for replica in replicas))
    device_width = max(len("device"), *(len(one.device or _device(one)) for one in replicas))
    name_width = max(2, *(len(replica.replica) for replica in replicas))
    has_upstreams = any(replica.upstream for replica in replicas)
    has_others = not all(replica.upstream for replica in replicas)
    columns = (
        Column("replica", min(name_width, 28)) if has_upstreams else number_column("#", 2),
        Column("state", 10),
        Column(
            "node",
            min(node_width, 15),
            drop_order=1,
            shown=any(one.box for one in replicas) or not has_upstreams,
        ),
        Column("device" if has_others else "server", min(device_width, 22), drop_order=3),
        number_column("run", 3),
        Column("slots", 5, align_right=True, shown=has_upstreams),
        number_column("KV", 4),
        number_column("tok/s", 5),
        Column("GPU", 9, drop_order=4, align_right=True, shown=has_others),
        Column("models", FILL, drop_order=4 if has_upstreams else 2),
    )
    table = Table(columns, width)
    content = PaneContent([table.heading], title, "tok/s: while it is busy")
    samples = dashboard.recent_samples()
    selected = index_of(ui.selected_replica, (replica.replica for replica in replicas))
    for index in visible_rows(len(replicas), selected, height - 1):
        replica = replicas[index]
        name = replica.replica
        symbol = _STATE_SYMBOLS[replica.state]
        working = replica.is_working
        gauges = dashboard.replica_gauges.get(name) if working else None
        kv_used = gauges.kv_running / gauges.kv_tokens if gauges and gauges.kv_tokens else None
        told = dashboard.upstream_readings.latest(name)
        line = table.row(
            fmt.sanitize(name),
            Text(f"{symbol.char} {replica_state(replica)}", symbol.style),
            "" if replica.state == "waiting" else fmt.sanitize(replica.box),
            fmt.sanitize(_device(replica)),
            str(len(_running_on(dashboard, name))) if working else "-",
            str(told.slots) if told else "-",
            fmt.percent(told.kv_used if told else kv_used),
            f"{tokens_per_s(samples.get(name, ())):.0f}" if working else "-",
            fmt.byte_size(gauges.gpu[0]) if gauges and gauges.gpu else "-",
            fmt.sanitize(", ".join(_models_loaded_on(dashboard, name))),
        )
        content.add_selectable_row(line, width, "replica", name, ui.selected_replica)
    return content


def draw_selected(ui: UiState, width: int, height: int) -> PaneContent:
    """Explains the selected replica's state, and lists the requests that it is running."""
    replica = ui.dashboard.request_log.replicas.get(ui.selected_replica or "")
    if replica is None:
        hint = "↑/↓ selects a replica."
        if ui.can_control_server and ui.dashboard.request_log.is_cluster:
            hint += " d drains it, s starts it again, and n adds one."
        return PaneContent(paragraph(hint, width, "dim"), "Selected")
    text = _STATE_EXPLANATIONS[replica.state]
    if replica.upstream:
        text = _upstream_sentences(replica, ui.dashboard.upstream_readings.latest(replica.replica))
    elif replica.why:
        text = f"It stopped: {replica.why.rstrip('.')}. {text}"
    running = _running_on(ui.dashboard, replica.replica)
    if running:
        text += f" Running: {', '.join(f'#{r.arrival.id} {sender_name(r)}' for r in running)}."
    lines = paragraph(text, width, "red" if replica.why else "")
    return PaneContent(lines[:height], f"Replica {fmt.sanitize(replica.replica)}")


def _upstream_sentences(replica: ReplicaChanged, gauges: UpstreamGauges | None) -> str:
    """Says why an upstream takes no requests, or else its limit and what it tells of its load."""
    text = _UPSTREAM_EXPLANATIONS.get(replica.state, _STATE_EXPLANATIONS[replica.state])
    if replica.why:
        return f"It {replica.why.rstrip('.')}. {text}"
    if gauges is None:
        return text
    _, source = LIMIT_SOURCES.get(gauges.slots_from, _UNKNOWN_SOURCE)
    text += f" It has {fmt.slots(gauges.slots, auto=False)}, {source}."
    counts = {"running": gauges.running, "waiting": gauges.waiting}
    told = [f"{count} {state}" for state, count in counts.items() if count is not None]
    return f"{text} It reports {' and '.join(told)}, from all its clients." if told else text


def draw_history(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the latest changes in the replicas' states, newest first."""
    return draw_events(ui, reversed(ui.dashboard.replica_events), "Changes", height)
