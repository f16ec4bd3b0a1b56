"""Fits the cost model to measured steps."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import astuple, replace

from scheduler.core.cost_model import BATCH_SIZES, CostModel, MeasuredSteps, StepWork

_SPEED_MEMORY_S = 1.5
_UNUSUAL = 2.0
_NEW_NORMAL_S = 300.0
_USUAL_AFTER_S = 3.0
_TIMED_SHARE = 0.75  # The rest keeps each rise above zero, from where no fit could move it.
_TERMS = (
    *("context_s", "prefill_base_s", "prefill_s", "pair_s"),
    *("masked_s", "pool_s", "upload_s", "reshape_s"),
)


def _features(row: MeasuredSteps) -> list[float]:
    """One for each rise in the table, so that a fit without negatives never falls; then terms."""
    work = row.work
    rises = [
        row.steps * min(1.0, max(0.0, (work.decodes - low) / (high - low)))
        for low, high in zip((0, *BATCH_SIZES), BATCH_SIZES, strict=False)
    ]
    bases = work.passes + (0 if work.decodes else row.steps)
    backend = (work.masked, work.pool, work.uploads, work.reshapes)
    return [*rises, work.context, bases, work.prefill, work.pairs, *backend]


def fit_cost(rows: Sequence[MeasuredSteps], prior: CostModel) -> CostModel:
    """Non-negative least squares. What the rows leave open keeps the prior's shape."""
    from scipy.optimize import nnls

    design = np.array([_features(row) for row in rows])
    seconds = np.array([row.seconds for row in rows])
    terms = [getattr(prior, name) for name in _TERMS]
    guess = np.array([*np.diff(prior.decode_s, prepend=0.0), *terms])
    guess *= seconds.sum() / (design @ guess).sum()
    pull = 0.03 * seconds.mean()
    factors, _ = nnls(
        np.vstack([design * guess, pull * np.eye(len(guess))]),
        np.concatenate([seconds, np.full(len(guess), pull)]),
        maxiter=2000,
    )
    fitted = np.maximum(factors, 0.01) * guess
    table = tuple(np.cumsum(fitted[: len(BATCH_SIZES)]).tolist())
    terms = fitted[len(BATCH_SIZES) :].tolist()
    return replace(prior, decode_s=table, **dict(zip(_TERMS, terms, strict=True)))


def _place(decodes: int) -> int:
    """The entry of the table that a step of so many rows tells most about."""
    return min(bisect_left(BATCH_SIZES, decodes), len(BATCH_SIZES) - 1)


def _measured_places(rows: Collection[MeasuredSteps]) -> set[int]:
    """Those with enough steps to outweigh the prior."""
    seconds = defaultdict[int, float](float)
    for row in rows:
        if row.work.decodes:
            seconds[_place(row.work.decodes)] += row.seconds
    enough_s = sum(row.seconds for row in rows) / len(rows) / 2
    return {place for place, total_s in seconds.items() if total_s >= enough_s}


def _hopeful(cost: CostModel, measured: Collection[int]) -> CostModel:
    """A width that seemed dear would never be tried, and so its cost never learned.

    So rows that were not `measured` cost as little as those below them, down to half the fit's.
    """
    fitted = cost.decode_s
    table = list(cost.decode_s)
    known = 0
    for place, rows in enumerate(BATCH_SIZES):
        if place in measured:
            known = place
        elif known:
            row_s = (fitted[known] - fitted[0]) / (BATCH_SIZES[known] - 1)
            rise_s = fitted[place] - fitted[known]
            hoped_s = max(rise_s / 2, row_s * (rows - BATCH_SIZES[known]))
            table[place] = fitted[known] + min(rise_s, hoped_s)
    return replace(cost, decode_s=tuple(table))


