"""Opens the engine that `--model` names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from scheduler.backends.engine import Engine
from scheduler.backends.mock import MockEngine
from scheduler.core.events import Level
from scheduler.errors import InferQueueError
from scheduler.models.chat.template import read_template
from scheduler.models.fit import USUAL_POOL, Wishes, room_bytes
from scheduler.models.pull import default_model, pull

_MOCK_PREFIXES = 32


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


def open_engine(options: EngineOptions) -> tuple[Engine, int]:
    """The engine, and the size of its pool."""
    if options.model == "mock":
        kv_tokens = options.kv_tokens or USUAL_POOL
        return MockEngine(kv_tokens, _MOCK_PREFIXES * options.reuse_prefixes), kv_tokens
    template = read_template(options.chat_template)
    path = pull(choose_model(options.model))

    from scheduler.backends.llama.engine import LlamaEngine
    from scheduler.backends.llama.loading import load

    loaded = load(path, options, options.threads)
    try:
        return LlamaEngine(loaded, options.slots, template), loaded.kv_tokens
    except InferQueueError:
        loaded.close()
        raise


def spare_gpu_bytes(engine: Engine) -> int:
    """What the model has left free on its GPU, beyond the margin that it needs itself."""
    used, total, _ = engine.gpu_use() or (0, 0, 0)
    return room_bytes(total - used, total)


def engine_messages(engine: Engine) -> list[tuple[Level, str]]:
    """What llama.cpp has logged since the last call."""
    if engine.source != "real":
        return []
    from scheduler.backends.llama.library import messages

    return [messages.popleft() for _ in range(len(messages))]
