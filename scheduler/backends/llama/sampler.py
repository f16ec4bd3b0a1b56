"""Picks one request's next token."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import partial
from time import thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.llama import library
from scheduler.backends.llama.budget import Thoughts
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.library import llama
from scheduler.core.plan import Logprob
from scheduler.task import PENALTY_WINDOW, Sampling

_GREEDY_BELOW = 1e-3  # a lower temperature overflows the logits
_RANDOM_SEED = 0xFFFFFFFF
_MIROSTAT_TOKENS = 100
# Every answer waits while one's grammar is applied. It may take so long, and more for each token.
_MASK_ALLOWANCE_S, _MASK_S_A_TOKEN = 1.0, 0.015
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class GrammarError(Exception):
    pass


def _primed(stage: Any, tokens: Sequence[int], window: int) -> Any:
    """As on llama-server, a repetition may be one of the prompt."""
    for token in tokens[max(0, len(tokens) - window) :]:
        if token >= 0:
            llama.llama_sampler_accept(stage, token)
    return stage


def _stages(sampling: Sampling, codec: LlamaCodec, prompt: Sequence[int]) -> list[Any]:
    stages, vocabulary = [], len(codec.pieces)
    if sampling.repeat_penalty != 1:
        window = PENALTY_WINDOW if sampling.repeat_window < 0 else sampling.repeat_window
        penalties = (window, sampling.repeat_penalty, 0.0, 0.0)
        stage = llama.llama_sampler_init_penalties(vocabulary, *penalties)
        stages.append(_primed(stage, prompt, min(window, PENALTY_WINDOW)))
    if sampling.dry and "dry" in sampling.order:
        original = codec.dry_sampler(sampling.dry)
        stage = llama.llama_sampler_clone(original.made)
        stages.append(_primed(stage, prompt, sampling.dry.window))
    if sampling.frequency_penalty or sampling.presence_penalty:
        penalties = (PENALTY_WINDOW, 1.0, sampling.frequency_penalty, sampling.presence_penalty)
        stages.append(llama.llama_sampler_init_penalties(vocabulary, *penalties))
    if sampling.temperature < _GREEDY_BELOW:
        return [*stages, llama.llama_sampler_init_greedy()]
    seed = _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED
    keep = min(max(1, sampling.min_keep), vocabulary)
    makers = {
        "top_k": partial(llama.llama_sampler_init_top_k, min(sampling.top_k, vocabulary)),
        "top_p": partial(llama.llama_sampler_init_top_p, sampling.top_p, keep),
        "min_p": partial(llama.llama_sampler_init_min_p, sampling.min_p, keep),
        "temperature": partial(llama.llama_sampler_init_temp, sampling.temperature),
    }
    if sampling.xtc_probability:
        xtc = (sampling.xtc_probability, sampling.xtc_threshold, keep, seed)
        makers["xtc"] = partial(llama.llama_sampler_init_xtc, *xtc)
    if sampling.typical_p < 1:
        makers["typ_p"] = partial(llama.llama_sampler_init_typical, sampling.typical_p, keep)
    if sampling.top_n_sigma > 0:
        makers["top_n_sigma"] = partial(llama.llama_sampler_init_top_n_sigma, sampling.top_n_sigma)
    if not sampling.mirostat:
        if sampling.dynatemp_range:
            span = (sampling.temperature, sampling.dynatemp_range, sampling.dynatemp_exponent)
            makers["temperature"] = partial(llama.llama_sampler_init_temp_ext, *span)
        stages += [makers[name]() for name in sampling.order if name in makers]
        return [*stages, llama.llama_sampler_init_dist(seed)]
    target = (seed, sampling.mirostat_tau, sampling.mirostat_eta)
    return [
        *stages,
        makers["temperature"](),
        llama.llama_sampler_init_mirostat(vocabulary, *target, _MIROSTAT_TOKENS)
        if sampling.mirostat == 1
        else llama.llama_sampler_init_mirostat_v2(*target),
    ]


class Sampler:
    """It outlives a pause, so its random numbers, penalties and grammar go on where they were."""

    def __init__(self, sampling: Sampling, codec: LlamaCodec, prompt: Sequence[int] = ()) -> None:
        self._vocabulary = len(codec.pieces)
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in _stages(sampling, codec, prompt):
            llama.llama_sampler_chain_add(self._chain, stage)
        self._matcher: Any = None
        if sampling.grammar:
            self._matcher = codec.compile(sampling.grammar).made.deep_copy()
        self._post_sampling = sampling.post_sampling
        self.grammar_s, self._allowance_s = 0.0, _MASK_ALLOWANCE_S  # the first is of the last token
        self._top_logprobs = sampling.top_logprobs
        self._thoughts = Thoughts(sampling.budget, codec) if sampling.budget else None
        bias = {**sampling.logit_bias, **dict.fromkeys(codec.suppressed, -np.inf)}
        if (sampling.ignore_eos or sampling.forced_tokens) and self._matcher is None:
            bias |= dict.fromkeys(codec.ends, -np.inf)
        self._biased = np.array(list(bias), dtype=np.intp)
        self._bias = np.array(list(bias.values()), dtype=np.float32)
        self._plain = not bias and all(
            part is None for part in (self._matcher, self._top_logprobs, self._thoughts)
        )
        self._row: Any = ctypes.c_float * self._vocabulary

    @property
    def complete(self) -> bool:
        """Whether its grammar allows nothing more."""
        return self._matcher is not None and bool(self._matcher.is_stopped())

    def sample(self, context: Any, row: int) -> tuple[int, Logprob | None]:
        if self._plain:
            return library.sample(self._chain, context, row), None
        logits = np.frombuffer(self._row.from_address(library.logits_of(context, row)), np.float32)
        plain_logprobs = self._top_logprobs is not None and not self._post_sampling
        raw = logits.astype(np.float64) if plain_logprobs else None
        logits[self._biased] += self._bias
        if self._thoughts and (forced := self._thoughts.forced()) is not None:
            logits[:] = -np.inf
            logits[forced] = 0
        elif self._matcher is not None:
            self._mask(logits)
        picked = self._pick(logits) if self._post_sampling else None
        token: int = picked.token if picked else library.sample(self._chain, context, row)
        if self._matcher is not None and not self._matcher.consume_token(token):
            raise GrammarError(self._matcher.get_error())
        if self._thoughts:
            self._thoughts.note(token)
        return token, picked if raw is None else _logprob(raw, token, self._top_logprobs or 0)

    def _mask(self, logits: NDArray[np.float32]) -> None:
        began = thread_time()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.grammar_s = thread_time() - began
        self._allowance_s = min(
            _MASK_ALLOWANCE_S, self._allowance_s + _MASK_S_A_TOKEN - self.grammar_s
        )
        if self._allowance_s < 0:
            raise GrammarError("it is too slow to apply. Write it with less ambiguity or recursion")
        allowed = np.unpackbits(mask, count=self._vocabulary, bitorder="little")
        if self._matcher.is_error() or not allowed.any():
            raise GrammarError(self._matcher.get_error())
        logits[allowed == 0] = -np.inf

    def _pick(self, logits: NDArray[np.float32]) -> Logprob:
        """With the chances that the samplers left."""
        candidates = np.zeros(self._vocabulary, _CANDIDATE)
        candidates["id"], candidates["logit"] = np.arange(self._vocabulary), logits
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        found = llama.llama_token_data_array(data, self._vocabulary, -1, False)
        llama.llama_sampler_apply(self._chain, ctypes.byref(found))
        kept = ctypes.string_at(found.data, found.size * _CANDIDATE.itemsize)
        left = np.frombuffer(kept, _CANDIDATE)
        token, chance = int(left[found.selected]["id"]), float(left[found.selected]["p"])
        llama.llama_sampler_accept(self._chain, token)
        if not chance > 0:  # the greedy sampler computes none
            return Logprob(token, 0.0, [(token, 0.0)][: self._top_logprobs])
        best = left[np.argsort(-left["p"])[: self._top_logprobs]]
        top = [(int(one["id"]), math.log(one["p"])) for one in best if one["p"] > 0]
        return Logprob(token, math.log(chance), top)

    def close(self) -> None:
        llama.llama_sampler_free(self._chain)


def _logprob(logits: NDArray[np.float64], token: int, top: int) -> Logprob:
    logits -= logits.max()
    logits -= np.log(np.exp(logits).sum())
    best = sorted(np.argpartition(-logits, top)[:top].tolist(), key=lambda id: -logits[id])
    return Logprob(token, float(logits[token]), [(id, float(logits[id])) for id in best])
