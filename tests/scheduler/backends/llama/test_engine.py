"""Serving on real llama.cpp: preemption, limits, isolation between requests, and failures."""

import random

import pytest
from helpers import events_of, submit, until, user
from tiny_models.comparable_answers import write_tiny_model

from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.llama.bindings import llama
from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.step_plan import (
    BatchItem,
    BindRequest,
    DropSequence,
    RestorePage,
    SavePage,
    StepPlan,
)
from scheduler.serving.worker import warm_up
from scheduler.task import SamplingParams, Task

pytestmark = pytest.mark.model

IGNORE_EOS = {"ignore_eos": True}


@pytest.fixture
def serve(services, gguf, monkeypatch):
    """Starts a service on the 135M model, for tests that need sensible or slow answers."""
    monkeypatch.setattr(warm_up, "_TIME_LIMIT_S", 0)  # These tests need no measured costs.
    return lambda **options: services(gguf, **{"kv_tokens": 1024, **options})


@pytest.fixture
def serve_tiny(services, tmp_path, monkeypatch):
    """Starts a service on a tiny model, which the scheduler takes to be as slow as a real one."""
    monkeypatch.setattr(CostFitter, "model", CPU_PRIOR)
    return lambda **options: services(write_tiny_model(tmp_path), **{"kv_tokens": 1024, **options})


@pytest.mark.slow
def test_offloading_and_restoring_does_not_change_a_greedy_answer(gguf):
    engine, _ = open_engine(EngineOptions(model=str(gguf), kv_tokens=512, threads=1))
    prompt = engine.codec.encode_chat(user("Tell me a story about a fox."))
    greedy = SamplingParams(temperature=0, ignore_eos=True)

    def execute(ops, batch=()):
        return engine.execute(StepPlan(ops, list(batch), StepWork())).requests

    def generate(offload_after):
        engine.add_request(1, Task(tokens=prompt, sampling=greedy))
        tokens = execute([BindRequest(1, 1)], [BatchItem(1, 0, len(prompt), True)])[1].tokens
        for cells in range(len(prompt), len(prompt) + 40):
            ops = []
            if len(tokens) in offload_after:
                execute([SavePage(9, 1, 0, cells, cells), DropSequence(1)])
                assert not engine.sequences.llama_ids
                ops = [RestorePage(9, 1, cells)]
            tokens += execute(ops, [BatchItem(1, cells, 1, True)])[1].tokens
        execute([DropSequence(1)])
        engine.remove_request(1)
        return tokens

    assert generate({3, 4, 25}) == generate(set())
    engine.close()


@pytest.mark.parametrize(("host_tokens", "kept"), [(None, "host"), (0, "recompute")])
def test_a_full_kv_cache_preempts_requests_and_all_finish_whole(serve_tiny, host_tokens, kept):
    service = serve_tiny(kv_tokens=256, host_tokens=host_tokens, policy="fifo")
    service.set_controls(held=True)
    listeners = [submit(service, f"Story {i}.", 60, IGNORE_EOS) for i in range(4)]
    service.set_controls(held=False)
    for listener in listeners:
        assert (listener.wait().outcome, listener.result.output_tokens) == ("completed", 60)
    assert {event.kept for event in events_of(service, ev.Paused)} == {kept}
    until(lambda: not len(service.engine.sequences))


@pytest.mark.slow
def test_one_slot_runs_one_request_at_a_time_and_answers_sensibly(serve):
    service = serve(slots=1, policy="fifo", threads=None)  # The other tests use one thread.
    first = submit(service, "What is the capital of France?", 30)
    second = submit(service, "What is the capital of Japan?", 30)
    assert second.wait().reason == "stop" and "Paris" in first.text and "Tokyo" in second.text
    assert events_of(service, ev.Started)[1].t >= events_of(service, ev.Ended)[0].t


@pytest.mark.slow
def test_the_ceiling_and_the_context_end_an_answer_and_a_loop_is_noticed(serve):
    service = serve(kv_tokens=200, max_output_tokens=100)
    looping = submit(service, "Go on.", None, {"logit_bias": {1000: 100}})
    assert (looping.wait().reason, looping.result.output_tokens) == ("length", 100)
    assert [event.by for event in events_of(service, ev.Predicted)] == ["prior", "looping"]
    result = submit(service, " word" * 160, None, IGNORE_EOS).wait()
    assert (result.reason, result.prompt_tokens + result.output_tokens) == ("length", 200)


@pytest.mark.slow
def test_no_text_crosses_conversations_as_slots_are_cancelled_and_reused(serve):
    service = serve(slots=3, kv_tokens=256, reuse=True)
    rng = random.Random(0)
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    asked = []
    for _ in range(6):
        for country in capitals:
            asked.append((country, submit(service, f"What is the capital of {country}?", 9)))
        _, victim = rng.choice(asked[-4:])
        until(lambda victim=victim: victim.text or victim.result)
        service.cancel(victim.id, "test")
    for country, listener in asked:
        is_complete = listener.wait().outcome == "completed"
        named = {city for city in capitals.values() if city in listener.text}
        if is_complete:
            assert named == {capitals[country]}
        else:
            assert named <= {capitals[country]}
    assert any(listener.result.cached_tokens for _, listener in asked)
    assert any(listener.result.outcome == "cancelled" for _, listener in asked)


@pytest.mark.parametrize(("failures", "outcome"), [(1, "completed"), (2, "failed")])
def test_a_failed_decode_affects_only_its_own_requests(serve_tiny, monkeypatch, failures, outcome):
    service = serve_tiny(slots=1, policy="fifo")
    real_decode = llama.llama_decode
    statuses = [-3] * failures
    monkeypatch.setattr(
        llama, "llama_decode", lambda *args: statuses.pop() if statuses else real_decode(*args)
    )
    affected = submit(service, "Hello", 5, IGNORE_EOS)
    other = submit(service, "Hello", 5, IGNORE_EOS)
    assert (affected.wait().outcome, other.wait().outcome) == (outcome, "completed")


@pytest.mark.slow
def test_a_failed_restore_is_recomputed(serve, monkeypatch):
    service = serve(slots=1)
    monkeypatch.setattr(llama, "llama_state_seq_set_data_ext", lambda *_: 0)
    long = submit(service, "Tell a story.", 150, IGNORE_EOS)
    until(lambda: long.text)
    assert submit(service, "Hi", 2, IGNORE_EOS).wait().outcome == "completed"
    assert (long.wait().outcome, long.result.output_tokens) == ("completed", 150)
    assert [event.reason for event in events_of(service, ev.Paused)] == ["policy", "lost"]


@pytest.mark.slow
def test_a_quantized_kv_cache_answers_too(serve):
    service = serve(kv_tokens=256, kv_type="q8_0")
    listener = submit(service, "What is the capital of France?", 12)
    listener.wait()
    assert "Paris" in listener.text and service.bus.header.model.kv_bytes_per_token == 12240
