"""Finds the requests that must leave the queue because they have waited too long.

They are either past `--queue-timeout`, or too large for every replica that is left.
"""

from __future__ import annotations

import math
from bisect import insort
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter

from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.request import Request, State

# A request that fits none of the remaining replicas waits this long for a larger one to come back.
OVERSIZED_WAIT_S = 60.0

_DEADLINE = itemgetter(0)


class QueueTimeouts:
    """Tracks the time by which each request must have started, under `--queue-timeout`."""

    def __init__(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s
        self._deadlines: deque[tuple[float, Request]] = deque()  # The earliest is first.
        self._paused_since_s: float | None = None

    def set_timeout(self, timeout_s: float | None, requests: Iterable[Request]) -> None:
        """Applies a new timeout to `requests`, which are all those in flight, oldest first."""
        if timeout_s != self._timeout_s:
            self._timeout_s = timeout_s
            self._deadlines.clear()
            for request in requests:
                self.add(request)

    def set_paused(self, paused: bool, now: float) -> None:
        """Stops or restarts the timers. The time in between counts against no request."""
        since_s = self._paused_since_s
        if paused and since_s is None:
            self._paused_since_s = now
        elif not paused and since_s is not None:
            self._paused_since_s = None
            self._deadlines = deque(
                (deadline_s + now - max(since_s, request.arrival_s), request)
                for deadline_s, request in self._deadlines
            )

    def add(self, request: Request) -> None:
        """Starts timing a request. Requests must be added in the order of their arrival."""
        if self._timeout_s is not None:
            self._deadlines.append((request.arrival_s + self._timeout_s, request))

    def add_again(self, request: Request) -> None:
        """Restores the deadline of a request that had started, and now waits as if it had not."""
        if self._timeout_s is not None:
            insort(self._deadlines, (request.arrival_s + self._timeout_s, request), key=_DEADLINE)

    @property
    def next_deadline_s(self) -> float:
        is_running = self._deadlines and self._paused_since_s is None
        return self._deadlines[0][0] if is_running else math.inf

    def take_expired(self, now: float) -> Iterator[Request]:
        """Yields each request that is past its deadline and has never started."""
        while self._deadlines and self._paused_since_s is None:
            deadline_s, request = self._deadlines[0]
            if request.state is State.WAITING:
                if deadline_s > now:
                    return
                yield request
            self._deadlines.popleft()


class OversizedRequests:
    """Finds waiting requests that are too long for the KV cache of every remaining replica.

    That happens when a cluster loses its large GPUs after the requests were admitted.
    """

    def __init__(self) -> None:
        # For each such model: its largest instance, and since when it has had no full-sized one.
        self._undersized: dict[str, tuple[ModelInstance, float]] = {}

    def update(self, instances: Iterable[ModelInstance], now: float) -> None:
        """Notes which models have no replica with a full-sized KV cache, and since when.

        Call it after replicas join, leave or start draining. Draining replicas are not counted.
        """
        before = self._undersized
        self._undersized = {}
        serving = (instance for instance in instances if not instance.draining)
        for model, group in group_by_model(serving).items():
            largest = max(group, key=lambda instance: instance.kv_tokens)
            if largest.kv_tokens < largest.settings.kv_tokens:
                since_s = before[model][1] if model in before else now
                self._undersized[model] = (largest, since_s)

    def expired(
        self, requests: Collection[Request], is_placed: Callable[[Request], bool], now: float
    ) -> list[tuple[Request, str]]:
        """Returns the requests to fail as too long for every replica, each with its error message.

        A model's requests are spared until it has lacked a full-sized KV cache for
        `OVERSIZED_WAIT_S` seconds, since a larger replica may yet join. Requests that are already
        on a replica are skipped.
        """
        expired = []
        for model, (largest, since_s) in self._undersized.items():
            if now < since_s + OVERSIZED_WAIT_S or largest.is_outdated:
                continue
            why = f"the replicas that are left hold only {largest.kv_tokens} tokens"
            for request in requests:
                if (
                    request.model == model
                    and not is_placed(request)
                    and not largest.can_fit(request)
                ):
                    expired.append((request, why))
        return expired
