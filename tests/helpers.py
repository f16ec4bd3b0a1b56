import contextlib
import io
import json
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx
import openai

from iq_console.__main__ import main
from iq_console.server.assembly import Server, ServerOptions
from iq_console.server.commands import Stop
from scheduler.backends.engine import Sampling
from scheduler.backends.engines import EngineOptions
from scheduler.core.settings import Settings
from scheduler.predictors.cues import Question
from scheduler.serving.job import Job

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "iq_console"]
FORMATS = Path(__file__).parent / "formats"


def until(condition, timeout_s=90):
    """The limit only turns a hang into a failure; nothing here is a test of speed."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def user(text):
    return [{"role": "user", "content": text}]


GREEDY = {"model": "anything", "temperature": 0}
FRANCE = user("What is the capital of France?")
CHAT = "/v1/chat/completions"
LONG = {"messages": user("Go on."), "max_tokens": 4000, "ignore_eos": True}
SHORT = {"messages": user("Hi."), "max_tokens": 2}


def start_server(model="mock", slots=4, kv_tokens=None, settings=None, threads=None, **options):
    options = {"port": 0, "predictor": "prompt-length", **options}
    engine = EngineOptions(model=model, slots=slots, kv_tokens=kv_tokens, threads=threads)
    return Server(
        ServerOptions(engine=engine, settings=Settings(slots=slots, **settings or {}), **options)
    )


def stop_server(server, drain_s=0):
    server.send(Stop(drain_s))
    assert server.stopped.wait(60)


def url_of(server):
    return f"http://{server.runtime.hub.header.address}"


def client_of(server, key="none", **options):
    """It checks every response against the models generated from OpenAI's specification."""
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
    """A socket that has sent a chat request and reads nothing."""
    host, port = server.runtime.hub.header.address.split(":")
    data = json.dumps(body).encode()
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    )
    connection = socket.create_connection((host, int(port)))
    connection.sendall(f"{head}Authorization: Bearer {key}\r\n\r\n".encode() + data)
    return connection


def live(server):
    with server.runtime.hub.lock:
        return list(server.runtime.hub.ledger.live.values())


def phases(server):
    return [record.phases[-1][1] for record in live(server)]


def totals(server):
    return server.runtime.hub.ledger.totals


class Listener:
    def __init__(self):
        self.text, self.result = "", None

    def __call__(self, update):
        self.text += update.text
        self.result = update.result

    def wait(self):
        return until(lambda: self.result)


def submit(runtime, text, max_tokens, sampling=None, **fields):
    listener = Listener()
    listener.id = runtime.submit(
        Job(
            tokens=runtime.engine.codec.encode_chat(user(text)),
            question=Question.of(user(text)),
            sampling=Sampling(**{"temperature": 0, **(sampling or {})}),
            max_tokens=max_tokens,
            streams=True,
            listener=listener,
            text=text,
            **fields,
        )
    )
    return listener


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def cli(*words):
    """Runs the real entry point in this process. A traceback would fail the test."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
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
    return Ran(status, out.buffer.getvalue().decode(), err.getvalue())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
