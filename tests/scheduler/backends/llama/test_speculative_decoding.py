"""Drafts change how soon an answer is written, and nothing else."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers import CHAT, cli, client_of, events_of, http, until, user
from reciting import write_reciter
from scipy.stats import binomtest, chisquare

from benchmarks.synthetic_models import architectures
from benchmarks.synthetic_models.gguf_writer import CHATML, byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model
from scheduler.backends.engine_factory import EngineOptions, open_engine, take_engine_logs
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.draft_model import LlamaDrafter
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR, UNIT_COST
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.errors import InferQueueError
from scheduler.task import Caller, DryParams, SamplingParams, Task

pytestmark = pytest.mark.model

GREEDY = SamplingParams(temperature=0)
VOCABULARY = architectures.VOCABULARY


def ids(text):
    return [3 + byte for byte in text.encode()]


@pytest.fixture(autouse=True)
def _costs_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)
    cheap = GPU_PRIOR.scaled(0.05, 0.05)
    monkeypatch.setattr(LlamaDrafter, "_refit", lambda self: setattr(self, "cost", cheap))


@pytest.fixture
def serving(services):
    return lambda path, **options: services(path, **{"kv_tokens": 2048, "threads": 1} | options)


def ask(service, *tasks):
    """Each one's updates, joined."""
    heard = [[] for _ in tasks]
    service.submit(tasks, lambda index, update: heard[index].append(update))
    until(lambda: all(own and own[-1].result for own in heard))
    assert {own[-1].result.outcome for own in heard} == {"completed"}
    parts = ("texts", "tokens", "logprobs")
    return [
        replace(own[-1], **{part: [x for one in own for x in getattr(one, part)] for part in parts})
        for own in heard
    ]


def follower(path, tokens):
    """After a prompt of one token, it says these, and then ends."""
    return write_scripted_model(path, VOCABULARY, CHATML, np.array([*tokens, *[2] * 600]))


def test_answers_come_with_the_chances_that_the_model_gives_them(serving, tmp_path, monkeypatch):
    monkeypatch.setattr(
        CostFitter, "model", UNIT_COST
    )  # rows are free, so even poor guesses are tried
    path = architectures.write_random_model(
        tmp_path / "m.gguf", architectures.full_attention(layers=2)
    )
    plain = serving(path, speculates=False)
    drafting = serving(path, slots=1)
    letters = ids("abc")
    prompt = ids("abcabcaabbcc" * 3)
    length = 4
    narrow = {"temperature": 1.5, "top_p": 1, "min_p": 0, "top_k": 3}
    narrow["logit_bias"] = dict.fromkeys(letters, 100)
    starts = [s for n in range(length) for s in itertools.product(letters, repeat=n)]
    telling = SamplingParams(**narrow, top_logprobs=3, post_sampling=True)
    tasks = [Task(tokens=[*prompt, *start], sampling=telling, max_tokens=1) for start in starts]
    after = {
        s: dict(one.logprobs[0].top) for s, one in zip(starts, ask(plain, *tasks), strict=True)
    }
    answers = list(itertools.product(letters, repeat=length))
    chances = np.exp([sum(after[a[:n]][a[n]] for n in range(length)) for a in answers])
    likeliest = answers[chances.argmax()]
    count = 4000
    found = ask(
        drafting,
        *(
            Task(
                tokens=prompt,
                sampling=SamplingParams(**narrow, seed=seed),
                max_tokens=length,
                predicted_output=likeliest,
            )
            for seed in range(count)
        ),
    )
    accepted = sum(one.result.drafts.accepted for one in found)
    assert 500 < accepted < sum(one.result.drafts.drafted for one in found) - 500

    def fit(samples):
        counts = Counter(samples)
        seen = np.array([counts[a] for a in answers])
        due = count * chances / chances.sum()
        rare = due < 5
        every = chisquare(*([*c[~rare], c[rare].sum()] if rare.any() else c for c in (seen, due)))
        return min(every.pvalue, binomtest(counts[likeliest], count, chances.max()).pvalue)

    samples = [tuple(one.tokens) for one in found]
    assert fit(samples) > 0.001
    assert fit([likeliest] * 200 + samples[200:]) < 0.001  # it would see a leaning to the draft


