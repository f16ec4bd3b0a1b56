"""Runs the small draft model of speculative decoding, in a llama.cpp context of its own."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import numpy as np

from scheduler.backends.interface import EngineOptions, RequestTokens
from scheduler.backends.llama import bindings
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler, can_truncate
from scheduler.backends.llama.loading.model_loader import load_model
from scheduler.backends.llama.sampling.sampler import last_logits
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.errors import InferQueueError
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS, LoadOptions, MemoryLayout
from scheduler.models.sources.pull import check_gguf

_MAX_KV_TOKENS = 32768
# The models of one family pad their vocabularies to different sizes, within this many tokens.
_MAX_VOCABULARY_PADDING = 128
# The draft model's cost model is fitted again each time that it has run for this long.
_REFIT_AFTER_S = 1.0
# Warming up runs steps of these sizes. Only the long one is timed as a prefill.
_WARM_UP_PREFILL_TOKENS = 48
_WARM_UP_STEPS = (1, 1, 1, 2, 4, _WARM_UP_PREFILL_TOKENS, 1)


def _draft_options(target: LoadOptions, kv_tokens: int) -> LoadOptions:
    return LoadOptions(
        slots=target.slots,
        kv_tokens=min(kv_tokens, _MAX_KV_TOKENS),
        kv_type=target.kv_type,
        gpu_layers=0 if target.gpu_layers == 0 else None,
        reuse_prefixes=False,
        speculates=False,
        kv_tokens_fitted=True,  # Fitting the target model has reserved the draft model's memory.
        needs_full_rollback=True,
    )


def can_speculate(path: Path) -> bool:
    """Whether a model can roll back rejected draft tokens, which recurrent models cannot."""
    with closing(MemoryProfiler(path, (), "f16")) as profiler:
        return can_truncate(profiler.shape)


def _vocabulary_mismatch(draft: LlamaCodec, target: LlamaCodec) -> str:
    """Describes the first difference between two vocabularies, or returns "" if they agree."""
    draft_pieces = draft.pieces_with_special
    target_pieces = target.pieces_with_special
    if abs(len(draft_pieces) - len(target_pieces)) > _MAX_VOCABULARY_PADDING:
        return f"{len(draft_pieces)} tokens against {len(target_pieces)}"
    for id, (ours, theirs) in enumerate(zip(draft_pieces, target_pieces, strict=False)):
        # Control tokens are skipped, since models of one family name the spare ones differently.
        if ours != theirs and draft.pieces[id] and target.pieces[id]:
            return f"token {id} is {ours[:40]!r} against {theirs[:40]!r}"
    return ""


def check_draft_model(path: Path, target: LlamaCodec, options: LoadOptions) -> int:
    """Checks that a draft model suits the target model, and returns the bytes that it needs."""
    draft = LlamaCodec(path)
    if target.kind != "generates" or draft.kind != "generates":
        raise InferQueueError(
            f"{path.name} cannot draft for {target.card.name}: both must generate text. "
            "Leave out the draft."
        )
    mismatch = _vocabulary_mismatch(draft, target)
    if mismatch:
        raise InferQueueError(
            f"{path.name} has another vocabulary than {target.card.name}: {mismatch}. "
            "Choose a smaller model of the same family as its draft."
        )
    draft_options = _draft_options(options, options.kv_tokens or _MAX_KV_TOKENS)
    with closing(MemoryProfiler(path, (), options.kv_type)) as profiler:
        if not can_truncate(profiler.shape):
            raise InferQueueError(
                f"{path.name} cannot roll back rejected tokens, so it cannot draft. Choose a draft "
                "model with no recurrent layers."
            )
        layout = MemoryLayout(draft_options.kv_tokens or DEFAULT_KV_TOKENS)
        return profiler.measure(layout, draft_options)[-1].total_bytes


def load_drafter(
    path: Path, target: LlamaCodec, options: EngineOptions, kv_tokens: int
) -> LlamaDrafter | None:
    """Loads a draft model, or logs an error and returns None if its file is no longer usable.

    The file was checked when the model was first listed, but may have changed since.
    """
    try:
        check_gguf(path)
        check_draft_model(path, target, options)
    except InferQueueError as error:
        bindings.log_messages.append(("error", f"The draft model is left out. {error}"))
        return None
    return LlamaDrafter(path, options, kv_tokens, options.threads)


@dataclass(slots=True, eq=False)
class _DraftSequence:
    """One sequence in the draft model's KV cache."""

    llama_id: int
    tokens: array[int] = field(default_factory=lambda: array("i"))
    cache_scope: str | None = None
    request_id: int | None = None  # The request that used it last.
    num_verified: int = 0  # The leading tokens that are known to match that request's.


