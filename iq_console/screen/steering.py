"""The actions that change a running server."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import msgspec

from iq_console.screen.desk import Desk
from iq_console.screen.dialogs import Form, confirming
from iq_console.screen.drawing import POLICY_KEYS, POLICY_RANGE
from iq_console.screen.operated import Actions, Operated
from iq_console.screen.roster import Listed
from iq_console.server import commands as cmd
from scheduler.core.request import is_among
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from scheduler.errors import InferQueueError
from scheduler.policies import LIVE
from workloads.analysis.theory import full_batch

STEERING = Actions()
action = partial(STEERING.declare, when="live")
_TRAFFIC_LOAD = 0.8
_BETWEEN_TURNS_S = 10.0
_BUSY = ("live", "timeline")
_SWITCHES = {key: f"Switch to {name}" for key, name in POLICY_KEYS.items()}


def _inject(app: Operated, command: cmd.Command, what: str) -> None:
    """Asks first, while clients are being served."""
    records = app.desk.board.since(_BETWEEN_TURNS_S)[0]
    if clients := sorted({r.arrival.tenant for r in records if r.arrival.origin == "api"}):
        names = ", ".join(clients[:4]) + f" and {len(clients) - 4} more" * (len(clients) > 4)
        question = f"Clients are being served ({names}), and would wait longer. Inject {what}?"
        app.dialog = confirming("Inject", question, partial(app.send, command))
    else:
        app.send(command)


def _in_flight(desk: Desk) -> int | None:
    if desk.selected not in desk.board.ledger.live:
        desk.say("Select a waiting or running request first, with the arrow keys or the mouse.")
        return None
    return desk.selected


def _person(desk: Desk) -> str | None:
    if desk.person is None:
        desk.say("Select someone first, with the arrow keys or the mouse.")
    return desk.person


@action("h", "hold", {"h": "Hold or release the selected tenant"}, views=("people",), need=0)
def _hold_person(app: Operated, _: int) -> None:
    if (name := _person(app.desk)) is not None:
        held = app.desk.board.ledger.controls.held_tenants
        if name not in held and is_among(name, held):
            app.desk.say(f"All of {name.partition('/')[0]} is held. Select that row to release it.")
        else:
            app.send(cmd.HoldTenant(name, name not in held))


@action("x", "cancel", {"x": "Cancel all the selected tenant's work"}, views=("people",), need=0)
def _cancel_person(app: Operated, _: int) -> None:
    if (name := _person(app.desk)) is not None:
        live = app.desk.board.ledger.live.values()
        count = sum(is_among(record.arrival.tenant, [name]) for record in live)
        question = f"Cancel all that {name} has in flight? That is {count} now."
        app.dialog = confirming("Cancel", question, partial(app.send, cmd.CancelTenant(name)))


def _model(desk: Desk) -> Listed | None:
    found = next((one for one in desk.board.models() if one.terms.name == desk.model), None)
    if found is None:
        desk.say("Select a model first, with the arrow keys or the mouse.")
    return found


@action("l", "load", {"l": "Load the selected model"}, views=("models",), need=0)
def _load(app: Operated, _: int) -> None:
    if one := _model(app.desk):
        app.send(cmd.LoadModel(one.terms.name))


@action("u", "unload", {"u": "Unload the selected model, once idle"}, views=("models",), need=0)
def _unload(app: Operated, _: int) -> None:
    if one := _model(app.desk):
        app.send(cmd.LoadModel(one.terms.name, loaded=False))


@action("p", "pin", {"p": "Pin or unpin the selected model"}, views=("models",), need=0)
def _pin(app: Operated, _: int) -> None:
    if one := _model(app.desk):
        app.send(cmd.PinModel(one.terms.name, not one.terms.pinned))


def _replica(desk: Desk) -> str | None:
    if desk.replica not in desk.board.ledger.replicas:
        desk.say("Select a replica first, with the arrow keys or the mouse.")
        return None
    return desk.replica


@action(
    "d", "drain", {"d": "Drain the selected replica, and free its GPU"}, views=("replicas",), need=0
)
def _drain(app: Operated, _: int) -> None:
    if name := _replica(app.desk):
        app.send(cmd.DrainReplica(name))


@action("s", "start", {"s": "Put the selected replica back to work"}, views=("replicas",), need=0)
def _start(app: Operated, _: int) -> None:
    if name := _replica(app.desk):
        app.send(cmd.DrainReplica(name, draining=False))


@action("n", "new", {"n": "Add a replica"}, views=("replicas",), need=0)
def _add(app: Operated, _: int) -> None:
    app.send(cmd.AddReplica())


@action(POLICY_RANGE, "policy", _SWITCHES, need=1)
def _switch_policy(app: Operated, which: int) -> None:
    app.send(cmd.SetPolicy(list(LIVE)[which]))


@action("b", "burst", {"b": f"Inject {cmd.BURST_SIZE} mixed prompts at once"})
def _burst(app: Operated, _: int) -> None:
    _inject(app, cmd.Burst(), f"a burst of {cmd.BURST_SIZE}")


@action("B", "custom", {"B": "Inject a burst of a chosen size, mix or file"}, views=_BUSY, need=5)
def _custom_burst(app: Operated, _: int) -> None:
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
def _repeat_burst(app: Operated, _: int) -> None:
    _inject(app, cmd.Burst(again=True), "the last burst again")


def _comfortable_rate(desk: Desk) -> float:
    """Where the built-in prompts, at about 150 tokens an answer, keep the box nearly busy."""
    header, cost = desk.board.ledger.header, desk.board.cost
    if header is None or cost is None:
        return 1.0
    slots = full_batch(header.settings, cost, 200)
    size_s = 150 * cost.decode_step_s(slots, 200 * slots) / slots + cost.prompt_s(20)
    size_s /= desk.board.ledger.serving
    return min(cmd.MAX_TRAFFIC_PER_S, float(f"{_TRAFFIC_LOAD / max(size_s, 1e-3):.2g}"))


def _set_traffic(app: Operated, rate: float) -> None:
    if app.desk.board.ledger.controls.traffic_per_s:
        app.send(cmd.SetTraffic(rate))
    else:
        _inject(app, cmd.SetTraffic(rate), "steady traffic")


@action("t", "traffic", {"t": "Start or stop steady traffic"}, need=4)
def _traffic(app: Operated, _: int) -> None:
    flowing = app.desk.board.ledger.controls.traffic_per_s
    _set_traffic(app, 0.0 if flowing else _comfortable_rate(app.desk))


@action(
    "-/+",
    "rate",
    {"-": "Slow the steady traffic", "+": "Speed up the steady traffic"},
    views=("live",),
    need=6,
)
def _traffic_rate(app: Operated, which: int) -> None:
    rate = app.desk.board.ledger.controls.traffic_per_s or _comfortable_rate(app.desk)
    _set_traffic(app, min(cmd.MAX_TRAFFIC_PER_S, max(0.01, rate * (0.8, 1.25)[which])))


@action(
    "[/]",
    "dial",
    {"[": "Turn boost's dial towards shortest-first", "]": "Turn boost's dial towards FIFO"},
    views=("live", "compare"),
    need=5,
)
def _dial(app: Operated, which: int) -> None:
    dial = float(f"{app.desk.board.ledger.controls.dial * (1 / 1.4, 1.4)[which]:.2g}")
    app.send(cmd.SetDial(dial := min(MAX_DIAL, max(MIN_DIAL, dial))))
    app.desk.say(f"boost's dial is at {dial:g}: lower favours short jobs, higher is nearer FIFO.")


@action("h", "hold", {"h": "Hold or release admission: nothing starts"}, views=("live",), need=4)
def _hold(app: Operated, _: int) -> None:
    app.send(cmd.Hold(not app.desk.board.ledger.controls.held))


@action("n", "prompt", {"n": "Type a prompt"}, views=_BUSY, need=4)
def _prompt(app: Operated, _: int) -> None:
    def submit(text: str) -> None:
        if text:
            app.send(cmd.TypePrompt(text))

    app.dialog = Form("New prompt", {"What should the model answer?": ""}, submit)


@action("x", "cancel", {"x": "Cancel the selected request"}, views=_BUSY, need=3)
def _cancel(app: Operated, _: int) -> None:
    if (id := _in_flight(app.desk)) is not None:
        app.send(cmd.Cancel(id))


@action("f", "front", {"f": "Move the selected request to the front"}, views=("live",), need=4)
def _front(app: Operated, _: int) -> None:
    if (id := _in_flight(app.desk)) is not None:
        app.send(cmd.MoveToFront(id))
