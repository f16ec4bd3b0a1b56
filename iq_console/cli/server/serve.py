"""`iq-console` starts a server with the console, and `iq-console serve` starts one without."""

import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Context, Exit, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_file_flags import command_line_flags
from iq_console.cli.output import print_message
from iq_console.cli.server.attach_stop_replay import open_console
from iq_console.cli.server.first_run import install_what_is_missing, offer_running_ollama
from iq_console.cli.server.serve_options import apply_config, server_options
from iq_console.server.parent_process import terminal_detach
from iq_console.server.parent_process.link import (
    ParentLink,
    StopSignals,
    can_be_executed_again,
    was_executed_by_parent,
)
from scheduler.core import events as ev
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.server.lifecycle import Server
    from iq_console.server.options import ServerOptions

# Once the server has stopped, the console gets this long to close before the process exits.
_CONSOLE_CLOSE_S = 3.0
# `serve` logs these events, as well as finished requests, warnings and errors.
_LOGGED_EVENTS = (
    ev.Status,
    ev.Mark,
    ev.HttpRequestRefused,
    ev.ModelStateChanged,
    ev.ReplicaChanged,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"iq-console {version('inferqueue')}")
        try:
            from scheduler.backends.llama.bindings import llama_cpp_commit
        except InferQueueError:
            print("llama.cpp is not installed, and only a local model needs it")
            raise Exit from None
        bindings = f"llama-cpp-python {version('llama-cpp-python')}"
        print(f"llama.cpp {llama_cpp_commit()}, from {bindings}")
        raise Exit


@opt.with_options_of(server_options)
def console(
    build: Callable[..., "ServerOptions"],
    context: Context,
    ascii: opt.Ascii = False,
    version: Annotated[
        bool,
        Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Print the versions of InferQueue and llama.cpp.",
        ),
    ] = False,
) -> None:
    """Serve an LLM to a team that shares a GPU, and schedule requests by predicted answer length.

    With no command, this loads the model, serves the HTTP API, and opens the console.
    """
    if context.invoked_subcommand:
        _reject_flags_before_command(context)
        return
    options = apply_config(build, context)
    if not was_executed_by_parent():
        try:
            advice = "To serve without the console, run `iq-console serve`."
            terminal_detach.require_terminal(advice)
        except InferQueueError as error:
            raise InferQueueError(f"{_model_name_problem(options)}{error}") from None
        offer_running_ollama(options, can_ask=True)
        install_what_is_missing(options)
    parent = ParentLink(has_console=True)
    server = _start_server(options, parent)
    ending = _run_owner_console(server, parent, context.params["ascii"])
    server.unsubscribe()
    if server.has_handed_over:  # The new server's console has the terminal now.
        terminal_detach.release_terminal()
    elif ending != "gone":
        server.stop_when_idle = options.port is None
        flag = f"--state-dir {options.state_dir}"
        print_message(
            f"Serving goes on. Come back with `iq-console attach {flag}`, or end it with "
            f"`iq-console stop {flag}`."
        )
        parent.leave_terminal(detached=ending != "hangup")
    _wait_until_stopped(server)


def _run_owner_console(server: "Server", parent: ParentLink, ascii: bool) -> str:
    """Runs the console in the server's own process, and returns how it ended."""
    console_closed = threading.Event()

    def exit_if_console_is_stuck() -> None:
        server.stopped.wait()
        if not console_closed.wait(_CONSOLE_CLOSE_S):
            _exit_now(server)

    threading.Thread(target=exit_if_console_is_stuck, daemon=True).start()
    ending = "hangup"
    with terminal_detach.exclusive_terminal():
        if parent.has_terminal:
            ending = open_console("owner", server, None, server.options.state_dir, ascii)
    console_closed.set()
    return ending


@opt.with_options_of(server_options)
def serve(
    build: Callable[..., "ServerOptions"],
    context: Context,
    stop_when_done: Annotated[
        bool, Option("--stop-when-done", help="Stop once --workload has been served.")
    ] = False,
) -> None:
    """Serve the HTTP API without the console. The log goes to standard error."""
    options = apply_config(build, context)
    if not was_executed_by_parent():
        offer_running_ollama(options, can_ask=False)
        install_what_is_missing(options)
    parent = ParentLink(has_console=False) if can_be_executed_again() else None
    server = _start_server(options, parent)
    server.stop_when_idle = context.params["stop_when_done"]
    _print_banner(server.service.bus.header, options)
    _log_events(server)
    _wait_until_stopped(server)


def _reject_flags_before_command(context: Context) -> None:
    """Raises for a flag that is typed before the command, as in `iq-console --port 1 serve`.

    Typer accepts that, but the command would never see the flag.
    """
    flags = command_line_flags(context)
    if flags:
        flag = min(flags).replace("_", "-").removesuffix("-file")
        raise InferQueueError(
            f"Put --{flag} after the command: iq-console {context.invoked_subcommand} --{flag} ..."
        )


