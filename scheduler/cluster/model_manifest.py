"""Tells another process which model to load, and has it refuse any other file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from scheduler.backends.engine_factory import fingerprint, model_files, open_codec
from scheduler.backends.interface import EngineOptions
from scheduler.core.settings import ModelSettings
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import ModelOrigin, ServedModel


class ModelManifest(NamedTuple):
    terms: ModelSettings
    options: EngineOptions  # with the server's paths
    provenance: ModelOrigin
    context_tokens: int
    edition: int

    @classmethod
    def of(cls, served_model: ServedModel, alone: bool) -> ModelManifest:
        """A model that is `alone` gets the pool that fits each replica."""
        options = served_model.options
        provenance = served_model.origin
        if alone:
            options = replace(options, kv_tokens=provenance.requested.kv_tokens)
        return cls(
            served_model.terms,
            options,
            provenance,
            served_model.context_tokens,
            served_model.version,
        )

    def open(self, sharing: int) -> ServedModel:
        """Where this box lacks the server's path, it goes by the name that the operator gave."""
        options = self.options
        wished = self.provenance.requested
        if options.model != "mock":
            from scheduler.backends.llama.loading.open_gguf import default_threads

            options = replace(
                options,
                model=options.model if _is_here(options.model) else wished.model,
                draft=options.draft if _is_here(options.draft) else wished.draft,
                mmproj=options.mmproj if _is_here(options.mmproj) else wished.mmproj,
                chat_template=None,
                reserved_bytes=0,
                threads=options.threads or max(1, default_threads() // sharing),
            )
        codec, options = open_codec(options, self.provenance.template)
        if fingerprint(options) != self.provenance.fingerprint:
            raise InferQueueError(
                f"{options.model} is not the file that the server opened. Copy the server's "
                "there, with any projector."
            )
        terms = msgspec.structs.replace(self.terms, kv_tokens=options.kv_tokens or 1)
        known = (self.context_tokens, options, self.provenance, self.edition, model_files(options))
        return ServedModel(terms, "mock" if options.model == "mock" else "real", codec, *known)


def _is_here(path: str | Path | None) -> bool:
    return path is not None and Path(path).is_file()
