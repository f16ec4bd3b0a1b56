"""What a GGUF says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scheduler.backends.engine import Card, Fim
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.opening import metadata
from scheduler.models.content import shards_of


def card_of(path: Path, model: Any) -> Card:
    from gguf import LlamaFileType

    quantization = ""
    with suppress(ValueError):
        kind = LlamaFileType(int(metadata(model, "general.file_type") or ""))
        quantization = kind.name.partition("_")[2]
    architecture = metadata(model, "general.architecture") or ""
    widths = (metadata(model, f"{architecture}.embedding_length{end}") for end in ("_out", ""))
    rerank_template = llama.llama_model_chat_template(model, b"rerank") or b""
    return Card(
        file=path.name,
        size_bytes=sum(shard.stat().st_size for shard in shards_of(path) if shard.exists()),
        modified_at=path.stat().st_mtime,
        architecture=architecture,
        size_label=metadata(model, "general.size_label") or "",
        quantization=quantization,
        dimensions=int(next(filter(None, widths), 0)),
        rerank_template=rerank_template.decode(errors="replace"),
    )


def fim_of(vocab: Any, controls: Mapping[str, int]) -> Fim | None:
    names = ("pre", "suf", "mid", "rep", "sep")
    ids = (getattr(llama, f"llama_vocab_fim_{name}")(vocab) for name in names)
    prefix, suffix, middle, repo, file = (id if id >= 0 else None for id in ids)
    if "[PREFIX]" in controls and "[SUFFIX]" in controls:  # Codestral's
        return Fim(controls["[PREFIX]"], controls["[SUFFIX]"], None)
    if prefix is None or suffix is None or middle is None:
        return None
    return Fim(prefix, suffix, middle, repo, file)
