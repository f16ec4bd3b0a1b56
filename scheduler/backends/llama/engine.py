"""Continuous batching: executes the core's plans on llama.cpp."""

from __future__ import annotations

import dataclasses
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter, thread_time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from scheduler.backends.interface import EngineOptions, RequestTokens
from scheduler.backends.llama import bindings
from scheduler.backends.llama.background_jobs import BackgroundJobs
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.devices import gpu_usage
from scheduler.backends.llama.draft_model import LlamaDrafter, check_draft_model
from scheduler.backends.llama.kv_cache_ops import HostPageStore, SequenceTable
from scheduler.backends.llama.loading.model_loader import LoadedModel, load_model
from scheduler.backends.llama.loading.open_gguf import default_threads
from scheduler.backends.llama.multimodal.image_prefill import ImagePrefiller
from scheduler.backends.llama.sampling.sampler import Sampler, is_costly, logits_of, sample
from scheduler.backends.llama.sampling.topk import UNBUILT, Logits, TopKSampler
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.events import Source
from scheduler.core.settings import OffloadSize
from scheduler.core.step_plan import (
    BatchItem,
    BindRequest,
    CacheOp,
    CopyOp,
    ExportKV,
    ImportKV,
    KVPayload,
    RequestOutput,
    StepPlan,
    StepResult,
)
from scheduler.errors import InferQueueError
from scheduler.models.sources.pull import check_gguf
from scheduler.task import ImageInput, SamplingParams, Task

if TYPE_CHECKING:
    from scheduler.backends.llama.multimodal.projector import Projector

_SAMPLING_S_A_KEY = 0.1  # One key's costly samplers may add about this much to a step.
_SLOW_MASK_S = (
    0.02  # After a grammar's mask has taken this long, the next is made in the background.
)


@dataclass(slots=True)
class _Session:
    tokens: array[int]
    sampling: SamplingParams
    forced_end: int | None
    pictures: tuple[ImageInput, ...]
    scope: str | None
    written: int  # of its tokens, the last ones that another replica wrote
    parcel: KVPayload | None
    key: str  # The tenant, without the person.
    costly: bool  # Its sampler counts against its key's time in each step.
    sampled_at: float = 0.0
    preparing: Future[object] | None = None
    sampler: Sampler | None = None  # made at its first token, so that waiting costs little
    line: int = 0
    retried: bool = False


