"""Opens the engine that `--model` names."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from scheduler.backends.interface import Codec, Engine, EngineOptions
from scheduler.backends.mock import MockCodec, MockEngine
from scheduler.backends.model_defaults import set_defaults
from scheduler.core.events import Log
from scheduler.core.settings import CACHED_PREFIXES, NO_KV_CACHE
from scheduler.errors import InferQueueError
from scheduler.file_utils import sampled_digest
from scheduler.models.chat.render.jinja_template import read_template_file
from scheduler.models.file_change_detection import ModelFiles
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS
from scheduler.models.sources import ollama_store
from scheduler.models.sources.pull import check_gguf, default_model, pull

__all__ = ["EngineOptions", "choose_model", "take_engine_logs", "open_codec", "open_engine"]
_PROJECTOR_BUFFER_BYTES = 512 << 20


def choose_model(model: str | None) -> str:
    if model is not None:
        return model
    from scheduler.backends.llama.devices import gpus

    return default_model(sum(device.free_bytes for device in gpus()))


def open_codec(options: EngineOptions, template: str | None = None) -> tuple[Codec, EngineOptions]:
    """It fetches the model if need be. The options come back naming its file."""
    if options.model == "mock":
        if options.draft is not None:
            raise InferQueueError("The mock takes no draft model. Load a real one with --model.")
        set_defaults(mock := MockCodec(), ollama_store.Modelfile(), options.parameters)
        return mock, options
    template = template or read_template_file(options.chat_template)
    path = pull(choose_model(options.model))

    from scheduler.backends.llama.tokenizer.codec import LlamaCodec

    stored = ollama_store.find_model(options.model or "")
    modelfile = stored.modelfile(with_template=not template) if stored else ollama_store.Modelfile()
    options = replace(options, modelfile_template=options.modelfile_template or modelfile.template)
    mmproj = options.mmproj or (stored.blobs.get("projector") if stored else None)
    if mmproj is not None:
        check_gguf(mmproj := mmproj.expanduser().absolute())
        options = replace(options, reserved_bytes=mmproj.stat().st_size + _PROJECTOR_BUFFER_BYTES)
    codec = LlamaCodec(path, template, mmproj, options.pooling, options.modelfile_template)
    if mmproj is not None and codec.kind != "generates":
        raise InferQueueError(
            f"{path.name} {codec.kind}, and takes no projector. Leave out mmproj."
        )
    if options.draft is not None and options.speculates:
        from scheduler.backends.llama.draft_model import can_speculate, check_draft_model

        if codec.kind != "generates" or can_speculate(path):
            draft = pull(options.draft)
            reserved_bytes = options.reserved_bytes + check_draft_model(draft, codec, options)
            options = replace(options, draft=str(draft), reserved_bytes=reserved_bytes)
    if stored and codec.kind == "generates":
        stored.check_template(codec.has_template)
    set_defaults(codec, modelfile, options.parameters)
    return codec, replace(options, model=str(path), mmproj=mmproj)


def open_engine(options: EngineOptions, codec: Codec | None = None) -> tuple[Engine, int]:
    """The engine, and the size of its pool. A `codec` comes with the options from `open_codec`."""
    if codec is None:
        codec, options = open_codec(options)
    if options.model == "mock":
        kv_tokens = options.kv_tokens or DEFAULT_KV_TOKENS
        prefixes = CACHED_PREFIXES * options.reuse_prefixes
        return MockEngine(codec, kv_tokens, prefixes, options.name), kv_tokens

    from scheduler.backends.llama.embedding_engine import EmbeddingEngine
    from scheduler.backends.llama.engine import LlamaEngine
    from scheduler.backends.llama.tokenizer.codec import LlamaCodec

    assert isinstance(codec, LlamaCodec)
    if codec.kind != "generates":
        return EmbeddingEngine(options, codec), NO_KV_CACHE
    engine = LlamaEngine(options, codec)
    return engine, engine.kv_tokens


def fingerprint(options: EngineOptions) -> str:
    """Of the files that `open_codec` found."""
    if options.model == "mock":
        return "mock"
    return " ".join(sampled_digest(Path(path)) for path in (options.model, options.mmproj) if path)


def model_files(options: EngineOptions) -> ModelFiles:
    """Returns the files that `open_codec` found, and that cached state depends on."""
    return ModelFiles(() if options.model == "mock" else (options.model, options.mmproj))


def check_projector(options: EngineOptions) -> None:
    """Refuses a projector that was made for another model, without loading the model's weights."""
    if options.mmproj is None or options.model == "mock":
        return
    from scheduler.backends.llama.bindings import llama
    from scheduler.backends.llama.loading.open_gguf import open_model
    from scheduler.backends.llama.multimodal.projector import Projector

    model = open_model(Path(options.model or ""), weights=False)
    try:
        Projector(options.mmproj, model, on_gpu=False, threads=1).close()
    finally:
        llama.llama_model_free(model)


def kv_compatibility_stamp(engine: Engine, files: str, kv_type: str) -> str:
    """Engines with the same one can go on from each other's state."""
    if engine.source != "real":
        return engine.source
    from scheduler.backends.llama.bindings import llama_cpp_commit

    # Cells are laid out for the kind of attention that the device has.
    return f"{files} {kv_type} {llama_cpp_commit()} {bool(engine.info.gpu_layers)}"


def take_engine_logs(engine: Engine, now: float) -> list[Log]:
    """What llama.cpp has logged since the last call."""
    if engine.source != "real":
        return []
    from scheduler.backends.llama.bindings import log_messages

    logged = []
    with suppress(IndexError):
        while True:
            level, text = log_messages.popleft()
            level = "info" if level == "warning" else level  # it warns of much that is in order
            logged.append(Log(t=now, level=level, text=f"llama.cpp: {text}"))
    return logged
