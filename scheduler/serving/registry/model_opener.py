"""Fetches and opens a model, and sizes its pool and slots for the memory that there is."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from scheduler.backends.engine_factory import check_projector, fingerprint, model_files, open_codec
from scheduler.backends.interface import Codec, EngineOptions
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, embedding_cost
from scheduler.core.settings import NO_KV_CACHE, ModelSettings
from scheduler.errors import InferQueueError
from scheduler.models.chat.render.jinja_template import read_template_file
from scheduler.models.file_change_detection import ModelFiles
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget, total_bytes
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS
from scheduler.models.sizing.split_kv_budget import MemoryEstimate, split_kv_budget
from scheduler.models.sources.pull import default_model
from scheduler.serving.registry.catalog import ModelOrigin, ModelSpec, ServedModel

if TYPE_CHECKING:
    from scheduler.backends.llama.devices import Device

KEEP_ALIVE_S = 900.0
_INPUT_SLOTS = 32
_LOAD_BASE_S, _LOAD_BYTES_PER_S = 0.3, 1e9  # until a load has been measured


class MemorySurvey(NamedTuple):
    """What a replica has for its models, before any is loaded."""

    budget_bytes: int
    free_gpu_bytes: int | None  # none, on a CPU

    @classmethod
    def from_gpus(cls, gpus: Sequence[Device]) -> MemorySurvey:
        return cls(sum(one.room_bytes for one in gpus), sum(one.free_bytes for one in gpus))

    @property
    def default_model_name(self) -> str:
        return default_model(self.free_gpu_bytes or 0)

    @property
    def on_gpu(self) -> bool:
        return self.free_gpu_bytes is not None


def survey_local_memory(host_memory: HostMemoryBudget, sharing: int = 1) -> MemorySurvey:
    """So many replicas are `sharing` this box's memory."""
    from scheduler.backends.llama import devices

    if gpus := devices.gpus():
        return MemorySurvey.from_gpus(gpus)
    return MemorySurvey(host_memory.model_bytes(sharing), None)


class OpenedModel(NamedTuple):
    codec: Codec
    options: EngineOptions
    provenance: ModelOrigin
    edition: int
    files: ModelFiles
    appetite: MemoryEstimate
    context_tokens: int


class ModelOpener:
    def __init__(self, host_memory: HostMemoryBudget, survey: MemorySurvey | None) -> None:
        self._host_memory = host_memory
        self._survey = survey
        self._editions = itertools.count()

    @property
    def room_bytes(self) -> int | None:
        return self._survey.budget_bytes if self._survey else None

    def open(self, wish: ModelSpec, models: int) -> OpenedModel:
        """So many `models` are listed, and its slots' states are sized for its part of the room."""
        wished = wish.engine
        template = None
        if wished.model != "mock":
            template = read_template_file(wished.chat_template)
            self._survey = self._survey or survey_local_memory(self._host_memory)
            if wished.model is None:
                wished = dataclasses.replace(wished, model=self._survey.default_model_name)
        codec, options = open_codec(wished, template)
        options = dataclasses.replace(options, name=options.name or codec.card.name)
        files = model_files(options)
        known = (ModelOrigin(wished, template, fingerprint(options)), next(self._editions), files)
        if options.model == "mock":
            pool = options.kv_tokens or DEFAULT_KV_TOKENS
            return OpenedModel(codec, options, *known, MemoryEstimate(0, 0, pool), pool)

        from scheduler.backends.llama.memory_estimates import estimate_memory
        from scheduler.backends.llama.tokenizer.codec import LlamaCodec

        assert isinstance(codec, LlamaCodec) and self._survey is not None
        needs, context, slots = estimate_memory(
            options, codec, self._survey.on_gpu, self._survey.budget_bytes // models
        )
        check_projector(options)
        memory_bytes = (self._survey.free_gpu_bytes or 0) + total_bytes()
        if needs.is_fixed and needs.kv_bytes_per_token * needs.max_kv_tokens > memory_bytes:
            raise InferQueueError(
                f"A pool of {needs.max_kv_tokens:,} tokens for {options.name} takes more memory than "
                "this box has. Lower --kv-tokens, or its kv_tokens."
            )
        return OpenedModel(codec, dataclasses.replace(options, slots=slots), *known, needs, context)

    def divide_memory(
        self, opened: dict[ModelSpec, OpenedModel], max_loaded: int | None
    ) -> dict[ModelSpec, OpenedModel]:
        appetites = [one.appetite._replace(pinned=wish.pinned) for wish, one in opened.items()]
        pools = split_kv_budget(appetites, self.room_bytes or 0, max_loaded)
        return {
            wish: one._replace(
                appetite=one.appetite._replace(max_kv_tokens=pool, is_fixed=True),
                options=dataclasses.replace(
                    one.options,
                    kv_tokens=pool or one.options.kv_tokens,
                    kv_tokens_fitted=one.appetite.size_bytes(pool) <= (self.room_bytes or 0),
                ),
            )
            for (wish, one), pool in zip(opened.items(), pools, strict=True)
        }

    def listing(self, wish: ModelSpec, one: OpenedModel, first: bool) -> ServedModel:
        codec = one.codec
        options = one.options
        pool = one.appetite.max_kv_tokens
        mock = options.model == "mock"
        cost = GPU_PRIOR if mock or (self._survey and self._survey.on_gpu) else CPU_PRIOR
        usual_keep_s = None if first else KEEP_ALIVE_S
        terms = ModelSettings(
            name=options.name,
            kind=codec.kind,
            slots=options.slots,
            auto_slots=options.auto_slots,
            kv_tokens=pool or NO_KV_CACHE,
            size_bytes=one.appetite.size_bytes(pool),
            load_s=_LOAD_BASE_S + codec.card.size_bytes / _LOAD_BYTES_PER_S,
            cost=cost,
            pinned=wish.pinned,
            keep_alive_s=usual_keep_s if wish.keep_alive_s is None else wish.keep_alive_s,
            aliases=wish.aliases,
        )
        if codec.kind != "generates":
            terms = replace(terms, slots=_INPUT_SLOTS, auto_slots=False, cost=embedding_cost(cost))
        context = min(one.context_tokens, terms.kv_tokens)
        known = (context, options, one.provenance, one.edition, one.files)
        return ServedModel(terms, "mock" if mock else "real", codec, *known)
