"""A small model that writes drafts for a large one, in a pool of its own."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import numpy as np

from scheduler.backends.interface import RequestTokens
from scheduler.backends.llama import bindings
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler, can_truncate
from scheduler.backends.llama.loading.model_loader import load_model
from scheduler.backends.llama.sampling.sampler import logits_of
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.errors import InferQueueError
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS, LoadOptions, MemoryLayout

_MOST_CELLS = 32768
_PADDING_TOKENS = 128  # sizes of one family pad their vocabulary differently
_REFIT_S = 1.0


def _own_wishes(wishes: LoadOptions, kv_tokens: int) -> LoadOptions:
    return LoadOptions(
        slots=wishes.slots,
        kv_tokens=min(kv_tokens, _MOST_CELLS),
        kv_type=wishes.kv_type,
        gpu_layers=0 if wishes.gpu_layers == 0 else None,
        reuse_prefixes=False,
        speculates=False,
        kv_tokens_fitted=True,  # Its room was reserved when the model that it drafts for was fitted.
        needs_full_rollback=True,
    )


def can_speculate(path: Path) -> bool:
    with closing(MemoryProfiler(path, (), "f16")) as sizer:
        return can_truncate(sizer.outline)


def check_draft_model(path: Path, target: LlamaCodec, wishes: LoadOptions) -> int:
    """Raises unless it can draft for the target. Returns the bytes that it will take."""
    draft = LlamaCodec(path)
    fix = "Choose a smaller model of the same family as its draft."
    name = target.card.name
    theirs = target.pieces_with_special
    if target.kind != "generates" or draft.kind != "generates":
        raise InferQueueError(
            f"{path.name} cannot draft for {name}: both must generate text. Leave out the draft."
        )
    if abs(len(draft.pieces_with_special) - len(theirs)) > _PADDING_TOKENS:
        sizes = f"{len(draft.pieces_with_special)} tokens against {len(theirs)}"
        raise InferQueueError(f"{path.name} has another vocabulary than {name}: {sizes}. {fix}")
    for id, (own, other) in enumerate(zip(draft.pieces_with_special, theirs, strict=False)):
        # Models of one family give their spare control tokens different names.
        if own != other and draft.pieces[id] and target.pieces[id]:
            texts = f"token {id} is {own[:40]!r} against {other[:40]!r}"
            raise InferQueueError(f"{path.name} has another vocabulary than {name}: {texts}. {fix}")
    own_wishes = _own_wishes(wishes, wishes.kv_tokens or _MOST_CELLS)
    with closing(MemoryProfiler(path, (), wishes.kv_type)) as sizer:
        if not can_truncate(sizer.outline):
            raise InferQueueError(
                f"{path.name} cannot take tokens back, so it cannot draft. Choose one with no "
                "recurrent layers."
            )
        return sizer.measure(MemoryLayout(own_wishes.kv_tokens or DEFAULT_KV_TOKENS), own_wishes)[
            -1
        ].total_bytes


@dataclass(slots=True, eq=False)
class _Line:
    sequence: int
    cells: array[int] = field(default_factory=lambda: array("i"))
    scope: str | None = None
    owner: int | None = None
    sure: int = 0  # so many of its cells are known to be its owner's


class LlamaDrafter:
    """A line outlasts its request, so that a conversation's next turn need not be read again."""

    def __init__(
        self, path: Path, wishes: LoadOptions, kv_tokens: int, threads: int | None
    ) -> None:
        self._loaded = loaded = load_model(path, _own_wishes(wishes, kv_tokens), threads)
        self.info = loaded.info
        self._memory = llama.llama_get_memory(loaded.context)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded.model))
        self._step_tokens = llama.llama_n_batch(loaded.context)
        self._batch = TokenBatch(self._step_tokens, loaded.sequences)
        self._lines = [_Line(sequence) for sequence in range(wishes.slots)]  # the stalest first
        self._texts: RequestTokens = {}
        self._fitter = CostFitter(GPU_PRIOR if self.info.gpu_layers else CPU_PRIOR)
        self._unfitted_s = 0.0
        self.cost = self._fitter.model

    def warm_up(self) -> None:
        line = self._lines[0]
        for number, count in enumerate((1, 1, 1, 2, 4, 48, 1)):
            if len(line.cells) + count < self._loaded.kv_tokens:
                self._decode({line: [0] * count}, samples=count < 48, timed=number > 0)
        self._trim(line, 0)
        self._refit()

    def begin_step(self, texts: RequestTokens) -> dict[int, int]:
        self._texts = texts
        unread = {}
        room = self._loaded.kv_tokens
        for id, (tokens, _) in texts.items():
            if len(tokens) < min(room, self.info.context_tokens):
                room -= len(tokens)
                unread[id] = len(tokens) - 1 - self._line_of(id).sure
        return unread

    def _line_of(self, id: int) -> _Line:
        tokens, scope = self._texts[id]
        line = next((line for line in self._lines if line.owner == id), None)
        if line is None:
            free = [line for line in self._lines if line.owner not in self._texts]
            alike = {
                line: _common(line.cells, tokens)
                if scope is not None and line.scope == scope
                else 0
                for line in free
            }
            line = max(free, key=lambda one: alike[one] * (2 * alike[one] > len(one.cells)))
            line.owner = id
            line.scope = scope
            line.sure = alike[line]
            self._lines.remove(line)
            self._lines.append(line)
        end = min(len(line.cells), len(tokens) - 1)
        line.sure = min(line.sure, end)
        while line.sure < end and line.cells[line.sure] == tokens[line.sure]:
            line.sure += 1
        self._trim(line, line.sure)
        return line

    def prefill(self, id: int, most: int) -> None:
        line, (tokens, _) = self._line_of(id), self._texts[id]
        end = min(len(tokens) - 1, line.sure + min(most, self._step_tokens))
        if self._decode({line: tokens[line.sure : end]}, samples=False):
            line.sure = end

    def propose(self, drafts: Mapping[int, Sequence[int]]) -> dict[int, tuple[int, float]]:
        lines = {line.owner: line for line in self._lines}
        fed = {
            lines[id]: draft[-1:] or self._texts[id][0][len(lines[id].cells) :]
            for id, draft in drafts.items()
        }
        began = perf_counter()
        if not self._decode(fed, samples=True, timed=False):
            return {}
        logits = logits_of(self._loaded.context, len(fed), self._vocabulary)
        best = logits.argmax(axis=1)
        logits -= logits[np.arange(len(fed)), best, None]
        chances = 1 / np.exp(logits, out=logits).sum(axis=1)
        self._time(fed, True, perf_counter() - began)
        return dict(zip(drafts, zip(best.tolist(), chances.tolist(), strict=True), strict=True))

    def _decode(
        self, fed: Mapping[_Line, Sequence[int]], samples: bool, timed: bool = True
    ) -> bool:
        """A failure costs only drafts."""
        wanted = sum(map(len, fed.values()))
        for line in sorted(self._lines, key=lambda line: line.owner in self._texts):
            full = wanted + sum(len(one.cells) for one in self._lines) > self._loaded.kv_tokens
            if full and line not in fed:
                self._trim(line, 0)
        if not 0 < wanted <= self._step_tokens:
            return False
        self._batch.fill(
            (line.sequence, len(line.cells), [t * (t < self._vocabulary) for t in tokens], samples)
            for line, tokens in fed.items()
        )
        began = perf_counter()
        status = llama.llama_decode(self._loaded.context, self._batch.struct)
        llama.llama_synchronize(self._loaded.context)
        for line, tokens in fed.items():
            line.cells.extend(tokens)
            if status:
                self._trim(line, 0)
        if timed and not status:
            self._time(fed, samples, perf_counter() - began)
        return not status

    def _time(self, fed: Mapping[_Line, Sequence[int]], samples: bool, seconds: float) -> None:
        rows = sum(map(len, fed.values()))
        pairs = sum(len(tokens) * len(line.cells) for line, tokens in fed.items())
        self._fitter.observe(
            StepWork(rows, pairs) if samples else StepWork(0, 0, rows, pairs), seconds
        )
        self._unfitted_s += seconds
        if self._unfitted_s > _REFIT_S:
            self._refit()

    def _refit(self) -> None:
        self._fitter.close_period()
        self._unfitted_s = 0.0
        self.cost = self._fitter.model

    def _trim(self, line: _Line, cells: int) -> None:
        if cells < len(line.cells):
            bindings.remove(self._memory, line.sequence, cells, -1)
            del line.cells[cells:]
            line.sure = min(line.sure, cells)

    def close(self) -> None:
        self._loaded.close()


def _common(one: Sequence[int], other: Sequence[int]) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(np.array(one[:length]) != np.array(other[:length]))
    return int(differing[0]) if len(differing) else length
