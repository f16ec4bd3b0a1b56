"""The keys that act on a live server, and the read-only screen on which they do nothing."""

import re

import pytest
from fakes.fake_server import FakeServer
from helpers import LONG, events_of, live, raw_request, submit, totals, user
from screens import pane_lines, run_console, screen_text, send_keys_at_once, wait_for

from iq_console.screen.key_bindings.registry import ACTIONS
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from iq_console.server import operator_command_types as cmd
from scheduler.core.events import Mark

pytestmark = pytest.mark.terminal


def test_keys_and_the_mouse_control_the_server_and_each_action_leaves_a_mark(servers):
    server = servers(slots=1, settings={"policy": "fifo"})
    ui = UiState("owner", LiveSource(server))

    async def script(pilot):
        await wait_for(pilot, "MOCK")
        await pilot.press("h", "B", "x", "enter")
        await wait_for(pilot, "The size is 1 to")
        await pilot.press("backspace", "6", "enter")
        await wait_for(pilot, "Queue 6")
        await pilot.press("n", *"zebra?", "enter")
        await wait_for(pilot, "Queue 7")
        await pilot.press("/", *"ZEB", "enter", "down", "f", "/", "backspace", "enter")
        await wait_for(
            pilot, lambda: ui.dashboard.queue()[0].arrival.id == ui.selected_request == 7
        )
        await pilot.press("enter")
        await wait_for(pilot, "the operator is holding it")
        await pilot.press("x")
        await wait_for(pilot, "Cancel #7 (typed)? It is waiting")
        await pilot.press("y")
        await wait_for(pilot, "1 canc")
        await pilot.click(offset=(9, 8))
        await wait_for(pilot, lambda: ui.selected_request == 2)
        await pilot.press("a", "]", "t")
        await wait_for(pilot, "HELD  injecting")
        await pilot.press("+", "ctrl+p", *"switch to mc-sf")
        await wait_for(pilot, "Switch to mc-sf")
        await pilot.press("enter")
        await wait_for(pilot, "policy mc-sf")
        assert ui.selected_request == 2

        # In a replay, serving goes on, and the same keys no longer reach the server.
        await pilot.press("h", "r", "1")
        await wait_for(pilot, "REPLAY")
        offered_before = totals(server)["offered"]
        await pilot.press("b", "2")
        await wait_for(pilot, lambda: totals(server)["completed"])
        assert ui.compared_policy == "sejf"
        assert totals(server)["offered"] < offered_before + cmd.BURST_SIZE
        await pilot.press("q")
        await wait_for(pilot, "MOCK")
        await pilot.press("q", "d")

    assert run_console(ui, script).return_value == "detach"
    kinds = " ".join(mark.kind for mark in events_of(server.service, Mark))
    assert kinds == "hold burst prompt front cancel burst dial traffic traffic policy hold"


def test_an_action_reaches_the_request_that_it_names_while_the_queue_moves():
    server = FakeServer()
    first, second, third = server.add_requests("ann", waiting=3, origin="api")

    async def script(pilot):
        await wait_for(pilot, "Queue 3")
        await pilot.press("down", "down")
        server.finish([first])
        await pilot.press("f")
        await wait_for(pilot, f"Moving #{second} (ann) to the front.")
        await pilot.press("h")
        await wait_for(pilot, "Hold everyone?")
        await pilot.press("n", "x")
        await wait_for(pilot, f"Cancel #{second} (ann)?")
        server.finish([second])
        await pilot.press("y", "x")
        await wait_for(pilot, f"#{second} (ann) has already ended.")
        await pilot.press("down")
        assert server.ui.selected_request == third

    run_console(server.ui, script, (80, 24))
    assert server.commands == [cmd.MoveToFront(second), cmd.Cancel(second)]


def test_tables_sort_both_ways(servers):
    server = servers(slots=1, settings={"policy": "fifo"})
    for tenant in ("zed", "mia", "zoe", "abe"):
        submit(server.service, "Go.", 4000, {"ignore_eos": True}, tenant=tenant)

    async def script(pilot):
        for keys, order in (("", "mia zoe abe"), ("ss", "abe mia zoe"), ("S", "zoe mia abe")):
            await pilot.press(*keys)
            await wait_for(pilot, "Queue 3")
            queue = "\n".join(pane_lines(pilot.app, "Queue"))
            assert re.findall(r"#\d +(\w+)", queue) == order.split()
        assert "by tenant, reversed" in screen_text(pilot.app)

    run_console(UiState("owner", LiveSource(server)), script)


def test_injecting_traffic_asks_first_while_clients_are_being_served(servers):
    server = servers()

    async def script(pilot):
        await wait_for(pilot, "1 of 4 slots busy")
        for keys in (["b"], ["t"], ["+"], ["a"], ["B", "enter"]):
            await pilot.press(*keys)
            await wait_for(pilot, "Clients are being served")
            await pilot.press("enter")
        await pilot.press("b", "y")
        await wait_for(pilot, lambda: totals(server)["offered"] == 25)

    with raw_request(server, LONG):
        run_console(UiState("owner", LiveSource(server)), script)
    assert [mark.kind for mark in events_of(server.service, Mark)] == ["burst"]


def test_a_read_only_screen_changes_nothing_and_shows_no_text(servers):
    server = servers(slots=1, max_output_tokens=16000)
    ui = UiState("attached", LiveSource(server, hides_text=True), read_only=True)
    every_key = {key.name for action in ACTIONS for key in action.keys} - {"q"}

    async def script(pilot):
        await wait_for(pilot, lambda: live(server) and live(server)[0].answer)
        await wait_for(pilot, "read-only")
        for view in ui.views:
            for key in sorted(every_key):
                ui.view = view
                ui.filter = ""
                send_keys_at_once(pilot.app, ["down", key, "y", "enter", "escape"])
                await pilot.pause(0)
        ui.view = "live"
        await pilot.press("down", "enter")
        await wait_for(pilot, "Request #1")
        (record,) = ui.dashboard.request_log.live.values()
        assert "zebra" not in screen_text(pilot.app) and not record.answer
        assert ui.replay is None

    body = LONG | {"messages": user("zebra"), "stream": True, "max_tokens": 16000}
    with raw_request(server, body):
        run_console(ui, script)
    assert not events_of(server.service, Mark)
