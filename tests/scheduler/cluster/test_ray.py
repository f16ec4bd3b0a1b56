"""Real Ray, and real processes. Each test that starts it runs in a namespace with no route out."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
from helpers import CHAT, SHORT, cli, until

from benchmarks import outages
from benchmarks.boxes import HEAD, box, operator_of_ray, replicas_under
from benchmarks.common import serving
from benchmarks.namespaces import FIRST, SECOND, attempts_to_leave, neighbour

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
def test_a_local_cluster_keeps_to_loopback_and_ends_with_its_server():
    with serving("--replicas", 2, "--ray", "local", "--slots", 1, *LIGHT, model="mock") as served:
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
        assert len(replicas_under(server)) == 2
        server.kill()
        until(lambda: not alive(started))
    assert attempts_to_leave() == 0
    with socket.socket() as probe, pytest.raises(OSError, match="unreachable"):
        probe.connect((SECOND, 1))  # which is not plugged in
    assert attempts_to_leave() > 0


@pytest.mark.cluster
def test_streams_go_on_when_a_replica_on_another_box_is_killed_or_cut_off(gguf):
    with outages.two_boxes(str(gguf)) as boxes:
        for fault in outages.FAULTS:
            found = outages.suffer(boxes, fault, streams=8, tokens=60)
            assert found.whole == 8 and found.moved > 0, fault
        until(lambda: states(boxes.served) == ["serving"] * 2)
        replicas = replicas_under(psutil.Process())
        psutil.Process(boxes.served.pid).kill()
        until(lambda: replicas and not alive(replicas))


def refusal(*flags):
    ran = cli("serve", "--model", "mock", "--port", 0, *LIGHT, *flags)
    assert ran.status and "Traceback" not in ran.err
    return " ".join(ran.err.split())


@pytest.mark.cluster
def test_joining_takes_the_token_and_a_new_box_brings_a_replica(monkeypatch):
    with neighbour() as other, operator_of_ray(), box(FIRST):
        with monkeypatch.context() as patch:
            patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
            assert "was not given its token" in refusal("--ray", HEAD)
        with serving("--ray", HEAD, *LIGHT, model="mock") as served:
            assert states(served) == ["serving"]
            with box(SECOND, other.prefix):
                until(lambda: states(served) == ["serving"] * 2)
                assert ask(served).status_code == 200


@pytest.mark.cluster
def test_a_cluster_without_a_token_needs_the_flag(monkeypatch):
    with neighbour(), operator_of_ray(token=False):
        assert "Cannot reach a cluster" in refusal("--ray", HEAD, "--allow-tokenless")
        with box(FIRST):
            assert "There is no token" in refusal("--ray", HEAD)
            with monkeypatch.context() as patch:
                patch.setenv("RAY_AUTH_TOKEN", "0" * 64)
                assert "asks for no token" in refusal("--ray", HEAD)
            ran = cli("doctor", "--model", "mock", "--ray", HEAD, "--allow-tokenless", "--json")
            assert f"{FIRST} has 0 GPUs and 1 cores" in ran.out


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
