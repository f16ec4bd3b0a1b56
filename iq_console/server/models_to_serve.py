"""Works out which models to serve, and with what options, from the flags and the config."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from iq_console.config.config_file import MODEL_NAME_PATTERN, Config, ModelEntry, relative_to_config
from iq_console.config.error_messages import model_header
from iq_console.server.ollama_store_models import add_store_models
from iq_console.server.upstreams_to_serve import Upstreams
from scheduler.backends.interface import EngineOptions
from scheduler.core.settings import MAX_MODELS, MAX_SLOTS, MAX_UPSTREAM_SLOTS
from scheduler.errors import InferQueueError
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.models.sources import ollama_store
from scheduler.serving.registry.catalog import ModelSpec, normalize_model_name


class _RequestedModel(NamedTuple):
    """A model that a `--model` flag names, or the config, or both."""

    name: str  # If this is empty, the model is named after its file.
    flag_source: str | None
    entry: ModelEntry  # This is empty if the config has no [models.NAME] table for it.


def split_model_name(argument: str) -> tuple[str, str]:
    """Splits `--model NAME=SOURCE` in two. The name is "" for a bare source or a file's path."""
    name, _, source = argument.partition("=")
    if source and re.match(MODEL_NAME_PATTERN, name) and not os.path.isfile(argument):  # noqa: PTH113
        return name, source
    return "", argument


def source_relative_to_config(config_file: Path, source: str) -> str:
    """Resolves a model's `source` against the config file's folder, if it is a .gguf path.

    Any other source, such as a Hugging Face repository, is returned unchanged.
    """
    if source.lower().endswith(".gguf"):
        return str(relative_to_config(config_file, source))
    return source


def build_model_specs(
    model_flags: Sequence[str | None],
    engine: EngineOptions,
    config: Config,
    config_file: Path | None,
    flags: Collection[str],
    store: str | None = None,
    upstreams: Upstreams | None = None,
) -> list[ModelSpec]:
    """Returns the settings of each model to serve: the `--model` flags', then the config's others.

    None in `model_flags` stands for the default model. `engine` holds the base options, and a
    model's table in the config overrides them, except those named in `flags` as given on the
    command line. The projector, draft model and chat template in `engine` apply only to the first
    local model. The other models of `--upstream` follow, and then those of the `--ollama-store`.
    """
    upstreams = upstreams or Upstreams()
    config_file = config_file or Path("config")
    engine_for_others = replace(engine, mmproj=None, draft=None, chat_template=None)
    if not (model_flags or config.models or upstreams.whole):
        if not store:
            model_flags = [None]
        elif engine != engine_for_others:
            raise InferQueueError(
                "--mmproj, --draft and --chat-template are for one model. Name it with --model."
            )
    specs: list[ModelSpec] = []
    for name, source, entry in _requested_models(model_flags, config, store, upstreams):
        addresses = upstreams.by_entry.get(name, ())
        if addresses:
            source = source or entry.source
        elif entry.source and not source:
            source = source_relative_to_config(config_file, entry.source)
        if not addresses and upstreams.is_upstream_name(source or name, store):
            addresses = upstreams.whole
        elif name and not (source or addresses):
            if not (store or upstreams.whole):
                raise InferQueueError(
                    f"{config_file}: {model_header(name)} has no `source`. Give it one, or an "
                    "`upstream`."
                )
            source, addresses = (f"ollama:{name}", ()) if store else (None, upstreams.whole)
        is_first_local = not addresses and all(spec.upstreams for spec in specs)
        base = engine if is_first_local else engine_for_others
        changes = {
            option: value
            for option, value in _entry_options(entry, config_file).items()
            if value and not (option in flags and getattr(base, option))
        }
        if "slots" in changes:
            changes["auto_slots"] = entry.slots == "auto"
        options = replace(base, name=name, model=source, **changes)
        spec = ModelSpec(options, entry.aliases, entry.keep_alive_s, entry.pinned)
        specs.append(upstreams.place(spec, addresses))
    _check_servable_together(specs)
    if store and any(spec.is_mock for spec in specs):
        raise InferQueueError("The mock cannot be served beside Ollama's store. Leave one out.")
    specs = upstreams.add_listed_models(specs, engine_for_others)
    if store:
        specs = add_store_models(specs, store, engine_for_others)
    return [_with_slot_limit(spec) for spec in specs]


def _with_slot_limit(spec: ModelSpec) -> ModelSpec:
    """Lets an upstream run more requests at once than a local model can."""
    if spec.upstreams and spec.engine.auto_slots:
        return replace(spec, engine=replace(spec.engine, slots=MAX_UPSTREAM_SLOTS))
    if not spec.upstreams and spec.engine.slots > MAX_SLOTS:
        raise InferQueueError(
            f"{spec.label} is a local model, whose slots must be auto or from 1 to {MAX_SLOTS}."
        )
    return spec


def _requested_models(
    model_flags: Sequence[str | None], config: Config, store: str | None, upstreams: Upstreams
) -> list[_RequestedModel]:
    """Pairs each `--model` flag with the config's entry of that name, then adds the others."""
    unclaimed = dict(config.models)
    requested = []
    for argument in model_flags:
        name, source = split_model_name(argument) if argument else ("", None)
        if source in config.models:  # The flag only moves one of the config's models to the front.
            name = name or source
            source = None
        elif source and upstreams.is_upstream_name(source, store):
            name = name or source
        elif source and not name:
            name = ollama_store.listed_name(source, store or ollama_store.AUTO)
        requested.append(_RequestedModel(name, source, unclaimed.pop(name, ModelEntry())))
    return requested + [_RequestedModel(name, None, entry) for name, entry in unclaimed.items()]


def _entry_options(entry: ModelEntry, config_file: Path) -> dict[str, Any]:
    """Translates a config's `[models.NAME]` table into `EngineOptions` fields, falsy if omitted."""
    template = entry.chat_template
    return {
        "slots": MAX_SLOTS if entry.slots == "auto" else entry.slots,
        "kv_tokens": entry.kv_tokens,
        "pooling": entry.pooling,
        "parameters": SamplingDefaults(**entry.as_dict()),
        "mmproj": entry.mmproj and relative_to_config(config_file, entry.mmproj),
        "draft": entry.draft and source_relative_to_config(config_file, entry.draft),
        "chat_template": template and relative_to_config(config_file, template),
    }


def _check_servable_together(specs: Sequence[ModelSpec]) -> None:
    """Raises if there are too many models, two share a name, or mock and real ones are mixed."""
    if len(specs) > MAX_MODELS:
        raise InferQueueError(f"{len(specs)} models are listed. List at most {MAX_MODELS}.")
    index_by_name: dict[str, int] = {}
    for index, spec in enumerate(specs):
        for name in (spec.engine.name, *spec.aliases):
            if name in ("", "*"):
                continue
            if index_by_name.setdefault(normalize_model_name(name), index) != index:
                raise InferQueueError(f"Two models are named {name}. Give one another name.")
    if len({spec.is_mock for spec in specs if not spec.upstreams}) > 1:
        raise InferQueueError("The mock cannot be served beside a real model. Leave one out.")
