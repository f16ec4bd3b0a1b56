"""Starts a fresh server for a benchmark, and stops it afterwards."""

from __future__ import annotations

import math
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx

from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.interface import Codec, Engine
from scheduler.models.sources.pull import STARTER_MODELS, pull
from workloads.analysis.recorded_run import RecordedRun
from workloads.simulate.compare_policies import confidence_interval
from workloads.workload_row import WorkloadRow, user_turn

SMALL_MODEL = STARTER_MODELS[0]
IQ_CONSOLE = (sys.executable, "-m", "iq_console")


@dataclass(frozen=True)
class RunningServer:
    url: str
    state_dir: Path
    pid: int

    @property
    def recording(self) -> Path:
        return next((self.state_dir / "recordings").iterdir())

    def metric(self, pattern: str) -> float:
        """The sum of the series that match."""
        text = httpx.get(f"{self.url}/metrics", trust_env=False, timeout=60).text
        return sum(map(float, re.findall(rf"(?m)^inferqueue_{pattern} (\S+)$", text)))

    @property
    def replicas_serving(self) -> float:
        return self.metric('replicas{state="serving"}')

    def run(self) -> RecordedRun:
        time.sleep(1.5)  # for the last sample
        return RecordedRun.read(self.recording)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def wait_for_health(url: str) -> None:
    for _ in range(600):
        with suppress(httpx.HTTPError):
            if httpx.get(f"{url}/health", trust_env=False).status_code == 200:
                return
        time.sleep(0.2)
    raise TimeoutError(f"{url} did not become healthy")


@contextmanager
def run_server(
    *flags: object, model: str = SMALL_MODEL, screen: bool = False
) -> Iterator[RunningServer]:
    """With `screen`, the console is open in a tmux of its own, at 140x40."""
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        where = ["--port", str(port), "--state-dir", folder, "--model", model, *map(str, flags)]
        tmux = ["tmux", "-S", f"{folder}/tmux", "new-session", "-d", "-x", "140", "-y", "40"]
        command = [*tmux, *IQ_CONSOLE, *where] if screen else [*IQ_CONSOLE, "serve", *where]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            wait_for_health(url := f"http://127.0.0.1:{port}")
            pid = int((Path(folder) / "lock").read_text().split()[1].rstrip(","))
            yield RunningServer(url, Path(folder), pid)
        finally:
            stop = [*IQ_CONSOLE, "stop", "--drain", "0", "--state-dir", folder]
            subprocess.run(stop, capture_output=True, check=False)
            process.terminate()
            process.wait()


@contextmanager
def run_llama_server(program: str, settings: str, model: str = SMALL_MODEL) -> Iterator[str]:
    port = free_port()
    where = ["-m", str(pull(model)), "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command = [program, *where, "-t", "2", *settings.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_health(url := f"http://127.0.0.1:{port}")
            yield url
        finally:
            process.terminate()


@contextmanager
def capture_engines() -> Iterator[list[Engine]]:
    """Collects those that replicas open meanwhile, which only a test has reason to touch."""
    engines: list[Engine] = []

    def opening(options: EngineOptions, codec: Codec) -> tuple[Engine, int]:
        engine, kv_tokens = open_engine(options, codec)
        engines.append(engine)
        return engine, kv_tokens

    with mock.patch("scheduler.serving.worker.model_runner.open_engine", opening):
        yield engines


def chat_row(text: str, tokens: int | None = None, at_s: float = 0.0) -> WorkloadRow:
    return WorkloadRow(messages=user_turn(text), max_tokens=tokens, arrival_s=at_s)


def format_ratio(rates: Sequence[float], others: Sequence[float]) -> str:
    """The geometric mean over the rounds, and its 95% interval."""
    logs = [math.log(a / b) for a, b in zip(rates, others, strict=True)]
    low, high = map(math.exp, confidence_interval(logs) or (math.nan, math.nan))
    return f"{math.exp(statistics.fmean(logs)):.2f} ({low:.2f}-{high:.2f})"


def process_status(pid: int) -> dict[str, float]:
    """Memory, threads, descriptors and processor time, from Linux's /proc."""
    process = Path(f"/proc/{pid}")
    fields = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    times = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return {
        "rss_mib": round(int(fields["VmRSS"].split()[0]) / 1024, 1),
        "threads": int(fields["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
        "cpu_s": sum(map(int, times)) / 100,
    }