REFRAIN = "the_cat_sat_on_the_mat." * 5 + "END." + "the_cat_sat_on_the_hat." * 4
KNOBS = {
    "default": {},
    "greedy": {"temperature": 0},
    "penalties": {"repeat_penalty": 1.05, "frequency_penalty": 0.6, "presence_penalty": 2.0},
    "dry": {"dry": DryParams(0.8, 1.3, 8, 200, ())},
    "mirostat": {"mirostat": 2},
    "stop": {"stop": ("mat.END",), "temperature": 0},
    "stop within a draft": {"stop": ("t.the_c",), "temperature": 0},
    "grammar": {"grammar": "start: /([a-z_]{3,30}\\.){4}/"},
    "logprobs": {"top_logprobs": 3},
    "endless": {"ignore_eos": True},
}


def test_a_seed_gives_the_same_answer_under_every_knob_and_cap(serving, tmp_path):
    path = follower(tmp_path / "m.gguf", ids(REFRAIN))
    plain = serving(path, speculates=False)
    drafting = serving(path)
    for name, knobs in KNOBS.items():
        tasks = [
            Task(
                tokens=[1],
                sampling=SamplingParams(**{"temperature": 9, "min_p": 0, "seed": seed} | knobs),
                max_tokens=cap,
                predicted_output=ids(REFRAIN),
                streams=True,
            )
            for seed, cap in enumerate((2, 3, 50, 101, 300, 300))
        ]
        found = ask(drafting, *tasks)
        right = ask(plain, *tasks)
        assert sum(one.result.drafts.accepted for one in found) > 20, name
        for one, other in zip(found, right, strict=True):
            assert (one.tokens, one.text) == (other.tokens, other.text), name
            ends = [(r.reason, r.output_tokens, r.stop) for r in (one.result, other.result)]
            assert ends[0] == ends[1] and not other.result.drafts.drafted, name
            values = [[entry.logprob for entry in each.logprobs] for each in (one, other)]
            np.testing.assert_allclose(*values, atol=1e-3)


def figures(update):
    return np.array([[e.logprob, *(value for _, value in e.top)] for e in update.logprobs])


@pytest.mark.parametrize("design", ["full", "windowed", "gpt_oss", "mla"])
def test_rejected_drafts_leave_nothing_for_pauses_or_later_turns(serving, tmp_path, design):
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, design)())
    warm = serving(path, kv_tokens=900, reuse=True)
    cold = serving(path, speculates=False)
    draw = random.Random(design)
    prompts = [ids(letter * 20) for letter in "abcde"]

    def turn(prompt):
        """A grammar dictates an answer that repeats itself, but never for long."""
        text = "".join(draw.choice(["abcdefghijklm"] * 3 + ["abcdefgxy"]) for _ in range(14))
        sampling = SamplingParams(temperature=0, top_logprobs=3, grammar=f'start: "{text}"')
        return Task(tokens=prompt, sampling=sampling, streams=True)

    for number in range(3):
        tasks = [turn(prompt) for prompt in prompts]
        found = ask(warm, *tasks)
        for one, other in zip(found, ask(cold, *tasks), strict=True):
            np.testing.assert_allclose(figures(one), figures(other), atol=0.005)
        drafts = [one.result.drafts for one in found]
        assert 50 < sum(d.accepted for d in drafts) < sum(d.drafted for d in drafts) - 50
        assert not number or any(one.result.cached_tokens > 150 for one in found)
        prompts = [[*p, *one.tokens, 50] for p, one in zip(prompts, found, strict=True)]
    assert events_of(warm, ev.Paused)


def test_the_cache_ends_where_a_stop_within_a_draft_ended_the_answer(serving, tmp_path):
    service = serving(follower(tmp_path / "m.gguf", ids(REFRAIN)), reuse=True)
    stopping = SamplingParams(temperature=0, stop=("sat",))
    (found,) = ask(service, Task(tokens=[1], sampling=stopping, predicted_output=ids(REFRAIN)))
    assert found.text == "the_cat_" and found.result.drafts.accepted
    memory = llama.llama_get_memory(service.engine.context)
    assert 1 + max(llama.llama_memory_seq_pos_max(memory, n) for n in range(8)) == len(found.tokens)


def test_recent_answers_draft_for_their_own_tenant_alone(serving, tmp_path):
    secret = random.Random(0).sample(range(40, 240), 150)  # nothing in it repeats
    service = serving(follower(tmp_path / "m.gguf", secret))

    def drafts(tenant, scope=""):
        caller = Caller(tenant=tenant, cache_scope=scope)
        return ask(service, Task(tokens=[1], sampling=GREEDY, caller=caller))[0].result.drafts

    assert drafts("ann").drafted == 0
    assert drafts("ann").accepted > 100
    for stranger in (drafts("bob"), drafts("ann/guest"), drafts("ann", None), drafts("ann", "x")):
        assert stranger == ev.DraftStats()


