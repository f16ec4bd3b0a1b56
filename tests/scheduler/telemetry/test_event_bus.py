"""A slow subscriber of the event bus costs bounded memory, and still gets the right state."""

from samples.event_samples import new_bus, publish_traffic

from scheduler.telemetry import event_bus
from scheduler.telemetry.request_log import RequestLog


def test_a_subscriber_that_falls_behind_skips_to_a_snapshot(monkeypatch):
    monkeypatch.setattr(event_bus, "_MAX_BACKLOG", 50)
    bus = new_bus()
    subscription = bus.subscribe()
    publish_traffic(bus, 100)
    events = subscription.take()
    request_log = RequestLog()
    for event in events:
        request_log.apply(event)
    assert len(events) == 2
    assert request_log.live == bus.request_log.live
    assert request_log.totals == bus.request_log.totals
