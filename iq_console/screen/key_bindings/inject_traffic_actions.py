"""Handles the keys that inject test traffic into a live server: bursts, a steady rate, a prompt."""

from __future__ import annotations

from pathlib import Path

import msgspec

from iq_console.screen.dialogs import Form
from iq_console.screen.key_bindings.action_types import ActionContext
from iq_console.screen.key_bindings.server_actions import confirm_if_clients_active
from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import DashboardState
from iq_console.server import operator_command_types as cmd
from scheduler.errors import InferQueueError
from workloads.analysis.queueing_theory import busy_batch_size

_TARGET_LOAD = 0.8  # Steady traffic starts at a rate that keeps the server this busy.
_MIN_TRAFFIC_PER_S = 0.01
# These describe a typical built-in prompt, in tokens.
_TYPICAL_PROMPT = 20
_TYPICAL_OUTPUT = 150
_TYPICAL_CONTEXT = 200


def _inject(app: ActionContext, command: cmd.Command, what: str) -> None:
    confirm_if_clients_active(app, command, "Inject", f"Inject {what}?")


def inject_burst(app: ActionContext) -> None:
    _inject(app, cmd.Burst(), f"a burst of {cmd.BURST_SIZE}")


def repeat_burst(app: ActionContext) -> None:
    _inject(app, cmd.Burst(again=True), "the last burst again")


def open_burst_form(app: ActionContext) -> None:
    def submit(size: str, mix: str, workload: str) -> None:
        burst = _parse_burst(size, mix, workload)
        _inject(app, burst, f"a burst of {burst.size}")

    fields = {
        f"Size, 1 to {cmd.MAX_BURST}": str(cmd.BURST_SIZE),
        "Mix: mixed, short or long": "mixed",
        "Workload file (empty for the built-in prompts)": "",
    }
    app.dialog = Form("Burst", fields, submit)


def _parse_burst(size: str, mix: str, workload: str) -> cmd.Burst:
    """Parses a form's fields into a command to send many test requests at once.

    A bad field raises an error, which the form shows.
    """
    try:
        path = str(Path(workload).expanduser().absolute()) if workload else ""
        if path and not Path(path).is_file():
            raise InferQueueError(f"There is no file at {path}.")
    except (OSError, RuntimeError):
        raise InferQueueError(f"There is no file at {workload[:200]}.") from None
    try:
        fields = {"size": size, "mix": mix.lower(), "workload": path}
        return msgspec.convert(fields, cmd.Burst, strict=False)
    except msgspec.ValidationError:
        raise InferQueueError(
            f"The size is 1 to {cmd.MAX_BURST}, and the mix is mixed, short or long."
        ) from None


def open_prompt_form(app: ActionContext) -> None:
    def submit(text: str) -> None:
        if text:
            app.send(cmd.TypePrompt(text))

    app.dialog = Form("New prompt", {"What should the model answer?": ""}, submit)


def toggle_steady_traffic(app: ActionContext) -> None:
    dashboard = app.ui.dashboard
    is_flowing = dashboard.request_log.controls.traffic_per_s > 0
    _set_steady_rate(app, 0.0 if is_flowing else _starting_rate(dashboard))


def scale_steady_traffic(app: ActionContext, factor: float) -> None:
    """Multiplies the arrival rate of the injected test traffic, starting it if it is off."""
    dashboard = app.ui.dashboard
    per_s = dashboard.request_log.controls.traffic_per_s or _starting_rate(dashboard)
    _set_steady_rate(app, min(cmd.MAX_TRAFFIC_PER_S, max(_MIN_TRAFFIC_PER_S, per_s * factor)))


def _set_steady_rate(app: ActionContext, per_s: float) -> None:
    if app.ui.dashboard.request_log.controls.traffic_per_s:
        app.send(cmd.SetTraffic(per_s))
    else:
        _inject(app, cmd.SetTraffic(per_s), "steady traffic")


def _starting_rate(dashboard: DashboardState) -> float:
    """Returns the initial rate of test traffic: the requests a second that give 80% load."""
    header = dashboard.request_log.header
    cost = dashboard.cost_model
    if header is None or cost is None:
        return 1.0
    settings = server_limits.model_settings(dashboard, dashboard.main_model)
    batch_size = busy_batch_size(settings, cost, _TYPICAL_CONTEXT)
    step_s = cost.decode_step_s(batch_size, _TYPICAL_CONTEXT * batch_size)
    request_s = _TYPICAL_OUTPUT * step_s / batch_size + cost.prompt_s(_TYPICAL_PROMPT)
    request_s /= settings.replicas
    return min(cmd.MAX_TRAFFIC_PER_S, float(f"{_TARGET_LOAD / max(request_s, 1e-3):.2g}"))
