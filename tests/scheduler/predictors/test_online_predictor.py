"""The shipped head, and what the predictor learns from answers, with real DistilBERT."""

import random

import numpy as np
import pytest
from helpers import FORMATS, user

from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.online.saved_state import load_predictor, save_predictor
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from workloads.predictor_eval.accuracy_metrics import kendall_tau
from workloads.traffic import built_in_prompts

pytestmark = pytest.mark.model

TITLE = "### Task: Write a long, detailed and thorough heading for the chat below.\n{}\n### End"


@pytest.fixture(scope="module")
def head():
    return RegressionHead.load(SHIPPED_HEAD)


@pytest.fixture(scope="module")
def featurize(head, embed):
    """A function from chats, or the texts of one-message chats, to the predictor's inputs."""

    def featurize(chats):
        chats = [user(chat) if isinstance(chat, str) else chat for chat in chats]
        summaries = [PromptSummary.from_messages(chat) for chat in chats]
        embeddings = embed([summary.text for summary in summaries])
        return OnlinePredictor(head).featurize(summaries, embeddings)

    return featurize


@pytest.fixture(scope="module")
def prompts(featurize):
    return featurize(texts_of(built_in_prompts.draw(200, "mixed", random.Random(0))))


def texts_of(rows):
    return [row.prompt_summary.text for row in rows]


def median(predictor, prompt):
    return predictor.predict(prompt)[0].quantile(0.5)


def typical_ratio(predictor, untaught, prompts):
    """How many times longer `predictor` expects answers to be than `untaught` does."""
    return np.median([median(predictor, prompt) / median(untaught, prompt) for prompt in prompts])


def test_the_shipped_head_is_small_and_ranks_prompts_that_it_never_saw(head, featurize):
    assert SHIPPED_HEAD.stat().st_size < 5_000_000
    predictor = OnlinePredictor(head)
    sizes = []
    medians = []
    for size, rows in enumerate(built_in_prompts.by_answer_size().values()):
        medians += [median(predictor, prompt) for prompt in featurize(texts_of(rows[:30]))]
        sizes += [size] * 30
    assert kendall_tau(sizes, medians) > 0.65


def test_the_end_of_a_long_prompt_and_the_last_turn_of_a_chat_are_read(head, featurize):
    filler = "The committee met on Tuesday and discussed the budget for the coming year. " * 200
    brief = "Did they meet? Answer yes or no in one word."
    long = "Write a detailed essay of 1500 words on this."
    answer = {"role": "assistant", "content": "Done."}

    def predicted(chat):
        return median(OnlinePredictor(head), featurize([chat])[0])

    assert 3 * predicted(filler + brief) < predicted(filler + long)
    ends_brief = [*user(long), answer, *user(brief)]
    ends_long = [*user(brief), answer, *user(long)]
    assert 3 * predicted(ends_brief) < predicted(ends_long)


@pytest.mark.parametrize("earlier_answers", [0, 600])
def test_50_answers_adapt_it_to_a_model_three_times_as_wordy(head, prompts, earlier_answers):
    predictor = OnlinePredictor(head)
    untaught = OnlinePredictor(head)
    rng = random.Random(1)
    for factor, count in ((1, earlier_answers), (3, 50)):
        for prompt in rng.choices(prompts[:100], k=count):
            tokens = round(1 + factor * median(untaught, prompt) * rng.lognormvariate(0, 0.5))
            predictor.learn(prompt, tokens, censored=False)
    assert typical_ratio(predictor, untaught, prompts[100:]) == pytest.approx(3, rel=0.2)


def test_a_recurring_prompt_is_learned_without_unlearning_the_rest(head, featurize, prompts):
    predictor = OnlinePredictor(head)
    untaught = OnlinePredictor(head)
    rng = random.Random(2)
    titles = featurize(
        [TITLE.format(text) for text in texts_of(built_in_prompts.all_prompts()[::7])]
    )
    for title, other in zip(titles[:25], prompts, strict=False):
        predictor.learn(title, rng.randint(6, 12), censored=False)
        tokens = round(1 + median(untaught, other) * rng.lognormvariate(0, 0.5))
        predictor.learn(other, tokens, censored=False)
    for title in titles[25:]:
        assert median(untaught, title) > 80
        assert 5 < median(predictor, title) < 16
    assert typical_ratio(predictor, untaught, prompts[100:]) == pytest.approx(1, abs=0.35)


def test_cut_off_answers_are_not_taken_for_short_ones_and_intervals_calibrate(head, prompts):
    predictor = OnlinePredictor(head)
    untaught = OnlinePredictor(head)
    rng = random.Random(3)
    in_interval = []
    for number, prompt in enumerate(rng.choices(prompts, k=1500)):
        prompt = prompt._replace(template=number)
        tokens = round(1 + median(untaught, prompt) * rng.lognormvariate(0, 1.2))
        low, _, high = predictor.predict(prompt)[0].interval()
        in_interval.append(low <= tokens <= high)
        cap = rng.choice([10, 100_000])
        predictor.learn(prompt, min(tokens, cap), censored=tokens > cap)
    assert 0.74 < np.mean(in_interval[300:]) < 0.86
    assert typical_ratio(predictor, untaught, prompts) == pytest.approx(1, abs=0.25)


def test_a_simpler_learner_takes_over_when_it_does_better(head, prompts):
    predictor = OnlinePredictor(head)
    for prompt in prompts[:80]:
        predictor.learn(prompt, 64, censored=False)
    assert predictor.best_learner != "distilbert"
    assert predictor.predict(prompts[150])[1] == predictor.best_learner


def test_saved_state_comes_back_the_same_and_version_1_still_loads(head, prompts, tmp_path):
    predictor = OnlinePredictor(head)
    for prompt in prompts[:20]:
        predictor.learn(prompt, 900, censored=False)
    save_predictor(predictor, tmp_path / "state.npz")
    loaded = load_predictor(head, tmp_path / "state.npz")
    assert median(loaded, prompts[50]) == median(predictor, prompts[50])

    version_1 = load_predictor(head, FORMATS / "state-1.npz")
    assert version_1.answers == 20
    assert median(version_1, prompts[50]) > 1.5 * median(OnlinePredictor(head), prompts[50])
