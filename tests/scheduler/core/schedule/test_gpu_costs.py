"""The costs that only GPU backends have, as the scheduler plans for them and the fit finds them."""

import random
from itertools import pairwise

import pytest
from core_rig import Rig
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR, MeasuredSteps, StepWork
from scheduler.core.estimate.cost_fitting import fit_cost
from scheduler.core.schedule.batch_splitting import split_into_passes
from scheduler.core.settings import OffloadSize
from scheduler.core.spec_decode.draft_lengths import DraftCandidate, choose_draft_lengths
from scheduler.core.step_plan import BatchItem, SavePage

CUDA = replace(GPU_PRIOR, masked_s=1e-8, reshape_s=0.003)
VULKAN = replace(CUDA, dense=True)
STATEFUL = OffloadSize(unit_bytes=1, cell_bytes=1, state_bytes=9, checkpoints=True)


def decodes_of(count, context):
    return [BatchItem(id, context, 1, True) for id in range(count)]


def test_a_prompt_gets_its_own_pass_only_where_that_is_quicker():
    chunk = [BatchItem(99, 0, 200, False)]
    short, pass_starts = split_into_passes(decodes_of(6, 50), chunk, CUDA, 40_000)
    assert (short.passes, pass_starts) == (0, set()) and short.masked
    long, pass_starts = split_into_passes(decodes_of(6, 5000), chunk, CUDA, 40_000)
    assert (long.passes, long.masked, pass_starts) == (1, 0, {99})
    for no_gain in (VULKAN, replace(CUDA, upload_s=0.5)):
        assert not split_into_passes(decodes_of(40, 5000), chunk, no_gain, 240_000)[1]


def test_drafts_beside_long_contexts_are_padded_to_one_length():
    def lengths(cost, context):
        chances = [[0.9] * 3, [0.9] * 2, [0.9] * 3, []]
        candidates = {id: DraftCandidate(each, 0, max_length=40) for id, each in enumerate(chances)}
        return choose_draft_lengths(candidates, StepWork(4, 4 * context), cost, 64, 1.0).lengths

    assert lengths(CUDA, 50) == {0: 3, 1: 2, 2: 3}
    assert lengths(CUDA, 50_000) == dict.fromkeys(range(4), 3)


def test_drafts_keep_their_length_where_a_new_shape_costs_more_than_it_gains():
    def changes(cost):
        rng = random.Random(0)
        shapes = [1]
        for _ in range(100):
            chance = rng.uniform(0.74, 0.82)
            candidate = DraftCandidate([chance**n for n in range(1, 30)], 0, max_length=40)
            shapes.append(
                choose_draft_lengths(
                    {1: candidate}, StepWork(1, 100), cost, 64, 1.0, None, shapes[-1]
                ).work.decodes
            )
        assert min(shapes[1:]) > 1
        return sum(1 for before, after in pairwise(shapes) if before != after)

    assert changes(CUDA) == 1 and changes(GPU_PRIOR) > 30


def test_the_fit_finds_each_term_that_the_backend_has():
    prior = replace(CUDA, pool_s=2e-7, upload_s=0.1)
    real = replace(prior, masked_s=3e-8, pool_s=6e-8, upload_s=0.25, reshape_s=0.008)
    rng = random.Random(0)
    rows = []
    for _ in range(400):
        chunks = [BatchItem(99, rng.randint(0, 3000), rng.randint(1, 60), False)] * rng.randint(
            0, 1
        )
        decodes = decodes_of(rng.randint(1, 8), rng.randint(10, 9000))
        work = split_into_passes(decodes, chunks, prior, rng.randint(80_000, 300_000))[0]
        work = replace(work, reshapes=rng.randint(0, 0 if chunks else 1))
        rows.append(MeasuredSteps(work, 1, real.step_s(work)))
    fitted = fit_cost(rows, prior)
    for term in ("masked_s", "pool_s", "upload_s", "reshape_s"):
        assert getattr(fitted, term) == pytest.approx(getattr(real, term), rel=0.1)
    assert fit_cost(rows, CUDA).upload_s == 0


