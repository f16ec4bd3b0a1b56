"""The what-if in the first seconds of a burst, when no answer's length is known yet."""

from pathlib import Path

import pytest
from screens import paused

import recordings
from iq_console.screen.panes import policy_comparison
from iq_console.screen.state import what_if_runner
from iq_console.screen.summary_line import summary_line
from scheduler.core import events as ev
from scheduler.core.length_distribution import LengthDistribution
from workloads.simulate import what_if


class InProcess:
    """Stands in for the analyst's process. It keeps each window, and simulates none."""

    def __init__(self, module):
        self.windows = []

    def send(self, window):
        self.windows.append(window)

    def receive(self, most, timeout_s):
        return [(None, 1.0)]


@pytest.fixture
def watched(monkeypatch):
    """A replay of a real burst, an analyst, and a function that moves both to a time."""
    monkeypatch.setattr(what_if_runner, "HelperProcess", InProcess)
    ui = paused(recordings.find(Path("blocked-fifo")), 0)
    own = what_if_runner.WhatIfRunner()

    def play(after_s):
        ui.player._play_to(ui.player.recording.first_arrival_s + after_s)
        for _ in range(2):
            own.update(ui.dashboard, frugal=True)
        return own._sidecar.windows

    return ui, play


def test_a_bursts_gain_shows_before_any_of_it_has_ended(watched):
    ui, play = watched
    ui.what_if = result = what_if.simulate_what_if(play(3)[-1])
    assert result.real.unfinished == result.requests == 18
    for figures in result.policies.values():
        assert figures.timelines.keys() == result.real.timelines.keys() and not figures.unfinished
    assert result.wait_change("boost") < -0.4 and abs(result.simulation_error) < 0.1
    assert "quicker (SIMULATED)" in summary_line(ui, 160)
    for width, height in ((38, 3), (78, 9)):
        picture = policy_comparison.what_if(ui, width, height)
        fifo, boost = (
            next(line.plain for line in picture.lines if line.plain.startswith(name))
            for name in ("1 fifo", "5 boost")
        )
        assert fifo.count("█") > 1.5 * boost.count("█") > 0 and "%" in boost
    assert "18 lengths are predictions" in picture.footnote
    # The real run has not reached its end, so its figures would look better than any policy's.
    assert not any("REAL" in line.plain for line in policy_comparison.outcomes(ui, 78, 9).lines)


def test_the_start_and_the_end_of_a_burst_are_simulated_at_once_on_a_resting_screen(watched):
    _, play = watched
    assert len(play(0.01)) == 1
    assert [len(window.records) for window in play(3)][1:] == [18]
    assert len(play(6)) == 2
    assert all(record.end for record in play(60)[2].records)


def test_a_burst_is_simulated_again_at_doubling_intervals_on_a_resting_screen(watched):
    _, play = watched
    first = len(play(3))
    assert [len(play(t)) - first for t in (7, 8.5, 15, 19)] == [0, 1, 1, 2]


def test_the_head_of_a_large_burst_is_simulated_first_and_then_all_of_it(watched, monkeypatch):
    monkeypatch.setattr(what_if_runner, "_PREVIEW", 4)
    _, play = watched
    play(3)
    preview, whole = play(3)
    assert 4 < len(preview.records) <= 9 and len(whole.records) == 18
    assert len(play(4)) == 2


def test_a_simulation_waits_for_a_bursts_predictions(watched):
    _, play = watched
    assert not play(-0.4) and not play(0.01)
    (window,) = play(3)
    assert all(record.prediction.by != "prior" for record in window.records)


def test_an_unfinished_answer_is_not_taken_to_be_as_long_as_predicted():
    lengths = LengthDistribution.with_median(200)
    drawn = []
    for id in range(200):
        arrival = ev.Arrived(t=0.0, id=id, prompt_tokens=9, max_tokens=9999)
        record = ev.RequestRecord(arrival, [(0.0, "decode")], "fifo", generated=50)
        own = what_if._answer_tokens(record, lengths, 4)
        assert own == what_if._answer_tokens(record, lengths, 4) and min(own) > 50
        drawn.append(own[0])
    low, _, high = lengths.interval(50)
    assert 0.7 < sum(low <= tokens <= high for tokens in drawn) / len(drawn) < 0.9
