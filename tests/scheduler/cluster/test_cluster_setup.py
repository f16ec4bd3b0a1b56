"""Choosing the replicas' resources, and refusing bad flags. Nothing here starts Ray."""

import os
import subprocess
import sys

import pytest
from helpers import cli, until

from scheduler.cluster.driver_messages import ClusterNode, JoinRequest
from scheduler.cluster.node_monitor import cluster_status
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.ray_init import choose_resources, join

JOIN_REQUEST = JoinRequest(ClusterOptions("head:6379"))
CPU_NODE = ClusterNode("a", gpus=0, cores=8)
GPU_NODE = ClusterNode("b", gpus=2, cores=8)


def test_gpus_that_come_late_are_not_taken_for_cores_and_the_operator_is_told(services):
    on_cores, _ = choose_resources(JOIN_REQUEST, [CPU_NODE])
    on_gpus, _ = choose_resources(JOIN_REQUEST, [GPU_NODE])
    assert cluster_status(JOIN_REQUEST, on_gpus, [CPU_NODE, GPU_NODE, GPU_NODE]) == (4, "")
    assert cluster_status(JOIN_REQUEST, on_cores, [CPU_NODE, CPU_NODE]) == (2, "")
    service = services("mock")
    with_late_gpus = cluster_status(JOIN_REQUEST, on_cores, [CPU_NODE, GPU_NODE])
    service.update_cluster_status(1, with_late_gpus.problem)
    statuses = service.bus.request_log.statuses
    assert "Restart the server" in until(lambda: statuses.get("cluster")).text
    service.update_cluster_status(*cluster_status(JOIN_REQUEST, on_cores, [CPU_NODE]))
    until(lambda: statuses["cluster"].ok)


def test_rejoining_keeps_to_gpus_though_only_a_head_without_any_is_back(monkeypatch, tmp_path):
    for step in ("_connect", "_check_nodes"):
        monkeypatch.setattr(f"scheduler.cluster.ray_init.{step}", lambda _: None)
    nodes = {"head": CPU_NODE, "other": GPU_NODE}
    monkeypatch.setattr("scheduler.cluster.ray_init.live_nodes", lambda: nodes)
    first = join(JOIN_REQUEST, tmp_path)
    del nodes["other"]
    again = join(JOIN_REQUEST._replace(earlier=first), tmp_path)
    assert again.resources.gpus == 1 and again.resources.max_replicas(again.nodes) == 0
    assert join(JOIN_REQUEST, tmp_path).resources.gpus == 0


@pytest.mark.parametrize("address", ["", "auto", "ray://head:10001", "head:0", "a b:1"])
def test_an_address_that_is_not_a_heads_is_refused(address):
    flags = ["--model", "mock", "--port", 0, "--predictor", "prompt-length", "--ray", address]
    ran = cli("serve", *flags)
    assert ran.status and "Traceback" not in ran.err
    assert "Give `local`, or the HOST:PORT" in " ".join(ran.err.split())


@pytest.mark.slow
def test_without_the_extra_it_says_what_to_install():
    program = "import sys; sys.modules['ray'] = None; from iq_console.__main__ import main; main()"
    flags = ["serve", "--model", "mock", "--port", "0", "--replicas", "2"]
    ran = subprocess.run(
        [sys.executable, "-c", program, *flags],
        env=os.environ | {"COLUMNS": "200"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode and "`inferqueue[ray]`" in ran.stderr
