"""The actions that change only what is on show."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import recordings
from iq_console.screen.dialogs import Choice, Detail, Form, Menu
from iq_console.screen.keys.action import ActionContext, Actions
from iq_console.screen.panes import (
    models,
    people,
    predictor_accuracy,
    prefix_cache,
    replicas,
    request_lists,
    timeline,
)
from iq_console.screen.panes.capacity import KNOBS
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import TENANT_FILTER, UiState
from iq_console.screen.widgets.pane_content import MOVES, POLICY_KEYS, POLICY_RANGE
from iq_console.server import commands as cmd
from scheduler.core.events import RequestRecord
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
def _show_policy(app: ActionContext, which: int) -> None:
    app.ui.compared_policy = list(LIVE)[which]


@action("space", "pause", {"space": "Pause or play"}, "replay", need=1)
def _pause(app: ActionContext, _: int) -> None:
    app.player.toggle()


@action(".", "step", {".": "Step to the next event"}, "replay", need=4)
def _step(app: ActionContext, _: int) -> None:
    app.player.step()


@action("-/+", "speed", {"-": "Play slower", "+": "Play faster"}, "replay", need=3)
def _speed(app: ActionContext, which: int) -> None:
    app.player.change_speed((-1, 1)[which])


@action(
    "[/]", "marks", {"[": "Jump to the mark before", "]": "Jump to the next mark"}, "replay", need=4
)
def _jump(app: ActionContext, which: int) -> None:
    app.player.jump(forward=bool(which))


@action(
    "←/→", "pan", {"left": "Pan back in time", "right": "Pan forward in time"}, views=("timeline",)
)
def _pan(app: ActionContext, which: int) -> None:
    ui = app.ui
    start_s, end_s = timeline.bounds(ui)
    ui.timeline_span_s = end_s - start_s
    end_s = max(1.0, end_s + (-1, 1)[which] * ui.timeline_span_s / 4)
    ui.timeline_end_s = end_s if end_s < ui.dashboard.now else None


@action(
    "i/o/0",
    "zoom",
    {"i": "Zoom in", "o": "Zoom out", "0": "Fit the timeline, and follow the present"},
    views=("timeline",),
)
def _zoom(app: ActionContext, which: int) -> None:
    ui = app.ui
    start_s, end_s = timeline.bounds(ui)
    if which == 2:
        ui.timeline_span_s = ui.timeline_end_s = None
    else:
        ui.timeline_span_s = min(86400.0, max(0.5, (end_s - start_s) * (0.5, 2)[which]))


@action(
    "s",
    "beside",
    {"s": "Put the last burst under two policies side by side"},
    views=("timeline",),
)
def _side_by_side(app: ActionContext, _: int) -> None:
    app.ui.side_by_side = not app.ui.side_by_side


@action(
    "p", "rival", {"p": "Pick out the next policy's what-if"}, views=("timeline", "compare"), need=3
)
def _rival(app: ActionContext, _: int) -> None:
    choices = [None, *LIVE]
    app.ui.compared_policy = choices[(choices.index(app.ui.compared_policy) + 1) % len(choices)]


@action(
    "↑/↓",
    "knob",
    {"up": "Choose the lab's knob above", "down": "Choose the lab's knob below"},
    views=("capacity",),
)
def _choose_knob(app: ActionContext, which: int) -> None:
    app.ui.lab_knob = (app.ui.lab_knob + (-1, 1)[which]) % len(KNOBS)


@action(
    "←/→",
    "turn",
    {"left": "Turn the lab's knob down", "right": "Turn the lab's knob up"},
    views=("capacity",),
)
def _turn_knob(app: ActionContext, which: int) -> None:
    name, _, step, least, most = KNOBS[app.ui.lab_knob]
    value = getattr(app.ui.lab, name) + (-step, step)[which]
    setattr(app.ui.lab, name, min(most, max(least, value)))


@action("g", "play", {"g": "Play or pause the queue lab"}, views=("capacity",))
def _play_lab(app: ActionContext, _: int) -> None:
    app.ui.lab_playing = not app.ui.lab_playing


@action("e", "step", {"e": "Step the queue lab by a second"}, views=("capacity",))
def _step_lab(app: ActionContext, _: int) -> None:
    app.ui.lab_playing = False
    app.ui.lab.step()


@action("0", "reset", {"0": "Reset the queue lab"}, views=("capacity",))
def _reset_lab(app: ActionContext, _: int) -> None:
    app.ui.lab = app.ui.lab.reset()
    app.ui.lab_playing = False


@action("←/→", "seek", {"left": "Seek back", "right": "Seek forward"}, "replay")
def _seek(app: ActionContext, which: int) -> None:
    player = app.player
    stride_s = max(2.0, (player.recording.end_s - player.recording.start_s) / 50)
    player.seek(player.dashboard.now + (-stride_s, stride_s)[which])


def _selectable(ui: UiState) -> list[RequestRecord]:
    if ui.view == "timeline":
        return timeline.rows(ui)
    if ui.view == "predictor":
        return predictor_accuracy.worst_rows(ui)
    if ui.view == "cache":
        return prefix_cache.missed(ui)
    return [
        *request_lists.listed(ui, ui.dashboard.queue()),
        *request_lists.listed(ui, ui.dashboard.running()),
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
def _select(app: ActionContext, which: int) -> None:
    ui = app.ui
    rows = list(MOVES.values())[which]
    if ui.view == "log":
        ui.log_back = min(len(ui.dashboard.logged_events), max(0, ui.log_back - rows))
    elif ui.view == "models":
        ui.selected_model = _moved(
            [one.terms.name for one in models.rows(ui)], ui.selected_model, rows
        )
    elif ui.view == "replicas":
        ui.selected_replica = _moved(
            [one.replica for one in replicas.rows(ui)], ui.selected_replica, rows
        )
    elif ui.view == "people":
        ui.selected_tenant = _moved(
            [one.name for one in people.listed_tenants(ui)], ui.selected_tenant, rows
        )
    else:
        ui.selected_request = _moved(
            [r.arrival.id for r in _selectable(ui)], ui.selected_request, rows
        )


@action("enter", "open", {"enter": "Open the selected request"}, views=_LISTS, need=3)
def _open(app: ActionContext, _: int) -> None:
    if app.ui.dashboard.find(app.ui.selected_request) is None:
        _select(app, 1)
    if app.ui.selected_request is not None:
        app.dialog = Detail(app.press)


@action("enter", "requests", {"enter": "Show the selected tenant's requests"}, views=("people",))
def _open_person(app: ActionContext, _: int) -> None:
    if app.ui.selected_tenant is not None:
        app.ui.view = "live"
        app.ui.filter = TENANT_FILTER + app.ui.selected_tenant


@action(
    "s",
    "sort",
    {"s": "Sort by the next column", "S": "Sort the other way"},
    views=("live", "people", "predictor", "cache"),
)
def _sort(app: ActionContext, which: int) -> None:
    turn, reverse = app.ui.sorts.get(app.ui.view, (0, False))
    app.ui.sorts[app.ui.view] = (turn, not reverse) if which else (turn + 1, False)
    app.ui.people_order = {}


@action(
    "/",
    "filter",
    {
        "/": "Filter by id, tenant, class, model, state or text",
        "escape": "Clear the filter and the selection",
    },
    need=3,
)
def _filter(app: ActionContext, which: int) -> None:
    ui = app.ui
    if which:
        ui.filter = ""
        ui.selected_request = None
        ui.selected_tenant = None
        ui.compared_policy = None
        ui.selected_model = ui.selected_replica = None
    else:
        fields = {"Show only what holds this text (empty shows all)": ui.filter}
        app.dialog = Form("Filter", fields, partial(setattr, ui, "filter"))


@action("r", "replay", {"r": "Pick a recording to replay; serving goes on"}, "private", need=6)
def _replay(app: ActionContext, _: int) -> None:
    ui = app.ui
    own = sorted(ui.recordings_dir.glob("*.jsonl")) if ui.recordings_dir else []
    stories = recordings.bundled() | {p: p.name for p in reversed(own[-_LISTED_RECORDINGS:])}

    def play(path: str | Path) -> None:
        try:
            ui.player = ReplaySource(Path(path).expanduser())
        except (OSError, RuntimeError):
            raise InferQueueError(f"There is no file at {str(path)[:200]}.") from None
        ui.selected_request = ui.timeline_end_s = None

    def ask() -> None:
        app.dialog = Form("Replay", {"The recording's path": ""}, play)

    plays: list[tuple[str, Callable[[], object]]] = [
        (story, partial(play, path)) for path, story in stories.items()
    ]
    plays.append(("Another file...", ask))
    choices: list[Choice] = [
        (str(number) * (number < 10), *choice) for number, choice in enumerate(plays, start=1)
    ]
    lead = "Pick a recording." + " Serving goes on meanwhile." * bool(ui.live)
    app.dialog = Menu("Replay", lead, choices)


@action("ctrl+p", "find", {"ctrl+p": "Find any action by name"}, need=7)
def _palette(app: ActionContext, _: int) -> None:
    app.open_palette()


@action("tab", "view", {"tab": "Next view", "shift+tab": "Previous view"}, need=0)
def _view(app: ActionContext, which: int) -> None:
    views = app.ui.views
    app.ui.view = views[(views.index(app.ui.view) + (1, -1)[which]) % len(views)]


@action("?", "help", {"?": "Explain the keys, the figures and the policies"}, need=-1)
def _help(app: ActionContext, _: int) -> None:
    app.open_help()


@action("q", "quit", {"q": "Quit, detach, or come back from a replay"}, need=-1)
def _quit(app: ActionContext, _: int) -> None:
    ui = app.ui
    request_log = ui.dashboard.request_log
    if ui.player is not None and ui.live is not None:
        ui.player = ui.selected_request = ui.compared_policy = ui.timeline_end_s = None
    elif ui.role != "owner":
        app.leave("quit")
    elif not request_log.live and not (request_log.header and request_log.header.address):
        app.send(cmd.Stop(0))
    else:
        drain = "Stop: refuse new work, and let what is in flight finish"
        choices: list[Choice] = [
            ("s", drain, partial(app.send, cmd.Stop())),
            ("q", "Stop now, cancelling what is in flight", partial(app.send, cmd.Stop(0))),
            ("d", "Detach: go on serving without this screen", partial(app.leave, "detach")),
        ]
        app.dialog = Menu("Quit", f"{len(request_log.live)} requests are in flight.", choices)