class LlamaDrafter:
    """A draft model that proposes greedy continuations for the running requests.

    It keeps one sequence for each slot. A sequence outlives its request, so a conversation's next
    turn can reuse the prefix. A failed step costs only its drafts, and never fails a request.
    """

    def __init__(
        self, path: Path, options: LoadOptions, kv_tokens: int, threads: int | None
    ) -> None:
        loaded = load_model(path, _draft_options(options, kv_tokens), threads)
        self._loaded = loaded
        self.info = loaded.info
        self._memory = llama.llama_get_memory(loaded.context)
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded.model))
        self._batch = TokenBatch(loaded.step_tokens, loaded.sequences)
        # The least recently assigned sequence is first.
        self._sequences = [_DraftSequence(llama_id) for llama_id in range(options.slots)]
        self._requests: RequestTokens = {}  # The requests of the current step.
        self._fitter = CostFitter(GPU_PRIOR if self.info.gpu_layers else CPU_PRIOR)
        self._run_since_fit_s = 0.0
        self.cost = self._fitter.model

    def warm_up(self) -> None:
        sequence = self._sequences[0]
        for step, num_tokens in enumerate(_WARM_UP_STEPS):
            if len(sequence.tokens) + num_tokens < self._loaded.kv_tokens:
                samples = num_tokens < _WARM_UP_PREFILL_TOKENS
                self._decode({sequence: [0] * num_tokens}, samples, timed=step > 0)
        self._truncate(sequence, 0)
        self._refit()

    def begin_step(self, requests: RequestTokens) -> dict[int, int]:
        self._requests = requests
        tokens_behind = {}
        free_cells = self._loaded.kv_tokens
        for id, (tokens, _) in requests.items():
            if len(tokens) < min(free_cells, self.info.context_tokens):
                free_cells -= len(tokens)
                # A request's last token is left for `propose`, which needs its logits.
                tokens_behind[id] = len(tokens) - 1 - self._sync_sequence(id).num_verified
        return tokens_behind

    def prefill(self, id: int, max_tokens: int) -> None:
        sequence = self._sync_sequence(id)
        tokens, _ = self._requests[id]
        start = sequence.num_verified
        end = min(len(tokens) - 1, start + min(max_tokens, self._loaded.step_tokens))
        if self._decode({sequence: tokens[start:end]}, samples=False):
            sequence.num_verified = end

    def propose(self, drafts: Mapping[int, Sequence[int]]) -> dict[int, tuple[int, float]]:
        by_request = {sequence.request_id: sequence for sequence in self._sequences}
        inputs = {}
        for id, draft in drafts.items():
            sequence = by_request[id]
            tokens, _ = self._requests[id]
            inputs[sequence] = draft[-1:] if draft else tokens[len(sequence.tokens) :]
        started = perf_counter()
        if not self._decode(inputs, samples=True, timed=False):
            return {}
        logits = last_logits(self._loaded.context, len(inputs), self._vocab_size)
        best_tokens = logits.argmax(axis=1)
        # This is the softmax of each row, at its best token.
        logits -= logits[np.arange(len(inputs)), best_tokens, None]
        probabilities = 1 / np.exp(logits, out=logits).sum(axis=1)
        self._record_time(inputs, samples=True, seconds=perf_counter() - started)
        proposals = zip(best_tokens.tolist(), probabilities.tolist(), strict=True)
        return dict(zip(drafts, proposals, strict=True))

    def close(self) -> None:
        self._loaded.close()

    def _sync_sequence(self, id: int) -> _DraftSequence:
        """Returns a request's draft-model sequence, after removing its rejected draft tokens."""
        tokens, _ = self._requests[id]
        sequence = next((s for s in self._sequences if s.request_id == id), None)
        if sequence is None:
            sequence = self._assign_sequence(id)
        limit = min(len(sequence.tokens), len(tokens) - 1)
        verified = min(sequence.num_verified, limit)
        while verified < limit and sequence.tokens[verified] == tokens[verified]:
            verified += 1
        sequence.num_verified = verified
        self._truncate(sequence, verified)
        return sequence

    def _assign_sequence(self, id: int) -> _DraftSequence:
        """Assigns a new request an idle sequence of the draft model's KV cache, and returns it.

        It takes the one that shares the longest prefix with the request, or else the oldest. A
        prefix counts only if it is over half of the sequence, so that a shared system prompt does
        not evict another conversation.
        """
        tokens, scope = self._requests[id]
        shared_tokens = {}
        for idle in self._sequences:
            if idle.request_id not in self._requests:
                may_share = scope is not None and idle.cache_scope == scope
                shared_tokens[idle] = _common_prefix_length(idle.tokens, tokens) if may_share else 0

        def match_length(idle: _DraftSequence) -> int:
            return shared_tokens[idle] if 2 * shared_tokens[idle] > len(idle.tokens) else 0

        sequence = max(shared_tokens, key=match_length)
        sequence.request_id = id
        sequence.cache_scope = scope
        sequence.num_verified = shared_tokens[sequence]
        self._sequences.remove(sequence)
        self._sequences.append(sequence)
        return sequence

    def _decode(
        self, inputs: Mapping[_DraftSequence, Sequence[int]], samples: bool, timed: bool = True
    ) -> bool:
        """Runs the draft model on some sequences' new tokens, and returns whether that worked."""
        num_tokens = sum(map(len, inputs.values()))
        self._evict_for(num_tokens, inputs)
        if not 0 < num_tokens <= self._loaded.step_tokens:
            return False
        num_logits = 1 if samples else 0
        runs = []
        for sequence, tokens in inputs.items():
            # The target model's vocabulary may have padding that the draft model's lacks.
            known_tokens = [token if token < self._vocab_size else 0 for token in tokens]
            runs.append((sequence.llama_id, len(sequence.tokens), known_tokens, num_logits))
        self._batch.fill(runs)

        started = perf_counter()
        status = llama.llama_decode(self._loaded.context, self._batch.struct)
        llama.llama_synchronize(self._loaded.context)
        for sequence, tokens in inputs.items():
            sequence.tokens.extend(tokens)
            if status:
                self._truncate(sequence, 0)
        if timed and not status:
            self._record_time(inputs, samples, perf_counter() - started)
        return not status

    def _evict_for(self, num_tokens: int, inputs: Mapping[_DraftSequence, Sequence[int]]) -> None:
        """Evicts sequences from the draft model's KV cache until `num_tokens` more tokens fit.

        Those of finished requests go first. Those in `inputs`, about to be decoded, are kept.
        """
        for sequence in sorted(self._sequences, key=lambda s: s.request_id in self._requests):
            used_cells = sum(len(s.tokens) for s in self._sequences)
            if used_cells + num_tokens <= self._loaded.kv_tokens:
                return
            if sequence not in inputs:
                self._truncate(sequence, 0)

    def _truncate(self, sequence: _DraftSequence, length: int) -> None:
        if length < len(sequence.tokens):
            bindings.memory_seq_rm(self._memory, sequence.llama_id, length, -1)
            del sequence.tokens[length:]
            sequence.num_verified = min(sequence.num_verified, length)

    def _record_time(
        self, inputs: Mapping[_DraftSequence, Sequence[int]], samples: bool, seconds: float
    ) -> None:
        rows = sum(map(len, inputs.values()))
        pairs = sum(len(tokens) * len(sequence.tokens) for sequence, tokens in inputs.items())
        if samples:
            work = StepWork(decodes=rows, context=pairs)
        else:
            work = StepWork(prefill=rows, pairs=pairs)
        self._fitter.observe(work, seconds)
        self._run_since_fit_s += seconds
        if self._run_since_fit_s > _REFIT_AFTER_S:
            self._refit()

    def _refit(self) -> None:
        self._fitter.close_period()
        self._run_since_fit_s = 0.0
        self.cost = self._fitter.model


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.array(first[:length]) != np.array(second[:length]))
    return int(differences[0]) if len(differences) else length
