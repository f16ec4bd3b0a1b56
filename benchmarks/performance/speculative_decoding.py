"""What speculation gains: on an edit, on others' prompts, and with a draft model.

The servers of a comparison are all up, and take turns at the same requests with the same seeds.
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
from pathlib import Path

import httpx

from benchmarks.harness.servers import (
    SMALL_MODEL,
    chat_row,
    format_ratio,
    run_llama_server,
    run_server,
)
from workloads.traffic.http_benchmark import BenchTarget
from workloads.traffic.send_schedule import TrafficSpec

_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_OWN = ("--predictor", "prompt-length")
_OFF = (*_OWN, "--speculation", "off")
_PEER_DRAFTS = (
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
_ROUNDS = {1: 8, 4: 4, 8: 3}  # by streams
_ANSWER_TOKENS = 80
_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def _edit(seed: int) -> dict[str, object]:
    """A rename in a module that differs with the seed. The answer is begun, since a model this
    small would otherwise explain the code."""
    draw = random.Random(seed)
    functions = []
    for _ in range(5):
        a, b, c = draw.sample(_WORDS, 3)
        functions.append(
            f"def {a}_by_{b}(items, {c}={draw.randint(2, 99)}):\n"
            f"    result = [item.{a} for item in items if item.{b} > {c}]\n"
            f'    print("found", len(result), "of {a}")\n'
            f"    return sorted(result)[:{draw.randint(2, 99)}]\n"
        )
    code = "\n\n".join(functions)
    asked = f"```python\n{code}```\nRename `result` to `found`, and give the whole file."
    begun = "```python\n" + functions[0].replace("result", "found") + "\n\ndef"
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": begun}]
    return {"messages": messages, "temperature": 0, "stop": "```"}


def _write(url: str, body: dict[str, object]) -> tuple[float, str]:
    """Tokens a second, with the prompt cached."""
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as client:
        client.post("/v1/chat/completions", json=body | {"max_tokens": 1}).raise_for_status()
        began = time.perf_counter()
        sent = client.post("/v1/chat/completions", json=body | {"max_tokens": _EDIT_TOKENS})
    answer = sent.raise_for_status().json()
    took_s = time.perf_counter() - began
    return answer["usage"]["completion_tokens"] / took_s, answer["choices"][0]["message"]["content"]


def edit(program: str) -> None:
    with ExitStack() as stack:
        urls = {"default": stack.enter_context(run_server(*_OWN)).url}
        urls["off"] = stack.enter_context(run_server(*_OFF)).url
        for peer in (f"-fa {fa} {drafts}" for fa in ("on", "off") for drafts in _PEER_DRAFTS):
            urls[peer] = stack.enter_context(
                run_llama_server(program, f"-np 4 -c 8192 -kvu {peer}")
            )
        rates = defaultdict(list)
        for seed in range(_EDITS):
            for name in random.Random(seed).sample(list(urls), len(urls)):
                rate, text = _write(urls[name], _edit(seed))
                rates[name].append(rate)
                if name == "default" and not seed:
                    print(text)
    for name, own in rates.items():
        mean = statistics.geometric_mean(own)
        gain = format_ratio(rates["default"], own)
        print(f"{name}: {mean:.0f} tok/s. The default over that: {gain}")


def _prompts(spec_bench: Path, agents: Path | None) -> dict[str, list[str]]:
    """By kind. The agents' turns come in their order, since each extends the one before."""
    kinds = defaultdict(list)
    for row in map(json.loads, spec_bench.read_text().splitlines()):
        kinds[row["category"] if row["category"] in _TASKS else "chat"].append(row["turns"][0])
    for prompts in kinds.values():
        random.Random(0).shuffle(prompts)
    turns = [
        (number, json.loads(line)["input"])
        for path in sorted(agents.glob("*.jsonl") if agents else ())
        for number, line in enumerate(path.read_text().splitlines())
    ]
    in_order = [text for _, text in sorted(turns, key=lambda turn: turn[0])]
    return {**kinds, **({"mini-swe-agent": in_order} if turns else {})}


def _compare(
    urls: Mapping[str, str], prompts: Mapping[str, list[str]], rounds: Mapping[int, int]
) -> None:
    """No prompt comes twice, so no answer is drafted from an earlier answer to the same."""
    pooled: dict[int, dict[str, list[float]]] = {streams: defaultdict(list) for streams in rounds}
    for kind, texts in prompts.items():
        left = iter(texts)
        for streams, count in rounds.items():
            rates = defaultdict(list)
            for seed in range(count):
                rows = [chat_row(next(left)) for _ in range(streams)]
                for url in urls.values():
                    BenchTarget(url, max_tokens=1).run(rows, TrafficSpec(), seed)
                for name in list(urls)[:: -1 if seed % 2 else 1]:
                    found = BenchTarget(urls[name], max_tokens=_ANSWER_TOKENS).run(
                        rows, TrafficSpec(), seed
                    )
                    if found.completed != streams:
                        raise RuntimeError(f"{name} completed {found.completed} of {streams}")
                    rates[name].append(found.tokens_per_s)
                    pooled[streams][name].append(found.tokens_per_s)
            _report(f"{kind}, {streams} streams", rates)
    for streams, rates_of_all in pooled.items():
        _report(f"All, {streams} streams", rates_of_all)


def _report(label: str, rates: Mapping[str, list[float]]) -> None:
    gains = (
        f"{name} {format_ratio(own, rates['off'])}" for name, own in rates.items() if name != "off"
    )
    off = statistics.geometric_mean(rates["off"])
    print(f"{label}: off {off:.1f} tok/s, {', '.join(gains)}", flush=True)


def others(spec_bench: Path, agents: Path) -> None:
    sizes = ("--slots", max(_ROUNDS), "--kv-tokens", 32768)
    with run_server(*sizes, *_OWN) as default, run_server(*sizes, *_OFF) as off:
        _compare({"off": off.url, "default": default.url}, _prompts(spec_bench, agents), _ROUNDS)


def draft(spec_bench: Path) -> None:
    flags = {"off": _OFF, "default": _OWN, "--draft": (*_OWN, "--draft", SMALL_MODEL)}
    short = ("chat", "translation", "qa", "math_reasoning")  # it reads 30 tokens a second
    prompts = {kind: texts for kind, texts in _prompts(spec_bench, None).items() if kind in short}
    with ExitStack() as stack:
        servers = {n: stack.enter_context(run_server(*f, model=_LARGE)) for n, f in flags.items()}
        _compare({name: served.url for name, served in servers.items()}, prompts, {1: 3})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("edit").add_argument("program", help="llama-server")
    for name in ("others", "draft"):
        (part := parts.add_parser(name)).add_argument("spec_bench", type=Path, help="its JSONL")
        if name == "others":
            part.add_argument("agents", type=Path, help="a folder of mini-swe-agent's traces")
    arguments = vars(parser.parse_args())
    match arguments.pop("part"):
        case "edit":
            edit(**arguments)
        case "others":
            others(**arguments)
        case _:
            draft(**arguments)


if __name__ == "__main__":
    main()
