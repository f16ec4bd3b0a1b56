"""Each tenant's last minutes: its share against its due, its waits, its use and its refusals."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from scheduler.core import events as ev
from scheduler.core.request import matches_tenant
from scheduler.telemetry.request_log import RequestLog, is_waiting, served_s, waited_s

SPAN_S = 300.0
_BUCKET_S = 5.0
_MINUTE_S = 60.0
_WELL_OVER = 1.2
Delayed = Sequence[tuple[ev.RequestRecord, str]]  # what waits for a slot or memory, with its reason


@dataclass(slots=True)
class UsageTotals:
    """Sums over some requests."""

    requests: int = 0
    rejected: int = 0
    tokens: int = 0  # of prompts and answers, as a limit counts them
    service_s: float = 0.0
    wait_s: float = 0.0
    longest_wait_s: float = 0.0

    def add(self, other: UsageTotals) -> None:
        self.requests += other.requests
        self.rejected += other.rejected
        self.tokens += other.tokens
        self.service_s += other.service_s
        self.wait_s += other.wait_s
        self.longest_wait_s = max(self.longest_wait_s, other.longest_wait_s)

    @classmethod
    def of(cls, record: ev.RequestRecord, now: float) -> UsageTotals:
        if record.end is not None and record.end.outcome == "rejected":
            return cls(1, 1)
        tokens = record.arrival.prompt_tokens * (record.started_s is not None) + record.generated
        wait_s = waited_s(record, now)
        return cls(1, 0, tokens, served_s(record, now), wait_s, wait_s)

    @property
    def mean_wait_s(self) -> float | None:
        return (
            self.wait_s / (self.requests - self.rejected) if self.requests > self.rejected else None
        )


@dataclass(slots=True)
class TenantUsage:
    """A key's tenant, or one of the `people` behind it."""

    name: str
    recent: UsageTotals = field(default_factory=UsageTotals)
    last_minute: UsageTotals = field(default_factory=UsageTotals)
    running: int = 0
    waiting: int = 0
    share: float = 0.0  # of the time in slots
    fair_share: float | None = None  # by weight, among those who asked lately
    held: bool = False
    blocks_others: bool = False
    grant: ev.KeyLimits | None = None
    people: list[TenantUsage] = field(default_factory=list)


class UsageTracker:
    """Those of the requests that ended, so that a flood of them costs no memory."""

    def __init__(self) -> None:
        self._buckets: dict[int, defaultdict[str, UsageTotals]] = {}
        self._grants: dict[str, ev.KeyLimits] = {}  # as arrivals tell, for tenants without a key

    def add(self, tenant: str, tab: UsageTotals, now: float) -> None:
        if (bucket := int(now / _BUCKET_S)) not in self._buckets:
            oldest = bucket - SPAN_S / _BUCKET_S
            self._buckets = {b: tabs for b, tabs in self._buckets.items() if b > oldest}
            self._buckets[bucket] = defaultdict(UsageTotals)
        self._buckets[bucket][tenant].add(tab)

    def arrived(self, arrival: ev.Arrived) -> None:
        key = arrival.tenant.partition("/")[0]
        self._grants[key] = ev.KeyLimits(key, arrival.weight, arrival.service_class, arrival.crowd)

    def people(self, request_log: RequestLog, delayed: Delayed, now: float) -> list[TenantUsage]:
        """One for each key's tenant."""
        everyone: dict[str, TenantUsage] = {}

        def persons(tenant: str) -> list[TenantUsage]:
            key = tenant.partition("/")[0]
            everyone.setdefault(key, TenantUsage(key, grant=self._grants.get(key)))
            if tenant not in everyone:
                everyone[key].people.append(everyone.setdefault(tenant, TenantUsage(tenant)))
            return [everyone[name] for name in {key, tenant}]

        for grant in request_log.configured.grants if request_log.configured else ():
            persons(grant.tenant)[0].grant = grant
        for name in request_log.controls.held_tenants:
            persons(name)
        for bucket, tabs in self._buckets.items():
            age_s = now - (bucket + 1) * _BUCKET_S
            for tenant, tab in tabs.items() if age_s < SPAN_S else ():
                for person in persons(tenant):
                    person.recent.add(tab)
                    if age_s < _MINUTE_S:
                        person.last_minute.add(tab)
        for record in request_log.live.values():
            tab = UsageTotals.of(record, now)
            waits = is_waiting(record)
            for person in persons(record.arrival.tenant):
                person.recent.add(tab)
                if now - record.arrival.t < _MINUTE_S:
                    person.last_minute.add(tab)
                person.waiting = person.waiting + waits
                person.running = person.running + (not waits)
        keys = [person for name, person in everyone.items() if "/" not in name]
        served_s = sum(key.recent.service_s for key in keys) or 1.0
        for name, person in everyone.items():
            person.share = person.recent.service_s / served_s
            person.held = matches_tenant(name, request_log.controls.held_tenants)
        _divide(keys, request_log)
        _mark_blockers(everyone, request_log, delayed)
        return keys


