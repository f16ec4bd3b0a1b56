"""`--slots auto`: the choice of a batch size, and the scheduler that runs under it."""

import random
import statistics

import pytest
from core_rig import Rig
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.batch_size import BatchCandidate, choose_batch_size, max_throughput_batch_size
from scheduler.core.cost_model import BATCH_SIZES, CPU_PRIOR, GPU_PRIOR, CostModel, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import Settings
from scheduler.policies import LIVE
from scheduler.simulation.simulator import SimulatedRequest, simulate
from scheduler.telemetry.stats.request_summary import latency_s, summarize

AUTO = {"slots": 128, "auto_slots": True}


def linear_cost(fixed_s, row_s):
    return CostModel(tuple(fixed_s + row_s * rows for rows in BATCH_SIZES), prefill_s=row_s / 4)


def chosen_size(cost, count=200, cap=128, cells=100, streams=False):
    order = [BatchCandidate(1.0 + n, cells, streams) for n in range(count)]
    return choose_batch_size(order, count, cost, cap)


def test_the_batch_is_large_where_rows_are_free_and_small_where_steps_grow_with_them():
    assert chosen_size(linear_cost(0.01, 0.0)) == (128, "cap")
    assert chosen_size(linear_cost(0.0, 0.01)) == (1, "compute")
    rows = [chosen_size(linear_cost(0.01, row_s)).slots for row_s in (0.0003, 0.001, 0.003, 0.01)]
    assert rows == sorted(set(rows), reverse=True)
    assert chosen_size(CPU_PRIOR, count=20).slots < chosen_size(CPU_PRIOR, count=200).slots


def test_requests_that_are_alike_all_run_and_leave_room_for_more():
    assert choose_batch_size([BatchCandidate(1.0, 100, False)] * 30, 30, CPU_PRIOR, 128) == (
        128,
        "cap",
    )


def test_a_long_context_is_not_kept_out_by_its_own_attention():
    order = [BatchCandidate(1.0, 100, False)] * 4 + [BatchCandidate(1.0, 100_000, False)]
    assert choose_batch_size(order, 5, GPU_PRIOR, 128).limited_by == "cap"


def test_streams_keep_a_readable_pace_where_one_alone_would():
    def step_s(cost, streams):
        order = [BatchCandidate(1.0, 8000, streams)] * 200
        rows = choose_batch_size(order, 200, cost, 128).slots
        return cost.decode_step_s(rows, rows * 8000)

    assert 0.1 < step_s(GPU_PRIOR, True) <= 0.125 < step_s(GPU_PRIOR, False)
    slow = GPU_PRIOR.scaled(20, 20)
    assert step_s(slow, True) == step_s(slow, False)


def test_any_choice_is_within_the_cap():
    rng = random.Random(0)
    for _ in range(300):
        table = tuple(sorted(rng.expovariate(30) for _ in BATCH_SIZES))
        cost = CostModel(table, rng.choice((0, 1e-6)), upload_s=rng.choice((0, 1)))
        sizes = [rng.expovariate(1) for _ in range(rng.randint(0, 60))]
        order = [BatchCandidate(size, rng.randint(1, 9000), rng.random() < 0.5) for size in sizes]
        cap = rng.randint(1, 40)
        rows, limit = choose_batch_size(order, len(order), cost, cap)
        assert 1 <= rows <= cap and (limit == "cap") == (rows == cap)


def test_the_fastest_batch_is_bounded_by_the_kv_cache_and_stops_short_of_an_upload():
    assert max_throughput_batch_size(GPU_PRIOR, 128, 16384, 1000) == 16
    assert max_throughput_batch_size(replace(GPU_PRIOR, upload_s=1.0), 128, 1 << 20, 1000) == 24


@pytest.mark.parametrize("extra_row_s", [0.0, 0.004])
def test_a_batch_size_that_was_never_tried_is_tried_and_then_known(extra_row_s):
    """The prior says that every row is costly. In truth only those beyond 24 may be."""
    real = CostModel(tuple(0.01 + 1e-4 * n + extra_row_s * max(0, n - 24) for n in BATCH_SIZES))
    fitter = CostFitter(CPU_PRIOR)
    rows = 1
    for second in range(120):
        fitter.observe(StepWork(rows), 1.0, steps=round(1 / real.batch_s(rows)))
        fitter.close_period()
        rows = 1 + second % 4 if second < 8 else chosen_size(fitter.model, cells=0).slots
    assert rows == pytest.approx(chosen_size(real, cells=0).slots, rel=0.35)
    assert rows != pytest.approx(chosen_size(CPU_PRIOR, cells=0).slots, rel=0.35) or extra_row_s
    assert fitter.decode_slowdown == pytest.approx(1, abs=0.2)


