"""Which models are served, from the flags and the config together."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from iq_console.config.config_file import MODEL_NAME_PATTERN, Config, ModelEntry
from iq_console.config.error_messages import model_header
from scheduler.backends.interface import EngineOptions
from scheduler.core.settings import MAX_MODELS, MAX_SLOTS
from scheduler.errors import InferQueueError
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.models.sources import ollama_store
from scheduler.serving.registry.catalog import ModelSpec, normalize_model_name


def split_model_name(given: str) -> tuple[str, str]:
    """`NAME=SOURCE`, unless all of it names a file."""
    name, _, source = given.partition("=")
    named = source and re.match(MODEL_NAME_PATTERN, name) and not os.path.isfile(given)  # noqa: PTH113
    return (name, source) if named else ("", given)


def relative_to_config(config_file: Path, path: str) -> Path:
    return config_file.parent / os.path.expanduser(path)  # noqa: PTH111  (it never raises)


def source_relative_to_config(config_file: Path, source: str) -> str:
    return (
        str(relative_to_config(config_file, source)) if source.lower().endswith(".gguf") else source
    )


def build_model_specs(
    given: Sequence[str | None],
    engine: EngineOptions,
    config: Config,
    config_file: Path | None,
    flags: Collection[str],
) -> list[ModelSpec]:
    """Those `given` come first. The projector, draft and template in `engine` are the first's."""
    file = config_file or Path("config")
    entries = dict(config.models)
    listed: list[tuple[str, str | None, ModelEntry]] = []
    for one in given or [None] * (not entries):
        name, source = split_model_name(one) if one else ("", None)
        if source in config.models:
            name = name or source
            source = None
        elif source and not name:
            name = ollama_store.listed_name(source)
        listed.append((name, source, entries.pop(name, ModelEntry())))
    listed += [(name, None, entry) for name, entry in entries.items()]
    wishes = list[ModelSpec]()
    for name, source, entry in listed:
        if name and not (source or entry.source):
            raise InferQueueError(f"{file}: {model_header(name)} has no `source`. Give it one.")
        own = {
            "slots": MAX_SLOTS if entry.slots == "auto" else entry.slots,
            "kv_tokens": entry.kv_tokens,
            "pooling": entry.pooling,
            "parameters": SamplingDefaults(**entry.as_dict()),
            "mmproj": entry.mmproj and relative_to_config(file, entry.mmproj),
            "draft": entry.draft and source_relative_to_config(file, entry.draft),
            "chat_template": entry.chat_template and relative_to_config(file, entry.chat_template),
        }
        usual = replace(engine, mmproj=None, draft=None, chat_template=None) if wishes else engine
        changes = {k: v for k, v in own.items() if v and not (k in flags and getattr(usual, k))}
        if "slots" in changes:
            changes["auto_slots"] = entry.slots == "auto"
        source = source or (entry.source and source_relative_to_config(file, entry.source))
        options = replace(usual, name=name, model=source, **changes)  # type: ignore[arg-type]
        wishes.append(ModelSpec(options, entry.aliases, entry.keep_alive_s, entry.pinned))
    _check_names(wishes)
    return wishes


def _check_names(wishes: Sequence[ModelSpec]) -> None:
    if len(wishes) > MAX_MODELS:
        raise InferQueueError(f"{len(wishes)} models are listed. List at most {MAX_MODELS}.")
    owners: dict[str, int] = {}
    for number, wish in enumerate(wishes):
        for name in filter(None, (wish.engine.name, *wish.aliases)):
            if owners.setdefault(normalize_model_name(name), number) != number and name != "*":
                raise InferQueueError(f"Two models are named {name}. Give one another name.")
    if len({wish.engine.model == "mock" for wish in wishes}) > 1:
        raise InferQueueError("The mock cannot be served beside a real model. Leave one out.")
