"""The Models view, through Textual's pilot."""

import re
import threading

from helpers import CHAT, LONG, SHORT, http, live, until
from screens import drive, pane, shown

from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from iq_console.server.commands import CancelTenant


def test_the_operator_sees_who_waits_for_a_model_and_loads_unloads_and_pins(servers):
    settings = {"max_loaded": 1, "policy": "fifo"}
    server = servers(models=("chat=mock", "small=mock"), settings=settings)

    def ask(model, body):
        options = {"json": body | {"model": model}}
        threading.Thread(target=http, args=(server, "POST", CHAT), kwargs=options).start()

    def row(app, name):
        return next(line for line in pane(app, "Models") if line.startswith(name))

    async def script(pilot):
        app = pilot.app
        await shown(pilot, "chat ●  small ○")
        ask("chat", LONG)
        until(lambda: any(record.first_token_s for record in live(server)))
        ask("small", SHORT)
        await shown(pilot, "1 waiting (for small, not loaded)")
        assert re.search("local +small .* model not loaded", pane(app, "Queue")[1])
        await pilot.press("shift+tab", "shift+tab")
        await shown(pilot, "Models: 1 loaded of at most 1")
        assert row(app, "small").split()[-4:-2] == ["-", "1"]
        server.send(CancelTenant("local"))
        await shown(pilot, "Idle")
        await pilot.press("down", "down", "l")
        await shown(pilot, "Load small? It needs room from chat.")
        await pilot.press("y")
        await shown(pilot, lambda: "● loaded" in row(app, "small"))
        await pilot.press("p")
        await shown(pilot, "Pin small?")
        await pilot.press("y")
        await shown(pilot, lambda: "● pinned" in row(app, "small"))
        await pilot.press("u")
        await shown(pilot, "Unload small, once it is idle?")
        await pilot.press("y")
        await shown(pilot, "small unloaded (operator)")

    drive(UiState("attached", LiveSource(server)), script, size=(80, 24))
