"""Speculation in a simulation: the real chooser, on answers that repeat known text in stretches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.settings import Settings
from scheduler.core.spec_decode.draft_lengths import (
    MAX_DRAFT_TOKENS,
    DraftCandidate,
    choose_draft_lengths,
    max_draft_rows,
)
from scheduler.core.step_plan import StepPlan

_CYCLE_TOKENS = 128


@dataclass(slots=True)
class DraftPattern:
    """Each cycle of an answer is new text, and then text that is guessed at one chance a token."""

    prompt_tokens: int
    cycle: int
    guessed: int  # tokens of a cycle
    chance: float
    token_fraction: float = 0.0  # of a token, that its steps have earned

    @classmethod
    def from_counts(
        cls, prompt_tokens: int, output_tokens: int, foreseen: int, missed: int
    ) -> DraftPattern:
        cycle = min(_CYCLE_TOKENS, output_tokens)
        likely = foreseen + missed
        guessed = round(cycle * min(1.0, likely / output_tokens))
        return cls(prompt_tokens, cycle, guessed, foreseen / likely)

    def stretch(self, cell: int) -> tuple[bool, int]:
        """Whether the token after this cell is guessed, and for how many tokens that stays so."""
        left = self.cycle - (cell + 1 - self.prompt_tokens) % self.cycle
        return (True, left) if left <= self.guessed else (False, left - self.guessed)

    def speedup(self, work: StepWork, cost: CostModel, settings: Settings) -> float:
        """Over its whole answer, if all in a step of this `work` were like it."""
        chances = [self.chance**depth for depth in range(1, MAX_DRAFT_TOKENS + 1)]
        prospect = DraftCandidate(
            chances, work.context // work.decodes * settings.small_chunks_dear
        )
        limits = max_draft_rows(settings.slots), max(cost.step_s(work), settings.token_gap_s)
        choice = choose_draft_lengths(
            dict.fromkeys(range(work.decodes), prospect), work, cost, *limits
        )
        return self.cycle / (self.cycle - self.guessed + self.guessed / choice.speedup)


class DraftPace(NamedTuple):
    """How one request goes on, step after step."""

    tokens_per_step: float  # on average
    drafted: int
    valid_for_tokens: int  # tokens


def draft_paces(
    plan: StepPlan, foresights: Mapping[int, DraftPattern], cost: CostModel
) -> tuple[StepWork, dict[int, DraftPace]]:
    """Of a plan's requests that have any foresight."""
    leeway = plan.draft_budget
    prospects = {}
    holds = {}
    if leeway is None or not foresights:
        return plan.work, {}
    for id, start, _, _ in plan.batch:
        if (own := foresights.get(id)) is not None:
            guessed, holds[id] = own.stretch(start)
            room = min(MAX_DRAFT_TOKENS, leeway.max_cells[id] - start - 1)
            most = guessed * min(room, holds[id])
            chances = [own.chance**depth for depth in range(1, most + 1)]
            prospects[id] = DraftCandidate(
                chances, start * leeway.drafts_pay_for_context, max_length=room
            )
    lengths, work, _ = choose_draft_lengths(
        prospects, plan.work, cost, leeway.rows_available(plan.batch), leeway.added_s
    )
    return work, {
        id: DraftPace(1 + sum(own.chances[: lengths.get(id, 0)]), lengths.get(id, 0), holds[id])
        for id, own in prospects.items()
    }
