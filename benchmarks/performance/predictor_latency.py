"""Measures the length predictor's latency on one thread, for single prompts and for a burst."""

from __future__ import annotations

import statistics
import time

from scheduler.predictors.distilbert_embeddings import DistilBertEncoder
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from workloads.traffic import built_in_prompts


def main() -> None:
    encoder = DistilBertEncoder(threads=1)
    predictor = OnlinePredictor(RegressionHead.load(SHIPPED_HEAD))
    short = [row.prompt_summary for row in built_in_prompts.all_prompts()[::5]]
    long = [PromptSummary(prompt.text * 40, 2000) for prompt in short]

    def predict_ms(prompts: list[PromptSummary]) -> float:
        started = time.perf_counter()
        embeddings = encoder.embed([prompt.text for prompt in prompts])
        for features in predictor.featurize(prompts, embeddings):
            predictor.predict(features)
        return 1000 * (time.perf_counter() - started)

    cases = {
        "a short prompt": [[prompt] for prompt in short],
        "a prompt of 128 tokens or more": [[prompt] for prompt in long],
        "a burst of 40 short ones": [short] * 5,
    }
    for label, batches in cases.items():
        print(f"{label}: {statistics.median(map(predict_ms, batches)):.0f} ms")


if __name__ == "__main__":
    main()
