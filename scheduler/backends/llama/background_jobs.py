"""Runs image encoding and slow grammar work on other threads, so that requests keep decoding.

Only the worker's thread calls this module. Each job gets a thread that ends with it, because a
thread that has run llama.cpp keeps an OpenMP team, and a second team slows every step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from scheduler.errors import RequestError

T = TypeVar("T")

# The worker waits this long for a new job, so that a quick job does not cost its request a step.
_QUICK_JOB_S = 0.002
_IDLE_WAIT_S = 0.02


def _run(job: Callable[[], T], future: Future[T | str]) -> None:
    try:
        future.set_result(job())
    except RequestError as error:
        future.set_result(str(error))
    except Exception as error:
        future.set_exception(error)


class BackgroundJobs:
    """Runs slow jobs on threads, at most one of each kind at a time.

    Image encoding is one kind, and the compiling of each API key's grammars is another.
    """

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}

    def start(self, kind: str, job: Callable[[], T]) -> Future[T | str] | None:
        """Starts a job on a new thread, or returns None if a job of the same `kind` still runs.

        If the job raises `RequestError`, the future's result is the error's message.
        """
        self._threads = {name: t for name, t in self._threads.items() if t.is_alive()}
        if kind in self._threads:
            return None
        future: Future[T | str] = Future()
        thread = threading.Thread(target=_run, args=(job, future), name="background", daemon=True)
        self._threads[kind] = thread
        thread.start()
        thread.join(_QUICK_JOB_S)
        return future

    def wait_briefly(self) -> None:
        """Waits a moment for the jobs, so that a worker with no other work does not spin."""
        for thread in self._threads.values():
            thread.join(_IDLE_WAIT_S / len(self._threads))

    def join(self) -> None:
        for thread in self._threads.values():
            thread.join()
