"""Measures speculative decoding on a code edit, on public prompts, and with a draft model.

The servers of a comparison all run at once, and take turns at the same requests and seeds.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import httpx

from benchmarks.harness.measuring import chat_row, format_ratio
from benchmarks.harness.servers import SMALL_MODEL, run_server
from benchmarks.harness.upstream_servers import run_llama_server
from workloads.traffic.http_benchmark import BenchTarget
from workloads.traffic.send_schedule import TrafficSpec

_LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_DEFAULT_FLAGS = ("--predictor", "prompt-length")
_NO_SPECULATION_FLAGS = (*_DEFAULT_FLAGS, "--speculation", "off")
_LLAMA_SERVER_DRAFT_FLAGS = (
    "--spec-type none",
    "--spec-default",
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15",
    "--spec-type ngram-map-k --spec-ngram-map-k-size-n 6 --spec-ngram-map-k-size-m 31",
)
_EDITS = 6
_EDIT_TOKENS = 400
_WORDS = "width height depth weight price count speed level score total limit margin".split()  # noqa: SIM905
_ROUNDS_BY_STREAMS = {1: 8, 4: 4, 8: 3}
_ANSWER_TOKENS = 80
# Spec-Bench's other categories are counted together, as chat.
_SPEC_BENCH_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")
# The large model prefills only 30 tokens a second on a CPU, so it gets the short prompts.
_SHORT_PROMPT_KINDS = ("chat", "translation", "qa", "math_reasoning")


def _edit_request(seed: int) -> dict[str, object]:
    """Return a request to rename a variable in a module that differs with the seed.

    The answer's start is given, since so small a model would otherwise explain the code.
    """
    rng = random.Random(seed)
    functions = []
    for _ in range(5):
        a, b, c = rng.sample(_WORDS, 3)
        functions.append(
            f"def {a}_by_{b}(items, {c}={rng.randint(2, 99)}):\n"
            f"    result = [item.{a} for item in items if item.{b} > {c}]\n"
            f'    print("found", len(result), "of {a}")\n'
            f"    return sorted(result)[:{rng.randint(2, 99)}]\n"
        )
    code = "\n\n".join(functions)
    question = f"```python\n{code}```\nRename `result` to `found`, and give the whole file."
    start = "```python\n" + functions[0].replace("result", "found") + "\n\ndef"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": start}]
    return {"messages": messages, "temperature": 0, "stop": "```"}


def _time_answer(url: str, body: dict[str, object]) -> tuple[float, str]:
    """Return an answer's tokens a second, once its prompt is cached, and its text."""
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
        client.post("/v1/chat/completions", json=body | {"max_tokens": 1}).raise_for_status()
        started = time.perf_counter()
        response = client.post("/v1/chat/completions", json=body | {"max_tokens": _EDIT_TOKENS})
    reply = response.raise_for_status().json()
    tokens_per_s = reply["usage"]["completion_tokens"] / (time.perf_counter() - started)
    return tokens_per_s, reply["choices"][0]["message"]["content"]


def code_edit(llama_server: str) -> None:
    """Compare InferQueue on a code edit with itself without speculation, and with llama-server."""
    with ExitStack() as stack:
        urls = {
            "default": stack.enter_context(run_server(*_DEFAULT_FLAGS)).url,
            "off": stack.enter_context(run_server(*_NO_SPECULATION_FLAGS)).url,
        }
        for flash_attention, draft_flags in product(("on", "off"), _LLAMA_SERVER_DRAFT_FLAGS):
            flags = f"-fa {flash_attention} {draft_flags}"
            server = run_llama_server(llama_server, f"-np 4 -c 8192 -kvu {flags}")
            urls[flags] = stack.enter_context(server)
        rates = defaultdict(list)
        for seed in range(_EDITS):
            for name in random.Random(seed).sample(list(urls), len(urls)):
                rate, text = _time_answer(urls[name], _edit_request(seed))
                rates[name].append(rate)
                if name == "default" and seed == 0:
                    print(text)
    for name, rounds in rates.items():
        gain = format_ratio(rates["default"], rounds)
        print(
            f"{name}: {statistics.geometric_mean(rounds):.0f} tok/s. The default over that: {gain}"
        )


def _spec_bench_prompts(path: Path) -> dict[str, list[str]]:
    """Return Spec-Bench's first turns by their kind, shuffled."""
    by_kind = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        kind = row["category"] if row["category"] in _SPEC_BENCH_TASKS else "chat"
        by_kind[kind].append(row["turns"][0])
    for prompts in by_kind.values():
        random.Random(0).shuffle(prompts)
    return by_kind


