"""The predictor's latency on one thread, alone and in a burst."""

from __future__ import annotations

import statistics
import time

from scheduler.predictors.cues import Question
from scheduler.predictors.encoder import Encoder
from scheduler.predictors.head import SHIPPED, Head
from scheduler.predictors.learner import Learner
from workloads.traffic import prompts


def main() -> None:
    encoder, learner = Encoder(threads=1), Learner(Head.load(SHIPPED))
    short = [row.question for row in prompts.built_in()[::5]]

    def timed(questions: list[Question]) -> float:
        began = time.perf_counter()
        for reading in learner.read(questions, encoder.embed([q.text for q in questions])):
            learner.predict(reading)
        return 1000 * (time.perf_counter() - began)

    long = [Question(question.text * 40, 2000) for question in short]
    print(f"a short prompt: {statistics.median(timed([q]) for q in short):.0f} ms")
    print(f"a prompt of 128 tokens or more: {statistics.median(timed([q]) for q in long):.0f} ms")
    print(f"a burst of 40 short ones: {statistics.median(timed(short) for _ in range(5)):.0f} ms")


if __name__ == "__main__":
    main()
