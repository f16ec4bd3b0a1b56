"""Measures InferQueue in front of llama-server and Ollama, beside the same server called directly.

The sides take turns in each round. Rounds are saved as they end, so the same command continues an
interrupted run, and a larger --rounds adds to a finished one. It runs in a network namespace with
no route out, on the programs of scripts/install-test-programs.sh.
"""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import network_namespaces
from benchmarks.harness.servers import SMALL_MODEL
from benchmarks.upstreams import burst, first_token, long_requests, many_streams
from benchmarks.upstreams.comparison import FREE_UPSTREAM, REAL_UPSTREAMS, Comparison
from scheduler.models.sources.pull import pull


class _Target(NamedTuple):
    measure: Callable[[Comparison], None]
    report: Callable[[Comparison], None]
    rounds: int
    upstreams: tuple[str, ...] = REAL_UPSTREAMS


_ALL_UPSTREAMS = (FREE_UPSTREAM, *REAL_UPSTREAMS)
_TARGETS = {
    "first-token": _Target(first_token.measure, first_token.report, 4, _ALL_UPSTREAMS),
    "streams": _Target(many_streams.measure, many_streams.report, 2, (FREE_UPSTREAM,)),
    "throughput": _Target(long_requests.measure_throughput, long_requests.report_throughput, 4),
    "newcomer": _Target(long_requests.measure_newcomer, long_requests.report_newcomer, 4),
    "burst": _Target(burst.measure, burst.report, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file")
    parser.add_argument("--targets", nargs="+", choices=_TARGETS, default=_TARGETS)
    parser.add_argument("--upstreams", nargs="+", choices=_ALL_UPSTREAMS, default=_ALL_UPSTREAMS)
    parser.add_argument("--rounds", type=int, help="in place of each target's own number")
    parser.add_argument("--slots", type=int, default=4, help="the upstream's")
    parser.add_argument("--threads", type=int, default=2, help="the upstream's")
    parser.add_argument("--long-tokens", type=int, default=150, help="of each long answer")
    parser.add_argument("--llama-server", help="a program to run in place of conda-forge's")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for InferQueue")
    args = parser.parse_args()
    pull(SMALL_MODEL)  # Nothing can be downloaded from inside the namespace.
    network_namespaces.rerun_isolated()
    for name in args.targets:
        target = _TARGETS[name]
        for upstream in (one for one in target.upstreams if one in args.upstreams):
            comparison = Comparison(
                target=name,
                upstream=upstream,
                rounds=args.rounds or target.rounds,
                results=args.results,
                slots=args.slots,
                threads=args.threads,
                long_tokens=args.long_tokens,
                llama_server=args.llama_server,
                flags=args.flags,
            )
            if comparison.remaining():
                target.measure(comparison)
            print(comparison.title)
            target.report(comparison)
            print(flush=True)


if __name__ == "__main__":
    main()
