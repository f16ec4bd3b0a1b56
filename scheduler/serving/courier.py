"""Calls the jobs' listeners on a thread of its own, while the worker is inside the engine.

Waking the HTTP thread gives up the GIL, and the worker would have to win it back for each stream.
"""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable

from scheduler.serving.job import Job, Update


class Courier:
    """Any thread may post and flush. Updates arrive in the order in which they were posted."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._posted: deque[tuple[Callable[[Update], None], Update]] = deque()
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether more will follow
        self._closed = False
        self._delivering = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="courier", daemon=True)
        self._thread.start()

    def post(self, job: Job, update: Update) -> None:
        if job.listener is not None:
            self._posted.append((job.listener, update))

    def flush(self) -> None:
        if self._closed:
            self._deliver()
        elif self._posted:
            self._calls.put(True)

    def close(self) -> None:
        """Deliver what is left. From then on a flush delivers on its caller's thread."""
        self._closed = True
        self._calls.put(False)
        self._thread.join(5)

    def _run(self) -> None:
        more = True
        while more:
            more = self._calls.get()
            self._deliver()

    def _deliver(self) -> None:
        with self._delivering:
            while self._posted:
                listener, update = self._posted.popleft()
                try:
                    listener(update)
                except Exception as error:  # the other listeners must still hear
                    self._on_error(error)
