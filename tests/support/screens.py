"""The console, through Textual's pilot."""

import asyncio

from textual import events

from iq_console.screen.app import ConsoleApp
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import UiState


def screen(app):
    return "\n".join(strip.text.rstrip() for strip in app.screen._compositor.render_strips())


async def shown(pilot, condition):
    """Waits for a text on the screen, or for a condition."""
    for _ in range(1200):
        pilot.app.tick()
        await pilot.pause()
        if condition in screen(pilot.app) if isinstance(condition, str) else condition():
            return
        await asyncio.sleep(0.03)
    raise AssertionError(f"never saw {condition}:\n{screen(pilot.app)}")


def run_of_keys(app, keys):
    """As they come in one write: all are there before any is drawn."""
    for key in keys:
        app.post_message(events.Key(key, key if len(key) == 1 else None))


def drive(ui, script, size=(140, 40), **options):
    async def run():
        app = ConsoleApp(ui, **options)
        async with app.run_test(size=size) as pilot:
            await pilot.pause()
            await script(pilot)
        return app

    return asyncio.run(run())


def paused(path, share):
    player = ReplaySource(path)
    player.playing = False
    player.seek(min(player.recording.end_s, round(share * player.recording.end_s + 0.4)))
    return UiState("replay", player=player)


def pane(app, title):
    """The lines of the one whose title starts so."""
    (found,) = (c.picture for c in app.query("Canvas") if c.picture.title.startswith(title))
    return [line.plain for line in found.lines]
