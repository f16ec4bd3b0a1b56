"""A sampler picks from its shortlist what llama.cpp's chain picks from the whole vocabulary."""

from types import SimpleNamespace

import numpy as np
import pytest

from scheduler.backends.llama.sampling import sampler, topk
from scheduler.task import SamplingParams

pytestmark = pytest.mark.model

SETTINGS = [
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


@pytest.mark.parametrize(("width", "level"), [(90, 0), (1000, -30), (5000, 0), (4096, -6), (9, 0)])
def test_rows_of_mixed_settings_pick_as_the_whole_chain_does(monkeypatch, width, level):
    codec = SimpleNamespace(pieces=[b""] * width, suppressed=(), ends=(2,))

    def samplers():
        return {  # with rows between that nobody samples
            number + number // 5: sampler.Sampler(
                SamplingParams(**own, seed=number), codec, range(9)
            )
            for number, own in enumerate(SETTINGS)
        }

    monkeypatch.setattr(topk, "_WORTH_HELP", 0)
    assert not topk.UNBUILT
    short = samplers()
    drawer = topk.TopKSampler(width, spare_cores=width % 3)
    monkeypatch.setattr(sampler, "first_cut", lambda *_: None)
    whole = samplers()
    draw = np.random.default_rng(width)
    leaning = 2 * draw.standard_normal(width)  # so that tokens repeat, and penalties matter
    for _ in range(60):
        logits = (level + leaning + draw.standard_normal((max(short) + 1, width))).astype("f")
        sampler.sample(logits.copy(), short, drawer)
        sampler.sample(logits.copy(), whole, drawer)
        assert [one.token for one in short.values()] == [one.token for one in whole.values()]
        told = short[max(short)].logprob
        row = logits[-1].astype(float)
        row -= np.logaddexp.reduce(row)
        assert [token for token, _ in told.top] == np.argsort(-row)[:4].tolist()
        assert told.logprob == pytest.approx(row[told.token], abs=1e-4)
    for one in (*short.values(), *whole.values()):
        one.close()
