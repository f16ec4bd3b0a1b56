"""Both ends of the Unix socket through which `attach`, `status` and `stop` reach a server.

The server sends its events, and the client sends commands, each as one line of JSON. Only the
server's own user and root may connect.
"""

from __future__ import annotations

import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from iq_console.server.operator_command_types import Command
from iq_console.server.state_dir_lock import lock_holder
from scheduler.core.events import AnyEvent
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.event_json import DECODE_ERRORS, decode, encode

_SOCKET_NAME = "control.sock"
_MAX_SOCKET_PATH_BYTES = 100  # The kernel's own limit is a few bytes higher.
_POLL_INTERVAL_S = 0.1
_MAX_COMMAND_BYTES = 8 << 20
# A stalled console stops reading at this many batches of events. That leaves the backlog with the
# server, which skips ahead to a snapshot.
_MAX_UNREAD_BATCHES = 50


@contextmanager
def _socket_address(state_dir: Path) -> Iterator[str]:
    """Yields the control socket's path, by way of `/proc/self/fd` if it is too long for AF_UNIX."""
    path = state_dir / _SOCKET_NAME
    if len(os.fsencode(path)) < _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    folder = os.open(state_dir, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET_NAME}"
    finally:
        os.close(folder)


def _is_from_owner_or_root(connection: socket.socket) -> bool:
    if not hasattr(socket, "SO_PEERCRED"):
        return True  # Outside Linux, the mode of the socket's file is the only guard.
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _pid, uid, _gid = struct.unpack("3i", credentials)
    return uid in (0, os.geteuid())


class ControlSocket:
    """The server's end of the control socket. Each client gets two threads, one for each way."""

    def __init__(self, state_dir: Path, on_command: Callable[[Command], None]) -> None:
        self.bus: EventBus | None = None  # While the models load there is none, and no events.
        self._path = state_dir / _SOCKET_NAME
        self._on_command = on_command
        self._closing = threading.Event()
        self._path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        with _socket_address(state_dir) as address:
            self._socket.bind(address)
        self._path.chmod(0o600)  # This is in time, since nobody can connect before `listen`.
        self._file_stat = self._path.stat()
        self._socket.listen()
        threading.Thread(target=self._accept_clients, name="control", daemon=True).start()

    @property
    def is_in_place(self) -> bool:
        """Whether this socket's file is still at its path, and has not been removed or replaced."""
        try:
            return os.path.samestat(self._path.stat(), self._file_stat)
        except OSError:
            return False

    def close(self) -> None:
        self._closing.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with suppress(OSError):
            if self.is_in_place:
                self._path.unlink()

    def _accept_clients(self) -> None:
        while not self._closing.is_set():
            try:
                connection, _ = self._socket.accept()
            except OSError:
                self._closing.wait(_POLL_INTERVAL_S)
                continue
            if _is_from_owner_or_root(connection):
                self._start_client_thread(self._send_events, connection)
            else:
                connection.close()

    def _start_client_thread(
        self, target: Callable[[socket.socket], None], connection: socket.socket
    ) -> threading.Thread:
        thread = threading.Thread(target=target, args=[connection], name="viewer", daemon=True)
        thread.start()
        return thread

    def _send_events(self, connection: socket.socket) -> None:
        """Sends events to a client in batches, until the client leaves or the socket closes."""
        reader = self._start_client_thread(self._read_commands, connection)
        subscription = None
        with connection, suppress(OSError):
            while reader.is_alive():
                closing = self._closing.is_set()  # This is read first, so the last events go out.
                if subscription is None and self.bus is not None:
                    subscription = self.bus.subscribe()
                if subscription is not None:
                    events = subscription.take()
                    connection.sendall(b"".join(encode(event) + b"\n" for event in events))
                if closing:
                    connection.shutdown(socket.SHUT_RDWR)
                self._closing.wait(_POLL_INTERVAL_S)
        if subscription is not None:
            subscription.close()

    def _read_commands(self, connection: socket.socket) -> None:
        with suppress(OSError, *DECODE_ERRORS), connection.makefile("rb") as lines:
            while line := lines.readline(_MAX_COMMAND_BYTES):
                self._on_command(msgspec.json.decode(line, type=Command))


class SocketLink:
    """The client's end of the control socket: a `ServerLink` to a server in another process."""

    def __init__(self, state_dir: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with _socket_address(state_dir) as address:
                self._socket.connect(address)
        except OSError as error:
            self._socket.close()
            raise InferQueueError(_explain_failed_connection(error, state_dir)) from None
        # A None in this queue marks the end of the connection.
        self._batches: queue.Queue[list[AnyEvent] | None] = queue.Queue(_MAX_UNREAD_BATCHES)
        self._server_gone = False
        threading.Thread(target=self._read_events, name="link", daemon=True).start()

    def take_events(self) -> list[AnyEvent] | None:
        events: list[AnyEvent] = []
        while not self._server_gone and not self._batches.empty():
            batch = self._batches.get()
            if batch is None:
                self._server_gone = True
            else:
                events += batch
        return None if self._server_gone and not events else events

    def send(self, command: Command) -> None:
        with suppress(OSError):
            self._socket.sendall(msgspec.json.encode(command) + b"\n")

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _read_events(self) -> None:
        partial_line = b""
        with suppress(OSError, *DECODE_ERRORS):
            while data := self._socket.recv(1 << 20):
                *lines, partial_line = (partial_line + data).split(b"\n")
                self._batches.put([decode(line) for line in lines])
        self._batches.put(None)


def _explain_failed_connection(error: OSError, state_dir: Path) -> str:
    if isinstance(error, PermissionError):
        return f"{describe_os_error(error)}: only its owner can reach the server on {state_dir}."
    holder = lock_holder(state_dir)
    if holder:
        return f"The server on {state_dir} ({holder}) is not answering yet. Try again."
    return (
        f"No InferQueue is running on {state_dir}. Start one with `iq-console serve`, "
        "or give the --state-dir that it was started with."
    )


def wait_until_unlocked(state_dir: Path, link: SocketLink) -> None:
    """Blocks until the server that has locked `state_dir` exits.

    Meanwhile it reads and discards the events that the server sends over `link`.
    """
    while lock_holder(state_dir) is not None:
        link.take_events()
        time.sleep(_POLL_INTERVAL_S)
