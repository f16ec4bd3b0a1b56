"""A live server is sent a workload file's requests, and bursts of the built-in prompts."""

import random

import pytest
from helpers import live, stop_server

from benchmarks.synthetic_models import architectures
from workloads.analysis.load_recorded_run import RecordedRun
from workloads.traffic import built_in_prompts
from workloads.traffic.send_schedule import TrafficSpec


@pytest.mark.model
def test_a_trace_drives_llama_cpp_with_forced_lengths(servers, tmp_path):
    model = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    (tmp_path / "trace.csv").write_text("prompt_tokens,output_tokens,tenant\n70,9,a\n20,3,b\n")
    server = servers(model=str(model), kv_tokens=256, workload=tmp_path / "trace.csv")
    server.stop_when_idle = True
    assert server.stopped.wait(90)
    arrivals = {
        (r.arrival.prompt_tokens, r.generated, r.arrival.forced)
        for r in RecordedRun.read(server.recorder.path).records
    }
    assert arrivals == {(70, 9, True), (20, 3, True)}
    assert not list(server.options.state_dir.glob("predictor/*"))


def test_a_live_chats_next_turn_holds_the_answer_before_it(servers, tmp_path):
    (tmp_path / "chat").write_text(
        '{"turns": ["Tell me about the sea, please.", "More?"], "output_tokens": 12}'
    )
    server = servers(workload=tmp_path / "chat", traffic=TrafficSpec(think_s=0.05))
    server.stop_when_idle = True
    assert server.stopped.wait(90) and not live(server)
    stop_server(server)
    first, second = RecordedRun.read(server.recorder.path).records
    assert (
        second.arrival.t > first.end.t
        and second.arrival.prompt_tokens > first.arrival.prompt_tokens + 12
    )


def test_the_built_in_prompts_are_distinct_and_a_burst_mixes_them():
    assert len({row.prompt_summary.text for row in built_in_prompts.all_prompts()}) == 200
    burst = built_in_prompts.draw(40, "mixed", random.Random(0))
    assert [
        sum(row in rows for row in burst) for rows in built_in_prompts.by_answer_size().values()
    ] == [
        20,
        12,
        8,
    ]


@pytest.mark.usefixtures("no_predictor")
def test_an_upstream_is_sent_a_chats_turns_and_a_traces_lengths(servers, stand_ins, tmp_path):
    rows = ['{"turns": ["Please say 2", "More?"]}', '{"prompt_tokens": 40, "output_tokens": 50}']
    (tmp_path / "rows").write_text("\n".join(rows))
    upstream = stand_ins("other")
    options = {"workload": tmp_path / "rows", "traffic": TrafficSpec(think_s=0.0)}
    server = servers(model=None, upstream_urls=(upstream.url,), max_output_tokens=20, **options)
    server.stop_when_idle = True
    assert server.stopped.wait(90)
    chats = [post.body["messages"] for post in upstream.posts]
    assert [message["content"] for message in max(chats, key=len)] == [
        "Please say 2",
        " w0 w1",
        "More?",
    ]
    (forced,) = (r for r in RecordedRun.read(server.recorder.path).records if r.arrival.forced)
    assert forced.generated == 20 and 40 <= forced.arrival.prompt_tokens < 50
