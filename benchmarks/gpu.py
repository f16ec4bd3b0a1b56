"""Checks the GPU path, with no network: offloading, pauses, throughput, drafts and a burst.

The model is random weights in the shape of Llama 3.1 8B at 4 bits, which take as long as real
ones. Where llama.cpp sees no GPU, or with --small, it is a small shape. A failed check ends it
with status 1.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks import overhead
from benchmarks.common import asking, serving
from benchmarks.throughput import bare_tokens_per_s
from benchmarks.weights import LlamaShape, write_quantized
from scheduler.backends.engine import EngineOptions
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.loading import load
from scheduler.backends.llama.opening import default_threads
from scheduler.core.cost import Work
from scheduler.core.plan import Bind, Drop, Feed, Op, Plan, Restore, Save
from scheduler.models.fit import Wishes
from scheduler.models.footprints import describe, size_of
from scheduler.task import Sampling, Task
from workloads.traffic.bench import Target
from workloads.traffic.schedule import Traffic

_LLAMA_8B = LlamaShape(32, 4096, 32, 8, 14336, 128256, 131072)
_SMALL = LlamaShape(4, 256, 4, 2, 768, 4096, 8192)
_POOL, _SLOTS, _ROUNDS = 8192, 8, 3
_PAUSED_TOKENS, _ANSWER_TOKENS = 2048, 150
_LEAST_CORRELATION = 0.98  # devices round differently, but a misplaced layer leaves almost none

Check = tuple[bool | None, str]  # None is a figure, with nothing to pass


def _threads() -> int:
    """A second thread gains the small shape nothing, and on a busy machine costs it much."""
    return default_threads() if gpus() else 1


def _load(path: Path, codec: LlamaCodec, **wishes: Any) -> LlamaEngine:
    return LlamaEngine(EngineOptions(model=str(path), threads=_threads(), **wishes), codec)


def _logits(engine: LlamaEngine) -> NDArray[np.float32]:
    with closing(engine):
        engine.open(1, Task(tokens=list(range(300, 332))))
        engine.execute(Plan([], [Feed(1, 0, 32, True)], Work()))
        row = llama.llama_get_logits_ith(engine.context, -1)
        return np.array(np.ctypeslib.as_array(row, (len(engine.codec.pieces),)))


def offloading(path: Path) -> Iterator[Check]:
    free = sum(device.free_bytes for device in gpus())
    loaded = _load(path, codec := LlamaCodec(path), slots=_SLOTS)
    info, taken = loaded.info, free - sum(device.free_bytes for device in gpus())
    yield None, f"{info.device}: {describe(loaded.kv_tokens, info.kv_bytes_per_token, info.memory)}"
    logits = _logits(loaded)
    yield bool(np.isfinite(logits).all() and logits.std() > 0), "the logits are sound"
    if not gpus():
        yield None, "llama.cpp sees no GPU, so nothing is offloaded"
        return
    yield info.gpu_layers == info.layers, f"{info.gpu_layers} of {info.layers} layers are offloaded"
    said = sum(place.total_bytes for place in info.memory[:-1])
    yield abs(taken - said) <= 0.05 * taken, f"{size_of(said)} reported, {size_of(taken)} taken"
    for layers in (info.layers // 2, 0):
        other = _logits(_load(path, codec, kv_tokens=512, gpu_layers=layers))
        alike = float(np.corrcoef(logits, other)[0, 1])
        yield alike >= _LEAST_CORRELATION, f"with {layers} layers, logits correlate at {alike:.4f}"


def pauses(path: Path) -> Iterator[Check]:
    prompt = random.Random(0).choices(range(300, 4000), k=_PAUSED_TOKENS)
    answers = []
    with closing(_load(path, LlamaCodec(path), slots=2, kv_tokens=_POOL)) as engine:
        for id, paused in enumerate((False, True)):
            engine.open(id, Task(tokens=prompt, sampling=Sampling(temperature=0, top_logprobs=5)))
            engine.execute(Plan([Bind(id, id)], [], Work()))
            began, last = time.perf_counter(), _PAUSED_TOKENS - 1
            for start in range(0, last, engine.step_tokens):
                count = min(engine.step_tokens, last - start)
                engine.execute(Plan([], [Feed(id, start, count, False)], Work()))
            prefill_s = time.perf_counter() - began
            ops: list[Op] = [Save(0, id, 0, last, last), Drop(id), Restore(0, id, last)]
            result = engine.execute(Plan(ops * paused, [Feed(id, last, 1, True)], Work()))
            answers.append([logprob for _, logprob in result.requests[id].logprobs[0].top])
            engine.execute(Plan([Drop(id)], [], Work()))
    moved = float(np.abs(np.subtract(answers[0], answers[1])).max())
    yield moved < 0.01, f"a pause moved the next log-probabilities by {moved:.5f}"
    times = f"{1000 * result.copy_s:.0f} ms, and computing them {1000 * prefill_s:.0f} ms"
    yield None, f"pausing and resuming {_PAUSED_TOKENS} tokens took {times}"


def _flags(*more: object, speculation: str = "off") -> tuple[object, ...]:
    sizes = ("--kv-tokens", _POOL, "--threads", _threads())
    return (*sizes, "--predictor", "prompt-length", "--speculation", speculation, *more)


def throughput(path: Path) -> Iterator[Check]:
    wishes, draw = Wishes(slots=_SLOTS, kv_tokens=_POOL, reuse_prefixes=False), random.Random(0)
    with (
        closing(load(path, wishes, _threads())) as loaded,
        serving(*_flags("--slots", _SLOTS), model=str(path)) as served,
    ):
        target = Target(served.url, ignore_eos=True)
        for streams in (1, _SLOTS):
            bare, rounds = [], []
            for seed in range(1 + _ROUNDS):
                rows = [asking(f"{draw.random():.15f}", _ANSWER_TOKENS) for _ in range(streams)]
                bare.append(bare_tokens_per_s(loaded, streams))
                rounds.append(target.run(rows, Traffic(), seed))
            # The first round warms both up.
            alone = statistics.median(bare[1:])
            http = statistics.median(one.tokens_per_s for one in rounds[1:])
            whole = all(one.tokens == streams * _ANSWER_TOKENS for one in rounds)
            yield whole, f"{streams} streams: every token arrived"
            yield (
                None,
                f"{streams} streams: {http:.0f} tok/s over HTTP, {alone:.0f} in the bare loop "
                f"({http / alone:.2f})",
            )


def _at_once(url: str, streams: int, knobs: dict[str, Any]) -> tuple[float, list[Any]]:
    """Tokens a second, and the answers."""

    def ask(number: int) -> Any:
        body = {"prompt": [300 + number], "max_tokens": _ANSWER_TOKENS, "ignore_eos": True}
        return client.post("/v1/completions", json=body | knobs).raise_for_status().json()

    with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
        began = time.perf_counter()
        with ThreadPoolExecutor(streams) as pool:
            answers = list(pool.map(ask, range(streams)))
        return streams * _ANSWER_TOKENS / (time.perf_counter() - began), answers


def speculation(path: Path) -> Iterator[Check]:
    """Real answers lie between one that is never foreseen and one that always is."""
    texts: dict[str, dict[str, Any]] = {"new": {}, "repeated": {"logit_bias": {"400": 100}}}
    cases = [(name, streams) for name in texts for streams in (1, _SLOTS)]
    found = {}
    for mode in ("off", "auto"):
        with serving(*_flags("--slots", _SLOTS, speculation=mode), model=str(path)) as served:
            for name, streams in cases:
                rounds = [_at_once(served.url, streams, texts[name]) for _ in range(_ROUNDS)]
                found[mode, name, streams] = sorted(rounds, key=lambda one: one[0])[_ROUNDS // 2]
    for name, streams in cases:
        (off, right), (rate, answers) = (found[mode, name, streams] for mode in ("off", "auto"))
        accepted = sum(answer["timings"].get("draft_n_accepted", 0) for answer in answers)
        whole = all(answer["usage"]["completion_tokens"] == _ANSWER_TOKENS for answer in answers)
        same = name == "new" or answers[0]["choices"] == right[0]["choices"]
        yield (
            whole and same,
            f"{name} text, {streams} streams: {rate:.0f} tok/s, {rate / off:.2f} of that without "
            f"drafts; {accepted} were accepted",
        )


def loop(path: Path) -> Iterator[Check]:
    """Where there is a GPU, with a full-sized vocabulary."""
    model = write_quantized(path.with_name("loop.gguf"), overhead.SHAPE) if gpus() else path
    yield None, overhead.measure(model, overhead.CASES[0], path.with_name("state"))


def burst(path: Path) -> Iterator[Check]:
    """Each request declares its length, so this tests the scheduling and not the predictor."""
    lengths = [600] * 4 + [30] * 20
    rows = [asking(f"{n} Go on.", tokens, at_s=0.002 * n) for n, tokens in enumerate(lengths)]
    means = {}
    for policy in ("fifo", "boost"):
        with serving(*_flags("--slots", 4, "--policy", policy), model=str(path)) as served:
            found = Target(served.url, ignore_eos=True).run(rows, Traffic(), 0)
        means[policy] = found.latency.mean or 0.0
        yield (
            found.tokens == sum(lengths),
            f"{policy}: {found.completed} of {len(rows)} answered, mean latency "
            f"{means[policy]:.2f} s, the last at {found.last_answer_s:.2f} s",
        )
    yield None, f"mean latency under boost is {means['boost'] / means['fifo']:.2f} of fifo's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use the small shape even on a GPU")
    shape = _SMALL if parser.parse_args().small or not gpus() else _LLAMA_8B
    began, failed = time.monotonic(), False
    with tempfile.TemporaryDirectory() as folder:
        path = write_quantized(Path(folder) / "random.gguf", shape)
        print(f"Random weights, {size_of(path.stat().st_size)}: {shape}")
        for part in (offloading, pauses, throughput, speculation, loop, burst):
            for passed, text in part(path):
                failed |= passed is False
                verdict = {None: "", True: "ok", False: "FAILED"}[passed]
                print(f"{part.__name__:<12}{verdict:<7}{text}", flush=True)
    print(
        f"{'Some checks failed' if failed else 'All passed'}, in {time.monotonic() - began:.0f} s"
    )
    sys.exit(failed)


if __name__ == "__main__":
    main()
