"""Checks serving over HTTP: throughput, drafts, and the batch that the scheduler chooses."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from benchmarks.gpu.harness import Check, GpuHarness, TimedStream
from benchmarks.harness.servers import chat_row, run_llama_server
from benchmarks.performance import step_overhead
from benchmarks.performance.throughput import bare_tokens_per_s
from benchmarks.synthetic_models.gguf_writer import write_quantized_model
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.loading.model_loader import load_model
from scheduler.core.cost_model import CostModel
from scheduler.models.sizing.fit_to_memory import LoadOptions
from scheduler.serving.service import Service
from workloads.traffic.http_benchmark import BenchResult
from workloads.workload_row import WorkloadRow

_POOL = 8192
_STREAMS = 8
_ANSWER_TOKENS = 150
_BURST = 64
_BURST_POOL = 32768
_BURST_S = 4.0
_FIXED_SLOTS = (4, 16, 64)
_NOISE = 1.15  # Each figure is the better of only two short rounds.


def _url(service: Service) -> str:
    return f"http://{service.bus.header.address}"


def throughput(box: GpuHarness) -> Iterator[Check]:
    wishes = LoadOptions(slots=_STREAMS, kv_tokens=_POOL, reuse_prefixes=False)
    draw = random.Random(0)
    with closing(load_model(box.path, wishes)) as loaded:
        bare = {n: max(bare_tokens_per_s(loaded, n) for _ in range(2)) for n in (1, _STREAMS)}
    with box.serving(kv_tokens=_POOL, speculates=False) as service:
        for streams, alone in bare.items():
            asked = [
                [chat_row(f"{draw.random():.15f}", _ANSWER_TOKENS) for _ in range(streams)]
                for _ in range(2)
            ]
            rounds = [box.send(_url(service), rows) for rows in asked]
            http = max(one.tokens_per_s for one in rounds)
            yield (
                all(one.tokens == streams * _ANSWER_TOKENS for one in rounds),
                f"{streams} streams: every token arrived, at {http:.0f} tok/s over HTTP and "
                f"{alone:.0f} in the bare loop ({http / alone:.2f})",
            )


def speculation(box: GpuHarness) -> Iterator[Check]:
    """Real answers lie between one that is never foreseen and one that always is."""
    biases: dict[str, dict[int, float]] = {"new": {}, "repeated": {400: 100}}
    rates: dict[tuple[str, int], float] = {}
    for speculates in (False, True):
        with box.serving(kv_tokens=_POOL, speculates=speculates) as service:
            for name, count in ((name, count) for name in biases for count in (1, _STREAMS)):
                began = time.perf_counter()
                streams = [
                    TimedStream(service, box.tokens(1), _ANSWER_TOKENS, logit_bias=biases[name])
                    for _ in range(count)
                ]
                results = [stream.result() for stream in streams]
                rate = count * _ANSWER_TOKENS / (time.perf_counter() - began)
                plain = rates.setdefault((name, count), rate)
                if speculates:
                    accepted = sum(result.drafts.accepted for result in results)
                    yield (
                        all(result.output_tokens == _ANSWER_TOKENS for result in results),
                        f"{name} text, {count} streams: {rate:.0f} tok/s, {rate / plain:.2f} of "
                        f"that without drafts; {accepted} were accepted",
                    )


def loop(box: GpuHarness) -> Iterator[Check]:
    if gpus():
        model = write_quantized_model(box.folder / "loop.gguf", step_overhead.SHAPE)
        yield None, step_overhead.measure(model, step_overhead.CASES[0], box.folder / "loop")


class Burst(NamedTuple):
    """Each request declares its length, so this tests the scheduling and not the predictor."""

    lengths: list[int]

    @classmethod
    def lasting(cls, seconds: float, cost: CostModel) -> Burst:
        draw = random.Random(0)
        sizes = [min(6.0, draw.lognormvariate(0, 1)) for _ in range(_BURST)]
        scale = min(150.0, seconds / (sum(sizes) * cost.batch_s(16) / 16))
        return cls([max(2, round(scale * size)) for size in sizes])

    def rows(self, round: int) -> list[WorkloadRow]:
        return [chat_row(f"{round} {n} Go on.", tokens) for n, tokens in enumerate(self.lengths)]

    def best_of_two(self, box: GpuHarness, url: str) -> BenchResult:
        rounds = [box.send(url, self.rows(round)) for round in range(2)]
        if any(one.tokens != sum(self.lengths) for one in rounds):
            raise RuntimeError(
                f"only {min(one.completed for one in rounds)} of {_BURST} were answered"
            )
        return min(rounds, key=_mean_s)


def _mean_s(found: BenchResult) -> float:
    return found.latency.mean or 0.0


def _figures(label: str, found: BenchResult) -> str:
    times = f"mean {_mean_s(found):.2f} s, first token {found.ttft.mean:.2f} s"
    return f"{label}: {times}, last answer {found.last_answer_s:.2f} s"


def batch(box: GpuHarness) -> Iterator[Check]:
    with box.serving(kv_tokens=_BURST_POOL, speculates=False) as service:
        burst = Burst.lasting(_BURST_S, service.bus.header.cost)
        chosen = burst.best_of_two(box, _url(service))
    box.burst = burst.lengths, _mean_s(chosen)
    yield (
        None,
        f"{_BURST} requests at once, of {statistics.fmean(burst.lengths):.0f} tokens on average",
    )
    yield None, _figures("boost, auto", chosen)
    fixed = {}
    for policy, slots in (
        (policy, slots) for policy in ("fifo", "boost") for slots in _FIXED_SLOTS
    ):
        sizes = {"slots": slots, "auto_slots": False, "kv_tokens": _BURST_POOL}
        with box.serving(policy, speculates=False, **sizes) as service:
            found = burst.best_of_two(box, _url(service))
        fixed[label := f"{policy}, {slots} slots"] = _mean_s(found)
        yield None, _figures(label, found)
    best = min(fixed, key=fixed.__getitem__)
    ratio = _mean_s(chosen) / fixed[best]
    yield ratio <= _NOISE, f"auto's mean is {ratio:.2f} of the best fixed one's ({best})"


def peer(box: GpuHarness) -> Iterator[Check]:
    """It runs once our copy of the weights has been freed."""
    if box.peer is None or box.burst is None:
        return
    (lengths, own_s), means = box.burst, {}
    for slots in _FIXED_SLOTS:
        flags = f"-np {slots} -c {min(_BURST_POOL, box.layout.kv_tokens)} -kvu -ngl 999"
        with run_llama_server(box.peer, flags, str(box.path)) as url:
            found = Burst(lengths).best_of_two(box, url)
        means[slots] = _mean_s(found)
        yield None, _figures(f"llama-server, {slots} slots", found)
    best = min(means, key=means.__getitem__)
    ratio = own_s / means[best]
    yield ratio <= _NOISE, f"auto's mean is {ratio:.2f} of llama-server's best ({best} slots)"
