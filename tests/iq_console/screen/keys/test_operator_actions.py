"""A team's box from the console: who waits and why, people, and screens that others can touch."""

import random
import re

import pytest
from helpers import LONG, events_of, live, raw_request, submit, totals, until, user
from hypothesis import given, settings
from hypothesis import strategies as st
from screens import drive, pane, paused, run_of_keys, screen, shown

import recordings
from benchmarks.synthetic_models import architectures
from iq_console.screen.keys import registry
from iq_console.screen.layout import share_rows
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import DRAFT_COLOUR, MOVES, RowDemand
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.events import Mark

pytestmark = pytest.mark.terminal

ENDLESS = (4000, {"ignore_eos": True})


def test_accepted_drafts_stand_out_in_the_running_text(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    server = servers(model=str(path), threads=1, kv_tokens=32768, ceiling=32000)

    def drafted(app):
        strips = app.screen._compositor.render_strips()
        inks = {s.style.color.name for line in strips for s in line if "aaaa" in s.text and s.style}
        return DRAFT_COLOUR in inks

    async def script(pilot):
        submit(server.service, "Go.", 32000, {"logit_bias": {3 + ord("a"): 100}})
        await shown(pilot, lambda: drafted(pilot.app))
        await shown(pilot, lambda: re.search(r"\d\d\.\d/step", screen(pilot.app)))

    drive(UiState("attached", LiveSource(server)), script)


def test_at_80x24_it_says_who_waits_and_the_real_reason(servers):
    server = servers(slots=2)

    async def script(pilot):
        for _ in range(9):
            submit(server.service, "Go.", *ENDLESS, tenant="bob")
        await shown(pilot, "7 waiting (bob), 2 of 2 slots busy")
        for tenant in ("ann", "web/carol"):
            submit(server.service, "Go.", 900, {"ignore_eos": True}, tenant=tenant)
        await shown(pilot, "paused for ")
        submit(server.service, "Go.", *ENDLESS, tenant="ann")
        await shown(pilot, "over share")
        await shown(pilot, "CPU ")
        app = pilot.app
        lines = screen(pilot.app).split("\n")
        for title in ("Queue", "Running", "Wait"):
            rows = [line for line in pane(app, title) if re.search(r"#\d", line)]
            assert rows and all(re.search("ann|bob|carol", row) for row in rows)
        assert re.search(r"paused for (ann|carol)", screen(app)) and "load" not in screen(app)
        assert re.search(r"\d\d:\d\d:\d\d", lines[0]) and re.search(r"CPU \d+% +mem", lines[2])
        assert "q quit" in lines[-1] and lines[-2].startswith("╰")

    drive(UiState("owner", LiveSource(server)), script, (80, 24))


def test_the_operator_finds_holds_releases_and_cancels_whoever_floods(keyed):
    server, *_ = keyed([("ann", "--weight", 3), ("bob", "--concurrency", 50)], slots=1)
    ui = UiState("attached", LiveSource(server))

    async def script(pilot):
        submit(server.service, "Hi", 2, tenant="ann").wait()
        first = submit(server.service, "Go.", *ENDLESS, tenant="bob")
        until(lambda: first.text)
        flood = [submit(server.service, "Go.", *ENDLESS, tenant="bob") for _ in range(5)]
        await pilot.press("tab")
        await shown(pilot, "6/50 at once")
        bob, ann = pane(pilot.app, "People")[1:]
        assert re.match(r"bob +1 +5 +\d+% +25%", bob) and re.match(r"ann .* 75%", ann)
        await pilot.press("down", "h")
        await shown(pilot, "Hold bob? It has 1 running and 5 waiting.")
        await pilot.press("y")
        await shown(pilot, "HELD: bob")
        server.service.cancel(first.id, "client")
        assert submit(server.service, "Hi", 2, tenant="ann").wait().outcome == "completed"
        await shown(pilot, "5 waiting (bob, held), 0 of 1 slots busy")
        assert not any(one.text for one in flood)
        await pilot.press("h")
        await shown(pilot, lambda: any(one.text for one in flood))
        await pilot.press("x", "enter", "x")
        await shown(pilot, "That is 5 now")
        await pilot.press("y")
        assert {one.wait().reason for one in flood} == {"operator"}

    drive(ui, script, (80, 24))
    marks = [mark.text for mark in events_of(server.service, Mark)]
    assert marks == ["bob held", "bob released", "cancel all of bob"]


def test_tables_sort_both_ways(servers):
    server = servers(slots=1, settings={"policy": "fifo"})
    for tenant in ("zed", "mia", "zoe", "abe"):
        submit(server.service, "Go.", *ENDLESS, tenant=tenant)

    async def script(pilot):
        for keys, order in (("", "mia zoe abe"), ("ss", "abe mia zoe"), ("S", "zoe mia abe")):
            await pilot.press(*keys)
            await shown(pilot, "Queue 3")
            assert re.findall(r"#\d +(\w+)", "\n".join(pane(pilot.app, "Queue"))) == order.split()
        assert "by tenant, reversed" in screen(pilot.app)

    drive(UiState("owner", LiveSource(server)), script)


def test_injecting_beside_clients_asks_first(servers):
    server = servers()

    async def script(pilot):
        await shown(pilot, "1 of 4 slots busy")
        for keys in (["b"], ["t"], ["+"], ["a"], ["B", "enter"]):
            await pilot.press(*keys)
            await shown(pilot, "Clients are being served")
            await pilot.press("enter")
        await pilot.press("b", "y")
        await shown(pilot, lambda: totals(server)["offered"] == 25)

    with raw_request(server, LONG):
        drive(UiState("owner", LiveSource(server)), script)
    assert [mark.kind for mark in events_of(server.service, Mark)] == ["burst"]


def test_a_read_only_screen_changes_nothing_and_shows_no_text(servers):
    server = servers(slots=1, ceiling=16000)
    ui = UiState("attached", LiveSource(server, hides_text=True), read_only=True)
    every_key = [key for one in registry.ACTIONS for key in one.keys if key != "q"]

    async def script(pilot):
        await shown(pilot, lambda: live(server) and live(server)[0].answer)
        await shown(pilot, "read-only")
        for view in ui.views:
            for key in every_key:
                ui.view = view
                ui.filter = ""
                run_of_keys(pilot.app, ["down", key, "y", "enter", "escape"])
                await pilot.pause(0)
        ui.view = "live"
        await pilot.press("down", "enter")
        await shown(pilot, "Request #1")
        (record,) = ui.dashboard.request_log.live.values()
        assert "zebra" not in screen(pilot.app) and not record.answer and ui.player is None

    with raw_request(
        server, LONG | {"messages": user("zebra"), "stream": True, "max_tokens": 16000}
    ):
        drive(ui, script)
    assert not events_of(server.service, Mark)


def test_a_switch_does_not_charge_the_new_policy_for_the_old_ones_queue():
    ui = paused(recordings.find(recordings.Path("blocked-fifo")), 1.0)

    async def script(pilot):
        await shown(pilot, "FIFO's wait (SIMULATED)")
        assert "boost would save" in screen(pilot.app)
        *_, policies = pane(pilot.app, "The last")
        assert re.fullmatch(r"policy +fifo─+boost─+", policies)

    drive(ui, script)


def test_text_and_enter_twice_in_one_write_is_one_prompt(servers):
    server = servers()

    async def script(pilot):
        run_of_keys(pilot.app, [*"nzebrx", "backspace", "a", "enter", "enter", "escape"])
        run_of_keys(pilot.app, ["ctrl+p", "pagedown", "pagedown", "escape", "?", "end", "q"])
        await shown(
            pilot,
            lambda: totals(server)["completed"] and "zebra" in str(ui.dashboard.request_log.ended),
        )

    drive(ui := UiState("owner", LiveSource(server)), script)
    assert totals(server)["offered"] == 1


@pytest.mark.slow
def test_10000_random_keys_in_fast_runs_never_crash_it(servers):
    server = servers(settings={"max_queue": 60})
    draw = random.Random(0)
    keys = [key for one in registry.ACTIONS for key in one.keys if key != "q"]
    keys += [*MOVES, *"yz~/é日", "backspace", "delete", "ctrl+w", "f1", *["escape", "tab"] * 4]
    ui = UiState("attached", LiveSource(server))
    seen = set()

    async def script(pilot):
        for run in range(400):
            run_of_keys(pilot.app, draw.choices(keys, k=25))
            if run % 20 == 0:
                await pilot.resize_terminal(draw.randint(1, 200), draw.randint(1, 50))
                ui.player = None
            pilot.app.tick()
            await pilot.pause(0)
            seen.update((ui.view, type(pilot.app.dialog).__name__))
        assert pilot.app.is_running

    drive(ui, script)
    assert seen >= {*ui.views, "Form", "Menu", "Pager", "Detail"} and not server.failure


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.lists(st.integers(1, 30), min_size=3, max_size=3), min_size=1),
    st.integers(0, 60),
)
def test_rows_are_all_given_out_and_none_lies_idle_while_a_pane_needs_it(wants, height):
    needs = [RowDemand(*sorted(want)) for want in wants]
    heights = share_rows(needs, height)
    lacks = [need.most + 2 - own for need, own in zip(needs, heights, strict=False)]
    assert sum(heights) == height and (min(lacks) >= 0 or max(lacks) <= 0)
