"""The app, through Textual's pilot. IQ_UPDATE_SNAPSHOTS=1 rewrites the snapshots."""

import asyncio
import os
import signal
import time
from pathlib import Path

import pytest
from helpers import FORMATS, live, submit, totals
from screens import drive, paused, screen, shown
from textual.events import Paste

import recordings
from iq_console.screen.help_text import help_lines
from iq_console.screen.keys import registry
from iq_console.screen.state.event_sources import LiveSource, ReplaySource
from iq_console.screen.state.ui_state import VIEWS, UiState
from scheduler.core.events import Mark

pytestmark = pytest.mark.terminal

SNAPSHOTS = Path(__file__).parent / "snapshots"
STORY, _, POOL, AGENTS = recordings.bundled()
NASTY = "[/INST] [bold]x\x1b[31m\x1b]0;title\x07 日本語😀\u202e\0"


def test_a_burst_streams_real_tokens_and_a_policy_key_reorders_the_queue(servers, gguf):
    server = servers(model=str(gguf), slots=2, settings={"policy": "fifo"})
    ui = UiState("owner", LiveSource(server))

    def order():
        return [record.arrival.id for record in ui.dashboard.queue()]

    async def script(pilot):
        await shown(pilot, "sends a burst")
        assert all(text in screen(pilot.app) for text in ("REAL", "CPU  0/31 layers on GPU"))
        await pilot.press("b")
        await shown(
            pilot,
            lambda: any(
                len(r.answer) > 12 and r.answer[-12:].strip() in screen(pilot.app)
                for r in ui.dashboard.running()
            ),
        )
        await shown(
            pilot, lambda: all(record.prediction.by != "prior" for record in ui.dashboard.queue())
        )
        assert len(order()) > 10 and order() == sorted(order())
        await pilot.press("2")
        await shown(pilot, lambda: order() != sorted(order()) and "↓ #" in screen(pilot.app))
        await shown(pilot, "◀ live")
        await pilot.press("q")
        await shown(pilot, "in flight")
        await pilot.press("q")
        await asyncio.to_thread(server.stopped.wait, 60)

    drive(ui, script)
    assert (
        totals(server)["offered"] == totals(server)["completed"] + totals(server)["cancelled"] == 24
    )


def test_an_operator_steers_by_key_and_mouse_and_each_action_is_recorded(servers):
    server = servers(slots=1, settings={"policy": "fifo"})
    ui = UiState("owner", LiveSource(server))

    async def script(pilot):
        await shown(pilot, "MOCK")
        await pilot.press("h", "B", "x", "enter")
        await shown(pilot, "The size is 1 to")
        await pilot.press("backspace", "6", "enter")
        await shown(pilot, "Queue 6")
        await pilot.press("n", *"zebra?", "enter")
        await shown(pilot, "Queue 7")
        await pilot.press("/", *"ZEB", "enter", "down", "f", "/", "backspace", "enter")
        await shown(pilot, lambda: ui.dashboard.queue()[0].arrival.id == ui.selected_request == 7)
        await pilot.press("enter")
        await shown(pilot, "the operator is holding it")
        await pilot.press("x")
        await shown(pilot, "Cancel #7 (typed)? It is waiting")
        await pilot.press("y")
        await shown(pilot, "1 canc")
        await pilot.click(offset=(9, 8))
        await shown(pilot, lambda: ui.selected_request == 2)
        await pilot.press("a", "]", "t")
        await shown(pilot, "HELD  injecting")
        await pilot.press("+", "ctrl+p", *"switch to mc-sf")
        await shown(pilot, "Switch to mc-sf")
        await pilot.press("enter")
        await shown(pilot, "policy mc-sf")
        assert ui.selected_request == 2
        await pilot.press("h", "r", "1")
        await shown(pilot, "REPLAY")
        before = totals(server)["offered"]
        await pilot.press("b", "2")
        await shown(pilot, lambda: totals(server)["completed"])
        assert ui.compared_policy == "sejf" and totals(server)["offered"] < before + 24
        await pilot.press("q")
        await shown(pilot, "MOCK")
        await pilot.press("q", "d")

    assert drive(ui, script).return_value == "detach"
    kinds = [
        event.kind for event in server.service.bus.subscribe().take() if isinstance(event, Mark)
    ]
    assert kinds == [
        "hold",
        "burst",
        "prompt",
        "front",
        "cancel",
        "burst",
        "dial",
        "traffic",
        "traffic",
        "policy",
        "hold",
    ]


def test_hostile_text_is_harmless_in_every_view_and_at_any_size(servers):
    server = servers(slots=1, kv_tokens=512)
    ui = UiState("attached", LiveSource(server))
    for tokens in (2, 400, 400):
        submit(server.service, NASTY, tokens, {"ignore_eos": True}, tenant=NASTY)

    async def script(pilot):
        await shown(pilot, "[/INST] [bold]x·[31m")
        await pilot.press("n")
        pilot.app.post_message(Paste("word " * 600))
        await pilot.press("enter")
        await shown(pilot, "maximum context length is 512")
        for size in ((200, 50), (80, 24), (50, 14), (12, 5)):
            await pilot.resize_terminal(*size)
            for keys in (["down", "enter"], ["escape"], ["?"], ["escape"], *[["tab"]] * len(VIEWS)):
                await pilot.press(*keys)
                assert screen(pilot.app).replace("\n", "").isprintable()
        await pilot.press("q")

    assert drive(ui, script).return_value == "quit" and not server.stopped.is_set()


