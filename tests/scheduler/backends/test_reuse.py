"""Reusing a prefix, or resuming, never changes an answer, whatever the model keeps."""

import random

import architectures
import numpy as np
import pytest
from helpers import until

from scheduler.backends.engines import EngineOptions, open_engine
from scheduler.core import events as ev
from scheduler.core.cost import Work
from scheduler.core.plan import Feed, Plan, Restore, Save, Share
from scheduler.task import Sampling, Task

pytestmark = pytest.mark.model

TOLERANCE = 0.005  # an unsound prefix is off by tenths


@pytest.fixture
def serving(services):
    return lambda path, kv_tokens, **options: services(
        path, kv_tokens=kv_tokens, threads=1, **options
    )


def ask(service, prompts, length):
    """Each prompt's last update. Every answer is the same token, so that they can be compared."""
    sampling = Sampling(temperature=0, top_logprobs=5, logit_bias={100: 100})
    lasts = {}
    tasks = [Task(tokens=tokens, sampling=sampling, max_tokens=length) for tokens in prompts]
    service.submit(tasks, lambda index, update: update.result and lasts.update({index: update}))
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
    path = architectures.write_random(tmp_path / "m.gguf", getattr(architectures, design)())
    warm, cold = serving(path, 8192, reuse=True), serving(path, 512, reuse=False)
    reused = 0
    for prompt in chats(warm.catalog.find().codec, random.Random(0), 120):
        (found,), (right,) = ask(warm, [prompt], 2), ask(cold, [prompt], 2)
        np.testing.assert_allclose(figures(found), figures(right), atol=TOLERANCE)
        reused += found.result.cached_tokens >= 200
    assert reused >= 40


@pytest.mark.parametrize("design", ["windowed", "hybrid", "mla", "recurrent"])
def test_crowds_that_are_paused_match_a_cold_server(serving, tmp_path, design):
    path = architectures.write_random(tmp_path / "m.gguf", getattr(architectures, design)())
    warm, cold = serving(path, 1280, reuse=True), serving(path, 1024, reuse=False, slots=1)
    prompts = chats(warm.catalog.find().codec, random.Random(1), 16)
    for prompt, found in zip(prompts, ask(warm, prompts, 100), strict=True):
        (right,) = ask(cold, [prompt], 100)
        np.testing.assert_allclose(figures(found), figures(right), atol=TOLERANCE)
    assert any(isinstance(event, ev.Paused) for event in warm.hub.subscribe().take())


def test_the_engine_refuses_a_prefix_that_has_left_the_window(tmp_path):
    """A restore can take the window from a source after the core has chosen it."""
    path = architectures.write_random(tmp_path / "m.gguf", architectures.windowed())
    engine, _ = open_engine(EngineOptions(model=str(path), kv_tokens=1024, threads=1))
    engine.open(1, Task(tokens=[50] * 400, sampling=Sampling()))
    assert engine.execute(Plan([], [Feed(1, 0, 400, False)], Work())).shortest_prefixes == {}
    ops = [Save(1, 400), Restore(1, 400), Share(2, 1, 399), Share(3, 1, 400)]
    result = engine.execute(Plan(ops, [], Work()))
    engine.close()
    lost = {id for id, stepped in result.requests.items() if stepped.lost}
    assert (lost, result.shortest_prefixes) == ({2}, {1: 400, 3: 400})
