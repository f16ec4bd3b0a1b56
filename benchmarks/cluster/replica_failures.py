"""Kills a replica on a second box, or cuts that box off, in the middle of streams."""

from __future__ import annotations

import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.harness.network_namespaces import (
    LOCAL_ADDRESS,
    PEER_ADDRESS,
    PeerNamespace,
    peer_namespace,
)
from benchmarks.harness.ray_nodes import HEAD_ADDRESS, ray_environment, ray_node, replica_processes
from benchmarks.harness.servers import RunningServer, run_server
from scheduler.core.events import RequestRecord

FAULTS = ("kill", "cut")
_SLOTS = 8
_BEGUN_TOKENS = 10
_PATIENCE_S = 120


class TwoBoxes(NamedTuple):
    served: RunningServer
    other: PeerNamespace
    its_ray: psutil.Process


class Aftermath(NamedTuple):
    streams: int
    whole: int  # with every token once, and one end, at the client and in the recording
    moved: int
    longest_gap_s: float


@dataclass
class _Stream:
    """It must write a text that only it knows, or else so many tokens of its own choosing."""

    text: str | None
    tokens: int
    chunks: list[Any] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)

    def read(self, client: httpx.Client) -> None:
        forced = {"grammar": f'root ::= "{self.text}"', "n_predict": 4 * self.tokens}
        free = {"ignore_eos": True, "n_predict": self.tokens}
        body = {"prompt": "Once upon a time", "stream": True} | (forced if self.text else free)
        with client.stream("POST", "/completion", json=body) as response:
            for line in filter(None, response.iter_lines()):
                if line.startswith("data: "):
                    self.chunks.append(json.loads(line.removeprefix("data: ")))
                    self.times_s.append(time.monotonic())

    @property
    def written(self) -> list[int]:
        return [token for chunk in list(self.chunks) for token in chunk.get("tokens", ())]

    def is_whole(self, client: httpx.Client) -> bool:
        if [chunk.get("stop") for chunk in self.chunks] != [False] * len(self.chunks[1:]) + [True]:
            return False
        text = "".join(chunk["content"] for chunk in self.chunks)
        if self.text:
            return text == self.text
        spelled = client.post("/detokenize", json={"tokens": self.written}).json()["content"]
        return len(self.written) == self.tokens and text == spelled


@contextmanager
def two_boxes(model: str) -> Iterator[TwoBoxes]:
    flags = ("--ray", HEAD_ADDRESS, "--slots", _SLOTS, "--kv-tokens", 8192, "--policy", "fifo")
    with (
        peer_namespace() as other,
        ray_environment(),
        ray_node(LOCAL_ADDRESS),
        ray_node(PEER_ADDRESS, other.command_prefix) as its_ray,
        run_server(*flags, "--threads", 1, "--predictor", "prompt-length", model=model) as served,
    ):
        yield TwoBoxes(served, other, its_ray)


def _until(what: str, condition: Any) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"never saw {what}")
        time.sleep(0.05)


def suffer(boxes: TwoBoxes, fault: str, streams: int, tokens: int) -> Aftermath:
    """A box that was cut off comes back as soon as the server has given its replica up."""
    served = boxes.served
    draw = random.Random()
    texts = ("".join(draw.choices("0123456789 ", k=tokens)) for _ in range(streams))
    asked = [_Stream(text if n % 4 < 2 else None, tokens) for n, text in enumerate(texts)]
    with (
        httpx.Client(base_url=served.url, trust_env=False, timeout=_PATIENCE_S) as client,
        ThreadPoolExecutor(streams) as pool,
    ):
        _until("two replicas", lambda: served.replicas_serving == 2)
        before = {record.arrival.id for record in served.run().records}
        reading = [pool.submit(stream.read, client) for stream in asked]
        _until("the streams begin", lambda: all(len(s.written) >= _BEGUN_TOKENS for s in asked))
        if fault == "kill":
            replica_processes(boxes.its_ray)[0].kill()
        else:
            boxes.other.set_connected(False)
            _until("the loss", lambda: served.replicas_serving == 1)
            boxes.other.set_connected(True)
        for one in reading:
            one.result()
        whole = sum(stream.is_whole(client) for stream in asked)
    records: list[RequestRecord] = [r for r in served.run().records if r.arrival.id not in before]
    ended = Counter(record.end and record.end.outcome for record in records)
    return Aftermath(
        streams,
        whole if ended == {"completed": streams} else 0,
        sum(len(record.replicas) > 1 for record in records),
        round(max(b - a for stream in asked for a, b in pairwise(stream.times_s)), 1),
    )
