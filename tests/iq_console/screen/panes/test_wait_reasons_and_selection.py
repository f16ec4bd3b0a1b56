"""Why the screen says that requests wait, and what an action on a selection reaches.

The server is a list of events here, so that each state holds still while it is looked at.
"""

import re
from itertools import count

import pytest
from screens import drive, pane, shown

from iq_console.screen.panes import people, policy_comparison, prefix_cache, request_lists, timeline
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.model_status import short_names
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.state.what_if_runner import WhatIfRunner
from iq_console.screen.summary_line import summary_line
from iq_console.server import commands as cmd
from scheduler.core import events as ev
from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import ModelSettings, Settings

CODERS = ("Qwen2.5-Coder-7B-Instruct", "Qwen2.5-Coder-14B-Instruct")


class Scene:
    """A link whose events the test writes. It keeps the commands that it is sent."""

    def __init__(self, models=(), **settings):
        self.sent = []
        self._ids = count(1)
        self._places = []
        self.desk = UiState("attached", LiveSource(self))
        self.board = self.desk.dashboard
        terms = tuple(ModelSettings(name=name, slots=4) for name in models)
        self.happen(
            ev.RunStarted,
            format=ev.FORMAT,
            source="mock",
            started_at=0.0,
            model=ev.ModelInfo("mock"),
            settings=Settings(models=terms, **{"slots": 4} | settings),
            cost=GPU_PRIOR,
        )
        for name in models[:1]:
            self.happen(ev.ModelMoved, model=name, state="loaded")

    def take(self):
        return []

    def send(self, command):
        self.sent.append(command)

    def happen(self, kind, **fields):
        self.board.apply(kind(t=self.board.now, **fields))

    def add(self, tenant, running=0, waiting=0, reason="in turn", **fields):
        ids = [next(self._ids) for _ in range(running + waiting)]
        for id in ids:
            self.happen(ev.Arrived, id=id, prompt_tokens=9, max_tokens=99, tenant=tenant, **fields)
        for id in ids[:running]:
            self.happen(ev.Started, id=id)
        self._places += [ev.QueuePosition(id, reason, 0.0, 0.0) for id in ids[running:]]
        self.happen(ev.Ranked, places=tuple(self._places))
        return ids

    def end(self, ids):
        for id in ids:
            self.happen(ev.Ended, id=id, outcome="completed", reason="stop")

    def wait(self, seconds):
        self.board.now += seconds

    def lines(self, painter, width=78):
        return [line.plain for line in painter(self.desk, width, 20).lines]

    def red(self):
        lines = people.people(self.desk, 78, 20).lines
        red = (
            line for line in lines if any("red" in s.style and s.end > s.start for s in line.spans)
        )
        return {line.plain.split()[0] for line in red}


@pytest.fixture(autouse=True)
def _no_what_if(monkeypatch):
    monkeypatch.setattr(WhatIfRunner, "update", lambda *_: None)


@pytest.mark.parametrize("width", [38, 58, 78, 158])
def test_each_request_names_its_model_at_any_width(width):
    scene = Scene(CODERS)
    scene.add("ann", running=1, model=CODERS[0])
    scene.add("bob", waiting=1, model=CODERS[1])
    assert "14B" in scene.lines(request_lists.queue, width)[1]
    assert "7B" in scene.lines(request_lists.running, width)[0]
    assert re.search("ann.*7B.*bob.*14B", " ".join(scene.lines(timeline.timeline, width)))


@pytest.mark.parametrize("width", [6, 8, 12, 40])
def test_shortened_names_stay_apart(width):
    names = [*CODERS, "a", "ab", "llama-3.1-8b-instruct:q4_0", "llama-3.1-8b-instruct:q8_0"]
    labels = short_names(names, width).values()
    assert len(set(labels)) == len(names) and max(map(len, labels)) <= width


