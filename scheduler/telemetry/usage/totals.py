"""Folds a run's events into totals by quarter hour, tenant, person and model."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core import events as ev
from scheduler.telemetry.request_log import RequestLog

# Every time zone's midnight falls on a quarter hour of UTC.
QUARTER_S = 900
COUNTER_NAMES = (*ev.OUTCOMES, "unfinished", "prompt_tokens", "cached_tokens", "output_tokens")


class UsageKey(NamedTuple):
    quarter: int  # The Unix time at which the quarter hour of the arrival began.
    tenant: str
    person: str  # This is empty unless a trusted key named someone.
    model: str
    source: ev.Source

    @classmethod
    def for_request(cls, arrival: ev.Arrived, header: ev.RunStarted) -> UsageKey:
        quarter = int((header.started_at + arrival.t) // QUARTER_S) * QUARTER_S
        tenant, _, person = arrival.tenant.partition("/")
        return cls(quarter, tenant, person, arrival.model or header.model.name, header.source)


@dataclass
class UsageCounts:
    """Tokens and service are those of requests that started, and waits of those that completed."""

    totals: Counter[str] = field(default_factory=Counter)  # by the names in `COUNTED`
    service_s: float = 0.0
    wait_s: float = 0.0
    max_wait_s: float = 0.0
    waits: Counter[float] = field(default_factory=Counter)  # by seconds, to two digits
    refusals: Counter[str] = field(default_factory=Counter)  # by reason

    def add_request(self, record: ev.RequestRecord, times: int = 1) -> None:
        """With `times` of -1, this takes back an unfinished request that was added before."""
        end = record.end
        self.totals[end.outcome if end else "unfinished"] += times
        if record.started_s is not None:
            self.totals["prompt_tokens"] += times * record.arrival.prompt_tokens
            self.totals["cached_tokens"] += times * record.cached_tokens
            self.totals["output_tokens"] += times * record.generated
            self.service_s = _plus(self.service_s, times * record.service_s)
        if end and end.outcome == "rejected":
            self.refusals[end.reason] += 1
        elif end and end.outcome == "completed":
            self.wait_s = _plus(self.wait_s, record.wait_s)
            self.max_wait_s = max(self.max_wait_s, round(record.wait_s, 6))
            self.waits[round(float(f"{record.wait_s:.2g}"), 3)] += 1

    def add(self, other: UsageCounts) -> None:
        self.totals.update(other.totals)
        self.service_s = _plus(self.service_s, other.service_s)
        self.wait_s = _plus(self.wait_s, other.wait_s)
        self.max_wait_s = max(self.max_wait_s, other.max_wait_s)
        self.waits.update(other.waits)
        self.refusals.update(other.refusals)


def _plus(a_s: float, b_s: float) -> float:
    """Add in whole microseconds, so that a sum does not depend on the order of its terms."""
    return round(a_s + round(b_s, 6), 6)


UsageRows = defaultdict[UsageKey, UsageCounts]


class UsageAccumulator:
    """Says how one run's events change the totals.

    A request counts from its arrival, as unfinished and with its tokens so far. So the totals are
    right after any event, and a run that is killed leaves nothing to settle.
    """

    def __init__(self, header: ev.RunStarted, counted_seq: int = 0) -> None:
        """The events up to `counted_seq` are in the totals already."""
        self.header = header
        self.seq = counted_seq
        self._ledger = RequestLog()
        self._resuming = counted_seq > 0
        self._changes: UsageRows = defaultdict(UsageCounts)
        # These requests are left out of the totals until they end or `changes` is called.
        self._changing: dict[int, ev.RequestRecord] = {}

    @property
    def counted_until(self) -> float:
        return self.header.started_at + self._ledger.now

    def apply(self, event: ev.AnyEvent) -> None:
        request_log = self._ledger
        # A snapshot at the resuming point may bridge a gap whose events were counted live.
        if self._resuming and (event.seq <= self.seq or isinstance(event, ev.Snapshot)):
            self._resuming = event.seq <= self.seq
            request_log.apply(event)
            request_log.ended.clear()
            return
        self._resuming = False
        self.seq = max(self.seq, event.seq)
        ids = _requests_in(event)
        for id in ids:
            if id in request_log.live and id not in self._changing:
                self._add(request_log.live[id], -1)
        request_log.apply(event)
        self._changing |= {id: request_log.live[id] for id in ids if id in request_log.live}
        while request_log.ended:
            record = request_log.ended.pop()
            self._changing.pop(record.arrival.id, None)
            self._add(record)

    def changes(self) -> UsageRows:
        """What to add to the stored totals. The caller clears it once that is done."""
        while self._changing:
            self._add(self._changing.popitem()[1])
        return self._changes

    def _add(self, record: ev.RequestRecord, times: int = 1) -> None:
        self._changes[UsageKey.for_request(record.arrival, self.header)].add_request(record, times)


def _requests_in(event: ev.AnyEvent) -> list[int]:
    match event:
        case ev.Progress():
            return [row.id for row in event.rows]
        case ev.Arrived() | ev.Started() | ev.Prefilled() | ev.Paused() | ev.Ended():
            return [event.id]
        case ev.Snapshot():
            return [record.arrival.id for record in event.live]
    return []
