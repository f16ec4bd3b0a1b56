"""The catalog of served models, in which a request's model is looked up by name or alias.

An entry has its model's codec (the tokenizer and the chat format), which needs no loaded weights.
So a request can be prepared for a model that is not in memory.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from scheduler.backends.interface import Codec, EngineOptions, ModelCard
from scheduler.core.events import Source
from scheduler.core.settings import ModelKind, ModelSettings
from scheduler.errors import ModelError
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.models.sizing.split_kv_budget import MemoryEstimate
from scheduler.task import Task
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.server_info import UpstreamInfo, UpstreamModel

# How an error message says what each kind of model does.
_VERBS = {"generates": "generate text", "embeds": "make embeddings", "reranks": "rerank"}
# A request for an upstream's model has no real tokens, so it suits any upstream's, and no other.
UPSTREAM_CONTENT_ID = "upstream"


class StoreEntry(NamedTuple):
    """Marks a model of a followed Ollama store, which is left out if it cannot be served."""

    stamp: object = None  # The model is opened again when this changes.
    error: str = ""  # This says why the model is left out without even being opened.
    can_wait: bool = True  # Whether the server may start to serve before it has opened the model.
    card: ModelCard = ModelCard(architecture="")  # It has only what the store tells of the model.


@dataclass(frozen=True)
class ModelSpec:
    """A model as the operator lists it, in the config or on the command line."""

    engine: EngineOptions
    aliases: tuple[str, ...] = ()
    keep_alive_s: float | None = None  # How long it stays loaded while idle. None is the default.
    pinned: bool = False
    store_entry: StoreEntry | None = None
    # Without this, a server's only chat model also answers requests for unknown names.
    needs_exact_name: bool = False
    # The servers that run the model, if this one does not. `engine.model` is their name for it.
    upstreams: tuple[UpstreamAddress, ...] = ()
    upstream_model: UpstreamModel | None = None  # What they have told of it, if any has answered.
    # Its upstreams all lack it. It is not served, since some would answer with another model.
    is_missing: bool = False

    @property
    def is_mock(self) -> bool:
        return self.engine.model == "mock" and not self.upstreams

    @property
    def can_wait(self) -> bool:
        return self.store_entry is not None and self.store_entry.can_wait

    def needed_at_start(self) -> ModelSpec:
        """Returns a copy for a model that must be opened before the server starts to serve."""
        entry = self.store_entry and self.store_entry._replace(can_wait=False)
        return replace(self, store_entry=entry)

    @property
    def stamp(self) -> object:
        return self.store_entry and self.store_entry.stamp

    @property
    def description(self) -> str:
        """Where the model comes from, in words for the operator."""
        if self.upstreams:
            return f"{self.label} from {self.upstreams[0].url}"
        return "Ollama's store" if self.store_entry else self.engine.model or "the default model"

    @property
    def label(self) -> str:
        """The model's configured name or else its file name, for use before the file is read."""
        return self.engine.name or Path(self.engine.model or "default").name.removesuffix(".gguf")


class ModelOrigin(NamedTuple):
    """What a replica on another node needs in order to open the very same model."""

    requested: EngineOptions  # These have the operator's names, before they were resolved to paths.
    template: str | None  # The text of the operator's chat template, if there is one.
    fingerprint: str  # A digest of the model's files.


@dataclass(frozen=True)
class ServedModel:
    """A model that takes requests: its tokenizer is ready, though its weights may be unloaded."""

    settings: ModelSettings  # What the dispatcher is told of the model.
    source: Source
    codec: Codec
    context_tokens: int  # This is 0 for an upstream's model, if the upstream does not tell it.
    options: EngineOptions  # What a replica loads the model with.
    origin: ModelOrigin
    version: int  # This changes whenever a change needs the weights to be loaded again.
    files: ModelFileWatcher
    memory: MemoryEstimate = MemoryEstimate(0)  # noqa: RUF009  (it is immutable)
    upstreams: tuple[UpstreamAddress, ...] = ()  # These are the `ModelSpec`'s.

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def content_id(self) -> str:
        """Identifies the model's vocabulary, weights and projector, in any process or release."""
        return UPSTREAM_CONTENT_ID if self.upstreams else self.files.content_id

    def can_serve(self, kind: ModelKind) -> bool:
        """Whether it takes requests of a kind. An upstream decides that for its own models."""
        return kind == self.codec.kind or bool(self.upstreams)

    def model_on(self, info: UpstreamInfo) -> UpstreamModel:
        """Returns this model as one of its upstreams names and describes it.

        A server of an unknown kind may have a model that it does not list.
        """
        found = find_upstream_model(info, self.name, self.origin.requested.model)
        return found or UpstreamModel(name=self.options.model or "", kind=self.settings.kind)


