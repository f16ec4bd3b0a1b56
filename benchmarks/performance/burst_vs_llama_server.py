"""Bursts against llama-server at each number of slots. Ours has no flag but the model.

Every run has a fresh server, so the predictor has met none of the prompts. Results are kept in a
file as they come, and the same command goes on from there.
"""

from __future__ import annotations

import argparse
import random
import statistics
from contextlib import ExitStack
from pathlib import Path

import msgspec

from benchmarks.harness.servers import format_ratio, run_llama_server, run_server
from workloads.traffic import built_in_prompts
from workloads.traffic.http_benchmark import BenchResult, BenchTarget, headline_figures
from workloads.traffic.send_schedule import TrafficSpec

_REQUESTS = 40
_MAX_TOKENS = 1024
_OURS = "InferQueue"
Results = dict[str, dict[int, BenchResult]]  # by server, and then by seed


def _burst(server: str, program: str, seed: int) -> BenchResult:
    rows = built_in_prompts.draw(_REQUESTS, "mixed", random.Random(seed))
    with ExitStack() as stack:
        if server == _OURS:
            url = stack.enter_context(run_server()).url
        else:
            url = stack.enter_context(run_llama_server(program, f"{server} -c 16384 -kvu -fa on"))
        return BenchTarget(url, max_tokens=_MAX_TOKENS).run(rows, TrafficSpec(), seed)


def _report(results: Results) -> None:
    """Each of its settings is set beside ours on the seeds that both have run."""
    for server, theirs in results.items():
        seeds = sorted(theirs.keys() & results[_OURS].keys())
        done = sum(theirs[seed].completed for seed in seeds)
        print(f"REAL {server}: {len(seeds)} seeds, {done} of {_REQUESTS * len(seeds)} completed")
        for figure in headline_figures(theirs[seeds[0]]):
            own, other = (
                [headline_figures(side[seed])[figure] or 0.0 for seed in seeds]
                for side in (results[_OURS], theirs)
            )
            against = "" if server == _OURS else f", ours over it {format_ratio(own, other)}"
            print(f"  {figure}: {statistics.fmean(other):.3f}{against}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="the program")
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--slots", type=int, nargs="+", default=[1, 4, 16, 40])
    given = parser.parse_args()
    results: Results = {}
    if given.results.exists():
        results = msgspec.json.decode(given.results.read_bytes(), type=Results)
    servers = [_OURS, *(f"-np {slots}" for slots in given.slots)]
    for seed in range(given.seeds):
        for server in random.Random(seed).sample(servers, len(servers)):
            if seed not in results.setdefault(server, {}):
                results[server][seed] = _burst(server, given.llama_server, seed)
                given.results.write_bytes(msgspec.json.encode(results))
    _report(results)


if __name__ == "__main__":
    main()
