"""Opens the engine that `--model` names."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from scheduler.backends.engine import Codec, Engine
from scheduler.backends.mock import MockCodec, MockEngine
from scheduler.core.events import Log
from scheduler.core.settings import CACHED_PREFIXES
from scheduler.errors import InferQueueError
from scheduler.models import ollama
from scheduler.models.chat.template import read_template
from scheduler.models.fit import USUAL_POOL, Wishes, room_bytes
from scheduler.models.pull import default_model, pull


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Wishes):
    model: str | None = None
    threads: int | None = None
    chat_template: Path | None = None


def choose_model(model: str | None) -> str:
    if model is not None:
        return model
    from scheduler.backends.llama.devices import gpus

    return default_model(sum(device.free_bytes for device in gpus()))


def open_codec(options: EngineOptions) -> tuple[Codec, EngineOptions]:
    """It fetches the model if need be. The options come back naming its file."""
    if options.model == "mock":
        return MockCodec(), options
    template = read_template(options.chat_template)
    path = pull(choose_model(options.model))

    from scheduler.backends.llama.codec import LlamaCodec
    from scheduler.backends.llama.defaults import with_ollamas

    codec = LlamaCodec(path, template)
    if stored := ollama.find(options.model or ""):
        stored.check_template(codec.has_template)
        codec.card = codec.card._replace(system=stored.system)
        codec.defaults = with_ollamas(codec.defaults, stored.parameters)
    return codec, replace(options, model=str(path))


def open_engine(options: EngineOptions, codec: Codec | None = None) -> tuple[Engine, int]:
    """The engine, and the size of its pool. A `codec` comes with the options from `open_codec`."""
    if codec is None:
        codec, options = open_codec(options)
    if options.model == "mock":
        kv_tokens = options.kv_tokens or USUAL_POOL
        return MockEngine(codec, kv_tokens, CACHED_PREFIXES * options.reuse_prefixes), kv_tokens

    from scheduler.backends.llama.codec import LlamaCodec
    from scheduler.backends.llama.engine import LlamaEngine
    from scheduler.backends.llama.loading import load

    assert isinstance(codec, LlamaCodec) and options.model
    loaded = load(Path(options.model), options, options.threads)
    try:
        return LlamaEngine(loaded, options.slots, codec), loaded.kv_tokens
    except InferQueueError:
        loaded.close()
        raise


def spare_gpu_bytes(engine: Engine) -> int:
    """What the model has left free on its GPU, beyond the margin that it needs itself."""
    used, total, _ = engine.gpu_use() or (0, 0, 0)
    return room_bytes(total - used, total)


def engine_messages(engine: Engine, now: float) -> list[Log]:
    """What llama.cpp has logged since the last call."""
    if engine.source != "real":
        return []
    from scheduler.backends.llama.library import messages

    logged = []
    with suppress(IndexError):
        while True:
            level, text = messages.popleft()
            level = "info" if level == "warning" else level  # it warns of much that is in order
            logged.append(Log(t=now, level=level, text=f"llama.cpp: {text}"))
    return logged