class LlamaEngine:
    source: Source = "real"

    def __init__(self, options: EngineOptions, codec: LlamaCodec) -> None:
        self.codec = codec
        self._options = options
        self._shelf = HostPageStore()
        self._sessions: dict[int, _Session] = {}
        self._ends = frozenset(codec.eog_tokens)
        self._projector: Projector | None = None
        self._tiles: ImagePrefiller | None = None
        self._background = BackgroundJobs()
        self.drafter: LlamaDrafter | None = None
        loaded = self._load(options)
        chat = codec.chat
        info = loaded.info
        unused = options.draft and options.speculates and not loaded.draft_rows
        draft = "This model cannot take tokens back, so its draft model is not used." * bool(unused)
        notices = tuple(
            filter(None, (*info.notices, chat.template_error, chat.warning, draft, UNBUILT))
        )
        notices += codec.card.notices
        name = options.name or info.name
        self.info = replace(info, name=name, chat_format=chat.family.name, notices=notices)
        if self.drafter is not None:
            self.info = replace(self.info, draft=self.drafter.info.name)
        self.kv_tokens = loaded.kv_tokens
        self.draft_rows = loaded.draft_rows
        self.prior_cost = loaded.prior
        self.step_tokens: int = llama.llama_n_batch(loaded.context)
        self.cached_prefixes = max(0, loaded.sequences - options.slots - 1)
        self.offload_size: OffloadSize | None = loaded.pause
        cores = default_threads()
        taken = 1 if info.gpu_layers >= info.layers > 0 else options.threads or cores
        self._drawer = TopKSampler(len(codec.pieces), cores - taken)
        self._batch = TokenBatch(self.step_tokens, loaded.sequences)

    def _load(self, options: EngineOptions) -> LoadedModel:
        loaded = load_model(Path(options.model or ""), options, options.threads)
        try:
            if options.mmproj is not None:
                from scheduler.backends.llama.multimodal.projector import Projector

                on_gpu = bool(loaded.devices)
                threads = options.threads or default_threads()
                self._projector = Projector(options.mmproj, loaded.model, on_gpu, threads)
            if options.draft is not None and loaded.draft_rows:
                self._load_drafter(Path(options.draft), options, loaded.kv_tokens)
        except InferQueueError:
            self._close_companions()
            loaded.close()
            raise
        self._loaded = loaded
        self.context = loaded.context
        shape = (loaded.sequences, loaded.pause, loaded.whole)
        self.sequences = SequenceTable(loaded.context, *shape, self._shelf)
        if self._projector is not None:
            self._tiles = ImagePrefiller(
                self._projector, self.context, self.sequences, self._background
            )
        return loaded

    def _load_drafter(self, path: Path, options: EngineOptions, kv_tokens: int) -> None:
        """Its file was checked when it was listed, and may have changed since."""
        try:
            check_gguf(path)
            check_draft_model(path, self.codec, options)
        except InferQueueError as error:
            bindings.log_messages.append(("error", f"The draft model is left out. {error}"))
        else:
            self.drafter = LlamaDrafter(path, options, kv_tokens, options.threads)

    def _close_companions(self) -> None:
        self._background.join()
        for companion in (self._projector, self.drafter):
            if companion is not None:
                companion.close()
        self._projector = self._tiles = self.drafter = None

    def unload(self) -> None:
        self._close_companions()
        if self.context:
            self._loaded.close()
        self.context = None
        self._shelf.freed.clear()

    def reload(self) -> None:
        loaded = self._load(
            dataclasses.replace(
                self._options, kv_tokens=self.kv_tokens, kv_tokens_fitted=self._loaded.on_devices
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

    def add_request(self, id: int, task: Task) -> None:
        tokens = task.tokens
        sampling = task.sampling
        end = len(tokens) + sampling.forced_tokens if sampling.forced_tokens else None
        scope = task.caller.cache_scope if self._options.reuse_prefixes else None
        (known := array("i", tokens)).extend(task.resumed_tokens)
        brought = len(task.resumed_tokens), task.kv_payload
        key = task.caller.tenant.partition("/")[0]
        costly = is_costly(sampling, len(self.codec.pieces))
        self._sessions[id] = _Session(
            known, sampling, end, task.images, scope, *brought, key, costly
        )

    def remove_request(self, id: int) -> None:
        if (session := self._sessions.pop(id, None)) and session.sampler:
            session.sampler.close()

    def execute(self, plan: StepPlan) -> StepResult:
        result = StepResult()
        for op in plan.ops:
            began = perf_counter()
            self._apply(op, result)
            if isinstance(op, CopyOp):
                result.copy_s += perf_counter() - began
        if self.context is None:  # Spare buffers lie outside the limit on host memory.
            self._shelf.freed.clear()
        costly = []
        for feed in plan.batch:
            if (session := self._sessions[feed.id]).line in self.sequences.invalid:
                result.requests[feed.id] = RequestOutput(lost=True)
            elif self._tiles and session.pictures and session.tokens[feed.start] < 0:
                stepped = self._tiles.feed(feed, session.line, session.pictures, result)
                result.requests[feed.id] = stepped or self._recover(feed.id, -1)
            elif session.costly and feed.samples:
                costly.append(feed)
        if costly:
            self._prepare_samplers(costly, result)
        passes: list[list[BatchItem]] = [[]]
        for feed in plan.batch:
            if feed.id in plan.pass_starts:
                passes.append([])
            if feed.id not in result.requests:
                passes[-1].append(feed)
        for feeds in filter(None, passes):
            self._step(feeds, plan, result)
        if plan.batch and not result.engine_s:
            self._background.wait_briefly()
        return result

    def _apply(self, op: CacheOp, result: StepResult) -> None:
        if self._tiles is not None:
            self._tiles.before(op)
        match op:
            case BindRequest(id, line) if id in self._sessions:
                self._sessions[id].line = line
                self._sessions[id].parcel = None
            case ExportKV(id) if parcel := self.sequences.pack(op):
                result.kv_payloads[id] = parcel
            case ImportKV(id) if parcel := self._sessions[id].parcel:
                self.sequences.unpack(op, parcel)
            case _:
                self.sequences.apply(op)

    def note_running(self, ids: Container[int]) -> None:
        if self._tiles is not None:
            self._tiles.keep_only(ids)

    def _prepare_samplers(self, feeds: list[BatchItem], result: StepResult) -> None:
        """Ready the costly samplers, and put off the feeds for which their key has no time left.

        Every stream waits for a step, so a key's costly rows take turns, the longest waiting first.
        """
        spent_s = defaultdict[str, float](float)
        for feed in sorted(feeds, key=lambda feed: self._sessions[feed.id].sampled_at):
            session = self._sessions[feed.id]
            began = thread_time()
            outcome = spent_s[session.key] < _SAMPLING_S_A_KEY and self._is_prepared(session)
            if isinstance(outcome, str):
                result.requests[feed.id] = RequestOutput(failure=outcome)
            elif not outcome:
                result.requests[feed.id] = RequestOutput(feed.start)
            else:
                (sampler := self._sampler_of(session)).compute_mask()
                spent_s[session.key] += thread_time() - began + sampler.draw_s
                session.preparing = None
                session.sampled_at = perf_counter()

    def _is_prepared(self, session: _Session) -> bool | str:
        """Whether its sampler's slow parts are ready, or else why they could not be made."""
        if session.preparing is None:
            sampler = session.sampler
            sampling = session.sampling
            job: Callable[[], object]
            if sampler is None and (sampling.grammar or sampling.dry):
                job = partial(self.codec.prepare_sampling, sampling)
            elif sampler is not None and sampler.needs_mask and sampler.mask_s > _SLOW_MASK_S:
                job = sampler.compute_mask
            else:
                return True
            session.preparing = self._background.start(f"key {session.key}", job)
        if session.preparing is None or not session.preparing.done():
            return False
        return outcome if isinstance(outcome := session.preparing.result(), str) else True

    def _step(self, feeds: list[BatchItem], plan: StepPlan, result: StepResult) -> None:
        runs = []
        firsts = {}
        rows = 0
        for id, start, count, samples in feeds:
            session = self._sessions[id]
            draft = plan.drafts.get(id, ())
            tokens = session.tokens[start : start + count]
            tokens.extend(draft)
            position = self.sequences.position(session.line, start)
            runs.append((self.sequences.of(session.line), position, tokens, samples + len(draft)))
            if samples:
                firsts[id] = rows
                rows = rows + 1 + len(draft)
        self._batch.fill(runs)
        began = perf_counter()
        status = llama.llama_decode(self.context, self._batch.struct)
        if self.info.gpu_layers:
            # Wait here, without the GIL, and not inside the sampler, which holds it.
            llama.llama_synchronize(self.context)
        result.engine_s += perf_counter() - began
        for id, start, count, _ in feeds:
            result.requests[id] = (
                self._recover(id, status) if status else RequestOutput(start + count)
            )
        if rows and not status:
            self._sample(
                logits_of(self.context, rows, len(self.codec.pieces)), firsts, plan, result
            )

    def _sample(
        self,
        logits: Logits,
        rows: Mapping[int, int],
        plan: StepPlan,
        result: StepResult,
    ) -> None:
        """Each position is sampled as if there were no draft. The next row is used only if the
        sample is the token that it was computed from, so the distribution stays exact."""
        sampled = rows
        drafts = plan.drafts
        # A slow grammar would hold the other streams up for each draft in turn.
        until_s = thread_time() + (plan.draft_budget.added_s if plan.draft_budget else math.inf)
        while rows:
            samplers = {row: self._sampler_of(self._sessions[id]) for id, row in rows.items()}
            sample(logits, samplers, self._drawer)
            following = {}
            for id, row in rows.items():
                stepped = result.requests[id]
                sampler = samplers[row]
                draft = drafts.get(id, ())
                self._take(self._sessions[id], sampler, stepped)
                goes_on = stepped.generated <= len(draft) and not (
                    stepped.stopped or stepped.failure
                )
                is_quick = sampler.mask_s <= _SLOW_MASK_S
                if goes_on and is_quick and sampler.token == draft[stepped.generated - 1]:
                    following[id] = row + 1
            rows = following if following and thread_time() < until_s else {}
        for id in drafts.keys() & sampled.keys():
            stepped = result.requests[id]
            stepped.cells += max(0, stepped.generated - 1)
            if stepped.generated <= len(drafts[id]):
                self.truncate(id, stepped.cells)

    def _sampler_of(self, session: _Session) -> Sampler:
        if session.sampler is None:
            tokens = session.tokens
            end = len(session.tokens) - session.written
            session.sampler = Sampler(session.sampling, self.codec, tokens[:end], tokens[end:])
        return session.sampler

    def _take(self, session: _Session, sampler: Sampler, stepped: RequestOutput) -> None:
        if sampler.failure:
            stepped.failure = sampler.failure
            return
        session.tokens.append(token := sampler.token)
        stepped.tokens.append(token)
        stepped.generated += 1
        stepped.extra_s += sampler.mask_s + sampler.draw_s
        if sampler.logprob is not None:
            stepped.logprobs.append(sampler.logprob)
        forced = len(session.tokens) == session.forced_end
        stepped.stopped = token in self._ends or forced or sampler.complete

    def truncate(self, id: int, cells: int) -> None:
        self.sequences.take_back(self._sessions[id].line, cells)

    def request_tokens(self, ids: Iterable[int]) -> RequestTokens:
        sessions = ((id, self._sessions[id]) for id in ids)
        return {id: (one.tokens, one.scope) for id, one in sessions if not one.pictures}

    def in_vocabulary(self, tokens: Sequence[int]) -> bool:
        return 0 <= max(tokens, default=-1) < len(self.codec.pieces)

    def _recover(self, id: int, status: int) -> RequestOutput:
        """The requests of a failed step are computed again once; a second failure ends them."""
        session = self._sessions[id]
        self.sequences.invalid.add(session.line)
        if session.retried:
            return RequestOutput(lost=True, failure=f"llama_decode returned {status}")
        session.retried = True
        return RequestOutput(lost=True)

    def gpu_usage(self) -> tuple[int, int, int] | None:
        return gpu_usage(self._loaded.devices)

    def close(self) -> None:
        for id in list(self._sessions):
            self.remove_request(id)
        self.unload()
