"""The keys that open a recording and control its playback."""

import pytest
from helpers import FORMATS
from screens import BURST_RECORDING, paused_replay, run_console, wait_for
from textual.events import Paste

from iq_console.screen.state.ui_state import UiState

pytestmark = pytest.mark.terminal


def test_a_replay_jumps_steps_changes_speed_and_seeks():
    ui = paused_replay(BURST_RECORDING, 0)
    replay = ui.replay

    async def script(pilot):
        await pilot.press("]", "]")
        assert replay.dashboard.now == sorted({mark.t for mark in replay.recording.marks})[1]
        before_s = replay.dashboard.request_log.now
        await pilot.press(".")
        assert replay.dashboard.request_log.now > before_s
        await pilot.press(*"+++++++++")
        assert replay.speed == 32
        await pilot.press("space")
        await wait_for(pilot, "ended")
        await pilot.press("space", "space", *"---------")
        assert replay.speed == 0.25 and not replay.playing

        targets = pilot.app.query_one("#header").pane_content.click_targets
        (bar,) = (target for target in targets if target.kind == "seek_bar")
        await pilot.click("#header", offset=((bar.left + bar.right) // 2, bar.y))
        middle_s = pytest.approx(replay.recording.end_s / 2, rel=0.1)
        await wait_for(pilot, lambda: replay.dashboard.now == middle_s)

    run_console(ui, script)


def test_replay_without_a_file_offers_the_bundled_recordings_and_takes_a_path():
    async def script(pilot):
        await wait_for(pilot, "blocks FIFO")
        await pilot.press("5", *"nowhere", "enter")
        await wait_for(pilot, "No such file")
        await pilot.press("ctrl+u")
        pilot.app.post_message(Paste(str(FORMATS / "recording-1.jsonl")))
        await pilot.press("enter")
        await wait_for(pilot, "REPLAY")

    run_console(UiState("replay"), script)
