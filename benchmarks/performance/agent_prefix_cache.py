"""Measures the prefix cache with synthetic coding agents on a real server.

Six agents outgrow the KV cache over several turns, and eight arrive together with one system
prompt. Give the path of a llama-server to run it on the same six agents.
"""

from __future__ import annotations

import statistics
import sys

from benchmarks.harness.servers import run_server
from benchmarks.harness.upstream_servers import run_llama_server
from workloads.analysis.load_recorded_run import RecordedRun
from workloads.traffic.http_benchmark import BenchResult, BenchTarget
from workloads.traffic.send_schedule import TrafficSpec
from workloads.traffic.synthetic_agents import SyntheticAgents

_SIX = SyntheticAgents(6)
_EIGHT = SyntheticAgents(8, turns=1, system_tokens=1500, task_tokens=30, answer_tokens=60)
_KV_TOKENS = 4096
_SEEDS = 2
# llama-server's KV cache holds one such conversation in one slot, or any number when it is unified.
_LLAMA_SERVER_FLAGS = ("-np 1", "-np 2 -kvu", "-np 4 -kvu")


def _run_agents(url: str, agents: SyntheticAgents, seed: int) -> BenchResult:
    traffic = TrafficSpec(agents=agents.agents)
    return BenchTarget(url, ignore_eos=True).run(agents.rows(seed), traffic, seed)


def _prefilled_tokens(result: BenchResult) -> int:
    return result.prompt_tokens - result.cached_tokens


def _describe(result: BenchResult) -> str:
    mean_s = result.conversation.mean
    conversation = "none finished" if mean_s is None else f"{mean_s:.1f} s"
    turns = f"{result.completed} of {result.offered} turns"
    return f"{turns}, {_prefilled_tokens(result)} prefilled, a conversation: {conversation}"


def _fewest_prefilled_tokens(run: RecordedRun) -> int:
    """Count what a perfect cache would prefill: each last prompt, less answers and shared text."""
    last_prompt_tokens = {
        record.arrival.conversation: record.arrival.prompt_tokens
        for record in sorted(run.records, key=lambda record: record.arrival.id)
    }
    answer_tokens = _SIX.agents * (_SIX.turns - 1) * _SIX.answer_tokens
    shared_tokens = (_SIX.agents - 1) * _SIX.system_tokens
    return sum(last_prompt_tokens.values()) - answer_tokens - shared_tokens


def _llama_server_best_s(program: str, seed: int) -> float | None:
    """Return llama-server's best mean time for a conversation, among runs where all finished."""
    times_s = []
    for flags in _LLAMA_SERVER_FLAGS:
        with run_llama_server(program, f"-c {_KV_TOKENS} -fa on {flags}") as url:
            result = _run_agents(url, _SIX, seed)
        print(f"  llama-server {flags}: {_describe(result)}", flush=True)
        if result.completed == result.offered:
            times_s.append(result.conversation.mean or 0.0)
    return min(times_s, default=None)


def six_agents(llama_server: str | None) -> None:
    ratios = []
    for seed in range(_SEEDS):
        with run_server("--slots", 4, "--kv-tokens", _KV_TOKENS) as server:
            ours = _run_agents(server.url, _SIX, seed)
            fewest = _fewest_prefilled_tokens(server.run())
        excess = _prefilled_tokens(ours) / fewest
        print(f"seed {seed}: {_describe(ours)}; {excess:.3f} of the least, {fewest}", flush=True)
        best_s = _llama_server_best_s(llama_server, seed) if llama_server else None
        if best_s:
            ratios.append((ours.conversation.mean or 0.0) / best_s)
    if ratios:
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"of llama-server's time at its best: {statistics.fmean(ratios):.2f} ({each})")


def eight_together() -> None:
    with run_server("--slots", 8, "--kv-tokens", 2560, "--speculation", "off") as server:
        result = _run_agents(server.url, _EIGHT, 0)
        run = server.run()
    largest_batch = max(steps.work.decodes for sample in run.samples for steps in sample.steps)
    print(f"eight together: {_describe(result)}; {largest_batch} decoded in one step")


if __name__ == "__main__":
    eight_together()
    six_agents(sys.argv[1] if len(sys.argv) > 1 else None)
