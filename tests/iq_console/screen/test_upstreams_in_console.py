"""The console shows what upstreams tell and nothing else, and sends its own requests to them."""

import pytest
from helpers import FORMATS, cli, live, until
from screens import pane_lines, paused_replay, run_console, screen_text, wait_for

from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.server.operator_command_types import Burst, TypePrompt

pytestmark = [pytest.mark.terminal, pytest.mark.usefixtures("no_predictor")]
# A real llama-server has the model "smol". A stand-in for vLLM has "tiny", and is down at the end.
RECORDING = FORMATS / "recording-1-upstreams.jsonl"


def test_a_burst_waits_for_an_upstream_that_is_down_and_then_fills_its_slots(servers, stand_ins):
    upstream = stand_ins("SGLang", slots=2)
    server = servers(model=None, slots=2, upstream_urls=(upstream.url,))
    log = server.service.bus.request_log
    upstream.stop()
    server.send(Burst(size=3))
    until(lambda: log.all_replicas_down and len(live(server)) == 3)
    ui = UiState("attached", LiveSource(server), view="replicas")

    async def script(pilot):
        await wait_for(pilot, "3 waiting, and no upstream is up")
        text = screen_text(pilot.app)
        assert "connection refused" in text and "! down" in text and "d drain" not in text
        assert set(ui.dashboard.wait_reasons().values()) == {"down"}
        upstream.pause(after_steps=1)
        upstream.start()
        await wait_for(pilot, "1 waiting (injected), 2 of 2 slots busy")
        assert "SGLang  2 slots (--slots)" in screen_text(pilot.app)

    run_console(ui, script, (80, 24))
    upstream.resume()
    server.send(TypePrompt("Please say 3"))
    until(lambda: log.totals["completed"] == 4)
    ui.live.advance()
    (typed,) = (one for one in ui.dashboard.all_requests() if one.arrival.origin == "typed")
    assert (typed.answer, typed.generated) == (" w0 w1 w2", 3)


def test_a_recording_with_upstreams_replays_and_is_reported_without_invented_figures():
    ui = paused_replay(RECORDING, 1.0)
    screens = {}

    async def script(pilot):
        for view in VIEWS:
            screens[view] = screen_text(pilot.app)
            if view == "replicas":
                rows = [line.split()[2:4] for line in pane_lines(pilot.app, "Replicas")[1:]]
                assert sorted(rows) == [["down", "vLLM"], ["serving", "llama-server"]]
            await pilot.press("tab")

    run_console(ui, script, (100, 24))
    header = "".join(screens["live"].splitlines()[:3])
    assert "1 of 2 upstreams" in header and "KV" not in header and "cached ~" in header
    assert "KV cache now not reported" in screens["capacity"]
    assert "host" not in screens["cache"].replace("KV  host", "")
    assert screens["replicas"].count("one cache for all tenants") == 1
    assert "● upstream" in screens["models"] and "! down" in screens["models"]
    report = cli("report", RECORDING).out
    assert "2 slots" in report and "KV cache" not in report and "model loads" not in report
