"""Actions, and what one may ask of the app."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from iq_console.screen.dialogs import Dialog
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.server.commands import Command

ExitReason = Literal["detach", "gone", "quit"]
# Live ones change the server. A read-only screen has neither those nor the private ones.
When = Literal["always", "private", "live", "replay"]


class ActionContext(Protocol):
    ui: UiState
    dialog: Dialog | None

    @property
    def player(self) -> ReplaySource: ...

    def send(self, command: Command) -> None: ...

    def press(self, key: str) -> bool: ...

    def open_help(self) -> None: ...

    def open_palette(self) -> None: ...

    def leave(self, parting: ExitReason) -> None: ...


Handler = Callable[[ActionContext, int], None]  # given which of the action's keys was pressed


@dataclass(frozen=True)
class Action:
    keys: dict[str, str]  # what each does
    shown: str  # its keys, as the footer writes them
    label: str
    when: When
    views: tuple[str, ...]
    need: int  # the higher, the sooner the footer leaves it out
    handler: Handler

    def applies(self, ui: UiState) -> bool:
        mode = "live" if ui.player is None and ui.live else "replay" if ui.player else ""
        allowed = ("always",) if ui.read_only else ("always", "private", mode)
        return self.when in allowed and ui.view in self.views


class Actions(list[Action]):
    def declare(
        self,
        shown: str,
        label: str,
        keys: dict[str, str],
        when: When = "always",
        views: tuple[str, ...] = VIEWS,
        need: int = 2,
    ) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.append(Action(keys, shown, label, when, views, need, handler))
            return handler

        return add
