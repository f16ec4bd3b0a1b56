"""Loaded models share a device, and none of their streams stalls for long."""

from core_rig import Rig

from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.schedule.time_slicing import TimeSlicer


def busy_scheduler(tenant, streams):
    """Returns a scheduler that is decoding one long answer, and the time on its clock."""
    rig = Rig(cost=GPU_PRIOR.scaled(0.1, 0.1), kv_tokens=8192)
    rig.add(5000, tenant=tenant, streams=streams)
    for _ in range(3):
        rig.step()
    return rig.instance.scheduler, rig.now


def test_a_stream_whose_model_is_over_its_share_slows_down_and_does_not_stop():
    slicer = TimeSlicer()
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
