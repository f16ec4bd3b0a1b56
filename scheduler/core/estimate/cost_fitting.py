"""Fits the cost model to the steps that a replica has timed, and follows changes in its speed."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import astuple, replace

from scheduler.core.cost_model import (
    BACKEND_TERMS,
    BATCH_SIZES,
    CostModel,
    MeasuredSteps,
    StepWork,
    table_index,
)

# The fields of `CostModel` that are fitted beside its table, in the order of `_design_row`.
_LINEAR_TERMS = ("context_s", "prefill_base_s", "prefill_s", "pair_s", *BACKEND_TERMS)
# A slowdown is a moving mean over about this many seconds of steps.
_SLOWDOWN_WINDOW_S = 1.5
# Steps that are more than this many times slower than usual are left out of the fit,
_UNUSUAL_SLOWDOWN = 2.0
# but only once this many seconds of steps have shown what is usual,
_USUAL_AFTER_S = 3.0
# and only for this many seconds, after which the slower speed is the new normal.
_NEW_NORMAL_AFTER_S = 300.0
# After the warm-up, this share of the prior's table is the measured one. The rest keeps each rise
# in the table above zero, since the fit only multiplies the rises.
_MEASURED_SHARE = 0.75
# Each new copy or image multiplies the weight of the earlier ones by this.
_RATE_DECAY = 0.9


class CostFitter:
    """Keeps one model's cost model fitted to its timed steps, KV copies and image encodings.

    The model is the product of two parts. The usual costs are refitted every few seconds, to
    minutes of steps. Two slowdown factors, for decode and for prefill, follow the last seconds.
    """

    def __init__(self, prior: CostModel) -> None:
        self.decode_slowdown = 1.0
        self.prefill_slowdown = 1.0
        self._prior = prior
        self._usual = prior
        self._history: deque[MeasuredSteps] = deque(maxlen=400)
        # The current period's totals, by the number of decodes and whether the steps prefilled.
        self._period_totals: dict[tuple[int, bool], list[float]] = {}
        self._measured_indexes = set(range(len(BATCH_SIZES)))
        self._fitted_s = 0.0  # The time of the steps that have been fitted.
        self._unfitted_s = 0.0  # The time of the steps that wait for the next fit.
        self._unusual_s = 0.0  # The time of the latest run of unusually slow steps.
        self._copy_rate = _MovingRate(prior.copy_s, prior_cells=200.0)
        self._image_rate = _MovingRate(prior.image_s, prior_cells=1.0)
        self._disk_rate = _MovingRate(prior.disk_s, prior_cells=200.0)

    @property
    def model(self) -> CostModel:
        """The cost model at the machine's current speed."""
        model = self._usual.scaled(self.decode_slowdown, self.prefill_slowdown)
        return replace(
            model,
            copy_s=self._copy_rate.cell_s,
            image_s=self._image_rate.cell_s,
            disk_s=self._disk_rate.cell_s,
        )

    def observe(self, work: StepWork, seconds: float, steps: int = 1) -> None:
        """Records the measured time of `steps` equal steps, which took `seconds` together.

        `work` is that of each step, except that `work.reshapes` (graph rebuilds) is their total.
        """
        _, *per_step, reshapes = astuple(work)
        amounts = (*(count * steps for count in per_step), reshapes, steps, seconds)
        totals = self._period_totals.setdefault(
            (work.decodes, work.prefill > 0), [0.0] * len(amounts)
        )
        for i, amount in enumerate(amounts):
            totals[i] += amount
        # A batch that is larger than any measured before says nothing about the machine's speed.
        if not work.decodes or table_index(work.decodes) <= max(self._measured_indexes, default=0):
            self._update_slowdowns(work, seconds, steps)

    def observe_copy(self, cells: int, seconds: float) -> None:
        """Records how long it took to copy `cells` tokens of KV cache to or from host memory."""
        self._copy_rate.add(cells, seconds)

    def observe_disk_read(self, cells: int, seconds: float) -> None:
        """Records how long it took to read `cells` tokens of KV cache from the disk cache."""
        self._disk_rate.add(cells, seconds)

    def observe_image(self, cells: int, seconds: float) -> None:
        """Records how long it took to encode `cells` tokens of an image."""
        self._image_rate.add(cells, seconds)

    def close_period(self) -> tuple[MeasuredSteps, ...]:
        """Returns the steps timed since the last call, and refits the cost model if that is due."""
        period = tuple(
            MeasuredSteps(StepWork(decodes, *map(int, counts)), int(steps), seconds)
            for (decodes, _), (*counts, steps, seconds) in self._period_totals.items()
        )
        self._period_totals.clear()
        # A disk that seems too slow is not read, and so not timed. So its rate drifts back.
        self._disk_rate.add(1, self._prior.disk_s)
        busy_s = sum(measured.seconds for measured in period)
        slowdown = max(self.decode_slowdown, self.prefill_slowdown)
        if slowdown > _UNUSUAL_SLOWDOWN and self._fitted_s > _USUAL_AFTER_S:
            # A passing slowdown is kept out of the usual costs, which it is measured against.
            self._unusual_s += busy_s
            if self._unusual_s > _NEW_NORMAL_AFTER_S:
                self._history.clear()
                self._fitted_s = 0.0
                self._unfitted_s = 0.0
            return period
        self._unusual_s = 0.0
        self._history.extend(period)
        self._unfitted_s += busy_s
        if self._unfitted_s > min(10.0, self._fitted_s / 3):
            self._refit()
        return period

    def end_warm_up(self) -> None:
        """Blends the decode times measured at warm-up into the initial guess of the cost model.

        Every later fit is pulled towards that guess, so these times count even after their
        measurements have aged out.
        """
        self.close_period()
        scale = self._usual.batch_s(8) / self._prior.batch_s(8)
        scaled_prior = self._prior.scaled(scale, scale)
        table = tuple(
            _MEASURED_SHARE * measured_s + (1 - _MEASURED_SHARE) * prior_s
            for measured_s, prior_s in zip(self._usual.decode_s, scaled_prior.decode_s, strict=True)
        )
        self._prior = replace(scaled_prior, decode_s=table)

    def _update_slowdowns(self, work: StepWork, seconds: float, steps: int) -> None:
        usual = self._usual
        expected_s = usual.step_s(work) * steps - usual.reshape_s * work.reshapes * (steps - 1)
        if not work.prefill:
            self.decode_slowdown = _updated_slowdown(self.decode_slowdown, seconds, expected_s)
            return
        usual_decode_s = usual.decode_step_s(work.decodes, work.context) if work.decodes else 0.0
        usual_prefill_s = expected_s - usual_decode_s
        decode_s = usual_decode_s * self.decode_slowdown
        # A prefill that is a small part of its step cannot be told from noise.
        if usual_prefill_s > decode_s / (4 * self.prefill_slowdown):
            prefill_s = max(seconds - decode_s, seconds / 10)
            self.prefill_slowdown = _updated_slowdown(
                self.prefill_slowdown, prefill_s, usual_prefill_s
            )

    def _refit(self) -> None:
        self._measured_indexes = _well_measured_indexes(self._history)
        fitted = fit_cost(self._history, self._prior)
        self._usual = _optimistic_where_unmeasured(fitted, self._measured_indexes)
        self._fitted_s += self._unfitted_s
        self._unfitted_s = 0.0
        self.decode_slowdown = 1.0
        self.prefill_slowdown = 1.0


