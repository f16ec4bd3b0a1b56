"""Real Ray, and real processes. Each test that starts it runs in a namespace with no route out."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
from helpers import CHAT, SHORT, cli, until

from benchmarks.cluster import replica_failures
from benchmarks.harness.network_namespaces import (
    LOCAL_ADDRESS,
    PEER_ADDRESS,
    count_unroutable_packets,
    peer_namespace,
)
from benchmarks.harness.ray_nodes import HEAD_ADDRESS, ray_environment, ray_node, replica_processes
from benchmarks.harness.servers import run_server
from scheduler.cluster.driver_messages import JoinRequest, Node
from scheduler.cluster.node_monitor import cluster_status
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.ray_init import choose_resources, join

LIGHT = ("--predictor", "prompt-length")


def states(served):
    return list(cli("status", "--state-dir", served.state_dir, "--json").json["replicas"].values())


def ask(served, body=SHORT):
    return httpx.post(served.url + CHAT, json=body, trust_env=False, timeout=120)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


@pytest.mark.cluster
def test_a_local_cluster_keeps_to_loopback_and_ends_with_its_server(monkeypatch, tmp_path):
    (deep := tmp_path / ("too-long-for-a-socket" * 4)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    with run_server(
        "--replicas", 2, "--ray", "local", "--slots", 1, *LIGHT, model="mock"
    ) as served:
        until(lambda: states(served) == ["serving"] * 2)
        body = SHORT | {"max_tokens": 80, "ignore_eos": True}
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(ask, [served] * 4, [body] * 4))
        assert {one.json()["usage"]["completion_tokens"] for one in answers} == {80}
        assert {name for record in served.run().records for name in record.replicas} == {"1", "2"}
        listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"]
        assert len(listening) > 4
        assert {ip.removeprefix("::ffff:") for ip in listening} <= {"127.0.0.1", "::1"}
        server = psutil.Process(served.pid)
        assert not any("/ray/" in mapped.path for mapped in server.memory_maps())
        started = server.children(recursive=True)
        assert len(replica_processes(server)) == 2
        server.kill()
        until(lambda: not alive(started))
    assert count_unroutable_packets() == 0
    with socket.socket() as probe, pytest.raises(OSError, match="unreachable"):
        probe.connect((PEER_ADDRESS, 1))  # which is not plugged in
    assert count_unroutable_packets() > 0


@pytest.mark.cluster
def test_streams_go_on_when_a_replica_on_another_box_is_killed_or_cut_off(gguf):
    with replica_failures.two_boxes(str(gguf)) as boxes:
        for fault in replica_failures.FAULTS:
            found = replica_failures.suffer(boxes, fault, streams=8, tokens=60)
            assert found.whole == 8 and found.moved > 0, fault
        until(lambda: states(boxes.served) == ["serving"] * 2)
        replicas = replica_processes(psutil.Process())
        psutil.Process(boxes.served.pid).kill()
        until(lambda: replicas and not alive(replicas))


def refusal(*flags):
    ran = cli("serve", "--model", "mock", "--port", 0, *LIGHT, *flags)
    assert ran.status and "Traceback" not in ran.err
    return " ".join(ran.err.split())


@pytest.mark.cluster
def test_a_local_ray_that_dies_is_started_again_and_leaves_nothing_behind(monkeypatch):
    for name, value in (("initial_delay_ms", 0), ("period_ms", 300), ("failure_threshold", 3)):
        monkeypatch.setenv(f"RAY_health_check_{name}", str(value))
    folders = Path(tempfile.gettempdir()).glob
    with run_server("--ray", "local", *LIGHT, model="mock") as served:
        first = psutil.Process(served.pid).children(recursive=True)
        (raylet,) = (one for one in first if one.name() == "raylet")
        assert len(list(folders("iq*"))) == 1
        raylet.kill()
        until(lambda: not served.replicas_serving)
        assert ask(served).status_code == 200
    until(lambda: not alive(first) and not list(folders("iq*")))


@pytest.mark.cluster
def test_joining_takes_the_token_and_a_new_box_brings_a_replica(monkeypatch):
    with peer_namespace() as other, ray_environment(), ray_node(LOCAL_ADDRESS):
        with monkeypatch.context() as patch:
            patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
            assert "was not given its token" in refusal("--ray", HEAD_ADDRESS)
        with run_server("--ray", HEAD_ADDRESS, *LIGHT, model="mock") as served:
            assert states(served) == ["serving"]
            with ray_node(PEER_ADDRESS, other.command_prefix):
                until(lambda: states(served) == ["serving"] * 2)
                assert ask(served).status_code == 200


@pytest.mark.cluster
def test_a_cluster_without_a_token_needs_the_flag(monkeypatch):
    with peer_namespace(), ray_environment(token=False):
        assert "Cannot reach a cluster" in refusal("--ray", HEAD_ADDRESS, "--allow-tokenless")
        with ray_node(LOCAL_ADDRESS):
            assert "There is no token" in refusal("--ray", HEAD_ADDRESS)
            with monkeypatch.context() as patch:
                patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
                assert "asks for no token" in refusal("--ray", HEAD_ADDRESS)
            ran = cli(
                "doctor", "--model", "mock", "--ray", HEAD_ADDRESS, "--allow-tokenless", "--json"
            )
            assert f"{LOCAL_ADDRESS} (GPUs: 0, cores: 1)" in ran.out


def test_gpus_that_come_late_are_not_taken_for_cores_and_the_operator_is_told(services):
    joining = JoinRequest(ClusterOptions("head:6379", None, False))
    cpu = Node("a", gpus=0, cores=8)
    gpus = Node("b", gpus=2, cores=8)
    on_cores, on_gpus = (choose_resources(joining, (first,))[0] for first in (cpu, gpus))
    assert cluster_status(joining, on_gpus, (cpu, gpus, gpus)) == (4, "")
    assert cluster_status(joining, on_cores, (cpu, cpu)) == (2, "")
    service = services("mock")
    service.update_cluster_status(1, cluster_status(joining, on_cores, (cpu, gpus)).trouble)
    statuses = service.bus.request_log.statuses
    assert "Restart the server" in until(lambda: statuses.get("cluster")).text
    service.update_cluster_status(*cluster_status(joining, on_cores, (cpu,)))
    until(lambda: statuses["cluster"].ok)


def test_rejoining_keeps_to_gpus_though_only_a_head_without_any_is_back(monkeypatch, tmp_path):
    for step in ("_connect", "_inspect"):
        monkeypatch.setattr(f"scheduler.cluster.ray_init.{step}", lambda _: None)
    found = {"head": Node("a", gpus=0, cores=8), "other": Node("b", gpus=2, cores=8)}
    monkeypatch.setattr("scheduler.cluster.ray_init.nodes", lambda: found)
    first = join(joining := JoinRequest(ClusterOptions("head:6379")), tmp_path)
    del found["other"]
    again = join(joining._replace(earlier=first), tmp_path)
    assert again.resources.gpus == 1 and again.resources.max_replicas(again.nodes) == 0
    assert join(joining, tmp_path).resources.gpus == 0


@pytest.mark.cluster
def test_doctor_counts_the_places_and_the_memory_that_replicas_need(gguf, monkeypatch):
    def cluster(joining):
        found = (Node("a", gpus=0, cores=1), Node("b", gpus=0, cores=1))
        return mock.Mock(
            joined=(found, joining.options.replicas, *choose_resources(joining, found))
        )

    def check(name, *flags):
        ran = cli("doctor", "--model", gguf, "--port", 0, "--json", *flags)
        return json.loads(ran.out)["checks"][name]

    monkeypatch.setattr("iq_console.cli.server.doctor_checks.Cluster", cluster)
    monkeypatch.setattr("scheduler.models.hardware.host_memory_limits.total_bytes", lambda: 4 << 30)
    three = check("replicas", "--ray", HEAD_ADDRESS, "--replicas", 3, "--threads", 1)
    assert not three["ok"] and "Only 2 of 3 replicas have a place" in three["text"]
    assert [check("memory", "--replicas", count)["ok"] for count in (2, 16)] == [True, False]


@pytest.mark.parametrize("address", ["", "auto", "ray://head:10001", "head:0", "a b:1"])
def test_an_address_that_is_not_a_heads_is_refused(address):
    assert "Give `local`, or the HOST:PORT" in refusal("--ray", address)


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
