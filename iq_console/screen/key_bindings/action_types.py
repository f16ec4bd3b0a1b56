"""Defines the types that declare a keyboard shortcut, and the app interface that handlers use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from iq_console.screen.dialogs import Dialog
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.server.operator_command_types import Command
from scheduler.telemetry.request_log import RequestLog

# Why the console closed: the operator detached or quit, or the server has gone.
ExitReason = Literal["detach", "gone", "quit"]
# A read-only screen has only the actions that are available "always".
Availability = Literal["always", "not_read_only", "live", "replay"]


class ActionContext(Protocol):
    """The part of the console's app that a key's handler may use."""

    ui: UiState
    dialog: Dialog | None  # Setting this opens a dialog.

    def send(self, command: Command) -> None:
        """Sends a command to the live server. A read-only screen sends nothing."""

    def run_key(self, key: str) -> None:
        """Runs the action that is bound to a key in the current view, even if a dialog is open."""

    def open_help(self) -> None: ...

    def open_palette(self) -> None:
        """Opens the menu in which any available action can be found by its description."""

    def close(self, reason: ExitReason) -> None: ...


class Key(NamedTuple):
    """One keyboard shortcut, with its handler and its description for the help and the palette."""

    name: str  # A typed character, or Textual's name for the key.
    description: str
    handler: Callable[[ActionContext], None]


@dataclass(frozen=True, eq=False)
class Action:
    """Related keys that share one entry in the footer, such as "-/+ speed"."""

    key_hint: str  # The keys, as the footer writes them.
    label: str
    keys: list[Key]
    availability: Availability = "always"
    views: tuple[str, ...] = VIEWS
    drop_order: int = 2  # A narrow footer drops the action with the highest number first.
    # An action is not offered on a server where it could not work, such as one of only upstreams.
    works_on: Callable[[RequestLog], bool] = lambda _: True

    def is_available(self, ui: UiState) -> bool:
        if ui.view not in self.views or not self.works_on(ui.dashboard.request_log):
            return False
        match self.availability:
            case "always":
                return True
            case "not_read_only":
                return not ui.read_only
            case "live":
                return ui.can_control_server
            case "replay":
                return ui.replay is not None and not ui.read_only