def test_a_draft_model_follows_answers_that_leave_its_drafts(serving, tmp_path):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    service = serving(path, draft=str(path))
    draw = random.Random(0)
    assert service.bus.header.model.draft
    cool = SamplingParams(temperature=0.12, seed=1, ignore_eos=True, top_logprobs=1)
    tasks = [
        Task(tokens=draw.choices(range(40, 240), k=60), sampling=cool, max_tokens=200)
        for _ in range(3)
    ]
    for one in ask(service, *tasks):
        # It is the same model, so its draft is wrong only where the likeliest was not sampled.
        likeliest = sum(entry.token == entry.top[0][0] for entry in one.logprobs)
        assert 0.5 * likeliest < one.result.drafts.accepted <= likeliest < 195


def test_a_draft_model_of_another_vocabulary_is_refused_at_the_start(serving, tmp_path, gguf):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention())
    shuffled = [*VOCABULARY[:50], *VOCABULARY[50:259][::-1], *VOCABULARY[259:]]
    other = write_scripted_model(tmp_path / "other.gguf", shuffled, CHATML, np.zeros(64, int))
    with pytest.raises(InferQueueError, match=r"another vocabulary.*token 50"):
        serving(path, draft=str(other))
    for command in ("serve", "doctor"):
        ran = cli(command, "--model", path, "--draft", gguf, "--port", 0)
        assert ran.status and "49152 tokens against 261" in ran.out + ran.err


def test_a_model_comes_back_without_a_draft_model_that_has_gone(tmp_path):
    path, draft = (
        architectures.write_random_model(tmp_path / n, architectures.full_attention()) for n in "ab"
    )
    engine, _ = open_engine(EngineOptions(model=str(path), draft=str(draft), threads=1))
    assert engine.drafter is not None
    engine.unload()
    draft.unlink()
    engine.reload()
    said = [log.text for log in take_engine_logs(engine, 0.0) if log.level == "error"]
    assert engine.drafter is None and "The draft model is left out" in said[-1]
    engine.close()


@pytest.mark.parametrize("design", ["hybrid", "recurrent"])
def test_a_model_that_cannot_take_tokens_back_gets_no_drafts(serving, tmp_path, design):
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, design)())
    same = SamplingParams(temperature=0, logit_bias={100: 100})
    service = serving(path, draft=str(path))
    assert "draft model is not used" in " ".join(service.bus.header.model.notices)
    (found,) = ask(service, Task(tokens=[100] * 30, sampling=same, max_tokens=50))
    assert found.result.output_tokens == 50 and not found.result.drafts.drafted
    said = " ".join(cli("doctor", "--model", path, "--port", 0).out.split())
    assert "speculation is off, since m.gguf cannot take tokens back" in said


def test_openais_prediction_is_drafted_counted_and_never_put_in_the_answer(servers, tmp_path):
    answer, first = "def area(width, height):\n    return width * height  # in metres\n", 60
    vocabulary = byte_vocabulary(VOCABULARY[260:])
    path = write_reciter(tmp_path / "m.gguf", vocabulary, CHATML, [answer], first)
    server = servers(model=str(path), threads=1, kv_tokens=512)
    probe = http(server, "POST", CHAT, json={"messages": user("x"), "max_tokens": 1}).json()
    messages = user("x" * (1 + first - probe["usage"]["prompt_tokens"]))
    expected = [{"type": "text", "text": answer.replace("return", "yield from")}]
    done = client_of(server).chat.completions.create(
        model="m",
        messages=messages,
        temperature=0,
        prediction={"type": "content", "content": expected},
    )
    details = done.usage.completion_tokens_details
    assert done.choices[0].message.content == answer
    assert details.accepted_prediction_tokens > 25 and details.rejected_prediction_tokens > 0
    counted = f'draft_tokens_total{{outcome="accepted"}} {done.timings["draft_n_accepted"]}.0'
    until(lambda: counted in http(server, "GET", "/metrics").text)
    wrong = http(server, "POST", CHAT, json={"messages": messages, "prediction": "text"})
    assert wrong.status_code == 400 and "prediction" in wrong.json()["error"]["message"]
