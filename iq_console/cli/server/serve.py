"""The commands that load a model and serve it."""

import inspect
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Context, Exit, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_flags import command_line_flags, flags_from_config
from iq_console.cli.output import print_message
from iq_console.cli.server.attach_stop_replay import open_console
from iq_console.server import commands, terminal_detach
from scheduler.cluster.options import ClusterOptions
from scheduler.core.settings import DEFAULT_DIAL, DEFAULT_MAX_STALL_S, Settings
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.server.lifecycle import Server
    from iq_console.server.options import ServerOptions

DEFAULT_PORT = 8765
_SCREEN_GRACE_S = 3.0


def _server_options(
    model: opt.Models = None,
    max_loaded: opt.MaxLoaded = None,
    mmproj: opt.Mmproj = None,
    draft: opt.DraftModel = None,
    speculation: opt.Speculation = "auto",
    policy: Annotated[
        str, Option(help="fifo, sejf, adaptive, mc-sf, boost or deadline.")
    ] = "boost",
    slots: opt.Slots = "auto",
    kv_tokens: opt.KvTokens = None,
    port: Annotated[
        int, Option(min=0, max=65535, help="For the API; 0 picks a free one.")
    ] = DEFAULT_PORT,
    host: Annotated[str, Option(help="Where the API listens.")] = "127.0.0.1",
    no_api: Annotated[bool, Option("--no-api", help="Serve no HTTP API.")] = False,
    config_file: opt.ConfigFile = None,
    allow_keyless: Annotated[
        bool, Option("--allow-keyless", help="Listen beyond loopback without keys.")
    ] = False,
    state_dir: opt.StateDir = None,
    record: Annotated[
        Path | None, Option(help="Record to this new file, which is never rotated or deleted.")
    ] = None,
    record_text: Annotated[
        bool, Option("--record-text", help="Store API clients' prompts and answers.")
    ] = False,
    keep_days: Annotated[float, opt.positive_option("Days to keep unnamed recordings.")] = 30,
    keep_gib: Annotated[float, opt.positive_option("GiB of unnamed recordings to keep.")] = 2,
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
        str, Option(help="distilbert, prompt-length, or a file from `train`.")
    ] = "distilbert",
    dial: opt.Dial = DEFAULT_DIAL,
    max_queue: Annotated[int, Option(min=0, help="Refuse past this many waiting requests.")] = 256,
    max_queued_work: opt.MaxQueuedWork = None,
    queue_timeout: opt.QueueTimeout = None,
    max_stall: Annotated[
        float, opt.positive_option("Seconds that a begun answer may stand still.")
    ] = DEFAULT_MAX_STALL_S,
    max_tokens: Annotated[
        int | None, Option(min=1, help="A ceiling on any answer. By default, the context.")
    ] = None,
    token_gap: Annotated[
        float, opt.positive_option("Seconds that a prompt may add between others' tokens.")
    ] = 0.05,
    host_memory: opt.HostMemoryGib = None,
    kv_type: opt.KvType = "f16",
    chat_template: opt.ChatTemplate = None,
    no_prefix_reuse: opt.NoPrefixReuse = False,
    threads: opt.Threads = None,
    gpu_layers: opt.GpuLayers = None,
    replicas: opt.Replicas = None,
    ray: opt.Ray = None,
    allow_tokenless: opt.AllowTokenless = False,
    drain: Annotated[
        float,
        Option(
            min=0, callback=opt.check_finite, help="Seconds that a stop gives what is in flight."
        ),
    ] = 30,
) -> "ServerOptions":
    from iq_console.server.options import ServerOptions
    from scheduler.backends.engine_factory import EngineOptions
    from scheduler.telemetry.recordings.recorder import Retention
    from workloads.traffic.send_schedule import TrafficSpec

    cap, auto_slots = opt.parse_slots(slots)
    total_bytes = int(keep_gib * 2**30)
    return ServerOptions(
        state_dir=opt.resolve_state_dir(state_dir),
        models=tuple(model or ()),
        engine=EngineOptions(
            mmproj=mmproj,
            draft=draft,
            speculates=speculation == "auto",
            slots=cap,
            auto_slots=auto_slots,
            kv_tokens=kv_tokens,
            kv_type=kv_type,
            threads=threads,
            gpu_layers=gpu_layers,
            reuse_prefixes=not no_prefix_reuse,
            chat_template=chat_template,
        ),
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
        cluster=ClusterOptions.from_flags(ray, replicas, allow_tokenless),
        config_file=config_file and config_file.absolute(),
        host_memory_bytes=host_memory and host_memory * 2**30,
        ceiling=max_tokens,
        predictor=predictor,
        host=host,
        port=None if no_api else port,
        allow_keyless=allow_keyless,
        record=record,
        record_text=record_text,
        retention=Retention(min(Retention.part_bytes, total_bytes // 8), total_bytes, keep_days),
        db=db,
        workload=workload,
        traffic=TrafficSpec.from_flags(
            arrivals, rate, speed=speed, requests=requests, think_s=think
        ),
        seed=seed,
        drain_s=drain,
    )


def _configured(build: Callable[..., "ServerOptions"], context: Context) -> "ServerOptions":
    """The command's own flags, such as `ascii`, are left in the context."""
    from iq_console.config.config_file import Config, load_config

    path = build().config_file
    shared = inspect.signature(_server_options).parameters

    def under(config: Config) -> "ServerOptions":
        flags = flags_from_config(config, path, context)
        context.params |= {name: value for name, value in flags.items() if name not in shared}
        options = build(**{name: value for name, value in flags.items() if name in shared})
        settings = msgspec.structs.replace(options.settings, classes=config.service_classes())
        given = command_line_flags(context)
        return replace(options, config=config, settings=settings, flags=given, with_config=under)

    return under(load_config(path))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from scheduler.backends.llama.bindings import llama_cpp_commit

        print(f"iq-console {version('inferqueue')}")
        print(
            f"llama.cpp {llama_cpp_commit()}, from llama-cpp-python {version('llama-cpp-python')}"
        )
        raise Exit


def _start_server(options: "ServerOptions") -> "Server":
    """From here on SIGTERM or Ctrl-C drains, and a second one stops at once."""
    from iq_console.server.lifecycle import Server

    server = Server(options)
    stops = iter([commands.Stop()])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: server.send(next(stops, commands.Stop(0))))
    if not server.start(print_message):
        print_message("Stopped while loading.")
        os._exit(0)  # a load cannot be called back, and must not see the interpreter end under it
    return server


def _finish(server: "Server") -> None:
    while not server.stopped.wait(0.5):
        pass
    for line in server.exit_messages:
        print_message(line)
    if any(thread.name in ("loader", "worker") for thread in threading.enumerate()):
        # A thread that is stuck in llama.cpp must not see the interpreter end under it.
        if server.failure:
            print_message(f"Error: {server.failure}")
        os._exit(bool(server.failure))
    if server.failure:
        raise InferQueueError(server.failure)


@opt.with_options_of(_server_options)
def console(
    build: Callable[..., "ServerOptions"],
    context: Context,
    ascii: opt.Ascii = False,
    version: Annotated[
        bool,
        Option("--version", callback=_print_version, is_eager=True, help="Ours and llama.cpp's."),
    ] = False,
) -> None:
    """Share one GPU's LLM: predict each answer's length, schedule by it, and watch it live.

    With no command, this opens the console, with its scheduler and worker.
    """
    if context.invoked_subcommand:
        if given := sorted(command_line_flags(context)):
            flag = given[0].replace("_", "-").removesuffix("-file")
            raise InferQueueError(
                f"Put --{flag} after the command: iq-console {context.invoked_subcommand} "
                f"--{flag} ..."
            )
        return
    options = _configured(build, context)
    try:
        terminal_detach.require_terminal("To serve without a screen, run `iq-console serve`.")
    except InferQueueError as error:
        raise InferQueueError(f"{_model_problem(options)}{error}") from None
    detach = terminal_detach.fork_for_detach()
    server = _start_server(options)
    closed = threading.Event()

    def end_behind_a_stalled_screen() -> None:
        server.stopped.wait()
        if not closed.wait(_SCREEN_GRACE_S):
            os._exit(bool(server.failure))

    threading.Thread(target=end_behind_a_stalled_screen, daemon=True).start()
    parting = open_console("owner", server, None, options.state_dir, context.params["ascii"])
    closed.set()
    server.unsubscribe()
    if parting != "gone":
        server.stop_when_idle = options.port is None
        flag = f"--state-dir {options.state_dir}"
        print_message(
            f"Serving goes on. Come back with `iq-console attach {flag}`, or end it with "
            f"`iq-console stop {flag}`."
        )
        if parting != "hangup":
            detach()
    _finish(server)


def _model_problem(options: "ServerOptions") -> str:
    """So that someone without a terminal learns of a bad model in the same breath."""
    from scheduler.models.sources.pull import check_name

    try:
        for wish in options.model_specs:
            check_name(wish.engine.model)
    except InferQueueError as error:
        return f"{error} "
    return ""


@opt.with_options_of(_server_options)
def serve(
    build: Callable[..., "ServerOptions"],
    context: Context,
    stop_when_done: Annotated[
        bool, Option("--stop-when-done", help="Stop once --workload has been served.")
    ] = False,
) -> None:
    """Serve without a screen."""
    from scheduler.models.sizing import format_sizes

    server = _start_server(_configured(build, context))
    signal.signal(signal.SIGHUP, lambda *_: terminal_detach.release_terminal())
    server.stop_when_idle = context.params["stop_when_done"]
    header = server.service.bus.header
    model = header.model
    where = f"http://{header.address}/v1" if header.address else "no API"
    print_message(
        f"{header.source.upper()} {model.name} on {model.device}, "
        f"{model.gpu_layers}/{model.layers} layers on GPU, {where}"
    )
    if model.memory and model.chat_format:
        print_message(
            format_sizes.describe_memory_use(
                header.settings.kv_tokens, model.kv_bytes_per_token, model.memory
            )
        )
        print_message(f"Chat format: {model.chat_format}")
    print_message(_sizes(header.settings))
    if model.draft:
        print_message(f"Draft model: {model.draft}")
    if others := [f"{terms.name} ({terms.kind})" for terms in header.settings.models[1:]]:
        print_message(f"Also listed: {', '.join(others)}")
    for line in filter(None, (model.warning, *model.notices)):
        print_message(line)
    _log(server)
    _finish(server)


def _sizes(settings: Settings) -> str:
    from scheduler.models.sizing.format_sizes import format_bytes

    text = f"Slots: {settings.slots_text}"
    if settings.pause and settings.host_tokens is not None:
        host_bytes = settings.host_tokens * settings.pause.unit_bytes
        text += f"; host memory for the cache: {format_bytes(host_bytes)}"
    return text


def _log(server: "Server") -> None:
    """Until it has gone. A reader of standard error that stalls or leaves holds up only this."""
    from iq_console.reports.log_lines import describe_event, request_log_line
    from scheduler.core import events as ev
    from scheduler.telemetry.request_log import RequestLog

    request_log = RequestLog()
    clustered = server.options.cluster is not None
    told = (ev.Status, ev.Mark, ev.Declined, ev.ModelMoved, ev.ReplicaChanged)
    while (events := server.take_events()) is not None:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        for event in events:
            request_log.apply(event)
            if request_log.ended:
                print_message(f"{now} {request_log_line(request_log.ended.pop())}")
            elif isinstance(event, told) or (isinstance(event, ev.Log) and event.level != "info"):
                print_message(f"{now} {': '.join(describe_event(event, clustered=clustered))}")
        server.stopped.wait(0.5)
