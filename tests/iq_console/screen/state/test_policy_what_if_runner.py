"""When the what-if is simulated, and what it shows in the first seconds of a burst."""

import os
import signal

import pytest
from helpers import live, totals
from screens import BURST_RECORDING, paused_replay, run_console, wait_for

from iq_console.screen.panes import policy_comparison
from iq_console.screen.queue_summary_line import summary_line
from iq_console.screen.state import policy_what_if_runner
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from workloads.simulate.policy_what_if import simulate_what_if


@pytest.fixture
def ui():
    """A console paused just before a real burst of 18 requests."""
    return paused_replay(BURST_RECORDING, 0)


@pytest.fixture
def windows_after(ui, monkeypatch):
    """A function that plays to some seconds after the burst, and returns all windows sent so far.

    The runner is in its low-CPU mode, and its helper process is a fake that simulates nothing.
    """
    windows = []

    class FakeHelperProcess:
        def __init__(self, module):
            self.send = windows.append

        def receive(self, most, timeout_s):
            return [(None, 1.0)]

    monkeypatch.setattr(policy_what_if_runner, "HelperProcess", FakeHelperProcess)
    runner = policy_what_if_runner.WhatIfRunner()

    def play(seconds):
        ui.replay.play_to(ui.replay.recording.first_arrival_s + seconds)
        for _ in range(2):  # One update sends a window, and the next collects its result.
            runner.update(ui.dashboard, low_cpu=True)
        return windows

    return play


def test_a_bursts_gain_shows_before_any_of_its_requests_has_ended(ui, windows_after):
    ui.what_if = result = simulate_what_if(windows_after(3)[-1])
    assert result.real.unfinished == result.requests == 18
    for figures in result.policies.values():
        assert figures.timelines.keys() == result.real.timelines.keys() and not figures.unfinished
    assert result.wait_change("boost") < -0.4 and abs(result.simulation_error) < 0.1
    assert "quicker (SIMULATED)" in summary_line(ui, 160)
    for width, height in ((38, 3), (78, 9)):
        content = policy_comparison.draw_summary(ui, width, height)
        (fifo,) = (line.plain for line in content.lines if line.plain.startswith("1 fifo"))
        (boost,) = (line.plain for line in content.lines if line.plain.startswith("5 boost"))
        assert fifo.count("█") > 1.5 * boost.count("█") > 0 and "%" in boost
    assert "18 lengths are predictions" in content.footnote
    # The real run has not reached its end, so its figures would look better than any policy's.
    assert not any("REAL" in line.plain for line in policy_comparison.draw_table(ui, 78, 9).lines)


def test_the_start_and_the_end_of_a_burst_are_simulated_without_a_rest(windows_after):
    assert len(windows_after(0.01)) == 1
    assert [len(window.records) for window in windows_after(3)][1:] == [18]
    assert len(windows_after(6)) == 2
    assert all(record.end for record in windows_after(60)[2].records)


def test_a_burst_is_simulated_again_at_doubling_intervals(windows_after):
    first = len(windows_after(3))
    assert [len(windows_after(seconds)) - first for seconds in (7, 8.5, 15, 19)] == [0, 1, 1, 2]
    # The burst's end is simulated too, though few were waiting at the last of those intervals.
    assert all(record.end for record in windows_after(60)[-1].records)


def test_the_head_of_a_large_burst_is_simulated_first_and_then_all(windows_after, monkeypatch):
    monkeypatch.setattr(policy_what_if_runner, "_PREVIEW_REQUESTS", 4)
    windows_after(3)
    preview, whole = windows_after(3)
    assert 4 < len(preview.records) <= 9 and len(whole.records) == 18
    assert len(windows_after(4)) == 2


def test_a_simulation_waits_for_a_bursts_predictions(windows_after):
    assert not windows_after(-0.4) and not windows_after(0.01)
    (window,) = windows_after(3)
    assert all(record.prediction.by != "prior" for record in window.records)


@pytest.mark.terminal
@pytest.mark.usefixtures("small_what_if")
def test_a_helper_process_that_dies_is_reported_and_restarted(servers, monkeypatch):
    monkeypatch.setattr(policy_what_if_runner, "_RESTART_DELAY_S", 0.5)
    server = servers()

    async def script(pilot):
        await pilot.press("b")
        await wait_for(pilot, "◀ live")
        os.kill(pilot.app.what_if_runner._process.pid, signal.SIGKILL)
        await pilot.press("b")
        await wait_for(pilot, "restarting")
        await wait_for(pilot, "◀ live")
        assert live(server) or totals(server)["completed"] == 48

    run_console(UiState("owner", LiveSource(server)), script, what_if=True)