def workload(count, per_s=None):
    """Returns requests that arrive at this rate, or without one in a single burst."""
    rng = random.Random(1)
    made = []
    at_s = 0.0
    for _ in range(count):
        median = rng.lognormvariate(5, 0.7)
        tokens = min(2000, 1 + int(median * rng.lognormvariate(0, 0.5)))
        made.append(
            SimulatedRequest(
                at_s, rng.randint(20, 300), tokens, LengthDistribution.with_median(median, 0.3)
            )
        )
        at_s += rng.expovariate(per_s) if per_s else 0.0
    return made


def simulated_records(traffic, cost, **settings):
    return simulate(traffic, Settings(step_tokens=512, **settings), cost).records()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "per_s", "kv_tokens", "host_tokens"),
    [
        (GPU_PRIOR, None, 65536, None),
        (GPU_PRIOR, 3.0, 65536, None),
        (GPU_PRIOR, 2.0, 4096, None),
        (GPU_PRIOR, None, 4096, 0),
        (CPU_PRIOR, None, 65536, None),
        (CPU_PRIOR, 0.8, 65536, None),
    ],
)
def test_auto_is_as_good_as_the_best_fixed_number(cost, per_s, kv_tokens, host_tokens):
    def mean_s(**settings):
        memory = {"kv_tokens": kv_tokens, "host_tokens": host_tokens}
        return statistics.fmean(
            map(latency_s, simulated_records(workload(120, per_s), cost, **memory, **settings))
        )

    fixed = [mean_s(policy=p, slots=n) for p in ("fifo", "boost") for n in (4, 8, 16, 32, 64)]
    assert mean_s(**AUTO) <= 1.03 * min(fixed)


def test_the_kv_cache_is_not_overfilled_where_preemption_means_recomputing():
    def lost_s(**slots):
        found = simulated_records(
            workload(80), GPU_PRIOR, policy="fifo", kv_tokens=4096, host_tokens=0, **slots
        )
        return sum(record.pause_cost_s for record in found)

    assert lost_s(**AUTO) < lost_s(slots=128) / 2


def test_the_stall_limit_holds():
    found = simulated_records(
        workload(80, 1.5), CPU_PRIOR, kv_tokens=16384, max_stall_s=5.0, **AUTO
    )
    summary = summarize(found, 0.0)
    assert summary.pauses and summary.stall.max <= 5.0