class UnavailableModel(NamedTuple):
    """A configured model that takes no requests, since its files have never been usable."""

    settings: ModelSettings
    error: str
    files: ModelFileWatcher  # The model is opened again when one of these changes.


class UnopenedModel(NamedTuple):
    """A model of Ollama's store that is waiting to be opened in the background, or is left out."""

    settings: ModelSettings
    error: str  # This says why it is left out. It is empty while the model waits.
    is_requested: threading.Event | None = None  # Setting this has a waiting model opened next.
    card: ModelCard = StoreEntry().card


class OpenAttempt(NamedTuple):
    """The outcome of the last attempt to open a config entry."""

    name: str
    files: ModelFileWatcher  # The entry is opened again when one of these changes.
    error: str = ""
    # Whether the files of the model's last good version were gone too, so that it cannot be loaded.
    lost_files: bool = False
    stamp: object = None  # This is the `StoreEntry.stamp` that the entry had.


_ListedModel = ServedModel | UnavailableModel | UnopenedModel


@dataclass(frozen=True)
class ModelCatalog:
    """An immutable snapshot of the configured models, usable or not, which any thread may read.

    It has each model's newest version, for which requests are prepared. The replicas may still be
    finishing an older version's requests.
    """

    models: tuple[ServedModel, ...]
    unavailable: Sequence[UnavailableModel]
    names: Sequence[str]  # The names of all but the left-out models, in the operator's order.
    memory_budget_bytes: int | None = None  # The memory that a replica's loaded models share.
    max_loaded: int | None = None
    # These models keep their last good version, since their new entry or files cannot be used.
    bad_entries: Mapping[str, OpenAttempt] = field(default_factory=dict)
    unopened: Sequence[UnopenedModel] = ()
    needs_exact_names: bool = False

    @property
    def local_models(self) -> list[ServedModel]:
        """The models that this server's own engines run, rather than upstreams."""
        return [model for model in self.models if not model.upstreams]

    @property
    def waiting(self) -> list[UnopenedModel]:
        """The models of Ollama's store that will be opened soon. Their requests wait for that."""
        return [model for model in self.unopened if not model.error]

    @property
    def left_out(self) -> dict[str, str]:
        """Why each model of Ollama's store that cannot be served is left out, by its name."""
        return {model.settings.name: model.error for model in self.unopened if model.error}

    @property
    def open_errors(self) -> dict[str, str]:
        """The error of each model whose files could not be fetched or read, by its name."""
        return {model.settings.name: model.error for model in self.unavailable}

    def has_model(self, name: str) -> bool:
        """Whether an available model has this name or alias."""
        return any(has_name(model.settings, name) for model in self.models)

    def lists(self, name: object) -> bool:
        """Whether any model has this name or alias, even one that is not available."""
        return any(has_name(model.settings, name) for model in self._listed)

    @property
    def _listed(self) -> list[_ListedModel]:
        return [*self.models, *self.unavailable, *self.unopened]

    def model_for(self, task: Task) -> ServedModel:
        """Returns the model that now serves a task's model name, or raises ModelError.

        Unless `is_current`, that is not the version for which the task was tokenized.
        """
        for model in self.models:
            if model.name == task.model:
                return model
        return self.find(task.model, None if task.is_embedding_or_rerank else "generates")

    def is_current(self, task: Task) -> bool:
        """Whether a task's model has been neither changed nor removed since it was tokenized."""
        wanted = (task.model, task.model_version)
        return not task.model or any((one.name, one.version) == wanted for one in self.models)

    def find(
        self,
        name: object = "",
        kind: ModelKind | None = "generates",
        supports: Callable[[Codec], object] = lambda _: True,
        exact: bool = False,
    ) -> ServedModel:
        """Returns the model that serves a request for `name`, or raises ModelError.

        A model with that name or alias is always the one chosen. Otherwise the candidates are the
        models of this `kind`, preferring those whose tokenizer and chat format pass the test
        `supports`. An empty name gets the first candidate. An unknown name gets the model with the
        alias "*", or else the only candidate if there is just one. That last rule is off if `exact`
        is True, and for embedding and reranking, since two models' vectors or scores cannot be
        compared. It is also off beside Ollama's store, where the name may be a removed model's.
        """
        wanted = normalize_model_name(name)
        of_kind = [model for model in self.models if kind in (None, model.codec.kind)]
        exact = bool(wanted) and (exact or self.needs_exact_names or kind in ("embeds", "reranks"))

        # An unavailable model keeps its names, or its requests would go to another model.
        found = next((model for model in self._listed if has_name(model.settings, name)), None)
        if found is None:
            # Most upstreams do not tell a model's kind, so it is listed as one that generates.
            untold = [one for one in self.models if one.upstreams and one.codec.kind == "generates"]
            of_kind = of_kind or untold
            supporting = [model for model in of_kind if supports(model.codec)]
            found = _fallback(wanted, supporting or of_kind, self.unavailable, exact)
        elif isinstance(found, ServedModel) and kind and not found.can_serve(kind):
            message = f"{found.name} {found.codec.kind}, and cannot {_VERBS[kind]}."
            if of_kind:
                message += f" Choose among: {_join_names(of_kind)}."
            raise ModelError(message, 400)

        if found is None:
            raise self._not_found(name, kind, of_kind, exact)
        if isinstance(found, UnavailableModel):
            raise ModelError.not_ready(found.settings.name, not found.files.may_have_changed)
        if isinstance(found, UnopenedModel):
            if found.is_requested:
                found.is_requested.set()
            raise ModelError.not_opened(found.settings.name, is_left_out=bool(found.error))
        return found

    def _not_found(
        self, name: object, kind: ModelKind | None, of_kind: Sequence[_ListedModel], exact: bool
    ) -> ModelError:
        verb = _VERBS[kind or "generates"]
        if not self.models:
            return ModelError("This server has no models now. Its operator can add one.", 404)
        if not of_kind:
            kinds = ", ".join(f"{model.name} {model.settings.kind}" for model in self.models)
            return ModelError(f"No model here can {verb}: {kinds}.", 400)
        ability = f" that can {verb}" if kind else ""
        message = f"There is no model {str(name)[:80]!r}{ability}."
        message += f" Choose among: {_join_names(of_kind)}."
        if exact:
            message += " If one of them is meant, the operator can add the name to its `aliases`."
        return ModelError(message, 404)


