"""Continuous batching: executes the core's plans on llama.cpp."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from time import perf_counter

from msgspec.structs import replace

from scheduler.backends.llama.batch import Batch
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.devices import Device
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.loading import Loaded
from scheduler.backends.llama.sampler import GrammarError, Sampler
from scheduler.backends.llama.sequences import Sequences
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR
from scheduler.core.events import Source
from scheduler.core.plan import Bind, Copy, Feed, Plan, Stepped, StepResult
from scheduler.core.settings import PauseSize
from scheduler.errors import InferQueueError
from scheduler.models.gpu import busy_percent
from scheduler.task import Sampling, Task


@dataclass(slots=True)
class _Session:
    tokens: array[int]
    sampling: Sampling
    forced_end: int | None
    sampler: Sampler | None = None  # made at its first token, so that waiting costs little
    line: int = 0
    retried: bool = False


class LlamaEngine:
    source: Source = "real"

    def __init__(self, loaded: Loaded, slots: int, codec: LlamaCodec) -> None:
        vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(loaded.model))
        if vocabulary != len(codec.pieces):
            raise InferQueueError("The model's file has become another's. Restart the server.")
        self.codec = codec
        chat, info = self.codec.chat, loaded.info
        notices = tuple(filter(None, (*info.notices, chat.fault, chat.notice)))
        self.info = replace(info, chat_format=chat.family.name, notices=notices)
        self.prior = GPU_PRIOR if loaded.info.gpu_layers else CPU_PRIOR
        self.step_tokens: int = llama.llama_n_batch(loaded.context)
        self.cached_prefixes = max(0, loaded.sequences - slots - 1)
        self.pause: PauseSize | None = loaded.pause
        self.sequences = Sequences(loaded.context, loaded.sequences, loaded.pause, loaded.whole)
        self._loaded = loaded
        self._context = loaded.context
        self._batch = Batch(self.step_tokens, loaded.sequences)
        self._sessions: dict[int, _Session] = {}
        self._ends = frozenset(self.codec.ends)

    def open(self, id: int, task: Task) -> None:
        tokens, sampling = task.tokens, task.sampling
        end = len(tokens) + sampling.forced_tokens if sampling.forced_tokens else None
        self._sessions[id] = _Session(array("i", tokens), sampling, end)

    def forget(self, id: int) -> None:
        if (session := self._sessions.pop(id, None)) and session.sampler:
            session.sampler.close()

    def execute(self, plan: Plan) -> StepResult:
        result = StepResult()
        for op in plan.ops:
            began = perf_counter()
            if isinstance(op, Bind):
                if op.id in self._sessions:
                    self._sessions[op.id].line = op.line
            else:
                self.sequences.apply(op)
            if isinstance(op, Copy):
                result.copy_s += perf_counter() - began
        for feed in plan.feeds:
            if self._sessions[feed.id].line in self.sequences.spoiled:
                result.requests[feed.id] = Stepped(lost=True)
        if feeds := [feed for feed in plan.feeds if feed.id not in result.requests]:
            self._step(feeds, result)
        return result

    def _step(self, feeds: list[Feed], result: StepResult) -> None:
        runs = []
        for id, start, count, samples in feeds:
            session = self._sessions[id]
            tokens = session.tokens[start : start + count]
            runs.append((self.sequences.of(session.line), start, tokens, samples))
        self._batch.fill(runs)
        began = perf_counter()
        status = llama.llama_decode(self._context, self._batch.struct)
        if self.info.gpu_layers:
            # Wait here, without the GIL, and not inside the sampler, which holds it.
            llama.llama_synchronize(self._context)
        result.engine_s = perf_counter() - began
        row = -1
        for id, start, count, samples in feeds:
            row += count
            stepped = self._recover(id, status) if status else Stepped(start + count)
            result.requests[id] = stepped
            if samples and not status:
                result.engine_s += self._sample(self._sessions[id], row, stepped)

    def _sample(self, session: _Session, row: int, stepped: Stepped) -> float:
        """Returns the time spent in the sampler."""
        if session.sampler is None:
            session.sampler = Sampler(session.sampling, self.codec, session.tokens)
        began = perf_counter()
        try:
            token, logprob = session.sampler.sample(self._context, row)
        except GrammarError as error:
            stepped.failure = f"its grammar could not go on: {error}"[:200]
            return 0.0
        spent_s = perf_counter() - began
        session.tokens.append(token)
        stepped.generated, stepped.tokens, stepped.own_s = 1, [token], session.sampler.grammar_s
        if logprob is not None:
            stepped.logprobs = [logprob]
        forced = len(session.tokens) == session.forced_end
        stepped.stopped = token in self._ends or forced or session.sampler.complete
        return spent_s

    def _recover(self, id: int, status: int) -> Stepped:
        """The requests of a failed step are computed again once; a second failure ends them."""
        session = self._sessions[id]
        self.sequences.spoiled.add(session.line)
        if session.retried:
            return Stepped(lost=True, failure=f"llama_decode returned {status}")
        session.retried = True
        return Stepped(lost=True)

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
