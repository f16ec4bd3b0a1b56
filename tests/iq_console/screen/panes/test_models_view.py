"""The Models view, on a server whose two models do not fit in memory together."""

import re
import threading

import pytest
from helpers import CHAT, LONG, SHORT, http, live, until
from screens import pane_lines, run_console, wait_for

from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from iq_console.server.operator_command_types import CancelTenant


@pytest.mark.terminal
def test_the_operator_sees_who_waits_for_a_model_and_loads_unloads_and_pins(servers):
    settings = {"max_loaded": 1, "policy": "fifo"}
    server = servers(models=("chat=mock", "small=mock"), settings=settings)

    def ask(model, body):
        options = {"json": body | {"model": model}}
        threading.Thread(target=http, args=(server, "POST", CHAT), kwargs=options).start()

    def row(app, name):
        return next(line for line in pane_lines(app, "Models") if line.startswith(name))

    async def script(pilot):
        app = pilot.app
        await wait_for(pilot, "chat ●  small ○")
        ask("chat", LONG)
        until(lambda: any(record.first_token_s for record in live(server)))
        ask("small", SHORT)
        await wait_for(pilot, "1 waiting (for small, not loaded)")
        assert re.search("local +small .* model not loaded", pane_lines(app, "Queue")[1])
        await pilot.press("shift+tab", "shift+tab")
        await wait_for(pilot, "Models: 1 loaded of at most 1")
        assert row(app, "small").split()[-4:-2] == ["-", "1"]
        server.send(CancelTenant("local"))
        await wait_for(pilot, "Idle")
        await pilot.press("down", "down", "l")
        await wait_for(pilot, "Load small? It needs memory from chat.")
        await pilot.press("y")
        await wait_for(pilot, lambda: "● loaded" in row(app, "small"))
        await pilot.press("p")
        await wait_for(pilot, "Pin small?")
        await pilot.press("y")
        await wait_for(pilot, lambda: "● pinned" in row(app, "small"))
        await pilot.press("u")
        await wait_for(pilot, "Unload small, once it is idle?")
        await pilot.press("y")
        await wait_for(pilot, "small unloaded (operator)")

    run_console(UiState("attached", LiveSource(server)), script, size=(80, 24))
