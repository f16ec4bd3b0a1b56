"""Continuous batching: executes the core's plans on llama.cpp."""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, thread_time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from scheduler.backends.engine import EngineOptions, Texts
from scheduler.backends.llama import library
from scheduler.backends.llama.batch import Batch
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.devices import use_of
from scheduler.backends.llama.drafter import LlamaDrafter, check_draft
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.loading import Loaded, load
from scheduler.backends.llama.opening import default_threads
from scheduler.backends.llama.sampler import Sampler, logits_of, sample
from scheduler.backends.llama.sequences import Sequences, Shelf
from scheduler.backends.llama.shortlists import UNBUILT, Drawer, Logits
from scheduler.core.events import Source
from scheduler.core.plan import (
    Bind,
    Copy,
    Feed,
    Op,
    Pack,
    Parcel,
    Plan,
    Stepped,
    StepResult,
    Unpack,
)
from scheduler.core.settings import PauseSize
from scheduler.errors import InferQueueError, RequestError
from scheduler.models.pull import check_gguf
from scheduler.task import Attachment, Sampling, Task

if TYPE_CHECKING:
    from scheduler.backends.llama.projector import Chunks, Projector


@dataclass(slots=True)
class _Session:
    tokens: array[int]
    sampling: Sampling
    forced_end: int | None
    pictures: tuple[Attachment, ...]
    scope: str | None
    written: int  # of its tokens, the last ones that another replica wrote
    parcel: Parcel | None
    seen: tuple[int, Chunks] | None = None  # the picture that is being read, by its start
    sampler: Sampler | None = None  # made at its first token, so that waiting costs little
    line: int = 0
    retried: bool = False


