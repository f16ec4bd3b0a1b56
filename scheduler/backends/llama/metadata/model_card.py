"""What a GGUF says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scheduler.backends.interface import FimTokens, ModelCard
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.open_gguf import read_metadata
from scheduler.models.file_change_detection import gguf_shards


def card_of(path: Path, model: Any) -> ModelCard:
    from gguf import LlamaFileType

    quantization = ""
    with suppress(ValueError):
        kind = LlamaFileType(int(read_metadata(model, "general.file_type") or ""))
        quantization = kind.name.partition("_")[2]
    architecture = read_metadata(model, "general.architecture") or ""
    widths = (read_metadata(model, f"{architecture}.embedding_length{end}") for end in ("_out", ""))
    rerank_template = llama.llama_model_chat_template(model, b"rerank") or b""
    return ModelCard(
        file=path.name,
        size_bytes=sum(shard.stat().st_size for shard in gguf_shards(path) if shard.exists()),
        modified_at=path.stat().st_mtime,
        architecture=architecture,
        size_label=read_metadata(model, "general.size_label") or "",
        quantization=quantization,
        dimensions=int(next(filter(None, widths), 0)),
        rerank_template=rerank_template.decode(errors="replace"),
    )


def fim_of(vocab: Any, controls: Mapping[str, int]) -> FimTokens | None:
    names = ("pre", "suf", "mid", "rep", "sep")
    ids = (getattr(llama, f"llama_vocab_fim_{name}")(vocab) for name in names)
    prefix, suffix, middle, repo, file = (id if id >= 0 else None for id in ids)
    if "[PREFIX]" in controls and "[SUFFIX]" in controls:  # Codestral's
        return FimTokens(controls["[PREFIX]"], controls["[SUFFIX]"], None)
    if prefix is None or suffix is None or middle is None:
        return None
    return FimTokens(prefix, suffix, middle, repo, file)
