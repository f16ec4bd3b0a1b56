"""The queue limits hold, and a tenant that fills the queue shuts nobody else out."""

from collections import Counter

import pytest
from core_rig import Rig

from scheduler.core import events as ev


@pytest.mark.parametrize("limit", [{"max_queue": 8}, {"max_queue": 1}, {"max_queued_work_s": 900}])
@pytest.mark.parametrize(("flooder", "other"), [("a", "b"), ("a/x", "a/y")])
def test_the_tenant_that_fills_the_queue_is_rejected_in_a_newcomers_place(limit, flooder, other):
    rig = Rig("fifo", slots=1, **limit)
    for _ in range(15):
        for _ in range(12):
            rig.add(100, tenant=flooder)
        rig.step()
        small = rig.add(2, tenant=other)
        assert small in rig.dispatcher.requests
        assert rig.dispatcher.queue_length <= limit.get("max_queue", 12)
        while small in rig.dispatcher.requests:
            rig.step()
    assert rig.output_tokens_by_tenant()[other] == 30
    rejections = [end for end in rig.events_of(ev.Ended) if end.outcome == "rejected" and end.t]
    assert rejections and all(end.retry_after_s > 0 for end in rejections)


def test_places_in_a_full_queue_go_by_weight():
    rig = Rig("fifo", slots=1, max_queue=40)
    rig.set_policy("fifo", held=True)
    for _ in range(60):
        rig.add(9, tenant="light")
    for _ in range(60):
        rig.add(9, tenant="heavy", weight=3.0)
    queued = Counter(request.account.tenant for request in rig.dispatcher.waiting_in_order())
    assert queued == {"light": 10, "heavy": 30}


def test_max_queue_counts_those_that_memory_keeps_waiting():
    rig = Rig("fifo", slots=16, kv_tokens=1000, max_queue=1)
    for _ in range(20):
        rig.add(50, prompt=900)
    rig.step()
    assert (len(rig.dispatcher.running), rig.dispatcher.queue_length) == (1, 1)