def normalize_model_name(name: object) -> str:
    """Folds a name's case, and removes the `:latest` that Ollama's clients add to it."""
    return name.casefold().removesuffix(":latest") if isinstance(name, str) else ""


def has_name(model: ModelSettings, name: object) -> bool:
    """Whether `name` is a model's name or one of its aliases, as a client may spell it."""
    return normalize_model_name(name) in map(normalize_model_name, (model.name, *model.aliases))


def find_upstream_model(info: UpstreamInfo, name: str, source: str | None) -> UpstreamModel | None:
    """Returns the upstream's model that `source` names, or without one `name` or its only model."""
    wanted = source or name
    found = [model for model in info.models if model.name == wanted] or [
        model
        for model in info.models
        if normalize_model_name(model.name) == normalize_model_name(wanted)
    ]
    if not (found or source) and len(info.models) == 1:
        return info.models[0]
    return next(iter(found), None)


def _join_names(models: Sequence[_ListedModel]) -> str:
    return ", ".join(model.settings.name for model in models)


def _fallback(
    wanted: str,
    candidates: Sequence[ServedModel],
    never_opened: Sequence[UnavailableModel],
    exact: bool,
) -> _ListedModel | None:
    """Returns the model for a request whose model name is empty or unknown, or None.

    An empty name gets the first of `candidates`. An unknown name gets the model with the alias "*",
    or else the only candidate if there is just one. If `exact` is True, the name is first compared
    with the models' repository and file names, and the only-candidate rule is off.
    """
    if candidates and not wanted:
        return candidates[0]
    if exact:
        for model in candidates:
            if wanted in _source_names(model):
                return model
    listed: list[_ListedModel] = [*candidates, *never_opened]
    for one in listed:
        if "*" in one.settings.aliases:
            return one
    possible = candidates or never_opened
    return possible[0] if len(possible) == 1 and not exact else None


def _source_names(model: ServedModel) -> set[str]:
    """Returns the names of a model's repository and file, which identify it under any alias."""
    source = (model.origin.requested.model or "").removeprefix("ollama:")
    names = (source, Path(source).name, model.codec.card.name)
    return set(map(normalize_model_name, names))
