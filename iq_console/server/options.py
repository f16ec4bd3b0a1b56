"""All that a server is told at its start."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from iq_console.config.config_file import Config
from iq_console.server.model_specs import build_model_specs
from scheduler.backends.engine_factory import EngineOptions
from scheduler.cluster.options import ClusterOptions
from scheduler.core.settings import Settings
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.telemetry.recordings.recorder import Retention
from workloads.traffic.send_schedule import TrafficSpec


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    state_dir: Path
    engine: EngineOptions = field(default_factory=EngineOptions)
    models: tuple[str | None, ...] = ()  # each as `--model` gives it; with none, the engine's
    settings: Settings = field(default_factory=Settings)
    cluster: ClusterOptions | None = None  # None: one process
    config: Config = field(default_factory=Config)
    host_memory_bytes: float | None = None  # None: by what the box has free
    ceiling: int | None = None
    predictor: str = "distilbert"
    host: str = "127.0.0.1"
    port: int | None = None  # None: no API
    allow_keyless: bool = False
    record: Path | None = None
    record_text: bool = False
    retention: Retention = field(default_factory=Retention)
    db: str | None = None
    workload: Path | None = None
    traffic: TrafficSpec = field(default_factory=TrafficSpec)
    seed: int = 0
    drain_s: float = 30.0
    config_file: Path | None = None
    flags: frozenset[str] = frozenset()  # given on the command line, and so not the config's to set
    with_config: Callable[[Config], ServerOptions] | None = (
        None  # the same flags, with another config
    )

    @property
    def model_specs(self) -> list[ModelSpec]:
        given = self.models or [self.engine.model] * bool(self.engine.model)
        return build_model_specs(given, self.engine, self.config, self.config_file, self.flags)
