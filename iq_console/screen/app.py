"""The console: a client of one link, which only folds events and draws them."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial

from textual import events
from textual.app import App, ComposeResult
from textual.filter import LineFilter
from textual.geometry import Region
from textual.timer import Timer

from iq_console.screen import help_text
from iq_console.screen.dialogs import Dialog, Menu, Pager
from iq_console.screen.header import draw_header
from iq_console.screen.keys import registry
from iq_console.screen.keys.action import ExitReason
from iq_console.screen.layout import arrange
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.state.what_if_runner import WhatIfRunner
from iq_console.screen.widgets.canvas import AsciiFilter, Canvas
from iq_console.screen.widgets.pane_content import PaneContent
from iq_console.server import commands as cmd
from scheduler.errors import InferQueueError

_TICK_S = 1 / 3
_CELLS_A_SECOND = 32_000  # a larger screen is repainted less often, to spare the SSH link
_AFTER_INPUT_S = 0.06
_ATTENTION_S = 30.0
_FRUGAL_REPAINT_S = 2.0
_MOST_PANES = 5
_ALIASES = {"=": "+", "ctrl+c": "q", "ctrl+q": "q"}


class ConsoleApp(App[ExitReason]):
    CSS_PATH = "console.tcss"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, ui: UiState, ascii: bool = False) -> None:
        self._ascii = [AsciiFilter()] if ascii else []
        super().__init__(ansi_color=True)
        self.ui = ui
        self.dialog: Dialog | None = None
        self.what_if_runner = WhatIfRunner()
        self.theme = "ansi-dark"  # the terminal's own sixteen colours, so a light one works too
        self._header, self._footer, self._dialog = map(Canvas, ("header", "footer", "dialog"))
        self._panes = [Canvas() for _ in range(_MOST_PANES)]
        self._painted: tuple[object, ...] = ()
        self._painted_at = self._touched_at = self._ticked_at = -math.inf
        self._ticker: Timer | None = None
        self._repaint_due = self._tick_due = False

    @property
    def player(self) -> ReplaySource:
        assert self.ui.player is not None
        return self.ui.player

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._ascii]

    def compose(self) -> ComposeResult:
        return (self._header, self._footer, self._dialog, *self._panes)

    def on_mount(self) -> None:
        self._ticker = self.set_interval(_TICK_S, self.tick)
        self.call_after_refresh(self.tick)
        if self.ui.live is None and self.ui.player is None:
            self.press("r")

    def on_unmount(self) -> None:
        self.what_if_runner.close()

    def tick(self) -> None:
        ui = self.ui
        self._tick_due = False
        self._ticked_at = time.monotonic()
        error = ui.dashboard.last_error
        for source in (ui.live, ui.player):
            if source is not None:
                source.advance()
        if ui.live is not None and ui.dashboard.last_error is not error:
            ui.notice = ("", 0.0)  # It may announce the very action that the server refused.
        if ui.live is not None and ui.live.server_gone:
            self.exit("gone")
            return
        dashboard = ui.dashboard
        frugal = self._is_frugal()
        self.what_if_runner.update(dashboard, frugal)
        ui.what_if = self.what_if_runner.result
        ui.what_if_error = self.what_if_runner.error
        if ui.lab_playing and ui.view == "capacity":
            ui.lab.step()
        moving = dashboard.request_log.live or ui.player
        shown = (
            (id(dashboard), dashboard.version, id(ui.what_if), ui.what_if_error, ui.lab.now),
            dashboard.now if moving else int(dashboard.now),
            ui.notice[1] > time.monotonic(),
        )
        rest_s = _FRUGAL_REPAINT_S if frugal else self.size.area / _CELLS_A_SECOND
        resting = rest_s > _TICK_S and time.monotonic() - self._painted_at < rest_s
        if shown != self._painted and not resting:
            self._painted = shown
            self._painted_at = time.monotonic()
            self.repaint()

    def _is_frugal(self) -> bool:
        """A model on the CPU loses what the screen takes, so an untouched screen takes little."""
        request_log = self.ui.dashboard.request_log
        on_cpu = (
            request_log.header
            and request_log.header.source == "real"
            and not request_log.header.model.gpu_layers
        )
        untouched = time.monotonic() - self._touched_at > _ATTENTION_S
        return bool(on_cpu and untouched and self.ui.player is None)

    def repaint(self) -> None:
        ui, (width, height) = self.ui, self.size
        self._repaint_due = False
        if not self._panes[-1].is_mounted or min(width, height) < 1:
            return
        top = draw_header(ui, width, height)
        rows = min(len(top.lines), height - 1)
        self._header.show(top, Region(0, 0, width, rows))
        self._footer.show(help_text.footer(ui, width), Region(0, height - 1, width, 1))
        placed = arrange(ui, Region(0, rows, width, height - rows - 1))
        for canvas in self._panes:
            painter, region = next(placed, (None, Region()))
            if painter is None or min(region.size) < 3:
                canvas.show(PaneContent(), Region())
            else:
                canvas.show(painter(ui, region.width - 2, region.height - 2), region)
        picture = PaneContent()
        region = Region()
        if self.dialog is not None and width > 4 and height > 2:
            own = min(self.dialog.width, width)
            picture = self.dialog.paint(ui, own - 4, height - 2)
            rows = min(len(picture.lines) + 2, height)
            region = Region((width - own) // 2, (height - rows) // 2, own, rows)
        self._dialog.show(picture, region)

    def _repaint_soon(self) -> None:
        """Once, after all the input that has come."""
        self._touched_at = time.monotonic()
        if not self._repaint_due:
            self._repaint_due = True
            self.call_later(self.repaint)
        # With a long queue a tick takes tens of milliseconds. One that is nearly due runs just
        # after this key has been shown, so that the next key is less likely to wait for it.
        if self._ticker and self._touched_at - self._ticked_at > _TICK_S / 2:
            self._ticker.reset()
            self._tick_soon()

    def _tick_soon(self) -> None:
        if not self._tick_due:
            self._tick_due = True
            self.set_timer(_AFTER_INPUT_S, self.tick)

    def on_resize(self) -> None:
        self.call_later(self.repaint)

    async def on_event(self, event: events.Event) -> None:
        """Keys are taken here, in the order in which they came, and go to no widget."""
        if isinstance(event, events.Key):
            self.type(event.key, event.character or "" if event.is_printable else "")
        elif isinstance(event, events.Paste):
            if self.dialog is not None:
                self.type("paste", event.text)
        else:
            await super().on_event(event)

    def type(self, key: str, text: str = "") -> None:
        dialog = self.dialog
        try:
            if dialog is None:
                typed = key if key == "space" else text or key
                self.press(_ALIASES.get(typed, typed))
            elif key in ("escape", "ctrl+c") or not dialog.press(key, text):
                self.dialog = None if self.dialog is dialog else self.dialog
        except InferQueueError as error:
            self.dialog = None
            self.ui.show_notice(str(error))
        self._repaint_soon()

    def press(self, key: str) -> bool:
        """Returns whether the key belongs to an action."""
        for one in registry.available(self.ui):
            if key in one.keys:
                one.handler(self, list(one.keys).index(key))
                return True
        return False

    def on_canvas_wheeled(self, event: Canvas.Wheeled) -> None:
        self.type(event.key)

    def on_canvas_clicked(self, event: Canvas.Clicked) -> None:
        desk = self.ui
        spot = event.spot
        if (self.dialog is not None) != (spot.kind == "choice"):
            return
        match spot.kind, spot.value:
            case "choice", int(position):
                self.type("click", str(position))
            case (("request" | "person"), chosen) if chosen in (
                desk.selected_request,
                desk.selected_tenant,
            ):
                self.press("enter")
            case "request", int(id):
                desk.selected_request = id
            case "person", str(name):
                desk.selected_tenant = name
            case "model", str(name):
                desk.selected_model = name
            case "replica", str(name):
                desk.selected_replica = name
            case "key", str(key):
                self.press(key)
            case "view", str(view):
                desk.view = view
            case "rival", str(policy):
                desk.compared_policy = None if policy == desk.compared_policy else policy
            case "time", _ if desk.player is not None:
                tape = self.player.recording
                share = (event.x - spot.left) / (spot.right - spot.left - 1)
                self.player.seek(tape.start_s + share * (tape.end_s - tape.start_s))
        self._repaint_soon()

    def send(self, command: cmd.Command) -> None:
        if self.ui.live is not None and not self.ui.read_only:
            self.ui.live.link.send(command)
            self._tick_soon()

    def open_help(self) -> None:
        self.dialog = Pager("Help", help_text.help_lines)

    def open_palette(self) -> None:
        available = (one.keys.items() for one in registry.available(self.ui))
        choices = [(key, text, partial(self.press, key)) for own in available for key, text in own]
        self.dialog = Menu("Find an action", "", choices)

    def leave(self, parting: ExitReason) -> None:
        self.exit(parting)
