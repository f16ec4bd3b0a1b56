"""Serves for a long time with cancellations, policy switches and preemptions, and checks for leaks.

`real MINUTES` sends requests over HTTP to the 135M model. `mock COUNT` submits that many requests
to a mock whose steps take no time. `crowd COUNT` connects clients that never read, or that leave.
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

from benchmarks.harness.measuring import process_status
from benchmarks.harness.servers import SMALL_MODEL, capture_engines, run_server_in_process
from iq_console.server import operator_command_types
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

_PROMPTS = built_in_prompts.all_prompts()
_REPORTS = 10
# After the traffic stops, the server gets this long to finish and free everything.
_SETTLING_S = 15


class Soak:
    """Sends each kind of traffic to a server in this process, and counts what it holds."""

    def __init__(self, server: Server, engine: Engine) -> None:
        self._engine = engine
        self._server = server
        self._service = server.service
        self._rng = random.Random(0)
        self._seen: Counter[str] = Counter()

    def print_status(self, label: str) -> None:
        assert self._service.predictor is not None
        predictor_mib = process_status(self._service.predictor.pid)["rss_mib"]
        counts = dict(self._service.bus.request_log.totals + self._seen)
        print(
            label, process_status(os.getpid()), f"predictor {predictor_mib} MiB", counts, flush=True
        )

    def resources_held(self) -> dict[str, int]:
        """Count the resources that must be the same before the traffic and after it."""
        service = self._service
        totals = service.bus.request_log.totals
        with closing(service.bus.subscribe()) as subscription:
            samples = [event for event in subscription.take() if isinstance(event, Sample)]
        last = samples[-1] if samples else Sample(t=0.0)
        # anyio keeps its few threads for the next request.
        pool_threads = sum("AnyIO" in thread.name for thread in threading.enumerate())
        held = {
            "cells": last.kv_running + last.kv_paused,
            "slots": last.running + service.in_flight,
            "uncounted": totals["offered"] - sum(totals[outcome] for outcome in OUTCOMES),
            "threads": threading.active_count() - pool_threads,
            "descriptors": int(process_status(os.getpid())["descriptors"]),
        }
        if isinstance(self._engine, LlamaEngine):  # The mock has no sequences.
            held["sequences"] = len(self._engine.sequences.invalid)
        return held

    def _switch_policy(self) -> None:
        """Switch to a random policy, and count the preemptions and switches since the last time."""
        self._server.send(operator_command_types.SetPolicy(self._rng.choice(list(LIVE))))
        for event in self._server.take_events() or ():
            if isinstance(event, Paused):
                self._seen["preemptions"] += 1
            elif isinstance(event, Mark):
                self._seen["switches"] += 1

    def _connect(self) -> socket.socket:
        """Send a random chat request on a new connection, and read nothing from it."""
        host, port = self._service.bus.header.address.split(":")
        row = self._rng.choice(_PROMPTS)
        stream = self._rng.random() < 0.7
        body = json.dumps({"messages": row.messages, "max_tokens": 200, "stream": stream}).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n"
        connection = socket.create_connection((host, int(port)))
        connection.sendall(head % len(body) + b"\r\n" + body)
        return connection

    def real(self, minutes: float) -> None:
        """Keep ten HTTP requests in flight, and now and then disconnect a client."""
        clients: list[socket.socket] = []
        for period in range(1, _REPORTS + 1):
            end = time.monotonic() + 60 * minutes / _REPORTS
            while time.monotonic() < end:
                time.sleep(0.1)
                if self._service.in_flight < 10:
                    clients.append(self._connect())
                if len(clients) > 40:
                    clients.pop(0).close()
                if clients and self._rng.random() < 0.03:
                    clients.pop(self._rng.randrange(len(clients))).close()
                if self._rng.random() < 0.02:
                    self._switch_policy()
            self.print_status(f"{period * minutes / _REPORTS:g} min")
        for client in clients:
            client.close()

    def mock(self, count: float) -> None:
        """Submit requests as fast as the service takes them, and cancel about a tenth."""
        service = self._service
        rng = self._rng
        self._engine.prior_cost = GPU_PRIOR.scaled(0.001, 0.001)
        for sent in range(1, int(count) + 1):
            while service.in_flight > 60:
                time.sleep(0.002)
            row = rng.choice(_PROMPTS)
            task = Task(
                tokens=service.catalog.find().codec.encode_chat(row.messages),
                prompt_summary=row.prompt_summary,
                sampling=SamplingParams(forced_tokens=rng.randint(1, 40)),
                caller=Caller(tenant=f"t{rng.randrange(5)}"),
            )
            (id,) = service.submit([task])
            if rng.random() < 0.1:
                service.cancel(id - rng.randrange(30), "operator")
            if sent % 500 == 0:
                self._switch_policy()
            if sent % (count // _REPORTS) == 0:
                self.print_status(f"{sent} sent")

    def crowd(self, count: float) -> None:
        """Connect many clients that never read, and disconnect some of them at once."""
        clients = []
        for _ in range(int(count)):
            clients.append(self._connect())
            time.sleep(0.01)
            if self._rng.random() < 0.3:
                clients.pop(self._rng.randrange(len(clients))).close()
        self.print_status(f"{len(clients)} stalled")
        for client in clients:
            client.close()


def main(kind: str, amount: float, state_dir: Path) -> None:
    model = SMALL_MODEL if kind == "real" else "mock"
    options = ServerOptions(
        state_dir=state_dir,
        engine=EngineOptions(model=model, kv_tokens=512, threads=1),
        settings=Settings(max_queue=256),
        predictor="distilbert" if kind == "real" else "prompt-length",
        port=0,
    )
    with capture_engines() as engines, run_server_in_process(options) as server:
        soak = Soak(server, engines[0])
        send_traffic = {"real": soak.real, "mock": soak.mock, "crowd": soak.crowd}[kind]
        before = soak.resources_held()
        soak.print_status("start")
        send_traffic(amount)
        time.sleep(_SETTLING_S)
        soak.print_status("idle again")
        leaks = {name: count - before[name] for name, count in soak.resources_held().items()}
    print("leaked:", leaks, server.failure)
    if any(leaks.values()) or server.failure:
        sys.exit(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], float(sys.argv[2]), Path(scratch))
