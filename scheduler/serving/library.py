"""Makes a catalog of the models that the operator lists: it fetches, opens and sizes each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from scheduler.backends.engine import Codec, EngineOptions
from scheduler.backends.engines import fingerprint, open_codec
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR, for_inputs
from scheduler.core.settings import NO_POOL, ModelTerms
from scheduler.errors import InferQueueError
from scheduler.models.chat.template import read_template
from scheduler.models.fit import USUAL_POOL
from scheduler.models.host import HostMemory
from scheduler.models.pools import Appetite, divide
from scheduler.models.pull import default_model
from scheduler.serving.catalog import Catalog, Listing, Provenance, Unready, Wish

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


class _Opened(NamedTuple):
    codec: Codec
    options: EngineOptions
    provenance: Provenance
    edition: int
    appetite: Appetite
    context_tokens: int


class Library:
    """One thread calls it at a time. A model that is listed as before keeps its pool."""

    def __init__(self, host_memory: HostMemory | None = None, survey: Survey | None = None) -> None:
        """With no `survey`, the models are for this process."""
        self._host_memory, self._survey = host_memory or HostMemory(), survey
        self._opened: dict[EngineOptions, _Opened] = {}
        self._codecs: dict[str, Codec] = {}
        self._editions = itertools.count()

    @property
    def _room_bytes(self) -> int | None:
        return self._survey.room_bytes if self._survey else None

    def keep_pool(self, name: str, kv_tokens: int, context_tokens: int) -> None:
        """What loading made of a model that was left to choose."""
        for wished, one in self._opened.items():
            if one.options.name == name and one.codec.kind == "generates":
                appetite = one.appetite._replace(most_tokens=kv_tokens, fixed=True)
                self._opened[wished] = one._replace(
                    appetite=appetite, context_tokens=context_tokens
                )

    def catalog(
        self, wishes: Sequence[Wish], max_loaded: int | None, anew: Collection[str] = ()
    ) -> Catalog:
        """Raises only if none can be opened. Those named in `anew` are opened again."""
        opened: dict[Wish, _Opened] = {}
        unready, order = [], []
        for wish in wishes:
            try:
                old = self._opened.get(wish.engine)
                one = (
                    self._open(wish, len(wishes))
                    if old is None or old.options.name in anew
                    else old
                )
                if any(other.options.name == one.options.name for other in opened.values()):
                    raise InferQueueError(
                        f"Two models are named {one.options.name}. Name one: NAME=SOURCE."
                    )
                opened[wish], self._codecs[one.options.name] = one, one.codec
                order.append(one.options.name)
            except InferQueueError as error:
                terms = ModelTerms(name=wish.label, aliases=wish.aliases)
                unready.append(Unready(terms, str(error), self._codecs.get(wish.label)))
                order.append(wish.label)
        if not opened:
            raise InferQueueError(unready[0].trouble)
        self._codecs = {name: codec for name, codec in self._codecs.items() if name in order}
        if len(opened) > 1:
            opened = self._divided(opened, max_loaded)
        self._opened = {wish.engine: one for wish, one in opened.items()}
        listings = (self._listing(*pair, n == 0) for n, pair in enumerate(opened.items()))
        return Catalog(tuple(listings), unready, order, self._room_bytes, max_loaded)

    def _open(self, wish: Wish, models: int) -> _Opened:
        """So many `models` are listed, and its slots' states are sized for its part of the room."""
        wished, template = wish.engine, None
        if wished.model != "mock":
            template = read_template(wished.chat_template)
            self._survey = self._survey or survey_here(self._host_memory)
            if wished.model is None:
                wished = dataclasses.replace(wished, model=self._survey.usual_model)
        codec, options = open_codec(wished, template)
        options = dataclasses.replace(options, name=options.name or codec.card.name)
        known = (Provenance(wished, template, fingerprint(options)), next(self._editions))
        if options.model == "mock":
            pool = options.kv_tokens or USUAL_POOL
            return _Opened(codec, options, *known, Appetite(0, 0, pool), pool)

        from scheduler.backends.llama.appetites import appetite
        from scheduler.backends.llama.codec import LlamaCodec

        assert isinstance(codec, LlamaCodec) and self._survey is not None
        needs, context, slots = appetite(
            options, codec, self._survey.on_gpu, self._survey.room_bytes // models
        )
        return _Opened(codec, dataclasses.replace(options, slots=slots), *known, needs, context)

    def _divided(self, opened: dict[Wish, _Opened], max_loaded: int | None) -> dict[Wish, _Opened]:
        appetites = [one.appetite._replace(pinned=wish.pinned) for wish, one in opened.items()]
        pools = divide(appetites, self._room_bytes or 0, max_loaded)
        return {
            wish: one._replace(
                appetite=one.appetite._replace(most_tokens=pool, fixed=True),
                options=dataclasses.replace(
                    one.options,
                    kv_tokens=pool or one.options.kv_tokens,
                    budgeted=one.appetite.size_bytes(pool) <= (self._room_bytes or 0),
                ),
            )
            for (wish, one), pool in zip(opened.items(), pools, strict=True)
        }

    def _listing(self, wish: Wish, one: _Opened, first: bool) -> Listing:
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
        known = (context, options, one.provenance, one.edition)
        return Listing(terms, "mock" if mock else "real", codec, *known)
