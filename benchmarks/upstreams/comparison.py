"""Starts the two sides of a comparison, and saves its rounds so that a run can be continued."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.harness import upstream_servers
from benchmarks.harness.measuring import chat_row
from benchmarks.harness.servers import SMALL_MODEL, RunningServer, run_server
from benchmarks.upstreams.free_upstream import run_free_upstream
from iq_console.server.api_key_editing import add_key
from scheduler.models.sources.pull import pull
from workloads.traffic.http_benchmark import BenchResult, BenchTarget
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow

DIRECT = "direct"
THROUGH = "through"
SIDES = (DIRECT, THROUGH)
REAL_UPSTREAMS = ("llama-server", "Ollama")
FREE_UPSTREAM = "stand-in"
_CONTEXT_TOKENS = 2048  # Each slot has this much of the KV cache.

Figures = dict[str, float]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Comparison:
    """One target on one upstream. Its rounds are saved in `results`, beside those of others."""

    target: str
    upstream: str
    rounds: int
    results: Path
    slots: int  # The upstream has this many slots when InferQueue is in front of it.
    threads: int  # The upstream's.
    long_tokens: int  # This is the length of a long answer.
    llama_server: str | None
    flags: Sequence[str]  # These are further flags for InferQueue.

    @property
    def title(self) -> str:
        source = "MOCK" if self.upstream == FREE_UPSTREAM else "REAL"
        return f"{source} {self.target}, {self.upstream}, {len(self.saved())} rounds"

    @property
    def _key(self) -> str:
        program = self.llama_server if self.upstream == "llama-server" else None
        sizes = f"{self.threads} threads, {self.slots} slots, {self.long_tokens} tokens"
        return " ".join([self.target, program or self.upstream, sizes, *self.flags])

    def _read(self) -> dict[str, list[Figures]]:
        return json.loads(self.results.read_text()) if self.results.exists() else {}

    def saved(self) -> list[Figures]:
        return self._read().get(self._key, [])

    def remaining(self) -> range:
        """Return the numbers of the rounds that have not been saved yet."""
        return range(len(self.saved()), self.rounds)

    def save(self, figures: Figures) -> None:
        """Save one whole round, so that the figures that are compared come from the same minute."""
        everything = self._read()
        everything.setdefault(self._key, []).append(figures)
        partial = self.results.with_suffix(".partial")
        partial.write_text(json.dumps(everything, indent=1))
        partial.replace(self.results)

    def column(self, name: str) -> list[float]:
        return [figures[name] for figures in self.saved()]

    @contextmanager
    def run_upstream(self, slots: int | None = None) -> Iterator[str]:
        """Run the upstream with the 135M model loaded, and yield its URL."""
        with self._start_upstream(slots or self.slots) as url:
            send(BenchTarget(url), [chat_row("Hello.", 4)], seed=0)
            yield url

    @contextmanager
    def _start_upstream(self, slots: int) -> Iterator[str]:
        if self.upstream == FREE_UPSTREAM:
            with run_free_upstream() as url:
                yield url
        elif self.upstream == "llama-server":
            flags = f"-np {slots} -c {slots * _CONTEXT_TOKENS} -kvu -fa on -t {self.threads}"
            with upstream_servers.run_llama_server(self.llama_server, flags) as url:
                yield url
        else:
            with (
                tempfile.TemporaryDirectory() as folder,
                upstream_servers.ollama(Path(folder), OLLAMA_NUM_PARALLEL=slots) as ollama,
            ):
                parameters = {"num_thread": self.threads, "num_ctx": _CONTEXT_TOKENS}
                upstream_servers.create_ollama_model(
                    ollama.url, "small", pull(SMALL_MODEL), parameters
                )
                yield ollama.url

    @contextmanager
    def run_inferqueue(
        self, upstream_url: str, *flags: object, tenants: Sequence[str] = ()
    ) -> Iterator[tuple[RunningServer, list[str]]]:
        """Run a fresh InferQueue in front of an upstream, and yield it with each tenant's key."""
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder) / "config.toml"
            config.touch()
            keys = [add_key(config, tenant=tenant) for tenant in tenants]
            words = ["--upstream", upstream_url, "--config", config, *flags, *self.flags]
            with run_server(*words, model=None) as server:
                yield server, keys


def in_turn(items: Sequence[Item], round_number: int) -> Sequence[Item]:
    """Reverse the order in every other round, so that a drift in speed favours no side."""
    return items[::-1] if round_number % 2 else items


def send(target: BenchTarget, rows: Sequence[WorkloadRow], seed: int) -> BenchResult:
    """Send the requests and return their figures. A request that fails ends the benchmark."""
    result = target.run(rows, TrafficSpec(), seed)
    if result.completed != result.offered:
        raise RuntimeError(f"{target.url} completed {result.completed} of {result.offered}.")
    return result


def verdict(is_met: bool, target: str) -> str:
    return f"  Target: {target}. {'Met' if is_met else 'MISSED'}."
