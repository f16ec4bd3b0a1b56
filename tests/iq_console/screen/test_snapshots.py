"""Compares every view with a saved copy of its text. IQ_UPDATE_SNAPSHOTS=1 rewrites the copies."""

import os
import time
from pathlib import Path

import pytest
from screens import (
    FULL_CACHE_RECORDING,
    paused_replay,
    run_console,
    screen_text,
    wait_for,
    what_if_of,
)

SNAPSHOTS = Path(__file__).parent / "snapshots"
# The screen is saved after each of these runs of keys.
TOUR = (
    ["down"],
    ["enter"],
    ["escape", "tab", "down"],
    ["tab", "i", "left"],
    ["tab", "1"],
    ["tab"],
    ["tab", "right", "right", *"eeeee"],
    ["tab"],
    ["tab"],
)


@pytest.fixture(scope="module")
def what_if():
    return what_if_of(paused_replay(FULL_CACHE_RECORDING, 0.6))


@pytest.mark.slow
@pytest.mark.terminal
@pytest.mark.parametrize(("width", "height"), [(80, 24), (140, 40)])
def test_every_view_looks_as_saved(width, height, what_if, monkeypatch):
    monkeypatch.setattr("time.localtime", time.gmtime)
    ui = paused_replay(FULL_CACHE_RECORDING, 0.6)
    screens = []

    async def script(pilot):
        pilot.app.what_if_runner.result = what_if
        await wait_for(pilot, lambda: ui.what_if)
        for keys in TOUR:
            await pilot.press(*keys)
            await pilot.pause()
            screens.append(f"keys: {' '.join(keys)}\n{screen_text(pilot.app)}\n")

    run_console(ui, script, (width, height))
    path = SNAPSHOTS / f"{width}x{height}.txt"
    if os.environ.get("IQ_UPDATE_SNAPSHOTS"):
        path.write_text("\n".join(screens))
    assert "\n".join(screens) == path.read_text()