def test_a_dead_what_if_process_is_said_and_restarted(servers, monkeypatch):
    monkeypatch.setattr("iq_console.screen.state.what_if_runner._RESTART_S", 0.5)
    server = servers()

    async def script(pilot):
        await pilot.press("b")
        await shown(pilot, "◀ live")
        os.kill(pilot.app.what_if_runner._sidecar.pid, signal.SIGKILL)
        await pilot.press("b")
        await shown(pilot, "restarting")
        await shown(pilot, "◀ live")
        assert live(server) or totals(server)["completed"] == 48

    drive(UiState("owner", LiveSource(server)), script)


def test_the_what_if_matches_the_run_and_suggests_only_a_clear_gain():
    ui = paused(STORY, 1.0)

    async def script(pilot):
        await shown(pilot, lambda: ui.what_if)
        result = ui.what_if
        assert (
            abs(result.simulation_error) < 0.25
            and result.policies["boost"].mean < 0.6 * result.policies["fifo"].mean
        )
        assert result.suggestion() is None
        as_fifo = type(result)(
            result.requests, 1, result.policies, result.real, result.as_run, "fifo"
        )
        assert as_fifo.suggestion()[1] > 0.4
        untrusted = type(result)(
            result.requests,
            1,
            result.policies,
            result.policies["boost"],
            result.policies["fifo"],
            "fifo",
        )
        assert untrusted.suggestion() is None

    drive(ui, script)


def test_replay_controls():
    ui = paused(STORY, 0)
    player = ui.player

    async def script(pilot):
        await pilot.press("]", "]")
        assert player.dashboard.now == sorted({mark.t for mark in player.recording.marks})[1]
        before = player.dashboard.request_log.now
        await pilot.press(".")
        assert player.dashboard.request_log.now > before
        await pilot.press(*"+" * 9)
        assert player.speed == 32
        await pilot.press("space")
        await shown(pilot, "ended")
        await pilot.press("space", "space", *"-" * 9)
        assert player.speed == 0.25 and not player.playing
        bar = next(
            spot
            for spot in pilot.app.query_one("#header").picture.click_targets
            if spot.kind == "time"
        )
        await pilot.click("#header", offset=((bar.left + bar.right) // 2, bar.y))
        await shown(
            pilot,
            lambda: player.dashboard.now == pytest.approx(player.recording.end_s / 2, rel=0.1),
        )

    drive(ui, script)


def test_replay_without_a_file_offers_the_bundled_ones():
    async def script(pilot):
        await shown(pilot, "blocks FIFO")
        await pilot.press("5", *"nowhere", "enter")
        await shown(pilot, "No such file")
        await pilot.press("ctrl+u")
        pilot.app.post_message(Paste(str(FORMATS / "recording-1.jsonl")))
        await pilot.press("enter")
        await shown(pilot, "REPLAY")

    drive(UiState("replay"), script)


@pytest.mark.parametrize("size", [(80, 24), (140, 40)], ids=lambda size: f"{size[0]}x{size[1]}")
def test_snapshots_of_every_view(size, monkeypatch):
    monkeypatch.setattr("time.localtime", time.gmtime)
    ui = paused(POOL, 0.6)
    pictures = []

    async def script(pilot):
        await shown(pilot, lambda: ui.what_if)
        for keys in (
            ["down"],
            ["enter"],
            ["escape", "tab", "down"],
            ["tab", "i", "left"],
            ["tab", "1"],
            ["tab"],
            ["tab", "right", "right", *"eeeee"],
            ["tab"],
            ["tab"],
        ):
            await pilot.press(*keys)
            await pilot.pause()
            pictures.append(f"keys: {' '.join(keys)}\n{screen(pilot.app)}\n")

    drive(ui, script, size)
    path = SNAPSHOTS / f"{size[0]}x{size[1]}.txt"
    if os.environ.get("IQ_UPDATE_SNAPSHOTS"):
        path.write_text("\n".join(pictures))
    assert "\n".join(pictures) == path.read_text()


def test_the_cache_view_says_who_holds_what_and_why_a_prompt_missed():
    ui = paused(AGENTS, 1.0)
    ui.view = "cache"

    async def script(pilot):
        await shown(pilot, "changed at token")
        assert all(text in screen(pilot.app) for text in ("shared", "from host", "triage", "new"))

    drive(ui, script, (80, 24))


def test_the_same_burst_stands_side_by_side_and_ascii_is_only_ascii():
    ui = paused(STORY, 1.0)

    async def script(pilot):
        await shown(pilot, lambda: ui.what_if)
        await pilot.press("tab", "tab", "s")
        await shown(pilot, "SIMULATED fifo")
        for _ in VIEWS:
            await pilot.press("tab")
            assert screen(pilot.app).isascii()

    drive(ui, script, ascii=True)


def test_every_action_is_in_help_and_in_the_footer_of_some_view():
    text = " ".join(line.plain for line in help_lines(400))
    offered = [
        one
        for view in VIEWS
        for ui in (
            UiState("owner", live=LiveSource(None), view=view),
            UiState("replay", player=ReplaySource(STORY), view=view),
        )
        for one in registry.available(ui)
    ]
    for one in registry.ACTIONS:
        assert one in offered and next(iter(one.keys.values())) in text