def _model_name_problem(options: "ServerOptions") -> str:
    """Returns the error about an invalid `--model`, or "" if the models' names are valid.

    It is printed with the error about a missing terminal, so that the user can mend both at once.
    """
    from scheduler.models.sources.pull import check_name

    try:
        for spec in options.model_specs:
            if not (spec.upstreams or options.upstream_urls):  # No upstream has been asked yet.
                check_name(spec.engine.model)
    except InferQueueError as error:
        return f"{error} "
    return ""


def _start_server(options: "ServerOptions", parent: ParentLink | None) -> "Server":
    """Starts the server, which then also stops on SIGTERM and Ctrl-C."""
    from iq_console.server.lifecycle import Server

    server = Server(options, parent)
    stop_signals = StopSignals(server.send)
    if parent is not None:
        parent.listen(stop_signals)
    if not server.start(print_message):
        print_message("Stopped while loading.")
        # A load cannot be interrupted, and its thread would crash if the interpreter shut down.
        os._exit(0)
    if parent is not None and parent.pinning_warning:
        server.service.bus.log("warning", parent.pinning_warning)
    return server


def _wait_until_stopped(server: "Server") -> None:
    """Blocks until the server has stopped, then prints its last messages or raises its failure."""
    while not server.stopped.wait(0.5):
        pass
    for line in server.exit_messages:
        print_message(line)
    if any(thread.name in ("loader", "worker") for thread in threading.enumerate()):
        # A thread that is stuck in llama.cpp would crash if the interpreter shut down.
        if server.failure:
            print_message(f"Error: {server.failure}")
        _exit_now(server)
    if server.failure:
        raise InferQueueError(server.failure)


def _exit_now(server: "Server") -> NoReturn:
    os._exit(1 if server.failure else 0)


def _print_banner(header: ev.RunStarted, options: "ServerOptions") -> None:
    """Prints what is being served: the model, the address, the memory and any warnings."""
    model = header.model
    address = f"{header.url}/v1" if header.url else "no API"
    served_by = {one.name: ", ".join(one.upstreams) for one in header.settings.models}
    if where := served_by.get(model.name):
        print_message(f"{header.source.upper()} {model.name} on the upstream {where}, {address}")
    else:
        _print_local_model(header, address)
    others = [
        f"{one.name} ({one.kind})" for one in header.settings.models if one.name != model.name
    ]
    if others:
        print_message(f"Also listed: {', '.join(others)}")
    upstreams = options.upstreams
    for upstream in upstreams.addresses:
        print_message(upstreams.describe(upstream, options.config.share_cache))
    for line in filter(None, (model.warning, *model.notices)):
        print_message(line)


def _print_local_model(header: ev.RunStarted, address: str) -> None:
    from iq_console.reports import formatting
    from scheduler.models.sizing.describe_memory_use import describe_memory_use, format_bytes

    model = header.model
    settings = header.settings
    print_message(
        f"{header.source.upper()} {model.name} on {model.device}, "
        f"{model.gpu_layers}/{model.layers} layers on GPU, {address}"
    )
    if model.memory and model.chat_format:
        memory = describe_memory_use(settings.kv_tokens, model.kv_bytes_per_token, model.memory)
        print_message(memory)
        print_message(f"Chat format: {model.chat_format}")
    sizes = f"Batch size: {formatting.slots(settings.slots, settings.auto_slots)}"
    if settings.pause and settings.host_tokens is not None:
        host_bytes = settings.host_tokens * settings.pause.unit_bytes
        sizes += f"; host memory for the cache: {format_bytes(host_bytes)}"
    print_message(sizes)
    if model.draft:
        print_message(f"Draft model: {model.draft}")


def _log_events(server: "Server") -> None:
    """Logs the server's events until it stops.

    This runs on the main thread, so a blocked standard error holds up the log but not the serving.
    """
    from iq_console.reports.log_lines import describe_event, request_log_line
    from scheduler.telemetry.request_log import RequestLog

    request_log = RequestLog()
    clustered = server.options.cluster is not None
    while (events := server.take_events()) is not None:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        for event in events:
            request_log.apply(event)
            is_problem = isinstance(event, ev.Log) and event.level != "info"
            if request_log.ended:
                print_message(f"{now} {request_log_line(request_log.ended.pop())}")
            elif is_problem or isinstance(event, _LOGGED_EVENTS):
                kind, text = describe_event(event, "", clustered, request_log.upstreams)
                print_message(f"{now} {kind}: {text}")
        server.run_ended.wait(0.5)
