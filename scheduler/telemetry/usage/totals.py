"""Adds a server's events up into usage totals, by quarter hour, tenant, end user and model."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core import events as ev
from scheduler.telemetry.request_log import RequestLog, estimate_summary, requested_model

# Totals are kept by quarter hour, because every time zone's midnight falls on a quarter of UTC.
QUARTER_S = 900
COUNTER_NAMES = (*ev.OUTCOMES, "unfinished", "prompt_tokens", "cached_tokens", "output_tokens")
# These count what no upstream has told: the prompt and output tokens that are estimates, and the
# requests whose cached tokens are.
ESTIMATE_NAMES = ("estimated_tokens", "cache_estimates")


class UsageKey(NamedTuple):
    """What usage is grouped by (quarter hour, tenant, end user, model): a row's primary key."""

    quarter: int  # The Unix time at which the quarter hour of the request's arrival began.
    tenant: str
    person: str  # This is empty unless a trusted key named an end user.
    model: str  # This is empty if the request was rejected before its model was known.
    source: ev.Source

    @classmethod
    def for_request(
        cls, arrival: ev.Arrived, header: ev.RunStarted, interval_s: int = QUARTER_S
    ) -> UsageKey:
        quarter = int((header.started_at + arrival.first_arrival_s) // interval_s) * interval_s
        tenant, _, person = arrival.tenant.partition("/")
        return cls(quarter, tenant, person, requested_model(arrival, header), header.source)


@dataclass
class UsageCounts:
    """The outcomes, tokens, running time and queue waits of a group of requests, summed.

    Tokens and running time cover every request that started. Waits cover only completed requests.
    """

    totals: Counter[str] = field(default_factory=Counter)  # See the two lists of names above.
    service_s: float = 0.0
    wait_s: float = 0.0
    max_wait_s: float = 0.0
    # A histogram for percentiles, whose keys are waits in seconds, to two significant digits.
    waits: Counter[float] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)  # The rejections for each reason.

    def add_request(self, record: ev.RequestRecord, sign: int = 1) -> None:
        """Adds a request's outcome, tokens and times to the totals.

        A `sign` of -1 subtracts them instead. That takes an unfinished request out before it
        changes, so that it can be added again with its new values.
        """
        end = record.end
        self.totals[end.outcome if end else "unfinished"] += sign
        if record.started_s is not None:
            self.totals["prompt_tokens"] += sign * record.arrival.prompt_tokens
            self.totals["cached_tokens"] += sign * record.cached_tokens
            self.totals["output_tokens"] += sign * record.generated
            self.service_s = _add_seconds(self.service_s, sign * record.service_s)
            if record.arrival.forwarded:
                tokens, is_cache_estimated = estimate_summary(record)
                self.totals["estimated_tokens"] += sign * tokens
                self.totals["cache_estimates"] += sign * is_cache_estimated
        if end and end.outcome == "rejected":
            self.refusals[end.reason] += 1
        elif end and end.outcome == "completed":
            self.wait_s = _add_seconds(self.wait_s, record.wait_s)
            self.max_wait_s = max(self.max_wait_s, round(record.wait_s, 6))
            self.waits[round(float(f"{record.wait_s:.2g}"), 3)] += 1

    def add(self, other: UsageCounts) -> None:
        self.totals.update(other.totals)
        self.service_s = _add_seconds(self.service_s, other.service_s)
        self.wait_s = _add_seconds(self.wait_s, other.wait_s)
        self.max_wait_s = max(self.max_wait_s, other.max_wait_s)
        self.waits.update(other.waits)
        self.refusals.update(other.refusals)


def _add_seconds(total_s: float, more_s: float) -> float:
    """Adds times in whole microseconds, so that a sum does not depend on the order of its terms."""
    return round(total_s + round(more_s, 6), 6)


class UsageAccumulator:
    """Turns a server's events into the changes to make to its stored request and token totals.

    A request is counted from its arrival, as unfinished and with its tokens so far. When an event
    changes it, its old values are subtracted and its new values added. The totals are thus right
    after every event, and a server that is killed leaves nothing to settle.

    The events up to `counted_seq` are already in the stored totals, so they only rebuild state.
    Totals that will not be stored may group the arrivals by another `interval_s`.
    """

    def __init__(
        self, header: ev.RunStarted, counted_seq: int = 0, interval_s: int = QUARTER_S
    ) -> None:
        self.header = header
        self._interval_s = interval_s
        self.seq = counted_seq  # The last event that has been counted.
        self._request_log = RequestLog()
        self._is_catching_up = counted_seq > 0
        self._changes: defaultdict[UsageKey, UsageCounts] = defaultdict(UsageCounts)
        # These requests have been subtracted, and are added again when they end or at `changes`.
        self._subtracted: dict[int, ev.RequestRecord] = {}

    @property
    def counted_until(self) -> float:
        """The Unix time of the latest event that has been applied."""
        return self.header.started_at + self._request_log.now

    def apply(self, event: ev.AnyEvent) -> None:
        request_log = self._request_log
        if self._is_catching_up:
            self._is_catching_up = event.seq <= self.seq
            # If the first new event is a snapshot, it may bridge a gap in the recording whose
            # events were counted live. So it too only rebuilds state.
            if self._is_catching_up or isinstance(event, ev.Snapshot):
                request_log.apply(event)
                request_log.ended.clear()
                return
        self.seq = max(self.seq, event.seq)
        ids = _affected_request_ids(event)
        for id in ids:
            if id in request_log.live and id not in self._subtracted:
                self._count(request_log.live[id], sign=-1)
        request_log.apply(event)
        self._subtracted |= {id: request_log.live[id] for id in ids if id in request_log.live}
        if isinstance(event, ev.HandedOver):  # The next run counts all of it.
            self._subtracted.pop(event.id, None)
        while request_log.ended:
            record = request_log.ended.pop()
            self._subtracted.pop(record.arrival.id, None)
            self._count(record)

    def changes(self) -> defaultdict[UsageKey, UsageCounts]:
        """Returns the request and token counts not yet added to the stored usage totals.

        The result is this object's own dict. Clear it once the counts are stored, or they are
        returned again.
        """
        while self._subtracted:
            _, record = self._subtracted.popitem()
            self._count(record)
        return self._changes

    def _count(self, record: ev.RequestRecord, sign: int = 1) -> None:
        key = UsageKey.for_request(record.arrival, self.header, self._interval_s)
        self._changes[key].add_request(record, sign)


def _affected_request_ids(event: ev.AnyEvent) -> list[int]:
    match event:
        case ev.Progress():
            return [row.id for row in event.rows]
        case (
            ev.Arrived()
            | ev.Started()
            | ev.Prefilled()
            | ev.Paused()
            | ev.Ended()
            | ev.HandedOver()
        ):
            return [event.id]
        case ev.Snapshot():
            return [record.arrival.id for record in event.live]
    return []
