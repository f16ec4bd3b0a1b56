"""Loaded models share a device, and none of their streams stands still for long."""

from core_rig import Rig

from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.schedule.time_slicing import TimeSlicer


def scheduler_of(tenant, streams):
    rig = Rig(cost=GPU_PRIOR.scaled(0.1, 0.1), kv_tokens=8192)
    rig.add(5000, tenant=tenant, streams=streams)
    for _ in range(3):
        rig.step()
    return rig.instance.scheduler, rig.now


def test_a_stream_whose_model_is_over_its_share_slows_down_and_does_not_stop():
    rota = TimeSlicer()
    rota.schedulers["a"], _ = scheduler_of("ann", streams=True)
    rota.schedulers["b"], now = scheduler_of("bob", streams=False)
    list(rota.schedule(now))
    rota.charge("a", 5.0)
    turns = []
    for _ in range(200):
        [(model, _)] = rota.schedule(now := now + 0.01)
        rota.charge(model, 0.01)
        turns.append(model)
    assert max(map(len, "".join(turns).split("a"))) <= 11 and turns.count("a") <= 20
