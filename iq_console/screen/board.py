"""Folds events into what the panes show."""

from __future__ import annotations

from collections import deque
from functools import lru_cache

from scheduler.core import events as ev
from scheduler.core.cost import CostModel
from scheduler.core.lengths import PRIOR, Lengths
from scheduler.telemetry.ledger import Ledger, is_waiting
from scheduler.telemetry.summary import latency_s

_MOVE_SHOWN_S = 4.0
_SERIES = 240


@lru_cache(maxsize=4096)
def _lengths(survival: tuple[float, ...], cap: int) -> Lengths:
    return Lengths(survival, cap)


def lengths_of(record: ev.Record) -> Lengths:
    guess = record.prediction
    return _lengths(guess.survival, guess.cap) if guess else PRIOR


class Board:
    def __init__(self) -> None:
        self.ledger = Ledger(keep=2000)
        self.now = 0.0
        self.version = 0  # rises with every event
        self.samples: deque[ev.Sample] = deque(maxlen=600)
        self.marks: deque[ev.Mark] = deque(maxlen=500)
        self.controls: deque[ev.Controls] = deque(maxlen=200)
        self.log: deque[ev.AnyEvent] = deque(maxlen=3000)
        self.depths: dict[str, deque[float]] = {}  # by policy, like `latencies`
        self.latencies: dict[str, deque[float]] = {}
        self.places: dict[int, ev.Place] = {}
        self.cost: CostModel | None = None
        self.cache: ev.CacheUse | None = None
        self.error: ev.Log | None = None  # the latest
        self._moves: dict[int, tuple[int, float]] = {}
        self._queue: list[ev.Record] | None = None
        self._running: list[ev.Record] = []

    @property
    def source(self) -> str:
        return self.ledger.header.source.upper() if self.ledger.header else ""

    @property
    def sample(self) -> ev.Sample:
        return self.samples[-1] if self.samples else ev.Sample(t=0.0)

    def apply(self, event: ev.AnyEvent) -> None:
        ledger = self.ledger
        ledger.apply(event)
        self.version += 1
        self.now = max(self.now, event.t)
        if not self.controls or self.controls[-1] is not ledger.controls:
            self.controls.append(ledger.controls)
        match event:
            case ev.Progress() | ev.Predicted():
                return
            case ev.Sample():
                self.samples.append(event)
                self.cost, self.cache = event.cost or self.cost, event.cache or self.cache
                if event.running or event.waiting:
                    self._series(self.depths, ledger.controls.policy).append(event.waiting)
                return
            case ev.Ranked():
                self._rank(event)
            case ev.RunStarted():
                self.cost = self.cost or event.cost
            case ev.Mark():
                self.marks.append(event)
            case ev.Log(level="error"):
                self.error = event
            case ev.Ended(outcome="completed") if ledger.ended and ledger.ended[-1].end is event:
                record = ledger.ended[-1]
                self._series(self.latencies, record.policy).append(latency_s(record))
        self._queue = None
        if not isinstance(event, ev.Ranked | ev.Snapshot | ev.Prefilled | ev.Controls):
            self.log.append(event)

    @staticmethod
    def _series(by_policy: dict[str, deque[float]], policy: str) -> deque[float]:
        return by_policy.setdefault(policy, deque(maxlen=_SERIES))

    def _rank(self, event: ev.Ranked) -> None:
        """A request has moved if it changed places with another, not if all advanced."""
        before, self.places = self.places, {place.id: place for place in event.places}
        if event.head_only:
            self.places |= {
                id: place
                for id, place in before.items()
                if id not in self.places and id in self.ledger.live
            }
        old = [id for id in before if id in self.places]
        old += sorted(id for id in self.places if id not in before)
        was = {id: position for position, id in enumerate(old)}
        self._moves = {
            id: move for id, move in self._moves.items() if event.t - move[1] < _MOVE_SHOWN_S
        }
        for position, id in enumerate(self.places):
            if position != was[id]:
                self._moves[id] = (was[id] - position, event.t)

    def moved(self, id: int) -> int:
        """By how many places it lately moved up; negative for down."""
        places, at_s = self._moves.get(id, (0, 0.0))
        return places if self.now - at_s < _MOVE_SHOWN_S else 0

    def queue(self) -> list[ev.Record]:
        """In service order. Those too new to have been ranked stand last."""
        if self._queue is None:
            waiting = {id: record for id, record in self.ledger.live.items() if is_waiting(record)}
            ranked = [waiting.pop(id) for id in self.places if id in waiting]
            self._queue = [*ranked, *waiting.values()]
            self._running = [r for r in self.ledger.live.values() if not is_waiting(r)]
        return self._queue

    def running(self) -> list[ev.Record]:
        self.queue()
        return self._running

    def find(self, id: int | None) -> ev.Record | None:
        if id is None:
            return None
        ended = (record for record in reversed(self.ledger.ended) if record.arrival.id == id)
        return self.ledger.live.get(id) or next(ended, None)

    def since(self, span_s: float) -> tuple[list[ev.Record], list[ev.Sample]]:
        """The requests that were in the system lately, and the samples of that time."""
        first_s = self.now - span_s
        ended = [r for r in self.ledger.ended if r.end is not None and r.end.t >= first_s]
        return [*ended, *self.ledger.live.values()], [s for s in self.samples if s.t >= first_s]