def test_the_batch_shrinks_once_predictions_tell_the_requests_apart():
    rig = Rig(cost=CPU_PRIOR, **AUTO)
    ids = [
        rig.add(10 * 2 ** (n // 4), LengthDistribution.with_median(100), prompt=1, streams=False)
        for n in range(24)
    ]
    for _ in range(3):
        rig.step()
    assert len(rig.replica_view.running) == 24
    for n, id in enumerate(ids):
        rig.dispatcher.set_prediction(
            id, LengthDistribution.with_median(10 * 2 ** (n // 4), 0.1), "oracle", rig.now
        )
    for _ in range(5):
        rig.step()
    assert set(ids[:4]) <= rig.replica_view.running.keys() <= set(ids[:16])
    assert rig.instance.scheduler.batch_size.limited_by == "compute"
    assert {pause.reason for pause in rig.events_of(ev.Paused)} == {"batch"}


@pytest.mark.parametrize(
    ("limit", "sizes"), [("memory", {"kv_tokens": 500}), ("cap", {"slots": 3})]
)
def test_the_scheduler_says_what_limits_the_batch(limit, sizes):
    rig = Rig(cost=GPU_PRIOR, **AUTO | sizes)
    for _ in range(8):
        rig.add(50, prompt=100)
    for _ in range(5):
        rig.step()
    assert rig.instance.scheduler.batch_size == (len(rig.replica_view.running), limit)


def test_a_flood_slows_another_keys_stream_by_about_half_a_gap():
    flood = [SimulatedRequest(0.0, 20, 500, LengthDistribution.exactly(500), streams=False)] * 100
    other = SimulatedRequest(
        20.0, 20, 200, LengthDistribution.exactly(200), tenant="b", streams=False
    )
    found = simulated_records([*flood, other], CPU_PRIOR, kv_tokens=65536, **AUTO)
    (of_b,) = (record for record in found if record.arrival.tenant == "b")
    assert of_b.service_s / 200 < 1.2 * (CPU_PRIOR.batch_s(1) + Settings().token_gap_s / 2)


def test_a_tenant_gets_its_share_beside_a_flood_and_start_ranges_hold():
    flood = [
        SimulatedRequest(0.0, 50, 100 + 2 * n, LengthDistribution.with_median(100 + 2 * n, 0.1))
        for n in range(150)
    ]
    other = [
        SimulatedRequest(5.0, 50, 600, LengthDistribution.with_median(600, 0.1), tenant="b")
    ] * 3
    settings = Settings(kv_tokens=65536, step_tokens=512, **AUTO)
    found = simulate([*flood, *other], settings, CPU_PRIOR, estimate_starts=True).records()
    last_s = max(record.end.t for record in found)
    assert max(r.end.t for r in found if r.arrival.tenant == "b") < last_s / 2
    alone = simulate(workload(150, 1.0), settings, CPU_PRIOR, estimate_starts=True).records()
    assert 0.6 < summarize(alone, 0.0).start_range_held <= 1


def test_a_hold_is_not_taken_for_a_lack_of_memory():
    rig = Rig(cost=GPU_PRIOR, **AUTO)
    rig.add(50)
    rig.step()
    rig.set_policy("boost", held=True)
    rig.add(50)
    rig.step()
    assert (
        len(rig.replica_view.queue) == 1
        and rig.instance.scheduler.batch_size.limited_by != "memory"
    )


def test_a_full_queue_refuses_in_a_burst_too():
    found = simulated_records(workload(120), CPU_PRIOR, kv_tokens=65536, max_queue=0, **AUTO)
    assert 5 < sum(1 for record in found if record.end.outcome == "completed") < 40


def test_a_request_that_preempts_another_starts_at_once():
    rng = random.Random(0)
    rig = Rig(cost=GPU_PRIOR, kv_tokens=2000, host_tokens=0, **AUTO)
    for step in range(3000):
        if step % 40 == 0:
            rig.add(rng.choice((10, 30, 600)), prompt=rng.randint(50, 300))
        rig.step()
    starts = {(start.id, start.t) for start in rig.events_of(ev.Started)}
    preemptions = [pause for pause in rig.events_of(ev.Paused) if pause.gave_way_to]
    assert preemptions and all((pause.gave_way_to, pause.t) in starts for pause in preemptions)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_request_ends_under_any_policy_limits_and_replicas(seed):
    rng = random.Random(seed)
    limits = {"max_queue": rng.choice((0, 8, 40)), "max_queued_work_s": rng.choice((None, 5.0))}
    limits |= {"max_stall_s": rng.choice((None, 2.0)), "host_tokens": rng.choice((None, 0))}
    sizes = {"kv_tokens": rng.choice((1000, 16384)), "replicas": rng.choice((1, 1, 3))}
    rig = Rig(cost=CPU_PRIOR, cached_prefixes=4, step_tokens=512, **AUTO, **limits, **sizes)
    for step in range(120):
        for _ in range(rng.choice((0, 0, 1, 12))):
            tenant = rng.choice("aaab") if step > 10 else "a"
            tokens = rng.choice((3, 20, 60))
            rig.add(tokens, tokens=[rng.randint(1, 3)] * rng.randint(1, 30), tenant=tenant)
        if step % 20 == 0:
            rig.set_policy(rng.choice(list(LIVE)))
        rig.step()
        rig.dispatcher.queue_positions(rig.now, 16, quoted=True)
    rig.finish()
    assert sorted(end.id for end in rig.events_of(ev.Ended)) == list(range(1, rig.last_id + 1))


def test_a_prompt_is_not_kept_waiting_by_another_keys_many_better_ones():
    flood = [SimulatedRequest(n / 20, 100, 10, LengthDistribution.exactly(10)) for n in range(200)]
    other = SimulatedRequest(2.0, 100, 400, LengthDistribution.exactly(400), tenant="b")
    found = simulated_records([*flood, other], CPU_PRIOR, kv_tokens=65536, dial=0.01, **AUTO)
    (of_b,) = (record for record in found if record.arrival.tenant == "b")
    assert of_b.first_token_s - of_b.started_s < 2.0


@pytest.mark.parametrize("others", [1, 16])
def test_a_small_batch_does_not_stop_one_keys_stream_for_anothers_requests(others):
    rig = Rig(cost=linear_cost(0.0, 0.0002), kv_tokens=65536, **AUTO)
    stream = rig.add(5000, streams=True, tenant="a")
    for _ in range(20):
        rig.step()
    for _ in range(others):
        rig.add(200, tenant="b")
    rig.finish()
    assert stream not in [pause.id for pause in rig.events_of(ev.Paused)]
