"""A helper process of this package, and the channel to it. It ends when its parent does."""

from __future__ import annotations

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: object) -> None:
        self._connection.send(message)

    def fileno(self) -> int:
        return self._connection.fileno()

    def __iter__(self) -> Iterator[Any]:
        """Each as it comes, until the other side has finished."""
        with suppress(EOFError, OSError):
            while True:
                yield self._connection.recv()

    def receive(self, most: int, timeout_s: float | None = None) -> list[Any] | None:
        """What has arrived, waiting only for the first. None once the other side has finished."""
        messages: list[Any] = []
        try:
            while len(messages) < most and self._connection.poll(0 if messages else timeout_s):
                messages.append(self._connection.recv())
        except (EOFError, OSError):
            return messages or None
        return messages


@contextmanager
def parent_channel() -> Iterator[Channel]:
    with suppress(BrokenPipeError, ConnectionResetError):
        yield Channel(int(sys.argv[1]))


class HelperProcess(Channel):
    """`send` never blocks."""

    def __init__(self, module: str, environment: Mapping[str, str] = os.environ) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P keeps the operator's folder, with any `scheduler` of its own, off the path.
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of the terminal's signals
                env={**environment, "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )
        super().__init__(os.dup(self._socket.fileno()))
        self.pid = self._process.pid
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._last_stderr_line: deque[bytes] = deque(maxlen=1)
        self._closed = False
        for work in (self._send_loop, self._read_stderr):
            threading.Thread(target=work, name=module, daemon=True).start()

    def send(self, message: object) -> None:
        if not self._closed:
            self._outbox.put(message)

    def _send_loop(self) -> None:
        with self._socket, suppress(OSError):
            while (message := self._outbox.get()) is not None:
                super().send(message)
            self._socket.shutdown(socket.SHUT_WR)

    def _read_stderr(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            self._last_stderr_line.extend(lines)

    def close(self, wait_s: float) -> str:
        """Let it finish for so long, then kill it and all that it started. Returns how it ended."""
        first = not self._closed
        self._closed = True
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_s)
        if first:  # later, its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        words = b"".join(self._last_stderr_line).decode(errors="replace").strip()[:300]
        return f"status {self._process.wait()}. {words}".strip()
