"""Chooses how many draft tokens each answer gets in a step (after SmartSpec, arXiv 2406.14066).

Each draft token adds a row to the step, and is accepted with some chance. The choice maximizes the
expected tokens a second, by the cost model. Two series of options are tried: adding the likeliest
tokens of all answers one at a time, and giving every answer a draft of the same length.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from scheduler.core.cost_model import BATCH_SIZES, UPLOAD_ROWS, CostModel, StepWork

# One answer gets at most this many draft tokens in a step, which with its own token makes 48 rows.
MAX_DRAFT_TOKENS = 47
# Costs and chances are estimates, so a smaller speedup than this is not worth the risk.
_MIN_SPEEDUP = 1.03
# A token that is less likely than this is never proposed, however cheap its row.
_MIN_CHANCE = 0.1
# Each row of a step needs a row of logits, and this bounds their memory.
_MAX_LOGIT_ROWS = 512


class DraftCandidate(NamedTuple):
    """The draft tokens on offer for one answer, with each one's chance of being accepted."""

    chances: Sequence[float]  # For each token, the chance that it and all before it are accepted.
    context: int  # The cells that each draft token adds to the step's attention.
    needs_draft_model: bool = False  # A draft model has yet to generate these tokens.
    max_length: int = 0  # The draft may be padded up to this length.


class DraftChoice(NamedTuple):
    """The drafts that a step should verify, and what they are expected to gain."""

    lengths: dict[int, int]  # By request id. An answer that gets no draft is left out.
    work: StepWork  # The step's work, drafts included.
    speedup: float = 1.0  # The ratio of tokens a second with the drafts to those without.


class _Option(NamedTuple):
    """One candidate choice of draft tokens for a step: its extra cost and its expected gain."""

    rows: int
    accepted: float  # The expected number of accepted tokens.
    context: int
    drafting_s: float = 0.0  # The time in the draft model.
    equal_length: int = 0  # The length of every answer's draft, or 0 if the lengths differ.


_NO_DRAFTS = _Option(rows=0, accepted=0.0, context=0)


def max_draft_rows(slots: int) -> int:
    """Returns how many draft tokens a step may verify, on an engine with this many slots."""
    return min(max(64, 2 * slots), _MAX_LOGIT_ROWS - slots)


def min_useful_chance(work: StepWork, cost: CostModel) -> float:
    """Returns the acceptance chance below which a draft token costs more time than it saves."""
    rows = work.decodes
    base_s = cost.batch_s(rows)
    row_costs_s = ((cost.batch_s(n) - base_s) / (n - rows) for n in BATCH_SIZES if n > rows)
    cheapest_row_s = min(row_costs_s, default=0)
    return max(_MIN_CHANCE, rows * cheapest_row_s / max(cost.step_s(work), 1e-12))


def choose_draft_lengths(
    candidates: Mapping[int, DraftCandidate],
    work: StepWork,
    cost: CostModel,
    rows: int,
    added_s: float,
    drafter: CostModel | None = None,
    last_rows: int | None = None,
) -> DraftChoice:
    """Returns the draft lengths that give a step the most expected tokens a second.

    `work` describes the step without drafts. The drafts may add at most `rows` tokens and about
    `added_s` seconds to it. `drafter` is the cost model of the draft model. `last_rows` is the
    previous step's number of tokens: a step of the same size is cheaper on a backend that can
    replay its graph.
    """
    if last_rows is None:
        last_rows = work.decodes
    plain_s = max(cost.step_s(_work_with(_NO_DRAFTS, work, cost, last_rows)), 1e-12)
    likeliest = sorted(
        (-chance, depth, id)
        for id, candidate in candidates.items()
        for depth, chance in enumerate(candidate.chances)
    )[: max(0, rows)]
    all_series = [_likeliest_first_options(likeliest, candidates, drafter)]
    if (cost.masked_s or cost.reshape_s) and len(candidates) == work.decodes:
        all_series.append(_equal_length_options(candidates.values(), rows, drafter))

    best = None
    best_speedup = _MIN_SPEEDUP
    for series in all_series:
        for option in series:
            step_s = cost.step_s(_work_with(option, work, cost, last_rows)) + option.drafting_s
            if step_s - plain_s > added_s + cost.reshape_s:
                break
            speedup = (1 + option.accepted / work.decodes) * plain_s / max(step_s, 1e-12)
            if speedup > best_speedup:
                best = option
                best_speedup = speedup
    if best is None:
        return DraftChoice({}, work)
    if best.equal_length:
        lengths = dict.fromkeys(candidates, best.equal_length)
    else:
        lengths = dict(Counter(id for _, _, id in likeliest[: best.rows]))
    return DraftChoice(lengths, _work_with(best, work, cost, last_rows), best_speedup)


def _work_with(option: _Option, work: StepWork, cost: CostModel, last_rows: int) -> StepWork:
    """Returns the cost model's inputs for a decode step that also verifies `option`'s drafts."""
    rows = work.decodes + option.rows
    if cost.masked_s and not cost.dense and option.rows and not option.equal_length:
        # With drafts of unequal lengths, each row attends over the other sequences' cells too.
        masked = rows * (work.context - work.context // work.decodes)
    else:
        masked = work.masked * rows // work.decodes
    return StepWork(
        rows,
        work.context + option.context,
        masked=masked,
        pool=work.pool,
        uploads=1 if cost.upload_s and rows >= UPLOAD_ROWS else 0,
        reshapes=1 if cost.reshape_s and rows != last_rows else 0,
    )


def _likeliest_first_options(
    likeliest: Sequence[tuple[float, int, int]],
    candidates: Mapping[int, DraftCandidate],
    drafter: CostModel | None,
) -> Iterator[_Option]:
    """Yields ever larger sets of draft tokens for a step, each with its cost and expected gain.

    The first holds only the token that is likeliest to be accepted, across all the requests. Each
    later set adds the next likeliest.
    """
    accepted = 0.0
    context = 0
    drafting_s = 0.0
    drafter_rows = Counter[int]()  # The draft model takes one step for each depth.
    for rows, (negated_chance, depth, id) in enumerate(likeliest, start=1):
        candidate = candidates[id]
        accepted -= negated_chance
        context += candidate.context
        if drafter is not None and candidate.needs_draft_model:
            if drafter_rows[depth]:
                drafting_s -= drafter.batch_s(drafter_rows[depth])
            drafter_rows[depth] += 1
            drafting_s += drafter.decode_step_s(drafter_rows[depth], candidate.context)
        yield _Option(rows, accepted, context, drafting_s)


def _equal_length_options(
    candidates: Collection[DraftCandidate], rows: int, drafter: CostModel | None
) -> Iterator[_Option]:
    """Yields the cost and gain of drafting one token for every request, then two, and so on.

    Shorter drafts are padded to that length. Equal lengths can be faster, because llama.cpp then
    computes each sequence's attention over only its own KV cache.
    """
    longest = min(rows // len(candidates), *(candidate.max_length for candidate in candidates))
    context = sum(candidate.context for candidate in candidates)
    accepted = 0.0
    drafting_s = 0.0
    for length in range(1, longest + 1):
        unpadded = [candidate for candidate in candidates if len(candidate.chances) >= length]
        accepted += sum(candidate.chances[length - 1] for candidate in unpadded)
        contexts = [candidate.context for candidate in unpadded if candidate.needs_draft_model]
        if drafter is not None and contexts:
            drafting_s += drafter.decode_step_s(len(contexts), sum(contexts))
        yield _Option(length * len(candidates), accepted, length * context, drafting_s, length)