@pytest.mark.parametrize(
    ("state", "header", "why"),
    [
        ("unloaded", "not loaded", "model not loaded"),
        ("loading", "which is loading", "model loading"),
        ("failed", "which failed to load", "model failed"),
    ],
)
def test_a_model_that_is_away_is_the_cause_whatever_the_last_ranking_said(state, header, why):
    scene = Scene(("a", "b"))
    scene.add("bob", running=4, model="a")
    scene.add("ann", waiting=12, reason="share", model="b")
    scene.happen(ev.ModelMoved, model="b", state=state)
    scene.wait(5)
    assert summary_line(scene.desk, 80).startswith(f"12 waiting (for b, {header})")
    assert why in scene.lines(request_lists.queue)[1] and not scene.red()
    scene.add("bob", waiting=20, model="a")
    assert summary_line(scene.desk, 80).startswith(f"32 waiting (bob 20; 12 for b, {header})")


def test_a_reason_does_not_outlive_its_cause():
    scene = Scene(("a", "b"))
    scene.add("ann", waiting=1, reason="model", model="a")
    assert "(for a, which is swapping out)" in summary_line(scene.desk, 80)
    scene.happen(ev.ModelMoved, model="a", state="loaded")
    scene.wait(30)
    assert (
        "(ann)" in summary_line(scene.desk, 80)
        and "not ranked yet" in scene.lines(request_lists.queue)[1]
    )


def test_a_pause_for_the_same_tenant_names_the_request():
    scene = Scene()
    own, others, taker = (scene.add(tenant, running=1)[0] for tenant in ("ann", "bob", "ann"))
    for id in (own, others):
        fields = {"reason": "policy", "kept": "host", "generated": 5, "cost_s": 0.0}
        scene.happen(ev.Paused, id=id, gave_way_to=taker, **fields)
    _, first, second = scene.lines(request_lists.queue)
    assert f"paused for #{taker}" in first and "paused for ann" in second


def test_the_batch_limit_agrees_with_the_queue_between_two_samples():
    scene = Scene(slots=128, auto_slots=True)

    def title():
        return request_lists.running(scene.desk, 78, 9).title

    scene.happen(ev.Sample, width=BatchSize(128, "cap"))
    scene.add("ann", running=2)
    assert title() == "Running 2/128, under the cap"
    waiting = scene.add("ann", waiting=3, reason="memory")
    assert title().endswith("limit: memory") and "limited by memory" in summary_line(
        scene.desk, 160
    )
    scene.happen(ev.Sample, width=BatchSize(2, "memory"))
    scene.end(waiting)
    assert title().endswith("under the cap") and summary_line(scene.desk, 80).startswith(
        "Nobody waits"
    )


def test_the_host_meter_shows_the_one_limit_of_all_models():
    scene = Scene(("a", "b"))
    use = ev.CacheUsage((), 1, 0, 0, 900)
    scene.happen(ev.Sample, cache=use, host_bytes=64 << 20, host_limit_bytes=256 << 20)
    assert "64 MiB of 256 MiB" in scene.lines(prefix_cache.totals)[1]


@pytest.mark.parametrize(
    ("now", "red"),
    [
        ({"bob": (4, 9), "ann": (0, 1), "cy": (0, 1)}, {"bob"}),
        ({"bob": (4, 0), "ann": (0, 1)}, {"bob"}),
        ({"bob": (1, 0), "ann": (0, 1)}, {"bob"}),
        ({"bob": (3, 9), "ann": (1, 0)}, set()),
        ({"bob": (2, 9), "ann": (2, 9)}, set()),
        ({"bob": (0, 9), "ann": (0, 9)}, set()),
        ({"web/bob": (4, 2), "web/eve": (0, 1)}, {"bob"}),
        ({"web/bob": (4, 2), "ann": (0, 1)}, {"web", "bob"}),
    ],
)
def test_red_is_for_those_whom_others_wait_for(now, red):
    scene = Scene()
    earlier = [id for tenant in (*now, "dee") for id in scene.add(tenant, running=1)]
    scene.wait(5)
    scene.end(earlier)
    for tenant, (running, waiting) in now.items():
        scene.add(tenant, running, waiting)
    scene.happen(ev.Declined, request_id="", status=429, code="", tenant="dee")
    scene.wait(20)
    assert scene.red() == red


