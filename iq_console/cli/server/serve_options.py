"""Declares the serving flags, and combines them with the config file into `ServerOptions`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from typer import Context, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_file_flags import command_line_flags, flags_from_config
from iq_console.cli.server.model_options import (
    ModelOptions,
    OllamaStore,
    Upstream,
    UpstreamKeyFile,
    model_options,
)
from iq_console.cli.server.tls_options import AllowPlainHttp, TlsCert, TlsKey
from scheduler.cluster.options import ClusterOptions
from scheduler.core.settings import DEFAULT_DIAL, DEFAULT_MAX_STALL_S, Settings
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.server.options import ServerOptions


@opt.with_options_of(model_options)
def server_options(
    build_models: Callable[[], ModelOptions],
    ollama_store: OllamaStore = None,
    upstream: Upstream = None,
    upstream_key_file: UpstreamKeyFile = None,
    max_loaded: opt.MaxLoaded = None,
    policy: Annotated[
        str, Option(help="The scheduling policy: fifo, sejf, adaptive, mc-sf, boost or deadline.")
    ] = "boost",
    port: Annotated[
        int, Option(min=0, max=65535, help="The port of the HTTP API. 0 picks a free one.")
    ] = opt.DEFAULT_PORT,
    host: Annotated[str, Option(help="The address on which the HTTP API listens.")] = "127.0.0.1",
    no_api: Annotated[bool, Option("--no-api", help="Serve no HTTP API.")] = False,
    config_file: opt.ConfigFile = None,
    allow_keyless: Annotated[
        bool,
        Option(
            "--allow-keyless", help="Let other machines connect although there are no API keys."
        ),
    ] = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_plain_http: AllowPlainHttp = False,
    state_dir: opt.StateDir = None,
    record: Annotated[
        Path | None,
        Option(help="Record the run to this new file, which is never rotated or deleted."),
    ] = None,
    record_text: Annotated[
        bool, Option("--record-text", help="Also record API clients' prompts and answers.")
    ] = False,
    keep_days: Annotated[
        float, opt.positive_option("Delete the state directory's recordings after this many days.")
    ] = 30,
    keep_gib: Annotated[
        float,
        opt.positive_option("Keep at most this many GiB of the state directory's recordings."),
    ] = 2,
    db: opt.Db = None,
    workload: Annotated[
        Path | None, Option(help="Send this file's requests once the server is ready.")
    ] = None,
    arrivals: opt.Arrivals = None,
    rate: opt.Rate = None,
    speed: opt.Speed = 1.0,
    think: opt.Think = 5.0,
    requests: opt.Requests = None,
    seed: opt.Seed = 0,
    predictor: Annotated[
        str,
        Option(
            help="What predicts each answer's length: distilbert, prompt-length, or a file from "
            "`train`."
        ),
    ] = "distilbert",
    dial: opt.Dial = DEFAULT_DIAL,
    max_queue: Annotated[
        int, Option(min=0, help="Reject new requests once this many are waiting.")
    ] = 256,
    max_queued_work: opt.MaxQueuedWork = None,
    queue_timeout: opt.QueueTimeout = None,
    max_stall: Annotated[
        float, opt.positive_option("The most seconds that a started answer may go without a token.")
    ] = DEFAULT_MAX_STALL_S,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="Limit every answer to this many tokens. [default: the context]"),
    ] = None,
    token_gap: Annotated[
        float,
        opt.positive_option(
            "The most seconds that chunked prefill may add to other requests' inter-token latency."
        ),
    ] = 0.05,
    host_memory: opt.HostMemoryGib = None,
    disk_cache: Annotated[
        float,
        Option(
            min=0,
            max=1e6,
            callback=opt.check_finite,
            metavar="GIB",
            help="Keep up to this many GiB of cached prefixes and stored responses in the state "
            "directory, where they outlive a stop or a crash. They hold what clients said. "
            "0 is off.",
        ),
    ] = 0,
    engine: Annotated[
        Literal["thread", "process"] | None,
        Option(
            help="Where llama.cpp runs. If its own process crashes, clients see only a pause. "
            "[default: process under serve, thread under the console]"
        ),
    ] = None,
    replicas: opt.Replicas = None,
    ray: opt.Ray = None,
    allow_tokenless: opt.AllowTokenless = False,
    drain: Annotated[
        float,
        Option(
            min=0,
            callback=opt.check_finite,
            help="On a stop, give the requests in flight this many seconds to finish.",
        ),
    ] = 30,
) -> "ServerOptions":
    """Declares the flags of `serve` and the console, and builds `ServerOptions` from them."""
    from iq_console.server.options import ServerOptions
    from scheduler.telemetry.recordings.recorder import Retention
    from workloads.traffic.send_schedule import TrafficSpec

    models, engine_options = build_models()
    cluster = ClusterOptions.from_flags(ray, replicas, allow_tokenless)
    if cluster and engine == "thread":
        raise InferQueueError(
            "Under --ray or --replicas, each replica has a process of its own. "
            "Leave out --engine thread."
        )
    if cluster and disk_cache:
        raise InferQueueError(
            "The disk cache serves one replica on this machine, so it cannot be used with --ray or "
            "--replicas. Leave out --disk-cache."
        )
    keep_bytes = int(keep_gib * 2**30)
    # Recordings are deleted a part at a time, so a part is at most an eighth of what is kept.
    part_bytes = min(Retention.part_bytes, keep_bytes // 8)
    return ServerOptions(
        state_dir=opt.resolve_state_dir(state_dir),
        models=models,
        ollama_store=ollama_store,
        upstream_urls=tuple(upstream or ()),
        upstream_key_file=upstream_key_file,
        engine=engine_options,
        settings=Settings(
            policy=policy,
            dial=dial,
            token_gap_s=token_gap,
            max_queue=max_queue,
            max_queued_work_s=max_queued_work,
            queue_timeout_s=queue_timeout,
            max_stall_s=max_stall,
            max_loaded=max_loaded,
        ),
        engine_runs_in=engine or "thread",
        cluster=cluster,
        config_file=config_file and config_file.absolute(),
        host_memory_bytes=host_memory and host_memory * 2**30,
        disk_cache_bytes=int(disk_cache * 2**30),
        max_output_tokens=max_tokens,
        predictor=predictor,
        host=host,
        port=None if no_api else port,
        allow_keyless=allow_keyless,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_plain_http=allow_plain_http,
        record=record,
        record_text=record_text,
        retention=Retention(part_bytes, keep_bytes, keep_days),
        db=db,
        workload=workload,
        traffic=TrafficSpec.from_flags(
            arrivals, rate, speed=speed, requests=requests, think_s=think
        ),
        seed=seed,
        drain_s=drain,
    )


def apply_config(build: Callable[..., "ServerOptions"], context: Context) -> "ServerOptions":
    """Loads the config file, and returns the server options that it and the flags give together.

    `build` makes the options from the command line's flags, plus any keyword arguments from the
    config. A config setting that is not a server option, such as the console's `ascii`, is written
    to `context.params` for the running command to read.
    """
    from iq_console.config.config_file import Config, load_config

    from_flags = build()
    config_path = from_flags.config_file
    shared_names = inspect.signature(server_options).parameters

    def with_config(config: Config) -> "ServerOptions":
        """Combines the flags with a config's settings. The server calls this again on a reload."""
        flags = flags_from_config(config, config_path, context)
        context.params |= {name: value for name, value in flags.items() if name not in shared_names}
        if context.command.name == "serve" and context.params["engine"] is None:
            flags.setdefault("engine", "process")
        options = build(**{name: value for name, value in flags.items() if name in shared_names})
        return replace(
            options,
            config=config,
            settings=msgspec.structs.replace(options.settings, classes=config.service_classes()),
            command_line_flags=command_line_flags(context),
            with_config=with_config,
            upstream_watcher=from_flags.upstream_watcher,
        )

    return with_config(load_config(config_path))
