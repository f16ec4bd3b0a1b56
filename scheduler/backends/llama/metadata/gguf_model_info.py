"""Reads a model's description, chat templates and fill-in-the-middle tokens from its GGUF."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scheduler.backends.interface import FimTokens, ModelCard
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.create_model_and_context import read_metadata
from scheduler.models.file_change_detection import gguf_shards


def read_model_card(path: Path, model: Any) -> ModelCard:
    """Reads a GGUF's size, architecture, quantization and embedding length, for the API."""
    from gguf import LlamaFileType

    quantization = ""
    with suppress(ValueError):
        file_type = LlamaFileType(int(read_metadata(model, "general.file_type") or ""))
        quantization = file_type.name.partition("_")[2]  # MOSTLY_Q4_K_M becomes Q4_K_M.
    architecture = read_metadata(model, "general.architecture") or ""
    output_width = read_metadata(model, f"{architecture}.embedding_length_out")
    hidden_width = read_metadata(model, f"{architecture}.embedding_length")
    return ModelCard(
        file=path.name,
        size_bytes=sum(shard.stat().st_size for shard in gguf_shards(path) if shard.exists()),
        modified_at=path.stat().st_mtime,
        architecture=architecture,
        size_label=read_metadata(model, "general.size_label") or "",
        quantization=quantization,
        dimensions=int(output_width or hidden_width or 0),
        rerank_template=gguf_chat_template(model, b"rerank") or "",
    )


def gguf_chat_template(model: Any, name: bytes | None = None) -> str | None:
    """Returns the GGUF's default chat template, or the template with this name, if it has one."""
    source = llama.llama_model_chat_template(model, name)
    return source.decode(errors="replace") if source else None


def read_fim_tokens(vocab: Any, control_tokens: Mapping[str, int]) -> FimTokens | None:
    """Returns a model's fill-in-the-middle tokens, or None if it cannot do infill."""
    if "[PREFIX]" in control_tokens and "[SUFFIX]" in control_tokens:  # These are Codestral's.
        return FimTokens(control_tokens["[PREFIX]"], control_tokens["[SUFFIX]"], middle=None)
    prefix = llama.llama_vocab_fim_pre(vocab)
    suffix = llama.llama_vocab_fim_suf(vocab)
    middle = llama.llama_vocab_fim_mid(vocab)
    repo = llama.llama_vocab_fim_rep(vocab)
    file = llama.llama_vocab_fim_sep(vocab)
    if min(prefix, suffix, middle) < 0:  # llama.cpp returns -1 for a token that the model lacks.
        return None
    return FimTokens(
        prefix, suffix, middle, repo if repo >= 0 else None, file if file >= 0 else None
    )
