"""Computes the People view's figures: each tenant's recent use, against its fair share.

A tenant's name is that of an API key, such as `web`. An end user behind a trusted key is a
"person", named like `web/ann`, and counts both under that name and under the key's. These figures
are only for display. The scheduler enforces fair shares in `scheduler.core.queueing`.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from scheduler.core import events as ev
from scheduler.core.request import matches_tenant
from scheduler.core.settings import Settings
from scheduler.telemetry.request_log import RequestLog, is_waiting, served_s, waited_s

_RECENT_S = 300.0
_MINUTE_S = 60.0  # Rate limits are given for a minute.
_BUCKET_S = 5.0
# A tenant is well over its fair share once it has used this multiple of that share.
_WELL_OVER_SHARE = 1.2

# Requests that have been kept waiting for a slot or for memory, each with its wait reason.
DelayedRequests = Sequence[tuple[ev.RequestRecord, str]]


def api_key_name(tenant: str) -> str:
    """Returns the API key's part of a tenant name: `web`, for `web` and its user `web/ann`."""
    return tenant.partition("/")[0]


@dataclass(slots=True)
class RequestTotals:
    """Request counts, tokens and times, summed over a set of requests."""

    requests: int = 0  # This includes the rejected ones.
    rejected: int = 0
    tokens: int = 0  # Prompt and output tokens, as a rate limit counts them.
    service_s: float = 0.0
    wait_s: float = 0.0
    longest_wait_s: float = 0.0

    @classmethod
    def from_request(cls, record: ev.RequestRecord, now: float) -> RequestTotals:
        if record.end is not None and record.end.outcome == "rejected":
            return cls(requests=1, rejected=1)
        prompt_tokens = 0 if record.started_s is None else record.arrival.prompt_tokens
        wait_s = waited_s(record, now)
        return cls(
            requests=1,
            tokens=prompt_tokens + record.generated,
            service_s=served_s(record, now),
            wait_s=wait_s,
            longest_wait_s=wait_s,
        )

    def add(self, other: RequestTotals) -> None:
        self.requests += other.requests
        self.rejected += other.rejected
        self.tokens += other.tokens
        self.service_s += other.service_s
        self.wait_s += other.wait_s
        self.longest_wait_s = max(self.longest_wait_s, other.longest_wait_s)

    @property
    def admitted(self) -> int:
        return self.requests - self.rejected

    @property
    def mean_wait_s(self) -> float | None:
        return self.wait_s / self.admitted if self.admitted else None


@dataclass(slots=True)
class TenantUsage:
    """The recent usage and fair share of an API key, or of one end user behind that key."""

    name: str
    recent: RequestTotals = field(default_factory=RequestTotals)  # The last five minutes.
    last_minute: RequestTotals = field(default_factory=RequestTotals)
    running: int = 0
    waiting: int = 0
    share: float = 0.0  # Its fraction of all tenants' recent service time.
    # The fraction that its weight entitles it to. It is None with no recent request admitted.
    fair_share: float | None = None
    held: bool = False  # The operator has put it on hold.
    blocks_others: bool = False  # Others are waiting because it is over its fair share of slots.
    limits: ev.KeyLimits | None = None  # Only an API key's row has limits and end users.
    people: list[TenantUsage] = field(default_factory=list)

    @property
    def is_person(self) -> bool:
        return "/" in self.name


class UsageTracker:
    """Sums the last five minutes' finished requests by tenant.

    The sums are kept in buckets of a few seconds, so a flood of requests takes no extra memory.
    """

    def __init__(self) -> None:
        self._buckets: dict[int, defaultdict[str, RequestTotals]] = {}
        # A tenant that has no key in the config is known only from the requests that it sends.
        self._limits_from_arrivals: dict[str, ev.KeyLimits] = {}

    def note_arrival(self, arrival: ev.Arrived) -> None:
        key = api_key_name(arrival.tenant)
        limits = ev.KeyLimits(key, arrival.weight, arrival.service_class, arrival.crowd)
        self._limits_from_arrivals[key] = limits

    def add_finished(self, tenant: str, totals: RequestTotals, now: float) -> None:
        number = int(now / _BUCKET_S)
        if number not in self._buckets:
            oldest = number - _RECENT_S / _BUCKET_S
            self._buckets = {n: bucket for n, bucket in self._buckets.items() if n > oldest}
            self._buckets[number] = defaultdict(RequestTotals)
        self._buckets[number][tenant].add(totals)

    def usage_by_key(
        self, request_log: RequestLog, delayed: DelayedRequests, now: float
    ) -> list[TenantUsage]:
        """Returns each API key's recent usage and fair share, with its end users nested under it.

        `delayed` holds the requests being kept waiting. It is used to flag the tenants that take
        more than their share of slots at those requests' expense.
        """
        if request_log.header is None:
            return []
        settings = request_log.header.settings
        rows = self._sum_usage(request_log, now)
        keys = [row for row in rows.values() if not row.is_person]
        total_service_s = sum(key.recent.service_s for key in keys) or 1.0
        for row in rows.values():
            row.share = row.recent.service_s / total_service_s
            row.held = matches_tenant(row.name, request_log.controls.held_tenants)
        _assign_fair_shares(keys, settings)
        _mark_blockers(rows, request_log, settings, delayed)
        return keys

    def _sum_usage(self, request_log: RequestLog, now: float) -> dict[str, TenantUsage]:
        """Sums the recent and in-flight requests of every API key and end user, by name."""
        rows: dict[str, TenantUsage] = {}

        def rows_for(tenant: str) -> list[TenantUsage]:
            """Returns the totals that a request counts in: its API key's, then its end user's."""
            key = api_key_name(tenant)
            if key not in rows:
                rows[key] = TenantUsage(key, limits=self._limits_from_arrivals.get(key))
            if tenant == key:
                return [rows[key]]
            if tenant not in rows:
                rows[tenant] = TenantUsage(tenant)
                rows[key].people.append(rows[tenant])
            return [rows[key], rows[tenant]]

        # Configured keys and held tenants get a row even when they have sent nothing.
        if request_log.configured:
            for limits in request_log.configured.grants:
                rows_for(limits.tenant)[0].limits = limits
        for tenant in request_log.controls.held_tenants:
            rows_for(tenant)

        for number, bucket in self._buckets.items():
            age_s = now - (number + 1) * _BUCKET_S
            if age_s >= _RECENT_S:
                continue
            for tenant, totals in bucket.items():
                for row in rows_for(tenant):
                    row.recent.add(totals)
                    if age_s < _MINUTE_S:
                        row.last_minute.add(totals)

        for record in request_log.live.values():
            totals = RequestTotals.from_request(record, now)
            for row in rows_for(record.arrival.tenant):
                row.recent.add(totals)
                if now - record.arrival.t < _MINUTE_S:
                    row.last_minute.add(totals)
                if is_waiting(record):
                    row.waiting += 1
                else:
                    row.running += 1
        return rows


