"""Shares one device among the models that are loaded on it, step by step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from scheduler.core.request import Account
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.step_plan import StepPlan

_CREDIT_S = 0.25  # that an idle model may save up, so that a keystroke's completion runs at once
_TURN_S = 0.02
_STREAM_GAP_S = 0.1


class TimeSlicer:
    """A model's part of the time is the weight of those it serves. A key that uses several
    divides its weight among them, so more models buy it nothing."""

    def __init__(self) -> None:
        self.schedulers: dict[str, Scheduler] = {}
        self._had_s = defaultdict[str, float](float)  # over its weight
        self._weights: dict[str, float] = {}
        self._planned_s: dict[str, float] = {}  # When each model last had its turn.

    def schedule(self, now: float) -> Iterator[tuple[str, StepPlan]]:
        """Carry out each before asking for the next. Only the last can hold a step."""
        busy = [name for name, own in self.schedulers.items() if own.requests and own.loaded]
        if len(self.schedulers) > 1:
            self._weigh(busy)
            busy.sort(key=self._had_s.__getitem__)
        overdue = [name for name in busy[1:] if self._is_overdue(name, now)]
        busy.sort(key=lambda name: name not in overdue)
        idle = (
            n for n, own in self.schedulers.items() if n not in busy and own.has_pending_cache_work
        )
        for name in (*idle, *busy):
            scheduler = self.schedulers[name]
            scheduler.view.shares_device = len(busy) > 1
            plan = scheduler.schedule(now)
            self._planned_s[name] = now
            if len(busy) > 1:
                turn = int(_TURN_S / max(scheduler.cost.step_s(plan.work), 1e-9))
                plan.steps = 1 if name in overdue else max(1, min(plan.steps, turn))
            yield name, plan
            if plan.batch:
                return
            self._weights.pop(name, None)  # it had nothing to run, and so saves up no time

    def _is_overdue(self, name: str, now: float) -> bool:
        """Whether its streams have stood still for longer than its share of the time explains.

        That happens while others spend their credit, or after one slow step of its own. It then
        takes one step out of turn, and is charged for it.
        """
        scheduler = self.schedulers[name]
        still_s = now - self._planned_s.get(name, now)
        running = scheduler.view.running.values()
        if still_s <= _STREAM_GAP_S or not any(r.spec.streams and r.generated for r in running):
            return False
        share = self._weights[name] / sum(self._weights.values())
        return still_s > scheduler.cost.batch_s(len(running)) / share

    def charge(self, name: str, seconds: float) -> None:
        self._had_s[name] += seconds / self._weights.get(name, 1.0)

    def _weigh(self, busy: list[str]) -> None:
        keys: dict[str, dict[Account, float]] = {}
        for name in busy:
            own = self.schedulers[name]
            heads = own.view.queue.shares.people_counted
            served = (own.view.running or own.requests).values()
            keys[name] = {r.account.key_account: r.weight * heads(r.account) for r in served}
        uses = Counter(key for own in keys.values() for key in own)
        weights = {name: sum(w / uses[key] for key, w in own.items()) for name, own in keys.items()}
        clock_s = min((self._had_s[n] for n in busy if n in self._weights), default=None)
        for name in weights.keys() - self._weights.keys():
            floor_s = max(self._had_s.values(), default=0.0) if clock_s is None else clock_s
            credit_s = _CREDIT_S / weights[name] * (clock_s is not None)
            self._had_s[name] = max(self._had_s[name], floor_s - credit_s)
        self._weights = weights
