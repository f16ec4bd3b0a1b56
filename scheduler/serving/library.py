"""Makes a catalog of the models that the operator lists: it fetches, opens and sizes each."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Sequence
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
    files: ModelFiles
    appetite: Appetite
    context_tokens: int


class _Failure(NamedTuple):
    cause: str
    files: ModelFiles  # The entry is tried again when one of these changes.


class Library:
    """One thread calls it at a time. A model that is listed as before keeps its pool.

    A model whose entry is changed to one that cannot be opened, or that fails at its first load,
    goes on under its last good entry.
    """

    def __init__(self, host_memory: HostMemory | None = None, survey: Survey | None = None) -> None:
        """With no `survey`, the models are for this process."""
        self._host_memory, self._survey = host_memory or HostMemory(), survey
        self._opened: dict[str, _Opened] = {}  # by name
        self._names: dict[EngineOptions, str] = {}  # of the entries that those were opened for
        self._last_loaded: dict[str, _Opened] = {}  # by name, until its successor has been loaded
        self._failures: dict[EngineOptions, _Failure] = {}
        self._codecs: dict[str, Codec] = {}
        self._editions = itertools.count()

    @property
    def _room_bytes(self) -> int | None:
        return self._survey.room_bytes if self._survey else None

    def keep_pool(self, name: str, kv_tokens: int, context_tokens: int) -> None:
        """What loading made of a model that was left to choose."""
        if (one := self._opened[name]).codec.kind == "generates":
            appetite = one.appetite._replace(most_tokens=kv_tokens, fixed=True)
            self._opened[name] = one._replace(appetite=appetite, context_tokens=context_tokens)

    def watched_files(self) -> list[ModelFiles]:
        """The files of each model and each bad entry. Any thread may ask."""
        models, failures = list(self._opened.values()), list(self._failures.values())
        return [one.files for one in models] + [failure.files for failure in failures]

    def drop_superseded(self) -> None:
        """Frees each last good model whose successor has been loaded, or is no longer listed."""
        untried = {name for name, one in self._opened.items() if not one.files.was_loaded}
        self._last_loaded = {n: one for n, one in self._last_loaded.items() if n in untried}

    def note_failed_load(self, name: str, cause: str) -> None:
        """If that was the first load of a changed entry, the last good one takes its place."""
        one, good = self._opened.get(name), self._last_loaded.pop(name, None)
        if one is None or good is None or one.files.was_loaded or good.files.in_doubt:
            return
        self._opened[name] = good
        for entry in [entry for entry, its_name in self._names.items() if its_name == name]:
            del self._names[entry]
            self._failures[entry] = _Failure(cause, ModelFiles(one.files.paths))

    def catalog(
        self, wishes: Sequence[Wish], max_loaded: int | None, anew: Collection[str] = ()
    ) -> Catalog:
        """Those named in `anew` are opened again. It raises if no listed model has ever opened."""
        entries, is_first = [wish.engine for wish in wishes], not self._codecs
        self._failures = {entry: why for entry, why in self._failures.items() if entry in entries}
        opened: dict[Wish, _Opened] = {}
        unready, order, bad_entries = [], [], {}
        for wish in wishes:
            name = self._names.get(wish.engine, wish.label)
            taken = {other.options.name for other in opened.values()}
            one = self._open_or_keep(wish, name, name in anew, len(wishes), taken)
            failure = self._failures.get(wish.engine)
            if one is not None:
                name = one.options.name
                opened[wish], self._codecs[name] = one, one.codec
                if failure is not None:
                    bad_entries[name] = failure.cause
            elif failure is not None:
                terms = ModelTerms(name=name, aliases=wish.aliases)
                unready.append(Unready(terms, failure.cause, self._codecs.get(name), failure.files))
            order.append(name)
        if not opened and not self._codecs.keys() & order:
            raise InferQueueError(unready[0].trouble)
        # Only a model that is alone from the start has its pool chosen as it loads.
        if len(opened) > 1 or (opened and not is_first):
            opened = self._divided(opened, max_loaded)
        self._remember(opened, order)
        listings = tuple(self._listing(*pair, n == 0) for n, pair in enumerate(opened.items()))
        return Catalog(listings, unready, order, self._room_bytes, max_loaded, bad_entries)

    def _open_or_keep(
        self, wish: Wish, name: str, anew: bool, models: int, taken: Collection[str]
    ) -> _Opened | None:
        """Returns what serves an entry: what it had, a new opening, or the last good one."""
        old = None if name in taken else self._opened.get(name)
        failure = self._failures.get(wish.engine)
        if failure is None:
            is_due = old is None or wish.engine not in self._names
        else:
            is_due = failure.files.changed
        if not (is_due or anew):
            return old
        engine = wish.engine
        named = (engine.model, engine.mmproj, engine.chat_template, engine.draft)
        tried = [path for one in (old, failure) if one for path in one.files.paths]
        watched = ModelFiles([*named, *tried])
        try:
            one = self._open(wish, models)
            if one.options.name in taken:
                raise InferQueueError(
                    f"Two models are named {one.options.name}. Name one: NAME=SOURCE."
                )
        except InferQueueError as error:
            self._failures[engine] = _Failure(str(error), watched)
            return None if old is None or (anew and old.files.changed) else old
        self._failures.pop(engine, None)
        return one

    def _remember(self, opened: dict[Wish, _Opened], order: Sequence[str]) -> None:
        self._last_loaded |= {n: one for n, one in self._opened.items() if one.files.was_loaded}
        self._opened = {one.options.name: one for one in opened.values()}
        self.drop_superseded()
        self._names = {
            wish.engine: one.options.name
            for wish, one in opened.items()
            if wish.engine not in self._failures
        }
        self._codecs = {name: codec for name, codec in self._codecs.items() if name in order}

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
        files = files_of(options)
        known = (Provenance(wished, template, fingerprint(options)), next(self._editions), files)
        if options.model == "mock":
            pool = options.kv_tokens or USUAL_POOL
            return _Opened(codec, options, *known, Appetite(0, 0, pool), pool)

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
        known = (context, options, one.provenance, one.edition, one.files)
        return Listing(terms, "mock" if mock else "real", codec, *known)
