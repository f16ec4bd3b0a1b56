"""Simulates the `mc-sf` policy against the optimal schedule, and against the `protect` baseline.

The instances are drawn as in Jaillet et al. The optimum is an integer program, so it is solved only
for small instances.
"""

from __future__ import annotations

import random

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from scheduler.core.cost_model import UNIT_COST
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import Settings
from scheduler.simulation.simulator import SimulatedRequest, simulate
from scheduler.telemetry.stats.request_summary import latency_s

_INSTANCES = 20
_SMALL_REQUESTS = 6
_LARGE_REQUESTS = 50


def draw_instance(seed: int, count: int) -> tuple[list[SimulatedRequest], int]:
    """Return requests that all arrive at once with known lengths, and a KV cache size."""
    rng = random.Random(seed)
    kv_tokens = rng.randint(30, 50)
    prompts = [rng.randint(1, 5) for _ in range(count)]
    requests = []
    for prompt in prompts:
        output = rng.randint(1, kv_tokens - prompt)
        requests.append(SimulatedRequest(0.0, prompt, output, LengthDistribution.exactly(output)))
    return requests, kv_tokens


def total_latency(requests: list[SimulatedRequest], kv_tokens: int, policy: str) -> float:
    """Return the sum of the requests' latencies under a policy, in steps."""
    settings = Settings(policy=policy, slots=128, kv_tokens=kv_tokens)
    return sum(map(latency_s, simulate(requests, settings, UNIT_COST).records()))


def optimal_latency(requests: list[SimulatedRequest], kv_tokens: int, upper_bound: float) -> float:
    """Return the least total latency of any schedule without preemption, in steps.

    There is a binary variable for each request and each step in which it could start. In its k-th
    step a request holds prompt + k - 1 KV cells, and no step may hold more than `kv_tokens`.
    """
    horizon = sum(request.output_tokens for request in requests)
    choices = [
        (index, start)
        for index, request in enumerate(requests)
        for start in range(horizon - request.output_tokens + 1)
    ]
    starts_request = np.zeros((len(requests), len(choices)))
    cells_in_step = np.zeros((horizon, len(choices)))
    for column, (index, start) in enumerate(choices):
        steps = np.arange(requests[index].output_tokens)
        starts_request[index, column] = 1
        cells_in_step[start + steps, column] = requests[index].prompt_tokens + steps
    ends = np.array([start + requests[index].output_tokens for index, start in choices])
    constraints = [
        LinearConstraint(starts_request, 1, 1),
        LinearConstraint(cells_in_step, 0, kv_tokens),
        LinearConstraint(ends, 0, upper_bound),
    ]
    integrality = np.ones(len(choices))
    result = milp(ends, constraints=constraints, integrality=integrality, bounds=Bounds(0, 1))
    if not result.success:
        raise RuntimeError(result.message)
    return float(result.fun)


def main() -> None:
    ratios = []
    for seed in range(_INSTANCES):
        requests, kv_tokens = draw_instance(seed, _SMALL_REQUESTS)
        latency = total_latency(requests, kv_tokens, "mc-sf")
        ratios.append(latency / optimal_latency(requests, kv_tokens, upper_bound=latency))
    print(f"SIMULATED mc-sf over the optimum: mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}")
    large = [draw_instance(seed, _LARGE_REQUESTS) for seed in range(_INSTANCES)]
    mc_sf = sum(total_latency(*instance, "mc-sf") for instance in large)
    protect = sum(total_latency(*instance, "protect") for instance in large)
    print(f"SIMULATED mc-sf over protect, with {_LARGE_REQUESTS} requests: {mc_sf / protect:.3f}")


if __name__ == "__main__":
    main()