def _agent_prompts(folder: Path) -> list[str]:
    """Return the prompts of agents' traces in the order of their turns, which extend each other."""
    turns = [
        (turn, json.loads(line)["input"])
        for path in sorted(folder.glob("*.jsonl"))
        for turn, line in enumerate(path.read_text().splitlines())
    ]
    return [text for _, text in sorted(turns, key=lambda numbered: numbered[0])]


def _compare(
    urls: Mapping[str, str], prompts: Mapping[str, list[str]], rounds_by_streams: Mapping[int, int]
) -> None:
    """Print each server's throughput against the server "off", for each kind of prompt.

    No prompt comes twice, so no answer is drafted from an earlier answer to the same prompt.
    """
    all_rates: dict[int, dict[str, list[float]]] = {n: defaultdict(list) for n in rounds_by_streams}
    for kind, texts in prompts.items():
        unused = iter(texts)
        for streams, rounds in rounds_by_streams.items():
            rates = defaultdict(list)
            for seed in range(rounds):
                rows = [chat_row(next(unused)) for _ in range(streams)]
                for url in urls.values():  # This caches the prompts, so only decoding is timed.
                    BenchTarget(url, max_tokens=1).run(rows, TrafficSpec(), seed)
                order = list(reversed(list(urls))) if seed % 2 else list(urls)
                for name in order:
                    target = BenchTarget(urls[name], max_tokens=_ANSWER_TOKENS)
                    result = target.run(rows, TrafficSpec(), seed)
                    if result.completed != streams:
                        raise RuntimeError(f"{name} completed {result.completed} of {streams}")
                    rates[name].append(result.tokens_per_s)
                    all_rates[streams][name].append(result.tokens_per_s)
            _print_gains(f"{kind}, {streams} streams", rates)
    for streams, rates_of_all_kinds in all_rates.items():
        _print_gains(f"All, {streams} streams", rates_of_all_kinds)


def _print_gains(label: str, rates: Mapping[str, list[float]]) -> None:
    off = rates["off"]
    gains = ", ".join(f"{name} {format_ratio(rates[name], off)}" for name in rates if name != "off")
    print(f"{label}: off {statistics.geometric_mean(off):.1f} tok/s, {gains}", flush=True)


def public_prompts(spec_bench: Path, agents: Path) -> None:
    """Measure n-gram drafts on Spec-Bench and on a coding agent's traces."""
    prompts = _spec_bench_prompts(spec_bench)
    agent_prompts = _agent_prompts(agents)
    if agent_prompts:
        prompts["mini-swe-agent"] = agent_prompts
    sizes = ("--slots", max(_ROUNDS_BY_STREAMS), "--kv-tokens", 32768)
    with (
        run_server(*sizes, *_DEFAULT_FLAGS) as default,
        run_server(*sizes, *_NO_SPECULATION_FLAGS) as off,
    ):
        _compare({"off": off.url, "default": default.url}, prompts, _ROUNDS_BY_STREAMS)


def draft_model(spec_bench: Path) -> None:
    """Measure the 135M model as the draft model of the 1.7B model, on one stream."""
    flags_by_name = {
        "off": _NO_SPECULATION_FLAGS,
        "default": _DEFAULT_FLAGS,
        "--draft": (*_DEFAULT_FLAGS, "--draft", SMALL_MODEL),
    }
    prompts = {k: v for k, v in _spec_bench_prompts(spec_bench).items() if k in _SHORT_PROMPT_KINDS}
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(run_server(*flags, model=_LARGE_MODEL)).url
            for name, flags in flags_by_name.items()
        }
        _compare(urls, prompts, {1: 3})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("edit").add_argument("program", help="llama-server")
    others = parts.add_parser("others")
    others.add_argument("spec_bench", type=Path, help="Spec-Bench's JSONL file")
    others.add_argument("agents", type=Path, help="a folder of mini-swe-agent's traces")
    parts.add_parser("draft").add_argument("spec_bench", type=Path, help="Spec-Bench's JSONL file")
    args = parser.parse_args()
    if args.part == "edit":
        code_edit(args.program)
    elif args.part == "others":
        public_prompts(args.spec_bench, args.agents)
    else:
        draft_model(args.spec_bench)


if __name__ == "__main__":
    main()
