"""Numbers the events of a run and hands them to each reader."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.telemetry.request_log import RequestLog

SNAPSHOT_EVERY_S = 60.0
HISTORY_S = 600.0
_HISTORY_EVENTS = 10_000
_MAX_BEHIND = 50_000


class Subscription:
    """One reader's events. A reader that falls far behind skips ahead to a snapshot."""

    def __init__(self, bus: EventBus, backlog: list[ev.AnyEvent], may_skip: bool) -> None:
        self.events: list[ev.AnyEvent] | None = backlog
        self.may_skip = may_skip
        self._hub = bus

    def take(self) -> list[ev.AnyEvent]:
        with self._hub.lock:
            if self.events is None:
                self.events = [self._hub.header]
                self._hub.publish_snapshot()
            events = self.events
            self.events = []
        return events

    def close(self) -> None:
        with self._hub.lock:
            self._hub.subscriptions.discard(self)


class EventBus:
    """Any thread may publish."""

    def __init__(self, header: ev.RunStarted) -> None:
        self.header = header
        self.lock = threading.RLock()
        self.subscriptions: set[Subscription] = set()
        # The publisher of a completed request's end calls this, and only then tells the client.
        self.after_answer: Callable[[], None] = lambda: None
        self.request_log = RequestLog(keep=0)
        self.request_log.apply(header)
        self._began = time.monotonic()
        self._seq = 0
        # Stretches of events, each but the run's first beginning with a snapshot.
        self._history: deque[list[ev.AnyEvent]] = deque([[]])
        self._snapshot_s = 0.0

    def now(self) -> float:
        """Seconds since the run began, on a clock that never jumps."""
        return round(time.monotonic() - self._began, 6)

    def subscribe(self, may_skip: bool = True) -> Subscription:
        """Begins with the header and the last minutes."""
        with self.lock:
            backlog = [self.header, *(e for stretch in self._history for e in stretch)]
            feed = Subscription(self, backlog, may_skip)
            self.subscriptions.add(feed)
        return feed

    def publish(self, events: Iterable[ev.AnyEvent]) -> None:
        answered = False
        with self.lock:
            for event in events:
                self._append(event)
                answered |= isinstance(event, ev.Ended) and event.outcome == "completed"
            due = self.request_log.now - self._snapshot_s >= SNAPSHOT_EVERY_S
            if (due or len(self._history[-1]) > _HISTORY_EVENTS) and not self.request_log.run_ended:
                self.publish_snapshot()
        if answered:
            self.after_answer()

    def log(self, level: ev.Level, text: str) -> None:
        self.publish([ev.Log(t=self.now(), level=level, text=text)])

    def set_status(self, part: str, ok: bool, text: str) -> None:
        with self.lock:
            known = self.request_log.statuses.get(part)
            if known is None or (known.ok, known.text) != (ok, text):
                self.publish([ev.Status(t=self.now(), part=part, ok=ok, text=text)])

    def publish_snapshot(self) -> None:
        with self.lock:
            self._snapshot_s = self.request_log.now
            history = self._history
            while len(history) > 1 and (
                history[1][0].t < self._snapshot_s - HISTORY_S
                or sum(map(len, history)) > 2 * _HISTORY_EVENTS
            ):
                history.popleft()
            history.append([])
            self._append(self.request_log.snapshot(self._snapshot_s))

    def _append(self, event: ev.AnyEvent) -> None:
        self._seq += 1
        event = replace(event, run=self.header.run, seq=self._seq)
        self.request_log.apply(event)
        self._history[-1].append(event)
        for feed in self.subscriptions:
            if feed.events is not None:
                feed.events.append(event)
                if feed.may_skip and len(feed.events) > _MAX_BEHIND:
                    feed.events = None
