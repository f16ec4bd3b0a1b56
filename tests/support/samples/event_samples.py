"""An event bus for a made-up run, and simple traffic to publish on it."""

from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.telemetry.event_bus import EventBus


def new_bus(run="20260101T000000-abcdef", started_at=0, model="mock"):
    header = ev.RunStarted(
        t=0,
        run=run,
        format=1,
        source="mock",
        started_at=started_at,
        model=ev.ModelInfo(model),
        settings=Settings(),
        cost=CPU_PRIOR,
    )
    return EventBus(header)


def publish_traffic(bus, count):
    """Publishes a request every 10 s. Each takes 25 s, so some are in flight at every snapshot."""
    for id in range(count):
        t = 10.0 * id
        bus.publish([ev.Arrived(t=t, id=id, prompt_tokens=5, max_tokens=9), ev.Started(t=t, id=id)])
        if id > 1:
            ended = ev.Ended(
                t=t + 5, id=id - 2, outcome="completed", reason="stop", output_tokens=3
            )
            bus.publish([ended])
