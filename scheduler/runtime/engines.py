"""Opens the engine that `--model` names."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler.backends.engine import Engine
from scheduler.backends.mock import MockEngine
from scheduler.core.events import Level
from scheduler.models.gpu import find_gpu
from scheduler.models.pull import default_model, pull

_CACHED_PREFIXES = 32
_CPU_POOL, _GPU_POOL = 8192, 16384


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: str | None = None
    slots: int = 4
    kv_tokens: int | None = None
    kv_type: str = "f16"
    threads: int | None = None
    gpu_layers: int | None = None
    reuse_prefixes: bool = True


def choose_model(model: str | None) -> str:
    if model is not None:
        return model
    from scheduler.backends.llama.library import offloads

    return default_model(find_gpu(), offloads())


def default_pool() -> int:
    from scheduler.backends.llama.library import offloads

    return _GPU_POOL if offloads() and find_gpu() else _CPU_POOL


def open_engine(options: EngineOptions) -> tuple[Engine, int]:
    """The engine, and the size of its pool."""
    prefixes = _CACHED_PREFIXES if options.reuse_prefixes else 0
    if options.model == "mock":
        kv_tokens = options.kv_tokens or _CPU_POOL
        return MockEngine(kv_tokens, prefixes), kv_tokens
    path = pull(choose_model(options.model))

    from scheduler.backends.llama.engine import LlamaEngine
    from scheduler.backends.llama.loading import load

    kv_tokens = options.kv_tokens or default_pool()
    loaded = load(
        path,
        sequences=options.slots + prefixes + 1,
        kv_tokens=kv_tokens,
        kv_type=options.kv_type,
        threads=options.threads,
        gpu_layers=options.gpu_layers,
    )
    return LlamaEngine(loaded, options.slots), kv_tokens


def engine_messages(engine: Engine) -> list[tuple[Level, str]]:
    """What llama.cpp has logged since the last call."""
    if engine.source != "real":
        return []
    from scheduler.backends.llama.library import messages

    return [messages.popleft() for _ in range(len(messages))]
