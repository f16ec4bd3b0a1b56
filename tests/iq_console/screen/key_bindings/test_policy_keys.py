"""A policy that is added as the docs describe gets a key in the console.

The table of keys is built on import, so this is tested in a process of its own.
"""

import subprocess
import sys

import pytest

WITH_A_SEVENTH = """
import asyncio, sys
from pathlib import Path
from scheduler.policies import LIVE, Fifo
LIVE["seventh"] = type("Seventh", (Fifo,), {"name": "seventh"})()

from iq_console.screen.app import ConsoleApp
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.screen.state.event_sources import LiveSource
from iq_console.server.lifecycle import Server
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import EngineOptions

mock = EngineOptions(model="mock")
server = Server(ServerOptions(state_dir=Path(sys.argv[1]), engine=mock, predictor="prompt-length"))
server.start()

async def main():
    app = ConsoleApp(UiState("owner", LiveSource(server)))
    async with app.run_test(size=(140, 40)) as pilot:
        await pilot.press("b", "7")
        while app.ui.dashboard.request_log.controls.policy != "seventh":
            await pilot.pause(0.05)
        for _ in VIEWS:
            await pilot.press("tab")
        app.repaint()
        print(*(strip.text for strip in app.screen._compositor.render_strips()))

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.terminal
def test_a_seventh_policy_gets_a_key(tmp_path):
    command = [sys.executable, "-c", WITH_A_SEVENTH, tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert "policy seventh" in ran.stdout and "1-7 policy" in ran.stdout, ran.stderr
