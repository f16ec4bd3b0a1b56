"""Reusing a prefix, or resuming, never changes an answer, whatever the model keeps."""

import random
import threading
from dataclasses import replace

import numpy as np
import pytest
from helpers import events_of, until

from benchmarks.synthetic_models import architectures
from scheduler.backends.llama.loading import memory_profiler
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.task import Caller, SamplingParams, Task

pytestmark = pytest.mark.model

TOLERANCE = 0.005  # an unsound prefix is off by tenths


@pytest.fixture
def serving(services, monkeypatch):
    # These models are so small that, measured, no copy and no pause would be worth making.
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)
    return lambda path, kv_tokens, **options: services(
        path, kv_tokens=kv_tokens, threads=1, **options
    )


def ask(service, prompts, length, jostled=False):
    """Each prompt's last update. Every answer is the same token, so that they can be compared."""
    sampling = SamplingParams(temperature=0, top_logprobs=5, logit_bias={100: 100})
    lasts = {}
    tasks = [
        Task(tokens=tokens, sampling=sampling, max_tokens=length, streams=True)
        for tokens in prompts
    ]
    begun = threading.Event()
    logprobs = [[] for _ in prompts]

    def hear(index, update):
        logprobs[index] += update.logprobs
        if update.logprobs:
            begun.set()
        if update.result:
            lasts[index] = replace(update, logprobs=logprobs[index])

    service.submit(tasks, hear)
    if jostled:  # a stranger that needs most of the pool goes first
        begun.wait(90)
        most = service.bus.header.settings.kv_tokens - 168
        stranger = Task(tokens=[50] * most, max_tokens=1, caller=Caller(cache_scope=None))
        service.move_to_front(*service.submit([stranger]))
    until(lambda: len(lasts) == len(prompts))
    return [lasts[index] for index in range(len(prompts))]


def figures(update):
    assert update.result.outcome == "completed"
    return np.array([[e.logprob, *(value for _, value in e.top)] for e in update.logprobs])


def chats(codec, draw, count):
    def words(least, most):
        return "".join(draw.choices("abcdefgh ", k=draw.randint(least, most)))

    systems = [words(200, 400) for _ in range(6)]
    return [
        codec.encode_chat(
            [
                {"role": "system", "content": draw.choice(systems)},
                {"role": "user", "content": words(10, 60)},
            ]
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("design", ["windowed", "gpt_oss", "full"])
def test_120_requests_over_six_system_prompts_match_a_cold_server(serving, tmp_path, design):
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, design)())
    warm = serving(path, 8192, reuse=True)
    cold = serving(path, 512, reuse=False)
    reused = 0
    for prompt in chats(warm.catalog.find().codec, random.Random(0), 120):
        (found,), (right,) = ask(warm, [prompt], 2), ask(cold, [prompt], 2)
        np.testing.assert_allclose(figures(found), figures(right), atol=TOLERANCE)
        reused += found.result.cached_tokens >= 200
    assert reused >= 40


@pytest.mark.parametrize("design", ["windowed", "hybrid", "mla", "recurrent"])
def test_crowds_that_are_paused_match_a_cold_server(serving, tmp_path, design):
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, design)())
    warm = serving(path, 1280, reuse=True)
    cold = serving(path, 1024, reuse=False, slots=1)
    prompts = chats(warm.catalog.find().codec, random.Random(1), 16)
    for prompt, found in zip(prompts, ask(warm, prompts, 100, jostled=True), strict=True):
        (right,) = ask(cold, [prompt], 100)
        np.testing.assert_allclose(figures(found), figures(right), atol=TOLERANCE)
    assert any(isinstance(event, ev.Paused) for event in warm.hub.subscribe().take())


def turns_at_random(draw, count):
    """Rounds of prompts that extend, repeat or leave earlier ones, with their answers' lengths."""
    texts = [draw.choices(range(40, 120), k=length) for length in (60, 200)]
    for _ in range(count):
        prompts = []
        length = draw.choice([2, 8, 60])
        for _ in range(draw.choice([1, 2, 5])):
            text = draw.choice(texts[:2] + texts[-10:])
            text = text[: draw.choice([500, 500, 500, draw.randint(20, 500)])]
            prompts.append(text + draw.choices(range(40, 120), k=draw.choice([0, 5, 70])))
        texts += [prompt + [100] * length for prompt in prompts]
        yield prompts, length


@pytest.mark.parametrize(
    "design", ["full", "windowed", "gpt_oss", "hybrid", "recurrent", "mla", "whole"]
)
def test_random_turns_pauses_and_evictions_match_a_cold_server(
    serving, tmp_path, monkeypatch, design
):
    if design == "whole":  # as for the architectures whose sequences cannot be cut
        monkeypatch.setattr(memory_profiler, "_COPIED_WHOLE", ("qwen35",))
    shape = getattr(architectures, "hybrid" if design == "whole" else design)()
    path = architectures.write_random_model(tmp_path / "m.gguf", shape)
    warm = serving(path, 768, reuse=True, slots=3, host_tokens=8000 if design != "full" else 900)
    cold = serving(path, 768, reuse=False, slots=1)
    for prompts, length in turns_at_random(random.Random(design), 20):
        found = ask(warm, prompts, length, jostled=True)
        right = ask(cold, prompts, length)
        for one, other in zip(found, right, strict=True):
            np.testing.assert_allclose(figures(one), figures(other), atol=TOLERANCE)
    starts = events_of(warm, ev.Started)
    pauses = events_of(warm, ev.Paused)
    assert sum(start.cached_tokens > 100 for start in starts) > 10
    assert any(start.restored_tokens for start in starts)
    assert pauses and "lost" not in {pause.reason for pause in pauses}


def test_a_page_that_cannot_come_back_costs_a_reading_and_no_wrong_answer(serving, tmp_path):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.hybrid())
    warm = serving(path, 512, reuse=True, host_tokens=100_000)
    draw = random.Random(0)
    first, second = (draw.choices(range(40, 120), k=400) for _ in range(2))
    (right,), _ = ask(warm, [first], 3), ask(warm, [second], 3)
    warm.engine.sequences.pages.clear()
    for found in ask(warm, [first, first], 3):
        np.testing.assert_allclose(figures(found), figures(right), atol=TOLERANCE)
    assert "lost" in {pause.reason for pause in events_of(warm, ev.Paused)}
