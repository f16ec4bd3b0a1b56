"""Lets the process outlive its terminal, and give the shell its prompt back."""

from __future__ import annotations

import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from scheduler.errors import InferQueueError

_PR_SET_PDEATHSIG = 1
_FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def require_terminal(instead: str) -> None:
    if not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        raise InferQueueError(
            "The console needs a terminal, and there is none here (over SSH, use ssh -t). "
            f"{instead}"
        )


def _die_with_parent(on: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if on else 0)


def fork_for_detach() -> Callable[[], None]:
    """Fork, leaving the shell a parent that only waits. Call this before any thread starts.

    A shell waits for the process that it started, so that one cannot be the one that stays.
    Returns, in the child, a function that sends the waiter home.
    """
    released, release = os.pipe()
    if child := os.fork():
        os.close(release)
        for number in _FORWARDED:
            signal.signal(number, lambda number, _: os.kill(child, number))
        if os.read(released, 1):
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    os.close(released)
    _die_with_parent(True)

    def detach() -> None:
        _die_with_parent(False)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.setsid()
        release_terminal()
        os.write(release, b"1")

    return detach


def release_terminal() -> None:
    """Swap the terminal for an input that stays silent and outputs that take anything."""
    silent, _kept_open = os.pipe()
    os.set_blocking(silent, False)  # a reader that the old input has just woken must not hang
    os.dup2(silent, 0)
    with open(os.devnull, "wb") as null:  # noqa: PTH123
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)


class HangupWatcher:
    """Notices a terminal that has gone, with or without SIGHUP. Textual would spin on it."""

    def __init__(self, on_hangup: Callable[[], object]) -> None:
        self.happened = False
        self._on_hangup = on_hangup
        terminal = os.dup(0)
        signal.signal(signal.SIGHUP, lambda *_: self._hang_up())
        threading.Thread(target=self._watch, args=[terminal], name="hangup", daemon=True).start()

    def _watch(self, terminal: int) -> None:
        poller = select.poll()
        poller.register(terminal, 0)  # a hang-up is reported unasked
        poller.poll()
        self._hang_up()
        os.close(terminal)

    def _hang_up(self) -> None:
        if not self.happened:
            self.happened = True
            release_terminal()
            with suppress(RuntimeError):
                self._on_hangup()


class ErrorIgnoringStream:
    """A stream whose write errors vanish: they would kill Textual's writer, and so freeze it."""

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._descriptor = descriptor
        self._encoding = encoding
        self._pending: list[str] = []

    def write(self, text: str) -> int:
        self._pending.append(text)
        return len(text)

    def flush(self) -> None:
        data = "".join(self._pending).encode(self._encoding, "replace")
        self._pending = []
        with suppress(OSError):
            while data:
                data = data[os.write(self._descriptor, data) :]

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return True
