"""What one dispatcher carries, with MOCK replicas on Ray and every slot wanted."""

from __future__ import annotations

import asyncio
import json
import time
from typing import NamedTuple

import psutil

from benchmarks.harness.servers import RunningServer, run_server

_SLOTS = 8
_SETTLING_S = 6.0
_MEASURED_S = 15.0


class _Reading(NamedTuple):
    t: float
    requests: float
    tokens: float
    server_s: float
    relay_s: float


def _read(served: RunningServer) -> _Reading:
    server = psutil.Process(served.pid)
    (relay,) = (one for one in server.children() if "scheduler.cluster.ray_driver" in one.cmdline())
    return _Reading(
        time.perf_counter(),
        served.metric(r'requests_total{[^}]*outcome="completed"[^}]*}'),
        served.metric(r"replica_output_tokens_total{[^}]*}"),
        *(sum(process.cpu_times()[:2]) for process in (server, relay)),
    )


async def _client(port: int, tokens: int) -> None:
    """One stream after another. It parses nothing, so that it takes little of the cores."""
    asked = {"max_tokens": tokens, "ignore_eos": True, "stream": True}
    body = json.dumps({"messages": [{"role": "user", "content": "Go on."}], **asked})
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            while await reader.read(1 << 16):
                await asyncio.sleep(0.02)
        finally:
            writer.close()


async def _load(served: RunningServer, clients: int, tokens: int) -> _Reading:
    """Each figure for a second."""
    port = int(served.url.rpartition(":")[2])
    tasks = [asyncio.create_task(_client(port, tokens)) for _ in range(clients)]
    readings = []
    for wait_s in (_SETTLING_S, _MEASURED_S):
        await asyncio.sleep(wait_s)
        readings.append(await asyncio.to_thread(_read, served))
    for task in tasks:
        task.cancel()
    changes = [b - a for a, b in zip(*readings, strict=True)]
    return _Reading(*(change / changes[0] for change in changes))


def measure(replicas: int) -> str:
    flags = ("--ray", "local", "--replicas", replicas, "--slots", _SLOTS)
    with run_server(*flags, "--predictor", "prompt-length", model="mock") as served:
        while served.replicas_serving < replicas:
            time.sleep(1)
        clients = replicas * (_SLOTS + 2)
        short, long = (asyncio.run(_load(served, clients, tokens)) for tokens in (1, 1000))
    return (
        f"{replicas} replicas: {short.requests:.0f} requests of one token a second, with "
        f"{short.server_s:.2f} of a core for the server and {short.relay_s:.2f} for its relay; "
        f"{long.tokens:.0f} tokens of long streams, with {long.server_s:.2f} and {long.relay_s:.2f}"
    )
