"""Kills a replica on a second node, or cuts that node off, and checks that streams survive."""

from __future__ import annotations

import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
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
from benchmarks.harness.servers import SMALL_MODEL, RunningServer, run_server
from scheduler.models.sources.pull import pull

FAULTS = ("kill", "cut")
_SLOTS = 8
# The fault comes once every stream has this many tokens.
_TOKENS_BEFORE_FAULT = 10
_TIMEOUT_S = 120


class TwoNodeCluster(NamedTuple):
    """A server with a replica on its own node and another in a second network namespace."""

    server: RunningServer
    peer: PeerNamespace
    peer_ray: psutil.Process


class FaultResult(NamedTuple):
    """How the streams fared through one fault."""

    streams: int
    whole: int  # The streams that had every token once and ended once, also in the recording.
    moved: int  # The streams that went on from another replica.
    longest_gap_s: float


@dataclass
class _Stream:
    """One streamed request, whose answer is either a `forced_text` or `num_tokens` free tokens."""

    forced_text: str | None
    num_tokens: int
    chunks: list[Any] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list)

    def read(self, client: httpx.Client) -> None:
        body: dict[str, Any] = {"prompt": "Once upon a time", "stream": True}
        if self.forced_text:
            body |= {"grammar": f'root ::= "{self.forced_text}"', "n_predict": 4 * self.num_tokens}
        else:
            body |= {"ignore_eos": True, "n_predict": self.num_tokens}
        with client.stream("POST", "/completion", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: "):
                    self.chunks.append(json.loads(line.removeprefix("data: ")))
                    self.times_s.append(time.monotonic())

    @property
    def tokens(self) -> list[int]:
        return [token for chunk in list(self.chunks) for token in chunk.get("tokens", ())]

    def is_whole(self, client: httpx.Client) -> bool:
        """Whether the stream ended exactly once, with no token lost or repeated."""
        stops = [chunk.get("stop") for chunk in self.chunks]
        if stops != [False] * (len(stops) - 1) + [True]:
            return False
        text = "".join(chunk["content"] for chunk in self.chunks)
        if self.forced_text:
            return text == self.forced_text
        detokenized = client.post("/detokenize", json={"tokens": self.tokens}).json()["content"]
        return len(self.tokens) == self.num_tokens and text == detokenized


@contextmanager
def two_node_cluster(model: str) -> Iterator[TwoNodeCluster]:
    """Start a Ray cluster of two nodes, and a server with a replica on each."""
    flags = ("--ray", HEAD_ADDRESS, "--slots", _SLOTS, "--kv-tokens", 8192, "--policy", "fifo")
    with (
        peer_namespace() as peer,
        ray_environment(),
        ray_node(LOCAL_ADDRESS),
        ray_node(PEER_ADDRESS, peer.command_prefix) as peer_ray,
        run_server(*flags, "--threads", 1, "--predictor", "prompt-length", model=model) as server,
    ):
        yield TwoNodeCluster(server, peer, peer_ray)


def _wait_for(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"never saw {what}")
        time.sleep(0.05)


def inject_fault(cluster: TwoNodeCluster, fault: str, streams: int, tokens: int) -> FaultResult:
    """Start streams, inject one of `FAULTS` into the second node, and read the streams to the end.

    A node that was cut off is reconnected as soon as the server has given its replica up.
    """
    server = cluster.server
    rng = random.Random()
    requests = []
    for index in range(streams):
        # Streams alternate in pairs, so that each replica gets both kinds.
        forced_text = "".join(rng.choices("0123456789 ", k=tokens)) if index % 4 < 2 else None
        requests.append(_Stream(forced_text, tokens))
    with (
        httpx.Client(base_url=server.url, trust_env=False, timeout=_TIMEOUT_S) as client,
        ThreadPoolExecutor(streams) as pool,
    ):
        _wait_for("two replicas", lambda: server.replicas_serving == 2)
        earlier_ids = {record.arrival.id for record in server.run().records}
        readers = [pool.submit(stream.read, client) for stream in requests]
        _wait_for(
            "the streams start",
            lambda: all(len(stream.tokens) >= _TOKENS_BEFORE_FAULT for stream in requests),
        )
        if fault == "kill":
            replica_processes(cluster.peer_ray)[0].kill()
        else:
            cluster.peer.set_connected(False)
            _wait_for("the loss", lambda: server.replicas_serving == 1)
            cluster.peer.set_connected(True)
        for reader in readers:
            reader.result()
        whole = sum(1 for stream in requests if stream.is_whole(client))
    records = [r for r in server.run().records if r.arrival.id not in earlier_ids]
    outcomes = Counter(record.end.outcome if record.end else None for record in records)
    gaps_s = [b - a for stream in requests for a, b in pairwise(stream.times_s)]
    return FaultResult(
        streams,
        whole=whole if outcomes == {"completed": streams} else 0,
        moved=sum(1 for record in records if len(record.replicas) > 1),
        longest_gap_s=round(max(gaps_s), 1),
    )


def main() -> None:
    with two_node_cluster(str(pull(SMALL_MODEL))) as cluster:
        for fault in FAULTS:
            print(fault, inject_fault(cluster, fault, streams=8, tokens=400), flush=True)
