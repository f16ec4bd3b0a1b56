"""The top-k fast path picks the same tokens as llama.cpp's chain on the whole vocabulary."""

from types import SimpleNamespace

import numpy as np
import pytest

from scheduler.backends.llama.sampling import sampler, topk
from scheduler.task import SamplingParams

pytestmark = pytest.mark.model

SAMPLING_CASES = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    {"top_k": 500, "min_p": 0, "top_p": 1, "temperature": 2},
    {"top_k": 0, "top_p": 1, "min_p": 0.01, "min_keep": 5},
    {"top_k": 0},
    {"order": ("temperature", "top_k", "top_p"), "temperature": 3},
    {"repeat_penalty": 1.4, "repeat_window": 8},
    {"repeat_penalty": 0.5, "top_k": 3},
    {"presence_penalty": -2.0, "frequency_penalty": 0.5, "top_k": 4},
    {"temperature": 0, "frequency_penalty": 2.0},
    {"logit_bias": {7: 9.0, 8: -np.inf}, "ignore_eos": True},
    {"top_k": 2**63, "top_p": 1},
    {"top_k": 0, "top_p": 1, "min_keep": 10**30},
    {"top_logprobs": 4},
]


def make_samplers(vocab_size):
    """Return a sampler for each case, by its row. Every sixth row is left without one."""
    codec = SimpleNamespace(pieces=[b""] * vocab_size, suppressed_tokens=(), eog_tokens=(2,))
    return {
        case + case // 5: sampler.Sampler(SamplingParams(**fields, seed=case), codec, range(9))
        for case, fields in enumerate(SAMPLING_CASES)
    }


@pytest.mark.parametrize(
    ("vocab_size", "mean_logit"), [(90, 0), (1000, -30), (5000, 0), (4096, -6), (9, 0)]
)
def test_rows_with_mixed_parameters_pick_as_the_whole_chain_does(
    monkeypatch, vocab_size, mean_logit
):
    assert not topk.MISSING_EXTENSION_NOTICE
    monkeypatch.setattr(topk, "_MIN_LOGITS_FOR_HELPERS", 0)
    topk_sampler = topk.TopKSampler(vocab_size, spare_cores=vocab_size % 3)
    fast = make_samplers(vocab_size)
    monkeypatch.setattr(sampler, "first_cutoff", lambda *_: None)
    slow = make_samplers(vocab_size)
    last_row = max(fast)
    rng = np.random.default_rng(vocab_size)
    preference = 2 * rng.standard_normal(vocab_size)  # Tokens then repeat, so penalties matter.
    for _ in range(60):
        noise = rng.standard_normal((last_row + 1, vocab_size))
        logits = (mean_logit + preference + noise).astype("f")
        sampler.sample_rows(logits.copy(), fast, topk_sampler)
        sampler.sample_rows(logits.copy(), slow, topk_sampler)
        assert [s.token for s in fast.values()] == [s.token for s in slow.values()]

        reported = fast[last_row].logprob
        expected = logits[last_row].astype(float)
        expected -= np.logaddexp.reduce(expected)
        assert [token for token, _ in reported.top] == np.argsort(-expected)[:4].tolist()
        assert reported.logprob == pytest.approx(expected[reported.token], abs=1e-4)
    for opened in (*fast.values(), *slow.values()):
        opened.close()
