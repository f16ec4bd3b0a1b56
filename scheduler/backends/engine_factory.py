"""Creates the tokenizer (`Codec`) and the engine for the model that `--model` names.

`open_codec` downloads the model and loads only its vocabulary. `open_engine` loads the weights.
llama.cpp is imported inside the functions, so that the mock and the reports never load it.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from scheduler.backends.interface import Codec, Engine, EngineOptions
from scheduler.backends.mock import MockCodec, MockEngine
from scheduler.core.events import Log
from scheduler.core.settings import CACHED_PREFIXES, NO_KV_CACHE
from scheduler.errors import InferQueueError
from scheduler.file_utils import sampled_digest
from scheduler.models.chat.render.jinja_template import read_template_file
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS
from scheduler.models.sources import ollama_store
from scheduler.models.sources.ollama_store import Modelfile
from scheduler.models.sources.pull import check_gguf, default_model, pull, pull_projector
from scheduler.task import MAX_PENALTY_WINDOW

if TYPE_CHECKING:
    from scheduler.backends.llama.tokenizer.codec import LlamaCodec

__all__ = ["EngineOptions", "choose_model", "open_codec", "open_engine", "take_engine_logs"]

# This much is reserved for a multimodal projector's compute buffers, on top of its weights.
_PROJECTOR_BUFFER_BYTES = 512 << 20


def choose_model(model: str | None) -> str:
    """Returns `model`, or if it is None, a default model that suits the free GPU memory."""
    if model is not None:
        return model
    from scheduler.backends.llama.devices import gpus

    return default_model(sum(device.free_bytes for device in gpus()))


def open_codec(options: EngineOptions, template: str | None = None) -> tuple[Codec, EngineOptions]:
    """Downloads a model if necessary, and opens its tokenizer and chat template.

    It also returns a copy of `options` with local file paths, and with memory reserved for the
    projector and the draft model.
    """
    if options.model == "mock":
        if options.draft is not None:
            raise InferQueueError("The mock takes no draft model. Load a real one with --model.")
        mock = MockCodec()
        _apply_defaults(mock, Modelfile(), options.parameters)
        return mock, options
    template = template or read_template_file(options.chat_template)
    # This raises if llama.cpp is not installed, before anything has been downloaded.
    from scheduler.backends.llama.tokenizer.codec import LlamaCodec

    source = choose_model(options.model)
    path = pull(source)
    ollama_model = ollama_store.find_model(options.model or "")
    modelfile = Modelfile()
    mmproj = options.mmproj
    if ollama_model:
        modelfile = ollama_model.modelfile(with_template=not template)
        mmproj = mmproj or ollama_model.blobs.get("projector")
    notices: tuple[str, ...] = ()
    if mmproj is None and options.fetches_projector:
        try:
            fetched = pull_projector(source)
            check_projector(replace(options, model=str(path), mmproj=fetched))
            mmproj = fetched
        except InferQueueError as error:  # Nobody has asked for this projector, so text is served.
            notices = (f"The model reads no images. {error}",)
    options = replace(options, modelfile_template=options.modelfile_template or modelfile.template)
    if mmproj is not None:
        mmproj = mmproj.expanduser().absolute()
        check_gguf(mmproj)

    codec = LlamaCodec(path, template, mmproj, options.pooling, options.modelfile_template)
    if mmproj is not None and codec.kind != "generates":
        if options.mmproj is not None:
            raise InferQueueError(
                f"{path.name} {codec.kind}, and takes no projector. Leave out mmproj."
            )
        mmproj = None  # It only came with the model.
        codec = LlamaCodec(path, template, None, options.pooling, options.modelfile_template)
    if mmproj is not None:
        options = replace(options, reserved_bytes=projector_bytes(mmproj))
    codec.card = codec.card._replace(notices=(*codec.card.notices, *notices))
    options = _resolve_draft_model(options, path, codec)
    if ollama_model and codec.kind == "generates":
        ollama_model.check_template(codec.has_template)
    _apply_defaults(codec, modelfile, options.parameters)
    # A replica on another node must not fetch a projector that the model lacks here.
    return codec, replace(options, model=str(path), mmproj=mmproj, fetches_projector=bool(mmproj))


def projector_bytes(mmproj: Path) -> int:
    """Returns the memory that is reserved for a multimodal projector."""
    return mmproj.stat().st_size + _PROJECTOR_BUFFER_BYTES


def _resolve_draft_model(options: EngineOptions, path: Path, codec: LlamaCodec) -> EngineOptions:
    """Downloads and checks the draft model, if one will be used, and reserves memory for it."""
    if options.draft is None or not options.speculates:
        return options
    from scheduler.backends.llama.draft_model import can_speculate, check_draft_model

    if codec.kind == "generates" and not can_speculate(path):
        return options  # The engine tells the operator that the draft model is not used.
    draft = pull(options.draft)
    reserved_bytes = options.reserved_bytes + check_draft_model(draft, codec, options)
    return replace(options, draft=str(draft), reserved_bytes=reserved_bytes)


def _apply_defaults(codec: Codec, modelfile: Modelfile, configured: SamplingDefaults) -> None:
    """Overrides a GGUF's sampling defaults with an Ollama Modelfile's, and then the config's."""
    parameters = modelfile.parameters.as_dict() | configured.as_dict()
    max_tokens = parameters.pop("num_predict", 0)
    if "repeat_last_n" in parameters:
        parameters["repeat_window"] = min(parameters.pop("repeat_last_n"), MAX_PENALTY_WINDOW)
    if parameters.get("seed") == -1:  # This is Ollama's way to ask for a random seed.
        del parameters["seed"]
    codec.default_sampling = structs.replace(codec.default_sampling, **parameters)
    codec.card = codec.card._replace(
        default_system_prompt=modelfile.system,
        preset_messages=modelfile.messages,
        default_max_tokens=max_tokens if max_tokens > 0 else None,
        notices=(*codec.card.notices, *modelfile.notices) if codec.kind == "generates" else (),
    )


