"""An answer's cap is usually the rest of its context. That must make no estimate cautious."""

import math

import numpy as np
import pytest
from core_rig import Rig

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.remaining_work import TrafficHistory
from scheduler.core.length_distribution import GRID, PRIOR_LENGTHS, LengthDistribution
from scheduler.core.request import Account, DispatcherRequest, RequestSpec
from scheduler.core.settings import ModelSettings

CONTEXT = 131_072
# A predictor that has learned from answers that were cut off gives some answers no end.
PREDICTED = LengthDistribution.from_survival(
    0.025 + 0.975 * np.array(LengthDistribution.with_median(200).survival)
)


def test_the_far_tail_does_not_decide_an_expected_length():
    assert (
        PREDICTED.capped(CONTEXT).expected_remaining()
        < 1.5 * PREDICTED.capped(4096).expected_remaining()
    )
    assert PREDICTED.capped(CONTEXT).expected_remaining(5000) < 10_000


def test_answers_that_are_usually_long_are_expected_to_be():
    thinking = LengthDistribution.from_survival(np.exp(-GRID / 10_000))
    assert thinking.capped(CONTEXT).expected_remaining() == pytest.approx(10_000, rel=0.02)


def test_as_many_are_admitted_and_run_at_once_as_under_a_small_cap():
    def outcome(cap):
        rig = Rig(
            cost=GPU_PRIOR, slots=128, auto_slots=True, kv_tokens=CONTEXT, max_queued_work_s=100.0
        )
        for _ in range(200):
            rig.add(50, PREDICTED.capped(cap))
        rig.step()
        last = rig.dispatcher.queue_positions(rig.now, None, False)[-1]
        return len(rig.dispatcher.requests), len(rig.replica_view.running), last.latest_s

    admitted, running, start_s = outcome(4096)
    uncapped = outcome(CONTEXT)
    assert uncapped[:2] == (admitted, running) and uncapped[2] < 1.5 * start_s


def test_one_answer_that_fills_its_context_hardly_moves_the_estimates():
    def estimates_after(longest):
        history = TrafficHistory()
        model = ModelSettings(name="", slots=128, auto_slots=True, kv_tokens=CONTEXT)
        for tokens in [*range(100, 500, 4), longest]:
            request = DispatcherRequest.from_spec(
                RequestSpec(0, 0.0, 50, CONTEXT, Account("", "")), PRIOR_LENGTHS
            )
            request.generated = tokens
            request.service_s = tokens / 40
            history.add(request)
        found = history.estimates([(model, GPU_PRIOR)], 0.4)[""]
        return found.window_s, found.slack_s, found.batch_size, found.mean_service_s

    assert all(map(math.isclose, estimates_after(CONTEXT), estimates_after(4096)))


def test_a_smaller_replica_takes_requests_and_hands_over_an_answer_that_outgrows_it():
    rig = Rig("fifo", GPU_PRIOR, slots=1, kv_tokens=1000)
    rig.start_replica("2", kv_tokens=100)
    rig.dispatcher.set_replica_draining("1", True)
    short, long = (rig.add(tokens, LengthDistribution.with_median(20)) for tokens in (20, 300))
    for _ in range(150):
        rig.step()
    rig.dispatcher.set_replica_draining("1", False)
    rig.finish()
    assert [(s.id, s.replica) for s in rig.events_of(ev.Started)] == [
        (short, "2"),
        (long, "2"),
        (long, "1"),
    ]
    assert [end.output_tokens for end in rig.events_of(ev.Ended)] == [20, 300]
