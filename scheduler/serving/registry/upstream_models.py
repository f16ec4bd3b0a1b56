"""Adds the models that upstreams run to a catalog. They have no files, and take no memory here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from scheduler.backends.estimating_codec import EstimatingCodec
from scheduler.backends.interface import ModelCard
from scheduler.core.cost_model import GPU_PRIOR, embedding_cost
from scheduler.core.settings import NO_KV_CACHE, ModelSettings
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.serving.registry.catalog import ModelCatalog, ModelOrigin, ModelSpec, ServedModel
from scheduler.upstream.server_info import UpstreamModel

_IGNORED = "Its chat template and sampling defaults are ignored, since its upstream has its own."


class UpstreamModels:
    """Turns the entries that have upstreams into served models, with no I/O.

    Such a model keeps its version while it is listed, whichever upstreams it has, since no change
    to it needs anything to be loaded again.
    """

    def __init__(self, versions: Iterator[int]) -> None:
        """`versions` is shared with the local models, so that no two models have one version."""
        self._next_versions = versions
        self._versions: dict[str, int] = {}  # By name.

    def add_to(self, local: ModelCatalog, model_specs: Sequence[ModelSpec]) -> ModelCatalog:
        """Returns the `local` models' catalog with the upstreams' models, in the listed order."""
        # A local model may have got its name only from its file, and then wins too.
        wanted = [spec for spec in model_specs if spec.upstreams and not local.lists(spec.label)]
        served = {spec: self._served_model(spec) for spec in wanted if not spec.is_missing}
        self._versions = {model.name: model.version for model in served.values()}
        models = list(local.models)
        names = list(local.names)
        for position, spec in enumerate(one for one in model_specs if not one.is_missing):
            if spec in served:
                models.insert(position, served[spec])
                names.insert(position, spec.label)
        # No other model may answer for one that is missing.
        exact = all(spec.needs_exact_name for spec in model_specs) or len(served) < len(wanted)
        return replace(local, models=tuple(models), names=names, needs_exact_names=exact)

    def _served_model(self, spec: ModelSpec) -> ServedModel:
        name = spec.label
        options = replace(spec.engine, name=name, model=spec.engine.model or name)
        told = spec.upstream_model or UpstreamModel(name=name)
        settings = ModelSettings(
            name=name,
            kind=told.kind,
            slots=options.slots,
            auto_slots=options.auto_slots,
            kv_tokens=NO_KV_CACHE,  # The upstream decides what fits.
            cost=GPU_PRIOR if told.kind == "generates" else embedding_cost(GPU_PRIOR),
            aliases=spec.aliases,
            upstreams=tuple(address.name for address in spec.upstreams),
        )
        has_ignored = options.chat_template or options.parameters.as_dict()
        card = ModelCard(told.name, architecture="", notices=(_IGNORED,) if has_ignored else ())
        return ServedModel(
            settings,
            source="real",
            codec=EstimatingCodec(told.kind, card),
            context_tokens=told.context_tokens,
            options=options,
            origin=ModelOrigin(spec.engine, None, ""),
            version=self._versions[name] if name in self._versions else next(self._next_versions),
            files=ModelFileWatcher(),
            upstreams=spec.upstreams,
        )
