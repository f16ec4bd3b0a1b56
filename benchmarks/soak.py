"""Serves with cancels, switches and pauses for a long time, and checks that nothing leaks.

`real MINUTES` goes over HTTP to the small model. `mock COUNT` sends that many requests to a mock
whose steps take no time. `crowd` sends 1,000 clients that stall or leave, far over capacity.
"""

from __future__ import annotations

import json
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import MODEL, status_of
from iq_console import commands
from iq_console.server import Server, ServerOptions
from scheduler.backends.engine import Sampling
from scheduler.core.cost import GPU_PRIOR
from scheduler.core.events import OUTCOMES
from scheduler.core.settings import Settings
from scheduler.policies import LIVE
from scheduler.runtime.engines import EngineOptions
from scheduler.runtime.job import Job
from workloads import prompts

_draw = random.Random(0)
_ROWS = prompts.built_in()


def _connect(server: Server) -> socket.socket:
    host, port = server.runtime.hub.header.address.split(":")
    fields = {
        "messages": _draw.choice(_ROWS).messages,
        "max_tokens": 200,
        "stream": _draw.random() < 0.7,
    }
    body = json.dumps(fields).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    connection = socket.create_connection((host, int(port)))
    connection.sendall(head % len(body) + body)
    return connection


def _tell(server: Server, label: str) -> None:
    print(label, status_of(os.getpid()), dict(server.runtime.hub.ledger.totals), flush=True)


def real(server: Server, minutes: float) -> None:
    clients: list[socket.socket] = []
    for sixth in range(1, 7):
        end = time.monotonic() + 10 * minutes
        while time.monotonic() < end:
            time.sleep(0.1)
            if server.runtime.in_flight < 10:
                clients.append(_connect(server))
            if len(clients) > 40 or (clients and _draw.random() < 0.03):
                clients.pop(0 if len(clients) > 40 else _draw.randrange(len(clients))).close()
            if _draw.random() < 0.02:
                server.send(commands.SetPolicy(_draw.choice(list(LIVE))))
        _tell(server, f"{sixth * minutes / 6:g} min")
    for client in clients:
        client.close()


def mock(server: Server, count: float) -> None:
    runtime = server.runtime
    runtime.engine.prior = GPU_PRIOR.scaled(0.001, 0.001)
    for sent in range(1, int(count) + 1):
        while runtime.in_flight > 60:
            time.sleep(0.002)
        row, sampling = _draw.choice(_ROWS), Sampling(forced_tokens=_draw.randint(1, 40))
        tokens = runtime.engine.codec.encode_chat(row.messages)
        id = runtime.submit(
            Job(
                tokens=tokens,
                question=row.question,
                sampling=sampling,
                tenant=f"t{_draw.randrange(5)}",
            )
        )
        if _draw.random() < 0.1:
            runtime.cancel(id - _draw.randrange(30), "operator")
        if sent % 500 == 0:
            server.send(commands.SetPolicy(_draw.choice(list(LIVE))))
        if sent % (count // 5) == 0:
            _tell(server, f"{sent} sent")


def crowd(server: Server, count: float) -> None:
    clients = []
    for _ in range(int(count)):
        clients.append(_connect(server))
        time.sleep(0.01)
        if _draw.random() < 0.3:
            clients.pop(_draw.randrange(len(clients))).close()
    _tell(server, f"{len(clients)} stalled")
    clients += [_connect(server) for _ in range(20)]  # so that the queue is surely full
    time.sleep(0.05)
    began = time.perf_counter()
    with _connect(server) as probe:
        print(probe.recv(30), f"after {1000 * (time.perf_counter() - began):.0f} ms")
    for client in clients:
        client.close()


def main(kind: str, amount: float, state_dir: Path) -> None:
    options = ServerOptions(
        state_dir=state_dir,
        engine=EngineOptions(model=MODEL if kind == "real" else "mock", kv_tokens=512, threads=1),
        settings=Settings(max_queue=256),
        predictor="distilbert" if kind == "real" else "prompt-length",
        port=0,
    )
    server = Server(options)
    server.stop_watching()
    time.sleep(10)
    _tell(server, "start")
    {"real": real, "mock": mock, "crowd": crowd}[kind](server, amount)
    time.sleep(15)
    _tell(server, "idle again")
    view, totals = server.runtime.worker.scheduler.view, server.runtime.hub.ledger.totals
    leaks = {
        "cells": view.pool.capacity - view.pool.available + view.pool.host_cells,
        "slots": len(view.running) + server.runtime.in_flight,
        "uncounted requests": totals["offered"] - sum(totals[outcome] for outcome in OUTCOMES),
    }
    server.send(commands.Stop(0))
    server.stopped.wait()
    print(leaks, server.failure)
    sys.exit(any(leaks.values()) or bool(server.failure))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], float(sys.argv[2]) if len(sys.argv) > 2 else 1000, Path(scratch))
