"""Enforces the budgets of tokens a day and a month, for tenants and for the people behind them.

What has been used comes from the usage record, by way of its `TokenMeter`. So a budget keeps no
state of its own through a crash or a restart.

An answer's length is unknown until it ends, so two rules keep a budget from being far exceeded:

1. `wait_for_room` admits a request only while the budget has room beyond what the requests in
   flight are expected to need. Most need less, so the request waits for them instead of failing.
2. If they need so much more that they pass a margin, `end_overruns` cancels those that have not
   started, and the long answers but for the oldest.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

from starlette.requests import ClientDisconnect, Request

from iq_console.api.access.authentication import Authenticator
from iq_console.api.errors import budget_error, rate_limit_error
from iq_console.config.config_file import Budget
from scheduler.core import events as ev
from scheduler.serving.service import Service
from scheduler.task import Task
from scheduler.telemetry.usage.token_meter import TokenMeter, TokensUsed, period_end

# An answer is expected to be this long, unless its limit is lower or its length is forced.
_EXPECTED_OUTPUT_TOKENS = 1024
# The last requests may exceed a budget by this share of it, and always by so many tokens.
_MARGIN_SHARE = 0.1
_MIN_MARGIN_TOKENS = 256
# A request waits this long for those in flight to leave room in a budget, and then gets a 429.
_MAX_WAIT_S = 60.0
# A waiting request looks again this often, and the requests in flight are counted no more often.
_POLL_S = 0.1


class BudgetUse(NamedTuple):
    """One budget as it stands for a sender, who is a tenant or a "tenant/person"."""

    budget: Budget
    sender: str
    limit: int
    used: int
    resets_at: float  # This is a Unix time.

    @property
    def remaining(self) -> int:
        return max(0, self.limit - self.used)

    @property
    def limit_with_margin(self) -> float:
        return self.limit + max(_MIN_MARGIN_TOKENS, self.limit * _MARGIN_SHARE)

    @property
    def text(self) -> str:
        return f"{self.sender}'s budget of {self.limit:,} tokens a {self.budget.period}"

    def has_room(self, needed: int, reserved: int) -> bool:
        """Whether a request that needs so many tokens fits, beside those that others may need."""
        return reserved < self.remaining and self.used + reserved + needed <= self.limit_with_margin

    def reached(self, lifts_at: float | None) -> ev.LimitReached:
        return ev.LimitReached(self.budget.name, self.text, lifts_at)


class _Submitted(NamedTuple):
    """An answer that is on its way to the dispatcher, with the tokens that it should need."""

    id: int
    sender: str
    tokens: int


class TokenBudgets:
    """Refuses and cancels the requests of those who are past a budget.

    Any thread may call `use_by` and `end_overruns`. Only the event loop calls the others.
    """

    def __init__(self, service: Service, authenticator: Authenticator, meter: TokenMeter) -> None:
        self._service = service
        self._authenticator = authenticator
        self._meter = meter
        self._submitted: deque[_Submitted] = deque()  # The meter may not have seen these yet.
        # These are the tokens that each tenant's and each person's unfinished answers should still
        # need. They only grow between counts, which spares most requests a pass over the queue.
        self._reserved = Counter[str]()
        self._counted_s = -math.inf
        # A sender's requests wait for room in the order of their arrival.
        self._sender_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def use_by(self, sender: str) -> tuple[TokensUsed, list[BudgetUse]]:
        """Returns the tokens that a sender has used, and each budget that applies to them."""
        meter = self._meter
        with meter.lock:
            meter.catch_up()
            return meter.used(sender, meter.today()), list(self._budgets_for(sender))

    def estimated_use_by(self, sender: str) -> TokensUsed:
        """Returns how many of a sender's tokens are estimates, as of the last `use_by`."""
        return self._meter.used(sender, self._meter.today(), only_estimates=True)

    async def wait_for_room(
        self, request: Request, tasks: Sequence[Task], output_limits: Sequence[int]
    ) -> None:
        """Returns once every budget of a request's sender has room for it, or raises a 429.

        The last answer's output is left out of account, so that a budget can be used to its end.
        Call `note_submitted` before the next request can run, or both may get the same room.
        """
        sender = tasks[0].caller.tenant
        if not self._has_budgets(sender):
            return
        last_output = _expected_tokens(tasks[-1], output_limits[-1]) - len(tasks[-1].tokens)
        needed = sum(map(_expected_tokens, tasks, output_limits)) - last_output // tasks[-1].answers
        deadline_s = time.monotonic() + _MAX_WAIT_S
        async with self._sender_locks.setdefault(sender, asyncio.Lock()):
            while use := self._budget_without_room(sender, needed):
                # After a restart, only the next server can see its requests end, or cancel them.
                if self._service.bus.request_log.run_ended:
                    return
                if time.monotonic() >= deadline_s:
                    text = f"{use.text}, and the requests in flight may need all that is left"
                    raise rate_limit_error(ev.LimitReached(use.budget.name, text))
                if await request.is_disconnected():
                    raise ClientDisconnect
                await asyncio.sleep(_POLL_S)

    def note_submitted(
        self, ids: Iterable[int], tasks: Sequence[Task], output_limits: Sequence[int]
    ) -> None:
        """Reserves tokens for a request's answers, until the meter sees them arrive."""
        sender = tasks[0].caller.tenant
        if self._has_budgets(sender):
            for id, task, output_limit in zip(ids, tasks, output_limits, strict=True):
                tokens = _expected_tokens(task, output_limit)
                self._submitted.append(_Submitted(id, sender, tokens))
                self._reserve(sender, tokens)

    def end_overruns(self) -> None:
        """Cancels the requests in flight that would take a sender far past a budget."""
        if not self._authenticator.budgets:
            return
        with self._meter.lock:
            self._meter.catch_up()
            by_sender = defaultdict(list)
            for record in self._meter.unfinished():
                if record.arrival.origin == "api":
                    by_sender[record.arrival.tenant].append(record)
            by_budget: defaultdict[BudgetUse, list[ev.RequestRecord]] = defaultdict(list)
            for sender, records in by_sender.items():
                for use in self._budgets_for(sender):
                    if use.used > use.limit_with_margin:
                        by_budget[use] += records
            limits = {
                id: use.reached(use.resets_at)
                for use in sorted(by_budget, key=lambda use: use.resets_at)
                for id in _overrunning_ids(by_budget[use])
            }
        # The newest goes first, or the end of an older one would let it start.
        for id in sorted(limits, reverse=True):
            self._service.cancel(id, "budget", limits[id])

    def _has_budgets(self, sender: str) -> bool:
        budgets = self._authenticator.budgets
        return sender in budgets or sender.partition("/")[0] in budgets

    def _budgets_for(self, sender: str) -> Iterator[BudgetUse]:
        tenant, _, person = sender.partition("/")
        today = self._meter.today()
        budgets = self._authenticator.budgets
        for budget, limit in (budgets.get(tenant, {}) | budgets.get(sender, {})).items():
            if person or not budget.is_per_person:
                owner = sender if budget.is_per_person else tenant
                used = getattr(self._meter.used(owner, today), budget.period)
                yield BudgetUse(budget, owner, limit, used, period_end(budget.period, today))

    def _budget_without_room(self, sender: str, needed: int) -> BudgetUse | None:
        """Returns a budget that has room for so many tokens only if those in flight need less.

        It raises a 429 if one would not have room even then.
        """
        with self._meter.lock:
            _, uses = self.use_by(sender)
            if time.monotonic() >= self._counted_s + _POLL_S:
                self._count_reserved()
        # Of several budgets that refuse the request, it must wait for the last to reset.
        for use in sorted(uses, key=lambda use: -use.resets_at):
            _check_remaining(use, needed)
        full = (use for use in uses if not use.has_room(needed, self._reserved[use.sender]))
        return next(full, None)

    def _count_reserved(self) -> None:
        while self._submitted and self._submitted[0].id <= self._meter.last_arrival_id:
            self._submitted.popleft()
        by_sender: defaultdict[str, int] = defaultdict(int)
        for submitted in self._submitted:
            by_sender[submitted.sender] += submitted.tokens
        for record in self._meter.unfinished():
            tokens = max(0, _expected_output_left(record))
            if record.started_s is None:  # Its prompt counts as used once it starts.
                tokens += record.arrival.prompt_tokens
            by_sender[record.arrival.tenant] += tokens
        self._reserved.clear()
        for sender, tokens in by_sender.items():
            self._reserve(sender, tokens)
        self._counted_s = time.monotonic()

    def _reserve(self, sender: str, tokens: int) -> None:
        for owner in {sender, sender.partition("/")[0]}:
            self._reserved[owner] += tokens


