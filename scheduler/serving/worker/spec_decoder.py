"""Speculative decoding for one model: proposes drafts, adds those that pay to a step, and learns.

Each decoding request gets a draft by n-gram lookup in its prompt, its client's predicted output and
its tenant's recent answers. A draft model, if there is one, replaces the drafts that it is likelier
to get right. `choose_draft_lengths` then cuts them all to the lengths that the cost model expects
to speed the step up most. The engine checks the drafts within the step itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from time import perf_counter

from msgspec.structs import replace

from scheduler.backends.interface import Drafter, Speculating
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

# Drafts are padded with this where a step is cheaper if they all have one length. Any token will
# do, since padding is checked like the rest of the draft.
_PADDING_TOKEN = 0


@dataclass(slots=True)
class _RequestDrafts:
    """One request's n-gram proposer, and its counts of draft tokens."""

    ngrams: NgramProposer
    history_key: str | None  # Names the recent answers that it may read, and will be added to.
    drafted: int = 0
    accepted: int = 0
    # The same two counts, for the drafts that were taken from the client's predicted output.
    predicted_drafted: int = 0
    predicted_accepted: int = 0
    follows_prediction: bool = False  # Whether the current step's draft is one of those.


class SpecDecoder:
    """Adds speculative drafts to a model's decode steps, and learns from which are accepted.

    Call `add_drafts`, execute the plan that it returns, and give the result to `record_step`.
    """

    def __init__(
        self, engine: Speculating, scheduler: Scheduler, tasks: Mapping[int, Task]
    ) -> None:
        self._engine = engine
        self._scheduler = scheduler
        self._tasks = tasks
        self._recent_answers = RecentAnswers()
        self._ngram_rates = AcceptanceRates(PRIOR_ACCEPTANCE_RATES)
        self._draft_model = DraftModelProposer()
        self._requests: dict[int, _RequestDrafts] = {}
        # What the current step's drafts cost: in the target model's step, and in the draft model.
        self._added_step_s = 0.0
        self._drafting_s = 0.0

    def add_drafts(self, plan: StepPlan, last_rows: int) -> StepPlan:
        """Returns a step's plan with draft tokens added, or unchanged if none would speed it up.

        `last_rows` is the previous step's batch size, since a change of size costs time on a GPU.
        """
        self._added_step_s = 0.0
        self._drafting_s = 0.0
        budget = plan.draft_budget
        if budget is None:
            return plan
        rows = budget.rows_available(plan.batch)
        if rows <= 0:
            return plan
        cost = self._scheduler.cost
        starts = {item.id: item.start for item in plan.batch}
        work = replace(plan.work, context=sum(starts.values()))
        min_chance = min_useful_chance(work, cost)
        max_lengths = {
            id: min(MAX_DRAFT_TOKENS, budget.max_cells[id] - start - 1)
            for id, start in starts.items()
        }
        drafts = {id: self._state(id).ngrams.propose(max_lengths[id], min_chance) for id in starts}
        drafter = self._engine.drafter
        if drafter is None and not any(tokens for tokens, _ in drafts.values()):
            return plan

        # A context length of 0 says that a request's draft tokens cost no attention of their own.
        contexts = starts if budget.drafts_pay_for_context else dict.fromkeys(starts, 0)
        from_model: dict[int, Draft] = {}
        if drafter is not None:
            from_model = self._run_draft_model(
                drafter, drafts, max_lengths, contexts, work, budget._replace(rows=rows)
            )
            drafts |= from_model
        if not any(chances for _, chances in drafts.values()):
            return plan

        candidates = _candidates(drafts, contexts, max_lengths)
        added_s = budget.added_s - self._drafting_s
        choice = choose_draft_lengths(candidates, work, cost, rows, added_s, last_rows=last_rows)
        if not choice.lengths:
            return plan
        chosen = {}
        for id, length in choice.lengths.items():
            tokens = drafts[id][0][:length]
            chosen[id] = [*tokens, *[_PADDING_TOKEN] * (length - len(tokens))]
            state = self._requests[id]
            state.follows_prediction = state.ngrams.follows_prediction and id not in from_model
        self._added_step_s = max(0.0, cost.step_s(choice.work) - cost.step_s(work))
        return StepPlan(plan.ops, plan.batch, choice.work, plan.steps, budget, chosen)

    def _run_draft_model(
        self,
        drafter: Drafter,
        ngram_drafts: Mapping[int, Draft],
        max_lengths: Mapping[int, int],
        contexts: Mapping[int, int],
        work: StepWork,
        budget: DraftBudget,
    ) -> dict[int, Draft]:
        """Runs the draft model for the requests where it should beat n-gram lookup."""
        began_s = perf_counter()
        proposer = self._draft_model
        cost = self._scheduler.cost
        unread = {
            id: count
            for id, count in drafter.begin_step(self._engine.request_tokens(ngram_drafts)).items()
            if proposer.acceptance_rate(id) > max(ngram_drafts[id][1], default=0.0)
        }
        candidates = _candidates(ngram_drafts, contexts, max_lengths)
        for id in unread:
            candidates[id] = proposer.candidate(id, max_lengths[id], contexts[id])
        choice = choose_draft_lengths(
            candidates, work, cost, budget.rows, budget.added_s, drafter.cost
        )
        step_saving_s = cost.step_s(work) * (1 - 1 / choice.speedup)
        token_saving_s = step_saving_s / max(1, len(choice.lengths))

        def expected_saving_s(id: int) -> float:
            request = self._scheduler.requests[id]
            return token_saving_s * request.predicted_length.expected_remaining(request.generated)

        drafts = proposer.propose(
            drafter, choice, unread, max_lengths, expected_saving_s, budget.added_s
        )
        self._drafting_s = perf_counter() - began_s
        return {id: draft for id, draft in drafts.items() if self._engine.in_vocabulary(draft[0])}

    def record_step(self, plan: StepPlan, result: StepResult) -> None:
        """Updates the draft proposers with a step's tokens, and counts the accepted drafts.

        Those counts, and the time that the drafts cost, are added to `result`.
        """
        for id, output in result.requests.items():
            if output.tokens:
                append = self._state(id).ngrams.append
                for token in output.tokens:
                    append(token)
            if self._drafting_s:
                self._draft_model.record_tokens(id, output.tokens)
                output.drafts_s = self._draft_model.take_spent_s(id)
        result.drafting_s = self._drafting_s
        if not plan.drafts:
            return
        draft_rows = sum(map(len, plan.drafts.values()))
        result.draft_steps.append((plan.work, result.engine_s))
        for id, draft in plan.drafts.items():
            output = result.requests[id]
            output.accepted = max(0, output.generated - 1)
            output.drafts_s += self._added_step_s * len(draft) / draft_rows
            state = self._requests[id]
            state.drafted += len(draft)
            state.accepted += output.accepted
            if state.follows_prediction:
                state.predicted_drafted += len(draft)
                state.predicted_accepted += output.accepted

    def add_stats(self, result: StepResult) -> None:
        """Adds each request's counts of drafted and accepted tokens so far to a step's result."""
        for id, output in result.requests.items():
            state = self._requests.get(id)
            if state is not None and (state.drafted or state.ngrams.foreseen):
                output.drafts = DraftStats(
                    state.drafted,
                    state.accepted,
                    (state.predicted_drafted, state.predicted_accepted),
                    state.ngrams.foreseen,
                    state.ngrams.missed,
                )

    def remove_request(self, id: int) -> None:
        """Forgets a request, but keeps its answer as an n-gram source for the same tenant."""
        self._draft_model.remove_request(id)
        state = self._requests.pop(id, None)
        if state is not None and state.history_key:
            self._recent_answers.add(state.history_key, state.ngrams.answer)

    def _state(self, id: int) -> _RequestDrafts:
        """Returns a request's n-gram proposer and draft counts, creating them at first use."""
        if id not in self._requests:
            task = self._tasks[id]
            scope = task.caller.cache_scope
            history_key = None if scope is None else f"{scope}\0{task.caller.tenant}"
            history = self._recent_answers.for_tenant(history_key) if history_key else None
            ngrams = NgramProposer(task.tokens, task.predicted_output, history, self._ngram_rates)
            for token in task.resumed_tokens:
                ngrams.append(token)
            self._requests[id] = _RequestDrafts(ngrams, history_key)
        return self._requests[id]


def _candidates(
    drafts: Mapping[int, Draft], contexts: Mapping[int, int], max_lengths: Mapping[int, int]
) -> dict[int, DraftCandidate]:
    return {
        id: DraftCandidate(chances, contexts[id], max_length=max_lengths[id])
        for id, (_, chances) in drafts.items()
    }
