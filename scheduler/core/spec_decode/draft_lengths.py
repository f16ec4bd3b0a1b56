"""Chooses the draft lengths that give a step the most tokens for its cost (after SmartSpec)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from scheduler.core.cost_model import BATCH_SIZES, UPLOAD_ROWS, CostModel, StepWork

MAX_DRAFT_TOKENS = 47  # for one answer, in one step
_MARGIN = 1.03  # costs and chances are estimates, so a smaller gain is not worth the risk
_LEAST_CHANCE = 0.1
_MOST_ROWS = 512


def max_draft_rows(slots: int) -> int:
    """The drafts that a step has room for. Each takes a row of logits."""
    return min(max(64, 2 * slots), _MOST_ROWS - slots)


class DraftCandidate(NamedTuple):
    """What could be drafted for one answer."""

    chances: Sequence[float]  # for each token, that it and all before it are right
    context: int  # the cells that each adds to the step's attention
    needs_draft_model: bool = False  # a draft model has yet to write them
    max_length: int = 0  # the longest that its draft may be, with padding


class DraftChoice(NamedTuple):
    lengths: dict[int, int]
    work: StepWork  # of the step, with its drafts
    speedup: float = 1.0  # in tokens a second, over the step without them


def min_useful_chance(work: StepWork, cost: CostModel) -> float:
    """No token that is less likely pays for its row, even where rows come cheapest."""
    rows = work.decodes
    base_s = cost.batch_s(work.decodes)
    row_s = min(
        ((cost.batch_s(n) - base_s) / (n - rows) for n in BATCH_SIZES if n > rows), default=0
    )
    return max(_LEAST_CHANCE, rows * row_s / max(cost.step_s(work), 1e-12))


def choose_draft_lengths(
    prospects: Mapping[int, DraftCandidate],
    work: StepWork,
    cost: CostModel,
    rows: int,
    added_s: float,
    drafter: CostModel | None = None,
    last_rows: int | None = None,
) -> DraftChoice:
    """`work` is the step's without drafts. They may add so many `rows`, and so much time.

    A step with the `last_rows` of the step before can replay its graph.
    """
    last_rows = work.decodes if last_rows is None else last_rows
    plain_s = max(cost.step_s(_with_drafts(work, cost, _Option(0, 0.0, 0), last_rows)), 1e-12)
    likeliest = sorted(
        (-chance, depth, id)
        for id, prospect in prospects.items()
        for depth, chance in enumerate(prospect.chances)
    )[: max(0, rows)]
    series = [_unequal(likeliest, prospects, drafter)]
    if (cost.masked_s or cost.reshape_s) and len(prospects) == work.decodes:
        series.append(_equal(prospects.values(), rows, drafter))
    best_gain = _MARGIN
    best = None
    for options in series:
        for option in options:
            step_s = cost.step_s(_with_drafts(work, cost, option, last_rows)) + option.drafting_s
            if step_s - plain_s > added_s + cost.reshape_s:
                break
            gain = (1 + option.tokens / work.decodes) * plain_s / max(step_s, 1e-12)
            if gain > best_gain:
                best_gain = gain
                best = option
    if best is None:
        return DraftChoice({}, work)
    if best.each:
        lengths = dict.fromkeys(prospects, best.each)
    else:
        lengths = dict(Counter(id for _, _, id in likeliest[: best.rows]))
    return DraftChoice(lengths, _with_drafts(work, cost, best, last_rows), best_gain)


class _Option(NamedTuple):
    """What some drafts would add to a step."""

    rows: int
    tokens: float  # that are expected to be accepted
    context: int
    drafting_s: float = 0.0
    each: int = 0  # the length of every answer's draft, if they are equal


def _with_drafts(work: StepWork, cost: CostModel, option: _Option, last_rows: int) -> StepWork:
    rows = work.decodes + option.rows
    masked = work.masked * rows // work.decodes
    if cost.masked_s and not cost.dense and option.rows and not option.each:
        masked = rows * (work.context - work.context // work.decodes)
    return StepWork(
        rows,
        work.context + option.context,
        masked=masked,
        pool=work.pool,
        uploads=int(bool(cost.upload_s) and rows >= UPLOAD_ROWS),
        reshapes=int(bool(cost.reshape_s) and rows != last_rows),
    )


def _unequal(
    likeliest: Sequence[tuple[float, int, int]],
    prospects: Mapping[int, DraftCandidate],
    drafter: CostModel | None,
) -> Iterator[_Option]:
    """The likeliest tokens of all, one more in each option."""
    tokens = 0.0
    context = 0
    drafting_s = 0.0
    abreast = Counter[int]()  # in each of the draft model's steps
    for count, (doubt, depth, id) in enumerate(likeliest, start=1):
        tokens = tokens - doubt
        context = context + prospects[id].context
        if drafter is not None and prospects[id].needs_draft_model:
            drafting_s -= drafter.batch_s(abreast[depth]) if abreast[depth] else 0.0
            abreast[depth] += 1
            drafting_s += drafter.decode_step_s(abreast[depth], prospects[id].context)
        yield _Option(count, tokens, context, drafting_s)


def _equal(
    prospects: Collection[DraftCandidate], rows: int, drafter: CostModel | None
) -> Iterator[_Option]:
    """Drafts of one length, padded where need be, so that no row attends to another's cells."""
    longest = min(rows // len(prospects), *(prospect.max_length for prospect in prospects))
    context = sum(prospect.context for prospect in prospects)
    tokens = 0.0
    drafting_s = 0.0
    for length in range(1, longest + 1):
        guessed = [prospect for prospect in prospects if len(prospect.chances) >= length]
        tokens += sum(prospect.chances[length - 1] for prospect in guessed)
        modelled = [prospect.context for prospect in guessed if prospect.needs_draft_model]
        if drafter is not None and modelled:
            drafting_s += drafter.decode_step_s(len(modelled), sum(modelled))
        yield _Option(length * len(prospects), tokens, length * context, drafting_s, length)