def _mark_blockers(
    everyone: dict[str, TenantUsage], request_log: RequestLog, delayed: Delayed
) -> None:
    """Each model has its own slots, which keys share, and people too."""
    assert request_log.header is not None
    several = len(request_log.header.settings.models) > 1
    running = defaultdict[str, list[str]](list)
    waiting = defaultdict[str, set[tuple[str, str]]](set)
    for record in request_log.live.values():
        if not is_waiting(record):
            running[record.arrival.model if several else ""].append(record.arrival.tenant)
    for record, reason in delayed:
        waiting[record.arrival.model if several else ""].add((record.arrival.tenant, reason))
    for model, tenants in waiting.items():
        keys = {(tenant.partition("/")[0], reason) for tenant, reason in tenants}
        slots = Counter(tenant.partition("/")[0] for tenant in running[model])
        for name in _blockers(slots, keys, everyone):
            everyone[name].blocks_others = True
        for name in _blockers(Counter(running[model]), tenants, everyone):
            everyone[name].blocks_others |= "/" in name


def _blockers(
    slots: Counter[str], waiting: set[tuple[str, str]], everyone: dict[str, TenantUsage]
) -> list[str]:
    """Those who hold more than their due of the slots, while one who holds less is waiting.

    Only those who run or wait now have a due. Slots do not divide evenly, so one slot too many
    counts only against someone who has had well over their due of the last minutes. If such a
    one waits as "over share", nobody else is to blame.
    """
    present = [everyone[name] for name in slots.keys() | {name for name, _ in waiting}]
    all_dues = sum(one.fair_share or 0.0 for one in present) or 1.0
    all_shares = sum(one.share for one in present) or 1.0
    dues = {one.name: (one.fair_share or 0.0) / all_dues for one in present}
    due_slots = {name: round(due * slots.total(), 6) for name, due in dues.items()}
    over = {one.name for one in present if one.share / all_shares > _WELL_OVER * dues[one.name]}
    wronged = (name for name, reason in waiting if reason != "share" or name not in over)
    if not any(slots[name] < due_slots[name] for name in wronged):
        return []
    return [
        name
        for name, count in slots.items()
        if count > (due_slots[name] if name in over else math.ceil(due_slots[name]))
    ]


def _divide(keys: list[TenantUsage], request_log: RequestLog) -> None:
    """As the shares do, among those who have had any request admitted lately."""
    assert request_log.header is not None
    weights = {}
    for key in keys:
        if key.recent.requests > key.recent.rejected:
            grant = key.grant or ev.KeyLimits(key.name)
            weight = (
                grant.weight * request_log.header.settings.service_class(grant.service_class).weight
            )
            heads = sum(one.recent.requests > one.recent.rejected for one in key.people)
            weights[key.name] = weight * min(max(1, heads), grant.crowd), heads
    whole = sum(weight for weight, _ in weights.values())
    for key in keys:
        if key.name in weights:
            weight, heads = weights[key.name]
            key.fair_share = weight / whole
            for one in key.people:
                one.fair_share = (
                    key.fair_share / heads if one.recent.requests > one.recent.rejected else None
                )
