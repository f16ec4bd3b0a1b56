"""Prepares a server's start: offers a running Ollama, and installs what `make run` has left out."""

from __future__ import annotations

import os
import re
import select
import sys
import termios
from typing import TYPE_CHECKING

from iq_console.cli.output import print_message
from scheduler import deferred_install
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.server.options import ServerOptions

_OLLAMA_HOST = re.compile(r"(https?://)?(\[.*\]|[^:/]*)(:\d+)?(/.*)?")
# A console that a script has started goes on with the default model after this long.
_CHOICE_TIMEOUT_S = 60.0


def _local_ollama_url() -> str:
    """Returns where Ollama listens by OLLAMA_HOST, or "" if that is on another machine."""
    from iq_console.api.access.authentication import is_loopback

    match = _OLLAMA_HOST.fullmatch(os.environ.get("OLLAMA_HOST", "").strip(" \"'"))
    if match is None:
        return ""
    scheme, host, port, path = match.groups("")
    if host in ("", "0.0.0.0", "[::]"):
        host = "127.0.0.1"
    if not scheme:
        scheme, port = "http://", port or ":11434"
    return f"{scheme}{host}{port}{path}" if is_loopback(host.strip("[]")) else ""


def offer_running_ollama(options: ServerOptions, can_ask: bool) -> None:
    """Tells an operator who has named no model of the two ways to use a running Ollama.

    With `can_ask`, the operator chooses. The command then runs again with the chosen flags, so
    that a restart has them too.
    """
    url = _local_ollama_url()
    if options.has_model_flag or options.config.models or not url:
        return
    from scheduler.upstream.address import UpstreamAddress, parse_upstream_url
    from scheduler.upstream.probe import probe_blocking

    try:
        url = parse_upstream_url(url, "OLLAMA_HOST")
        info = probe_blocking(UpstreamAddress(url))
    except InferQueueError:
        return
    if info.kind != "Ollama":
        return
    choices = {"1": ["--upstream", url], "2": ["--ollama-store", "auto"], "3": []}
    build = (
        "\n     llama.cpp is compiled first." if deferred_install.is_deferred("llama.cpp") else ""
    )
    for line in (
        f"Ollama {info.version} is running at {url}.",
        "InferQueue can serve its models in two ways:",
        f"  1. In front of it, with --upstream {url}",
        "     Ollama runs the models, and InferQueue keeps the queue. It starts at once.",
        "  2. From its store, with --ollama-store auto",
        f"     InferQueue runs the models, and can preempt a request.{build}",
    ):
        print_message(line)
    if not (can_ask and info.models):
        lacking = "" if info.models else "It has no models yet. "
        print_message(f"{lacking}Going on with the default model, since neither flag was given.")
        return
    print_message(f"  3. Or leave Ollama alone, and download the default model.{build}")
    flags = None
    while flags is None:
        print_message("Type 1, 2 or 3, and Enter. Enter alone is 1.")
        is_typed = select.select([sys.stdin], [], [], _CHOICE_TIMEOUT_S)[0]
        line = sys.stdin.readline() if is_typed else "3"
        if not line:
            raise InferQueueError("Nothing was chosen. Give --upstream, --ollama-store or --model.")
        flags = choices.get(line.strip() or "1")
    # The console would take a second Enter for a command.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    if flags:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], *flags])


def install_what_is_missing(options: ServerOptions) -> None:
    """Installs what these options need, if a first `make run` has left it out."""
    from scheduler.models.sources.pull import check_name

    if not (options.cluster or deferred_install.is_deferred("llama.cpp")):
        return
    upstreams = options.upstreams
    if options.models or options.config.models:  # Some of them may be an `--upstream`'s.
        upstreams.watcher.ask(upstreams.whole)
        upstreams.watcher.wait_for_any(upstreams.whole, print_message, forever=False)
    local = [spec for spec in options.model_specs if not spec.upstreams]
    if local and options.cluster:
        deferred_install.install_now("ray")
    usable = [spec for spec in local if not (spec.store_entry and spec.store_entry.error)]
    if not usable or usable[0].is_mock or not deferred_install.is_deferred("llama.cpp"):
        return
    sources = [spec.engine.model for spec in usable if spec.store_entry is None]
    for source in sources:  # A mistyped name should not cost a build.
        check_name(source)
    if options.predictor != "prompt-length" and deferred_install.is_deferred("predictor"):
        deferred_install.start_in_background("predictor")
    deferred_install.require_llama_cpp(sources)
