"""A stand-in for a server, for tests of the console in which each state must hold still."""

from itertools import count

from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import ModelSettings, Settings


class FakeServer:
    """A `ServerLink` whose events the test writes, and which keeps the commands sent to it.

    `ui` is the state of a console attached to it. Of the `models`, only the first starts loaded.
    """

    def __init__(self, models=(), **settings):
        self.commands = []
        self.ui = UiState("attached", LiveSource(self))
        self._ids = count(1)
        self._queue = []
        listed = tuple(ModelSettings(name=name, slots=4) for name in models)
        self.publish(
            ev.RunStarted,
            format=ev.FORMAT,
            source="mock",
            started_at=0.0,
            model=ev.ModelInfo("mock"),
            settings=Settings(models=listed, **{"slots": 4} | settings),
            cost=GPU_PRIOR,
        )
        if models:
            self.publish(ev.ModelStateChanged, model=models[0], state="loaded")

    def take_events(self):
        return []

    def send(self, command):
        self.commands.append(command)

    def publish(self, event_type, **fields):
        self.ui.dashboard.apply(event_type(t=self.ui.dashboard.now, **fields))

    def add_requests(self, tenant, running=0, waiting=0, reason="in turn", **fields):
        """Have a tenant's requests arrive, and return their ids, those running first."""
        ids = [next(self._ids) for _ in range(running + waiting)]
        for id in ids:
            self.publish(ev.Arrived, id=id, prompt_tokens=9, max_tokens=99, tenant=tenant, **fields)
        for id in ids[:running]:
            self.publish(ev.Started, id=id)
        self._queue += [ev.QueuePosition(id, reason, 0.0, 0.0) for id in ids[running:]]
        self.publish(ev.Ranked, places=tuple(self._queue))
        return ids

    def finish(self, ids):
        for id in ids:
            self.publish(ev.Ended, id=id, outcome="completed", reason="stop")

    def pass_time(self, seconds):
        self.ui.dashboard.now += seconds

    def draw(self, draw_pane, width=78):
        """Return the text that a pane's drawing function gives for the present state."""
        return [line.plain for line in draw_pane(self.ui, width, 20).lines]
