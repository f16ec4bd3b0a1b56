"""Picks one request's next token."""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.llama import library
from scheduler.backends.llama.budget import Thoughts
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.library import llama
from scheduler.core.plan import Logprob
from scheduler.task import Sampling

_GREEDY_BELOW = 1e-3  # a lower temperature overflows the logits
_RANDOM_SEED = 0xFFFFFFFF
_PENALTY_WINDOW = 4096
_MIROSTAT_TOKENS = 100


class GrammarError(Exception):
    pass


def _stages(sampling: Sampling, vocabulary: int) -> list[Any]:
    stages = []
    if sampling.repeat_penalty != 1:
        window = _PENALTY_WINDOW if sampling.repeat_window < 0 else sampling.repeat_window
        penalties = (window, sampling.repeat_penalty, 0.0, 0.0)
        stages.append(llama.llama_sampler_init_penalties(vocabulary, *penalties))
    if sampling.frequency_penalty or sampling.presence_penalty:
        penalties = (_PENALTY_WINDOW, 1.0, sampling.frequency_penalty, sampling.presence_penalty)
        stages.append(llama.llama_sampler_init_penalties(vocabulary, *penalties))
    if sampling.temperature < _GREEDY_BELOW:
        return [*stages, llama.llama_sampler_init_greedy()]
    seed = _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED
    makers = {
        "top_k": partial(llama.llama_sampler_init_top_k, min(sampling.top_k, vocabulary)),
        "top_p": partial(llama.llama_sampler_init_top_p, sampling.top_p, 1),
        "min_p": partial(llama.llama_sampler_init_min_p, sampling.min_p, 1),
        "temperature": partial(llama.llama_sampler_init_temp, sampling.temperature),
    }
    if sampling.xtc_probability:
        xtc = (sampling.xtc_probability, sampling.xtc_threshold, 1, seed)
        makers["xtc"] = partial(llama.llama_sampler_init_xtc, *xtc)
    if not sampling.mirostat:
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

    def __init__(self, sampling: Sampling, codec: LlamaCodec) -> None:
        self._vocabulary = len(codec.pieces)
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in _stages(sampling, self._vocabulary):
            llama.llama_sampler_chain_add(self._chain, stage)
        self._matcher = (
            codec.compile(sampling.grammar).matcher.deep_copy() if sampling.grammar else None
        )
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
        raw = None if self._top_logprobs is None else logits.astype(np.float64)
        logits[self._biased] += self._bias
        if self._thoughts and (forced := self._thoughts.forced()) is not None:
            logits[:] = -np.inf
            logits[forced] = 0
        elif self._matcher is not None:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(mask, count=self._vocabulary, bitorder="little")
            if self._matcher.is_error() or not allowed.any():
                raise GrammarError(self._matcher.get_error())
            logits[allowed == 0] = -np.inf
        token: int = library.sample(self._chain, context, row)
        if self._matcher is not None and not self._matcher.consume_token(token):
            raise GrammarError(self._matcher.get_error())
        if self._thoughts:
            self._thoughts.note(token)
        return token, None if raw is None else _logprob(raw, token, self._top_logprobs or 0)

    def close(self) -> None:
        llama.llama_sampler_free(self._chain)


def _logprob(logits: NDArray[np.float64], token: int, top: int) -> Logprob:
    logits -= logits.max()
    logits -= np.log(np.exp(logits).sum())
    best = sorted(np.argpartition(-logits, top)[:top].tolist(), key=lambda id: -logits[id])
    return Logprob(token, float(logits[token]), [(id, float(logits[id])) for id in best])
