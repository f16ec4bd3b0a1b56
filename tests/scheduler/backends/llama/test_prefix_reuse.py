"""On every architecture, cache hits and resumed requests give the same answers as a cold server."""

import random
import threading

import pytest
from helpers import events_of
from tiny_models.comparable_answers import (
    REPEAT_ONE_TOKEN,
    REPEATED_TOKEN,
    assert_same_logprobs,
    complete_tasks,
    streamed_task,
    submit_tasks,
    write_tiny_model,
)

from scheduler.backends.llama.loading import memory_profiler
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.task import Caller, Task

pytestmark = pytest.mark.model


@pytest.fixture(autouse=True)
def _costs_as_on_a_gpu(monkeypatch):
    """At these models' measured speed, no copy and no preemption would be worth making."""
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)


def complete(service, prompts, max_tokens):
    """Return the answers to these prompts. They are not streamed, which takes less time."""
    tasks = [Task(tokens=p, sampling=REPEAT_ONE_TOKEN, max_tokens=max_tokens) for p in prompts]
    return complete_tasks(service, tasks)


def complete_with_preemption(service, prompts, max_tokens):
    """Once an answer has started, put a request that needs most of the KV cache at the front."""
    first_token = threading.Event()
    tasks = [streamed_task(prompt, max_tokens) for prompt in prompts]
    answers = submit_tasks(service, tasks, first_token)
    assert first_token.wait(90)
    tokens = [50] * (service.bus.header.settings.kv_tokens - 168)
    intruder = Task(tokens=tokens, max_tokens=1, caller=Caller(cache_scope=None))
    service.move_to_front(*service.submit([intruder]))
    for answer in answers:
        answer.wait()
    return answers


def chats_over_six_system_prompts(service, rng, count):
    def text(shortest, longest):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(shortest, longest)))

    system_prompts = [text(200, 400) for _ in range(6)]
    prompts = []
    for _ in range(count):
        system = {"role": "system", "content": rng.choice(system_prompts)}
        question = {"role": "user", "content": text(10, 60)}
        prompts.append(service.engine.codec.encode_chat([system, question]))
    return prompts


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sliding_window", "gpt_oss", "full_attention"])
def test_120_requests_over_six_system_prompts_match_a_cold_server(services, tmp_path, architecture):
    path = write_tiny_model(tmp_path, architecture)
    caching = services(path, kv_tokens=8192, reuse=True)
    cold = services(path, kv_tokens=512, reuse=False)
    prompts = chats_over_six_system_prompts(caching, random.Random(0), 120)
    hits = 0
    for prompt in prompts:
        (answer,) = complete(caching, [prompt], 2)
        (expected,) = complete(cold, [prompt], 2)
        assert_same_logprobs(answer, expected)
        if answer.result.cached_tokens >= 200:
            hits += 1
    assert hits >= 40


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sliding_window", "hybrid", "mla", "recurrent"])
def test_many_preempted_requests_match_a_cold_server(services, tmp_path, architecture):
    path = write_tiny_model(tmp_path, architecture)
    caching = services(path, kv_tokens=1280, reuse=True)
    cold = services(path, kv_tokens=1024, reuse=False, slots=1)
    prompts = chats_over_six_system_prompts(caching, random.Random(1), 16)
    answers = complete_with_preemption(caching, prompts, 100)
    for answer, expected in zip(answers, complete(cold, prompts, 100), strict=True):
        assert_same_logprobs(answer, expected)
    assert events_of(caching, ev.Paused)


def random_turns(rng, rounds):
    """Yield rounds of prompts that extend, repeat or branch from earlier ones, with a length."""
    texts = [rng.choices(range(40, 120), k=length) for length in (60, 200)]
    for _ in range(rounds):
        prompts = []
        max_tokens = rng.choice([2, 8, 60])
        for _ in range(rng.choice([1, 2, 5])):
            text = rng.choice(texts[:2] + texts[-10:])
            text = text[: rng.choice([500, 500, 500, rng.randint(20, 500)])]
            prompts.append(text + rng.choices(range(40, 120), k=rng.choice([0, 5, 70])))
        texts += [prompt + [REPEATED_TOKEN] * max_tokens for prompt in prompts]
        yield prompts, max_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        ("full", "full_attention"),
        ("windowed", "sliding_window"),
        ("gpt_oss", "gpt_oss"),
        ("hybrid", "hybrid"),
        ("recurrent", "recurrent"),
        ("mla", "mla"),
        ("whole", "hybrid"),
    ],
)
def test_random_turns_preemptions_and_evictions_match_a_cold_server(
    services, tmp_path, monkeypatch, case, architecture
):
    if case == "whole":  # Treat the model like those whose sequences cannot be cut.
        monkeypatch.setattr(memory_profiler, "_WHOLE_SEQUENCE_ARCHITECTURES", ("qwen35",))
    path = write_tiny_model(tmp_path, architecture)
    host_tokens = 900 if case == "full" else 8000
    caching = services(path, kv_tokens=768, reuse=True, slots=3, host_tokens=host_tokens)
    cold = services(path, kv_tokens=768, reuse=False, slots=1)
    for prompts, max_tokens in random_turns(random.Random(case), 20):
        answers = complete_with_preemption(caching, prompts, max_tokens)
        for answer, expected in zip(answers, complete(cold, prompts, max_tokens), strict=True):
            assert_same_logprobs(answer, expected)
    starts = events_of(caching, ev.Started)
    preemptions = events_of(caching, ev.Paused)
    assert sum(start.cached_tokens > 100 for start in starts) > 10
    assert any(start.restored_tokens for start in starts)
    assert preemptions and "lost" not in {preemption.reason for preemption in preemptions}


def test_a_page_that_cannot_be_restored_is_recomputed(services, tmp_path):
    path = write_tiny_model(tmp_path, "hybrid")
    service = services(path, kv_tokens=512, reuse=True, host_tokens=100_000)
    rng = random.Random(0)
    first = rng.choices(range(40, 120), k=400)
    second = rng.choices(range(40, 120), k=400)
    (expected,) = complete(service, [first], 3)
    complete(service, [second], 3)  # This offloads the first prompt to host memory.
    service.engine.sequences.pages.clear()
    for answer in complete(service, [first, first], 3):
        assert_same_logprobs(answer, expected)
    assert "lost" in {preemption.reason for preemption in events_of(service, ev.Paused)}
