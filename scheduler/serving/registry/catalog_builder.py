"""Makes a catalog of the models that the operator lists, and remembers what each entry opened."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from scheduler.backends.interface import Codec, EngineOptions
from scheduler.core.settings import ModelSettings
from scheduler.errors import InferQueueError
from scheduler.models.file_change_detection import ModelFiles
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec, UnavailableModel
from scheduler.serving.registry.model_opener import MemorySurvey, ModelOpener, OpenedModel


class _Failure(NamedTuple):
    cause: str
    files: ModelFiles  # The entry is tried again when one of these changes.


class CatalogBuilder:
    """One thread calls it at a time. A model that is listed as before keeps its pool.

    A model whose entry is changed to one that cannot be opened, or that fails at its first load,
    goes on under its last good entry.
    """

    def __init__(
        self, host_memory: HostMemoryBudget | None = None, survey: MemorySurvey | None = None
    ) -> None:
        """With no `survey`, the models are for this process."""
        self._opener = ModelOpener(host_memory or HostMemoryBudget(), survey)
        self._opened: dict[str, OpenedModel] = {}  # by name
        self._names: dict[EngineOptions, str] = {}  # of the entries that those were opened for
        self._last_loaded: dict[
            str, OpenedModel
        ] = {}  # by name, until its successor has been loaded
        self._failures: dict[EngineOptions, _Failure] = {}
        self._codecs: dict[str, Codec] = {}

    def keep_kv_size(self, name: str, kv_tokens: int, context_tokens: int) -> None:
        """What loading made of a model that was left to choose."""
        if (one := self._opened[name]).codec.kind == "generates":
            appetite = one.appetite._replace(max_kv_tokens=kv_tokens, is_fixed=True)
            self._opened[name] = one._replace(appetite=appetite, context_tokens=context_tokens)

    def watched_files(self) -> list[ModelFiles]:
        """The files of each model and each bad entry. Any thread may ask."""
        models = list(self._opened.values())
        failures = list(self._failures.values())
        return [one.files for one in models] + [failure.files for failure in failures]

    def drop_superseded(self) -> None:
        """Frees each last good model whose successor has been loaded, or is no longer listed."""
        untried = {name for name, one in self._opened.items() if not one.files.was_loaded}
        self._last_loaded = {n: one for n, one in self._last_loaded.items() if n in untried}

    def note_failed_load(self, name: str, cause: str) -> None:
        """If that was the first load of a changed entry, the last good one takes its place."""
        one = self._opened.get(name)
        good = self._last_loaded.pop(name, None)
        if one is None or good is None or one.files.was_loaded or good.files.may_have_changed:
            return
        self._opened[name] = good
        for entry in [entry for entry, its_name in self._names.items() if its_name == name]:
            del self._names[entry]
            self._failures[entry] = _Failure(cause, ModelFiles(one.files.paths))

    def build(
        self, wishes: Sequence[ModelSpec], max_loaded: int | None, anew: Collection[str] = ()
    ) -> ModelCatalog:
        """Those named in `anew` are opened again. It raises if no listed model has ever opened."""
        entries = [wish.engine for wish in wishes]
        is_first = not self._codecs
        self._failures = {entry: why for entry, why in self._failures.items() if entry in entries}
        opened: dict[ModelSpec, OpenedModel] = {}
        unready = []
        order = []
        bad_entries = {}
        for wish in wishes:
            name = self._names.get(wish.engine, wish.label)
            taken = {other.options.name for other in opened.values()}
            one = self._open_or_keep(wish, name, name in anew, len(wishes), taken)
            failure = self._failures.get(wish.engine)
            if one is not None:
                name = one.options.name
                opened[wish] = one
                self._codecs[name] = one.codec
                if failure is not None:
                    bad_entries[name] = failure.cause
            elif failure is not None:
                terms = ModelSettings(name=name, aliases=wish.aliases)
                unready.append(
                    UnavailableModel(terms, failure.cause, self._codecs.get(name), failure.files)
                )
            order.append(name)
        if not opened and not self._codecs.keys() & order:
            raise InferQueueError(unready[0].error)
        # Only a model that is alone from the start has its pool chosen as it loads.
        if len(opened) > 1 or (opened and not is_first):
            opened = self._opener.divide_memory(opened, max_loaded)
        self._remember(opened, order)
        listings = tuple(
            self._opener.listing(*pair, n == 0) for n, pair in enumerate(opened.items())
        )
        return ModelCatalog(
            listings, unready, order, self._opener.room_bytes, max_loaded, bad_entries
        )

    def _open_or_keep(
        self, wish: ModelSpec, name: str, anew: bool, models: int, taken: Collection[str]
    ) -> OpenedModel | None:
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
            one = self._opener.open(wish, models)
            if one.options.name in taken:
                raise InferQueueError(
                    f"Two models are named {one.options.name}. Name one: NAME=SOURCE."
                )
        except InferQueueError as error:
            self._failures[engine] = _Failure(str(error), watched)
            return None if old is None or (anew and old.files.changed) else old
        self._failures.pop(engine, None)
        return one

    def _remember(self, opened: dict[ModelSpec, OpenedModel], order: Sequence[str]) -> None:
        self._last_loaded |= {n: one for n, one in self._opened.items() if one.files.was_loaded}
        self._opened = {one.options.name: one for one in opened.values()}
        self.drop_superseded()
        self._names = {
            wish.engine: one.options.name
            for wish, one in opened.items()
            if wish.engine not in self._failures
        }
        self._codecs = {name: codec for name, codec in self._codecs.items() if name in order}
