"""Serves with cancels, switches and pauses for a long time, and checks that nothing leaks.

`real MINUTES` goes over HTTP to the small model. `mock COUNT` sends that many requests to a mock
whose steps take no time. `crowd COUNT` sends the mock clients that stall or leave.
"""

from __future__ import annotations

import json
import os
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.harness.servers import SMALL_MODEL, capture_engines, process_status
from iq_console.server import commands
from iq_console.server.lifecycle import Server
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import EngineOptions
from scheduler.backends.interface import Engine
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.events import OUTCOMES, Mark, Paused, Sample
from scheduler.core.settings import Settings
from scheduler.policies import LIVE
from scheduler.task import Caller, SamplingParams, Task
from workloads.traffic import built_in_prompts

_ROWS = built_in_prompts.all_prompts()
_REPORTS = 10


class Soak:
    def __init__(self, server: Server, engine: Engine) -> None:
        self._engine = engine
        self._server = server
        self._service = server.service
        self._draw = random.Random(0)
        self._seen: Counter[str] = Counter()

    def tell(self, label: str) -> None:
        assert self._service.predictor is not None
        predictor_mib = process_status(self._service.predictor.pid)["rss_mib"]
        counts = dict(self._service.bus.request_log.totals + self._seen)
        print(
            label, process_status(os.getpid()), f"predictor {predictor_mib} MiB", counts, flush=True
        )

    def held(self) -> dict[str, int]:
        """What must be the same before and after."""
        service = self._service
        totals = service.bus.request_log.totals
        with closing(service.bus.subscribe()) as feed:
            samples = [event for event in feed.take() if isinstance(event, Sample)]
        last = samples[-1] if samples else Sample(t=0.0)
        # anyio keeps its few threads for the next request.
        pooled = sum("AnyIO" in thread.name for thread in threading.enumerate())
        held = {
            "cells": last.kv_running + last.kv_paused,
            "slots": last.running + service.in_flight,
            "uncounted": totals["offered"] - sum(totals[outcome] for outcome in OUTCOMES),
            "threads": threading.active_count() - pooled,
            "descriptors": int(process_status(os.getpid())["descriptors"]),
        }
        if isinstance(self._engine, LlamaEngine):  # the mock has no sequences to hold
            held["sequences"] = len(self._engine.sequences.invalid)
        return held

    def _switch(self) -> None:
        self._server.send(commands.SetPolicy(self._draw.choice(list(LIVE))))
        for event in self._server.take_events() or ():
            if isinstance(event, Paused | Mark):
                self._seen["pauses" if isinstance(event, Paused) else "switches"] += 1

    def _connect(self) -> socket.socket:
        host, port = self._service.bus.header.address.split(":")
        row = self._draw.choice(_ROWS)
        stream = self._draw.random() < 0.7
        body = json.dumps({"messages": row.messages, "max_tokens": 200, "stream": stream}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n"
        connection = socket.create_connection((host, int(port)))
        connection.sendall(head % len(body) + b"\r\n" + body)
        return connection

    def real(self, minutes: float) -> None:
        clients: list[socket.socket] = []
        for part in range(1, _REPORTS + 1):
            end = time.monotonic() + 60 * minutes / _REPORTS
            while time.monotonic() < end:
                time.sleep(0.1)
                if self._service.in_flight < 10:
                    clients.append(self._connect())
                if len(clients) > 40:
                    clients.pop(0).close()
                if clients and self._draw.random() < 0.03:
                    clients.pop(self._draw.randrange(len(clients))).close()
                if self._draw.random() < 0.02:
                    self._switch()
            self.tell(f"{part * minutes / _REPORTS:g} min")
        for client in clients:
            client.close()

    def mock(self, count: float) -> None:
        service = self._service
        draw = self._draw
        self._engine.prior_cost = GPU_PRIOR.scaled(0.001, 0.001)
        for sent in range(1, int(count) + 1):
            while service.in_flight > 60:
                time.sleep(0.002)
            row = draw.choice(_ROWS)
            task = Task(
                tokens=service.catalog.find().codec.encode_chat(row.messages),
                prompt_summary=row.prompt_summary,
                sampling=SamplingParams(forced_tokens=draw.randint(1, 40)),
                caller=Caller(tenant=f"t{draw.randrange(5)}"),
            )
            (id,) = service.submit([task])
            if draw.random() < 0.1:
                service.cancel(id - draw.randrange(30), "operator")
            if sent % 500 == 0:
                self._switch()
            if sent % (count // _REPORTS) == 0:
                self.tell(f"{sent} sent")

    def crowd(self, count: float) -> None:
        clients = []
        for _ in range(int(count)):
            clients.append(self._connect())
            time.sleep(0.01)
            if self._draw.random() < 0.3:
                clients.pop(self._draw.randrange(len(clients))).close()
        self.tell(f"{len(clients)} stalled")
        for client in clients:
            client.close()


def main(kind: str, amount: float, state_dir: Path) -> None:
    options = ServerOptions(
        state_dir=state_dir,
        engine=EngineOptions(
            model=SMALL_MODEL if kind == "real" else "mock", kv_tokens=512, threads=1
        ),
        settings=Settings(max_queue=256),
        predictor="distilbert" if kind == "real" else "prompt-length",
        port=0,
    )
    server = Server(options)
    with capture_engines() as engines:
        server.start()
    soak = Soak(server, engines[0])
    while not server.service.ready:
        time.sleep(0.5)
    before = soak.held()
    soak.tell("start")
    {"real": soak.real, "mock": soak.mock, "crowd": soak.crowd}[kind](amount)
    time.sleep(15)
    soak.tell("idle again")
    leaks = {name: count - before[name] for name, count in soak.held().items()}
    server.send(commands.Stop(0))
    server.stopped.wait()
    print("leaked:", leaks, server.failure)
    sys.exit(any(leaks.values()) or bool(server.failure))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], float(sys.argv[2]), Path(scratch))
