"""What an action may ask of the app."""

from __future__ import annotations

from typing import Protocol

from iq_console.screen.desk import Desk
from iq_console.screen.sources import Player
from iq_console.server.commands import Command


class Operated(Protocol):
    desk: Desk

    @property
    def player(self) -> Player: ...

    def send(self, command: Command) -> None: ...

    def open_help(self) -> None: ...

    def open_request(self) -> None: ...

    def ask_for_prompt(self) -> None: ...

    def ask_for_filter(self) -> None: ...

    def ask_for_burst(self) -> None: ...

    def ask_for_recording(self) -> None: ...

    def leave(self) -> None: ...
