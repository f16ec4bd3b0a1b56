"""Faults, injected into a server. The mock keeps the timing out of it."""

import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from helpers import (
    CHAT,
    LONG,
    SHORT,
    http,
    live,
    raw_request,
    submit,
    totals,
    until,
)

from iq_console.api import listener
from scheduler.core.events import OUTCOMES
from scheduler.predictors.cues import Question
from scheduler.serving.job import Job


def test_clients_that_stall_or_leave_hold_up_nobody_and_are_all_counted(servers, monkeypatch):
    monkeypatch.setattr(listener, "STALL_S", 1.0)
    server, draw = servers(settings={"max_queue": 20}), random.Random(0)
    host, port = server.runtime.hub.header.address.split(":")
    silent = socket.create_connection((host, int(port)), timeout=30)
    silent.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: local")
    stalled = [raw_request(server, LONG | {"stream": True}) for _ in range(4)]
    until(lambda: len(live(server)) == 4)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    crowd = [raw_request(server, LONG | {"stream": draw.random() < 0.5}) for _ in range(150)]
    until(lambda: totals(server)["rejected"] == 130)
    for connection in draw.sample(crowd + stalled, 154):
        connection.close()
    until(lambda: not live(server))
    assert totals(server)["offered"] == sum(totals(server)[outcome] for outcome in OUTCOMES) == 155
    with silent, pytest.raises((ConnectionResetError, EOFError)):
        raise EOFError if silent.recv(1) == b"" else AssertionError


def test_a_client_that_stops_reading_is_dropped(servers, monkeypatch):
    monkeypatch.setattr(listener, "STALL_S", 0.5)
    server = servers()
    monkeypatch.setattr(server.runtime.engine.codec, "pieces", [b"x" * 100_000] * 4096)
    with raw_request(server, LONG | {"stream": True}):
        until(lambda: totals(server)["cancelled"] == 1)


@pytest.mark.parametrize("fault", ["dead", "stuck"])
def test_a_lost_worker_turns_health_red_and_ends_every_client(servers, monkeypatch, fault):
    server, released = servers(slots=1), threading.Event()
    until(lambda: http(server, "GET", "/health").status_code == 200)

    def execute(plan):
        if fault == "stuck":
            released.wait(60)
        raise RuntimeError("injected")

    with ThreadPoolExecutor(2) as pool:
        asked = [pool.submit(http, server, "POST", CHAT, json=LONG) for _ in range(2)]
        until(lambda: len(live(server)) == 2)
        monkeypatch.setattr("scheduler.serving.runtime.STUCK_AFTER_S", 0.5)
        monkeypatch.setattr(server.runtime.engine, "execute", execute)
        assert [future.result().status_code for future in asked] == [500, 500]
    released.set()
    assert http(server, "GET", "/health").json()["status"] == "failed"
    assert http(server, "POST", CHAT, json=SHORT).status_code == 500
    assert totals(server)["offered"] == totals(server)["failed"] == 3


def test_a_machine_that_stood_still_for_an_hour_is_no_stuck_worker(servers, monkeypatch):
    server, stepping, released = servers(), threading.Event(), threading.Event()
    execute = server.runtime.engine.execute

    def interrupted(plan):
        stepping.set()
        released.wait(60)
        return execute(plan)

    monkeypatch.setattr(server.runtime.engine, "execute", interrupted)
    asked = submit(server.runtime, "Hi.", 2)
    assert stepping.wait(60)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
    monkeypatch.setattr("scheduler.serving.runtime.time", later)
    server.runtime.watch()
    released.set()
    assert asked.wait().outcome == "completed"


def test_a_listener_that_fails_is_logged_and_the_others_still_hear(servers):
    server = servers()
    feed = server.runtime.hub.subscribe()
    server.runtime.submit(Job(tokens=[1], question=Question("", 0), listener=lambda _: 1 / 0))
    assert submit(server.runtime, "Hi.", 2).wait().outcome == "completed"
    assert any("ZeroDivisionError" in getattr(event, "text", "") for event in feed.take())


def test_a_dead_predictor_is_said_and_restarted_while_serving_goes_on(servers):
    server = servers()
    until(lambda: server.runtime.ready)
    statuses = server.runtime.hub.ledger.statuses
    os.kill(server.runtime.worker.predictor.pid, signal.SIGKILL)
    until(lambda: "prior" in statuses["predictor"].text and not statuses["predictor"].ok)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    until(lambda: statuses["predictor"].ok)


def test_a_slow_predictor_is_said_and_never_waited_for(servers, monkeypatch):
    monkeypatch.setattr("scheduler.predictors.link._SLOW_S", 0.2)
    server = servers()
    until(lambda: server.runtime.ready)
    statuses, pid = server.runtime.hub.ledger.statuses, server.runtime.worker.predictor.pid
    os.kill(pid, signal.SIGSTOP)
    assert http(server, "POST", CHAT, json=SHORT).status_code == 200
    until(lambda: "slow" in statuses["predictor"].text)
    os.kill(pid, signal.SIGCONT)
    until(lambda: statuses["predictor"].ok)


def test_a_full_disk_an_unwritable_state_and_a_clock_jump_do_not_stop_serving(
    servers, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    server = servers(state_dir=tmp_path / "file" / "state", record=type(tmp_path)("/dev/full"))
    monkeypatch.setattr("time.time", lambda: 1e9)
    reply = http(server, "POST", CHAT, json=SHORT).json()
    assert 0 <= reply["inferqueue"]["wait_s"] < 60
    statuses = server.runtime.hub.ledger.statuses
    assert (
        "No space left" in statuses["recording"].text
        and "Not a directory" in statuses["state"].text
    )
