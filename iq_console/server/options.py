"""The options that a server starts with, once its flags and its config file are merged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from iq_console.config.config_file import Config
from iq_console.server.models_to_serve import build_model_specs
from iq_console.server.upstream_watcher import UpstreamWatcher
from iq_console.server.upstreams_to_serve import Upstreams, find_upstreams
from scheduler.backends.engine_factory import EngineOptions
from scheduler.cluster.options import ClusterOptions
from scheduler.core.settings import Settings
from scheduler.serving.disk_cache.options import DiskCacheOptions
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.replica_messages import EngineHost
from scheduler.telemetry.recordings.recorder import Retention
from workloads.traffic.send_schedule import TrafficSpec


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Everything that `Server` needs to start. Most fields hold the flag of the same name."""

    state_dir: Path

    # What to serve
    engine: EngineOptions = field(default_factory=EngineOptions)
    # The value of each `--model` flag. If there is none, the model is `engine.model`.
    models: tuple[str | None, ...] = ()
    ollama_store: str | None = None  # It is "auto", or a folder.
    upstream_urls: tuple[str, ...] = ()  # The value of each `--upstream` flag.
    upstream_key_file: Path | None = None
    # One watcher lasts through every edit of the config.
    upstream_watcher: UpstreamWatcher = field(default_factory=UpstreamWatcher)
    settings: Settings = field(default_factory=Settings)
    engine_runs_in: EngineHost = "thread"  # This is `--engine`. A cluster does not read it.
    cluster: ClusterOptions | None = None  # None serves from this machine, without Ray.
    host_memory_bytes: float | None = None  # None sizes the host cache by the free memory.
    disk_cache_bytes: int = 0  # 0 turns the disk cache off.
    max_output_tokens: int | None = None  # This is `--max-tokens`, which limits every answer.
    predictor: str = "distilbert"  # It may also be "prompt-length", or a trained head's path.
    drain_s: float = 30.0

    # The HTTP API
    host: str = "127.0.0.1"
    port: int | None = None  # None turns the API off.
    allow_keyless: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plain_http: bool = False

    # What to store
    record: Path | None = None  # None records into the state directory.
    record_text: bool = False
    retention: Retention = field(default_factory=Retention)
    db: str | None = None

    # A workload that the server sends to itself
    workload: Path | None = None
    traffic: TrafficSpec = field(default_factory=TrafficSpec)
    seed: int = 0

    # The config file
    config: Config = field(default_factory=Config)
    config_file: Path | None = None
    # The names of the flags given on the command line, which the config cannot override.
    command_line_flags: frozenset[str] = frozenset()
    # This builds the options again from the same flags and an edited config.
    with_config: Callable[[Config], ServerOptions] | None = None

    @property
    def disk_cache(self) -> DiskCacheOptions | None:
        """The disk cache's folders and sizes, or None if it is off."""
        if not self.disk_cache_bytes:
            return None
        return DiskCacheOptions(self.state_dir, self.disk_cache_bytes)

    @property
    def has_model_flag(self) -> bool:
        """Whether a flag, on the command line or under [server], says what to serve."""
        return bool(self.models or self.engine.model or self.ollama_store or self.upstream_urls)

    @cached_property
    def upstreams(self) -> Upstreams:
        """The upstreams with their keys. This raises `InferQueueError` for a bad URL or key."""
        return find_upstreams(
            self.upstream_urls,
            self.upstream_key_file,
            self.config,
            self.config_file,
            self.upstream_watcher,
        )

    @property
    def model_specs(self) -> list[ModelSpec]:
        """The models to serve. This raises `InferQueueError` if they are listed wrongly.

        An upstream's models are those that it listed when the watcher last asked.
        """
        models = self.models
        if not models and self.engine.model:
            models = (self.engine.model,)
        flags = self.command_line_flags
        return build_model_specs(
            models,
            self.engine,
            self.config,
            self.config_file,
            flags,
            self.ollama_store,
            self.upstreams,
        )
