"""What each tenant has used."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from scheduler.core import events as ev
from scheduler.telemetry.history import Fact
from scheduler.telemetry.spread import Columns, Spread
from scheduler.telemetry.summary import MOST_EXACT


class Use(Struct, frozen=True, kw_only=True):
    """Tokens and service are those of requests that started, however they ended."""

    requests: int  # that ended, in any of the five ways
    completed: int
    rejected: int
    cancelled: int
    timed_out: int
    failed: int
    unfinished: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    service_s: float
    wait: Spread  # of the completed
    refusals: dict[str, int]  # the rejected, by reason


class Usage(Struct, frozen=True):
    source: ev.Source  # mock, if any of it is
    runs: int
    tenants: dict[str, Use]  # by service, the most first
    total: Use


class _Using:
    def __init__(self) -> None:
        self._outcomes, self._refusals = Counter[str](), Counter[str]()
        self._prompt = self._cached = self._output = 0
        self._service_s = 0.0
        self._waits = Columns(1, MOST_EXACT)

    def add(self, record: ev.Record) -> None:
        outcome = record.end.outcome if record.end else "unfinished"
        self._outcomes[outcome] += 1
        if record.end and outcome == "rejected":
            self._refusals[record.end.reason] += 1
        if record.started_s is not None:
            self._prompt += record.arrival.prompt_tokens
            self._cached += record.cached_tokens
            self._output += record.generated
            self._service_s += record.service_s
        self._waits.add([record.wait_s if outcome == "completed" else math.nan])

    def use(self) -> Use:
        outcomes = self._outcomes
        return Use(
            requests=outcomes.total() - outcomes["unfinished"],
            **{name: outcomes[name] for name in (*ev.OUTCOMES, "unfinished")},
            prompt_tokens=self._prompt,
            cached_tokens=self._cached,
            output_tokens=self._output,
            service_s=self._service_s,
            wait=self._waits.spread(0),
            refusals=dict(self._refusals),
        )


def usage(facts: Iterable[Fact]) -> Usage:
    tenants, total = defaultdict[str, _Using](_Using), _Using()
    runs: dict[str, ev.Source] = {}
    for fact in facts:
        if isinstance(fact, ev.RunStarted):
            header = fact
            runs[header.run] = header.source
        elif isinstance(fact, ev.Record):
            tenants[fact.arrival.tenant].add(fact)
            total.add(fact)
    uses = sorted(((name, t.use()) for name, t in tenants.items()), key=lambda p: -p[1].service_s)
    return Usage("mock" if "mock" in runs.values() else "real", len(runs), dict(uses), total.use())
