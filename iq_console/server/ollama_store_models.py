"""Adds the models of Ollama's store to those that the operator lists, and notices its changes."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from scheduler.backends.interface import EngineOptions, ModelCard
from scheduler.core.settings import MAX_MODELS
from scheduler.errors import InferQueueError
from scheduler.models.sources import ollama_store
from scheduler.serving.registry.catalog import ModelSpec, StoreEntry, normalize_model_name

# Ollama writes a manifest in place, so a change counts once the store has been still for this long.
_SETTLED_S = 0.05
# The result of a slower look at the store is left for the next call.
_SCAN_WAIT_S = 0.1
_TOO_MANY = (
    f"At most {MAX_MODELS} models are served, and the others are newer. Give it a [models.NAME] "
    "heading in the config, or remove some with `ollama rm`."
)
_FileStamp = tuple[int, int] | None


class _StoredModel(NamedTuple):
    """One name in Ollama's store."""

    name: str
    entry: StoreEntry
    modified_ns: int = 0  # This is the manifest's time, which `ollama list` shows.


def _is_store_name(spec: ModelSpec, store: str) -> bool:
    """Whether a model's source means one of Ollama's models, even one that has been removed."""
    source = spec.engine.model
    if not source or spec.is_mock or spec.upstreams or os.path.isfile(source):  # noqa: PTH113
        return False
    if source.startswith("ollama:") or not ("/" in source or source.lower().endswith(".gguf")):
        return True
    names = {name.lower() for name in ollama_store.manifests_by_name(store)}
    return ollama_store.full_name(source).lower() in names


def add_store_models(
    listed: Sequence[ModelSpec], store: str, engine: EngineOptions
) -> list[ModelSpec]:
    """Returns the operator's models, and then the others in a store, which take `engine`'s options.

    The smallest of those come first, since they are quickest to load and likeliest to stay loaded.
    """
    stored = {normalize_model_name(model.name): model for model in _read_store(store)}
    specs = [
        _from_store(spec, store, stored) if _is_store_name(spec, store) else spec for spec in listed
    ]
    taken = {normalize_model_name(name) for spec in specs for name in (spec.label, *spec.aliases)}
    others = [model for name, model in stored.items() if name not in taken]
    usable = [model for model in others if not model.entry.error]
    too_old = sorted(usable, key=attrgetter("modified_ns"), reverse=True)[MAX_MODELS - len(specs) :]
    for model in sorted(others, key=attrgetter("entry.card.size_bytes", "modified_ns", "name")):
        entry = StoreEntry(error=_TOO_MANY) if model in too_old else model.entry
        options = replace(engine, name=model.name, model=ollama_store.source_in(store, model.name))
        specs.append(ModelSpec(options, store_entry=entry))
    problem = ollama_store.store_problem(store)
    if problem or not specs:  # It is reported as a left-out model is, so it stops no other.
        entry = StoreEntry(error=problem or "Its models have just been removed.")
        specs.append(ModelSpec(replace(engine, name="Ollama's store"), store_entry=entry))
    return [replace(spec, needs_exact_name=True) for spec in specs]


def _from_store(spec: ModelSpec, store: str, stored: Mapping[str, _StoredModel]) -> ModelSpec:
    """Points a model that the operator has listed at its entry in the store."""
    name = ollama_store.full_name(spec.engine.model or "")
    model = stored.get(normalize_model_name(name))
    missing = StoreEntry(error=f"Ollama's store has no {name}. Pull it, or stop listing it.")
    source = ollama_store.source_in(store, name)
    options = replace(spec.engine, name=spec.engine.name or name, model=source)
    entry = model.entry if model else missing
    return replace(spec, engine=options, store_entry=entry).needed_at_start()


def _read_store(store: str) -> Iterator[_StoredModel]:
    for name, manifest in ollama_store.manifests_by_name(store).items():
        try:
            blobs = ollama_store.read_model(name, manifest).blobs
            weights = blobs["model"].stat()
            card = ModelCard(name, weights.st_size, weights.st_mtime, architecture="")
            # A blob's name has its digest. Its times would also change as other models reuse it.
            readable = tuple(blob for blob in blobs.values() if os.access(blob, os.R_OK))
            stamp = (readable, weights.st_size)
            yield _StoredModel(name, StoreEntry(stamp, card=card), manifest.stat().st_mtime_ns)
        except InferQueueError as error:
            yield _StoredModel(name, StoreEntry(error=str(error)))
        except OSError:  # The model is being removed.
            continue


def _file_stamp(path: Path) -> _FileStamp:
    """Returns a value that changes with a file's content or permissions, or None if it is gone."""
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_size, info.st_ctime_ns


class StoreWatcher:
    """Notices changes to a store. It looks on a thread, so that a hung disk stops nothing else."""

    def __init__(self, store: str) -> None:
        self.store = store
        # Whether a store that has had models is gone as a whole, as when its disk is unmounted.
        self.is_away = False
        self._scan: threading.Thread | None = None
        self._settled: object = None  # Two looks in a row have seen these stamps.
        self._reported: object = None

    def has_changed(self) -> bool:
        """Whether the store has changed since the last True. Call this several times a second.

        A store that goes away counts as changed only once it is back.
        """
        if not (self._scan and self._scan.is_alive()):
            self._scan = threading.Thread(target=self._look, name="ollama store", daemon=True)
            self._scan.start()
            self._scan.join(_SCAN_WAIT_S)
        if self.is_away:
            self._reported = None
            return False
        settled = self._settled
        has_changed = settled != self._reported
        self._reported = settled
        return has_changed

    def _look(self) -> None:
        stamps = self._read_stamps()
        # `ollama rm` leaves the folder of blobs, even when it removes the last model.
        folders = [folder / "blobs" for folder in ollama_store.store_dirs(self.store)]
        self.is_away = bool(self._settled) and not any(map(os.path.isdir, folders))
        if stamps != self._settled and not self.is_away:
            time.sleep(_SETTLED_S)
            if stamps == self._read_stamps():
                self._settled = stamps

    def _read_stamps(self) -> dict[Path, _FileStamp]:
        paths = list(ollama_store.manifests_by_name(self.store).values())
        for folder in ollama_store.store_dirs(self.store):
            with suppress(OSError):  # A blob that is being pulled has "-partial" after its digest.
                paths += folder.glob("blobs/sha256-" + "?" * 64)
        return {path: _file_stamp(path) for path in paths}
