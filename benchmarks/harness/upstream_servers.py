"""Runs the real llama-server and the real Ollama on loopback, as upstreams or to compare with."""

from __future__ import annotations

import hashlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import httpx

from benchmarks.harness import network_namespaces
from benchmarks.harness.servers import SMALL_MODEL, free_port
from scheduler.models.sources.pull import pull
from scripts.install import TOOLS

_START_TIMEOUT_S = 120
_CHATML_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


class UpstreamProcess:
    """A server in a process group of its own, which can be killed and started again."""

    def __init__(
        self,
        command: Sequence[object],
        port: int,
        ready_path: str,
        log: Path,
        environment: Mapping[str, str],
    ) -> None:
        self.command = list(command)  # A change takes effect at the next `start`.
        self.environment = dict(environment)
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
    return UpstreamProcess(words, port, "/health", folder / f"llama-server-{port}.log", os.environ)


@contextmanager
def run_llama_server(program: str | None, flags: str, model: str = SMALL_MODEL) -> Iterator[str]:
    """Run llama-server on two threads with these flags, and yield its URL."""
    with (
        tempfile.TemporaryDirectory() as folder,
        llama_server(pull(model), Path(folder), "-t", 2, *flags.split(), program=program) as server,
    ):
        yield server.url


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


def create_ollama_model(
    url: str, name: str, weights: Path, parameters: Mapping[str, object]
) -> None:
    """Add a GGUF file to a running Ollama, with the ChatML template and these parameters."""
    content = weights.read_bytes()
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    with httpx.Client(base_url=url, trust_env=False, timeout=_START_TIMEOUT_S) as client:
        client.post(f"/api/blobs/{digest}", content=content).raise_for_status()
        body: dict[str, object] = {"model": name, "files": {"model.gguf": digest}, "stream": False}
        body |= {"template": _CHATML_TEMPLATE, "parameters": parameters}
        client.post("/api/create", json=body).raise_for_status()
