"""One request's story: what it was, who it waited for and why, and how it ended."""

from __future__ import annotations

import re
from collections import defaultdict
from datetime import UTC, datetime

from msgspec import Struct

from scheduler.core import events as ev
from scheduler.core.length_distribution import LengthDistribution
from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.run_archive import Events, RequestQuery
from scheduler.telemetry.request_log import RequestLog, is_waiting, served_s, waited_s
from scheduler.telemetry.stats.request_summary import ttft_s

_NAMED = 5


class PredictedLength(Struct, frozen=True):
    low: int
    median: int
    high: int
    by: str


class Pause(Struct):
    after_s: float  # since it arrived
    tokens: int
    reason: str
    kept: str
    for_request: int | None
    for_tenant: str | None
    lasted_s: float = 0.0


class Blocker(Struct):
    """A request that ran while this one waited."""

    number: int
    tenant: str
    ran_s: float = 0.0


class RequestExplanation(Struct, frozen=True, kw_only=True, rename={"service_class": "class"}):
    """Of a request that was declined before the queue, only the first fields are known."""

    source: ev.Source
    run: str
    id: str
    tenant: str
    arrived_at: datetime
    outcome: str  # one of the five, or unfinished, or declined
    reason: str
    wait_s: float = 0.0
    service_s: float = 0.0
    number: int | None = None
    other_answers: tuple[int, ...] = ()  # to the same HTTP request
    model: str = ""
    policy: str = ""
    service_class: str = ""
    prompt_tokens: int = 0
    output_tokens: int = 0
    predicted: PredictedLength | None = None
    before_s: float = 0.0  # of its wait: its body being read and prepared
    started_after_s: float | None = None
    ttft_s: float | None = None
    found_waiting: int = 0
    found_running: int = 0
    wait_reasons: dict[str, float] = {}  # seconds
    waited_for: dict[str, float] = {}  # its wait, shared among the tenants who ran meanwhile
    blockers: tuple[Blocker, ...] = ()  # those that ran longest
    pauses: tuple[Pause, ...] = ()
    cached_tokens: int = 0
    restored_tokens: int = 0
    miss: ev.MissReason | None = None
    changed_at: int | None = None
    replicas: tuple[str, ...] = ()  # that it ran on in turn, on a cluster


def parse_request_id(id: str, run: str | None) -> RequestQuery:
    if number := re.fullmatch(r"#?([0-9]{1,15})", id.strip()):
        return RequestQuery(number=int(number[1]), run=run)
    if token := re.search(r"(?<![0-9a-z])[0-9a-f]{24}", id.lower()):
        return RequestQuery(token=token[0], run=run)
    raise InferQueueError(
        f"{id[:80]!r} is not an id. Give a response's x-request-id, its `id` or a tool call's, or "
        "the request's number on the screen, as '#12'."
    )


def _is(event: ev.Arrived | ev.Declined, query: RequestQuery) -> bool:
    if query.token:
        return event.request_id.endswith(query.token)
    return isinstance(event, ev.Arrived) and event.id == query.number


class _Watch:
    """Follows one request through its run's events."""

    def __init__(self, record: ev.RequestRecord, request_log: RequestLog) -> None:
        self.record = record
        self._ledger = request_log
        others = [r for r in request_log.live.values() if r is not record]
        self.running = {r.arrival.id: r for r in others if not is_waiting(r)}
        self.found = len(others) - len(self.running), len(self.running)
        self.reasons = defaultdict[str, float](float)
        self.tenants = defaultdict[str, float](float)
        self.blockers: dict[int, Blocker] = {}
        self.pauses: list[Pause] = []
        self.siblings: list[int] = []
        self._t = request_log.now
        self._reason = ""

    def pass_time(self, until_s: float) -> None:
        seconds = max(0.0, until_s - self._t)
        self._t = max(until_s, self._t)
        if not seconds or not is_waiting(self.record):
            return
        self.reasons[self._reason] += seconds
        if self.record.phases[-1][1] == "paused" and self.pauses:
            self.pauses[-1].lasted_s += seconds
        for id, other in self.running.items() if self._reason != "held" else ():
            self.tenants[other.arrival.tenant] += seconds / len(self.running)
            self.blockers.setdefault(id, Blocker(id, other.arrival.tenant)).ran_s += seconds

    def note(self, event: ev.AnyEvent) -> None:
        """Once the ledger has it."""
        own = self.record.arrival
        live = self._ledger.live
        if isinstance(event, ev.Ranked):
            if place := next((place for place in event.places if place.id == own.id), None):
                self._reason = place.reason
                if unranked_s := self.reasons.pop("", 0.0):
                    self.reasons[place.reason] += unranked_s
        elif isinstance(event, ev.Arrived) and own.request_id == event.request_id != "":
            self.siblings.append(event.id)
        elif isinstance(event, ev.Started) and event.id != own.id and event.id in live:
            self.running[event.id] = live[event.id]
        elif isinstance(event, ev.Paused) and event.id == own.id:
            taker = self.record.gave_way_to
            whom = (taker, None if taker is None else self.record.paused_for)
            self.pauses.append(
                Pause(event.t - own.t, event.generated, event.reason, event.kept, *whom)
            )
            self._reason = "paused"
            if event.reason == "replica":  # it dates from when its replica fell silent
                self.pauses[-1].lasted_s = silent_s = max(0.0, self._t - event.t)
                self.reasons["paused"] += silent_s
        elif isinstance(event, ev.Paused | ev.Ended):
            self.running.pop(event.id, None)


