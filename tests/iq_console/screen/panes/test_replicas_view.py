"""The Replicas view and its keys. The replicas are threads here, so no test needs Ray."""

import threading

import pytest
from fakes.pickled_replicas import PickledCluster
from helpers import CHAT, LONG, SHORT, cli, events_of, http, live, stop_server, until
from screens import pane_lines, paused_replay, run_console, send_keys_at_once, wait_for

from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.server import parts
from iq_console.server.operator_command_types import CancelTenant
from scheduler.cluster.options import ClusterOptions
from scheduler.core.events import Mark
from scheduler.serving.replicas.supervisor import ReplicaSupervisor

pytestmark = pytest.mark.usefixtures("no_predictor")


@pytest.fixture
def server(servers, monkeypatch):
    def serve(options, model_specs, settings, host_memory, loop, **more):
        return PickledCluster(model_specs[0].engine, settings).serve(options.replicas, **more)

    monkeypatch.setattr(parts, "serve_on_cluster", serve)
    server = servers(slots=1, cluster=ClusterOptions(replicas=2))
    until(lambda: server.service.bus.request_log.serving_replicas == 2)
    return server


def ask_in_background(server, body):
    threading.Thread(target=http, args=(server, "POST", CHAT), kwargs={"json": body}).start()


@pytest.mark.terminal
def test_the_operator_drains_a_replica_starts_it_again_and_adds_another(server):
    def states(app):
        return [line.split()[2] for line in pane_lines(app, "Replicas")[1:]]

    async def script(pilot):
        app = pilot.app
        ask_in_background(server, LONG)
        ask_in_background(server, LONG)
        until(lambda: len([record for record in live(server) if record.first_token_s]) == 2)
        await pilot.press("shift+tab", "shift+tab")
        await wait_for(pilot, "Replicas: 2 of 2 up")
        await pilot.press("down", "d")
        await wait_for(pilot, "Drain replica 1?")
        await pilot.press("y")
        await wait_for(pilot, lambda: states(app) == ["draining", "serving"])
        await pilot.press("down", "d", "y")
        await wait_for(pilot, "No replica but 2 serves")
        server.send(CancelTenant("local"))
        await wait_for(pilot, lambda: states(app) == ["drained", "serving"])
        await pilot.press("up", "s", "n")
        await wait_for(pilot, lambda: states(app) == ["serving"] * 3)

    run_console(UiState("attached", LiveSource(server)), script, size=(80, 24))


@pytest.mark.terminal
def test_a_read_only_screen_shows_the_replicas_and_cannot_touch_them(server):
    ui = UiState("attached", LiveSource(server, hides_text=True), read_only=True)

    async def script(pilot):
        await pilot.press("shift+tab", "shift+tab")
        await wait_for(pilot, "Replicas: 2 of 2 up")
        send_keys_at_once(pilot.app, ["down", "d", "n", "s"])
        await wait_for(pilot, "It takes requests.")

    run_console(ui, script)
    assert set(ui.views) == set(VIEWS) and not events_of(server.service, Mark)


@pytest.mark.slow
def test_with_no_replica_left_status_says_so_and_a_stop_does_not_call_them_drained(
    server, monkeypatch
):
    service = server.service
    monkeypatch.setattr(ReplicaSupervisor, "_launch", lambda *_: None)  # None is started again.
    for remote in list(service.remotes.named.values()):
        remote.lose()
    until(lambda: service.bus.request_log.all_replicas_down)
    ask_in_background(server, SHORT)
    until(lambda: live(server))
    output = cli("status", "--state-dir", server.options.state_dir).out
    assert "1 waiting, and no replica is up" in output and "backlog" not in output
    assert "replicas 1, 2 stopped (its process ended)" in output
    stop_server(server)
    assert {replica.state for replica in service.bus.request_log.replicas.values()} == {"lost"}


@pytest.mark.terminal
def test_a_loss_is_in_the_metrics_explain_the_report_and_the_replay(server):
    service = server.service
    where = ("--state-dir", server.options.state_dir)
    ask_in_background(server, LONG | {"max_tokens": 150})
    (first,) = until(lambda: [r.replicas[0] for r in live(server) if r.generated > 5])
    service.remotes.named[first].lose()
    until(lambda: not live(server) and service.bus.request_log.serving_replicas == 2)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    metrics = http(server, "GET", "/metrics").text
    assert 'inferqueue_replicas{state="serving"} 2.0' in metrics
    assert f'inferqueue_replica_up{{replica="{first}"}} 1.0' in metrics
    assert len(http(server, "GET", "/slots").json()) == 2
    stop_server(server)
    other = {"1": "2", "2": "1"}[first]
    assert cli("explain", 1, *where, "--json").json["replicas"] == [first, other]
    explanation = " ".join(cli("explain", 1, *where).out.split())
    assert f"replica {first}, and then on {other}" in explanation
    (recording,) = (server.options.state_dir / "recordings").iterdir()
    groups = cli("report", recording, "--json").json["replicas"]
    assert other in groups and sum(group["completed"] for group in groups.values()) == 2

    async def script(pilot):
        await pilot.press("shift+tab", "shift+tab")
        await wait_for(pilot, "box-2")

    run_console(paused_replay(recording, 1.0), script)
