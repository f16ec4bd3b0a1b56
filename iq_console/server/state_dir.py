"""A server's hold on its state directory, which it makes again if it is removed."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from iq_console.server.commands import Command
from iq_console.server.control_socket import ControlSocket, StateLock
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.telemetry.event_bus import EventBus

_SAID_FOR_S = 60.0


class StateDirectory:
    def __init__(self, path: Path, perform: Callable[[Command], None]) -> None:
        """Raises if another server has it. One that cannot be written is only said to be."""
        self._path = path
        self._perform = perform
        self._lock: StateLock | None = None
        self._socket: ControlSocket | None = None
        self._hub: EventBus | None = None
        self._trouble = ""
        self._trouble_until_s = float("inf")
        self._open()

    @property
    def writable(self) -> bool:
        return self._lock is not None

    def follow(self, bus: EventBus) -> None:
        self._hub = bus
        if self._lock is not None:
            self._lock.describe(f"{bus.header.model.name} on {bus.header.address or 'no port'}")
        if self._socket is not None:
            self._socket.hub = bus
        if self._trouble:
            bus.set_status("state", False, self._trouble)

    def mend(self) -> None:
        """Call every so often, once there is a hub."""
        assert self._hub is not None
        if self._lock and self._socket and not (self._lock.stands and self._socket.stands):
            self.close()
            self._trouble = f"{self._path} was removed, with its recordings, and is made again."
            self._trouble_until_s = time.monotonic() + _SAID_FOR_S
            try:
                self._open()
            except InferQueueError:
                self._trouble = f"Another server has taken {self._path}, so attach will find it."
                self._trouble_until_s = float("inf")
            self.follow(self._hub)
        elif time.monotonic() > self._trouble_until_s:
            self._trouble = ""
            self._trouble_until_s = float("inf")
            self._hub.set_status("state", True, "made again")

    def close(self) -> None:
        for part in (self._socket, self._lock):
            if part is not None:
                part.close()
        self._socket = self._lock = None

    def _open(self) -> None:
        try:
            self._lock = StateLock(self._path)
            self._socket = ControlSocket(self._path, self._perform)
        except OSError as error:
            cause = f"{describe_os_error(error)}: cannot use {self._path}"
            self._trouble = f"{cause}, so attach and stop will not work."
            self._trouble_until_s = float("inf")
