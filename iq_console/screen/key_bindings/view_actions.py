"""Handles the keys that change only what is shown: the view, selection, sort, filter and zoom.

Where a handler takes a `direction`, 1 is forward or down, and -1 is back or up.
"""

from __future__ import annotations

from typing import TypeVar

from iq_console.screen.dialogs import Form, RequestDialog
from iq_console.screen.key_bindings.action_types import ActionContext
from iq_console.screen.panes import (
    models,
    predictor_accuracy,
    prefix_cache,
    replicas,
    request_lists,
    tenant_shares,
    timeline,
)
from iq_console.screen.panes.capacity import LAB_PARAMETERS
from iq_console.screen.state.ui_state import TENANT_FILTER, SortChoice, UiState
from scheduler.core.events import RequestRecord
from scheduler.policies import LIVE

RowKey = TypeVar("RowKey")
_MIN_TIMELINE_SPAN_S = 0.5
_MAX_TIMELINE_SPAN_S = 86400.0


def switch_view(app: ActionContext, direction: int) -> None:
    views = app.ui.views
    app.ui.view = views[(views.index(app.ui.view) + direction) % len(views)]


# Selecting, sorting and filtering


def move_selection(app: ActionContext, rows: int) -> None:
    """Moves the current view's selection down by some rows, or scrolls the log."""
    ui = app.ui
    match ui.view:
        case "log":
            ui.log_scroll = min(len(ui.dashboard.logged_events), max(0, ui.log_scroll - rows))
        case "models":
            names = [model.name for model in models.listed_models(ui)]
            ui.selected_model = _row_after_move(names, ui.selected_model, rows)
        case "replicas":
            names = [replica.replica for replica in replicas.listed_replicas(ui)]
            ui.selected_replica = _row_after_move(names, ui.selected_replica, rows)
        case "people":
            names = [tenant.name for tenant in tenant_shares.listed_tenants(ui)]
            ui.selected_tenant = _row_after_move(names, ui.selected_tenant, rows)
        case _:
            ids = [record.arrival.id for record in _selectable_requests(ui)]
            ui.selected_request = _row_after_move(ids, ui.selected_request, rows)


def _selectable_requests(ui: UiState) -> list[RequestRecord]:
    match ui.view:
        case "timeline":
            return timeline.listed_requests(ui)
        case "predictor":
            return predictor_accuracy.listed_underestimates(ui)
        case "cache":
            return prefix_cache.listed_misses(ui)
        case _:
            return [*request_lists.listed_queue(ui), *request_lists.listed_running(ui)]


def _row_after_move(keys: list[RowKey], selected: RowKey | None, rows: int) -> RowKey | None:
    """Returns the id of the table row that is `rows` below the selected one, stopping at the ends.

    With no row selected, Down picks the first and Up the last.
    """
    if not keys:
        return selected
    if selected is not None and selected in keys:
        start = keys.index(selected)
    elif rows == -1:
        start = len(keys)
    else:
        start = -1
    return keys[min(len(keys) - 1, max(0, start + rows))]


def open_request(app: ActionContext) -> None:
    """Opens the dialog of the selected request, or of the first one if none is selected."""
    if app.ui.dashboard.find_request(app.ui.selected_request) is None:
        move_selection(app, rows=1)
    if app.ui.selected_request is not None:
        app.dialog = RequestDialog(app.run_key)


def show_tenant_requests(app: ActionContext) -> None:
    if app.ui.selected_tenant is not None:
        app.ui.view = "live"
        app.ui.filter = TENANT_FILTER + app.ui.selected_tenant


def sort_by_next_column(app: ActionContext) -> None:
    _set_sort(app.ui, SortChoice(app.ui.sort_choice.key_number + 1))


def reverse_sort(app: ActionContext) -> None:
    choice = app.ui.sort_choice
    _set_sort(app.ui, choice._replace(reverse=not choice.reverse))


def _set_sort(ui: UiState, choice: SortChoice) -> None:
    ui.sorts[ui.view] = choice
    ui.tenant_rows = {}  # The People view sorts again, even while a row is selected.


def open_filter_form(app: ActionContext) -> None:
    def submit(text: str) -> None:
        app.ui.filter = text

    fields = {"Show only the rows that contain this text (empty shows all)": app.ui.filter}
    app.dialog = Form("Filter", fields, submit)


def clear_filter_and_selection(app: ActionContext) -> None:
    ui = app.ui
    ui.filter = ""
    ui.selected_request = ui.selected_tenant = ui.selected_model = ui.selected_replica = None
    ui.compared_policy = None


# The what-if


def compare_policy(app: ActionContext, policy: str) -> None:
    app.ui.compared_policy = policy


def compare_next_policy(app: ActionContext) -> None:
    cycle = [None, *LIVE]
    app.ui.compared_policy = cycle[(cycle.index(app.ui.compared_policy) + 1) % len(cycle)]


# The Timeline view


def pan_timeline(app: ActionContext, direction: int) -> None:
    """Scrolls the Timeline view back (-1) or forward (1) in time, by a quarter of its width.

    A view that is scrolled up to the present goes back to following the current time.
    """
    ui = app.ui
    start_s, end_s = timeline.time_range(ui)
    ui.timeline_span_s = end_s - start_s
    end_s = max(1.0, end_s + direction * ui.timeline_span_s / 4)
    ui.timeline_end_s = end_s if end_s < ui.dashboard.now else None


def scale_timeline_span(app: ActionContext, factor: float) -> None:
    start_s, end_s = timeline.time_range(app.ui)
    span_s = (end_s - start_s) * factor
    app.ui.timeline_span_s = min(_MAX_TIMELINE_SPAN_S, max(_MIN_TIMELINE_SPAN_S, span_s))


def fit_timeline(app: ActionContext) -> None:
    app.ui.timeline_span_s = app.ui.timeline_end_s = None


def toggle_side_by_side(app: ActionContext) -> None:
    app.ui.timeline_side_by_side = not app.ui.timeline_side_by_side


# The Capacity view's queue lab


def select_lab_parameter(app: ActionContext, direction: int) -> None:
    app.ui.lab_parameter = (app.ui.lab_parameter + direction) % len(LAB_PARAMETERS)


def adjust_lab_parameter(app: ActionContext, steps: int) -> None:
    parameter = LAB_PARAMETERS[app.ui.lab_parameter]
    value = getattr(app.ui.lab, parameter.field) + steps * parameter.step
    setattr(app.ui.lab, parameter.field, min(parameter.maximum, max(parameter.minimum, value)))


def toggle_lab(app: ActionContext) -> None:
    app.ui.lab_playing = not app.ui.lab_playing


def step_lab(app: ActionContext) -> None:
    app.ui.lab_playing = False
    app.ui.lab.step()


def reset_lab(app: ActionContext) -> None:
    app.ui.lab_playing = False
    app.ui.lab = app.ui.lab.reset()
