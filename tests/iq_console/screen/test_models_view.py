"""The Models view, through Textual's pilot."""

import threading

from helpers import CHAT, LONG, SHORT, http, live, until
from screens import drive, pane, shown

from iq_console.screen.desk import Desk
from iq_console.screen.sources import Live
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
        await shown(pilot, "for small")
        await shown(pilot, "1 waiting (local, for its model)")
        await pilot.press("shift+tab", "shift+tab")
        await shown(pilot, "Models: 1 loaded of at most 1")
        assert row(app, "small").split()[-4:-2] == ["-", "1"]
        server.send(CancelTenant("local"))
        await shown(pilot, "Idle")
        await pilot.press("down", "down", "l")
        await shown(pilot, lambda: "● loaded" in row(app, "small"))
        await pilot.press("p")
        await shown(pilot, lambda: "● pinned" in row(app, "small"))
        await pilot.press("u")
        await shown(pilot, "small unloaded (operator)")

    drive(Desk("attached", Live(server)), script, size=(80, 24))
