"""Decides when the queue's order is worked out, so that a long queue costs a step no more."""

from __future__ import annotations

import math
import queue
from concurrent.futures import Future

from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.events import QueuePosition, Ranked

SOONEST_S = 0.25
_CHANGED_S = 0.5
_UNCHANGED_S = 2.0
_HEAD = 64  # more than a screen shows
# Seconds between orderings of the whole queue, for each request in it.
_UNASKED_S = 0.01
_ASKED_S = 0.001


class QueueOrderPublisher:
    """Published ranges are judged and learned from, so no asker changes when they are made."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._changed = self._shown = False
        self._head_s = self._whole_s = self._answered_s = -math.inf
        self._askers: queue.SimpleQueue[Future[tuple[QueuePosition, ...]]] = queue.SimpleQueue()
        self._answer: tuple[QueuePosition, ...] = ()

    @property
    def wanted(self) -> bool:
        return self._shown

    def ask(self) -> Future[tuple[QueuePosition, ...]]:
        """The one call that any thread may make."""
        self._askers.put(answer := Future[tuple[QueuePosition, ...]]())
        return answer

    def note_change(self) -> None:
        self._changed = True

    def hurry(self) -> None:
        """The operator has reordered the queue, and should see it at once."""
        self._changed = True
        self._head_s = self._whole_s = -math.inf

    def due(self, now: float) -> Ranked | None:
        waiting = len(self._dispatcher.requests) - len(self._dispatcher.view.running)
        self._answer_askers(now, waiting)
        if now - self._head_s < (_CHANGED_S if self._changed else _UNCHANGED_S):
            return None
        self._changed = False
        if not waiting and not self._shown:
            return None
        whole = waiting <= _HEAD or now - self._whole_s >= waiting * _UNASKED_S
        places = self._dispatcher.queue_positions(now, None if whole else _HEAD, quoted=True)
        self._whole_s = now if whole else self._whole_s
        self._head_s = now
        self._shown = bool(places)
        return Ranked(t=now, places=places, head_only=not whole)

    def _answer_askers(self, now: float, waiting: int) -> None:
        if self._askers.empty() or now - self._answered_s < SOONEST_S:
            return
        if now - self._answered_s >= waiting * _ASKED_S:
            self._answer = self._dispatcher.queue_positions(now, None, quoted=False)
            self._answered_s = now
        while not self._askers.empty():
            if (asker := self._askers.get()).set_running_or_notify_cancel():
                asker.set_result(self._answer)
