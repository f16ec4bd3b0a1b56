"""Chooses the draft lengths that give a step the most tokens for its cost (after SmartSpec)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scheduler.core.cost import BATCHES, CostModel, Work

MOST_DRAFTED = 47  # for one answer, in one step
_MARGIN = 1.03  # costs and chances are estimates, so a smaller gain is not worth the risk
_LEAST_CHANCE = 0.1
_MOST_ROWS = 512


def draft_rows(slots: int) -> int:
    """The drafts that a step has room for. Each takes a row of logits."""
    return min(max(64, 2 * slots), _MOST_ROWS - slots)


class Prospect(NamedTuple):
    """What could be drafted for one answer."""

    chances: Sequence[float]  # for each token, that it and all before it are right
    context: int  # the cells that each adds to the step's attention
    modelled: bool = False  # a draft model has yet to write them


class Allotment(NamedTuple):
    lengths: dict[int, int]
    work: Work  # of the step, with its drafts
    gain: float = 1.0  # in tokens a second, over the step without them


def least_chance(work: Work, cost: CostModel) -> float:
    """No token that is less likely pays for its row, even where rows come cheapest."""
    rows, base_s = work.decodes, cost.batch_s(work.decodes)
    row_s = min(((cost.batch_s(n) - base_s) / (n - rows) for n in BATCHES if n > rows), default=0)
    return max(_LEAST_CHANCE, rows * row_s / max(cost.step_s(work), 1e-12))


def choose(
    prospects: Mapping[int, Prospect],
    work: Work,
    cost: CostModel,
    rows: int,
    added_s: float,
    drafter: CostModel | None = None,
) -> Allotment:
    """`work` is the step's without drafts. They may add so many `rows`, and so much time."""
    likeliest = sorted(
        (-chance, depth, id)
        for id, prospect in prospects.items()
        for depth, chance in enumerate(prospect.chances)
    )[: max(0, rows)]
    plain_s = max(cost.step_s(work), 1e-12)
    tokens, context, drafting_s = float(work.decodes), work.context, 0.0
    abreast = Counter[int]()  # in each of the draft model's steps
    best_gain, best_count, best_context = _MARGIN, 0, context
    for count, (doubt, depth, id) in enumerate(likeliest, start=1):
        tokens, context = tokens - doubt, context + prospects[id].context
        if drafter is not None and prospects[id].modelled:
            drafting_s -= drafter.batch_s(abreast[depth]) if abreast[depth] else 0.0
            abreast[depth] += 1
            drafting_s += drafter.decode_step_s(abreast[depth], prospects[id].context)
        step_s = cost.decode_step_s(work.decodes + count, context) + drafting_s
        if step_s - plain_s > added_s:
            break
        if (gain := tokens / work.decodes * plain_s / max(step_s, 1e-12)) > best_gain:
            best_gain, best_count, best_context = gain, count, context
    if not best_count:
        return Allotment({}, work)
    lengths = Counter(id for _, _, id in likeliest[:best_count])
    return Allotment(dict(lengths), Work(work.decodes + best_count, best_context), best_gain)
