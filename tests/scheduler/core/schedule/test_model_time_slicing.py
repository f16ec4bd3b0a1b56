"""Loaded models share a device, and none of their streams stalls for long."""

from collections import Counter

import pytest
from core_rig import Rig

from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.schedule.model_time_slicing import ModelTimeSlicer
from scheduler.core.settings import ModelSettings, Settings
from scheduler.simulation.simulator import SimulatedRequest, Simulation


def busy_scheduler(tenant, streams):
    """Returns a scheduler that is decoding one long answer, and the time on its clock."""
    rig = Rig(cost=GPU_PRIOR.scaled(0.1, 0.1), kv_tokens=8192)
    rig.add(5000, tenant=tenant, streams=streams)
    for _ in range(3):
        rig.step()
    return rig.instance.scheduler, rig.now


def test_a_stream_whose_model_is_over_its_share_slows_down_and_does_not_stop():
    slicer = ModelTimeSlicer()
    slicer.schedulers["a"], _ = busy_scheduler("ann", streams=True)
    slicer.schedulers["b"], now = busy_scheduler("bob", streams=False)
    list(slicer.schedule(now))
    slicer.charge("a", 5.0)
    models_in_turn = ""
    for _ in range(200):
        now += 0.01
        [(model, _)] = slicer.schedule(now)
        slicer.charge(model, 0.01)
        models_in_turn += model
    assert max(len(run_of_b) for run_of_b in models_in_turn.split("a")) <= 11
    assert models_in_turn.count("a") <= 20


@pytest.mark.parametrize("slow_models", ["a", "ac"])
def test_models_with_slow_steps_do_not_starve_another_by_being_overdue(slow_models):
    slicer = ModelTimeSlicer()
    for model in slow_models + "b":
        slicer.schedulers[model], now = busy_scheduler(f"user of {model}", streams=True)
    used_s = Counter()
    while used_s.total() < 10:
        [(model, _)] = slicer.schedule(now)
        step_s = 0.3 if model in slow_models else 0.01
        slicer.charge(model, step_s)
        used_s[model] += step_s
        now += step_s
    # At worst, each slow model takes one step out of turn for each 0.1 s of steps in turn.
    assert used_s["b"] / used_s.total() > 0.9 * 0.1 / (0.1 + 0.3 * len(slow_models))


def test_a_stream_with_a_long_context_leaves_another_model_its_share():
    def request(t, model, prompt_tokens, tokens):
        lengths = LengthDistribution.exactly(tokens)
        return SimulatedRequest(
            t, prompt_tokens, tokens, lengths, model=model, tenant=model, streams=True
        )

    requests = [request(0, "b", 10, 2), request(2, "a", 35_000, 3000), request(330, "b", 20, 20)]
    models = tuple(ModelSettings(name=name, kv_tokens=65_536, load_s=1.0) for name in "ab")
    simulation = Simulation(requests, Settings(models=models), CPU_PRIOR)
    simulation.run()
    _, long, short = sorted(simulation.request_log.records(), key=lambda record: record.arrival.t)
    assert short.end.t < 331 < long.end.t
