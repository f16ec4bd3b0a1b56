"""The actions that change a running server."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import msgspec

from iq_console.screen.dialogs import Form, confirming
from iq_console.screen.keys.action import ActionContext, Actions
from iq_console.screen.panes import models, people, replicas
from iq_console.screen.state.dashboard import sender_name
from iq_console.screen.state.model_status import ModelStatus
from iq_console.screen.state.tenant_usage import TenantUsage
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import POLICY_KEYS, POLICY_RANGE
from iq_console.server import commands as cmd
from scheduler.core.events import RequestRecord
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from scheduler.errors import InferQueueError
from scheduler.policies import LIVE
from scheduler.telemetry.request_log import is_waiting
from workloads.analysis.queueing_theory import busy_batch_size

STEERING = Actions()
action = partial(STEERING.declare, when="live")
_TRAFFIC_LOAD = 0.8
_BETWEEN_TURNS_S = 10.0
_BUSY = ("live", "timeline")
_SWITCHES = {key: f"Switch to {name}" for key, name in POLICY_KEYS.items()}


def _send_beside_clients(
    app: ActionContext, command: cmd.Command, title: str, question: str
) -> None:
    """Asks first, while clients are being served."""
    records = app.ui.dashboard.recent_activity(_BETWEEN_TURNS_S)[0]
    if clients := sorted({r.arrival.tenant for r in records if r.arrival.origin == "api"}):
        names = ", ".join(clients[:4]) + f" and {len(clients) - 4} more" * (len(clients) > 4)
        lead = f"Clients are being served ({names}), and would wait longer."
        _ask(app, command, title, f"{lead} {question}")
    else:
        app.send(command)


def _inject(app: ActionContext, command: cmd.Command, what: str) -> None:
    _send_beside_clients(app, command, "Inject", f"Inject {what}?")


def _ask(app: ActionContext, command: cmd.Command, title: str, question: str) -> None:
    """The command is made now, so the answer goes to what the question names."""
    app.dialog = confirming(title, question, partial(app.send, command))


def _tell(app: ActionContext, command: cmd.Command, notice: str) -> None:
    app.send(command)
    app.ui.show_notice(notice)


def _in_flight(ui: UiState) -> RequestRecord | None:
    """The selected request. Like the other selections, it counts only while the filter shows it."""
    record = ui.dashboard.find(ui.selected_request)
    if record is not None and record.end is not None:
        ui.show_notice(f"{_request_name(record)} has already ended.")
    elif record is None or not ui.matching([record]):
        ui.show_notice(
            "Select a waiting or running request first, with the arrow keys or the mouse."
        )
    else:
        return record
    return None


def _request_name(record: RequestRecord) -> str:
    return f"#{record.arrival.id} ({sender_name(record)[:80]})"


def _person(ui: UiState) -> TenantUsage | None:
    found = next((one for one in people.listed_tenants(ui) if one.name == ui.selected_tenant), None)
    if found is None:
        ui.show_notice("Select someone first, with the arrow keys or the mouse.")
    return found


def _whole_name(person: TenantUsage) -> str:
    return f"{person.name} (with all its people)" if person.people else person.name


@action("h", "hold", {"h": "Hold or release the selected tenant"}, views=("people",), need=0)
def _hold_person(app: ActionContext, _: int) -> None:
    if (one := _person(app.ui)) is None:
        return
    if one.name in app.ui.dashboard.request_log.controls.held_tenants:
        _tell(app, cmd.HoldTenant(one.name, False), f"Releasing {one.name}.")
    elif one.held:
        app.ui.show_notice(
            f"All of {one.name.partition('/')[0]} is held. Select that row to release it."
        )
    else:
        question = (
            f"Hold {_whole_name(one)}? It has {one.running} running and {one.waiting} waiting. "
            "What has begun goes on, and nothing more starts until you release it."
        )
        _ask(app, cmd.HoldTenant(one.name, True), "Hold", question)


@action("x", "cancel", {"x": "Cancel all the selected tenant's work"}, views=("people",), need=0)
def _cancel_person(app: ActionContext, _: int) -> None:
    if (one := _person(app.ui)) is not None:
        count = one.running + one.waiting
        question = f"Cancel all that {_whole_name(one)} has in flight? That is {count} now."
        _ask(app, cmd.CancelTenant(one.name), "Cancel", question)


def _model(ui: UiState) -> ModelStatus | None:
    found = next((one for one in models.rows(ui) if one.terms.name == ui.selected_model), None)
    if found is None:
        ui.show_notice("Select a model first, with the arrow keys or the mouse.")
    return found


def _crowds_out(ui: UiState, listed: list[ModelStatus]) -> bool:
    """Whether these models cannot all be in memory together."""
    assert ui.dashboard.request_log.header is not None
    settings = ui.dashboard.request_log.header.settings
    size_bytes = sum(one.terms.size_bytes for one in listed)
    too_large = settings.room_bytes is not None and size_bytes > settings.room_bytes
    return len(listed) > 1 and (too_large or len(listed) > (settings.max_loaded or len(listed)))


@action("l", "load", {"l": "Load the selected model"}, views=("models",), need=0)
def _load(app: ActionContext, _: int) -> None:
    if (one := _model(app.ui)) is None:
        return
    name = one.terms.name
    present = ("loaded", "loading")
    others = [other for other in app.ui.dashboard.models() if other.state in present]
    if one.state not in present and _crowds_out(app.ui, [one, *others]):
        names = ", ".join(other.terms.name for other in others)
        _ask(app, cmd.LoadModel(name), "Load", f"Load {name}? It needs room from {names}.")
    else:
        _tell(app, cmd.LoadModel(name), f"Loading {name}.")


@action("u", "unload", {"u": "Unload the selected model, once idle"}, views=("models",), need=0)
def _unload(app: ActionContext, _: int) -> None:
    if one := _model(app.ui):
        question = f"Unload {one.terms.name}, once it is idle? Its next request waits for a load."
        _ask(app, cmd.LoadModel(one.terms.name, loaded=False), "Unload", question)


@action("p", "pin", {"p": "Pin or unpin the selected model"}, views=("models",), need=0)
def _pin(app: ActionContext, _: int) -> None:
    if (one := _model(app.ui)) is None:
        return
    name = one.terms.name
    command = cmd.PinModel(one.terms.name, not one.terms.pinned)
    if one.terms.pinned:
        _tell(app, command, f"Unpinning {name}.")
    elif _crowds_out(app.ui, app.ui.dashboard.models()):
        question = f"Pin {name}? Requests fail for any model that does not fit beside it."
        _ask(app, command, "Pin", question)
    else:
        _tell(app, command, f"Pinning {name}.")


def _replica(ui: UiState) -> str | None:
    if ui.selected_replica not in [one.replica for one in replicas.rows(ui)]:
        ui.show_notice("Select a replica first, with the arrow keys or the mouse.")
        return None
    return ui.selected_replica


@action(
    "d", "drain", {"d": "Drain the selected replica, and free its GPU"}, views=("replicas",), need=0
)
def _drain(app: ActionContext, _: int) -> None:
    if name := _replica(app.ui):
        question = f"Drain replica {name}? It finishes what it runs, and then frees its GPU."
        _ask(app, cmd.DrainReplica(name), "Drain", question)


@action("s", "start", {"s": "Put the selected replica back to work"}, views=("replicas",), need=0)
def _start(app: ActionContext, _: int) -> None:
    if name := _replica(app.ui):
        _tell(app, cmd.DrainReplica(name, draining=False), f"Putting replica {name} back to work.")


@action("n", "new", {"n": "Add a replica"}, views=("replicas",), need=0)
def _add(app: ActionContext, _: int) -> None:
    app.send(cmd.AddReplica())


@action(POLICY_RANGE, "policy", _SWITCHES, need=1)
def _switch_policy(app: ActionContext, which: int) -> None:
    app.send(cmd.SetPolicy(list(LIVE)[which]))


@action("b", "burst", {"b": f"Inject {cmd.BURST_SIZE} mixed prompts at once"})
def _burst(app: ActionContext, _: int) -> None:
    _inject(app, cmd.Burst(), f"a burst of {cmd.BURST_SIZE}")


@action("B", "custom", {"B": "Inject a burst of a chosen size, mix or file"}, views=_BUSY, need=5)
def _custom_burst(app: ActionContext, _: int) -> None:
    def submit(size: str, mix: str, workload: str) -> None:
        try:
            path = str(Path(workload).expanduser().absolute()) if workload else ""
            if path and not Path(path).is_file():
                raise InferQueueError(f"There is no file at {path}.")
            fields = {"size": size, "mix": mix.lower(), "workload": path}
            burst = msgspec.convert(fields, cmd.Burst, strict=False)
        except (OSError, RuntimeError):
            raise InferQueueError(f"There is no file at {workload[:200]}.") from None
        except msgspec.ValidationError:
            raise InferQueueError(
                f"The size is 1 to {cmd.MAX_BURST}, and the mix is mixed, short or long."
            ) from None
        _inject(app, burst, f"a burst of {burst.size}")

    fields = {
        f"Size, 1 to {cmd.MAX_BURST}": str(cmd.BURST_SIZE),
        "Mix: mixed, short or long": "mixed",
        "Workload file (empty for the built-in prompts)": "",
    }
    app.dialog = Form("Burst", fields, submit)


@action("a", "again", {"a": "Inject the last burst again, with its seeds"}, views=_BUSY, need=5)
def _repeat_burst(app: ActionContext, _: int) -> None:
    _inject(app, cmd.Burst(again=True), "the last burst again")


def _comfortable_rate(ui: UiState) -> float:
    """Where the built-in prompts, at about 150 tokens an answer, keep the box nearly busy."""
    header = ui.dashboard.request_log.header
    cost = ui.dashboard.cost
    if header is None or cost is None:
        return 1.0
    slots = busy_batch_size(header.settings, cost, 200)
    size_s = 150 * cost.decode_step_s(slots, 200 * slots) / slots + cost.prompt_s(20)
    size_s /= ui.dashboard.request_log.serving_replicas
    return min(cmd.MAX_TRAFFIC_PER_S, float(f"{_TRAFFIC_LOAD / max(size_s, 1e-3):.2g}"))


def _set_traffic(app: ActionContext, rate: float) -> None:
    if app.ui.dashboard.request_log.controls.traffic_per_s:
        app.send(cmd.SetTraffic(rate))
    else:
        _inject(app, cmd.SetTraffic(rate), "steady traffic")


@action("t", "traffic", {"t": "Start or stop steady traffic"}, need=4)
def _traffic(app: ActionContext, _: int) -> None:
    flowing = app.ui.dashboard.request_log.controls.traffic_per_s
    _set_traffic(app, 0.0 if flowing else _comfortable_rate(app.ui))


@action(
    "-/+",
    "rate",
    {"-": "Slow the steady traffic", "+": "Speed up the steady traffic"},
    views=("live",),
    need=6,
)
def _traffic_rate(app: ActionContext, which: int) -> None:
    rate = app.ui.dashboard.request_log.controls.traffic_per_s or _comfortable_rate(app.ui)
    _set_traffic(app, min(cmd.MAX_TRAFFIC_PER_S, max(0.01, rate * (0.8, 1.25)[which])))


@action(
    "[/]",
    "dial",
    {"[": "Turn boost's dial towards shortest-first", "]": "Turn boost's dial towards FIFO"},
    views=("live", "compare"),
    need=5,
)
def _dial(app: ActionContext, which: int) -> None:
    dial = float(f"{app.ui.dashboard.request_log.controls.dial * (1 / 1.4, 1.4)[which]:.2g}")
    app.send(cmd.SetDial(dial := min(MAX_DIAL, max(MIN_DIAL, dial))))
    app.ui.show_notice(
        f"boost's dial is at {dial:g}: lower favours short jobs, higher is nearer FIFO."
    )


@action("h", "hold", {"h": "Hold or release admission: nothing starts"}, views=("live",), need=4)
def _hold(app: ActionContext, _: int) -> None:
    if app.ui.dashboard.request_log.controls.held:
        app.send(cmd.Hold(False))
    else:
        question = "Hold everyone? Nothing starts until you release admission."
        _send_beside_clients(app, cmd.Hold(True), "Hold", question)


@action("n", "prompt", {"n": "Type a prompt"}, views=_BUSY, need=4)
def _prompt(app: ActionContext, _: int) -> None:
    def submit(text: str) -> None:
        if text:
            app.send(cmd.TypePrompt(text))

    app.dialog = Form("New prompt", {"What should the model answer?": ""}, submit)


@action("x", "cancel", {"x": "Cancel the selected request"}, views=_BUSY, need=3)
def _cancel(app: ActionContext, _: int) -> None:
    if (record := _in_flight(app.ui)) is not None:
        state = "waiting" if is_waiting(record) else "running"
        question = f"Cancel {_request_name(record)}? It is {state}, at {record.generated} tokens."
        _ask(app, cmd.Cancel(record.arrival.id), "Cancel", question)


@action("f", "front", {"f": "Move the selected request to the front"}, views=("live",), need=4)
def _front(app: ActionContext, _: int) -> None:
    if (record := _in_flight(app.ui)) is not None:
        notice = f"Moving {_request_name(record)} to the front."
        _tell(app, cmd.MoveToFront(record.arrival.id), notice)
