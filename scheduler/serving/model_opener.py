"""Fetches and opens a model, and sizes its pool and slots for the memory that there is."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from scheduler.backends.engine import Codec, EngineOptions
from scheduler.backends.engines import check_projector, files_of, fingerprint, open_codec
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR, for_inputs
from scheduler.core.settings import NO_POOL, ModelTerms
from scheduler.errors import InferQueueError
from scheduler.models.chat.template import read_template
from scheduler.models.content import ModelFiles
from scheduler.models.fit import USUAL_POOL
from scheduler.models.host import HostMemory, total_bytes
from scheduler.models.pools import Appetite, divide
from scheduler.models.pull import default_model
from scheduler.serving.catalog import Listing, Provenance, Wish

if TYPE_CHECKING:
    from scheduler.backends.llama.devices import Device

KEEP_ALIVE_S = 900.0
_INPUT_SLOTS = 32
_LOAD_BASE_S, _LOAD_BYTES_PER_S = 0.3, 1e9  # until a load has been measured


class Survey(NamedTuple):
    """What a replica has for its models, before any is loaded."""

    room_bytes: int
    free_gpu_bytes: int | None  # none, on a CPU

    @classmethod
    def of(cls, gpus: Sequence[Device]) -> Survey:
        return cls(sum(one.room_bytes for one in gpus), sum(one.free_bytes for one in gpus))

    @property
    def usual_model(self) -> str:
        return default_model(self.free_gpu_bytes or 0)

    @property
    def on_gpu(self) -> bool:
        return self.free_gpu_bytes is not None


def survey_here(host_memory: HostMemory, sharing: int = 1) -> Survey:
    """So many replicas are `sharing` this box's memory."""
    from scheduler.backends.llama import devices

    if gpus := devices.gpus():
        return Survey.of(gpus)
    return Survey(host_memory.room_for_models(sharing), None)


class OpenedModel(NamedTuple):
    codec: Codec
    options: EngineOptions
    provenance: Provenance
    edition: int
    files: ModelFiles
    appetite: Appetite
    context_tokens: int


class ModelOpener:
    def __init__(self, host_memory: HostMemory, survey: Survey | None) -> None:
        self._host_memory, self._survey = host_memory, survey
        self._editions = itertools.count()

    @property
    def room_bytes(self) -> int | None:
        return self._survey.room_bytes if self._survey else None

    def open(self, wish: Wish, models: int) -> OpenedModel:
        """So many `models` are listed, and its slots' states are sized for its part of the room."""
        wished, template = wish.engine, None
        if wished.model != "mock":
            template = read_template(wished.chat_template)
            self._survey = self._survey or survey_here(self._host_memory)
            if wished.model is None:
                wished = dataclasses.replace(wished, model=self._survey.usual_model)
        codec, options = open_codec(wished, template)
        options = dataclasses.replace(options, name=options.name or codec.card.name)
        files = files_of(options)
        known = (Provenance(wished, template, fingerprint(options)), next(self._editions), files)
        if options.model == "mock":
            pool = options.kv_tokens or USUAL_POOL
            return OpenedModel(codec, options, *known, Appetite(0, 0, pool), pool)

        from scheduler.backends.llama.appetites import appetite
        from scheduler.backends.llama.codec import LlamaCodec

        assert isinstance(codec, LlamaCodec) and self._survey is not None
        needs, context, slots = appetite(
            options, codec, self._survey.on_gpu, self._survey.room_bytes // models
        )
        check_projector(options)
        memory_bytes = (self._survey.free_gpu_bytes or 0) + total_bytes()
        if needs.fixed and needs.token_bytes * needs.most_tokens > memory_bytes:
            raise InferQueueError(
                f"A pool of {needs.most_tokens:,} tokens for {options.name} takes more memory than "
                "this box has. Lower --kv-tokens, or its kv_tokens."
            )
        return OpenedModel(codec, dataclasses.replace(options, slots=slots), *known, needs, context)

    def divide_memory(
        self, opened: dict[Wish, OpenedModel], max_loaded: int | None
    ) -> dict[Wish, OpenedModel]:
        appetites = [one.appetite._replace(pinned=wish.pinned) for wish, one in opened.items()]
        pools = divide(appetites, self.room_bytes or 0, max_loaded)
        return {
            wish: one._replace(
                appetite=one.appetite._replace(most_tokens=pool, fixed=True),
                options=dataclasses.replace(
                    one.options,
                    kv_tokens=pool or one.options.kv_tokens,
                    budgeted=one.appetite.size_bytes(pool) <= (self.room_bytes or 0),
                ),
            )
            for (wish, one), pool in zip(opened.items(), pools, strict=True)
        }

    def listing(self, wish: Wish, one: OpenedModel, first: bool) -> Listing:
        codec, options, pool = one.codec, one.options, one.appetite.most_tokens
        mock = options.model == "mock"
        cost = GPU_PRIOR if mock or (self._survey and self._survey.on_gpu) else CPU_PRIOR
        usual_keep_s = None if first else KEEP_ALIVE_S
        terms = ModelTerms(
            name=options.name,
            kind=codec.kind,
            slots=options.slots,
            auto_slots=options.auto_slots,
            kv_tokens=pool or NO_POOL,
            size_bytes=one.appetite.size_bytes(pool),
            load_s=_LOAD_BASE_S + codec.card.size_bytes / _LOAD_BYTES_PER_S,
            cost=cost,
            pinned=wish.pinned,
            keep_alive_s=usual_keep_s if wish.keep_alive_s is None else wish.keep_alive_s,
            aliases=wish.aliases,
        )
        if codec.kind != "generates":
            terms = replace(terms, slots=_INPUT_SLOTS, auto_slots=False, cost=for_inputs(cost))
        context = min(one.context_tokens, terms.kv_tokens)
        known = (context, options, one.provenance, one.edition, one.files)
        return Listing(terms, "mock" if mock else "real", codec, *known)
