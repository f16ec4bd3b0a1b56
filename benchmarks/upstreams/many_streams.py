"""Carries 256 streams of 100 tokens a second from a stand-in, with InferQueue held to one core.

All of InferQueue's processes share that core. The stand-in and the client have the other cores.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import statistics
import sys
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np

from benchmarks.harness.measuring import cpu_s_with_children
from benchmarks.upstreams.comparison import (
    DIRECT,
    SIDES,
    THROUGH,
    Comparison,
    Figures,
    in_turn,
    verdict,
)
from benchmarks.upstreams.free_upstream import MODEL, TOKENS_PER_S

_STREAMS = 256
_TOKENS = 10 * TOKENS_PER_S
_TIMEOUT_S = 120
_SENT_AT = re.compile(rb'"content": ?" ([\d.]+)"')
# The streams count as carried if they keep this share of their rate, and their tokens this delay.
_RATE_TARGET = 0.97
_DELAY_TARGET_MS = 100


class _Client(asyncio.Protocol):
    """Reads one stream. An HTTP library would take more CPU time than what is being measured."""

    def __init__(self) -> None:
        self.reads: list[tuple[float, bytes]] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.monotonic(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()

    def tokens(self) -> list[tuple[float, float]]:
        """Return when each token was sent by the stand-in, and when it arrived here."""
        times = []
        unread = b""
        for arrived_s, data in self.reads:
            lines, _, unread = (unread + data).rpartition(b"\n")
            times += [(float(sent_s), arrived_s) for sent_s in _SENT_AT.findall(lines)]
        return times


async def _stream(url: str, number: int) -> _Client:
    messages = [{"role": "user", "content": f"Tell story number {number}."}]
    body = json.dumps({"model": MODEL, "messages": messages, "max_tokens": _TOKENS, "stream": True})
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    loop = asyncio.get_running_loop()
    transport, client = await loop.create_connection(_Client, "127.0.0.1", urlsplit(url).port or 0)
    transport.write((head + body).encode())
    await client.closed.wait()
    return client


async def _all_streams(url: str, first_number: int) -> list[_Client]:
    async with asyncio.timeout(_TIMEOUT_S):
        return await asyncio.gather(*(_stream(url, first_number + i) for i in range(_STREAMS)))


def _figures(clients: list[_Client], began_s: float) -> Figures:
    streams = [client.tokens() for client in clients]
    if any(len(tokens) != _TOKENS for tokens in streams):
        raise RuntimeError(f"Only {sum(map(len, streams))} of {_STREAMS * _TOKENS} tokens came.")
    sent_s, arrived_s = np.moveaxis(np.array(streams), 2, 0)
    starts_s = arrived_s[:, 0]
    ends_s = arrived_s[:, -1]
    delays_ms = 1000 * (arrived_s - sent_s)
    return {
        "at once": max(int(((starts_s <= at_s) & (at_s < ends_s)).sum()) for at_s in starts_s),
        "all started s": float(starts_s.max() - began_s),
        "slowest rate": float((_TOKENS - 1) / (ends_s - starts_s).max()),
        "delay p50": float(np.percentile(delays_ms, 50)),
        "delay p99": float(np.percentile(delays_ms, 99)),
    }


def measure(comparison: Comparison) -> None:
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        sys.exit("This needs a core for InferQueue, and another for the stand-in and the client.")
    with ExitStack() as stack:
        # A new process inherits the cores that this one may use.
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, cores - {min(cores)})
        url = stack.enter_context(comparison.run_upstream())
        os.sched_setaffinity(0, {min(cores)})
        server, _ = stack.enter_context(comparison.run_inferqueue(url, "--slots", _STREAMS))
        os.sched_setaffinity(0, cores - {min(cores)})
        urls = {DIRECT: url, THROUGH: server.url}
        for number in comparison.remaining():
            figures: Figures = {}
            for side in in_turn(SIDES, number):
                began_s = time.monotonic()
                before_s = cpu_s_with_children(server.parent_pid)
                clients = asyncio.run(_all_streams(urls[side], number * _STREAMS))
                used_s = cpu_s_with_children(server.parent_pid) - before_s
                load = {"cores": used_s / (time.monotonic() - began_s)}
                of_side = _figures(clients, began_s) | load
                figures |= {f"{side} {name}": value for name, value in of_side.items()}
            comparison.save(figures)


def report(comparison: Comparison) -> None:
    mean = {name: statistics.fmean(comparison.column(name)) for name in comparison.saved()[0]}
    for side in SIDES:
        print(
            f"  {side}: {mean[f'{side} at once']:.0f} streams at once, all started after "
            f"{mean[f'{side} all started s']:.2f} s, the slowest at "
            f"{mean[f'{side} slowest rate']:.1f} tokens/s. A token's delay: "
            f"{mean[f'{side} delay p50']:.1f} ms, p99 {mean[f'{side} delay p99']:.1f} ms"
        )
    print(f"  InferQueue used {mean[f'{THROUGH} cores']:.0%} of its core.")
    rate = _RATE_TARGET * TOKENS_PER_S
    is_met = (
        mean[f"{THROUGH} at once"] == _STREAMS
        and mean[f"{THROUGH} slowest rate"] >= rate
        and mean[f"{THROUGH} delay p99"] <= _DELAY_TARGET_MS
    )
    target = f"{_STREAMS} at once, at {rate:.0f} tokens/s, with a p99 of {_DELAY_TARGET_MS} ms"
    print(verdict(is_met, target))
