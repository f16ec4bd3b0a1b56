"""Folds events into what the panes show."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, reduce
from itertools import takewhile
from operator import add
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from iq_console.screen.state.model_status import ModelStatus, model_statuses
from iq_console.screen.state.tenant_usage import TenantUsage, UsageTotals, UsageTracker
from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution
from scheduler.core.request import matches_tenant
from scheduler.core.settings import BatchLimit
from scheduler.telemetry.request_log import RequestLog, is_waiting, waited_s

Value = TypeVar("Value")
MODEL_REASONS = ("unloaded", "loading", "failed", "swapping")
_BEYOND_ANY_TENANT = ("held", "prefix", *MODEL_REASONS)
_NOTABLE_WAIT_S = 1.0
_MOVE_SHOWN_S = 4.0
_PEAK_S = 5.0
_LATELY_S = 4.0
_SAMPLES, _MOST_SAMPLES = 600, 9600  # for each replica, and in all


@lru_cache(maxsize=4096)
def _lengths(survival: tuple[float, ...], cap: int) -> LengthDistribution:
    return LengthDistribution(survival, cap)


def predicted_lengths(record: ev.RequestRecord) -> LengthDistribution:
    guess = record.prediction
    return _lengths(guess.survival, guess.cap) if guess else PRIOR_LENGTHS


def sender_name(record: ev.RequestRecord) -> str:
    """The tenant; or, for traffic that the operator made, how it was made."""
    arrival = record.arrival
    made = arrival.tenant == "local" and arrival.origin in ("injected", "typed")
    return arrival.origin if made else arrival.tenant


class DashboardState:
    def __init__(self) -> None:
        self.request_log = RequestLog(keep=2000)
        self.now = 0.0
        self.version = 0  # rises with every event
        self.samples: deque[ev.Sample] = deque(maxlen=_SAMPLES)
        self.marks: deque[ev.Mark] = deque(maxlen=500)
        self.controls_history: deque[ev.Controls] = deque(maxlen=200)
        self.logged_events: deque[tuple[ev.AnyEvent, str]] = deque(
            maxlen=3000
        )  # with a request's tenant
        self.places: dict[int, ev.QueuePosition] = {}
        self.costs: dict[str, CostModel] = {}  # by model
        self.model_events: deque[ev.ModelMoved] = deque(maxlen=200)
        self.replica_events: deque[ev.ReplicaChanged] = deque(maxlen=200)
        self.replica_gauges: dict[str, ev.ReplicaGauges] = {}  # by replica, on a cluster
        self._caches: dict[str, ev.CacheUsage] = {}
        self._models: list[ModelStatus] | None = None
        self.last_error: ev.Log | None = None  # the latest
        self._moves: dict[int, tuple[int, float]] = {}
        self._queue: list[ev.RequestRecord] | None = None
        self._running: list[ev.RequestRecord] = []
        self._reasons: dict[int, str] | None = None
        self._counts: Counter[tuple[str, str, str]] | None = None
        self._tabs = UsageTracker()
        self._people: tuple[int, list[TenantUsage]] | None = None  # and the second that it is of
        self._cached: dict[Hashable, Any] = {}
        self._cached_for = (0, 0.0)

    def memoized(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Keeps a result until an event comes or the clock moves, so that a key finds it ready."""
        if self._cached_for != (self.version, self.now):
            self._cached = {}
            self._cached_for = (self.version, self.now)
        if key not in self._cached:
            self._cached[key] = compute()
        value: Value = self._cached[key]
        return value

    @property
    def source_label(self) -> str:
        return self.request_log.header.source.upper() if self.request_log.header else ""

    @property
    def last_sample(self) -> ev.Sample:
        return self.samples[-1] if self.samples else ev.Sample(t=0.0)

    @property
    def main_model(self) -> str:
        """That generates, if any does."""
        listed = [one.terms for one in self.models()]
        return min(listed, key=lambda terms: terms.kind != "generates").name if listed else ""

    @property
    def cost(self) -> CostModel | None:
        header = self.request_log.header
        return self.costs.get(self.main_model) or (header.cost if header else None)

    @property
    def cache(self) -> ev.CacheUsage | None:
        """Of all the models together."""
        if len(self._caches) < 2:
            return next(iter(self._caches.values()), None)
        fields = zip(*map(astuple, self._caches.values()), strict=True)
        return ev.CacheUsage(*(reduce(add, own) for own in fields))

    @property
    def slots(self) -> int:
        """Of the loaded models. Beside others, one that only reads counts those in use."""
        listed = self.models()
        if len(listed) == 1:
            return listed[0].terms.slots * self.request_log.serving_replicas
        generating = (one for one in listed if one.terms.kind == "generates")
        reading = sum(bool(record.arrival.inputs) for record in self.running())
        return reading + sum(one.terms.slots * one.loaded_copies for one in generating)

    @property
    def batch_limit(self) -> BatchLimit | None:
        """Under `--slots auto`, what limits the batch now, on most of the replicas.

        Samples come once a second, so the queue's own reasons decide whether it is memory.
        """
        if not any(one.terms.auto_slots for one in self.models()):
            return None
        reasons = {reason for _, _, reason in self.waiting_counts()}
        if "memory" in reasons:
            return "memory"
        latest = {
            (s.model, s.replica): s.width
            for own in self.recent_samples().values()
            for s in own[::-1]
        }
        limits = Counter(width.limited_by for width in latest.values() if width)
        if reasons <= set(_BEYOND_ANY_TENANT):
            del limits["memory"]
        return limits.most_common(1)[0][0] if limits else "cap"

    @property
    def kv_tokens(self) -> int:
        header = self.request_log.header
        return self.last_sample.kv_tokens or (header.settings.kv_tokens if header else 1)

    def models(self) -> list[ModelStatus]:
        if self._models is None:
            self._models = model_statuses(self.request_log)
        return self._models

    def apply(self, event: ev.AnyEvent) -> None:
        ledger = self.request_log
        own = isinstance(event, ev.Started | ev.Paused | ev.Ended)
        record = ledger.live.get(getattr(event, "id", -1)) if own else None
        ledger.apply(event)
        self.version += 1
        self.now = max(self.now, event.t)
        if not self.controls_history or self.controls_history[-1] is not ledger.controls:
            self.controls_history.append(ledger.controls)
        match event:
            case ev.Progress() | ev.Predicted():
                return
            case ev.Sample():
                self.samples.append(event)
                if event.own:
                    self.replica_gauges[event.replica] = event.own
                if event.cost:
                    self.costs[event.model or self.main_model] = event.cost
                if event.cache:
                    self._caches[event.model] = event.cache
                return
            case ev.Ranked():
                self._rank(event)
            case ev.RunStarted() | ev.Configured() | ev.Snapshot():
                self._models = None
            case ev.ModelMoved():
                self._models = None
                self.model_events.append(event)
                if event.state == "unloaded":
                    self._caches.pop(event.model, None)
                elif event.state == "loaded":  # The next ranking of a long queue may be far off.
                    for place in [p for p in self.places.values() if p.reason == "model"]:
                        self.places[place.id] = replace(place, reason="")
            case ev.ReplicaChanged():
                self._models = None
                self.replica_events.append(event)
                self.replica_gauges.pop(event.replica, None)
                kept = min(_MOST_SAMPLES, _SAMPLES * len(ledger.replicas))
                self.samples = deque(self.samples, kept)
            case ev.Mark():
                self.marks.append(event)
            case ev.Log(level="error"):
                self.last_error = event
            case ev.Arrived():
                self._tabs.arrived(event)
            case ev.Declined(tenant=tenant) if tenant:
                self._tabs.add(tenant, UsageTotals(requests=1, rejected=1), event.t)
            case ev.Started():
                self.places.pop(event.id, None)
            case ev.Ended() if record is not None:
                self._tabs.add(record.arrival.tenant, UsageTotals.of(record, event.t), event.t)
        self._queue = self._people = self._reasons = self._counts = None
        if not isinstance(
            event, ev.Ranked | ev.Snapshot | ev.Prefilled | ev.Controls | ev.Configured
        ):
            self.logged_events.append((event, record.arrival.tenant if record else ""))

    def tenant_usage(self) -> list[TenantUsage]:
        if self._people is None or self._people[0] != int(self.now):
            delayed = [
                (record, reason)
                for record, reason in zip(self.queue(), self.wait_reasons().values(), strict=True)
                if reason not in _BEYOND_ANY_TENANT and waited_s(record, self.now) > _NOTABLE_WAIT_S
            ]
            found = (
                self._tabs.people(self.request_log, delayed, self.now)
                if self.request_log.header
                else []
            )
            self._people = int(self.now), found
        return self._people[1]

    def recent_peaks(self) -> tuple[int, int]:
        """The most that waited and ran in the last seconds, so that panes do not jump in size."""
        lately = list(takewhile(lambda s: s.t > self.now - _PEAK_S, reversed(self.samples)))
        waiting = max([len(self.queue()), *(sample.waiting for sample in lately)])
        return waiting, max([len(self.running()), *(sample.running for sample in lately)])

    def recent_samples(self) -> dict[str, list[ev.Sample]]:
        """Each replica's last few samples."""
        found: dict[str, list[ev.Sample]] = {}
        for sample in takewhile(lambda s: s.t > self.now - _LATELY_S, reversed(self.samples)):
            if len(own := found.setdefault(sample.replica, [])) < 3 * len(self.models()):
                own.append(sample)
        return found

    def cache_hit_rate(self, span_s: float) -> float | None:
        """Of the prompt tokens of the requests that started lately."""
        started = [r for r in self.recent_activity(span_s)[0] if r.started_s is not None]
        sent = sum(record.arrival.prompt_tokens for record in started)
        return sum(record.cached_tokens for record in started) / sent if sent else None

    def _rank(self, event: ev.Ranked) -> None:
        """A request has moved if it changed places with another, not if all advanced."""
        before = self.places
        self.places = {place.id: place for place in event.places}
        if event.head_only:
            self.places |= {
                id: place
                for id, place in before.items()
                if id not in self.places and id in self.request_log.live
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

    def places_moved(self, id: int) -> int:
        """By how many places it lately moved up; negative for down."""
        places, at_s = self._moves.get(id, (0, 0.0))
        return places if self.now - at_s < _MOVE_SHOWN_S else 0

    def queue(self) -> list[ev.RequestRecord]:
        """In service order. Of those not yet ranked, the paused stand first and newcomers last."""
        if self._queue is None:
            waiting = {
                id: record for id, record in self.request_log.live.items() if is_waiting(record)
            }
            ranked = [waiting.pop(id) for id in self.places if id in waiting]
            paused = [waiting.pop(id) for id, record in list(waiting.items()) if record.pauses]
            self._queue = [*paused, *ranked, *waiting.values()]
            self._running = [r for r in self.request_log.live.values() if not is_waiting(r)]
        return self._queue

    def running(self) -> list[ev.RequestRecord]:
        self.queue()
        return self._running

    def wait_reasons(self) -> dict[int, str]:
        """Why each request in the queue waits, by id. It is empty for one not yet ranked.

        Holds, loads and pauses are known before the queue is ranked again, so they come first.
        """
        if self._reasons is None:
            away = {one.terms.name: one.state for one in self.models() if one.state != "loaded"}
            self._reasons = {r.arrival.id: self._reason(r, away) for r in self.queue()}
        return self._reasons

    def _reason(self, record: ev.RequestRecord, away: Mapping[str, str]) -> str:
        controls = self.request_log.controls
        arrival = record.arrival
        place = self.places.get(arrival.id)
        paused = record.phases[-1][1] == "paused"
        ranked = place.reason if place else ""
        holds = controls.held_tenants
        if controls.held or (
            holds and not paused and ranked != "front" and matches_tenant(arrival.tenant, holds)
        ):
            return "held"
        if arrival.model in away:
            return away[arrival.model]
        if paused and not ranked:
            return "memory" if record.paused_for == "memory" else "paused"
        return "swapping" if ranked == "model" else ranked

    def waiting_counts(self) -> Counter[tuple[str, str, str]]:
        """How many wait, by `name_of`, model and reason."""
        if self._counts is None:
            pairs = zip(self.queue(), self.wait_reasons().values(), strict=True)
            self._counts = Counter((sender_name(r), r.arrival.model, reason) for r, reason in pairs)
        return self._counts

    def find(self, id: int | None) -> ev.RequestRecord | None:
        if id is None:
            return None
        ended = (record for record in reversed(self.request_log.ended) if record.arrival.id == id)
        return self.request_log.live.get(id) or next(ended, None)

    def recent_activity(self, span_s: float) -> tuple[list[ev.RequestRecord], list[ev.Sample]]:
        """The requests that were in the system lately, and the samples of that time."""
        first_s = self.now - span_s
        ended = [r for r in self.request_log.ended if r.end is not None and r.end.t >= first_s]
        return [*ended, *self.request_log.live.values()], [
            s for s in self.samples if s.t >= first_s
        ]