class _MovingRate:
    """A moving average of the seconds that an operation takes for each token."""

    def __init__(self, prior_cell_s: float, prior_cells: float) -> None:
        self._cells = prior_cells
        self._seconds = prior_cells * prior_cell_s

    @property
    def cell_s(self) -> float:
        return self._seconds / self._cells

    def add(self, cells: int, seconds: float) -> None:
        self._cells = _RATE_DECAY * self._cells + cells
        self._seconds = _RATE_DECAY * self._seconds + seconds


def _updated_slowdown(slowdown: float, seconds: float, expected_s: float) -> float:
    """Returns `slowdown`, a moving average of measured over expected step time, updated once.

    The new measurement is of steps that took `seconds`, and would usually take `expected_s`.
    """
    weight = min(0.2, seconds / _SLOWDOWN_WINDOW_S, 2 * slowdown * expected_s / _SLOWDOWN_WINDOW_S)
    # The ratio is capped, since one stalled step, as in a stopped process, is no change of speed.
    return slowdown + weight * (min(seconds / expected_s, 8 * slowdown) - slowdown)


def fit_cost(measurements: Sequence[MeasuredSteps], prior: CostModel) -> CostModel:
    """Fits a cost model, which predicts step times, by non-negative least squares.

    `prior` is the initial guess. Each unknown multiplies one of its coefficients, and is weakly
    pulled towards 1. So coefficients that the measurements do not determine keep their proportions
    in `prior`, and one that is zero there stays zero.
    """
    from scipy.optimize import nnls

    design = np.array([_design_row(measured) for measured in measurements])
    seconds = np.array([measured.seconds for measured in measurements])
    prior_terms = [getattr(prior, name) for name in _LINEAR_TERMS]
    scaled_prior = np.array([*np.diff(prior.decode_s, prepend=0.0), *prior_terms])
    scaled_prior *= seconds.sum() / (design @ scaled_prior).sum()
    pull = 0.03 * seconds.mean()
    factors, _ = nnls(
        np.vstack([design * scaled_prior, pull * np.eye(len(scaled_prior))]),
        np.concatenate([seconds, np.full(len(scaled_prior), pull)]),
        maxiter=2000,
    )
    fitted = np.maximum(factors, 0.01) * scaled_prior
    table = tuple(np.cumsum(fitted[: len(BATCH_SIZES)]).tolist())
    terms = dict(zip(_LINEAR_TERMS, fitted[len(BATCH_SIZES) :].tolist(), strict=True))
    return replace(prior, decode_s=table, **terms)


