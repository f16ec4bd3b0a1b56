"""Picks requests' next tokens."""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Sequence
from time import thread_time
from typing import Any

import numpy as np
from msgspec.structs import replace

from scheduler.backends.llama import bindings
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.sampling.reasoning_budget import ReasoningLimiter
from scheduler.backends.llama.sampling.sampler_chain import first_cut, repeat_window, stages_of
from scheduler.backends.llama.sampling.topk import (
    CANDIDATE,
    Candidates,
    Cutoff,
    Logits,
    TopKSampler,
    candidates_of,
    job,
)
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.backends.top_logprobs import TopLogprobs
from scheduler.core.step_plan import Logprob
from scheduler.task import SamplingParams

# A grammar may take so long to apply, and more for each token.
_MASK_ALLOWANCE_S = 1.0
_MASK_S_A_TOKEN = 0.015
_FEW_BIASES = 8  # so many are quicker one by one
_WIDEST_CUT = Cutoff(1024, -math.log(1e-5))
_USUAL_REPEAT_WINDOW = 256
_FIRST_DRAW_S = 0.01  # A costly sampler is taken to need this long, until it has been timed.
_NAN_FAILURE = "the model gave NaN. Its weights may be damaged, or overflow at this precision"
_SIZE = CANDIDATE.itemsize
_LOWEST = float(np.finfo(np.float32).min)