class CostFitter:
    """A shape fitted over minutes, times two speeds that follow the last seconds."""

    def __init__(self, prior: CostModel) -> None:
        self.decode_slowdown = self.prefill_slowdown = 1.0
        self._prior = self._usual = prior
        self._history: deque[MeasuredSteps] = deque(maxlen=400)
        self._sums: dict[tuple[int, bool], list[float]] = {}
        self._measured = set(range(len(BATCH_SIZES)))
        self._unusual_s = self._fitted_s = self._pending_s = 0.0
        self._copied_cells = 200.0
        self._copied_s = 200.0 * prior.copy_s
        self._image_cells = 1.0
        self._image_s = prior.image_s

    @property
    def model(self) -> CostModel:
        model = self._usual.scaled(self.decode_slowdown, self.prefill_slowdown)
        copy_s = self._copied_s / self._copied_cells
        image_s = self._image_s / self._image_cells
        return replace(model, copy_s=copy_s, image_s=image_s)

    def observe(self, work: StepWork, seconds: float, steps: int = 1) -> None:
        """`work` is that of each step, but for `reshapes`, which counts those of them all."""
        *each, reshapes = astuple(work)[1:]
        totals = (*(count * steps for count in each), reshapes, steps, seconds)
        sums = self._sums.setdefault((work.decodes, work.prefill > 0), [0.0] * len(totals))
        for i, value in enumerate(totals):
            sums[i] += value
        expected = self._usual.step_s(work) * steps - self._usual.reshape_s * reshapes * (steps - 1)
        decode_s = self._usual.decode_step_s(work.decodes, work.context) if work.decodes else 0.0
        if work.decodes and _place(work.decodes) > max(self._measured, default=0):
            return  # A step wider than any before says nothing of the machine's speed.
        if not work.prefill:
            self.decode_slowdown = _follow(self.decode_slowdown, seconds, expected)
        elif expected - decode_s > decode_s * self.decode_slowdown / (4 * self.prefill_slowdown):
            # Only where the prompt is a large enough part of the step to be told from noise.
            spent = max(seconds - decode_s * self.decode_slowdown, seconds / 10)
            self.prefill_slowdown = _follow(self.prefill_slowdown, spent, expected - decode_s)

    def end_warm_up(self) -> None:
        """The table timed so far becomes most of the prior, so that later fits do not forget it."""
        self.close_period()
        timed = self._usual
        generic = self._prior.scaled(*[timed.batch_s(8) / self._prior.batch_s(8)] * 2)
        pairs = zip(timed.decode_s, generic.decode_s, strict=True)
        table = tuple(_TIMED_SHARE * own + (1 - _TIMED_SHARE) * other for own, other in pairs)
        self._prior = replace(generic, decode_s=table)

    def observe_copy(self, cells: int, seconds: float) -> None:
        self._copied_cells = 0.9 * self._copied_cells + cells
        self._copied_s = 0.9 * self._copied_s + seconds

    def observe_image(self, cells: int, seconds: float) -> None:
        self._image_cells = 0.9 * self._image_cells + cells
        self._image_s = 0.9 * self._image_s + seconds

    def close_period(self) -> tuple[MeasuredSteps, ...]:
        """Refit if it is due, and return the steps seen since the last call."""
        rows = tuple(
            MeasuredSteps(StepWork(decodes, *map(int, counts)), int(steps), seconds)
            for (decodes, _), (*counts, steps, seconds) in self._sums.items()
        )
        self._sums.clear()
        busy_s = sum(row.seconds for row in rows)
        slowdown = max(self.decode_slowdown, self.prefill_slowdown)
        if slowdown > _UNUSUAL and self._fitted_s > _USUAL_AFTER_S:
            # A passing slowdown must not become the yardstick that it is noticed by.
            self._unusual_s += busy_s
            if self._unusual_s > _NEW_NORMAL_S:
                self._history.clear()
                self._fitted_s = 0.0
            return rows
        self._unusual_s = 0.0
        self._history.extend(rows)
        self._pending_s += busy_s
        if self._pending_s > min(10.0, self._fitted_s / 3):
            self._measured = _measured_places(self._history)
            self._usual = _hopeful(fit_cost(self._history, self._prior), self._measured)
            self._fitted_s += self._pending_s
            self._pending_s = 0.0
            self.decode_slowdown = self.prefill_slowdown = 1.0
        return rows


def _follow(slowdown: float, seconds: float, expected_s: float) -> float:
    weight = min(0.2, seconds / _SPEED_MEMORY_S, 2 * slowdown * expected_s / _SPEED_MEMORY_S)
    # One stalled step, as when the process was stopped, is no change of speed.
    return slowdown + weight * (min(seconds / expected_s, 8 * slowdown) - slowdown)
