"""The actions that change only what is on show."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import recordings
from iq_console.screen.desk import TENANT_FILTER, Desk
from iq_console.screen.dialogs import Choice, Detail, Form, Menu
from iq_console.screen.drawing import MOVES, POLICY_KEYS, POLICY_RANGE
from iq_console.screen.operated import Actions, Operated
from iq_console.screen.panes import cache, models, people, predictor, replicas, requests, timeline
from iq_console.screen.panes.capacity import KNOBS
from iq_console.screen.sources import Player
from iq_console.server import commands as cmd
from scheduler.core.events import Record
from scheduler.errors import InferQueueError
from scheduler.policies import LIVE

Name = TypeVar("Name")
BROWSING = Actions()
action = BROWSING.declare
_LISTS = ("live", "timeline", "predictor", "cache")
_LISTED_RECORDINGS = 12
_MOVE_HELP = ("one up", "one down", "a page up", "a page down", "to the top", "to the bottom")


@action(
    POLICY_RANGE,
    "what if",
    {key: f"Show the what-if for {name}" for key, name in POLICY_KEYS.items()},
    "replay",
    need=5,
)
def _show_policy(app: Operated, which: int) -> None:
    app.desk.rival = list(LIVE)[which]


@action("space", "pause", {"space": "Pause or play"}, "replay", need=1)
def _pause(app: Operated, _: int) -> None:
    app.player.toggle()


@action(".", "step", {".": "Step to the next event"}, "replay", need=4)
def _step(app: Operated, _: int) -> None:
    app.player.step()


@action("-/+", "speed", {"-": "Play slower", "+": "Play faster"}, "replay", need=3)
def _speed(app: Operated, which: int) -> None:
    app.player.change_speed((-1, 1)[which])


@action(
    "[/]", "marks", {"[": "Jump to the mark before", "]": "Jump to the next mark"}, "replay", need=4
)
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
    "beside",
    {"s": "Put the last burst under two policies side by side"},
    views=("timeline",),
)
def _side_by_side(app: Operated, _: int) -> None:
    app.desk.side_by_side = not app.desk.side_by_side


@action(
    "p", "rival", {"p": "Pick out the next policy's what-if"}, views=("timeline", "compare"), need=3
)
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


def _selectable(desk: Desk) -> list[Record]:
    if desk.view == "timeline":
        return timeline.rows(desk)
    if desk.view == "predictor":
        return predictor.worst_rows(desk)
    if desk.view == "cache":
        return cache.missed(desk)
    return [
        *requests.listed(desk, desk.board.queue()),
        *requests.listed(desk, desk.board.running()),
    ]


def _moved(names: list[Name], selected: Name | None, rows: int) -> Name | None:
    position = -1 if rows > 0 else len(names) if rows == -1 else 0
    if selected is not None and selected in names:
        position = names.index(selected)
    return names[min(len(names) - 1, max(0, position + rows))] if names else selected


@action(
    "↑/↓",
    "select",
    {key: f"Move {text}" for key, text in zip(MOVES, _MOVE_HELP, strict=True)},
    views=(*_LISTS, "people", "models", "replicas", "log"),
)
def _select(app: Operated, which: int) -> None:
    desk, rows = app.desk, list(MOVES.values())[which]
    if desk.view == "log":
        desk.log_back = min(len(desk.board.log), max(0, desk.log_back - rows))
    elif desk.view == "models":
        desk.model = _moved([one.terms.name for one in models.rows(desk)], desk.model, rows)
    elif desk.view == "replicas":
        desk.replica = _moved([one.replica for one in replicas.rows(desk)], desk.replica, rows)
    elif desk.view == "people":
        desk.person = _moved([one.name for one in people.rows(desk)], desk.person, rows)
    else:
        desk.selected = _moved([r.arrival.id for r in _selectable(desk)], desk.selected, rows)


@action("enter", "open", {"enter": "Open the selected request"}, views=_LISTS, need=3)
def _open(app: Operated, _: int) -> None:
    if app.desk.board.find(app.desk.selected) is None:
        _select(app, 1)
    if app.desk.selected is not None:
        app.dialog = Detail(app.press)


@action("enter", "requests", {"enter": "Show the selected tenant's requests"}, views=("people",))
def _open_person(app: Operated, _: int) -> None:
    if app.desk.person is not None:
        app.desk.view, app.desk.filter = "live", TENANT_FILTER + app.desk.person


@action(
    "s",
    "sort",
    {"s": "Sort by the next column", "S": "Sort the other way"},
    views=("live", "people", "predictor", "cache"),
)
def _sort(app: Operated, which: int) -> None:
    turn, reverse = app.desk.sorts.get(app.desk.view, (0, False))
    app.desk.sorts[app.desk.view] = (turn, not reverse) if which else (turn + 1, False)
    app.desk.people_order = {}


@action(
    "/",
    "filter",
    {
        "/": "Filter by id, tenant, class, model, state or text",
        "escape": "Clear the filter and the selection",
    },
    need=3,
)
def _filter(app: Operated, which: int) -> None:
    desk = app.desk
    if which:
        desk.filter, desk.selected, desk.person, desk.rival = "", None, None, None
        desk.model = desk.replica = None
    else:
        fields = {"Show only what holds this text (empty shows all)": desk.filter}
        app.dialog = Form("Filter", fields, partial(setattr, desk, "filter"))


@action("r", "replay", {"r": "Pick a recording to replay; serving goes on"}, "private", need=6)
def _replay(app: Operated, _: int) -> None:
    desk = app.desk
    own = sorted(desk.recordings_dir.glob("*.jsonl")) if desk.recordings_dir else []
    stories = recordings.bundled() | {p: p.name for p in reversed(own[-_LISTED_RECORDINGS:])}

    def play(path: str | Path) -> None:
        try:
            desk.player = Player(Path(path).expanduser())
        except (OSError, RuntimeError):
            raise InferQueueError(f"There is no file at {str(path)[:200]}.") from None
        desk.selected = desk.timeline_end_s = None

    def ask() -> None:
        app.dialog = Form("Replay", {"The recording's path": ""}, play)

    plays: list[tuple[str, Callable[[], object]]] = [
        (story, partial(play, path)) for path, story in stories.items()
    ]
    plays.append(("Another file...", ask))
    choices: list[Choice] = [
        (str(number) * (number < 10), *choice) for number, choice in enumerate(plays, start=1)
    ]
    lead = "Pick a recording." + " Serving goes on meanwhile." * bool(desk.live)
    app.dialog = Menu("Replay", lead, choices)


@action("ctrl+p", "find", {"ctrl+p": "Find any action by name"}, need=7)
def _palette(app: Operated, _: int) -> None:
    app.open_palette()


@action("tab", "view", {"tab": "Next view", "shift+tab": "Previous view"}, need=0)
def _view(app: Operated, which: int) -> None:
    views = app.desk.views
    app.desk.view = views[(views.index(app.desk.view) + (1, -1)[which]) % len(views)]


@action("?", "help", {"?": "Explain the keys, the figures and the policies"}, need=-1)
def _help(app: Operated, _: int) -> None:
    app.open_help()


@action("q", "quit", {"q": "Quit, detach, or come back from a replay"}, need=-1)
def _quit(app: Operated, _: int) -> None:
    desk = app.desk
    ledger = desk.board.ledger
    if desk.player is not None and desk.live is not None:
        desk.player = desk.selected = desk.rival = desk.timeline_end_s = None
    elif desk.role != "owner":
        app.leave("quit")
    elif not ledger.live and not (ledger.header and ledger.header.address):
        app.send(cmd.Stop(0))
    else:
        drain = "Stop: refuse new work, and let what is in flight finish"
        choices: list[Choice] = [
            ("s", drain, partial(app.send, cmd.Stop())),
            ("q", "Stop now, cancelling what is in flight", partial(app.send, cmd.Stop(0))),
            ("d", "Detach: go on serving without this screen", partial(app.leave, "detach")),
        ]
        app.dialog = Menu("Quit", f"{len(ledger.live)} requests are in flight.", choices)