class _Array(ctypes.Structure):
    """A `llama_token_data_array` that takes a bare address."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


def logits_of(context: Any, rows: int, vocabulary: int) -> Logits:
    """The last step's, in llama.cpp's own memory."""
    memory: Any = (ctypes.c_float * (rows * vocabulary)).from_address(bindings.logits_of(context))
    return np.frombuffer(memory, np.float32).reshape(rows, vocabulary)


def sample(logits: Logits, samplers: dict[int, Sampler], drawer: TopKSampler) -> None:
    """Each draws from its row, which it may change."""
    address = logits.ctypes.data
    stride = logits.strides[0]
    jobs = {}
    for row, sampler in samplers.items():
        sampler.compute_mask()
        if math.isnan(logits[row, 0]):  # A NaN in any layer reaches every logit.
            sampler.failure = _NAN_FAILURE
            continue
        began = thread_time() if sampler.costly else 0.0
        if sampler.edits:
            sampler.edit(logits[row])
        if sampler.cut is not None and not sampler.failure:
            jobs[row] = sampler.job(address + row * stride)
        if sampler.costly:
            sampler.draw_s = thread_time() - began
    drawn = dict(zip(jobs, drawer.draw([*jobs.values()]), strict=True))
    for row, sampler in samplers.items():
        began = thread_time() if sampler.costly else 0.0
        if not sampler.failure:
            token = drawn.get(row, -1)
            sampler.follow(token if token >= 0 else sampler.draw_among_all(logits[row]))
        if sampler.costly:
            sampler.draw_s += thread_time() - began


def _cut_of(sampling: SamplingParams, vocabulary: int) -> Cutoff | None:
    """A cut that may keep most of the vocabulary saves nothing, and its time could not be told."""
    cut = None if sampling.post_sampling else first_cut(sampling, vocabulary)
    return (
        cut if cut and cut.best <= _WIDEST_CUT.best and cut.margin <= _WIDEST_CUT.margin else None
    )


def is_costly(sampling: SamplingParams, vocabulary: int) -> bool:
    """Whether making its sampler, or drawing a token, can take far longer than is usual."""
    return (
        _cut_of(sampling, vocabulary) is None
        or sampling.grammar is not None
        or sampling.top_logprobs is not None
        or len(sampling.logit_bias) > _FEW_BIASES
        or repeat_window(sampling) > _USUAL_REPEAT_WINDOW
    )


class Sampler:
    """It outlives a pause, so its random numbers, penalties and grammar go on where they were."""

    def __init__(
        self,
        sampling: SamplingParams,
        codec: LlamaCodec,
        prompt: Sequence[int] = (),
        written: Sequence[int] = (),
    ) -> None:
        """It goes on after what was `written`, with random numbers that are not those again."""
        if written and sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + len(written))
        # Of the last token:
        self.token = 0
        self.failure = ""
        self.logprob: Logprob | None = None

        self._vocabulary = len(codec.pieces)
        self.costly = is_costly(sampling, self._vocabulary)  # Only such a sampler is timed.
        self.mask_s = 0.0
        self.draw_s = _FIRST_DRAW_S if self.costly else 0.0
        self._mask: bytes | None = None  # The tokens that its grammar allows next, once known.
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        self._address = ctypes.cast(self._chain, ctypes.c_void_p).value
        for stage in stages_of(sampling, codec, prompt):
            llama.llama_sampler_chain_add(self._chain, stage)
        self._matcher: Any = None
        if sampling.grammar:
            self._matcher = codec.compile_grammar(sampling.grammar).native.deep_copy()
        self._allowance_s = _MASK_ALLOWANCE_S
        self._post_sampling = sampling.post_sampling
        self._top_logprobs = sampling.top_logprobs
        self._raw: Logits | None = None
        self._thoughts = ReasoningLimiter(sampling.budget, codec) if sampling.budget else None
        bias = {**sampling.logit_bias, **dict.fromkeys(codec.suppressed_tokens, -np.inf)}
        if (sampling.ignore_eos or sampling.forced_tokens) and self._matcher is None:
            bias |= dict.fromkeys(codec.eog_tokens, -np.inf)
        self._biased = np.array(list(bias), dtype=np.intp)
        self._bias = np.array(list(bias.values()), dtype=np.float32)
        few = len(bias) <= _FEW_BIASES and all(one == -np.inf for one in bias.values())
        self._barred = list(bias) if few else None
        self._tokens_to_minimum = sampling.min_tokens
        self._endings = [*codec.eog_tokens, *sampling.stop_tokens]

        # A penalty changes a token's rank, so all that may have one go past the shortlist.
        self.cut = _cut_of(sampling, self._vocabulary)
        self._aside: Candidates | None = None
        self._penalizes = self.cut is not None and bool(
            sampling.repeat_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
        )
        self._seen = {t for t in prompt[max(0, len(prompt) - repeat_window(sampling)) :] if t >= 0}
        self._penalized = array("l", self._seen)
        self.edits = bool(bias or self._penalizes or sampling.min_tokens) or any(
            part is not None for part in (self._matcher, self._top_logprobs, self._thoughts)
        )
        for token in written:
            if self._thoughts:
                self._thoughts.forced()
            bindings.accept(self._address, token)
            self.follow(token)

    @property
    def complete(self) -> bool:
        """Whether its grammar allows nothing more."""
        return self._matcher is not None and bool(self._matcher.is_stopped())

    def edit(self, logits: Logits) -> None:
        if self._top_logprobs is not None and not self._post_sampling:
            self._raw = logits.copy()
        if self._barred is None:
            logits[self._biased] += self._bias
        for token in self._barred or ():
            logits[token] = -math.inf
        if self._thoughts and (forced := self._thoughts.forced()) is not None:
            logits[:] = -np.inf
            logits[forced] = 0
        elif self._matcher is not None:
            self._apply_mask(logits)
        if self._tokens_to_minimum > 0:
            self._bar_endings(logits)
        if self._penalized and self._penalizes:
            ids = np.array(self._penalized, np.intp)
            ids = ids[logits[ids] != -np.inf]
            self._aside = candidates_of(ids, logits[ids])
            logits[ids] = -np.inf

    def _bar_endings(self, logits: Logits) -> None:
        """Keep the answer from ending, unless its grammar allows nothing else."""
        original = logits[self._endings]
        logits[self._endings] = -np.inf
        if logits.max() == -np.inf:
            logits[self._endings] = original

    @property
    def needs_mask(self) -> bool:
        return self._matcher is not None and self._mask is None

    def compute_mask(self) -> None:
        """It needs no logits, so it may be done before the step, and on another thread."""
        if self.needs_mask:
            began = thread_time()
            self._mask = self._matcher.compute_bitmask()
            self.mask_s = thread_time() - began
            self._allowance_s = min(
                _MASK_ALLOWANCE_S, self._allowance_s + _MASK_S_A_TOKEN - self.mask_s
            )

    def _apply_mask(self, logits: Logits) -> None:
        assert self._mask is not None
        mask = np.frombuffer(self._mask, np.uint8)
        barred = np.unpackbits(~mask, count=self._vocabulary, bitorder="little").view(np.bool_)
        if self._allowance_s < 0:
            self._fail("it is too slow to apply. Write it with less ambiguity or recursion")
        elif self._matcher.is_error() or barred.all():
            self._fail(self._matcher.get_error())
        np.copyto(logits, -np.inf, where=barred)

    def _fail(self, cause: str) -> None:
        self.failure = f"its grammar could not go on: {cause}"[:200]

    def job(self, logits: int) -> bytes:
        assert self.cut is not None
        aside = (0, 0) if self._aside is None else (self._aside.ctypes.data, len(self._aside))
        return job(self._address, *self.cut, logits, *aside)

    def draw_among_all(self, logits: Logits) -> int:
        if self._aside is not None:
            logits[self._aside["id"]] = self._aside["logit"]
        # XTC and typical sampling can pick a token of no probability, so barred ones are left out.
        allowed = np.flatnonzero(logits != -np.inf)
        ids = allowed if len(allowed) else np.arange(self._vocabulary)
        candidates = candidates_of(ids, logits[ids])
        left = _Array(candidates.ctypes.data, len(candidates), -1, False)
        bindings.apply(self._address, ctypes.addressof(left))
        token = ctypes.c_int32.from_address(left.data + left.selected * _SIZE).value
        if self._post_sampling:
            self.logprob = _as_sampled(left, self._top_logprobs)
        bindings.accept(self._address, token)
        return token

    def follow(self, token: int) -> None:
        """One that its chain has accepted."""
        self.token = token
        self._mask = None
        if not self.edits:
            return
        self._tokens_to_minimum -= 1
        if self._raw is not None:
            self.logprob = _logprob(self._raw, token, self._top_logprobs or 0)
        if self._penalizes and token not in self._seen:
            self._seen.add(token)
            self._penalized.append(token)
        if self._matcher is not None and not self._matcher.consume_token(token):
            self._fail(self._matcher.get_error())
        elif self._thoughts:
            self._thoughts.note(token)

    def close(self) -> None:
        llama.llama_sampler_free(self._chain)


def _as_sampled(found: _Array, top: int | None) -> Logprob:
    """With the chances that the samplers left."""
    left = np.frombuffer(ctypes.string_at(found.data, found.size * _SIZE), CANDIDATE)
    token = int(left[found.selected]["id"])
    chance = float(left[found.selected]["p"])
    if not chance > 0:  # the greedy sampler computes none
        return Logprob(token, 0.0, [(token, 0.0)][:top])
    best = left[np.argsort(-left["p"])[:top]]
    best = best[best["p"] > 0]
    others = TopLogprobs(best["id"].tolist(), map(math.log, best["p"].tolist()))
    return Logprob(token, math.log(chance), others)


def _logprob(logits: Logits, token: int, top: int) -> Logprob:
    """It spoils the logits."""
    count = min(max(1, top), len(logits))
    ids = np.flatnonzero(logits >= max(np.partition(logits, -count)[-count], _LOWEST))
    ids = ids[np.argsort(-logits[ids], kind="stable")[:top]]
    best = logits[ids].astype(np.float64)
    own = float(logits[token])
    highest = float(logits.max())
    logits -= highest
    total = highest + math.log(np.exp(logits, out=logits).sum())
    return Logprob(token, own - total, TopLogprobs(ids.tolist(), (best - total).tolist()))