def _design_row(measured: MeasuredSteps) -> list[float]:
    """Returns the row of the least-squares design matrix for one group of measured steps.

    The first columns are for the increase in decode time from each of `BATCH_SIZES` to the next.
    Their coefficients are non-negative, so a larger batch is never fitted as quicker. The other
    columns are for `_LINEAR_TERMS`, such as the time for each prefilled token.
    """
    work = measured.work
    rises = [
        measured.steps * min(1.0, max(0.0, (work.decodes - low) / (high - low)))
        for low, high in zip((0, *BATCH_SIZES), BATCH_SIZES, strict=False)
    ]
    prefill_passes = work.passes if work.decodes else work.passes + measured.steps
    backend_work = (work.masked, work.pool, work.uploads, work.reshapes)
    return [*rises, work.context, prefill_passes, work.prefill, work.pairs, *backend_work]


def _well_measured_indexes(measurements: Collection[MeasuredSteps]) -> set[int]:
    """Returns which of `BATCH_SIZES` have run for long enough to trust their fitted times."""
    seconds = defaultdict[int, float](float)
    for measured in measurements:
        if measured.work.decodes:
            seconds[table_index(measured.work.decodes)] += measured.seconds
    enough_s = sum(measured.seconds for measured in measurements) / len(measurements) / 2
    return {index for index, total_s in seconds.items() if total_s >= enough_s}


def _optimistic_where_unmeasured(cost: CostModel, measured_indexes: Collection[int]) -> CostModel:
    """Returns the cost model with lower decode times for batch sizes that were never measured.

    A batch size that seemed slow would never be chosen, so its true time would never be learned.
    Its time is therefore extrapolated linearly from the smaller, measured sizes. The increase over
    the last of those is kept between half and all of the fitted increase.
    """
    fitted = cost.decode_s
    table = list(fitted)
    last_measured = 0
    for index, rows in enumerate(BATCH_SIZES):
        if index in measured_indexes:
            last_measured = index
        elif last_measured:
            measured_rows = BATCH_SIZES[last_measured]
            row_s = (fitted[last_measured] - fitted[0]) / (measured_rows - 1)
            fitted_rise_s = fitted[index] - fitted[last_measured]
            optimistic_rise_s = max(fitted_rise_s / 2, row_s * (rows - measured_rows))
            table[index] = fitted[last_measured] + min(fitted_rise_s, optimistic_rise_s)
    return replace(cost, decode_s=tuple(table))
