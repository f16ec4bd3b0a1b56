"""Answers that are always the same token, so that the log-probabilities of two can be compared."""

import numpy as np
from helpers import until

from scheduler.task import SamplingParams, Task

SAME = SamplingParams(temperature=0, top_logprobs=5, logit_bias={100: 100})


class Asked:
    def __init__(self, service, tokens, length, sampling=SAME, **task):
        self.result = None
        self._logprobs = []
        self.tokens = []
        task = Task(tokens=tokens, sampling=sampling, max_tokens=length, streams=True, **task)
        (self.id,) = service.submit([task], self._hear)

    def _hear(self, _, update):
        self._logprobs += update.logprobs
        self.tokens += update.tokens
        self.result = update.result

    def begun(self):
        until(lambda: self.tokens)
        return self

    def ended(self):
        assert until(lambda: self.result, 280).outcome == "completed"
        return self.result

    def logprobs(self):
        self.ended()
        return np.array([[one.logprob, *(value for _, value in one.top)] for one in self._logprobs])
