"""Starts servers for the tests, sends them requests, and runs the command line in this process."""

import contextlib
import io
import itertools
import json
import os
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
import openai

from benchmarks.harness.servers import capture_engines
from iq_console.__main__ import main
from iq_console.server.lifecycle import Server
from iq_console.server.operator_command_types import Stop
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import EngineOptions
from scheduler.core.settings import Settings
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.in_process_startup import serve_locally
from scheduler.task import Caller, SamplingParams, Task
from scripts.install import TOOLS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "iq_console"]
FORMATS = Path(__file__).parents[1] / "formats"


def until(condition, timeout_s=90):
    """Waits until a condition holds, and returns its value. The timeout only ends a hang."""
    deadline = time.monotonic() + timeout_s
    began_s = time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        # A costly condition is checked less often, or it would take a core from what it awaits.
        time.sleep(min(0.5, max(0.01, 5 * (time.thread_time() - began_s))))
        began_s = time.thread_time()
    return value


# A port that the kernel picks may go to another worker's connection before our server binds it.
# So each worker has a range of its own, below the kernel's.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = itertools.cycle(range(20_000 + 500 * _WORKER, 20_500 + 500 * _WORKER))


def installed_program(name):
    """Returns the path of Ollama, Prometheus or nginx, as `make test` installs them."""
    path = TOOLS / "test-programs/bin" / name
    assert path.exists(), f"{name} is missing. Run scripts/install-test-programs.sh."
    return str(path)


def free_port():
    for port in itertools.islice(_PORTS, 500):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


def health_at(port):
    """Returns the reply to /health of a server in another process, or None before it listens."""
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
    except httpx.TransportError:
        return None


def is_ready(port):
    """Returns whether a server has loaded. It listens earlier than that, and then gives 503."""
    reply = health_at(port)
    return reply is not None and reply.is_success


def user(text):
    return [{"role": "user", "content": text}]


GREEDY = {"model": "anything", "temperature": 0}
FRANCE = user("What is the capital of France?")
CHAT = "/v1/chat/completions"
LONG = {"messages": user("Go on."), "max_tokens": 4000, "ignore_eos": True}
SHORT = {"messages": user("Hi."), "max_tokens": 2}


def start_server(
    model="mock", slots=4, kv_tokens=None, settings=None, threads=1, reuse=True, **options
):
    """Starts a whole server in this process, on a free port, and exposes its `engine`."""
    options = {"port": 0, "predictor": "prompt-length", **options}
    sizes = {"slots": slots, "kv_tokens": kv_tokens, "threads": threads}
    engine_options = {
        name: options.pop(name)
        for name in ("mmproj", "draft", "speculates", "gpu_layers")
        if name in options
    }
    engine = EngineOptions(model=model, reuse_prefixes=reuse, **engine_options, **sizes)
    server = Server(
        ServerOptions(engine=engine, settings=Settings(slots=slots, **settings or {}), **options)
    )
    with capture_engines() as engines:
        assert server.start()
    server.engine = engines[0] if engines else None  # An upstream's model has no engine here.
    return server


def start_service(model, max_output_tokens=None, reuse=False, threads=1, kv_type="f16", **settings):
    """Starts the scheduler's service without HTTP, and exposes its `engine`."""
    drafts = {name: settings.pop(name) for name in ("draft", "speculates") if name in settings}
    caches = {name: settings.pop(name, None) for name in ("disk_cache", "inherited_cache")}
    settings = Settings(**settings)
    options = EngineOptions(
        model=str(model),
        slots=settings.slots,
        kv_tokens=settings.kv_tokens,
        reuse_prefixes=reuse,
        threads=threads,
        kv_type=kv_type,
        **drafts,
    )
    with capture_engines() as engines:
        service = serve_locally(options, settings, max_output_tokens=max_output_tokens, **caches)
    service.engine = engines[0] if engines else None
    return service


def stop_server(server, drain_s=0):
    server.send(Stop(drain_s))
    assert server.stopped.wait(60)


def url_of(server):
    return server.service.bus.header.url


def client_of(server, key="none", **options):
    """Returns an OpenAI client that validates every response against OpenAI's specification."""
    return openai.OpenAI(
        base_url=f"{url_of(server)}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
        **options,
    )


def http(server, method, path, key=None, headers=None, **options):
    headers = (headers or {}) | ({"authorization": f"Bearer {key}"} if key else {})
    return httpx.request(
        method, url_of(server) + path, headers=headers, trust_env=False, timeout=90, **options
    )


def raw_request(server, body, key=None):
    """Returns a socket that has sent a chat request and reads nothing."""
    host, port = server.service.bus.header.address.split(":")
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    )
    connection = socket.create_connection((host, int(port)))
    connection.sendall(f"{head}Authorization: Bearer {key}\r\n\r\n".encode() + data)
    return connection


def live(server):
    """Returns the records of the requests in flight."""
    with server.service.bus.lock:
        return list(server.service.bus.request_log.live.values())


def phases(server):
    """Returns the current phase of each request in flight."""
    return [record.phases[-1][1] for record in live(server)]


def totals(server):
    """Returns how many requests have ended with each outcome."""
    return server.service.bus.request_log.totals


class Listener:
    """Collects one request's text and its result from the service."""

    def __init__(self):
        self.text = ""
        self.result = None

    def __call__(self, _, update):
        self.text += update.text
        self.result = update.result

    def wait(self):
        return until(lambda: self.result)


def task(service, text, max_tokens, sampling=None, **caller):
    return Task(
        tokens=service.catalog.find().codec.encode_chat(user(text)),
        prompt_summary=PromptSummary.from_messages(user(text)),
        sampling=SamplingParams(**{"temperature": 0, **(sampling or {})}),
        max_tokens=max_tokens,
        streams=True,
        caller=Caller(**caller),
    )


def submit(service, *what, **caller):
    listener = Listener()
    (listener.id,) = service.submit([task(service, *what, **caller)], listener)
    return listener


def events_of(service, kind):
    return [event for event in service.bus.subscribe().take() if isinstance(event, kind)]


@dataclass
class CommandResult:
    """The exit status and the output of one run of the command line."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*words):
    """Runs the real entry point in this process. A traceback would fail the test."""
    out = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    err = io.StringIO()
    status = 0
    with (
        mock.patch.object(sys, "argv", ["iq-console", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code or 0
    return CommandResult(status, out.buffer.getvalue().decode(), err.getvalue())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
