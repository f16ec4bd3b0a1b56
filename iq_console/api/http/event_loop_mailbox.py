"""Carries calls from another thread to the event loop, and wakes it once for many."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_own = threading.local()


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._calls: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        self._woken = False

    def post(self, call: Callable[..., None], *arguments: object) -> None:
        self._calls.append((call, arguments))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        while self._calls:
            call, arguments = self._calls.popleft()
            call(*arguments)


def running_mailbox() -> Mailbox:
    loop = asyncio.get_running_loop()
    mailbox: Mailbox | None = getattr(_own, "mailbox", None)
    if mailbox is None or mailbox.loop is not loop:
        mailbox = _own.mailbox = Mailbox(loop)
    return mailbox
