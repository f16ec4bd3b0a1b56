"""The predictor's latency on one thread, alone and in a burst."""

from __future__ import annotations

import statistics
import time

from scheduler.predictors.distilbert import DistilBertEncoder
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from workloads.traffic import built_in_prompts


def main() -> None:
    encoder = DistilBertEncoder(threads=1)
    learner = OnlinePredictor(RegressionHead.load(SHIPPED_HEAD))
    short = [row.prompt_summary for row in built_in_prompts.all_prompts()[::5]]

    def timed(questions: list[PromptSummary]) -> float:
        began = time.perf_counter()
        for reading in learner.featurize(questions, encoder.embed([q.text for q in questions])):
            learner.predict(reading)
        return 1000 * (time.perf_counter() - began)

    long = [PromptSummary(question.text * 40, 2000) for question in short]
    print(f"a short prompt: {statistics.median(timed([q]) for q in short):.0f} ms")
    print(f"a prompt of 128 tokens or more: {statistics.median(timed([q]) for q in long):.0f} ms")
    print(f"a burst of 40 short ones: {statistics.median(timed(short) for _ in range(5)):.0f} ms")


if __name__ == "__main__":
    main()
