"""The console as a whole: beside a real model, and under hostile text and random keys."""

import asyncio
import random

import pytest
from helpers import submit, totals
from screens import run_console, screen_text, send_keys_at_once, wait_for
from textual.events import Paste

from iq_console.screen.key_bindings.registry import ACTIONS
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.screen.widgets.table import SCROLL_KEYS

pytestmark = pytest.mark.terminal

HOSTILE_TEXT = "[/INST] [bold]x\x1b[31m\x1b]0;title\x07 日本語😀\u202e\0"


@pytest.mark.usefixtures("small_what_if")
def test_a_burst_streams_real_tokens_and_a_policy_key_reorders_the_queue(servers, gguf):
    server = servers(model=str(gguf), slots=2, settings={"policy": "fifo"})
    ui = UiState("owner", LiveSource(server))

    def queue_ids():
        return [record.arrival.id for record in ui.dashboard.queue()]

    def shows_an_answer(app):
        answers = [record.answer for record in ui.dashboard.running() if len(record.answer) > 12]
        return any(answer[-12:].strip() in screen_text(app) for answer in answers)

    def shows_a_new_order(app):
        return queue_ids() != sorted(queue_ids()) and "↓ #" in screen_text(app)

    async def script(pilot):
        app = pilot.app
        await wait_for(pilot, "sends a burst")
        assert "REAL" in screen_text(app) and "CPU  0/31 layers on GPU" in screen_text(app)
        await pilot.press("b")
        await wait_for(pilot, lambda: shows_an_answer(app))
        await wait_for(pilot, lambda: all(r.prediction.by != "prior" for r in ui.dashboard.queue()))
        assert len(queue_ids()) > 10 and queue_ids() == sorted(queue_ids())
        await pilot.press("2")
        await wait_for(pilot, lambda: shows_a_new_order(app))
        await wait_for(pilot, "◀ live")
        await pilot.press("q")
        await wait_for(pilot, "in flight")
        await pilot.press("q")
        await asyncio.to_thread(server.stopped.wait, 60)

    run_console(ui, script, what_if=True)
    counts = totals(server)
    assert counts["offered"] == counts["completed"] + counts["cancelled"] == 24


def test_hostile_text_is_harmless_in_every_view_and_at_any_size(servers):
    server = servers(slots=1, kv_tokens=512)
    for tokens in (2, 400, 400):
        submit(server.service, HOSTILE_TEXT, tokens, {"ignore_eos": True}, tenant=HOSTILE_TEXT)
    tour = [["down", "enter"], ["escape"], ["?"], ["escape"], *(["tab"] for _ in VIEWS)]

    async def script(pilot):
        await wait_for(pilot, "[/INST] [bold]x·[31m")
        await pilot.press("n")
        pilot.app.post_message(Paste("word " * 600))
        await pilot.press("enter")
        await wait_for(pilot, "maximum context length is 512")
        for size in ((200, 50), (80, 24), (50, 14), (12, 5)):
            await pilot.resize_terminal(*size)
            for keys in tour:
                await pilot.press(*keys)
                assert screen_text(pilot.app).replace("\n", "").isprintable()
        await pilot.press("q")

    app = run_console(UiState("attached", LiveSource(server)), script, what_if=True)
    assert app.return_value == "quit" and not server.stopped.is_set()


def test_a_prompt_and_two_enters_in_one_write_send_one_request(servers):
    server = servers()
    ui = UiState("owner", LiveSource(server))

    async def script(pilot):
        send_keys_at_once(pilot.app, [*"nzebrx", "backspace", "a", "enter", "enter", "escape"])
        send_keys_at_once(pilot.app, ["ctrl+p", "pagedown", "pagedown", "escape", "?", "end", "q"])
        await wait_for(pilot, lambda: totals(server)["completed"])
        await wait_for(pilot, lambda: "zebra" in str(ui.dashboard.request_log.ended))

    run_console(ui, script)
    assert totals(server)["offered"] == 1


@pytest.mark.slow
@pytest.mark.usefixtures("small_what_if")
def test_10000_random_keys_in_fast_runs_never_crash_the_console(servers, monkeypatch):
    # Every run of keys is followed by a repaint, so the ticks need not draw the same view again.
    monkeypatch.setattr("iq_console.screen.app._MAX_CHARS_PER_S", 1)
    server = servers(settings={"max_queue": 60})
    ui = UiState("attached", LiveSource(server))
    generator = random.Random(0)
    keys = [key.name for action in ACTIONS for key in action.keys if key.name != "q"]
    keys += [*SCROLL_KEYS, *"yz~/é日", "backspace", "delete", "ctrl+w", "f1"]
    keys += ["escape", "tab"] * 4
    seen = set()

    async def script(pilot):
        for run in range(400):
            send_keys_at_once(pilot.app, generator.choices(keys, k=25))
            if run % 20 == 0:
                await pilot.resize_terminal(generator.randint(1, 200), generator.randint(1, 50))
                ui.replay = None
            pilot.app.tick()
            await pilot.pause(0)
            seen.update((ui.view, type(pilot.app.dialog).__name__))
        assert pilot.app.is_running

    run_console(ui, script, what_if=True)
    assert seen >= {*ui.views, "Form", "Menu", "Pager", "RequestDialog"}
    assert not server.failure
