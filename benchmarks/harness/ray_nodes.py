"""A Ray cluster as docs/cluster.md sets one up, with namespaces for boxes."""

from __future__ import annotations

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.harness.network_namespaces import ISOLATED_ENV_VAR, LOCAL_ADDRESS

HEAD_ADDRESS = f"{LOCAL_ADDRESS}:6379"


@contextmanager
def ray_environment(token: bool = True) -> Iterator[None]:
    """Gives what starts meanwhile the environment that each box needs."""
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        own = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        }
        if token:
            own |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with mock.patch.dict(os.environ, own):
            yield


@contextmanager
def ray_node(address: str, prefix: Sequence[str] = ()) -> Iterator[psutil.Process]:
    """With one core. The one at FIRST is the head."""
    if ISOLATED_ENV_VAR not in os.environ:
        raise RuntimeError("Ray is started only in a namespace with no route out")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "said").open("w") as said:
        role = ["--head", "--include-dashboard=false", f"--temp-dir={folder}"]
        command = [
            *(*prefix, str(Path(sys.executable).with_name("ray")), "start", "--block"),
            *(role if address == LOCAL_ADDRESS else [f"--address={HEAD_ADDRESS}"]),
            *(f"--node-ip-address={address}", "--num-cpus=1", '--resources={"TPU": 0}'),
            f"--object-store-memory={768 << 20}",
        ]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        started = psutil.Popen(command, stdout=said, stderr=said, env=environment, cwd=folder)
        try:
            while "Ray runtime started" not in (text := Path(said.name).read_text()):
                if started.poll() is not None:
                    raise RuntimeError(text)
                time.sleep(0.1)
            yield started
        finally:
            for process in (*started.children(recursive=True), started):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            started.wait()


def replica_processes(root: psutil.Process) -> list[psutil.Process]:
    """Ray names an actor's process after its class."""
    found = []
    for process in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::InferQueueReplica")
    return found
