"""Says which requests have waited past the queue's timeout."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator

from scheduler.core.request import Request, State
from scheduler.core.settings import Settings


class Expiries:
    def __init__(self) -> None:
        self._waiting: deque[tuple[float, Request]] = deque()

    def add(self, requests: Iterable[Request], settings: Settings) -> None:
        """In the order of their arrival."""
        if (timeout_s := settings.queue_timeout_s) is not None:
            self._waiting += ((request.arrival_s + timeout_s, request) for request in requests)

    @property
    def next_s(self) -> float:
        return self._waiting[0][0] if self._waiting else math.inf

    def due(self, now: float) -> Iterator[Request]:
        while self._waiting:
            due_s, request = self._waiting[0]
            if request.state is State.WAITING:
                if due_s > now:
                    return
                yield request
            self._waiting.popleft()
