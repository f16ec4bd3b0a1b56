"""Decides when the queue's order is published, so that a long queue costs a step no more."""

from __future__ import annotations

import math

from scheduler.core.events import Place, Ranked
from scheduler.core.scheduler import Scheduler

SOONEST_S, _CHANGED_S, _UNCHANGED_S = 0.25, 0.5, 2.0
_HEAD = 64  # more than a screen shows
# Seconds between rankings of the whole queue, for each request in it.
_UNASKED_S, _ASKED_S = 0.01, 0.001


class Ranking:
    def __init__(self, scheduler: Scheduler) -> None:
        self.places: tuple[Place, ...] = ()  # of the whole queue
        self.stale = False  # whether anything has happened since `places`
        self.asked = False  # any thread sets it to have `places` renewed sooner
        self._scheduler = scheduler
        self._changed = self._shown = False
        self._head_s = self._whole_s = -math.inf

    def note_change(self) -> None:
        self.stale = self._changed = True

    def hurry(self) -> None:
        """The operator has reordered the queue, and should see it at once."""
        self.note_change()
        self._head_s = self._whole_s = -math.inf

    def due(self, now: float) -> Ranked | None:
        pause_s = SOONEST_S if self.asked else _CHANGED_S if self._changed else _UNCHANGED_S
        if now - self._head_s < pause_s:
            return None
        waiting = len(self._scheduler.view.queue)
        if not waiting and not self._shown:
            self.stale = self._changed = self.asked = False
            return None
        rest_s = waiting * (_ASKED_S if self.asked else _UNASKED_S)
        whole = waiting <= _HEAD or now - self._whole_s >= rest_s
        places = self._scheduler.forecast(now, None if whole else _HEAD)
        self._changed = self.asked = False
        if whole:
            self.places, self._whole_s, self.stale = places, now, False
        self._head_s, self._shown = now, bool(places)
        return Ranked(t=now, places=places, head_only=not whole)
