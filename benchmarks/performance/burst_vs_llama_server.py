"""Compares InferQueue, with no flags, and llama-server at each number of slots, on bursts of 40.

Every run has a fresh server, so the predictor has seen none of the prompts. Results are saved to a
file as they come, and running the same command again continues from there.
"""

from __future__ import annotations

import argparse
import random
import statistics
from contextlib import ExitStack
from pathlib import Path

import msgspec

from benchmarks.harness.measuring import format_ratio
from benchmarks.harness.servers import run_server
from benchmarks.harness.upstream_servers import run_llama_server
from workloads.traffic import built_in_prompts
from workloads.traffic.http_benchmark import BenchResult, BenchTarget, headline_figures
from workloads.traffic.send_schedule import TrafficSpec

_REQUESTS = 40
_MAX_TOKENS = 1024
_OURS = "InferQueue"
# Results are kept by server and then by seed. A llama-server is named by its flags.
Results = dict[str, dict[int, BenchResult]]


def _burst(server: str, program: str, seed: int) -> BenchResult:
    rows = built_in_prompts.draw(_REQUESTS, "mixed", random.Random(seed))
    with ExitStack() as stack:
        if server == _OURS:
            url = stack.enter_context(run_server()).url
        else:
            url = stack.enter_context(run_llama_server(program, f"{server} -c 16384 -kvu -fa on"))
        return BenchTarget(url, max_tokens=_MAX_TOKENS).run(rows, TrafficSpec(), seed)


def _report(results: Results) -> None:
    """Print each server's figures, with InferQueue's ratio to them on the seeds that both ran."""
    for server, theirs in results.items():
        seeds = sorted(theirs.keys() & results[_OURS].keys())
        completed = sum(theirs[seed].completed for seed in seeds)
        print(
            f"REAL {server}: {len(seeds)} seeds, {completed} of {_REQUESTS * len(seeds)} completed"
        )
        for figure in headline_figures(theirs[seeds[0]]):
            ours = [headline_figures(results[_OURS][seed])[figure] or 0.0 for seed in seeds]
            other = [headline_figures(theirs[seed])[figure] or 0.0 for seed in seeds]
            ratio = "" if server == _OURS else f", ours over it {format_ratio(ours, other)}"
            print(f"  {figure}: {statistics.fmean(other):.3f}{ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="the program")
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--slots", type=int, nargs="+", default=[1, 4, 16, 40])
    args = parser.parse_args()
    results: Results = {}
    if args.results.exists():
        results = msgspec.json.decode(args.results.read_bytes(), type=Results)
    servers = [_OURS, *(f"-np {slots}" for slots in args.slots)]
    for seed in range(args.seeds):
        for server in random.Random(seed).sample(servers, len(servers)):
            if seed not in results.setdefault(server, {}):
                results[server][seed] = _burst(server, args.llama_server, seed)
                args.results.write_bytes(msgspec.json.encode(results))
    _report(results)


if __name__ == "__main__":
    main()
