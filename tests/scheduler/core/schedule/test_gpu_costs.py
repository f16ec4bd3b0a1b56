"""What differs on a GPU, as the core plans for it and as the cost model learns it."""

import random
from itertools import pairwise

import pytest
from core_rig import Rig
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR, MeasuredSteps, StepWork
from scheduler.core.estimate.cost_fitting import fit_cost
from scheduler.core.schedule.forward_passes import split_into_passes
from scheduler.core.settings import OffloadSize
from scheduler.core.spec_decode.draft_lengths import DraftCandidate, choose_draft_lengths
from scheduler.core.step_plan import BatchItem, SavePage

CUDA = replace(GPU_PRIOR, masked_s=1e-8, reshape_s=0.003)
VULKAN = replace(CUDA, dense=True)
STATEFUL = OffloadSize(unit_bytes=1, cell_bytes=1, state_bytes=9, checkpoints=True)


def streams(count, context):
    return [BatchItem(id, context, 1, True) for id in range(count)]


def test_a_prompt_gets_its_own_pass_only_where_that_is_quicker():
    chunk = [BatchItem(99, 0, 200, False)]
    short, splits = split_into_passes(streams(6, 50), chunk, CUDA, 40_000)
    assert (short.passes, splits) == (0, set()) and short.masked
    long, splits = split_into_passes(streams(6, 5000), chunk, CUDA, 40_000)
    assert (long.passes, long.masked, splits) == (1, 0, {99})
    for no_gain in (VULKAN, replace(CUDA, upload_s=0.5)):
        assert not split_into_passes(streams(40, 5000), chunk, no_gain, 240_000)[1]


def test_drafts_beside_long_contexts_are_padded_to_one_length():
    def lengths(cost, context):
        chances = [[0.9] * 3, [0.9] * 2, [0.9] * 3, []]
        prospects = {id: DraftCandidate(own, 0, max_length=40) for id, own in enumerate(chances)}
        return choose_draft_lengths(prospects, StepWork(4, 4 * context), cost, 64, 1.0).lengths

    assert lengths(CUDA, 50) == {0: 3, 1: 2, 2: 3}
    assert lengths(CUDA, 50_000) == dict.fromkeys(range(4), 3)


def test_drafts_keep_their_length_where_a_new_shape_costs_more_than_it_gains():
    def changes(cost):
        draw = random.Random(0)
        shapes = [1]
        for _ in range(100):
            chance = draw.uniform(0.74, 0.82)
            prospect = DraftCandidate([chance**n for n in range(1, 30)], 0, max_length=40)
            shapes.append(
                choose_draft_lengths(
                    {1: prospect}, StepWork(1, 100), cost, 64, 1.0, None, shapes[-1]
                ).work.decodes
            )
        assert min(shapes[1:]) > 1
        return sum(a != b for a, b in pairwise(shapes))

    assert changes(CUDA) == 1 and changes(GPU_PRIOR) > 30


def test_the_fit_finds_each_term_that_the_back_end_has():
    prior = replace(CUDA, pool_s=2e-7, upload_s=0.1)
    real = replace(prior, masked_s=3e-8, pool_s=6e-8, upload_s=0.25, reshape_s=0.008)
    draw = random.Random(0)
    rows = []
    for _ in range(400):
        chunks = [BatchItem(99, draw.randint(0, 3000), draw.randint(1, 60), False)] * draw.randint(
            0, 1
        )
        decodes = streams(draw.randint(1, 8), draw.randint(10, 9000))
        work = split_into_passes(decodes, chunks, prior, draw.randint(80_000, 300_000))[0]
        work = replace(work, reshapes=draw.randint(0, not chunks))
        rows.append(MeasuredSteps(work, 1, real.step_s(work)))
    fitted = fit_cost(rows, prior)
    for term in ("masked_s", "pool_s", "upload_s", "reshape_s"):
        assert getattr(fitted, term) == pytest.approx(getattr(real, term), rel=0.1)
    assert fit_cost(rows, CUDA).upload_s == 0


def test_a_step_that_uploads_experts_reads_a_large_chunk():
    def chunk(cost):
        rig = Rig(cost=cost, step_tokens=2048)
        rig.add(500)
        for _ in range(3):
            rig.step()
        rig.add(5, prompt=4000)
        return rig.step().work.prefill

    assert chunk(CUDA) < 256 and chunk(replace(CUDA, upload_s=0.5)) == 2047


@pytest.mark.parametrize(
    ("cost", "moved"),
    [(CUDA, False), (replace(CUDA, pool_s=2e-7), True), (replace(VULKAN, masked_s=2e-7), True)],
)
def test_idle_prefixes_leave_the_pool_where_they_slow_every_step(cost, moved):
    rig = Rig(cost=cost, cached_prefixes=8, host_tokens=10_000)
    rig.add(2, tokens=[1] * 2000)
    rig.finish()
    rig.add(2, tokens=[2] * 20)  # too short an answer to repay the copies
    rig.finish()
    assert rig.replica_view.kv_cache.idle_cells > 2000
    rig.add(500, tokens=[3] * 20)
    assert any(isinstance(op, SavePage) for op in rig.step().ops) == moved
    assert (rig.replica_view.kv_cache.idle_cells == 0) == moved
    back = rig.add(2, tokens=[1] * 2001)
    rig.finish()
    assert rig.start_of(back).cached_tokens == 2000


@pytest.mark.parametrize("pause", [None, STATEFUL])
def test_a_large_restore_is_spread_over_steps_and_streams_go_on(pause):
    cost = replace(GPU_PRIOR, copy_s=1e-4, prefill_s=0.01)  # a gap is 500 cells' worth
    rig = Rig(cost=cost, kv_tokens=6400, cached_prefixes=8, host_tokens=30_000, pause=pause)
    for topic in (1, 2):
        rig.add(2, tokens=[topic] * 6000)
        rig.finish()
    reader = rig.add(150, tokens=[3] * 20)
    for _ in range(3):
        rig.step()
    back = rig.add(2, tokens=[1] * 6001)
    plans = []
    while back in rig.dispatcher.requests:
        plans.append(rig.step())
    assert rig.start_of(back).restored_tokens > 5000
    assert sum(plan.copied_cells for plan in plans) > 10_000
    assert max(plan.copied_cells for plan in plans) <= 500
    assert all(reader in {feed.id for feed in plan.batch} for plan in plans)
    rig.finish()
    assert not rig.events_of(ev.Paused)


def test_spread_copies_never_overfill_the_pool_or_give_a_wrong_cell():
    """The rig's engine fails on either."""
    spread = 0
    for seed in range(30):
        draw = random.Random(seed)
        cost = replace(GPU_PRIOR, copy_s=2e-3, prefill_s=0.02, pool_s=draw.choice((0, 1e-3)))
        sizes = {"kv_tokens": 400, "host_tokens": draw.choice((None, 500)), "cached_prefixes": 3}
        rig = Rig(cost=cost, pause=draw.choice((None, STATEFUL)), max_stall_s=8.0, **sizes)
        for _ in range(150):
            if draw.random() < 0.12:
                rig.add(draw.randint(1, 40), tokens=[draw.randint(1, 4)] * draw.randint(5, 200))
            if draw.random() < 0.03:
                rig.cancel(rig.last_id - draw.randint(0, 3))
            plan = rig.step()
            spread += bool(plan.copied_cells) and rig.instance.scheduler.has_pending_cache_work
        rig.finish()
        rig.step()
        assert rig.instance.engine.cells == rig.replica_view.kv_cache.idle_cells
    assert spread > 100
