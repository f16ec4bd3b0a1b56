"""Keeps each sender's tokens of today and of this month in memory, for budgets to read at once.

The figures are those of the usage record. This run's come straight from its events, so they neither
wait for a commit nor stop when the disk does. Other runs' come from the database.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from typing import Literal, NamedTuple

from scheduler.core import events as ev
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.usage.totals import UsageAccumulator, UsageCounts, UsageKey

# Prompt and output tokens by the local date of their request's arrival, its tenant and its person.
# A key that ends in True counts those of the tokens that are estimates, and one in False all.
DailyTokens = Counter[tuple[date, str, str, bool]]


class TokensUsed(NamedTuple):
    """A sender's prompt and output tokens in the current day and in the current month."""

    day: int
    month: int


def daily_tokens(usage: Mapping[UsageKey, UsageCounts]) -> DailyTokens:
    """Sums rows of the usage record by local date, tenant and person."""
    tokens: DailyTokens = Counter()
    for key, counts in usage.items():
        total = counts.totals["prompt_tokens"] + counts.totals["output_tokens"]
        for are_estimates, count in ((False, total), (True, counts.totals["estimated_tokens"])):
            if count:
                day = date.fromtimestamp(key.quarter)
                tokens[day, key.tenant, key.person, are_estimates] += count
    return tokens


def period_end(period: Literal["day", "month"], today: date) -> float:
    """Returns the Unix time of the local midnight that ends `today`, or that ends its month."""
    if period == "day":
        next_start = today + timedelta(days=1)
    else:
        next_start = (today.replace(day=1) + timedelta(days=31)).replace(day=1)
    return datetime.combine(next_start, time()).timestamp()


class TokenTotals:
    """Tokens by day and by month, for each tenant with its people and for each "tenant/person"."""

    def __init__(self, tokens: DailyTokens) -> None:
        self._by_day: defaultdict[tuple[date, bool], Counter[str]] = defaultdict(Counter)
        self._by_month: defaultdict[tuple[date, bool], Counter[str]] = defaultdict(Counter)
        self.add(tokens)

    def add(self, tokens: DailyTokens) -> None:
        for (day, tenant, person, are_estimates), count in tokens.items():
            senders = [tenant, f"{tenant}/{person}"] if person else [tenant]
            for sender in senders:
                self._by_day[day, are_estimates][sender] += count
                self._by_month[day.replace(day=1), are_estimates][sender] += count

    def used(self, sender: str, today: date, only_estimates: bool = False) -> TokensUsed:
        month = self._by_month[today.replace(day=1), only_estimates]
        return TokensUsed(self._by_day[today, only_estimates][sender], month[sender])

    def people(self, tenant: str, today: date) -> list[str]:
        """Returns the names of a tenant's people who have used tokens this month."""
        prefix = f"{tenant}/"
        month = self._by_month[today.replace(day=1), False]
        senders = [one for one, tokens in month.items() if tokens]
        return sorted(one.removeprefix(prefix) for one in senders if one.startswith(prefix))


class TokenMeter:
    """The tokens that each sender has used, as of the last `catch_up`. Any thread may use it.

    No event is published while `lock` is held, so hold it for figures that are all of one moment.
    """

    def __init__(self, bus: EventBus) -> None:
        self.lock = bus.lock
        self.last_arrival_id = 0  # The meter has seen every request up to this one.
        self._bus = bus
        self._subscription = bus.subscribe(may_skip=False)
        # `TZ` can put midnight within a quarter hour, whose rest would then count for no budget.
        self._accumulator = UsageAccumulator(bus.header, interval_s=1)
        self._this_run = TokenTotals(Counter())
        self._other_runs = TokenTotals(Counter())

    def now(self) -> float:
        """Returns the Unix time by the run's own clock, which also dates the usage record."""
        return self._bus.header.started_at + self._bus.now()

    def today(self) -> date:
        return date.fromtimestamp(self.now())

    def catch_up(self) -> None:
        """Counts the events that have been published since the last call."""
        with self.lock:
            for event in self._subscription.take():
                self._accumulator.apply(event)
                if isinstance(event, ev.Arrived):
                    self.last_arrival_id = max(self.last_arrival_id, event.id)
            changes = self._accumulator.changes()
            self._this_run.add(daily_tokens(changes))
            changes.clear()

    def set_other_runs(self, tokens: DailyTokens) -> None:
        self._other_runs = TokenTotals(tokens)

    def used(self, sender: str, today: date, only_estimates: bool = False) -> TokensUsed:
        """Returns the tokens of a tenant with all its people, or those of one "tenant/person"."""
        with self.lock:
            own = self._this_run.used(sender, today, only_estimates)
            others = self._other_runs.used(sender, today, only_estimates)
        return TokensUsed(own.day + others.day, own.month + others.month)

    def unfinished(self) -> list[ev.RequestRecord]:
        """Returns the requests in flight, oldest first. Hold `lock` while reading them."""
        return list(self._bus.request_log.live.values())
