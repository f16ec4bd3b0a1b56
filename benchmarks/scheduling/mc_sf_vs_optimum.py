"""mc-sf against the hindsight optimum on small instances, and against protect on larger ones."""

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
_REQUESTS = 6


def total_latency(requests: list[SimulatedRequest], pool: int, policy: str) -> float:
    settings = Settings(policy=policy, slots=128, kv_tokens=pool)
    return sum(map(latency_s, simulate(requests, settings, UNIT_COST).records()))


def least_total_latency(requests: list[SimulatedRequest], pool: int, known: float) -> float:
    """Chooses each one's start step. In its k-th step a request holds prompt + k - 1 cells."""
    horizon = sum(request.output_tokens for request in requests)
    starts = [(i, p) for i, r in enumerate(requests) for p in range(horizon - r.output_tokens + 1)]
    once = np.zeros((len(requests), len(starts)))
    cells = np.zeros((horizon, len(starts)))
    for column, (i, start) in enumerate(starts):
        steps = np.arange(requests[i].output_tokens)
        once[i, column] = 1
        cells[start + steps, column] = requests[i].prompt_tokens + steps
    ends = np.array([start + requests[i].output_tokens for i, start in starts])
    limits = [
        LinearConstraint(once, 1, 1),
        LinearConstraint(cells, 0, pool),
        LinearConstraint(ends, 0, known),
    ]
    result = milp(ends, constraints=limits, integrality=np.ones(len(starts)), bounds=Bounds(0, 1))
    if not result.success:
        raise RuntimeError(result.message)
    return float(result.fun)


def instance(seed: int, count: int) -> tuple[list[SimulatedRequest], int]:
    """As in Jaillet et al.: all arrive at once, and their lengths are known."""
    draw = random.Random(seed)
    pool = draw.randint(30, 50)
    prompts = [draw.randint(1, 5) for _ in range(count)]
    sizes = [(prompt, draw.randint(1, pool - prompt)) for prompt in prompts]
    return [SimulatedRequest(0.0, p, o, LengthDistribution.exactly(o)) for p, o in sizes], pool


def main() -> None:
    ratios = []
    for seed in range(_INSTANCES):
        requests, pool = instance(seed, _REQUESTS)
        own = total_latency(requests, pool, "mc-sf")
        ratios.append(own / least_total_latency(requests, pool, own))
    print(f"SIMULATED mc-sf over the optimum: mean {np.mean(ratios):.3f}, worst {max(ratios):.3f}")
    large = [instance(seed, 50) for seed in range(_INSTANCES)]
    own, other = (
        sum(total_latency(*one, policy) for one in large) for policy in ("mc-sf", "protect")
    )
    print(f"SIMULATED mc-sf over protect, with 50 requests: {own / other:.3f}")


if __name__ == "__main__":
    main()
