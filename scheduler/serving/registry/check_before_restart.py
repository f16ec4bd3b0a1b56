"""Checks a list of models while another server, which a restart will replace, holds the memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from scheduler.backends.engine_factory import check_projector, model_files, open_codec
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import UPSTREAM_CONTENT_ID, ModelSpec


class CheckedModel(NamedTuple):
    """What a check has found out about one model."""

    content_id: str = ""  # This will be its `ServedModel.content_id`. It is empty after an error.
    error: str = ""


def check_models(
    model_specs: Sequence[ModelSpec], default_source: str | None = None
) -> dict[str, CheckedModel]:
    """Fetches each model, and checks its GGUF, chat template, projector and draft model.

    No weights are loaded and no GPU memory is taken, so the KV cache's size is not checked. The
    result is by name, in the order of `model_specs`. `default_source` is the running server's
    choice for a model that has no source, since that choice depends on the free GPU memory.
    """
    checked: dict[str, CheckedModel] = {}
    for spec in model_specs:
        if spec.upstreams:
            checked[spec.label] = CheckedModel(UPSTREAM_CONTENT_ID)
            continue
        try:
            codec, options = open_codec(
                replace(spec.engine, model=spec.engine.model or default_source)
            )
            name = options.name or codec.card.name
            if options.model != "mock":
                check_projector(options)
            files = model_files(options)
            if not checked:  # Clients will wait for the first model's load, but not for its hash.
                files.note_loading(hash_now=True)
                files.loaded_digest()
            model = CheckedModel(files.content_id)
        except InferQueueError as error:
            name = spec.label
            model = CheckedModel(error=str(error))
        if name in checked:
            raise InferQueueError(f"Two models are named {name}. Name one: NAME=SOURCE.")
        checked[name] = model
    return checked
