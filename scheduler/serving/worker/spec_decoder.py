"""Adds drafts to one model's steps, and learns from what comes of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

from msgspec.structs import replace

from scheduler.backends.interface import Speculating
from scheduler.core.cost_model import StepWork
from scheduler.core.events import DraftStats
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.spec_decode.acceptance_rates import AcceptanceRates
from scheduler.core.spec_decode.draft_lengths import (
    MAX_DRAFT_TOKENS,
    DraftCandidate,
    choose_draft_lengths,
    min_useful_chance,
)
from scheduler.core.spec_decode.ngram_index import RecentAnswers
from scheduler.core.spec_decode.ngram_proposer import PRIOR_ACCEPTANCE_RATES, NgramProposer
from scheduler.core.step_plan import DraftBudget, StepPlan, StepResult
from scheduler.serving.worker.draft_model_proposer import Draft, DraftModelProposer
from scheduler.task import Task

_PADDING = 0  # Any token will do, since it is checked as any other draft is.


def _prospects(
    guesses: Mapping[int, Draft], contexts: Mapping[int, int], most: Mapping[int, int]
) -> dict[int, DraftCandidate]:
    return {
        id: DraftCandidate(own, contexts[id], max_length=most[id])
        for id, (_, own) in guesses.items()
    }


@dataclass(slots=True)
class _Followed:
    seeker: NgramProposer
    tenant: str | None  # whose recent answers it reads and joins
    drafted: int = 0
    accepted: int = 0
    predicted: tuple[int, int] = (0, 0)  # the same two
    follows_prediction: bool = False  # in this step


class SpecDecoder:
    """Call `draft`, execute the plan that it returns, and `note` the result."""

    def __init__(
        self, engine: Speculating, scheduler: Scheduler, tasks: Mapping[int, Task]
    ) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._tasks = tasks
        self._recent = RecentAnswers()
        self._odds = AcceptanceRates(PRIOR_ACCEPTANCE_RATES)
        self._modelled = DraftModelProposer()
        self._followed: dict[int, _Followed] = {}
        self._added_s = self._drafting_s = 0.0  # in this step

    def draft(self, plan: StepPlan, last_rows: int) -> StepPlan:
        """`last_rows` are those of the step before."""
        self._added_s = self._drafting_s = 0.0
        if (leeway := plan.draft_budget) is None or (
            rows := leeway.rows_available(plan.batch)
        ) <= 0:
            return plan
        cost = self._scheduler.cost
        starts = {feed.id: feed.start for feed in plan.batch}
        work = replace(plan.work, context=sum(starts.values()))
        least = min_useful_chance(work, cost)
        most = {
            id: min(MAX_DRAFT_TOKENS, leeway.max_cells[id] - at - 1) for id, at in starts.items()
        }
        guesses = {id: self._follow(id).seeker.propose(most[id], least) for id in starts}
        if self._engine.drafter is None and not any(tokens for tokens, _ in guesses.values()):
            return plan
        contexts = {id: start * leeway.drafts_pay_for_context for id, start in starts.items()}
        written = self._write(guesses, most, contexts, work, leeway._replace(rows=rows))
        guesses |= written
        if not any(chances for _, chances in guesses.values()):
            return plan
        prospects = _prospects(guesses, contexts, most)
        added_s = leeway.added_s - self._drafting_s
        choice = choose_draft_lengths(prospects, work, cost, rows, added_s, last_rows=last_rows)
        if not choice.lengths:
            return plan
        drafts = {id: [*guesses[id][0], *[_PADDING] * n][:n] for id, n in choice.lengths.items()}
        for id in drafts:
            followed = self._followed[id]
            followed.follows_prediction = followed.seeker.follows_prediction and id not in written
        self._added_s = max(0.0, cost.step_s(choice.work) - cost.step_s(work))
        return StepPlan(plan.ops, plan.batch, choice.work, plan.steps, leeway, drafts)

    def _write(
        self,
        found: Mapping[int, Draft],
        most: Mapping[int, int],
        contexts: Mapping[int, int],
        work: StepWork,
        leeway: DraftBudget,
    ) -> dict[int, Draft]:
        """The draft model's, for the answers where it is likelier to be right than known text."""
        if (drafter := self._engine.drafter) is None:
            return {}
        began = perf_counter()
        modelled = self._modelled
        cost = self._scheduler.cost
        unread = {
            id: tokens
            for id, tokens in drafter.begin_step(self._engine.request_tokens(found)).items()
            if modelled.chance(id) > max(found[id][1], default=0.0)
        }
        prospects = _prospects(found, contexts, most)
        prospects |= {id: modelled.prospect(id, most[id], contexts[id]) for id in unread}
        choice = choose_draft_lengths(
            prospects, work, cost, leeway.rows, leeway.added_s, drafter.cost
        )
        saved_s = cost.step_s(work) * (1 - 1 / choice.speedup) / max(1, len(choice.lengths))

        def worth_s(id: int) -> float:
            request = self._scheduler.requests[id]
            return saved_s * request.predicted_length.expected_remaining(request.generated)

        written = modelled.write(drafter, choice, unread, most, worth_s, leeway.added_s)
        self._drafting_s = perf_counter() - began
        return {id: guess for id, guess in written.items() if self._engine.in_vocabulary(guess[0])}

    def note(self, plan: StepPlan, result: StepResult) -> None:
        for id, stepped in result.requests.items():
            if stepped.tokens:
                add = self._follow(id).seeker.append
                for token in stepped.tokens:
                    add(token)
            if self._drafting_s:
                self._modelled.note(id, stepped.tokens)
                stepped.drafts_s = self._modelled.spent_s.pop(id, 0.0)
        result.drafting_s = self._drafting_s
        if not plan.drafts:
            return
        rows = sum(map(len, plan.drafts.values()))
        result.draft_steps.append((plan.work, result.engine_s))
        for id, draft in plan.drafts.items():
            stepped = result.requests[id]
            followed = self._followed[id]
            accepted = stepped.accepted = max(0, stepped.generated - 1)
            stepped.drafts_s += self._added_s * len(draft) / rows
            followed.drafted += len(draft)
            followed.accepted += accepted
            if followed.follows_prediction:
                before = followed.predicted
                followed.predicted = before[0] + len(draft), before[1] + accepted

    def _follow(self, id: int) -> _Followed:
        if id in self._followed:
            return self._followed[id]
        task = self._tasks[id]
        scope = task.caller.cache_scope
        tenant = None if scope is None else f"{scope}\0{task.caller.tenant}"
        recent = self._recent.for_tenant(tenant) if tenant else None
        seeker = NgramProposer(task.tokens, task.predicted_output, recent, self._odds)
        for token in task.resumed_tokens:
            seeker.append(token)
        self._followed[id] = _Followed(seeker, tenant)
        return self._followed[id]

    def sum_up(self, result: StepResult) -> None:
        for id, stepped in result.requests.items():
            if (own := self._followed.get(id)) and (own.drafted or own.seeker.foreseen):
                guesses = (own.seeker.foreseen, own.seeker.missed)
                stepped.drafts = DraftStats(own.drafted, own.accepted, own.predicted, *guesses)

    def forget(self, id: int) -> None:
        self._modelled.forget(id)
        if (followed := self._followed.pop(id, None)) and followed.tenant:
            self._recent.add(followed.tenant, followed.seeker.answer)
