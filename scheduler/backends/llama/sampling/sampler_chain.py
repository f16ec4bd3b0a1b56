"""Makes llama.cpp's chain of samplers from a request's settings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.sampling.topk import Cutoff
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.task import MAX_PENALTY_WINDOW, SamplingParams

_GREEDY_BELOW = 1e-3  # a lower temperature overflows the logits
_RANDOM_SEED = 0xFFFFFFFF
_MIROSTAT_TOKENS = 100
_ROUNDING = 1e-3
_INFILL_TOKENS = 100  # That sampler compares every pair of its candidates.
_LEAST_XTC_THRESHOLD = 1e-30  # At 0, XTC would pick a token that `logit_bias` bans.


def repeat_window(sampling: SamplingParams) -> int:
    """The last tokens of the prompt that are penalized from the start."""
    window = MAX_PENALTY_WINDOW if sampling.repeat_window < 0 else sampling.repeat_window
    return min(window, MAX_PENALTY_WINDOW) if sampling.repeat_penalty != 1 else 0


def _primed(stage: Any, tokens: Sequence[int], window: int) -> Any:
    """As on llama-server, a repetition may be one of the prompt."""
    for token in tokens[max(0, len(tokens) - window) :]:
        if token >= 0:
            llama.llama_sampler_accept(stage, token)
    return stage


def stages_of(sampling: SamplingParams, codec: LlamaCodec, prompt: Sequence[int]) -> list[Any]:
    stages = []
    vocabulary = len(codec.pieces)
    if sampling.repeat_penalty != 1:
        window = MAX_PENALTY_WINDOW if sampling.repeat_window < 0 else sampling.repeat_window
        penalties = (window, sampling.repeat_penalty, 0.0, 0.0)
        stage = llama.llama_sampler_init_penalties(vocabulary, *penalties)
        stages.append(_primed(stage, prompt, repeat_window(sampling)))
    if sampling.dry and "dry" in sampling.order:
        original = codec.dry_sampler(sampling.dry)
        stage = llama.llama_sampler_clone(original.native)
        stages.append(_primed(stage, prompt, sampling.dry.window))
    if sampling.frequency_penalty or sampling.presence_penalty:
        penalties = (MAX_PENALTY_WINDOW, 1.0, sampling.frequency_penalty, sampling.presence_penalty)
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
        threshold = max(sampling.xtc_threshold, _LEAST_XTC_THRESHOLD)
        xtc = (sampling.xtc_probability, threshold, keep, seed)
        makers["xtc"] = partial(llama.llama_sampler_init_xtc, *xtc)
    if sampling.typical_p < 1:
        makers["typ_p"] = partial(llama.llama_sampler_init_typical, sampling.typical_p, keep)
    if sampling.top_n_sigma > 0:
        makers["top_n_sigma"] = partial(llama.llama_sampler_init_top_n_sigma, sampling.top_n_sigma)
    if not sampling.mirostat:
        if sampling.dynatemp_range:
            span = (sampling.temperature, sampling.dynatemp_range, sampling.dynatemp_exponent)
            makers["temperature"] = partial(llama.llama_sampler_init_temp_ext, *span)
        for name in sampling.order:
            if name in makers:
                stages.append(makers[name]())
            elif name == "infill" and codec.fim and sampling.may_end_at_any_token:
                stages += [llama.llama_sampler_init_top_k(_INFILL_TOKENS), codec.infill_sampler()]
        return [*stages, llama.llama_sampler_init_dist(seed)]
    target = (seed, sampling.mirostat_tau, sampling.mirostat_eta)
    return [
        *stages,
        makers["temperature"](),
        llama.llama_sampler_init_mirostat(vocabulary, *target, _MIROSTAT_TOKENS)
        if sampling.mirostat == 1
        else llama.llama_sampler_init_mirostat_v2(*target),
    ]


def first_cut(sampling: SamplingParams, vocabulary: int) -> Cutoff | None:
    """What the chain keeps after its penalties. None, if it may need the whole vocabulary."""
    if sampling.dry and "dry" in sampling.order:
        return None
    if sampling.temperature < _GREEDY_BELOW:
        return Cutoff(1)
    acts = {
        "top_k": sampling.top_k > 0,
        "top_p": sampling.top_p < 1,
        "min_p": sampling.min_p > 0,
        "temperature": True,
        "infill": True,
        "xtc": sampling.xtc_probability > 0,
        "typ_p": sampling.typical_p < 1,
        "top_n_sigma": sampling.top_n_sigma > 0,
    }
    match [name for name in sampling.order if acts.get(name) and not sampling.mirostat]:
        case ["top_k", *_]:
            return Cutoff(min(sampling.top_k, vocabulary))
        case ["temperature", "top_k", *_] if not sampling.dynatemp_range:
            return Cutoff(min(sampling.top_k, vocabulary))
        case ["min_p", *_]:
            keep = min(max(1, sampling.min_keep), vocabulary)
            return Cutoff(keep, _ROUNDING - math.log(sampling.min_p))
    return None
