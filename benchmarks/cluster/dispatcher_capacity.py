"""Measures the requests and tokens a second that one dispatcher carries, with mock replicas."""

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


class _Counters(NamedTuple):
    """A server's running totals at one moment, or their rates of change."""

    wall_s: float
    requests: float
    tokens: float
    server_cpu_s: float
    driver_cpu_s: float  # The CPU time of the process that is Ray's driver.


def _read_counters(server: RunningServer) -> _Counters:
    process = psutil.Process(server.pid)
    (driver,) = (p for p in process.children() if "scheduler.cluster.ray_driver" in p.cmdline())
    return _Counters(
        wall_s=time.perf_counter(),
        requests=server.metric(r'requests_total{[^}]*outcome="completed"[^}]*}'),
        tokens=server.metric(r"replica_output_tokens_total{[^}]*}"),
        server_cpu_s=sum(process.cpu_times()[:2]),
        driver_cpu_s=sum(driver.cpu_times()[:2]),
    )


async def _stream_forever(port: int, max_tokens: int) -> None:
    """Request one stream after another. Nothing is parsed, so the client takes little CPU time."""
    fields = {"max_tokens": max_tokens, "ignore_eos": True, "stream": True}
    body = json.dumps({"messages": [{"role": "user", "content": "Go on."}], **fields})
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            while await reader.read(1 << 16):
                await asyncio.sleep(0.02)
        finally:
            writer.close()


async def _rates_under_load(server: RunningServer, clients: int, max_tokens: int) -> _Counters:
    """Return how much each counter grows in a second while this many clients stream."""
    port = int(server.url.rpartition(":")[2])
    tasks = [asyncio.create_task(_stream_forever(port, max_tokens)) for _ in range(clients)]
    await asyncio.sleep(_SETTLING_S)
    before = await asyncio.to_thread(_read_counters, server)
    await asyncio.sleep(_MEASURED_S)
    after = await asyncio.to_thread(_read_counters, server)
    for task in tasks:
        task.cancel()
    elapsed_s = after.wall_s - before.wall_s
    return _Counters(*((new - old) / elapsed_s for old, new in zip(before, after, strict=True)))


def measure(replicas: int) -> str:
    """Keep every slot busy, first with one-token answers and then with long streams."""
    flags = ("--ray", "local", "--replicas", replicas, "--slots", _SLOTS)
    with run_server(*flags, "--predictor", "prompt-length", model="mock") as server:
        while server.replicas_serving < replicas:
            time.sleep(1)
        clients = replicas * (_SLOTS + 2)
        short = asyncio.run(_rates_under_load(server, clients, max_tokens=1))
        long = asyncio.run(_rates_under_load(server, clients, max_tokens=1000))
    return (
        f"{replicas} replicas: {short.requests:.0f} requests of one token a second, with "
        f"{short.server_cpu_s:.2f} of a core for the server and {short.driver_cpu_s:.2f} for Ray's "
        f"driver; {long.tokens:.0f} tokens of long streams, with {long.server_cpu_s:.2f} and "
        f"{long.driver_cpu_s:.2f}"
    )


def main() -> None:
    for replicas in (2, 4, 8, 16, 32, 64):
        print(measure(replicas), flush=True)
