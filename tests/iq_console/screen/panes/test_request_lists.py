"""The queue and the running requests: their models, their wait reasons and the summary line."""

import re

import pytest
from fakes.fake_server import FakeServer
from helpers import submit
from screens import pane_lines, run_console, screen_text, wait_for

from benchmarks.synthetic_models import architectures
from iq_console.screen.panes import queue_history, request_lists, timeline
from iq_console.screen.queue_summary_line import summary_line
from iq_console.screen.state.event_sources import LiveSource
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.model_labels import short_names
from iq_console.screen.widgets.request_labels import DRAFT_COLOUR
from scheduler.core import events as ev
from scheduler.core.batch_size import BatchSize
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter

CODERS = ("Qwen2.5-Coder-7B-Instruct", "Qwen2.5-Coder-14B-Instruct")
ENDLESS = (4000, {"ignore_eos": True})


@pytest.mark.parametrize("width", [38, 58, 78, 158])
def test_each_request_names_its_model_at_any_width(width):
    server = FakeServer(CODERS)
    server.add_requests("ann", running=1, model=CODERS[0])
    server.add_requests("bob", waiting=1, model=CODERS[1])
    assert "14B" in server.draw(request_lists.draw_queue, width)[1]
    assert "7B" in server.draw(request_lists.draw_running, width)[0]
    assert re.search("ann.*7B.*bob.*14B", " ".join(server.draw(timeline.draw_timeline, width)))


@pytest.mark.parametrize("width", [6, 8, 12, 40])
def test_shortened_model_names_stay_distinct(width):
    names = [*CODERS, "a", "ab", "llama-3.1-8b-instruct:q4_0", "llama-3.1-8b-instruct:q8_0"]
    labels = short_names(names, width).values()
    assert len(set(labels)) == len(names)
    assert max(map(len, labels)) <= width


@pytest.mark.parametrize(
    ("state", "summary", "reason"),
    [
        ("unloaded", "not loaded", "model not loaded"),
        ("loading", "which is loading", "model loading"),
        ("failed", "which failed to load", "model failed"),
    ],
)
def test_an_unavailable_model_overrides_the_last_rankings_wait_reason(state, summary, reason):
    server = FakeServer(("a", "b"))
    server.add_requests("bob", running=4, model="a")
    server.add_requests("ann", waiting=12, reason="share", model="b")
    server.publish(ev.ModelStateChanged, model="b", state=state)
    server.pass_time(5)
    assert summary_line(server.ui, 80).startswith(f"12 waiting (for b, {summary})")
    assert reason in server.draw(request_lists.draw_queue)[1]
    assert not any(tenant.blocks_others for tenant in server.ui.dashboard.tenant_usage())
    server.add_requests("bob", waiting=20, model="a")
    assert summary_line(server.ui, 80).startswith(f"32 waiting (bob 20; 12 for b, {summary})")


def test_a_wait_for_a_model_is_no_longer_shown_once_the_model_has_loaded():
    server = FakeServer(("a", "b"))
    server.add_requests("ann", waiting=1, reason="model", model="a")
    assert "(for a, which is swapping out)" in summary_line(server.ui, 80)
    server.publish(ev.ModelStateChanged, model="a", state="loaded")
    server.pass_time(30)
    assert "(ann)" in summary_line(server.ui, 80)
    assert "not ranked yet" in server.draw(request_lists.draw_queue)[1]


def test_a_preemption_names_the_request_within_a_tenant_and_the_tenant_otherwise():
    server = FakeServer()
    (anns,) = server.add_requests("ann", running=1)
    (bobs,) = server.add_requests("bob", running=1)
    (preemptor,) = server.add_requests("ann", running=1)
    fields = {"reason": "policy", "kept": "host", "generated": 5, "cost_s": 0.0}
    for id in (anns, bobs):
        server.publish(ev.Paused, id=id, gave_way_to=preemptor, **fields)
    _, first, second = server.draw(request_lists.draw_queue)
    assert f"paused for #{preemptor}" in first
    assert "paused for ann" in second


def test_the_batch_limit_agrees_with_the_queue_between_two_samples():
    server = FakeServer(slots=128, auto_slots=True)

    def title():
        return request_lists.draw_running(server.ui, 78, 9).title

    server.publish(ev.Sample, width=BatchSize(128, "cap"))
    server.add_requests("ann", running=2)
    assert title() == "Running 2/128, under the cap"
    waiting = server.add_requests("ann", waiting=3, reason="memory")
    assert title().endswith("limit: memory")
    assert "limited by memory" in summary_line(server.ui, 160)
    server.publish(ev.Sample, width=BatchSize(2, "memory"))
    server.finish(waiting)
    assert title().endswith("under the cap")
    assert summary_line(server.ui, 80).startswith("Nobody waits")


def test_a_repaint_after_a_key_looks_only_at_the_waiting_requests_on_screen(monkeypatch):
    server = FakeServer()
    server.add_requests("ann", running=4, waiting=500)
    looked_at = set()

    def waited_s(record, now):
        looked_at.add(record.arrival.id)
        return 0.0

    def repaint():
        summary_line(server.ui, 80)
        server.draw(request_lists.draw_queue)
        server.draw(queue_history.draw_queue_history)

    repaint()
    for module in (request_lists, queue_history):
        monkeypatch.setattr(module, "waited_s", waited_s)
    server.ui.selected_request = 20
    repaint()
    assert 0 < len(looked_at) < 20


@pytest.mark.terminal
def test_a_small_screen_says_who_waits_and_the_real_reason(servers):
    server = servers(slots=2)

    async def script(pilot):
        app = pilot.app
        for _ in range(9):
            submit(server.service, "Go.", *ENDLESS, tenant="bob")
        await wait_for(pilot, "7 waiting (bob), 2 of 2 slots busy")
        for tenant in ("ann", "web/carol"):
            submit(server.service, "Go.", 900, {"ignore_eos": True}, tenant=tenant)
        await wait_for(pilot, "paused for ")
        submit(server.service, "Go.", *ENDLESS, tenant="ann")
        await wait_for(pilot, "over share")
        await wait_for(pilot, "CPU ")
        for title in ("Queue", "Running", "Wait"):
            rows = [line for line in pane_lines(app, title) if re.search(r"#\d", line)]
            assert rows and all(re.search("ann|bob|carol", row) for row in rows)
        text = screen_text(app)
        assert re.search(r"paused for (ann|carol)", text) and "load" not in text
        lines = text.split("\n")
        assert re.search(r"\d\d:\d\d:\d\d", lines[0]) and re.search(r"CPU \d+% +mem", lines[2])
        assert "q quit" in lines[-1] and lines[-2].startswith("╰")

    run_console(UiState("owner", LiveSource(server)), script, (80, 24))


@pytest.mark.model
@pytest.mark.terminal
def test_accepted_drafts_are_coloured_in_the_running_text(servers, tmp_path, monkeypatch):
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    server = servers(model=str(path), threads=1, kv_tokens=32768, max_output_tokens=32000)

    def shows_drafts(app):
        segments = (segment for line in app.screen._compositor.render_strips() for segment in line)
        colours = {s.style.color.name for s in segments if "aaaa" in s.text and s.style}
        return DRAFT_COLOUR in colours

    async def script(pilot):
        submit(server.service, "Go.", 32000, {"logit_bias": {3 + ord("a"): 100}})
        await wait_for(pilot, lambda: shows_drafts(pilot.app))
        await wait_for(pilot, lambda: re.search(r"\d\d\.\d/step", screen_text(pilot.app)))

    run_console(UiState("attached", LiveSource(server)), script)