def _check_remaining(use: BudgetUse, needed: int) -> None:
    """Raises a 429 if a request would not fit in a budget, even with no other in flight."""
    if not use.remaining:
        raise budget_error(use.reached(use.resets_at), "is used up")
    if use.has_room(needed, reserved=0):
        return
    advice = "Send a shorter prompt, or ask for fewer answers"
    if needed > use.limit_with_margin:
        problem = f"is less than the {needed:,} that this request may need, so waiting cannot help"
        raise budget_error(use.reached(None), f"{problem}. {advice}")
    problem = f"has {use.remaining:,} left, and this request may need {needed:,}"
    raise budget_error(use.reached(use.resets_at), f"{problem}. {advice}")


def _overrunning_ids(records: Sequence[ev.RequestRecord]) -> list[int]:
    """Returns which requests to cancel, of those in flight under a budget that is far exceeded."""
    ids = [record.arrival.id for record in records if record.started_s is None]
    started = [record for record in records if record.started_s is not None]
    started.sort(key=lambda record: record.arrival.id)
    if started and started[0].arrival.answers == 1:  # Only one answer may run to its end.
        del started[0]
    return ids + [record.arrival.id for record in started if _expected_output_left(record) < 0]


def _expected_tokens(task: Task, output_limit: int) -> int:
    is_forced = not task.has_natural_length
    return len(task.tokens) + _expected_output(output_limit, is_forced, task.answers)


def _expected_output_left(record: ev.RequestRecord) -> int:
    """Returns how much more an answer should generate, which is negative if it has run longer."""
    arrival = record.arrival
    return _expected_output(arrival.max_tokens, arrival.forced, arrival.answers) - record.generated


def _expected_output(output_limit: int, is_forced: bool, answers: int) -> int:
    return output_limit if is_forced else min(output_limit, _EXPECTED_OUTPUT_TOKENS * answers)
