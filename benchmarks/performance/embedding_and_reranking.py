"""Measures the default embedder and reranker, and how much other models slow a short request.

Give the path of a llama-server to compare embedding throughput with it.
"""

from __future__ import annotations

import json
import random
import statistics
import sys
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import httpx
import numpy as np

from benchmarks.harness.reference_embeddings import reference_embeddings, reference_scores
from benchmarks.harness.servers import SMALL_MODEL, run_server
from benchmarks.harness.upstream_servers import run_llama_server
from scheduler.models.sources.pull import EMBEDDER, RERANKER, STARTER_MODELS
from workloads.traffic.built_in_prompts import by_answer_size

_PROMPTS = [str(row.messages[0]["content"]) for rows in by_answer_size().values() for row in rows]
_LLAMA_SERVER_FLAGS = ("-np 4 -c 2048 -b 512 -ub 512", "-np 16 -c 8192 -b 2048 -ub 2048")
_PASSAGES_PER_REQUEST = 64
_PASSAGES_PER_ROUND = 256
_ROUNDS = 6


def _passages(count: int, seed: int) -> list[str]:
    rng = random.Random(seed)
    return [" ".join(rng.choices(_PROMPTS, k=rng.randint(1, 5))) for _ in range(count)]


def _post(url: str, path: str, **body: Any) -> bytes:
    reply = httpx.post(url + path, json=body, timeout=900, trust_env=False)
    return reply.raise_for_status().content


def _completion_s(url: str, model: str, tokens: int) -> float:
    started = time.perf_counter()
    prompt = f"{random.random()}\ndef fibonacci(n):"
    _post(url, "/v1/completions", model=model, prompt=prompt, max_tokens=tokens, ignore_eos=True)
    return time.perf_counter() - started


def _print_slowdown(url: str, label: str, others: list[Future[Any]], alone_s: float) -> None:
    """Send a short request every second until one of the `others` ends, and print its slowdown."""
    slowdowns = []
    while not wait(others, 1.0, FIRST_COMPLETED).done:
        slowdowns.append(_completion_s(url, "small", 16) / alone_s)
    for other in others:
        other.result()
    print(
        f"beside {label}: {statistics.median(slowdowns):.1f} times {alone_s:.2f} s at the median "
        f"of {len(slowdowns)}, and {max(slowdowns):.1f} at worst",
        flush=True,
    )


def short_beside_other_models() -> None:
    others = ("--model", f"large={STARTER_MODELS[1]}", "--model", f"embed={EMBEDDER}")
    with (
        run_server(*others, "--slots", 4, model=f"small={SMALL_MODEL}") as server,
        ThreadPoolExecutor(4) as pool,
    ):
        url = server.url
        _completion_s(url, "large", 1)
        _post(url, "/v1/embeddings", input="Load it.")
        alone_s = statistics.median(_completion_s(url, "small", 16) for _ in range(9))
        longs: list[Future[Any]] = [pool.submit(_completion_s, url, "large", 300) for _ in range(4)]
        _print_slowdown(url, "four long answers", longs, alone_s)
        indexing = pool.submit(_post, url, "/v1/embeddings", input=_passages(10_000, 0))
        _print_slowdown(url, "10,000 passages", [indexing], alone_s)


def _embed(url: str, passages: list[str]) -> tuple[float, list[list[float]]]:
    """Return the time that embedding these passages took, and their embeddings."""
    started = time.perf_counter()
    replies = [
        _post(url, "/v1/embeddings", input=passages[start : start + _PASSAGES_PER_REQUEST])
        for start in range(0, len(passages), _PASSAGES_PER_REQUEST)
    ]
    elapsed_s = time.perf_counter() - started
    return elapsed_s, [item["embedding"] for reply in replies for item in json.loads(reply)["data"]]


def _compare_with_llama_server(our_url: str, program: str, flags: str) -> None:
    ours_s = []
    ratios = []
    with run_llama_server(program, f"--embeddings {flags}", EMBEDDER) as their_url:
        _embed(their_url, _passages(_PASSAGES_PER_ROUND, 1))
        for seed in range(_ROUNDS):
            passages = _passages(_PASSAGES_PER_ROUND, seed)
            our_s, _ = _embed(our_url, passages)
            their_s, _ = _embed(their_url, passages)
            ours_s.append(our_s)
            ratios.append(their_s / our_s)
    print(
        f"{_PASSAGES_PER_ROUND / statistics.fmean(ours_s):.0f} passages a second: "
        f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}) of "
        f"llama-server's with {flags}"
    )


def embedder(llama_server: str | None) -> None:
    """Print the embedder's throughput, and how close its embeddings are to `transformers`'."""
    passages = _passages(_PASSAGES_PER_ROUND, 1)
    with run_server(model=EMBEDDER) as server:
        _, embeddings = _embed(server.url, passages)
        if llama_server:
            for flags in _LLAMA_SERVER_FLAGS:
                _compare_with_llama_server(server.url, llama_server, flags)
    cosines = (np.array(embeddings) * reference_embeddings(passages)).sum(axis=1)
    print(f"least cosine: {cosines.min():.6f}")


def reranker() -> None:
    """Print how closely the reranker's order and scores agree with `transformers`'."""
    queries = _PROMPTS[::20]
    same_order = 0
    largest_error = 0.0
    with run_server(model=RERANKER) as server:
        for seed, query in enumerate(queries):
            documents = _passages(10, seed)
            reply = _post(server.url, "/v1/rerank", query=query, documents=documents)
            results = json.loads(reply)["results"]
            expected = reference_scores(query, documents)
            if [result["index"] for result in results] == np.argsort(-expected).tolist():
                same_order += 1
            for result in results:
                logit = np.log(result["relevance_score"] / (1 - result["relevance_score"]))
                largest_error = max(largest_error, abs(logit - expected[result["index"]]))
    print(
        f"{same_order} of {len(queries)} lists in the reference's order; "
        f"logits within {largest_error:.3f}"
    )


if __name__ == "__main__":
    short_beside_other_models()
    embedder(sys.argv[1] if len(sys.argv) > 1 else None)
    reranker()
