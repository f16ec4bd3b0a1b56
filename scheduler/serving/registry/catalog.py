"""The models by name. Each has a codec, which needs only its vocabulary and no engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scheduler.backends.interface import Codec, EngineOptions
from scheduler.core.events import Source
from scheduler.core.settings import ModelKind, ModelSettings
from scheduler.errors import ModelError
from scheduler.models.file_change_detection import ModelFiles
from scheduler.task import Task

_VERBS = {"generates": "generate text", "embeds": "make embeddings", "reranks": "rerank"}


@dataclass(frozen=True)
class ModelSpec:
    """One model, as the operator lists it."""

    engine: EngineOptions
    aliases: tuple[str, ...] = ()
    keep_alive_s: float | None = None
    pinned: bool = False

    @property
    def label(self) -> str:
        """Its name, as far as that is known before it is opened."""
        return self.engine.name or Path(self.engine.model or "default").name.removesuffix(".gguf")


class ModelOrigin(NamedTuple):
    """What another box needs, to open the same model."""

    requested: EngineOptions
    template: str | None
    fingerprint: str


@dataclass(frozen=True)
class ServedModel:
    terms: ModelSettings
    source: Source
    codec: Codec
    context_tokens: int
    options: EngineOptions
    origin: ModelOrigin
    version: int  # another file, or other sizes, under the same name has another
    files: ModelFiles

    @property
    def name(self) -> str:
        return self.terms.name


class UnavailableModel(NamedTuple):
    """A model that is listed, but is being changed, or could not be opened."""

    terms: ModelSettings
    error: str
    codec: Codec | None  # the last that it had
    files: ModelFiles  # It is opened again when one of these changes.


def normalize_model_name(name: object) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.casefold().removesuffix(":latest") if isinstance(name, str) else ""


def _answers_to(name: str, terms: ModelSettings) -> bool:
    return name in map(normalize_model_name, (terms.name, *terms.aliases))


def _source_names(model: ServedModel | UnavailableModel) -> set[str]:
    """The names of its repository and its file, which mean this model whatever it is listed as."""
    if isinstance(model, UnavailableModel):
        return set()
    source = (model.origin.requested.model or "").removeprefix("ollama:")
    return {
        normalize_model_name(name) for name in (source, Path(source).name, model.codec.card.name)
    }


@dataclass(frozen=True)
class ModelCatalog:
    models: tuple[ServedModel, ...]
    unavailable: Sequence[UnavailableModel]
    names: Sequence[str]  # of both, as the operator lists them
    memory_budget_bytes: int | None = None
    max_loaded: int | None = None
    # These models serve under their last good entry, since the new one has this fault.
    bad_entries: Mapping[str, str] = field(default_factory=dict)
    # These have just been replaced. They still take the requests that were prepared for them.
    replaced: tuple[ServedModel, ...] = ()

    @property
    def open_errors(self) -> dict[str, str]:
        """The models that could not be opened, each with the cause."""
        return {one.terms.name: one.error for one in self.unavailable if one.error}

    def find(
        self,
        name: object = "",
        kind: ModelKind | None = "generates",
        supports: Callable[[Codec], object] = lambda _: True,
        exact: bool = False,
    ) -> ServedModel:
        """The model that serves a request for `name`.

        While only one can generate what is asked, it serves any name but another model's. An
        embedder or reranker never does, since two models' vectors and scores cannot be compared.
        With `exact`, no model of any kind does.
        """
        wanted = normalize_model_name(name)
        # One that is not ready keeps its place, or its requests would go to another model.
        everyone: list[ServedModel | UnavailableModel] = [*self.models, *self.unavailable]
        everyone.sort(key=lambda one: self.names.index(one.terms.name))
        fitting = [one for one in everyone if one.codec and kind in (None, one.codec.kind)]
        verb = _VERBS[kind or "generates"]
        names = ", ".join(one.terms.name for one in fitting)
        found = next((one for one in everyone if _answers_to(wanted, one.terms)), None)
        if found and found.codec and kind not in (None, found.codec.kind):
            cannot = f"{found.terms.name} {found.codec.kind}, and cannot {verb}."
            raise ModelError(cannot + f" Choose among: {names}." * bool(names), 400)
        fitting = [one for one in fitting if one.codec and supports(one.codec)] or fitting
        unknown = [one for one in everyone if one.codec is None]
        if found is None and fitting and not wanted:
            found = fitting[0]
        exact = bool(wanted) and (exact or kind in ("embeds", "reranks"))
        if found is None and exact:
            found = next((one for one in fitting if wanted in _source_names(one)), None)
        found = found or next((one for one in fitting + unknown if "*" in one.terms.aliases), None)
        if found is None and not exact and len(only := fitting or unknown) == 1:
            found = only[0]
        if isinstance(found, UnavailableModel):
            failed = bool(found.error) and not found.files.may_have_changed
            raise ModelError.not_ready(found.terms.name, failed)
        if found is not None:
            return found
        if not fitting:
            kinds = ", ".join(f"{one.name} {one.terms.kind}" for one in self.models)
            raise ModelError(f"No model here can {verb}: {kinds}.", 400)
        task = f" that can {verb}" if kind else ""
        message = f"There is no model {str(name)[:80]!r}{task}. Choose among: {names}."
        if exact:
            message += " If one of them is meant, the operator can add the name to its `aliases`."
        raise ModelError(message, 404)

    def has_model(self, name: str) -> bool:
        return any(_answers_to(normalize_model_name(name), one.terms) for one in self.models)

    def model_for(self, task: Task) -> ServedModel:
        """The one whose codec made its tokens."""
        if not task.model:
            return self.find()
        for served_model in (*self.models, *self.replaced):
            if (task.model, task.model_version) == (served_model.name, served_model.version):
                return served_model
        raise ModelError.not_ready(task.model, failed=False)
