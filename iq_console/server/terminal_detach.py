"""Lets a server that was started with its console go on serving without the terminal.

That happens when the operator detaches, and when the terminal goes away, as on a dropped SSH link.
"""

from __future__ import annotations

import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from scheduler.errors import InferQueueError

_PR_SET_PDEATHSIG = 1  # This is the number of the option in <linux/prctl.h>.
_FORWARDED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def require_terminal(instead: str) -> None:
    """Raises if there is no terminal for the console. `instead` tells the user what else to run."""
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        raise InferQueueError(
            "The console needs a terminal, and there is none here (over SSH, use ssh -t). "
            f"{instead}"
        )


def fork_for_detach() -> Callable[[], None]:
    """Forks, and returns in the child a function that gives the shell its prompt back.

    A shell waits for the process that it started, so that process cannot be the one that stays.
    The parent only waits for the child, and exits early if the child detaches. Call this before
    any thread starts.
    """
    detach_reader, detach_writer = os.pipe()
    child = os.fork()
    if child:
        os.close(detach_writer)
        _wait_for_child(child, detach_reader)
    os.close(detach_reader)
    _set_parent_death_signal(signal.SIGKILL)

    def detach() -> None:
        _set_parent_death_signal(0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.setsid()
        release_terminal()
        os.write(detach_writer, b"1")

    return detach


def _wait_for_child(child: int, detach_reader: int) -> NoReturn:
    """Forwards signals to the forked server, and exits as soon as that detaches or ends."""
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, lambda received, _: os.kill(child, received))
    if os.read(detach_reader, 1):
        os._exit(0)
    _, wait_status = os.waitpid(child, 0)
    status = os.waitstatus_to_exitcode(wait_status)
    os._exit(status if status >= 0 else 128 - status)  # A shell reports signal N as 128 + N.


def _set_parent_death_signal(number: int) -> None:
    """Has Linux send this process a signal when its parent dies. Zero turns that off."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def release_terminal() -> None:
    """Points stdin at a pipe that never has data, and stdout and stderr at /dev/null."""
    silent_input, _writer_kept_open = os.pipe()
    # A thread that the old stdin has just woken will read from this pipe, and must not hang.
    os.set_blocking(silent_input, False)
    os.dup2(silent_input, 0)
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)


class HangupWatcher:
    """Watches for the terminal to close, as on a dropped SSH link, with or without a SIGHUP.

    It then redirects the standard streams and calls `on_hangup`. Otherwise Textual would spin on
    the dead terminal.
    """

    def __init__(self, on_hangup: Callable[[], object]) -> None:
        self.happened = False
        self._on_hangup = on_hangup
        terminal = os.dup(0)
        signal.signal(signal.SIGHUP, lambda *_: self._handle_hangup())
        threading.Thread(target=self._watch, args=[terminal], name="hangup", daemon=True).start()

    def _watch(self, terminal: int) -> None:
        poller = select.poll()
        poller.register(terminal, 0)  # `poll` reports a hang-up even if no event is asked for.
        poller.poll()
        self._handle_hangup()
        os.close(terminal)

    def _handle_hangup(self) -> None:
        if not self.happened:
            self.happened = True
            release_terminal()
            with suppress(RuntimeError):  # The console's event loop may already have closed.
                self._on_hangup()


class ErrorIgnoringStream:
    """A UTF-8 stream to standard output that ignores write errors.

    Such an error would kill Textual's writer thread, and the console would then freeze.
    """

    def __init__(self) -> None:
        self._pending: list[str] = []

    def write(self, text: str) -> int:
        self._pending.append(text)
        return len(text)

    def flush(self) -> None:
        data = "".join(self._pending).encode(errors="replace")
        self._pending = []
        with suppress(OSError):
            while data:
                written = os.write(self.fileno(), data)
                data = data[written:]

    def fileno(self) -> int:
        return 1

    def isatty(self) -> bool:
        return True