def test_a_step_that_uploads_weights_prefills_a_large_chunk():
    def chunk(cost):
        rig = Rig(cost=cost, step_tokens=2048)
        rig.add(500)
        for _ in range(3):
            rig.step()
        rig.add(5, prompt=4000)
        return rig.step().work.prefill

    assert chunk(CUDA) < 256 and chunk(replace(CUDA, upload_s=0.5)) == 2047


@pytest.mark.parametrize(
    ("cost", "is_offloaded"),
    [(CUDA, False), (replace(CUDA, pool_s=2e-7), True), (replace(VULKAN, masked_s=2e-7), True)],
)
def test_idle_prefixes_are_offloaded_where_they_slow_every_step(cost, is_offloaded):
    rig = Rig(cost=cost, cached_prefixes=8, host_tokens=10_000)
    rig.add(2, tokens=[1] * 2000)
    rig.finish()
    rig.add(2, tokens=[2] * 20)  # This answer is too short to repay the copies.
    rig.finish()
    assert rig.replica_view.kv_cache.idle_cells > 2000
    rig.add(500, tokens=[3] * 20)
    assert any(isinstance(op, SavePage) for op in rig.step().ops) == is_offloaded
    assert (rig.replica_view.kv_cache.idle_cells == 0) == is_offloaded
    returning = rig.add(2, tokens=[1] * 2001)
    rig.finish()
    assert rig.start_of(returning).cached_tokens == 2000


@pytest.mark.parametrize("pause", [None, STATEFUL])
def test_a_large_restore_is_spread_over_steps_and_streams_go_on(pause):
    cost = replace(GPU_PRIOR, copy_s=1e-4, prefill_s=0.01)  # One gap fits the copy of 500 cells.
    rig = Rig(cost=cost, kv_tokens=6400, cached_prefixes=8, host_tokens=30_000, pause=pause)
    for topic in (1, 2):
        rig.add(2, tokens=[topic] * 6000)
        rig.finish()
    stream = rig.add(150, tokens=[3] * 20)
    for _ in range(3):
        rig.step()
    returning = rig.add(2, tokens=[1] * 6001)
    plans = []
    while returning in rig.dispatcher.requests:
        plans.append(rig.step())
    assert rig.start_of(returning).restored_tokens > 5000
    assert sum(plan.copied_cells for plan in plans) > 10_000
    assert max(plan.copied_cells for plan in plans) <= 500
    assert all(stream in {item.id for item in plan.batch} for plan in plans)
    rig.finish()
    assert not rig.events_of(ev.Paused)


@pytest.mark.slow
def test_spread_copies_never_overfill_the_kv_cache_or_give_a_wrong_cell():
    """The rig's checking engine raises if either happens."""
    steps_with_spread_copies = 0
    for seed in range(30):
        rng = random.Random(seed)
        cost = replace(GPU_PRIOR, copy_s=2e-3, prefill_s=0.02, pool_s=rng.choice((0, 1e-3)))
        sizes = {"kv_tokens": 400, "host_tokens": rng.choice((None, 500)), "cached_prefixes": 3}
        rig = Rig(cost=cost, pause=rng.choice((None, STATEFUL)), max_stall_s=8.0, **sizes)
        for _ in range(150):
            if rng.random() < 0.12:
                rig.add(rng.randint(1, 40), tokens=[rng.randint(1, 4)] * rng.randint(5, 200))
            if rng.random() < 0.03:
                rig.cancel(rig.last_id - rng.randint(0, 3))
            plan = rig.step()
            if plan.copied_cells and rig.instance.scheduler.has_pending_cache_work:
                steps_with_spread_copies += 1
        rig.finish()
        rig.step()
        assert rig.instance.engine.cells == rig.replica_view.kv_cache.idle_cells
    assert steps_with_spread_copies > 100
