"""Everything an operator can do, declared once. Keys, footer, help and palette derive from it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from iq_console.screen.desk import VIEWS, Desk
from iq_console.screen.drawing import POLICY_KEYS, POLICY_RANGE, position_of
from iq_console.screen.operated import Operated
from iq_console.screen.panes import cache, predictor, timeline
from iq_console.screen.panes.capacity import KNOBS
from iq_console.server import commands as cmd
from scheduler.core.events import Record
from scheduler.core.settings import MAX_DIAL, MIN_DIAL
from scheduler.policies import LIVE

Handler = Callable[[Operated, int], None]  # given which of the action's keys was pressed
_LISTS = ("live", "timeline", "predictor", "cache")
_NOTICE_S = 4.0
_TRAFFIC_LOAD = 0.8


@dataclass(frozen=True)
class Action:
    keys: dict[str, str]  # what each does
    shown: str  # its keys, as the footer writes them
    label: str
    when: Literal["always", "live", "replay"]
    views: tuple[str, ...]
    handler: Handler

    def applies(self, desk: Desk) -> bool:
        mode = "live" if desk.player is None and desk.live else "replay" if desk.player else ""
        return self.when in ("always", mode) and desk.view in self.views


ACTIONS: list[Action] = []


def action(
    shown: str,
    label: str,
    keys: dict[str, str],
    when: Literal["always", "live", "replay"] = "always",
    views: tuple[str, ...] = VIEWS,
) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        ACTIONS.append(Action(keys, shown, label, when, views, handler))
        return handler

    return declare


def available(desk: Desk) -> list[Action]:
    """Where two share a key, the one declared first has it."""
    taken: set[str] = set()
    found = []
    for one in ACTIONS:
        if one.applies(desk) and not taken & one.keys.keys():
            taken |= one.keys.keys()
            found.append(one)
    return found


def say(desk: Desk, text: str) -> None:
    desk.notice = (text, time.monotonic() + _NOTICE_S)


def selectable(desk: Desk) -> list[Record]:
    if desk.view == "timeline":
        return timeline.rows(desk)
    if desk.view == "predictor":
        return predictor.worst_rows(desk)
    if desk.view == "cache":
        return cache.missed(desk)
    return desk.matching([*desk.board.queue(), *desk.board.running()])


def _in_flight(desk: Desk) -> int | None:
    if desk.selected not in desk.board.ledger.live:
        say(desk, "Select a waiting or running request first, with the arrow keys or the mouse.")
        return None
    return desk.selected


@action(
    POLICY_RANGE, "policy", {key: f"Switch to {name}" for key, name in POLICY_KEYS.items()}, "live"
)
def _switch_policy(app: Operated, which: int) -> None:
    app.send(cmd.SetPolicy(list(LIVE)[which]))


@action(
    POLICY_RANGE,
    "what if",
    {key: f"Show the what-if for {name}" for key, name in POLICY_KEYS.items()},
    "replay",
)
def _show_policy(app: Operated, which: int) -> None:
    app.desk.rival = list(LIVE)[which]


@action("b", "burst", {"b": f"Inject {cmd.BURST_SIZE} mixed prompts at once"}, "live")
def _burst(app: Operated, _: int) -> None:
    app.send(cmd.Burst())


@action(
    "B",
    "custom",
    {"B": "Inject a burst of a chosen size, mix or file"},
    "live",
    ("live", "timeline"),
)
def _custom_burst(app: Operated, _: int) -> None:
    app.ask_for_burst()


@action(
    "a",
    "again",
    {"a": "Inject the last burst again, with the same seeds"},
    "live",
    ("live", "timeline"),
)
def _repeat_burst(app: Operated, _: int) -> None:
    app.send(cmd.Burst(again=True))


def _comfortable_rate(desk: Desk) -> float:
    """Where the built-in prompts, at about 150 tokens an answer, keep the box nearly busy."""
    header, cost = desk.board.ledger.header, desk.board.cost
    if header is None or cost is None:
        return 1.0
    slots = header.settings.slots
    size_s = 150 * cost.decode_step_s(slots, 200 * slots) / slots + cost.prompt_s(20)
    return min(cmd.MAX_TRAFFIC_PER_S, float(f"{_TRAFFIC_LOAD / max(size_s, 1e-3):.2g}"))


@action("t", "traffic", {"t": "Start or stop steady traffic"}, "live")
def _traffic(app: Operated, _: int) -> None:
    flowing = app.desk.board.ledger.controls.traffic_per_s
    app.send(cmd.SetTraffic(0.0 if flowing else _comfortable_rate(app.desk)))


@action(
    "-/+",
    "rate",
    {"-": "Slow the steady traffic", "+": "Speed up the steady traffic"},
    "live",
    ("live",),
)
def _traffic_rate(app: Operated, which: int) -> None:
    rate = app.desk.board.ledger.controls.traffic_per_s or _comfortable_rate(app.desk)
    app.send(cmd.SetTraffic(min(cmd.MAX_TRAFFIC_PER_S, max(0.01, rate * (0.8, 1.25)[which]))))


@action(
    "[/]",
    "dial",
    {"[": "Turn boost's dial towards shortest-first", "]": "Turn boost's dial towards FIFO"},
    "live",
    ("live", "compare"),
)
def _dial(app: Operated, which: int) -> None:
    dial = float(f"{app.desk.board.ledger.controls.dial * (1 / 1.4, 1.4)[which]:.2g}")
    app.send(cmd.SetDial(min(MAX_DIAL, max(MIN_DIAL, dial))))
    say(app.desk, f"boost's dial is at {dial:g}: lower favours short jobs, higher is nearer FIFO.")


@action(
    "h", "hold", {"h": "Hold or release admission: while held, nothing starts"}, "live", ("live",)
)
def _hold(app: Operated, _: int) -> None:
    app.send(cmd.Hold(not app.desk.board.ledger.controls.held))


@action("n", "prompt", {"n": "Type a prompt"}, "live", ("live", "timeline"))
def _prompt(app: Operated, _: int) -> None:
    app.ask_for_prompt()


@action("space", "pause", {"space": "Pause or play"}, "replay")
def _pause(app: Operated, _: int) -> None:
    app.player.toggle()


@action(".", "step", {".": "Step to the next event"}, "replay")
def _step(app: Operated, _: int) -> None:
    app.player.step()


@action("-/+", "speed", {"-": "Play slower", "+": "Play faster"}, "replay")
def _speed(app: Operated, which: int) -> None:
    app.player.change_speed((-1, 1)[which])


@action("[/]", "marks", {"[": "Jump to the mark before", "]": "Jump to the next mark"}, "replay")
def _jump(app: Operated, which: int) -> None:
    app.player.jump(forward=bool(which))


@action(
    "←/→", "pan", {"left": "Pan back in time", "right": "Pan forward in time"}, views=("timeline",)
)
def _pan(app: Operated, which: int) -> None:
    desk = app.desk
    start_s, end_s = timeline.bounds(desk)
    desk.timeline_span_s = end_s - start_s
    end_s = max(1.0, end_s + (-1, 1)[which] * desk.timeline_span_s / 4)
    desk.timeline_end_s = end_s if end_s < desk.board.now else None


@action(
    "i/o/0",
    "zoom",
    {"i": "Zoom in", "o": "Zoom out", "0": "Fit the timeline, and follow the present"},
    views=("timeline",),
)
def _zoom(app: Operated, which: int) -> None:
    desk = app.desk
    start_s, end_s = timeline.bounds(desk)
    if which == 2:
        desk.timeline_span_s = desk.timeline_end_s = None
    else:
        desk.timeline_span_s = min(86400.0, max(0.5, (end_s - start_s) * (0.5, 2)[which]))


@action(
    "s",
    "side by side",
    {"s": "Put the last burst under two policies side by side"},
    views=("timeline",),
)
def _side_by_side(app: Operated, _: int) -> None:
    app.desk.side_by_side = not app.desk.side_by_side


@action("p", "rival", {"p": "Pick out the next policy's what-if"}, views=("timeline", "compare"))
def _rival(app: Operated, _: int) -> None:
    choices = [None, *LIVE]
    app.desk.rival = choices[(choices.index(app.desk.rival) + 1) % len(choices)]


@action(
    "↑/↓",
    "knob",
    {"up": "Choose the lab's knob above", "down": "Choose the lab's knob below"},
    views=("capacity",),
)
def _choose_knob(app: Operated, which: int) -> None:
    app.desk.lab_knob = (app.desk.lab_knob + (-1, 1)[which]) % len(KNOBS)


@action(
    "←/→",
    "turn",
    {"left": "Turn the lab's knob down", "right": "Turn the lab's knob up"},
    views=("capacity",),
)
def _turn_knob(app: Operated, which: int) -> None:
    name, _, step, least, most = KNOBS[app.desk.lab_knob]
    value = getattr(app.desk.lab, name) + (-step, step)[which]
    setattr(app.desk.lab, name, min(most, max(least, value)))


@action("g", "play", {"g": "Play or pause the queue lab"}, views=("capacity",))
def _play_lab(app: Operated, _: int) -> None:
    app.desk.lab_playing = not app.desk.lab_playing


@action("e", "step", {"e": "Step the queue lab by a second"}, views=("capacity",))
def _step_lab(app: Operated, _: int) -> None:
    app.desk.lab_playing = False
    app.desk.lab.step()


@action("0", "reset", {"0": "Reset the queue lab"}, views=("capacity",))
def _reset_lab(app: Operated, _: int) -> None:
    app.desk.lab, app.desk.lab_playing = app.desk.lab.reset(), False


@action("←/→", "seek", {"left": "Seek back", "right": "Seek forward"}, "replay")
def _seek(app: Operated, which: int) -> None:
    player = app.player
    stride_s = max(2.0, (player.tape.end_s - player.tape.start_s) / 50)
    player.seek(player.board.now + (-stride_s, stride_s)[which])


_MOVES = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10, "home": -(10**9), "end": 10**9}
_MOVE_HELP = ("one up", "one down", "a page up", "a page down", "to the top", "to the bottom")


@action(
    "↑/↓",
    "select",
    {key: f"Move {text}" for key, text in zip(_MOVES, _MOVE_HELP, strict=True)},
    views=(*_LISTS, "log"),
)
def _select(app: Operated, which: int) -> None:
    desk, rows = app.desk, list(_MOVES.values())[which]
    if desk.view == "log":
        desk.log_back = min(len(desk.board.log), max(0, desk.log_back - rows))
    elif records := selectable(desk):
        position = position_of(desk.selected, records)
        if position is None:
            position = -1 if rows > 0 else len(records) if rows == -1 else 0
        desk.selected = records[min(len(records) - 1, max(0, position + rows))].arrival.id


@action("enter", "open", {"enter": "Open the selected request"}, views=_LISTS)
def _open(app: Operated, _: int) -> None:
    if app.desk.board.find(app.desk.selected) is None:
        _select(app, 1)
    if app.desk.selected is not None:
        app.open_request()


@action("x", "cancel", {"x": "Cancel the selected request"}, "live", ("live", "timeline"))
def _cancel(app: Operated, _: int) -> None:
    if (id := _in_flight(app.desk)) is not None:
        app.send(cmd.Cancel(id))


@action("f", "front", {"f": "Move the selected request to the front"}, "live", ("live",))
def _front(app: Operated, _: int) -> None:
    if (id := _in_flight(app.desk)) is not None:
        app.send(cmd.MoveToFront(id))


@action(
    "/",
    "filter",
    {
        "/": "Filter by id, tenant, class, state or text",
        "escape": "Clear the filter and the selection",
    },
)
def _filter(app: Operated, which: int) -> None:
    if which:
        app.desk.filter, app.desk.selected, app.desk.rival = "", None, None
    else:
        app.ask_for_filter()


@action("r", "replay", {"r": "Pick a recording to replay; serving goes on"})
def _replay(app: Operated, _: int) -> None:
    app.ask_for_recording()


@action("tab", "view", {"tab": "Next view", "shift+tab": "Previous view"})
def _view(app: Operated, which: int) -> None:
    app.desk.view = VIEWS[(VIEWS.index(app.desk.view) + (1, -1)[which]) % len(VIEWS)]


@action("?", "help", {"?": "Explain the keys, the figures and the policies"})
def _help(app: Operated, _: int) -> None:
    app.open_help()


@action("q", "quit", {"q": "Quit, detach, or come back from a replay"})
def _quit(app: Operated, _: int) -> None:
    app.leave()
