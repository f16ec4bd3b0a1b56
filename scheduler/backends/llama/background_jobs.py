"""Runs one request's slow work beside the steps, so that the other streams go on meanwhile.

Only the worker's thread calls this. Each job has a thread that ends with it, since a thread that
has run llama.cpp keeps an OpenMP team, and a second team slows every step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from scheduler.errors import RequestError

Returned = TypeVar("Returned")
_QUICK_S = 0.002  # A job that takes less is done within the step that started it.
_IDLE_WAIT_S = 0.02


def _run(job: Callable[[], Returned], future: Future[Returned | str]) -> None:
    try:
        future.set_result(job())
    except RequestError as error:
        future.set_result(str(error))
    except Exception as error:
        future.set_exception(error)


class BackgroundJobs:
    """Each lane runs one job at a time."""

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}

    def start(self, lane: str, job: Callable[[], Returned]) -> Future[Returned | str] | None:
        """None while the lane is busy. A RequestError's message takes the place of a result."""
        self._threads = {name: one for name, one in self._threads.items() if one.is_alive()}
        if lane in self._threads:
            return None
        future: Future[Returned | str] = Future()
        thread = threading.Thread(target=_run, args=(job, future), name="background", daemon=True)
        self._threads[lane] = thread
        thread.start()
        thread.join(_QUICK_S)
        return future

    def wait_briefly(self) -> None:
        """For a step that could do nothing, so that the worker does not spin."""
        for thread in self._threads.values():
            thread.join(_IDLE_WAIT_S / len(self._threads))

    def join(self) -> None:
        for thread in self._threads.values():
            thread.join()
