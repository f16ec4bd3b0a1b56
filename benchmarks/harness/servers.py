"""Starts a fresh InferQueue on loopback for a benchmark, and stops it again."""

from __future__ import annotations

import itertools
import re
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from unittest import mock

import httpx
import psutil

from benchmarks.harness.certificates import write_certificate
from benchmarks.harness.measuring import process_status
from benchmarks.harness.process_watcher import is_predictor
from iq_console.server.lifecycle import Server
from iq_console.server.operator_command_types import Stop
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import open_engine
from scheduler.backends.interface import Codec, Engine, EngineOptions
from scheduler.models.sources.pull import STARTER_MODELS
from workloads.analysis.load_recorded_run import RecordedRun

SMALL_MODEL = STARTER_MODELS[0]
IQ_CONSOLE = (sys.executable, "-m", "iq_console")
# The recorder has written a server's last events within this time.
RECORDING_DELAY_S = 1.5


@dataclass(frozen=True)
class RunningServer:
    """An InferQueue server in another process."""

    url: str
    state_dir: Path
    parent_pid: int  # Under `serve`, this is the ancestor of all the server's other processes.
    verify: ssl.SSLContext | bool = True  # Under TLS, this context trusts the server's certificate.

    @property
    def pid(self) -> int:
        """The id of the process that serves now, which a restart or a crash changes."""
        return server_pid(self.state_dir)

    def processes(self) -> list[psutil.Process]:
        """Return the server's process and, if it has one, its engine's."""
        server = psutil.Process(self.pid)
        # A younger child only sizes an edited model, and exits at once.
        children = sorted(server.children(), key=psutil.Process.create_time)
        engines = (child for child in children if not is_predictor(child))
        return [server, *itertools.islice(engines, 1)]

    def process_status(self) -> dict[str, float]:
        """Return the memory, threads, descriptors and CPU time of the server and its engine."""
        statuses = [process_status(process.pid) for process in self.processes()]
        return {name: round(sum(one[name] for one in statuses), 2) for name in statuses[0]}

    @property
    def recordings(self) -> list[Path]:
        """The recording of each run, oldest first."""
        return sorted((self.state_dir / "recordings").iterdir())

    @property
    def recording(self) -> Path:
        return self.recordings[-1]

    def command(self, *words: object, timeout_s: float = 120) -> subprocess.CompletedProcess[str]:
        """Run a command of `iq-console`, such as `stop`, on this server's state directory."""
        command = [*IQ_CONSOLE, *map(str, words), "--state-dir", str(self.state_dir)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=timeout_s, check=False
        )

    def metric(self, pattern: str) -> float:
        """Return the sum of the Prometheus series whose name and labels match a regex."""
        text = httpx.get(
            f"{self.url}/metrics", trust_env=False, verify=self.verify, timeout=60
        ).text
        return sum(map(float, re.findall(rf"(?m)^inferqueue_{pattern} (\S+)$", text)))

    @property
    def replicas_serving(self) -> float:
        return self.metric('replicas{state="serving"}')

    def run(self) -> RecordedRun:
        """Return the server's run so far, as read from its recording."""
        time.sleep(RECORDING_DELAY_S)
        return RecordedRun.read(self.recording)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for_health(url: str, verify: ssl.SSLContext | bool = True) -> None:
    """Wait up to two minutes for a server's /health to answer 200."""
    for _ in range(600):
        with suppress(httpx.HTTPError):
            if httpx.get(f"{url}/health", trust_env=False, verify=verify).status_code == 200:
                return
        time.sleep(0.2)
    raise TimeoutError(f"{url} did not become healthy")


def server_pid(state_dir: Path) -> int:
    """Return the process id of the server that holds a state directory's lock."""
    return int((state_dir / "lock").read_text().split()[1].rstrip(","))


@contextmanager
def run_server(
    *flags: object,
    model: str | None = SMALL_MODEL,
    screen: bool = False,
    log: IO[str] | None = None,
    tls: bool = False,
) -> Iterator[RunningServer]:
    """Run `iq-console serve` with these flags, or with `screen` the console in a private tmux."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        arguments = ["--port", str(port), "--state-dir", folder]
        arguments += [*(["--model", model] if model else []), *map(str, flags)]
        verify: ssl.SSLContext | bool = True
        if tls:
            verify = write_certificate(Path(folder))
            arguments += ["--tls-cert", f"{folder}/server.crt", "--tls-key", f"{folder}/server.key"]
        if screen:
            tmux = ["tmux", "-S", f"{folder}/tmux", "new-session", "-d", "-x", "140", "-y", "40"]
            command = [*tmux, *IQ_CONSOLE, *arguments]
        else:
            command = [*IQ_CONSOLE, "serve", *arguments]
        process = subprocess.Popen(command, stderr=log or subprocess.DEVNULL)
        url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        server = RunningServer(url, Path(folder), process.pid, verify)
        try:
            wait_for_health(url, verify)
            yield server
        finally:
            server.command("stop", "--drain", 0)
            process.terminate()
            process.wait()


@contextmanager
def run_server_in_process(options: ServerOptions) -> Iterator[Server]:
    """Run a server on threads of this process, so that a benchmark can patch or inspect it."""
    server = Server(options)
    server.start()
    try:
        while not server.service.ready:
            if server.stopped.wait(0.05):
                raise RuntimeError(f"the server stopped as it started: {server.failure}")
        yield server
    finally:
        server.send(Stop(0))
        server.stopped.wait()


@contextmanager
def capture_engines() -> Iterator[list[Engine]]:
    """Yield a list that collects every engine that a replica in this process opens meanwhile."""
    engines: list[Engine] = []

    def open_and_collect(options: EngineOptions, codec: Codec) -> tuple[Engine, int]:
        engine, kv_tokens = open_engine(options, codec)
        engines.append(engine)
        return engine, kv_tokens

    with mock.patch("scheduler.serving.worker.model_runner.open_engine", open_and_collect):
        yield engines
