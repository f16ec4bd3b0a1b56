"""The People view: which tenants it blames for others' waits, and what its keys do."""

import re

import pytest
from fakes.fake_server import FakeServer
from helpers import events_of, submit, until
from screens import pane_lines, run_console, wait_for

from iq_console.screen.panes import tenant_shares
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from iq_console.server import operator_command_types as cmd
from scheduler.core import events as ev

ENDLESS = (4000, {"ignore_eos": True})


def red_names(server):
    def is_red(line):
        return any("red" in span.style and span.end > span.start for span in line.spans)

    lines = tenant_shares.draw_table(server.ui, 78, 20).lines
    return {line.plain.split()[0] for line in lines if is_red(line)}


@pytest.mark.parametrize(
    ("running_and_waiting", "red"),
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
def test_a_tenant_is_red_while_others_wait_for_its_slots(running_and_waiting, red):
    server = FakeServer()
    earlier = []
    for tenant in (*running_and_waiting, "dee"):
        earlier += server.add_requests(tenant, running=1)
    server.pass_time(5)
    server.finish(earlier)
    for tenant, (running, waiting) in running_and_waiting.items():
        server.add_requests(tenant, running, waiting)
    server.publish(ev.HttpRequestRefused, request_id="", status=429, code="", tenant="dee")
    server.pass_time(20)
    assert red_names(server) == red


def test_nobody_is_red_for_the_wait_of_a_tenant_that_is_held_or_over_its_share():
    server = FakeServer()
    flood = server.add_requests("bob", running=4)
    server.pass_time(60)
    server.finish(flood)
    server.add_requests("bob", waiting=9, reason="share")
    server.add_requests("ann", running=4)
    server.add_requests("cy", waiting=1)
    server.pass_time(5)
    assert red_names(server) == {"ann"}
    server.publish(ev.Controls, policy="boost", dial=1.0, held_tenants=("cy",))
    assert red_names(server) == set()


@pytest.mark.terminal
def test_rows_stay_in_place_while_one_is_selected_and_a_hold_names_its_tenant():
    server = FakeServer()
    server.ui.view = "people"
    for tenant, waiting in (("bob", 3), ("ann", 2), ("cy", 1)):
        server.add_requests(tenant, waiting=waiting)

    def names(app):
        app.repaint()
        return [line.split()[0] for line in pane_lines(app, "People")[1:]]

    async def script(pilot):
        await wait_for(pilot, "cy")
        await pilot.press("down")
        server.add_requests("cy", waiting=9)
        server.add_requests("new", waiting=20)
        assert names(pilot.app) == ["bob", "ann", "cy", "new"]
        await pilot.press("down", "h")
        await wait_for(pilot, "Hold ann? It has 0 running and 2 waiting.")
        await pilot.press("h", "enter")
        assert not server.commands
        await pilot.press("h", "y", "/", *"bob", "enter", "h")
        await wait_for(pilot, "Select a tenant first")
        await pilot.press("escape")
        assert names(pilot.app) == ["new", "cy", "bob", "ann"]

    run_console(server.ui, script, (80, 24))
    assert server.commands == [cmd.HoldTenant("ann", True)]


@pytest.mark.terminal
def test_opening_a_tenant_shows_its_requests_and_not_those_of_a_similar_name():
    server = FakeServer()
    ui = server.ui
    ui.view = "people"
    anns = server.add_requests("ann", waiting=3) + server.add_requests("ann/zoë", waiting=1)
    server.add_requests("joanna", running=1, waiting=1)
    server.add_requests("bob", waiting=1, text="Plan the annual party.")

    async def script(pilot):
        await wait_for(pilot, "joanna")
        await pilot.press("down", "enter")
        await wait_for(pilot, "Queue 4 of 6")
        await wait_for(pilot, "Nothing that matches is running.")

    run_console(ui, script, (80, 24))
    assert [record.arrival.id for record in ui.filter_requests(ui.dashboard.queue())] == anns
    assert [tenant.name for tenant in tenant_shares.listed_tenants(ui)] == ["ann", "ann/zoë"]


@pytest.mark.terminal
def test_the_operator_finds_holds_releases_and_cancels_a_tenant_that_floods(keyed):
    server, *_ = keyed([("ann", "--weight", 3), ("bob", "--concurrency", 50)], slots=1)

    async def script(pilot):
        submit(server.service, "Hi", 2, tenant="ann").wait()
        first = submit(server.service, "Go.", *ENDLESS, tenant="bob")
        until(lambda: first.text)
        flood = [submit(server.service, "Go.", *ENDLESS, tenant="bob") for _ in range(5)]
        await pilot.press("tab")
        await wait_for(pilot, "6/50 at once")
        bob, ann = pane_lines(pilot.app, "People")[1:]
        assert re.match(r"bob +1 +5 +\d+% +25%", bob) and re.match(r"ann .* 75%", ann)
        await pilot.press("down", "h")
        await wait_for(pilot, "Hold bob? It has 1 running and 5 waiting.")
        await pilot.press("y")
        await wait_for(pilot, "HELD: bob")
        server.service.cancel(first.id, "client")
        assert submit(server.service, "Hi", 2, tenant="ann").wait().outcome == "completed"
        await wait_for(pilot, "5 waiting (bob, held), 0 of 1 slots busy")
        assert not any(request.text for request in flood)
        await pilot.press("h")
        await wait_for(pilot, lambda: any(request.text for request in flood))
        await pilot.press("x", "enter", "x")
        await wait_for(pilot, "That is 5 now")
        await pilot.press("y")
        assert {request.wait().reason for request in flood} == {"operator"}

    run_console(UiState("attached", LiveSource(server)), script, (80, 24))
    marks = [mark.text for mark in events_of(server.service, ev.Mark)]
    assert marks == ["bob held", "bob released", "cancel all of bob"]
