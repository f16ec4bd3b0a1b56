"""Continuous batching: executes the core's plans on llama.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from msgspec.structs import replace

from scheduler.backends.engine import Generated, Sampling
from scheduler.backends.llama.batch import Batch
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.devices import Device
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.loading import Loaded
from scheduler.backends.llama.sampler import GrammarError, Sampler
from scheduler.backends.llama.sequences import Sequences
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR
from scheduler.core.events import Source
from scheduler.core.plan import Drop, Plan, Restore, Save
from scheduler.core.settings import PauseSize
from scheduler.models.gpu import busy_percent


@dataclass(slots=True)
class _Session:
    tokens: list[int]
    sampling: Sampling
    forced_end: int | None
    sampler: Sampler | None = None  # made at its first token, so that waiting costs little
    retried: bool = False


class LlamaEngine:
    source: Source = "real"

    def __init__(self, loaded: Loaded, slots: int, template: str | None = None) -> None:
        self.codec = LlamaCodec(loaded.model, template)
        chat, info = self.codec.chat, loaded.info
        notices = tuple(filter(None, (*info.notices, chat.fault, chat.notice)))
        self.info = replace(info, chat_format=chat.family.name, notices=notices)
        self.prior = GPU_PRIOR if loaded.info.gpu_layers else CPU_PRIOR
        self.step_tokens: int = llama.llama_n_batch(loaded.context)
        self.cached_prefixes = max(0, loaded.sequences - slots - 1)
        self.pause: PauseSize | None = loaded.pause
        self.sequences = Sequences(loaded.context, loaded.sequences, loaded.pause.window_tokens)
        self._loaded = loaded
        self._context = loaded.context
        self._batch = Batch(self.step_tokens, loaded.sequences)
        self._sessions: dict[int, _Session] = {}
        self._ends = frozenset(self.codec.ends)

    def open(self, id: int, tokens: Sequence[int], sampling: Sampling) -> None:
        end = len(tokens) + sampling.forced_tokens if sampling.forced_tokens else None
        self._sessions[id] = _Session(list(tokens), sampling, end)

    def forget(self, id: int) -> None:
        if (session := self._sessions.pop(id, None)) and session.sampler:
            session.sampler.close()

    def execute(self, plan: Plan) -> Generated:
        result = Generated()
        for op in plan.ops:
            began = perf_counter()
            if not self.sequences.apply(op):
                result.lost.add(op.id)
            elif isinstance(op, Drop):
                result.lost.discard(op.id)
            elif isinstance(op, Save | Restore):
                result.copy_s += perf_counter() - began
        self._step(plan, result)
        result.shortest_prefixes = self.sequences.shortest_prefixes()
        return result

    def _step(self, plan: Plan, result: Generated) -> None:
        runs, rows, size = [], {}, 0
        for id, start, count, samples in plan.feeds:
            if id not in result.lost:
                sequence = self.sequences.ids[id] if start else self.sequences.claim(id)
                tokens = self._sessions[id].tokens[start : start + count]
                runs.append((sequence, start, tokens, samples))
                size += count
                if samples:
                    rows[id] = size - 1
        if not runs:
            return
        self._batch.fill(runs)
        began = perf_counter()
        status = llama.llama_decode(self._context, self._batch.struct)
        if self.info.gpu_layers:
            # Wait here, without the GIL, and not inside the sampler, which holds it.
            llama.llama_synchronize(self._context)
        result.engine_s = perf_counter() - began
        if status:
            self._recover(plan, status, result)
        else:
            for id, row in rows.items():
                self._sample(id, row, result)

    def _sample(self, id: int, row: int, result: Generated) -> None:
        session = self._sessions[id]
        if session.sampler is None:
            session.sampler = Sampler(session.sampling, self.codec)
        began = perf_counter()
        try:
            token, logprob = session.sampler.sample(self._context, row)
        except GrammarError as error:
            result.failed[id] = f"its grammar could not go on: {error}"[:200]
            return
        result.engine_s += perf_counter() - began
        session.tokens.append(token)
        result.tokens[id] = token
        if logprob is not None:
            result.logprobs[id] = logprob
        forced = len(session.tokens) == session.forced_end
        if token in self._ends or forced or session.sampler.complete:
            result.finished[id] = "stop"

    def _recover(self, plan: Plan, status: int, result: Generated) -> None:
        """The requests of a failed step are computed again once; a second failure ends them."""
        for feed in plan.feeds:
            session = self._sessions[feed.id]
            self.sequences.drop(feed.id)
            if session.retried:
                result.failed[feed.id] = f"llama_decode returned {status}"
            else:
                session.retried = True
                result.lost.add(feed.id)

    def gpu_use(self) -> tuple[int, int, int] | None:
        if not (now := [Device.read(device.handle) for device in self._loaded.devices]):
            return None
        total = sum(device.total_bytes for device in now)
        used = max(0, total - sum(device.free_bytes for device in now))
        return used, total, max(busy_percent(device.bus_id) for device in now)

    def close(self) -> None:
        for id in list(self._sessions):
            self.forget(id)
        if self._context:
            self._loaded.close()
            self._context = None
