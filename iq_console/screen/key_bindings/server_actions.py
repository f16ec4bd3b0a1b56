"""Handles the keys that control a live server's policy, requests, tenants, models and replicas.

An action on a selected row does nothing while the filter hides that row. An action that is hard to
undo asks first, and its question names the target.
"""

from __future__ import annotations

from functools import partial

from iq_console.screen.dialogs import Choice, Menu
from iq_console.screen.key_bindings.action_types import ActionContext
from iq_console.screen.panes import models, replicas, tenant_shares
from iq_console.screen.state.dashboard import DashboardState, sender_name
from iq_console.screen.state.model_status import ModelStatus
from iq_console.screen.state.tenant_usage import TenantUsage, api_key_name
from iq_console.screen.state.ui_state import UiState
from iq_console.server import operator_command_types as cmd
from scheduler.core.events import RequestRecord
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from scheduler.telemetry.request_log import is_waiting

# A client counts as active this long after its last request, since it may be between two turns.
_CLIENT_ACTIVE_S = 10.0


def _confirm_and_send(app: ActionContext, command: cmd.Command, title: str, question: str) -> None:
    """Opens a yes-or-no dialog, and sends a command to the server if the operator says yes.

    The command is already built, so its target stays the same even if the selection moves.
    """
    app.dialog = Menu.confirm(title, question, partial(app.send, command))


def _send_with_notice(app: ActionContext, command: cmd.Command, notice: str) -> None:
    app.send(command)
    app.ui.show_notice(notice)


def confirm_if_clients_active(
    app: ActionContext, command: cmd.Command, title: str, question: str
) -> None:
    """Sends a command that would delay API clients, asking first if any are being served."""
    records, _ = app.ui.dashboard.recent_activity(_CLIENT_ACTIVE_S)
    clients = sorted({r.arrival.tenant for r in records if r.arrival.origin == "api"})
    if not clients:
        app.send(command)
        return
    names = ", ".join(clients[:4])
    if len(clients) > 4:
        names += f" and {len(clients) - 4} more"
    warning = f"Clients are being served ({names}), and would wait longer."
    _confirm_and_send(app, command, title, f"{warning} {question}")


def _ask_for_selection(ui: UiState, what: str) -> None:
    ui.show_notice(f"Select {what} first, with the arrow keys or the mouse.")


# The whole server


def switch_policy(app: ActionContext, policy: str) -> None:
    app.send(cmd.SetPolicy(policy))


def scale_dial(app: ActionContext, factor: float) -> None:
    """Multiplies the `boost` scheduling policy's one setting, its dial, by `factor`.

    A low value schedules nearly shortest-first, and a high one nearly FIFO. The new value is
    clamped to its range, and sent to the server.
    """
    dial = float(f"{app.ui.dashboard.request_log.controls.dial * factor:.2g}")
    dial = min(MAX_DIAL, max(MIN_DIAL, dial))
    notice = f"boost's dial is at {dial:g}: lower favours short requests, higher is nearer FIFO."
    _send_with_notice(app, cmd.SetDial(dial), notice)


def toggle_admission_hold(app: ActionContext) -> None:
    if app.ui.dashboard.request_log.controls.held:
        app.send(cmd.Hold(False))
    else:
        question = "Hold everyone? Nothing starts until you release admission."
        confirm_if_clients_active(app, cmd.Hold(True), "Hold", question)


def quit_or_go_back(app: ActionContext) -> None:
    """Handles the quit key: returns from a replay to the live server, or closes the terminal UI.

    If the server runs in the UI's own process, a menu asks whether to stop it or leave it running.
    The server is stopped without asking only if it has no request in flight and serves no HTTP API.
    """
    ui = app.ui
    request_log = ui.dashboard.request_log
    has_api = request_log.header is not None and bool(request_log.header.address)
    if ui.replay is not None and ui.live is not None:
        ui.replay = ui.selected_request = ui.compared_policy = ui.timeline_end_s = None
    elif ui.launch_mode != "owner":
        app.close("quit")
    elif not request_log.live and not has_api:
        app.send(cmd.Stop(0))
    else:
        drain = partial(app.send, cmd.Stop())
        stop_now = partial(app.send, cmd.Stop(0))
        choices = [
            Choice("s", "Stop: reject new requests, and let those in flight finish", drain),
            Choice("q", "Stop now, cancelling the requests in flight", stop_now),
            Choice("d", "Detach: go on serving without the console", partial(app.close, "detach")),
        ]
        app.dialog = Menu("Quit", choices, f"{len(request_log.live)} requests are in flight.")


# The selected request


def _request_name(record: RequestRecord) -> str:
    return f"#{record.arrival.id} ({sender_name(record)[:80]})"


def _require_request(ui: UiState) -> RequestRecord | None:
    """Returns the selected request if it is in flight, or else tells the operator why not."""
    record = ui.dashboard.find_request(ui.selected_request)
    if record is not None and record.end is not None:
        ui.show_notice(f"{_request_name(record)} has already ended.")
        return None
    if record is None or not ui.filter_requests([record]):
        _ask_for_selection(ui, "a waiting or running request")
        return None
    return record


def cancel_request(app: ActionContext) -> None:
    record = _require_request(app.ui)
    if record is not None:
        state = "waiting" if is_waiting(record) else "running"
        question = f"Cancel {_request_name(record)}? It is {state}, at {record.generated} tokens."
        _confirm_and_send(app, cmd.Cancel(record.arrival.id), "Cancel", question)


