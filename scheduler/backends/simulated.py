"""Executes plans with the cost model, many steps in one jump."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from scheduler.core.cost import CostModel
from scheduler.core.plan import Plan, Stepped, StepResult


class SimulatedBackend:
    """It alone knows the true lengths."""

    def __init__(self, cost: CostModel) -> None:
        self.last_cell: dict[int, int] = {}  # by request: how many are filled when it ends
        self.texts: dict[int, NDArray[np.intc]] = {}  # prompt and answer, if the cache is simulated
        self.calls: set[int] = set()  # whose answer calls a tool
        self._cost = cost

    def execute(self, plan: Plan, within_s: float) -> StepResult:
        """Run until the plan lapses, a request ends, or a step has passed `within_s`."""
        copied_s = self._cost.copy_s * plan.copied_cells if plan.ops else 0.0
        step_s = self._cost.step_s(plan.work)
        growth_s = self._cost.context_s * plan.work.decodes
        steps = plan.steps
        if steps > 1:
            steps = min(steps, *(self.last_cell[feed.id] - feed.start for feed in plan.feeds))
            slowest_s = step_s + growth_s * steps
            if slowest_s * steps > within_s - copied_s:
                steps = max(1, math.floor((within_s - copied_s) / slowest_s))
        requests = {}
        for id, start, tokens, samples in plan.feeds:
            cells = start + tokens * steps
            stopped = samples and cells >= self.last_cell[id]
            stepped = requests[id] = Stepped(cells, steps * samples, stopped=stopped)
            if samples and id in self.texts:
                stepped.tokens = self.texts[id][cells + 1 - steps : cells + 1].tolist()
                stepped.called = stopped and id in self.calls
        seconds = steps * step_s + growth_s * steps * (steps - 1) / 2
        return StepResult(requests, steps, copy_s=copied_s, engine_s=seconds)
