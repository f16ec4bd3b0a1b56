"""Helpers that drive the console through Textual's pilot, and read what it shows."""

import asyncio
from pathlib import Path

from textual import events

from iq_console.screen.app import ConsoleApp
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import UiState

# These are frozen copies of two demos, for the tests that depend on exact ids and times. The
# bundled recordings themselves can then be made again without changing those tests.
_FROZEN = Path(__file__).parents[1] / "iq_console/screen/recordings"
BURST_RECORDING = _FROZEN / "blocked-fifo.jsonl"
FULL_CACHE_RECORDING = _FROZEN / "full-pool.jsonl"


def run_console(ui, script, size=(140, 40), what_if=False, ascii=False):
    """Open the console, await `script(pilot)`, and return the app once it has closed.

    The what-if takes a process of its own, so it runs only for the tests that ask for it.
    """

    async def run():
        app = ConsoleApp(ui, ascii)
        if not what_if:
            app.what_if_runner.update = lambda *_: None
        async with app.run_test(size=size) as pilot:
            await pilot.pause()
            await script(pilot)
        return app

    return asyncio.run(run())


def paused_replay(path, fraction):
    """Return the state of a console that is paused at a fraction of a recording's length."""
    replay = ReplaySource(path)
    replay.playing = False
    end_s = replay.recording.end_s
    replay.seek(min(end_s, round(fraction * end_s + 0.4)))
    return UiState("replay", replay=replay)


def what_if_of(ui):
    """Return the what-if that a console computes for a paused replay, for tests to share."""

    async def script(pilot):
        await wait_for(pilot, lambda: ui.what_if)

    run_console(ui, script, (80, 24), what_if=True)
    return ui.what_if


def screen_text(app):
    return "\n".join(strip.text.rstrip() for strip in app.screen._compositor.render_strips())


def pane_lines(app, title):
    """Return the text of the one pane whose title starts with `title`."""
    contents = (canvas.pane_content for canvas in app.query("Canvas"))
    (content,) = (content for content in contents if content.title.startswith(title))
    return [line.plain for line in content.lines]


async def wait_for(pilot, expected):
    """Wait until a text is on the screen, or until a function returns something true."""
    pause_s = 0.03
    for _ in range(400):
        pilot.app.tick()
        await pilot.pause()
        if expected in screen_text(pilot.app) if isinstance(expected, str) else expected():
            return
        # Each look repaints the screen, which takes CPU time from the server being awaited.
        await asyncio.sleep(pause_s)
        pause_s = min(0.15, 1.5 * pause_s)
    raise AssertionError(f"never saw {expected}:\n{screen_text(pilot.app)}")


def send_keys_at_once(app, keys):
    """Queue keys as a single write to the terminal would, all before any is drawn."""
    for key in keys:
        app.post_message(events.Key(key, key if len(key) == 1 else None))