def open_engine(options: EngineOptions, codec: Codec | None = None) -> tuple[Engine, int]:
    """Loads a model, and returns its engine and the size of its KV cache in tokens.

    `codec` is the model's tokenizer and chat template, if `open_codec` has opened them already. In
    that case `options` must be the copy that `open_codec` returned.
    """
    if codec is None:
        codec, options = open_codec(options)
    if options.model == "mock":
        kv_tokens = options.kv_tokens or DEFAULT_KV_TOKENS
        cached_prefixes = CACHED_PREFIXES if options.reuse_prefixes else 0
        return MockEngine(codec, kv_tokens, cached_prefixes, options.name), kv_tokens

    from scheduler.backends.llama.embedding_engine import EmbeddingEngine
    from scheduler.backends.llama.engine import LlamaEngine
    from scheduler.backends.llama.tokenizer.codec import LlamaCodec

    assert isinstance(codec, LlamaCodec)
    if codec.kind != "generates":
        return EmbeddingEngine(options, codec), NO_KV_CACHE
    engine = LlamaEngine(options, codec)
    return engine, engine.kv_tokens


def fingerprint(options: EngineOptions) -> str:
    """Returns a quick hash of a model's GGUF and projector, to tell whether two copies match."""
    if options.model == "mock":
        return "mock"
    return " ".join(sampled_digest(Path(path)) for path in (options.model, options.mmproj) if path)


def model_files(options: EngineOptions) -> ModelFileWatcher:
    """Returns the model and projector files, since a change to either invalidates the KV cache."""
    return ModelFileWatcher(() if options.model == "mock" else (options.model, options.mmproj))


def check_projector(options: EngineOptions) -> None:
    """Raises if the `--mmproj` file was made for another model. No weights are loaded."""
    if options.mmproj is None:
        return
    from scheduler.backends.llama.bindings import llama
    from scheduler.backends.llama.loading.create_model_and_context import open_model
    from scheduler.backends.llama.multimodal.projector import Projector

    model = open_model(Path(options.model or ""), weights=False)
    try:
        Projector(options.mmproj, model, on_gpu=False, threads=1).close()
    finally:
        llama.llama_model_free(model)


def kv_compatibility_stamp(engine: Engine, files: str, kv_type: str) -> str:
    """Returns a string that is equal for two engines only if they can exchange KV cache contents.

    `files` is a hash of the model's files, from `fingerprint`. `kv_type` is the cache's data type.
    """
    if engine.source != "real":
        return engine.source
    from scheduler.backends.llama.bindings import llama_cpp_commit

    # The layout of the cells depends on the kind of attention, which differs between CPU and GPU.
    return f"{files} {kv_type} {llama_cpp_commit()} {bool(engine.info.gpu_layers)}"


def take_engine_logs(engine: Engine, now: float) -> list[Log]:
    """Returns the lines that llama.cpp has logged since the last call, as events."""
    if engine.source != "real":
        return []
    from scheduler.backends.llama.bindings import log_messages

    logs = []
    with suppress(IndexError):  # A loading thread may empty the queue at any time.
        while True:
            level, text = log_messages.popleft()
            if level == "warning":  # llama.cpp warns about many harmless things.
                level = "info"
            logs.append(Log(t=now, level=level, text=f"llama.cpp: {text}"))
    return logs