def _assign_fair_shares(keys: list[TenantUsage], settings: Settings) -> None:
    """Sets each recently active API key's fair share of the server, in proportion to its weight.

    As in the scheduler, a key's weight is multiplied by that of its priority class, and by its
    number of active end users. The key's `crowd` setting caps that number. The end users split the
    key's share equally.
    """
    active_keys = [key for key in keys if key.recent.admitted]
    active_people = {
        key.name: [person for person in key.people if person.recent.admitted] for key in active_keys
    }
    weights = {}
    for key in active_keys:
        limits = key.limits or ev.KeyLimits(key.name)
        class_weight = settings.service_class(limits.service_class).weight
        head_count = min(max(1, len(active_people[key.name])), limits.crowd)
        weights[key.name] = limits.weight * class_weight * head_count

    total_weight = sum(weights.values())
    for key in active_keys:
        key.fair_share = weights[key.name] / total_weight
        people = active_people[key.name]
        for person in people:
            person.fair_share = key.fair_share / len(people)


def _mark_blockers(
    rows: dict[str, TenantUsage],
    request_log: RequestLog,
    settings: Settings,
    delayed: DelayedRequests,
) -> None:
    """Sets `blocks_others` on the API keys and end users over their share of slots as others wait.

    Each model has its own slots, so the check is made for each model. It is made twice: once
    comparing API keys, and once comparing end users.
    """

    def model_of(record: ev.RequestRecord) -> str:
        return record.arrival.model if len(settings.models) > 1 else ""

    running_by_model = defaultdict[str, list[str]](list)
    for record in request_log.live.values():
        if not is_waiting(record):
            running_by_model[model_of(record)].append(record.arrival.tenant)
    waiting_by_model = defaultdict[str, set[tuple[str, str]]](set)
    for record, reason in delayed:
        waiting_by_model[model_of(record)].add((record.arrival.tenant, reason))

    for model, waiting in waiting_by_model.items():
        running = running_by_model[model]
        waiting_keys = {(api_key_name(tenant), reason) for tenant, reason in waiting}
        for name in _find_blockers(Counter(map(api_key_name, running)), waiting_keys, rows):
            rows[name].blocks_others = True
        for name in _find_blockers(Counter(running), waiting, rows):
            if rows[name].is_person:
                rows[name].blocks_others = True


def _find_blockers(
    slots_held: Counter[str], waiting: set[tuple[str, str]], rows: dict[str, TenantUsage]
) -> list[str]:
    """Returns the tenants over their fair share of slots, if a tenant under its share is waiting.

    `waiting` holds pairs of a tenant and a wait reason. The slots in use are divided among the
    tenants that run or wait now. Each may round its share up to a whole slot, except a heavy user:
    one that has been well over its share in the last minutes. A heavy user that waits because of
    fair sharing does not count as waiting.
    """
    present = [rows[name] for name in slots_held.keys() | {name for name, _ in waiting}]
    total_fair_share = sum(row.fair_share or 0.0 for row in present) or 1.0
    total_share = sum(row.share for row in present) or 1.0
    fair_slots = {}
    well_over = set()
    for row in present:
        fair_share = (row.fair_share or 0.0) / total_fair_share
        fair_slots[row.name] = round(fair_share * slots_held.total(), 6)
        if row.share / total_share > _WELL_OVER_SHARE * fair_share:
            well_over.add(row.name)

    blameless = (name for name, reason in waiting if reason != "share" or name not in well_over)
    if not any(slots_held[name] < fair_slots[name] for name in blameless):
        return []
    blockers = []
    for name, held in slots_held.items():
        allowed = fair_slots[name] if name in well_over else math.ceil(fair_slots[name])
        if held > allowed:
            blockers.append(name)
    return blockers