class LlamaEngine:
    source: Source = "real"

    def __init__(self, options: EngineOptions, codec: LlamaCodec) -> None:
        self.codec, self._options, self._shelf = codec, options, Shelf()
        self._sessions: dict[int, _Session] = {}
        self._ends = frozenset(codec.ends)
        self._projector: Projector | None = None
        self.drafter: LlamaDrafter | None = None
        loaded = self._load(options)
        chat, info = codec.chat, loaded.info
        unused = options.draft and options.speculates and not loaded.draft_rows
        draft = "This model cannot take tokens back, so its draft model is not used." * bool(unused)
        notices = tuple(filter(None, (*info.notices, chat.fault, chat.notice, draft, UNBUILT)))
        notices += codec.card.notices
        name = options.name or info.name
        self.info = replace(info, name=name, chat_format=chat.family.name, notices=notices)
        if self.drafter is not None:
            self.info = replace(self.info, draft=self.drafter.info.name)
        self.kv_tokens, self.draft_rows = loaded.kv_tokens, loaded.draft_rows
        self.prior = loaded.prior
        self.step_tokens: int = llama.llama_n_batch(loaded.context)
        self.cached_prefixes = max(0, loaded.sequences - options.slots - 1)
        self.pause: PauseSize | None = loaded.pause
        cores = default_threads()
        taken = 1 if info.gpu_layers >= info.layers > 0 else options.threads or cores
        self._drawer = Drawer(len(codec.pieces), cores - taken)
        self._batch = Batch(self.step_tokens, loaded.sequences)

    def _load(self, options: EngineOptions) -> Loaded:
        loaded = load(Path(options.model or ""), options, options.threads)
        try:
            if options.mmproj is not None:
                from scheduler.backends.llama.projector import Projector

                on_gpu, threads = bool(loaded.devices), options.threads or default_threads()
                self._projector = Projector(options.mmproj, loaded.model, on_gpu, threads)
            if options.draft is not None and loaded.draft_rows:
                self._load_drafter(Path(options.draft), options, loaded.kv_tokens)
        except InferQueueError:
            self._close_companions()
            loaded.close()
            raise
        self._loaded, self.context = loaded, loaded.context
        shape = (loaded.sequences, loaded.pause, loaded.whole)
        self.sequences = Sequences(loaded.context, *shape, self._shelf)
        return loaded

    def _load_drafter(self, path: Path, options: EngineOptions, kv_tokens: int) -> None:
        """Its file was checked when it was listed, and may have changed since."""
        try:
            check_gguf(path)
            check_draft(path, self.codec, options)
        except InferQueueError as error:
            library.messages.append(("error", f"The draft model is left out. {error}"))
        else:
            self.drafter = LlamaDrafter(path, options, kv_tokens, options.threads)

    def _close_companions(self) -> None:
        for companion in (self._projector, self.drafter):
            if companion is not None:
                companion.close()
        self._projector = self.drafter = None

    def unload(self) -> None:
        self._close_companions()
        if self.context:
            self._loaded.close()
        self.context = None
        self._shelf.freed.clear()

    def reload(self) -> None:
        loaded = self._load(
            dataclasses.replace(
                self._options, kv_tokens=self.kv_tokens, budgeted=self._loaded.on_devices
            )
        )
        if (
            loaded.kv_tokens < self.kv_tokens
            or llama.llama_n_batch(loaded.context) < self.step_tokens
        ):
            self.unload()
            raise InferQueueError(
                "It has less memory now than when it was first loaded. Free some."
            )
        if self.drafter is not None:
            self.drafter.warm_up()

    def open(self, id: int, task: Task) -> None:
        tokens, sampling = task.tokens, task.sampling
        end = len(tokens) + sampling.forced_tokens if sampling.forced_tokens else None
        scope = task.caller.cache_scope if self._options.reuse_prefixes else None
        (known := array("i", tokens)).extend(task.written)
        brought = len(task.written), task.parcel
        self._sessions[id] = _Session(known, sampling, end, task.pictures, scope, *brought)

    def forget(self, id: int) -> None:
        if (session := self._sessions.pop(id, None)) and session.sampler:
            session.sampler.close()

    def execute(self, plan: Plan) -> StepResult:
        result = StepResult()
        for op in plan.ops:
            began = perf_counter()
            self._apply(op, result)
            if isinstance(op, Copy):
                result.copy_s += perf_counter() - began
        if self.context is None:  # Spare buffers lie outside the limit on host memory.
            self._shelf.freed.clear()
        for feed in plan.feeds:
            if (session := self._sessions[feed.id]).line in self.sequences.spoiled:
                result.requests[feed.id] = Stepped(lost=True)
            elif session.pictures and session.tokens[feed.start] < 0:
                result.requests[feed.id] = self._look(session, feed, result)
        passes: list[list[Feed]] = [[]]
        for feed in plan.feeds:
            if feed.id in plan.splits:
                passes.append([])
            if feed.id not in result.requests:
                passes[-1].append(feed)
        for feeds in filter(None, passes):
            self._step(feeds, plan, result)
        return result

    def _apply(self, op: Op, result: StepResult) -> None:
        match op:
            case Bind(id, line) if id in self._sessions:
                self._sessions[id].line, self._sessions[id].parcel = line, None
            case Pack(id) if parcel := self.sequences.pack(op):
                result.parcels[id] = parcel
            case Unpack(id) if parcel := self._sessions[id].parcel:
                self.sequences.unpack(op, parcel)
            case _:
                self.sequences.apply(op)

    def _look(self, session: _Session, feed: Feed, result: StepResult) -> Stepped:
        """Reads one tile of an image."""
        projector, began = self._projector, perf_counter()
        assert projector is not None
        start, data = max(picture for picture in session.pictures if picture.start <= feed.start)
        try:
            if session.seen is None or session.seen[0] != start:
                session.seen = start, projector.chunks(data)
        except RequestError as error:
            return Stepped(failure=str(error))
        chunks, end = session.seen[1], feed.start + feed.tokens
        tile = chunks.tiles.get(feed.start - start)
        if tile is None or feed.tokens not in chunks.runs or projector.encode(tile):
            return Stepped(failure="an image could not be encoded")
        encoded = perf_counter()
        where = self.sequences.position(session.line, feed.start), self.sequences.of(session.line)
        if (after := projector.read(tile, self.context, *where)) is None:
            return self._recover(feed.id, -1)
        self.sequences.note_position(session.line, end, after)
        if feed.start - start == max(chunks.tiles):
            session.seen = None
        result.image_s += encoded - began
        result.image_cells += feed.tokens
        result.engine_s += perf_counter() - encoded
        return Stepped(end)

    def _step(self, feeds: list[Feed], plan: Plan, result: StepResult) -> None:
        runs, firsts, rows = [], {}, 0
        for id, start, count, samples in feeds:
            session, draft = self._sessions[id], plan.drafts.get(id, ())
            tokens = session.tokens[start : start + count]
            tokens.extend(draft)
            position = self.sequences.position(session.line, start)
            runs.append((self.sequences.of(session.line), position, tokens, samples + len(draft)))
            if samples:
                firsts[id], rows = rows, rows + 1 + len(draft)
        self._batch.fill(runs)
        began = perf_counter()
        status = llama.llama_decode(self.context, self._batch.struct)
        if self.info.gpu_layers:
            # Wait here, without the GIL, and not inside the sampler, which holds it.
            llama.llama_synchronize(self.context)
        result.engine_s += perf_counter() - began
        for id, start, count, _ in feeds:
            result.requests[id] = self._recover(id, status) if status else Stepped(start + count)
        if rows and not status:
            self._sample(
                logits_of(self.context, rows, len(self.codec.pieces)), firsts, plan, result
            )

    def _sample(
        self,
        logits: Logits,
        rows: Mapping[int, int],
        plan: Plan,
        result: StepResult,
    ) -> None:
        """Each position is sampled as if there were no draft. The next row is used only if the
        sample is the token that it was computed from, so the distribution stays exact."""
        sampled, drafts = rows, plan.drafts
        # A slow grammar would hold the other streams up for each draft in turn.
        until_s = thread_time() + (plan.leeway.added_s if plan.leeway else math.inf)
        while rows:
            samplers = {row: self._sampler_of(self._sessions[id]) for id, row in rows.items()}
            sample(logits, samplers, self._drawer)
            following = {}
            for id, row in rows.items():
                stepped, sampler, draft = result.requests[id], samplers[row], drafts.get(id, ())
                self._take(self._sessions[id], sampler, stepped)
                goes_on = stepped.generated <= len(draft) and not (
                    stepped.stopped or stepped.failure
                )
                if goes_on and sampler.token == draft[stepped.generated - 1]:
                    following[id] = row + 1
            rows = following if following and thread_time() < until_s else {}
        for id in drafts.keys() & sampled.keys():
            stepped = result.requests[id]
            stepped.cells += max(0, stepped.generated - 1)
            if stepped.generated <= len(drafts[id]):
                self.take_back(id, stepped.cells)

    def _sampler_of(self, session: _Session) -> Sampler:
        if session.sampler is None:
            tokens, end = session.tokens, len(session.tokens) - session.written
            session.sampler = Sampler(session.sampling, self.codec, tokens[:end], tokens[end:])
        return session.sampler

    def _take(self, session: _Session, sampler: Sampler, stepped: Stepped) -> None:
        if sampler.failure:
            stepped.failure = sampler.failure
            return
        session.tokens.append(token := sampler.token)
        stepped.tokens.append(token)
        stepped.generated += 1
        stepped.own_s += sampler.grammar_s
        if sampler.logprob is not None:
            stepped.logprobs.append(sampler.logprob)
        forced = len(session.tokens) == session.forced_end
        stepped.stopped = token in self._ends or forced or sampler.complete

    def take_back(self, id: int, cells: int) -> None:
        self.sequences.take_back(self._sessions[id].line, cells)

    def texts(self, ids: Iterable[int]) -> Texts:
        sessions = ((id, self._sessions[id]) for id in ids)
        return {id: (one.tokens, one.scope) for id, one in sessions if not one.pictures}

    def knows(self, tokens: Sequence[int]) -> bool:
        return 0 <= max(tokens, default=-1) < len(self.codec.pieces)

    def _recover(self, id: int, status: int) -> Stepped:
        """The requests of a failed step are computed again once; a second failure ends them."""
        session = self._sessions[id]
        self.sequences.spoiled.add(session.line)
        if session.retried:
            return Stepped(lost=True, failure=f"llama_decode returned {status}")
        session.retried = True
        return Stepped(lost=True)

    def gpu_use(self) -> tuple[int, int, int] | None:
        return use_of(self._loaded.devices)

    def close(self) -> None:
        for id in list(self._sessions):
            self.forget(id)
        self.unload()
