"""The estimates that the policies rest on: lengths, the boost's rate and the cost of a step."""

import random

import numpy as np
import pytest
from core_rig import Rig

from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.estimate.request_work import decay_rate
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution


def test_the_index_rises_when_an_answer_outlives_its_prediction():
    guess = LengthDistribution.with_median(50, 0.5).capped(4096)
    assert guess.gittins_index(600) > 4 * guess.gittins_index(30)
    assert guess.expected_remaining(600) > 4 * guess.expected_remaining(30)
    assert (
        LengthDistribution.exactly(100).gittins_index(40)
        == LengthDistribution.exactly(100).expected_remaining(40)
        == 60
    )
    assert PRIOR_LENGTHS.capped(8).interval() == (8, 8, 8)
    assert guess.quantile(0.5) == pytest.approx(50, rel=0.02)


def test_gamma_matches_the_closed_form_for_exponential_sizes():
    sizes = -np.log1p(-(np.arange(100_000) + 0.5) / 100_000) * 4
    assert decay_rate(sizes) == pytest.approx((1 - 0.9) / 4, rel=0.01)


def test_the_cost_model_is_fitted_and_follows_a_slowdown_of_either_phase():
    fitter = CostFitter(GPU_PRIOR)
    draw = random.Random(0)

    def run(truth, periods):
        for _ in range(periods):
            for _ in range(40):
                n = draw.randint(1, 4)
                prefill = draw.choice([0, 0, 0, 60])
                work = StepWork(
                    n, n * draw.randint(50, 900), prefill, prefill * draw.randint(30, 2000)
                )
                fitter.observe(work, truth.step_s(work) * draw.uniform(0.9, 1.1))
            fitter.close_period()
        for work in (StepWork(1, 300), StepWork(4, 2000), StepWork(2, 500, 60, 60_000)):
            assert fitter.model.step_s(work) == pytest.approx(truth.step_s(work), rel=0.15)

    run(CPU_PRIOR, 60)
    run(CPU_PRIOR.scaled(1, 5), 6)
    assert fitter.prefill_slowdown > 4 > 1.3 > fitter.decode_slowdown
    run(CPU_PRIOR.scaled(5, 1), 12)
    assert fitter.decode_slowdown > 4
    run(CPU_PRIOR, 15)


@pytest.mark.parametrize(
    ("dear", "answer", "mixed"), [(True, 20, False), (True, 2000, True), (False, 20, True)]
)
def test_a_prompt_waits_only_for_short_answers_and_only_where_small_chunks_are_dear(
    dear, answer, mixed
):
    rig = Rig(cost=CPU_PRIOR, small_chunks_dear=dear)
    rig.add(answer)
    for _ in range(3):
        rig.step()
    rig.add(5, prompt=600)
    assert bool(rig.step().work.prefill) == mixed
    rig.finish()
