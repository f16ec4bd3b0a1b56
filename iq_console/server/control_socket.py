"""The state directory's lock and control socket, by which `attach` and `stop` find a server."""

from __future__ import annotations

import fcntl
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

from iq_console.server.commands import Command
from scheduler.core.events import AnyEvent
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.event_json import DECODE_ERRORS, decode, encode

_SOCKET = "control.sock"
_LOCK = "lock"
_SEND_EVERY_S = 0.1
_MAX_COMMAND_BYTES = 8 << 20
_MAX_UNREAD_BATCHES = 50


@contextmanager
def _socket_path(state_dir: Path) -> Iterator[str]:
    """A socket's path may have only about 100 bytes, so a long one goes through a descriptor."""
    if len(os.fsencode(state_dir / _SOCKET)) < 100:
        yield str(state_dir / _SOCKET)
        return
    folder = os.open(state_dir, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


def lock_holder(state_dir: Path) -> str | None:
    """What the process that holds this directory says of itself, if there is one."""
    with suppress(OSError), (state_dir / _LOCK).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip()
    return None


class StateLock:
    """The kernel lets go of it however the process ends. Raises OSError if it cannot be made."""

    def __init__(self, state_dir: Path) -> None:
        state_dir.mkdir(0o700, parents=True, exist_ok=True)
        self._path = state_dir / _LOCK
        self._file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InferQueueError(
                f"InferQueue is already running on {state_dir} ({lock_holder(state_dir)}). Watch it "
                f"with `iq-console attach --state-dir {state_dir}`, end it with `iq-console stop "
                f"--state-dir {state_dir}`, or give another --state-dir and --port."
            ) from None
        self.describe("starting")

    @property
    def stands(self) -> bool:
        """Whether its file is still the one at its path."""
        with suppress(OSError):
            return os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        return False

    def describe(self, text: str) -> None:
        with suppress(OSError):
            self._file.truncate(0)
            self._file.write(f"pid {os.getpid()}, {text}\n".encode(errors="replace"))

    def close(self) -> None:
        self._file.close()


def _is_owner(connection: socket.socket) -> bool:
    if not hasattr(socket, "SO_PEERCRED"):
        return True  # the socket's mode is then the only guard
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("3i", credentials)[1] in (0, os.geteuid())


class ControlSocket:
    """Events go out and commands come in, each as a line of JSON."""

    def __init__(self, state_dir: Path, perform: Callable[[Command], None]) -> None:
        self.hub: EventBus | None = None  # until there is one, only commands pass
        self._path = state_dir / _SOCKET
        self._perform = perform
        self._closing = threading.Event()
        self._path.unlink(missing_ok=True)
        self._socket = socket.socket(socket.AF_UNIX)
        with _socket_path(state_dir) as path:
            self._socket.bind(path)
        self._path.chmod(0o600)  # nobody can connect before it listens
        self._made = self._path.stat()
        self._socket.listen()
        threading.Thread(target=self._accept, name="control", daemon=True).start()

    @property
    def stands(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(self._path.stat(), self._made)
        return False

    def close(self) -> None:
        self._closing.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with suppress(OSError):
            if self.stands:
                self._path.unlink()

    def _accept(self) -> None:
        while not self._closing.is_set():
            try:
                connection, _ = self._socket.accept()
            except OSError:
                self._closing.wait(_SEND_EVERY_S)
                continue
            if _is_owner(connection):
                threading.Thread(
                    target=self._tell, args=[connection], name="viewer", daemon=True
                ).start()
            else:
                connection.close()

    def _tell(self, connection: socket.socket) -> None:
        feed = None
        listening = threading.Thread(
            target=self._listen, args=[connection], name="viewer", daemon=True
        )
        listening.start()
        with connection, suppress(OSError):
            while listening.is_alive():
                last = self._closing.is_set()
                if feed := feed or (self.hub and self.hub.subscribe()):
                    connection.sendall(b"".join(encode(event) + b"\n" for event in feed.take()))
                if last:
                    connection.shutdown(socket.SHUT_RDWR)
                self._closing.wait(_SEND_EVERY_S)
        if feed:
            feed.close()

    def _listen(self, connection: socket.socket) -> None:
        with suppress(OSError, *DECODE_ERRORS), connection.makefile("rb") as lines:
            while line := lines.readline(_MAX_COMMAND_BYTES):
                self._perform(msgspec.json.decode(line, type=Command))


class SocketLink:
    """A console's link to a server in another process."""

    def __init__(self, state_dir: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            with _socket_path(state_dir) as path:
                self._socket.connect(path)
        except OSError as error:
            self._socket.close()
            if isinstance(error, PermissionError):
                problem = f"{describe_os_error(error)}: only its owner can reach the server on {state_dir}."
            elif holder := lock_holder(state_dir):
                problem = f"The server on {state_dir} ({holder}) is not answering yet. Try again."
            else:
                problem = (
                    f"No InferQueue is running on {state_dir}. Start one with `iq-console serve`, "
                    "or give the --state-dir that it was started with."
                )
            raise InferQueueError(problem) from None
        # Bounded, so that a stalled screen leaves its backlog to the server, which skips ahead.
        self._batches: queue.Queue[list[AnyEvent] | None] = queue.Queue(_MAX_UNREAD_BATCHES)
        self._gone = False
        threading.Thread(target=self._read, name="link", daemon=True).start()

    def _read(self) -> None:
        rest = b""
        with suppress(OSError, *DECODE_ERRORS):
            while data := self._socket.recv(1 << 20):
                *lines, rest = (rest + data).split(b"\n")
                self._batches.put([decode(line) for line in lines])
        self._batches.put(None)

    def take_events(self) -> list[AnyEvent] | None:
        events: list[AnyEvent] = []
        while not self._gone and not self._batches.empty():
            batch = self._batches.get()
            self._gone = batch is None
            events += batch or ()
        return None if self._gone and not events else events

    def send(self, command: Command) -> None:
        with suppress(OSError):
            self._socket.sendall(msgspec.json.encode(command) + b"\n")

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def wait_until_unlocked(state_dir: Path, link: SocketLink) -> None:
    while lock_holder(state_dir) is not None:
        link.take_events()
        time.sleep(_SEND_EVERY_S)
