"""Passes calls from another thread to the asyncio event loop, waking the loop once per batch.

Each step of the model produces a token for many streams. `call_soon_threadsafe` would write to the
loop's wake-up socket for each of them.
"""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_thread_state = threading.local()


class Mailbox:
    """A queue of calls that any thread may add to, and that one event loop runs in order."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._calls: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        self._is_scheduled = False

    def post(self, function: Callable[..., None], *arguments: object) -> None:
        """Has the event loop call `function(*arguments)`, unless the loop has closed."""
        self._calls.append((function, arguments))
        if not self._is_scheduled:
            self._is_scheduled = True
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._run_calls)

    def _run_calls(self) -> None:
        # The flag is cleared first, so a call that is posted meanwhile schedules another run.
        self._is_scheduled = False
        while self._calls:
            function, arguments = self._calls.popleft()
            function(*arguments)


def running_mailbox() -> Mailbox:
    """Returns the queue through which other threads call into the current event loop."""
    loop = asyncio.get_running_loop()
    mailbox: Mailbox | None = getattr(_thread_state, "mailbox", None)
    if mailbox is None or mailbox.loop is not loop:
        mailbox = Mailbox(loop)
        _thread_state.mailbox = mailbox
    return mailbox