def explain_request(events: Events, query: RequestQuery) -> RequestExplanation | None:
    request_log = RequestLog(keep=0)
    watch = None
    for event in events:
        if watch is not None:
            watch.pass_time(event.t)
        if watch is None or not isinstance(event, ev.Snapshot):
            request_log.apply(event)
        assert request_log.header is not None
        if watch is not None:
            watch.note(event)
            if watch.record.end is not None:
                break
        elif isinstance(event, ev.Declined) and _is(event, query):
            return _declined(event, request_log.header)
        elif isinstance(event, ev.Arrived) and _is(event, query):
            watch = _Watch(request_log.live[event.id], request_log)
        elif isinstance(event, ev.Snapshot):  # the part in which it arrived has been deleted
            record = next((r for r in request_log.live.values() if _is(r.arrival, query)), None)
            watch = _Watch(record, request_log) if record else None
    return _told(watch, request_log) if watch else None


def _moment(header: ev.RunStarted, t: float) -> datetime:
    return datetime.fromtimestamp(min(header.started_at + t, 2e11), UTC).astimezone()


def _declined(event: ev.Declined, header: ev.RunStarted) -> RequestExplanation:
    return RequestExplanation(
        source=header.source,
        run=header.run,
        id=event.request_id,
        tenant=event.tenant,
        arrived_at=_moment(header, event.t),
        outcome="declined",
        reason=f"{event.status} {event.code}".strip(),
    )


def _told(watch: _Watch, request_log: RequestLog) -> RequestExplanation:
    record = watch.record
    header = request_log.header
    assert header is not None
    arrival = record.arrival
    guess = record.prediction
    end = record.end

    def longest(seconds: dict[str, float]) -> dict[str, float]:
        return {name or "in turn": s for name, s in sorted(seconds.items(), key=lambda p: -p[1])}

    return RequestExplanation(
        source=header.source,
        run=header.run,
        id=arrival.request_id or f"#{arrival.id}",
        tenant=arrival.tenant,
        arrived_at=_moment(header, arrival.t - arrival.before_s),
        outcome=end.outcome if end else "unfinished",
        reason=end.reason if end else "",
        wait_s=waited_s(record, request_log.now),
        service_s=served_s(record, request_log.now),
        number=arrival.id,
        other_answers=tuple(watch.siblings),
        model=arrival.model or header.model.name,
        policy=record.policy,
        service_class=arrival.service_class,
        prompt_tokens=arrival.prompt_tokens,
        output_tokens=record.generated,
        predicted=PredictedLength(
            *LengthDistribution(guess.survival, guess.cap).interval(), guess.by
        )
        if guess
        else None,
        before_s=arrival.before_s,
        started_after_s=record.started_s and record.started_s - arrival.t + arrival.before_s,
        ttft_s=ttft_s(record),
        found_waiting=watch.found[0],
        found_running=watch.found[1],
        wait_reasons=longest(watch.reasons),
        waited_for=longest(watch.tenants),
        blockers=tuple(sorted(watch.blockers.values(), key=lambda b: -b.ran_s)[:_NAMED]),
        pauses=tuple(watch.pauses),
        cached_tokens=record.cached_tokens,
        restored_tokens=record.restored_tokens,
        miss=record.miss,
        changed_at=record.changed_at,
        replicas=record.replicas,
    )
