"""Runs the real llama-server and the real Ollama on loopback, as upstreams."""

from __future__ import annotations

import hashlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx

from benchmarks.harness import network_namespaces
from benchmarks.harness.servers import free_port
from scripts.install import TOOLS

_START_TIMEOUT_S = 120


class UpstreamProcess:
    """A server in a process group of its own, which can be killed and started again."""

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        ready_path: str,
        log: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.command = list(command)  # A change takes effect at the next `start`.
        self.environment = dict(environment or {})
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self._ready_path = ready_path
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Start the server on its port, and wait until it is ready."""
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [str(word) for word in self.command],
                env={"PATH": os.defpath, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        deadline = time.monotonic() + _START_TIMEOUT_S
        with httpx.Client(trust_env=False) as client:
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if client.get(self.url + self._ready_path).is_success:
                        return self
                time.sleep(0.05)
        self.stop()
        raise RuntimeError(f"{self.command[0]} did not start: {self.log.read_text()[-2000:]}")

    def send_signal(self, number: int) -> None:
        """Signal the server and the processes that it has started."""
        assert self._process is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def stop(self) -> None:
        """Kill the server, which gives its clients no warning."""
        if self._process is not None:
            self.send_signal(signal.SIGKILL)
            self._process.wait()
            self._process = None


def _installed(prefix: str, name: str) -> Path:
    path = TOOLS / prefix / "bin" / name
    if not path.exists():
        raise FileNotFoundError(f"{name} is missing. Run scripts/install-test-programs.sh.")
    return path


def llama_server(
    model: Path, folder: Path, *flags: object, port: int = 0, program: str | None = None
) -> UpstreamProcess:
    """Describe a llama-server with these flags. The program is conda-forge's unless given."""
    port = port or free_port()
    command = [program or _installed("llama-server", "llama-server"), "--model", model, "--offline"]
    words = [*command, "--host", "127.0.0.1", "--port", port, *flags]
    return UpstreamProcess(
        words, port, "/health", folder / f"llama-server-{port}.log", {"HOME": str(folder)}
    )


def ollama(folder: Path, port: int = 0, **variables: object) -> UpstreamProcess:
    """Describe an Ollama with its store in `folder`. It runs only where there is no route out."""
    if not network_namespaces.is_isolated():
        raise RuntimeError("Ollama may only run in a network namespace of its own.")
    port = port or free_port()
    environment = {
        "HOME": str(folder),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        **{name: str(value) for name, value in variables.items()},
    }
    command = [_installed("test-programs", "ollama"), "serve"]
    return UpstreamProcess(command, port, "/api/version", folder / "ollama.log", environment)


def create_ollama_model(url: str, name: str, weights: Path, **fields: Any) -> None:
    """Add a GGUF file to a running Ollama. The fields are those of its /api/create."""
    content = weights.read_bytes()
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    with httpx.Client(base_url=url, trust_env=False, timeout=_START_TIMEOUT_S) as client:
        client.post(f"/api/blobs/{digest}", content=content).raise_for_status()
        body = {"model": name, "files": {"model.gguf": digest}, "stream": False, **fields}
        client.post("/api/create", json=body).raise_for_status()
