"""Checks that the bundled recordings show what their captions say, whenever they are made again."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from screens import pane_lines, paused_replay, run_console, screen_text, wait_for, what_if_of

import recordings
from iq_console.screen.state.ui_state import VIEWS

pytestmark = pytest.mark.terminal


def at_end_of(name):
    return paused_replay(recordings.find(Path(name)), 1.0)


@pytest.fixture(scope="module")
def blocked_fifo_what_if():
    """The what-if at the end of the demo in which the operator switches from FIFO to boost."""
    return what_if_of(at_end_of("blocked-fifo"))


def test_the_what_if_matches_the_run_and_suggests_only_a_clear_gain(blocked_fifo_what_if):
    result = blocked_fifo_what_if
    fifo = result.policies["fifo"]
    boost = result.policies["boost"]
    assert abs(result.simulation_error) < 0.25
    assert boost.mean < 0.6 * fifo.mean
    assert result.suggestion() is None
    under_fifo = replace(result, current_policy="fifo")
    assert under_fifo.suggestion()[1] > 0.4
    inaccurate = replace(under_fifo, real=boost, as_run=fifo)
    assert inaccurate.suggestion() is None


def test_a_new_policy_is_not_charged_for_the_queue_that_it_inherited(blocked_fifo_what_if):
    async def script(pilot):
        pilot.app.what_if_runner.result = blocked_fifo_what_if
        await wait_for(pilot, "FIFO's wait (SIMULATED)")
        assert "boost would save" in screen_text(pilot.app)
        *_, policy_band = pane_lines(pilot.app, "The last")
        assert re.fullmatch(r"policy +fifo─+boost─+", policy_band)

    run_console(at_end_of("blocked-fifo"), script)


def test_a_burst_is_shown_side_by_side_and_ascii_mode_draws_only_ascii(blocked_fifo_what_if):
    ui = at_end_of("blocked-fifo")

    async def script(pilot):
        pilot.app.what_if_runner.result = blocked_fifo_what_if
        await wait_for(pilot, lambda: ui.what_if)
        await pilot.press("tab", "tab", "s")
        await wait_for(pilot, "SIMULATED fifo")
        for _ in VIEWS:
            await pilot.press("tab")
            assert screen_text(pilot.app).isascii()

    run_console(ui, script, ascii=True)


def test_the_cache_view_says_whose_tokens_are_cached_and_why_a_prompt_missed():
    ui = at_end_of("agents")
    ui.view = "cache"

    async def script(pilot):
        await wait_for(pilot, "changed at token")
        for text in ("shared", "from host", "triage", "new"):
            assert text in screen_text(pilot.app)

    run_console(ui, script, (80, 24))
