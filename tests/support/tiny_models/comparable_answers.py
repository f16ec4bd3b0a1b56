"""Tiny models, and requests whose log-probabilities can be compared between two servers.

A request is biased to generate the same token throughout. Two servers then see the same text, so
any difference in their log-probabilities comes from their KV caches.
"""

import random
import threading
from functools import partial

import numpy as np

from benchmarks.synthetic_models import architectures
from scheduler.task import SamplingParams, Task

REPEATED_TOKEN = 100
REPEAT_ONE_TOKEN = SamplingParams(temperature=0, top_logprobs=5, logit_bias={REPEATED_TOKEN: 100})
# Rounding stays within this. A damaged KV cache moves log-probabilities by tenths.
TOLERANCE = 0.005
_HANG_S = 280

# Each model has the fewest layers that still hold every kind of its layers, and at least two.
_TINY_ARCHITECTURES = {
    "full_attention": partial(architectures.full_attention, layers=2),
    "sliding_window": architectures.sliding_window,
    "gpt_oss": partial(architectures.gpt_oss, layers=2),
    "hybrid": architectures.hybrid,
    "recurrent": partial(architectures.recurrent, layers=2),
    "mla": partial(architectures.mla, layers=2),
}


def write_tiny_model(folder, architecture="full_attention"):
    return architectures.write_random_model(folder / "m.gguf", _TINY_ARCHITECTURES[architecture]())


def random_tokens(count, seed):
    return random.Random(seed).choices(range(40, 120), k=count)


class Answer:
    """Collects the updates of one request that was submitted to a service."""

    def __init__(self):
        self.id = None
        self.text = ""
        self.tokens = []
        self.logprobs = []
        self.result = None
        self._started = threading.Event()
        self._ended = threading.Event()

    def receive(self, update):
        self.text += update.text
        self.tokens += update.tokens
        self.logprobs += update.logprobs
        self.result = update.result
        if update.tokens:
            self._started.set()
        if update.result:
            self._ended.set()

    def wait_for_token(self):
        assert self._started.wait(_HANG_S), self.result
        return self

    def wait(self):
        """Return the request's result, once it has completed."""
        assert self._ended.wait(_HANG_S) and self.result.outcome == "completed", self.result
        return self.result

    def logprob_table(self):
        """Wait, and return a row for each token: its log-probability and its alternatives'."""
        self.wait()
        return np.array([[e.logprob, *(value for _, value in e.top)] for e in self.logprobs])


def submit_tasks(service, tasks, first_token=None):
    """Submit tasks together, and return an `Answer` for each without waiting.

    The event `first_token` is set as soon as any of the tasks has a token.
    """
    answers = [Answer() for _ in tasks]

    def receive(index, update):
        answers[index].receive(update)
        if first_token and update.tokens:
            first_token.set()

    ids = service.submit(tasks, receive)
    for answer, id in zip(answers, ids, strict=True):
        answer.id = id
    return answers


def complete_tasks(service, tasks):
    """Submit tasks together, and return their answers once all have completed."""
    answers = submit_tasks(service, tasks)
    for answer in answers:
        answer.wait()
    return answers


def streamed_task(tokens, max_tokens, sampling=REPEAT_ONE_TOKEN, **fields):
    return Task(tokens=tokens, sampling=sampling, max_tokens=max_tokens, streams=True, **fields)


def ask(service, tokens, max_tokens, sampling=REPEAT_ONE_TOKEN, **fields):
    """Submit one streamed request, and return its `Answer` without waiting."""
    (answer,) = submit_tasks(service, [streamed_task(tokens, max_tokens, sampling, **fields)])
    return answer


def assert_same_logprobs(answer, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(answer.logprob_table(), expected.logprob_table(), atol=tolerance)
