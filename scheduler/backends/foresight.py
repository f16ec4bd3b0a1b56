"""Speculation in a simulation: the real chooser, on answers that repeat known text in stretches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.core.cost import CostModel, Work
from scheduler.core.drafts.choosing import MOST_DRAFTED, Prospect, choose, draft_rows
from scheduler.core.plan import Plan
from scheduler.core.settings import Settings

_CYCLE_TOKENS = 128


@dataclass(slots=True)
class Foresight:
    """Each cycle of an answer is new text, and then text that is guessed at one chance a token."""

    prompt_tokens: int
    cycle: int
    guessed: int  # tokens of a cycle
    chance: float
    part: float = 0.0  # of a token, that its steps have earned

    @classmethod
    def of(cls, prompt_tokens: int, output_tokens: int, foreseen: int, missed: int) -> Foresight:
        cycle, likely = min(_CYCLE_TOKENS, output_tokens), foreseen + missed
        guessed = round(cycle * min(1.0, likely / output_tokens))
        return cls(prompt_tokens, cycle, guessed, foreseen / likely)

    def stretch(self, cell: int) -> tuple[bool, int]:
        """Whether the token after this cell is guessed, and for how many tokens that stays so."""
        left = self.cycle - (cell + 1 - self.prompt_tokens) % self.cycle
        return (True, left) if left <= self.guessed else (False, left - self.guessed)

    def gain(self, work: Work, cost: CostModel, settings: Settings) -> float:
        """Over its whole answer, if all in a step of this `work` were like it."""
        chances = [self.chance**depth for depth in range(1, MOST_DRAFTED + 1)]
        prospect = Prospect(chances, work.context // work.decodes * settings.small_chunks_dear)
        limits = draft_rows(settings.slots), max(cost.step_s(work), settings.token_gap_s)
        choice = choose(dict.fromkeys(range(work.decodes), prospect), work, cost, *limits)
        return self.cycle / (self.cycle - self.guessed + self.guessed / choice.gain)


class Stride(NamedTuple):
    """How one request goes on, step after step."""

    tokens: float  # on average
    drafted: int
    holds_for: int  # tokens


def strides(
    plan: Plan, foresights: Mapping[int, Foresight], cost: CostModel
) -> tuple[Work, dict[int, Stride]]:
    """Of a plan's requests that have any foresight."""
    leeway, prospects, holds = plan.leeway, {}, {}
    if leeway is None or not foresights:
        return plan.work, {}
    for id, start, _, _ in plan.feeds:
        if (own := foresights.get(id)) is not None:
            guessed, holds[id] = own.stretch(start)
            room = min(MOST_DRAFTED, leeway.last_cells[id] - start - 1)
            most = guessed * min(room, holds[id])
            chances = [own.chance**depth for depth in range(1, most + 1)]
            prospects[id] = Prospect(chances, start * leeway.dear_context, room=room)
    lengths, work, _ = choose(
        prospects, plan.work, cost, leeway.rows_beside(plan.feeds), leeway.added_s
    )
    return work, {
        id: Stride(1 + sum(own.chances[: lengths.get(id, 0)]), lengths.get(id, 0), holds[id])
        for id, own in prospects.items()
    }
