"""Checks serving on a GPU: throughput, speculative decoding, and the automatic batch size."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import product
from typing import NamedTuple

from benchmarks.gpu.harness import Check, GpuHarness, TimedStream
from benchmarks.harness.measuring import chat_row
from benchmarks.harness.upstream_servers import run_llama_server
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

_KV_TOKENS = 8192
_STREAMS = 8
_ANSWER_TOKENS = 150
_BURST_REQUESTS = 64
_BURST_KV_TOKENS = 32768
_BURST_S = 4.0
_FIXED_SLOTS = (4, 16, 64)
# A mean latency may be this many times the best, since each is the better of only two short rounds.
_NOISE_FACTOR = 1.15


def _url(service: Service) -> str:
    return f"http://{service.bus.header.address}"


def throughput(harness: GpuHarness) -> Iterator[Check]:
    """Compare the throughput over HTTP with that of a bare `llama_decode` loop."""
    options = LoadOptions(slots=_STREAMS, kv_tokens=_KV_TOKENS, reuse_prefixes=False)
    rng = random.Random(0)
    with closing(load_model(harness.path, options)) as loaded:
        bare_rates = {n: max(bare_tokens_per_s(loaded, n) for _ in range(2)) for n in (1, _STREAMS)}
    with harness.serving(kv_tokens=_KV_TOKENS, speculates=False) as service:
        for streams, bare_rate in bare_rates.items():
            rounds = []
            for _ in range(2):
                rows = [chat_row(f"{rng.random():.15f}", _ANSWER_TOKENS) for _ in range(streams)]
                rounds.append(harness.send_burst(_url(service), rows))
            http_rate = max(result.tokens_per_s for result in rounds)
            yield (
                all(result.tokens == streams * _ANSWER_TOKENS for result in rounds),
                f"{streams} streams: every token arrived, at {http_rate:.0f} tok/s over HTTP and "
                f"{bare_rate:.0f} in the bare loop ({http_rate / bare_rate:.2f})",
            )


def speculation(harness: GpuHarness) -> Iterator[Check]:
    """Measure speculative decoding at its worst and best, on random and on repeated text."""
    biases: dict[str, dict[int, float]] = {"new": {}, "repeated": {400: 100}}
    plain_rates: dict[tuple[str, int], float] = {}
    for speculates in (False, True):
        with harness.serving(kv_tokens=_KV_TOKENS, speculates=speculates) as service:
            for (kind, bias), count in product(biases.items(), (1, _STREAMS)):
                started = time.perf_counter()
                streams = [
                    TimedStream(service, harness.random_tokens(1), _ANSWER_TOKENS, logit_bias=bias)
                    for _ in range(count)
                ]
                results = [stream.result() for stream in streams]
                rate = count * _ANSWER_TOKENS / (time.perf_counter() - started)
                if not speculates:
                    plain_rates[kind, count] = rate
                    continue
                speedup = rate / plain_rates[kind, count]
                accepted = sum(result.drafts.accepted for result in results)
                yield (
                    all(result.output_tokens == _ANSWER_TOKENS for result in results),
                    f"{kind} text, {count} streams: {rate:.0f} tok/s, {speedup:.2f} of that "
                    f"without drafts; {accepted} were accepted",
                )


def loop(harness: GpuHarness) -> Iterator[Check]:
    """Measure the time that each step spends outside `llama_decode`."""
    if gpus():
        model = write_quantized_model(harness.folder / "loop.gguf", step_overhead.SHAPE)
        yield None, step_overhead.measure(model, step_overhead.CASES[0], harness.folder / "loop")


class Burst(NamedTuple):
    """A burst of requests that declare their lengths, which tests scheduling without prediction."""

    lengths: list[int]

    @classmethod
    def lasting(cls, seconds: float, cost: CostModel) -> Burst:
        """Draw log-normal lengths, scaled so that the burst takes about this long."""
        rng = random.Random(0)
        sizes = [min(6.0, rng.lognormvariate(0, 1)) for _ in range(_BURST_REQUESTS)]
        token_s = cost.batch_s(16) / 16
        scale = min(150.0, seconds / (sum(sizes) * token_s))
        return cls([max(2, round(scale * size)) for size in sizes])

    def _rows(self, round: int) -> list[WorkloadRow]:
        return [chat_row(f"{round} {n} Go on.", length) for n, length in enumerate(self.lengths)]

    def best_of_two(self, harness: GpuHarness, url: str) -> BenchResult:
        """Send the burst twice, and return the round with the lower mean latency."""
        rounds = [harness.send_burst(url, self._rows(round)) for round in range(2)]
        if any(result.tokens != sum(self.lengths) for result in rounds):
            completed = min(result.completed for result in rounds)
            raise RuntimeError(f"only {completed} of {_BURST_REQUESTS} were answered")
        return min(rounds, key=_mean_latency_s)


def _mean_latency_s(result: BenchResult) -> float:
    return result.latency.mean or 0.0


def _describe(label: str, result: BenchResult) -> str:
    times = f"mean {_mean_latency_s(result):.2f} s, first token {result.ttft.mean:.2f} s"
    return f"{label}: {times}, last answer {result.last_answer_s:.2f} s"


def batch(harness: GpuHarness) -> Iterator[Check]:
    """Check that `--slots auto` is about as good in a burst as the best fixed number of slots."""
    with harness.serving(kv_tokens=_BURST_KV_TOKENS, speculates=False) as service:
        burst = Burst.lasting(_BURST_S, service.bus.header.cost)
        auto = burst.best_of_two(harness, _url(service))
    harness.burst = (burst.lengths, _mean_latency_s(auto))
    mean_length = statistics.fmean(burst.lengths)
    yield None, f"{_BURST_REQUESTS} requests at once, of {mean_length:.0f} tokens on average"
    yield None, _describe("boost, auto", auto)
    fixed_s = {}
    for policy, slots in product(("fifo", "boost"), _FIXED_SLOTS):
        sizes = {"slots": slots, "auto_slots": False, "kv_tokens": _BURST_KV_TOKENS}
        with harness.serving(policy, speculates=False, **sizes) as service:
            result = burst.best_of_two(harness, _url(service))
        label = f"{policy}, {slots} slots"
        fixed_s[label] = _mean_latency_s(result)
        yield None, _describe(label, result)
    best = min(fixed_s, key=fixed_s.__getitem__)
    ratio = _mean_latency_s(auto) / fixed_s[best]
    yield ratio <= _NOISE_FACTOR, f"auto's mean is {ratio:.2f} of the best fixed one's ({best})"


def peer(harness: GpuHarness) -> Iterator[Check]:
    """Send the burst of `batch` to llama-server. The harness must have freed its weights first."""
    if harness.llama_server is None or harness.burst is None:
        return
    lengths, our_latency_s = harness.burst
    kv_tokens = min(_BURST_KV_TOKENS, harness.layout.kv_tokens)
    latency_s = {}
    for slots in _FIXED_SLOTS:
        flags = f"-np {slots} -c {kv_tokens} -kvu -ngl 999"
        with run_llama_server(harness.llama_server, flags, str(harness.path)) as url:
            result = Burst(lengths).best_of_two(harness, url)
        latency_s[slots] = _mean_latency_s(result)
        yield None, _describe(f"llama-server, {slots} slots", result)
    best = min(latency_s, key=latency_s.__getitem__)
    ratio = our_latency_s / latency_s[best]
    text = f"auto's mean is {ratio:.2f} of llama-server's best ({best} slots)"
    yield ratio <= _NOISE_FACTOR, text
