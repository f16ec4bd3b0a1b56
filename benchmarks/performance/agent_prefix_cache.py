"""Agents at a real server: six that outgrow the pool, and eight that come together.

Give the path of a llama-server, to run it on the same agents in the same rounds.
"""

from __future__ import annotations

import statistics
import sys

from benchmarks.harness.servers import run_llama_server, run_server
from workloads.traffic.http_benchmark import BenchResult, BenchTarget
from workloads.traffic.send_schedule import TrafficSpec
from workloads.traffic.synthetic_agents import SyntheticAgents

_SIX = SyntheticAgents(6)
_EIGHT = SyntheticAgents(8, turns=1, system_tokens=1500, task_tokens=30, answer_tokens=60)
_POOL = 4096
# A pool of 4,096 holds one such conversation in each of one or two slots, or any in one pool.
_PEER_SETTINGS = ("-np 1", "-np 2 -kvu", "-np 4 -kvu")


def play(url: str, crew: SyntheticAgents, seed: int) -> BenchResult:
    return BenchTarget(url, ignore_eos=True).run(
        crew.rows(seed), TrafficSpec(agents=crew.agents), seed
    )


def _said(found: BenchResult) -> str:
    mean = (
        "none was whole" if found.conversation.mean is None else f"{found.conversation.mean:.1f} s"
    )
    read = found.prompt_tokens - found.cached_tokens
    return f"{found.completed} of {found.offered} turns, read {read}, a conversation: {mean}"


def six_agents(peer: str | None, seeds: int) -> None:
    ratios = []
    for seed in range(seeds):
        with run_server("--slots", 4, "--kv-tokens", _POOL) as served:
            own = play(served.url, _SIX, seed)
            run = served.run()
        # What each conversation ends with, less its answers, and the system prompt only once.
        lasts = {
            r.arrival.conversation: r.arrival.prompt_tokens
            for r in sorted(run.records, key=lambda r: r.arrival.id)
        }
        answers = _SIX.agents * (_SIX.turns - 1) * _SIX.answer_tokens
        least = sum(lasts.values()) - answers - (_SIX.agents - 1) * _SIX.system_tokens
        times = (own.prompt_tokens - own.cached_tokens) / least
        print(f"seed {seed}: {_said(own)}; {times:.3f} of the least, {least}", flush=True)
        best = []
        for settings in _PEER_SETTINGS if peer else ():
            with run_llama_server(peer or "", f"-c {_POOL} -fa on {settings}") as url:
                other = play(url, _SIX, seed)
            print(f"  llama-server {settings}: {_said(other)}", flush=True)
            best += [other.conversation.mean or 0.0] * (other.completed == other.offered)
        if best:
            ratios.append((own.conversation.mean or 0.0) / min(best))
    if ratios:
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"of llama-server's time at its best: {statistics.fmean(ratios):.2f} ({each})")


def eight_together() -> None:
    with run_server("--slots", 8, "--kv-tokens", 2560, "--speculation", "off") as served:
        found = play(served.url, _EIGHT, 0)
        run = served.run()
    together = max(row.work.decodes for sample in run.samples for row in sample.steps)
    print(f"eight together: {_said(found)}; {together} decoded in one step")


if __name__ == "__main__":
    eight_together()
    six_agents(sys.argv[1] if len(sys.argv) > 1 else None, seeds=2)