def test_nobody_is_red_for_a_wait_that_is_the_operators_or_ones_own_doing():
    scene = Scene()
    flood = scene.add("bob", running=4)
    scene.wait(60)
    scene.end(flood)
    scene.add("bob", waiting=9, reason="share")
    scene.add("ann", running=4)
    scene.add("cy", waiting=1)
    scene.wait(5)
    assert scene.red() == {"ann"}
    scene.happen(ev.Controls, policy="boost", dial=1.0, held_tenants=("cy",))
    assert scene.red() == set()


@pytest.mark.terminal
def test_rows_stay_put_under_a_selection_and_a_hold_says_whom():
    scene = Scene()
    scene.desk.view = "people"
    for tenant, waiting in (("bob", 3), ("ann", 2), ("cy", 1)):
        scene.add(tenant, waiting=waiting)

    def names(app):
        app.repaint()
        return [line.split()[0] for line in pane(app, "People")[1:]]

    async def script(pilot):
        app = pilot.app
        await shown(pilot, "cy")
        await pilot.press("down")
        scene.add("cy", waiting=9)
        scene.add("new", waiting=20)
        assert names(app) == ["bob", "ann", "cy", "new"]
        await pilot.press("down", "h")
        await shown(pilot, "Hold ann? It has 0 running and 2 waiting.")
        await pilot.press("h", "enter")
        assert not scene.sent
        await pilot.press("h", "y", "/", *"bob", "enter", "h")
        await shown(pilot, "Select someone first")
        await pilot.press("escape")
        assert names(app) == ["new", "cy", "bob", "ann"]

    drive(scene.desk, script, (80, 24))
    assert scene.sent == [cmd.HoldTenant("ann", True)]


@pytest.mark.terminal
def test_a_persons_requests_are_not_those_of_a_name_that_holds_theirs():
    scene = Scene()
    scene.desk.view = "people"
    own = scene.add("ann", waiting=3) + scene.add("ann/zoë", waiting=1)
    scene.add("joanna", running=1, waiting=1)
    scene.add("bob", waiting=1, text="Plan the annual party.")

    async def script(pilot):
        await shown(pilot, "joanna")
        await pilot.press("down", "enter")
        await shown(pilot, "Queue 4 of 6")
        await shown(pilot, "Nothing that matches is running.")

    drive(scene.desk, script, (80, 24))
    assert [record.arrival.id for record in scene.desk.matching(scene.board.queue())] == own
    assert [person.name for person in people.listed_tenants(scene.desk)] == ["ann", "ann/zoë"]


@pytest.mark.terminal
def test_an_action_reaches_the_request_that_it_names_while_the_queue_moves():
    scene = Scene()
    first, second, third = scene.add("ann", waiting=3, origin="api")

    async def script(pilot):
        await shown(pilot, "Queue 3")
        await pilot.press("down", "down")
        scene.end([first])
        await pilot.press("f")
        await shown(pilot, f"Moving #{second} (ann) to the front.")
        await pilot.press("h")
        await shown(pilot, "Hold everyone?")
        await pilot.press("n", "x")
        await shown(pilot, f"Cancel #{second} (ann)?")
        scene.end([second])
        await pilot.press("y", "x")
        await shown(pilot, f"#{second} (ann) has already ended.")
        await pilot.press("down")
        assert scene.desk.selected_request == third

    drive(scene.desk, script, (80, 24))
    assert scene.sent == [cmd.MoveToFront(second), cmd.Cancel(second)]


def test_a_key_goes_over_no_waiting_request_that_is_off_the_screen(monkeypatch):
    scene = Scene()
    seen = set()
    scene.add("ann", running=4, waiting=500)

    def waited_s(record, now):
        seen.add(record.arrival.id)
        return 0.0

    def paint():
        summary_line(scene.desk, 80)
        for painter in (request_lists.queue, policy_comparison.this_run):
            scene.lines(painter)

    paint()
    for module in (request_lists, policy_comparison):
        monkeypatch.setattr(module, "waited_s", waited_s)
    scene.desk.selected_request = 20
    paint()
    assert 0 < len(seen) < 20
