"""The models: which are in memory, who waits for each, and what loading has cost."""

from __future__ import annotations

from collections import Counter

from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.log_lines import describe_event
from iq_console.screen.state.model_status import MODEL_INDICATORS, ModelStatus
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import (
    Column,
    PaneContent,
    RowDemand,
    Table,
    paragraph,
    window_of,
)
from scheduler.core.events import ModelMoved
from scheduler.core.settings import NO_KV_CACHE


def rows(ui: UiState) -> list[ModelStatus]:
    wanted = ui.filter.casefold()
    return [one for one in ui.dashboard.models() if wanted in one.terms.name.casefold()]


def models_need(ui: UiState) -> RowDemand:
    count = 1 + max(1, len(rows(ui)))
    return RowDemand(min(count, 3), min(count, 10), count)


def model_need(ui: UiState) -> RowDemand:
    """The cause of a failure may be long."""
    failed = any(one.state == "failed" and one.terms.name == ui.selected_model for one in rows(ui))
    return RowDemand(2, 7, 7) if failed else RowDemand(2, 2, 2)


def _room(ui: UiState) -> str:
    if (header := ui.dashboard.request_log.header) is None:
        return ""
    held = [one.terms for one in ui.dashboard.models() if one.state in ("loaded", "loading")]
    room = header.settings.room_bytes
    most = header.settings.max_loaded
    if ui.dashboard.request_log.replicas:
        return f"{len(held)} loaded" + (
            f", {formatting.byte_size(room)} on each replica" if room else ""
        )
    count = f"{len(held)} loaded" + f" of at most {most}" * bool(most)
    taken = formatting.byte_size(sum(terms.size_bytes for terms in held))
    return f"{count}, {taken} of {formatting.byte_size(room)}" if room else count


def models(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    listed = rows(ui)
    title = f"Models: {_room(ui)}  {dashboard.source_label}"
    if not listed:
        return PaneContent(paragraph("No model matches.", width, "dim"), title)
    running, waiting = (
        Counter(r.arrival.model for r in own) for own in (dashboard.running(), dashboard.queue())
    )
    names = max(len(one.terms.name) for one in listed)
    figures = (("memory", 9, 0), ("pool", 5, 3), ("run", 3, 0), ("queue", 5, 0))
    columns = (
        Column("model", 0, least=min(names, 14)),
        Column("kind", 9, 2),
        Column("state", 12 if dashboard.request_log.replicas else 10),
        *(Column(*column, right=True) for column in (*figures, ("loads", 5, 0), ("takes", 5, 1))),
    )
    table = Table(columns, width)
    picture = PaneContent([table.heading], title, "takes: the time of its last load")
    position = next(
        (i for i, one in enumerate(listed) if one.terms.name == ui.selected_model), None
    )
    for terms, state, moved, copies in (
        listed[i] for i in window_of(len(listed), position, height - 1)
    ):
        light, style = MODEL_INDICATORS[state]
        said = "pinned" if terms.pinned and state == "loaded" else state
        known = bool(terms.size_bytes)
        line = table.row(
            formatting.sanitize(terms.name),
            terms.kind if known or state != "failed" else "",
            Text(f"{light} {said}" + f" x{copies}" * (copies > 1), style),
            Text(
                formatting.byte_size(terms.size_bytes) if known else "-",
                "dim" * (state != "loaded"),
            ),
            formatting.short_count(terms.kv_tokens)
            if known and terms.kv_tokens < NO_KV_CACHE
            else "-",
            *(
                formatting.short_count(own[terms.name]) if own[terms.name] else "-"
                for own in (running, waiting)
            ),
            str(moved.loads),
            formatting.seconds(moved.load_s if moved.loads else None),
        )
        picture.add_row(line, "model", terms.name, terms.name == ui.selected_model, width)
    return picture


def model(ui: UiState, width: int, height: int) -> PaneContent:
    if (
        one := next((one for one in rows(ui) if one.terms.name == ui.selected_model), None)
    ) is None:
        keys = " l loads it, u unloads it, and p pins it." * ui.controls_server
        return PaneContent(paragraph(f"↑/↓ selects a model.{keys}", width, "dim"), "Selected")
    terms = one.terms
    if one.state == "failed":
        return PaneContent(
            paragraph(one.last_event.why, width, "red"), formatting.sanitize(terms.name)
        )
    stay = "until it is crowded out"
    if terms.keep_alive_s is not None:
        stay += f", or has been idle for {formatting.seconds(terms.keep_alive_s)}"
    slots = f"up to {terms.slots}" if terms.auto_slots else terms.slots
    facts = (
        f"It {terms.kind}, on {slots} slots. It stays {'pinned' if terms.pinned else stay}."
        + f" Also known as {', '.join(terms.aliases)}." * bool(terms.aliases)
    )
    return PaneContent(paragraph(facts, width), formatting.sanitize(terms.name))


def loads(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    began = dashboard.request_log.header.started_at if dashboard.request_log.header else 0.0
    moves: list[ModelMoved] = [move for move in dashboard.model_events if move.state != "loading"]
    lines = [
        Text.assemble(
            (formatting.time_of_day(began + move.t), "dim"),
            " ",
            formatting.sanitize(describe_event(move, "", bool(dashboard.request_log.replicas))[1]),
        )
        for move in moves[::-1][:height]
    ]
    return PaneContent(
        lines or [Text("None since this screen opened.", "dim")], "Loads and unloads"
    )
