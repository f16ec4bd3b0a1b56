"""Fetches a model and reads its vocabulary, and sizes its KV cache and slots for the memory."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from scheduler.backends.engine_factory import (
    check_projector,
    fingerprint,
    model_files,
    open_codec,
    projector_bytes,
)
from scheduler.backends.interface import Codec, EngineOptions
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, embedding_cost
from scheduler.core.settings import NO_KV_CACHE, ModelSettings
from scheduler.errors import InferQueueError
from scheduler.models.chat.render.jinja_template import read_template_file
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget, total_bytes
from scheduler.models.sizing.describe_memory_use import format_bytes
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS
from scheduler.models.sizing.split_kv_budget import MemoryEstimate, split_kv_budget
from scheduler.models.sources.pull import default_model, projector_path
from scheduler.serving.engine_processes import EngineProcesses
from scheduler.serving.registry.catalog import ModelOrigin, ModelSpec, ServedModel, UnopenedModel

if TYPE_CHECKING:
    from scheduler.backends.llama.devices import Device

# An idle model is unloaded after this long, unless it is the default one or its entry says more.
KEEP_ALIVE_S = 900.0
# An embedding or reranking model has no KV cache to limit it, and runs this many requests at once.
_EMBEDDING_SLOTS = 32
# Until a model's load has been timed, it is assumed to take this long plus the time to read it.
_LOAD_BASE_S = 0.3
_LOAD_BYTES_PER_S = 1e9
# Weights over this share of all the machine's memory would only get the engine killed.
_MAX_WEIGHTS_SHARE = 0.9
_PROJECTOR_DOES_NOT_FIT = (
    "The model reads no images, since its projector does not fit in memory beside it. To load it "
    "all the same, give --mmproj {path}"
)

# This calls a function that looks at the GPUs, in the process that is meant to use them.
RunSizing = Callable[[partial[Any]], Any]


class AvailableMemory(NamedTuple):
    """The memory that a replica has for its models, measured before any is loaded."""

    budget_bytes: int  # What the loaded models may take together, on the GPUs if there are any.
    free_gpu_bytes: int | None  # This is None on a machine without a GPU.

    @classmethod
    def from_gpus(cls, gpus: Sequence[Device]) -> AvailableMemory:
        return cls(sum(gpu.usable_bytes for gpu in gpus), sum(gpu.free_bytes for gpu in gpus))

    @property
    def default_model_name(self) -> str:
        """The default model that suits this much GPU memory, for when `--model` is not given."""
        return default_model(self.free_gpu_bytes or 0)

    @property
    def on_gpu(self) -> bool:
        return self.free_gpu_bytes is not None


def measure_available_memory(
    host_memory: HostMemoryBudget, replicas_per_node: int = 1
) -> AvailableMemory:
    """Returns the memory available for models: that of this machine's GPUs, if it has any.

    Otherwise it is one replica's share of the host memory, which `replicas_per_node` divide.
    """
    from scheduler.backends.llama import devices

    gpus = devices.gpus()
    if gpus:
        return AvailableMemory.from_gpus(gpus)
    return AvailableMemory(host_memory.model_bytes(replicas_per_node), None)


def try_opening(requested: EngineOptions) -> None:
    """Reads a model's tokenizer and projector, only to see in another process whether that works.

    llama.cpp aborts on some GGUFs, and nobody has checked those that turn up in Ollama's store.
    """
    _, options = open_codec(requested)
    check_projector(options)


class OpenedModel(NamedTuple):
    """A model that has been fetched, with its tokenizer read and its memory needs estimated.

    Its weights are not loaded. `ModelOpener.served_model` combines it with the operator's settings,
    such as its aliases and how long it stays loaded when idle.
    """

    codec: Codec
    options: EngineOptions
    origin: ModelOrigin
    version: int
    files: ModelFileWatcher
    memory: MemoryEstimate
    context_tokens: int

    @classmethod
    def from_served(cls, model: ServedModel) -> OpenedModel:
        return cls(*(getattr(model, name) for name in cls._fields))


class ModelOpener:
    """Fetches models, reads their tokenizers, and sizes their KV caches for a replica's memory."""

    def __init__(
        self, host_memory: HostMemoryBudget, survey: AvailableMemory | None, run_sizing: RunSizing
    ) -> None:
        """`survey` is the memory that a replica has available for models.

        If it is None, this machine's memory is measured instead.
        """
        self._host_memory = host_memory
        self._survey = survey
        self._run_sizing = run_sizing
        self.versions = itertools.count()

    @property
    def budget_bytes(self) -> int | None:
        """The memory that a replica's loaded models share, or None if it has not been measured.

        Memory is measured only once a model needs a real engine rather than the mock one.
        """
        return self._survey.budget_bytes if self._survey else None

    def open(
        self,
        requested: EngineOptions,
        model_count: int,
        template: str | None = None,
        trial_process: EngineProcesses | None = None,
    ) -> OpenedModel:
        """Fetches a model, reads its tokenizer and estimates its memory, without loading weights.

        Its slots are limited to what fits when `model_count` models share the memory evenly.
        `template` stands in for the text of its chat template file. With a `trial_process`, the
        model is first opened there, and is sized there. This raises InferQueueError if the model is
        unusable.
        """
        run_sizing = self._run_sizing
        if trial_process is not None:
            run_sizing = trial_process.call
            run_sizing(partial(try_opening, requested))
        if requested.model != "mock":
            template = template or read_template_file(requested.chat_template)
            if requested.model is None:
                requested = dataclasses.replace(
                    requested, model=self._available().default_model_name
                )
        codec, options = open_codec(requested, template)
        options = dataclasses.replace(options, name=options.name or codec.card.name)
        files = model_files(options)
        origin = ModelOrigin(requested, template, fingerprint(options))
        version = next(self.versions)
        if options.model == "mock":
            context_tokens = options.kv_tokens or DEFAULT_KV_TOKENS
            memory = MemoryEstimate(0, 0, context_tokens)
        else:
            if trial_process is not None:
                self._check_weights_fit(codec)
            memory, context_tokens, slots = self._estimate_memory(
                options, codec, model_count, run_sizing
            )
            options = dataclasses.replace(options, slots=slots)
        model = OpenedModel(codec, options, origin, version, files, memory, context_tokens)
        if self._fits_only_without_fetched_projector(model):
            text_only = dataclasses.replace(requested, fetches_projector=False)
            model = self.open(text_only, model_count, template)
            notice = _PROJECTOR_DOES_NOT_FIT.format(path=options.mmproj)
            card = model.codec.card
            model.codec.card = card._replace(notices=(*card.notices, notice))
            model = model._replace(origin=model.origin._replace(requested=requested))
        return model

    def _fits_only_without_fetched_projector(self, model: OpenedModel) -> bool:
        """Whether a `repo:quant`'s own projector would push it off the GPUs, or out of memory."""
        requested = model.origin.requested
        mmproj = model.options.mmproj
        if not mmproj or requested.mmproj or mmproj != projector_path(requested.model or ""):
            return False
        survey = self._available()
        limit_bytes = survey.budget_bytes if survey.on_gpu else total_bytes()
        excess_bytes = model.memory.size_bytes(DEFAULT_KV_TOKENS) - limit_bytes
        return 0 < excess_bytes <= projector_bytes(mmproj)

    def _available(self) -> AvailableMemory:
        survey = self._survey or self._run_sizing(
            partial(measure_available_memory, self._host_memory)
        )
        self._survey = survey
        return survey

    @property
    def _machine_bytes(self) -> int:
        return (self._available().free_gpu_bytes or 0) + total_bytes()

    def _check_weights_fit(self, codec: Codec) -> None:
        if codec.card.size_bytes > _MAX_WEIGHTS_SHARE * self._machine_bytes:
            raise InferQueueError(
                f"Its weights take {format_bytes(codec.card.size_bytes)}, and this machine has "
                f"{format_bytes(self._machine_bytes)} with its GPUs. Pull a smaller quantization."
            )

    def _estimate_memory(
        self, options: EngineOptions, codec: Codec, model_count: int, run_sizing: RunSizing
    ) -> tuple[MemoryEstimate, int, int]:
        """Returns a model's memory estimate, its context length, and how many slots it may have."""
        from scheduler.backends.llama.memory_estimates import estimate_memory
        from scheduler.backends.llama.tokenizer.codec import LlamaCodec

        survey = self._available()
        assert isinstance(codec, LlamaCodec)
        share_bytes = survey.budget_bytes // model_count
        estimate = partial(estimate_memory, options, codec.purpose, survey.on_gpu, share_bytes)
        memory, context_tokens, slots = run_sizing(estimate)
        check_projector(options)
        kv_bytes = memory.kv_bytes_per_token * memory.max_kv_tokens
        if memory.is_fixed and kv_bytes > self._machine_bytes:
            raise InferQueueError(
                f"A KV cache of {memory.max_kv_tokens:,} tokens for {options.name} takes more "
                "memory than this machine has. Lower --kv-tokens, or its kv_tokens."
            )
        return memory, context_tokens, slots

    def divide_memory(
        self,
        opened: dict[ModelSpec, OpenedModel],
        waiting: Sequence[UnopenedModel],
        max_loaded: int | None,
    ) -> dict[ModelSpec, OpenedModel]:
        """Splits a replica's memory among the models, and fixes each one's KV cache size.

        Room is left for the `waiting` models, as if their KV caches cost as much as the costliest.
        """
        budget_bytes = self.budget_bytes or 0
        estimates = [model.memory._replace(pinned=spec.pinned) for spec, model in opened.items()]
        costliest = max(estimates, key=attrgetter("kv_bytes_per_token"))
        guesses = [
            costliest._replace(base_bytes=model.card.size_bytes, pinned=False) for model in waiting
        ]
        kv_sizes = split_kv_budget(estimates + guesses, budget_bytes, max_loaded)[: len(opened)]
        divided = {}
        for (spec, model), kv_tokens in zip(opened.items(), kv_sizes, strict=True):
            options = dataclasses.replace(
                model.options,
                kv_tokens=kv_tokens or model.options.kv_tokens,
                kv_tokens_fitted=model.memory.size_bytes(kv_tokens) <= budget_bytes,
            )
            memory = model.memory._replace(max_kv_tokens=kv_tokens, is_fixed=True)
            divided[spec] = model._replace(memory=memory, options=options)
        return divided

    def served_model(self, spec: ModelSpec, model: OpenedModel, is_default: bool) -> ServedModel:
        """Combines a fetched model with the operator's settings for it, such as its aliases.

        Its step time and load time are default estimates, since the model has not yet been timed.
        """
        codec = model.codec
        options = model.options
        kv_tokens = model.memory.max_kv_tokens
        is_mock = options.model == "mock"
        cost = GPU_PRIOR if is_mock or (self._survey and self._survey.on_gpu) else CPU_PRIOR
        keep_alive_s = spec.keep_alive_s
        if keep_alive_s is None and not is_default:
            keep_alive_s = KEEP_ALIVE_S
        settings = ModelSettings(
            name=options.name,
            kind=codec.kind,
            slots=options.slots,
            auto_slots=options.auto_slots,
            kv_tokens=kv_tokens or NO_KV_CACHE,
            size_bytes=model.memory.size_bytes(kv_tokens),
            load_s=_LOAD_BASE_S + codec.card.size_bytes / _LOAD_BYTES_PER_S,
            cost=cost,
            pinned=spec.pinned,
            keep_alive_s=keep_alive_s,
            aliases=spec.aliases,
        )
        if codec.kind != "generates":
            cost = embedding_cost(cost)
            settings = replace(settings, slots=_EMBEDDING_SLOTS, auto_slots=False, cost=cost)
        return ServedModel(
            settings,
            source="mock" if is_mock else "real",
            codec=codec,
            context_tokens=min(model.context_tokens, settings.kv_tokens),
            options=options,
            origin=model.origin,
            version=model.version,
            files=model.files,
            memory=model.memory,
        )
