"""Draws the Models view: which models are loaded, their queues, and recent loads and unloads."""

from __future__ import annotations

from collections import Counter

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.screen.panes.event_log import draw_events
from iq_console.screen.panes.replicas import limit_label
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.model_status import ModelStatus
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.model_labels import model_symbol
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
from scheduler.core.settings import NO_KV_CACHE


def listed_models(ui: UiState) -> list[ModelStatus]:
    wanted = ui.filter.casefold()
    return [model for model in ui.dashboard.models() if wanted in model.name.casefold()]


def selected_model(ui: UiState) -> ModelStatus | None:
    """Returns the selected model, unless the filter hides it."""
    return next((model for model in listed_models(ui) if model.name == ui.selected_model), None)


def table_rows(ui: UiState) -> RowDemand:
    return RowDemand.for_table(1 + max(1, len(listed_models(ui))), minimum=3, preferred=10)


def draw_table(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws a row for each model: its state, memory, request counts and number of loads."""
    dashboard = ui.dashboard
    models = listed_models(ui)
    title = f"Models: {_memory_summary(dashboard)}  {dashboard.source_label}"
    if not models:
        return PaneContent(paragraph("No model matches.", width, "dim"), title)
    longest_name = max(len(model.name) for model in models)
    upstreams = dashboard.request_log.upstreams
    columns = (
        Column("model", FILL, min_width=min(longest_name, 14)),
        Column("kind", 9, drop_order=2),
        Column("state", 13 if upstreams else 12 if dashboard.request_log.replicas else 10),
        number_column("memory", 9),
        number_column("KV", 5, drop_order=3),
        number_column("run", 3),
        number_column("queue", 5),
        number_column("loads", 5),
        number_column("took", 5, drop_order=1),
    )
    table = Table(columns, width)
    content = PaneContent([table.heading], title, "KV: cache size in tokens  took: its last load")
    running = Counter(record.arrival.model for record in dashboard.running())
    waiting = Counter(record.arrival.model for record in dashboard.queue())
    selected = index_of(ui.selected_model, (model.name for model in models))
    for index in visible_rows(len(models), selected, height - 1):
        model = models[index]
        line = _model_row(table, model, running[model.name], waiting[model.name])
        content.add_selectable_row(line, width, "model", model.name, ui.selected_model)
    return content


def _memory_summary(dashboard: DashboardState) -> str:
    """Says how many models are in memory, against the limits on their number and size."""
    header = dashboard.request_log.header
    if header is None:
        return ""
    in_memory = [model for model in dashboard.models() if model.takes_memory]
    budget_bytes = header.settings.room_bytes
    summary = f"{len(in_memory)} loaded"
    forwarded = len(dashboard.models()) - len(dashboard.local_models())
    if dashboard.request_log.has_only_upstreams:
        return f"{forwarded} on upstreams"
    if forwarded:
        summary = f"{forwarded} on upstreams, {summary}"
    if dashboard.request_log.is_cluster:
        if budget_bytes:
            summary += f", {fmt.byte_size(budget_bytes)} on each replica"
        return summary
    if header.settings.max_loaded:
        summary += f" of at most {header.settings.max_loaded}"
    if budget_bytes:
        used_bytes = sum(model.settings.size_bytes for model in in_memory)
        summary += f", {fmt.byte_size(used_bytes)} of {fmt.byte_size(budget_bytes)}"
    return summary


def _model_row(table: Table, model: ModelStatus, running: int, waiting: int) -> Text:
    settings = model.settings
    loaded = model.state == "loaded"
    size_known = bool(settings.size_bytes)  # It is zero until the model's file has been read.
    symbol = model_symbol(model)
    state = f"{symbol.char} {'pinned' if loaded and settings.pinned else model.state}"
    if settings.upstreams and model.state != "failed":
        state = f"{symbol.char} {'down' if model.is_down else 'upstream'}"
    if model.loaded_copies > 1:
        state += f" x{model.loaded_copies}"
    has_kv_cache = size_known and settings.kv_tokens < NO_KV_CACHE
    loads = 0 if settings.upstreams else model.last_event.loads
    return table.row(
        fmt.sanitize(model.name),
        settings.kind if size_known or model.state != "failed" else "",
        Text(state, symbol.style),
        Text(fmt.byte_size(settings.size_bytes) if size_known else "-", "" if loaded else "dim"),
        fmt.short_count(settings.kv_tokens) if has_kv_cache else "-",
        fmt.short_count(running) if running else "-",
        fmt.short_count(waiting) if waiting else "-",
        "-" if settings.upstreams else str(loads),
        fmt.seconds(model.last_event.load_s if loads else None),
    )


def selected_rows(ui: UiState) -> RowDemand:
    model = selected_model(ui)
    if model is not None and model.state == "failed":
        return RowDemand(2, 7, 7)  # The cause of a failure may be long.
    return RowDemand.exactly(2)


def draw_selected(ui: UiState, width: int, height: int) -> PaneContent:
    """Describes the selected model's batch size and keep-alive, or why it failed to load."""
    model = selected_model(ui)
    if model is None:
        hint = "↑/↓ selects a model."
        if ui.can_control_server and ui.dashboard.local_models():
            hint += " l loads it, u unloads it, and p pins it."
        return PaneContent(paragraph(hint, width, "dim"), "Selected")
    title = fmt.sanitize(model.name)
    if model.state == "failed":
        return PaneContent(paragraph(model.last_event.why, width, "red"), title)
    settings = model.settings
    text = f"It {settings.kind}, with {fmt.slots(settings.slots, settings.auto_slots)}. "
    if settings.upstreams:
        gauges = ui.dashboard.upstream_readings.of_model(model.name)
        places = (
            f"{name}, with {limit_label(gauges[name])}" if name in gauges else name
            for name in settings.upstreams
        )
        text = f"It {settings.kind} on {'; and on '.join(places)}."
    elif settings.pinned:
        text += "It is pinned, so it stays loaded."
    elif settings.keep_alive_s is None:
        text += "It stays loaded until another model needs its memory."
    else:
        text += (
            "It stays loaded until another model needs its memory, or it has been idle for "
            f"{fmt.seconds(settings.keep_alive_s)}."
        )
    if settings.aliases:
        text += f" Aliases: {', '.join(settings.aliases)}."
    return PaneContent(paragraph(text, width), title)


def draw_history(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the latest loads, unloads and failures of models, newest first."""
    events = (event for event in reversed(ui.dashboard.model_events) if event.state != "loading")
    return draw_events(ui, events, "Loads and unloads", height)
