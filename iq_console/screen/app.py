"""The console: a client of one link, which only folds events and draws them."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from textual import events
from textual.app import App, ComposeResult, SystemCommand
from textual.filter import LineFilter
from textual.screen import Screen
from textual.widgets import ContentSwitcher

import recordings
from iq_console.screen import actions
from iq_console.screen.analyst import Analyst
from iq_console.screen.canvas import AsciiFilter, Canvas
from iq_console.screen.desk import Desk
from iq_console.screen.dialogs import Detail, Form, Help, Menu
from iq_console.screen.layout import compose_views
from iq_console.screen.sources import Player
from iq_console.server import commands as cmd
from scheduler.errors import InferQueueError

Parting = Literal["detach", "gone", "quit"]
_TICK_S = 1 / 3
_CELLS_A_SECOND = 32_000  # a larger screen is repainted less often, to spare the SSH link
_AFTER_COMMAND_S = 0.06
_IDLE_REPAINT_S = 5.0
_ATTENTION_S, _FRUGAL_REPAINT_S = 30.0, 2.0
_LISTED_RECORDINGS = 12


class Console(App[Parting]):
    CSS_PATH = "console.tcss"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (72, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-low"), (22, "-usual"), (34, "-tall")]

    def __init__(self, desk: Desk, recordings_dir: Path | None = None, ascii: bool = False) -> None:
        self._ascii = [AsciiFilter()] if ascii else []
        super().__init__(ansi_color=True)
        self.desk = desk
        self.analyst = Analyst()
        self.theme = "ansi-dark"  # the terminal's own sixteen colours, so a light one works too
        self._recordings_dir = recordings_dir
        self._painted: tuple[object, ...] = ()
        self._painted_at = self._touched_at = -math.inf

    @property
    def player(self) -> Player:
        assert self.desk.player is not None
        return self.desk.player

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii]

    def compose(self) -> ComposeResult:
        return compose_views(self.desk)

    def on_mount(self) -> None:
        self.set_interval(_TICK_S, self.tick)
        self.call_after_refresh(self.tick)
        if self.desk.live is None and self.desk.player is None:
            self.ask_for_recording()

    def on_unmount(self) -> None:
        self.analyst.close()

    def tick(self) -> None:
        desk = self.desk
        for source in (desk.live, desk.player):
            if source is not None:
                source.advance()
        if desk.live is not None and desk.live.gone:
            self.exit("gone")
            return
        board = desk.board
        frugal = self._is_frugal()
        self.analyst.update(board, frugal)
        desk.what_if, desk.what_if_trouble = self.analyst.result, self.analyst.trouble
        if desk.lab_playing and desk.view == "capacity":
            desk.lab.step()
        moving = board.ledger.live or desk.player
        shown = (
            (id(board), board.version, id(desk.what_if), desk.what_if_trouble, desk.lab.now),
            board.now if moving else board.now // _IDLE_REPAINT_S,
            desk.notice[1] > time.monotonic(),
        )
        rest_s = _FRUGAL_REPAINT_S if frugal else self.size.area / _CELLS_A_SECOND
        resting = rest_s > _TICK_S and time.monotonic() - self._painted_at < rest_s
        if shown != self._painted and not resting:
            self._painted, self._painted_at = shown, time.monotonic()
            self.repaint()

    def _is_frugal(self) -> bool:
        """A model on the CPU loses what the screen takes, so an untouched screen takes little."""
        ledger = self.desk.board.ledger
        on_cpu = (
            ledger.header and ledger.header.source == "real" and not ledger.header.model.gpu_layers
        )
        untouched = time.monotonic() - self._touched_at > _ATTENTION_S
        return bool(on_cpu and untouched and self.desk.player is None)

    def repaint(self) -> None:
        if not self.screen_stack:
            return
        for switcher in self.screen_stack[0].query(ContentSwitcher):
            switcher.current = self.desk.view
        for screen in self.screen_stack:
            for canvas in screen.query(Canvas):
                canvas.repaint()

    def press(self, key: str) -> bool:
        """Returns whether the key belongs to an action."""
        self._touched_at = time.monotonic()
        for one in actions.available(self.desk):
            if key in one.keys:
                one.handler(self, list(one.keys).index(key))
                self.repaint()
                return True
        return False

    def on_key(self, event: events.Key) -> None:
        typed = event.character if event.is_printable and event.key != "space" else event.key
        if len(self.screen_stack) == 1 and self.press({"=": "+"}.get(typed or "", typed or "")):
            event.prevent_default()

    def on_canvas_wheeled(self, event: Canvas.Wheeled) -> None:
        self.press(event.key)

    def on_canvas_clicked(self, event: Canvas.Clicked) -> None:
        desk, spot = self.desk, event.spot
        match spot.kind, spot.value:
            case "request", int(id) if id == desk.selected:
                self.open_request()
            case "request", int(id):
                desk.selected = id
            case "key", str(key):
                self.press(key)
            case "view", str(view):
                desk.view = view
            case "rival", str(policy):
                desk.rival = None if policy == desk.rival else policy
            case "time", _:
                tape, share = self.player.tape, (event.x - spot.left) / (spot.right - spot.left - 1)
                self.player.seek(tape.start_s + share * (tape.end_s - tape.start_s))
        self.repaint()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for one in actions.available(self.desk):
            for key, text in one.keys.items():
                yield SystemCommand(
                    text, f"key: {key}".replace("[", "\\["), partial(self.press, key)
                )

    def send(self, command: cmd.Command) -> None:
        if self.desk.live is not None:
            self.desk.live.link.send(command)
            self.set_timer(_AFTER_COMMAND_S, self.tick)

    def open_help(self) -> None:
        self.push_screen(Help())

    def open_request(self) -> None:
        self.push_screen(Detail(self.desk, self.press))

    def ask_for_prompt(self) -> None:
        def submit(text: str) -> None:
            if text:
                self.send(cmd.TypePrompt(text))

        self.push_screen(Form("New prompt", {"What should the model answer?": ""}, submit))

    def ask_for_filter(self) -> None:
        def submit(text: str) -> None:
            self.desk.filter, self._painted = text, ()

        fields = {"Show only what holds this text (empty shows all)": self.desk.filter}
        self.push_screen(Form("Filter", fields, submit))

    def ask_for_burst(self) -> None:
        def submit(size: str, mix: str, workload: str) -> None:
            path = str(Path(workload).expanduser().absolute()) if workload else ""
            if path and not Path(path).is_file():
                raise InferQueueError(f"There is no file at {path}.")
            try:
                fields = {"size": size, "mix": mix.lower(), "workload": path}
                self.send(msgspec.convert(fields, cmd.Burst, strict=False))
            except msgspec.ValidationError:
                raise InferQueueError(
                    f"The size is 1 to {cmd.MAX_BURST}, and the mix is mixed, short or long."
                ) from None

        fields = {
            f"Size, 1 to {cmd.MAX_BURST}": str(cmd.BURST_SIZE),
            "Mix: mixed, short or long": "mixed",
            "Workload file (empty for the built-in prompts)": "",
        }
        self.push_screen(Form("Burst", fields, submit))

    def ask_for_recording(self) -> None:
        own = sorted(self._recordings_dir.glob("*.jsonl")) if self._recordings_dir else []
        choices = recordings.bundled() | {p: p.name for p in reversed(own[-_LISTED_RECORDINGS:])}

        def play(path: str | Path) -> None:
            self.desk.player = Player(Path(path).expanduser())
            self.desk.selected = self.desk.timeline_end_s = None

        def chosen(position: int | None) -> None:
            if position == len(choices):
                self.push_screen(Form("Replay", {"The recording's path": ""}, play))
            elif position is not None:
                try:
                    play(list(choices)[position])
                except InferQueueError as error:
                    actions.say(self.desk, str(error))

        lead = "Pick a recording." + " Serving goes on meanwhile." * bool(self.desk.live)
        self.push_screen(
            Menu("Replay", lead, [*choices.values(), "Another file..."], "123456789"), chosen
        )

    async def action_quit(self) -> None:
        if len(self.screen_stack) == 1:
            self.leave()

    action_help_quit = action_quit  # type: ignore[assignment]

    def leave(self) -> None:
        desk = self.desk
        if desk.player is not None and desk.live is not None:
            desk.player = desk.selected = desk.rival = desk.timeline_end_s = None
            return
        if desk.role != "owner":
            self.exit("quit")
            return
        ledger = desk.board.ledger
        if not ledger.live and not (ledger.header and ledger.header.address):
            self.send(cmd.Stop(0))
            return

        def chosen(position: int | None) -> None:
            if position == 2:
                self.exit("detach")
            elif position is not None:
                self.send(cmd.Stop(0 if position else None))

        choices = (
            "Stop: refuse new work, and let what is in flight finish",
            "Stop now, cancelling what is in flight",
            "Detach: go on serving without this screen",
        )
        self.push_screen(
            Menu("Quit", f"{len(ledger.live)} requests are in flight.", choices, "sqd"), chosen
        )
