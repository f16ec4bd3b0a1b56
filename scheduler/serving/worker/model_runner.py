"""One model at a replica: its engine, its scheduler, and its requests' output."""

from __future__ import annotations

from array import array
from collections.abc import Container, Mapping
from typing import Protocol, runtime_checkable

from msgspec.structs import replace

from scheduler.backends.engine_factory import kv_compatibility_stamp, open_engine
from scheduler.backends.interface import Speculating
from scheduler.core import events as ev
from scheduler.core.cost_model import StepWork
from scheduler.core.messages import AddRequest, MigrateRequest
from scheduler.core.request import Prompt
from scheduler.core.schedule.embedding_scheduler import EmbeddingScheduler
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.settings import Settings
from scheduler.core.step_plan import KVPayload, RequestOutput, StepPlan, StepResult
from scheduler.policies import LIVE
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import ModelLoaded, NewTokens, ReplicaReport
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.serving.worker.spec_decoder import SpecDecoder
from scheduler.serving.worker.step_profiler import StepProfiler
from scheduler.task import Task


@runtime_checkable
class _ReadsImages(Protocol):
    def note_running(self, ids: Container[int]) -> None:
        """Whatever it has read of any other request's image is given up."""


class ModelRunner:
    """Making one loads its model, and times a few steps."""

    def __init__(self, replica: str, served_model: ServedModel, settings: Settings) -> None:
        self.engine, kv_tokens = open_engine(served_model.options, served_model.codec)
        engine = self.engine
        generates = served_model.terms.kind == "generates"
        self.settings = replace(
            settings.for_model(served_model.terms),
            kv_tokens=kv_tokens,
            step_tokens=engine.step_tokens,
            small_chunks_dear=engine.source == "real" and not engine.info.gpu_layers,
            cached_prefixes=engine.cached_prefixes,
            pause=engine.offload_size,
            draft_rows=engine.draft_rows if isinstance(engine, Speculating) else 0,
        )
        self._stamp = kv_compatibility_stamp(
            engine, served_model.origin.fingerprint, served_model.options.kv_type
        )
        self._edition = served_model.version
        self._parcels: dict[int, KVPayload] = {}
        self._image_reader = engine if isinstance(engine, _ReadsImages) else None
        self.meter = StepProfiler(engine, replica)
        self._replica = replica
        self._generates = generates
        self.speculator: SpecDecoder | None = None
        self.outputs: dict[int, NewTokens] = {}
        self.streamed = False  # some of those are a stream's
        self.streams_again_s = 0.0
        self.stepped = False  # since its last sample
        self._last_rows = 0  # of the last step, if it only decoded
        self._tasks: dict[int, Task] = {}
        self._answers: dict[int, Detokenizer] = {}  # of those whose text must be watched

    def warm_up(self) -> None:
        settings = self.settings
        kind = Scheduler if self._generates else EmbeddingScheduler
        if self._generates:
            self.meter.warm_up(self.engine, settings)
        else:
            self.meter.warm_up_on_inputs(self.engine)
        self.scheduler = kind(self._replica, settings, LIVE, self.meter.fitter.model)
        if isinstance(self.engine, Speculating) and settings.draft_rows:
            self.speculator = SpecDecoder(self.engine, self.scheduler, self._tasks)
            if self.engine.drafter is not None:
                self.engine.drafter.warm_up()

    @property
    def host_bytes(self) -> int:
        pause = self.engine.offload_size
        return self.scheduler.view.kv_cache.store.host_cells * pause.unit_bytes if pause else 0

    def allow_host(self, size_bytes: float) -> None:
        if (pause := self.engine.offload_size) is not None:
            self.scheduler.set_host_limit(cells := int(size_bytes / pause.unit_bytes))
            self._copy()
            self.settings = replace(self.settings, host_tokens=cells)

    def ready(self, took_s: float) -> ModelLoaded:
        engine = self.engine
        cost = self.meter.fitter.model
        facts = (took_s, self._stamp, self._edition)
        return ModelLoaded(engine.source, engine.info, self.settings, cost, *facts)

    def accept(self, offer: AddRequest, tasks: Mapping[int, Task], now: float) -> None:
        id = offer.spec.id
        task = tasks[id]
        self._tasks[id] = replace(task, kv_payload=None)
        if offer.resume is not None and task.kv_payload is None:  # it could not be packed
            offer = replace(offer, resume=offer.resume._replace(kv_layout=None))
        scope = task.caller.cache_scope if self.engine.cached_prefixes else None
        if scope is None and task.images:  # the core must see where its images lie
            scope = f"\0{id}"
        prompt = (
            None if scope is None else Prompt(array("i", task.tokens), scope, task.last_message_end)
        )
        if prompt is not None:
            prompt.tokens.extend(task.resumed_tokens)
        if isinstance(self.scheduler, EmbeddingScheduler):
            self.scheduler.input_ends[id] = task.input_ends
        self.scheduler.handle(offer, now, prompt)
        self.engine.add_request(id, task)
        sampling = task.sampling
        stops = sampling.stop or sampling.stop_tokens
        if stops or sampling.min_indent or sampling.last_line_s or task.has_tools:
            self._answers[id] = Detokenizer(task, self.engine.codec)
            self._answers[id].add(task.resumed_tokens)
        if task.kv_payload is not None:
            self._copy()

    def give_up(self, move: MigrateRequest, now: float) -> None:
        self.scheduler.handle(move, now)
        self._copy()

    def _copy(self) -> None:
        """At once, so that a request and its parcel never part."""
        plan = StepPlan(self.scheduler.take_ops(), [], StepWork())
        self.meter.step(plan, result := self._execute(plan), 0.0)
        self._parcels |= result.kv_payloads

    def _execute(self, plan: StepPlan) -> StepResult:
        if self._image_reader is not None:
            self._image_reader.note_running(self.scheduler.view.running)
        return self.engine.execute(plan)

    def step(self, plan: StepPlan, now: float) -> StepResult:
        if self.speculator is not None:
            plan = self.speculator.draft(plan, self._last_rows)
        result = self._execute(plan)
        for id in [id for id in plan.drafts if not result.requests[id].generated]:
            del plan.drafts[id]  # Its feed was put off, so its drafts were not checked.
        rows = 0 if plan.work.prefill else plan.work.decodes
        if rows and not plan.drafts and self.engine.prior_cost.reshape_s:
            result.reshapes = int(rows != self._last_rows)
        self._last_rows = rows
        for id, stepped in result.requests.items():
            if not (stepped.tokens or stepped.embeddings):
                continue
            if answer := self._answers.get(id):
                self._watch(id, answer, stepped, now)
            if (output := self.outputs.get(id)) is None:
                output = self.outputs[id] = NewTokens(id, [], [], [], [])
            if stepped.generated > 1:
                output.drafted.extend(len(output.tokens) + n for n in range(stepped.generated - 1))
            output.tokens.extend(stepped.tokens)
            output.logprobs.extend(stepped.logprobs)
            output.embeddings.extend(stepped.embeddings)
            self.streamed |= self._tasks[id].streams
        if self.speculator is not None:
            self.speculator.note(plan, result)
        return result

    def _watch(self, id: int, answer: Detokenizer, stepped: RequestOutput, now: float) -> None:
        """What a step wrote past the answer's end is taken back."""
        for count, token in enumerate(stepped.tokens, start=1):
            ends_a_line = "\n" in answer.add((token,))
            if answer.stopped or (ends_a_line and self._is_late(id, now)):
                stepped.stopped = True
                stepped.failure = ""
                if count < stepped.generated and isinstance(self.engine, Speculating):
                    stepped.cells -= stepped.generated - count
                    stepped.generated = count
                    del stepped.tokens[count:], stepped.logprobs[count:]
                    self.engine.truncate(id, stepped.cells)
                break
        stepped.called_tool = answer.called_tool

    def _is_late(self, id: int, now: float) -> bool:
        limit_s = self._tasks[id].sampling.last_line_s
        request = self.scheduler.requests[id]
        return bool(limit_s and request.generated) and now - request.first_token_s > limit_s

    def take_outputs(self) -> list[NewTokens]:
        outputs = list(self.outputs.values())
        self.outputs = {}
        self.streamed = False
        return outputs

    def take_news(self, events: list[ev.Sample | ev.Log], model: str) -> ReplicaReport:
        tally = self.scheduler.take_stats()
        outputs = self.take_outputs()
        for id in (*tally.returned, *(e.id for e in tally.events if isinstance(e, ev.Ended))):
            if id not in self.scheduler.requests:  # it may have been given back, and offered again
                self.engine.remove_request(id)
                self._tasks.pop(id, None)
                self._answers.pop(id, None)
                if self.speculator is not None:
                    self.speculator.forget(id)
        parcels = self._parcels
        self._parcels = {}
        return ReplicaReport(outputs, tally, events, model, parcels)

    def unload(self, now: float) -> None:
        if self.scheduler.loaded:
            self.scheduler.unload(now)
            plan = self.scheduler.schedule(now)
            self.meter.step(plan, self._execute(plan), 0.0)
            self.engine.unload()
