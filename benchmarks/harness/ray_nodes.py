"""Starts the nodes of a Ray cluster as the manual does, each in its own network namespace."""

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
from scheduler.cluster.ray_init import OBJECT_STORE_BYTES

HEAD_ADDRESS = f"{LOCAL_ADDRESS}:6379"


@contextmanager
def ray_environment(token: bool = True) -> Iterator[None]:
    """Sets the environment that Ray needs on every node: no telemetry, and a fresh token."""
    with tempfile.TemporaryDirectory() as home:
        # With this file in its home, Ray asks no cloud's metadata service what machine it is on.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
            "RAY_worker_niceness": "0",
        }
        if token:
            variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        with mock.patch.dict(os.environ, variables):
            yield


@contextmanager
def ray_node(address: str, prefix: Sequence[str] = ()) -> Iterator[psutil.Process]:
    """Runs a Ray node with one core, and yields its root process.

    The node at `LOCAL_ADDRESS` is the head. `prefix` runs the command in another namespace.
    """
    if ISOLATED_ENV_VAR not in os.environ:
        raise RuntimeError("Ray is started only in a namespace with no route out")
    with tempfile.TemporaryDirectory() as folder, Path(folder, "output").open("w") as output:
        command = [*prefix, *_start_command(address, folder)]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        root = psutil.Popen(command, stdout=output, stderr=output, env=environment, cwd=folder)
        try:
            while "Ray runtime started" not in Path(output.name).read_text():
                if root.poll() is not None:
                    raise RuntimeError(Path(output.name).read_text())
                time.sleep(0.1)
            yield root
        finally:
            for process in (*root.children(recursive=True), root):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            root.wait()


def _start_command(address: str, folder: str) -> list[str]:
    """Leaves out the autoscaler and the log monitor, which are unused and slow to start."""
    command = [
        str(Path(sys.executable).with_name("ray")),
        "start",
        "--block",
        f"--node-ip-address={address}",
        "--num-cpus=1",
        '--resources={"TPU": 0}',
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        "--include-log-monitor=false",
    ]
    if address != LOCAL_ADDRESS:
        return [*command, f"--address={HEAD_ADDRESS}"]
    return [*command, "--head", "--include-dashboard=false", "--no-monitor", f"--temp-dir={folder}"]


def replica_processes(root: psutil.Process) -> list[psutil.Process]:
    """Returns the replicas' actors below a process. Ray names each process after its class."""
    replicas = []
    for process in root.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::InferQueueReplica"):
                replicas.append(process)
    return replicas