def move_request_to_front(app: ActionContext) -> None:
    record = _require_request(app.ui)
    if record is not None:
        notice = f"Moving {_request_name(record)} to the front."
        _send_with_notice(app, cmd.MoveToFront(record.arrival.id), notice)


# The selected tenant


def _require_tenant(ui: UiState) -> TenantUsage | None:
    tenant = tenant_shares.selected_tenant(ui)
    if tenant is None:
        _ask_for_selection(ui, "a tenant")
    return tenant


def _name_with_people(tenant: TenantUsage) -> str:
    return f"{tenant.name} (with all its people)" if tenant.people else tenant.name


def toggle_tenant_hold(app: ActionContext) -> None:
    tenant = _require_tenant(app.ui)
    if tenant is None:
        return
    if tenant.name in app.ui.dashboard.request_log.controls.held_tenants:
        _send_with_notice(app, cmd.HoldTenant(tenant.name, False), f"Releasing {tenant.name}.")
    elif tenant.held:
        key = api_key_name(tenant.name)
        app.ui.show_notice(f"All of {key} is held. Select that row to release it.")
    else:
        question = (
            f"Hold {_name_with_people(tenant)}? It has {tenant.running} running and "
            f"{tenant.waiting} waiting. Its started requests go on, and no others start until you "
            "release it."
        )
        _confirm_and_send(app, cmd.HoldTenant(tenant.name, True), "Hold", question)


def cancel_tenant_requests(app: ActionContext) -> None:
    tenant = _require_tenant(app.ui)
    if tenant is not None:
        count = tenant.running + tenant.waiting
        question = f"Cancel every request of {_name_with_people(tenant)}? That is {count} now."
        _confirm_and_send(app, cmd.CancelTenant(tenant.name), "Cancel", question)


# The selected model


def _require_model(ui: UiState) -> ModelStatus | None:
    model = models.selected_model(ui)
    if model is None:
        _ask_for_selection(ui, "a model")
    elif model.settings.upstreams:
        ui.show_notice(f"{model.name} runs on an upstream, which loads and unloads it.")
        return None
    return model


def _fit_together(dashboard: DashboardState, statuses: list[ModelStatus]) -> bool:
    """Returns whether these models can all be loaded at once, in memory and `--max-loaded`."""
    assert dashboard.request_log.header is not None
    settings = dashboard.request_log.header.settings
    if len(statuses) <= 1:
        return True
    if settings.max_loaded and len(statuses) > settings.max_loaded:
        return False
    size_bytes = sum(model.settings.size_bytes for model in statuses)
    return settings.room_bytes is None or size_bytes <= settings.room_bytes


def load_model(app: ActionContext) -> None:
    """Loads the selected model, asking first if another would be unloaded to make space."""
    model = _require_model(app.ui)
    if model is None:
        return
    command = cmd.LoadModel(model.name)
    in_memory = [other for other in app.ui.dashboard.models() if other.takes_memory]
    if model.takes_memory or _fit_together(app.ui.dashboard, [model, *in_memory]):
        _send_with_notice(app, command, f"Loading {model.name}.")
    else:
        names = ", ".join(other.name for other in in_memory)
        question = f"Load {model.name}? It needs memory from {names}."
        _confirm_and_send(app, command, "Load", question)


def unload_model(app: ActionContext) -> None:
    model = _require_model(app.ui)
    if model is not None:
        question = f"Unload {model.name}, once it is idle? Its next request waits for a load."
        _confirm_and_send(app, cmd.LoadModel(model.name, loaded=False), "Unload", question)


def toggle_model_pin(app: ActionContext) -> None:
    """Pins the selected model so that it stays loaded, or unpins it.

    If the served models do not all fit in memory together, it asks before pinning, since requests
    will fail for any model that does not fit beside this one.
    """
    model = _require_model(app.ui)
    if model is None:
        return
    dashboard = app.ui.dashboard
    if model.settings.pinned:
        _send_with_notice(app, cmd.PinModel(model.name, False), f"Unpinning {model.name}.")
    elif _fit_together(dashboard, dashboard.local_models()):
        _send_with_notice(app, cmd.PinModel(model.name, True), f"Pinning {model.name}.")
    else:
        question = f"Pin {model.name}? Requests fail for any model that does not fit beside it."
        _confirm_and_send(app, cmd.PinModel(model.name, True), "Pin", question)


# The selected replica


def _require_replica(ui: UiState) -> str | None:
    if ui.selected_replica not in [replica.replica for replica in replicas.listed_replicas(ui)]:
        _ask_for_selection(ui, "a replica")
        return None
    if ui.selected_replica in ui.dashboard.request_log.upstreams:
        ui.show_notice("An upstream is added or removed in the config file.")
        return None
    return ui.selected_replica


def drain_replica(app: ActionContext) -> None:
    name = _require_replica(app.ui)
    if name:
        question = f"Drain replica {name}? It finishes its running requests, and frees its GPU."
        _confirm_and_send(app, cmd.DrainReplica(name), "Drain", question)


def start_replica(app: ActionContext) -> None:
    name = _require_replica(app.ui)
    if name:
        _send_with_notice(app, cmd.DrainReplica(name, draining=False), f"Starting replica {name}.")


def add_replica(app: ActionContext) -> None:
    app.send(cmd.AddReplica())
