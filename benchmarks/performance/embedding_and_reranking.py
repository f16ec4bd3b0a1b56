"""A short request beside other models' work, and the starter embedder and reranker.

Give the path of a llama-server, to compare throughput with it.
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
from benchmarks.harness.servers import SMALL_MODEL, run_llama_server, run_server
from scheduler.models.sources.pull import EMBEDDER, RERANKER, STARTER_MODELS
from workloads.traffic.built_in_prompts import by_answer_size

_PROMPTS = [str(row.messages[0]["content"]) for rows in by_answer_size().values() for row in rows]
_PEER_SETTINGS = ("-np 4 -c 2048 -b 512 -ub 512", "-np 16 -c 8192 -b 2048 -ub 2048")
_BATCH = 64
_ROUNDS = 6


def _passages(count: int, seed: int) -> list[str]:
    draw = random.Random(seed)
    return [" ".join(draw.choices(_PROMPTS, k=draw.randint(1, 5))) for _ in range(count)]


def _post(url: str, path: str, **body: Any) -> bytes:
    reply = httpx.post(url + path, json=body, timeout=900, trust_env=False)
    return reply.raise_for_status().content


def _write(url: str, model: str, tokens: int) -> float:
    began = time.perf_counter()
    prompt = f"{random.random()}\ndef fibonacci(n):"
    _post(url, "/v1/completions", model=model, prompt=prompt, max_tokens=tokens, ignore_eos=True)
    return time.perf_counter() - began


def _beside(url: str, what: str, others: list[Future[Any]], alone_s: float) -> None:
    times = []
    while not wait(others, 1.0, FIRST_COMPLETED).done:
        times.append(_write(url, "small", 16) / alone_s)
    for other in others:
        other.result()
    print(
        f"beside {what}: {statistics.median(times):.1f} times {alone_s:.2f} s at the median of "
        f"{len(times)}, and {max(times):.1f} at worst",
        flush=True,
    )


def short_beside_others() -> None:
    others = ("--model", f"large={STARTER_MODELS[1]}", "--model", f"embed={EMBEDDER}")
    with (
        run_server(*others, "--slots", 4, model=f"small={SMALL_MODEL}") as served,
        ThreadPoolExecutor(4) as pool,
    ):
        url = served.url
        _write(url, "large", 1)
        _post(url, "/v1/embeddings", input="Load it.")
        alone_s = statistics.median(_write(url, "small", 16) for _ in range(9))
        longs: list[Future[Any]] = [pool.submit(_write, url, "large", 300) for _ in range(4)]
        _beside(url, "four long answers", longs, alone_s)
        indexing = pool.submit(_post, url, "/v1/embeddings", input=_passages(10_000, 0))
        _beside(url, "10,000 passages", [indexing], alone_s)


def _embed(url: str, passages: list[str]) -> tuple[float, Any]:
    batches = (passages[at : at + _BATCH] for at in range(0, len(passages), _BATCH))
    began = time.perf_counter()
    replies = [_post(url, "/v1/embeddings", input=batch) for batch in batches]
    took_s = time.perf_counter() - began
    return took_s, [one["embedding"] for reply in replies for one in json.loads(reply)["data"]]


def embedder(peer: str | None) -> None:
    with run_server(model=EMBEDDER) as served:
        _, vectors = _embed(served.url, passages := _passages(4 * _BATCH, 1))
        for settings in _PEER_SETTINGS if peer else ():
            with run_llama_server(peer or "", f"--embeddings {settings}", EMBEDDER) as url:
                _embed(url, passages)
                pairs = [
                    [_embed(one, _passages(4 * _BATCH, seed))[0] for one in (served.url, url)]
                    for seed in range(_ROUNDS)
                ]
            ratios = [other_s / own_s for own_s, other_s in pairs]
            print(
                f"{4 * _BATCH / statistics.fmean(own_s for own_s, _ in pairs):.0f} passages a "
                f"second: {statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f}-"
                f"{max(ratios):.2f}) of llama-server's with {settings}"
            )
    print(f"least cosine: {(np.array(vectors) * reference_embeddings(passages)).sum(1).min():.6f}")


def reranker() -> None:
    same = 0
    off = 0.0
    with run_server(model=RERANKER) as served:
        for seed, query in enumerate(_PROMPTS[::20]):
            body = {"query": query, "documents": (documents := _passages(10, seed))}
            results = json.loads(_post(served.url, "/v1/rerank", **body))["results"]
            logits = reference_scores(query, documents)
            same += [one["index"] for one in results] == np.argsort(-logits).tolist()
            for one in results:
                own = np.log(one["relevance_score"] / (1 - one["relevance_score"]))
                off = max(off, abs(own - logits[one["index"]]))
    print(
        f"{same} of {len(_PROMPTS[::20])} lists in the reference's order; logits within {off:.3f}"
    )


if __name__ == "__main__":
    short_beside_others()
    embedder(sys.argv[1] if len(sys.argv) > 1 else None)
    reranker()
