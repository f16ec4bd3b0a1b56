"""Proposing drafts, choosing their lengths, and how the work that they save affects the queue."""

import itertools
import random

import pytest

from scheduler.core.cost_model import BATCH_SIZES, GPU_PRIOR, CostModel, StepWork
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import Settings
from scheduler.core.spec_decode.acceptance_rates import AcceptanceRates
from scheduler.core.spec_decode.draft_lengths import DraftCandidate, choose_draft_lengths
from scheduler.core.spec_decode.ngram_index import RecentAnswers
from scheduler.core.spec_decode.ngram_proposer import PRIOR_ACCEPTANCE_RATES, NgramProposer
from scheduler.simulation.simulator import SimulatedRequest, simulate

LINEAR = CostModel(tuple(0.01 * n for n in BATCH_SIZES))  # A draft costs what a token does.


def tokens_per_s(candidates, lengths, work, cost):
    tokens = work.decodes + sum(sum(candidates[id].chances[:n]) for id, n in lengths.items())
    return tokens / cost.batch_s(work.decodes + sum(lengths.values()))


@pytest.mark.parametrize("seed", range(40))
def test_no_other_lengths_give_more_tokens_for_the_steps_cost(seed):
    rng = random.Random(seed)
    rises = (rng.random() ** 3 * 0.01 for _ in BATCH_SIZES[1:])
    cost = CostModel(tuple(itertools.accumulate(rises, initial=0.01)))
    work = StepWork(3, 0)
    candidates = {}
    for id in range(3):
        chances = (rng.random() ** 0.3 for _ in range(rng.randint(0, 5)))
        candidates[id] = DraftCandidate(list(itertools.accumulate(chances, float.__mul__)), 0)
    rows = rng.randint(0, 12)
    added_s = rng.choice([0.002, 0.01, 1.0])

    def allowed(lengths):
        count = sum(lengths.values())
        return count <= rows and cost.batch_s(3 + count) - cost.batch_s(3) <= added_s

    ranges = [range(len(candidate.chances) + 1) for candidate in candidates.values()]
    all_lengths = [dict(enumerate(lengths)) for lengths in itertools.product(*ranges)]
    best = max(tokens_per_s(candidates, each, work, cost) for each in all_lengths if allowed(each))
    choice = choose_draft_lengths(candidates, work, cost, rows, added_s)
    plain = tokens_per_s(candidates, {}, work, cost)
    assert allowed(choice.lengths) and choice.work.decodes == 3 + sum(choice.lengths.values())
    found = tokens_per_s(candidates, choice.lengths, work, cost)
    assert found == pytest.approx(best if best > 1.03 * plain else plain)
    assert choice.speedup == pytest.approx(found / plain)


def test_nothing_is_drafted_where_rows_or_a_draft_model_cost_what_they_save():
    sure = {1: DraftCandidate([0.99**n for n in range(1, 9)], 0, needs_draft_model=True)}
    work = StepWork(1, 0)
    assert not choose_draft_lengths(sure, work, LINEAR, 64, 1.0).lengths
    assert not choose_draft_lengths(sure, work, GPU_PRIOR, 64, 1.0, drafter=GPU_PRIOR).lengths
    assert choose_draft_lengths(
        sure, work, GPU_PRIOR, 64, 1.0, GPU_PRIOR.scaled(0.1, 0.1)
    ).lengths == {1: 8}


def foreseen(proposer, answer):
    """Returns how many of an answer's tokens the proposer gets right."""
    right = 0
    for token in answer:
        proposed, _ = proposer.propose(1, 0.0)
        if proposed == [token]:
            right += 1
        proposer.append(token)
    return right


@pytest.mark.parametrize("source", ["prompt", "prediction", "recent"])
def test_an_edit_of_known_text_is_foreseen_but_for_its_changes(source):
    rng = random.Random(source)
    text = rng.choices(range(1000), k=600)
    edited = [token if at % 60 else 2000 + at for at, token in enumerate(text, 30)]
    recent = RecentAnswers()
    recent.add("ann", text if source == "recent" else [1])
    prompt = text if source == "prompt" else []
    prediction = text if source == "prediction" else []
    assert (
        foreseen(
            NgramProposer(
                prompt,
                prediction,
                recent.for_tenant("ann"),
                AcceptanceRates(PRIOR_ACCEPTANCE_RATES),
            ),
            edited,
        )
        >= 570
    )
    assert (
        foreseen(
            NgramProposer(
                [], [], recent.for_tenant("bob"), AcceptanceRates(PRIOR_ACCEPTANCE_RATES)
            ),
            edited,
        )
        < 5
    )


def test_proposals_that_keep_failing_lose_their_chance():
    rng = random.Random(0)
    model_rates = AcceptanceRates(PRIOR_ACCEPTANCE_RATES)
    proposer = NgramProposer([], [], None, model_rates)
    for _ in range(300):  # The same three tokens are always followed by another.
        for token in (1, 2, 3, rng.randrange(10, 10_000)):
            proposer.append(token)
    fresh = NgramProposer([1, 2, 3, 4, 5], [], None, model_rates)
    for token in (9, 1, 2, 3):
        fresh.append(token)
    tokens, chances = fresh.propose(1, 0.0)
    assert tokens == [4] and chances[0] < 0.05


def request(arrival_s, tokens, tenant="local", **fields):
    return SimulatedRequest(
        arrival_s, 20, tokens, LengthDistribution.exactly(tokens), tenant=tenant, **fields
    )


def end_times(requests, cost, **settings):
    request_log = simulate(requests, Settings(slots=1, **settings), cost)
    return {record.arrival.id: record.end.t for record in request_log.ended}


def test_the_simulator_drafts_only_where_it_pays():
    plain = [request(0, 1000)]
    edit = [request(0, 1000, draft_guesses=(950, 25))]
    assert end_times(edit, GPU_PRIOR)[0] < 0.3 * end_times(plain, GPU_PRIOR)[0]
    assert end_times(edit, LINEAR)[0] == pytest.approx(end_times(plain, LINEAR)[0])


@pytest.mark.parametrize(("draft_guesses", "first"), [((0, 0), 17), ((570, 15), 16)])
def test_a_longer_answer_goes_first_once_similar_ones_have_proved_quick(draft_guesses, first):
    edits = [
        request(20 * n, 600, draft_guesses=draft_guesses, has_prediction=True) for n in range(10)
    ]
    prose = [request(20 * n + 10, 300) for n in range(5)]
    contenders = [
        request(300, 50),
        request(300.1, 600, draft_guesses=draft_guesses, has_prediction=True),
    ]
    found = end_times([*edits, *prose, *contenders, request(300.1, 300)], GPU_PRIOR, policy="sejf")
    assert min((16, 17), key=found.get) == first
