"""Queueing formulas, to check a run against and to think with."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from scheduler.core.batch_size import max_throughput_batch_size
from scheduler.core.cost_model import CostModel
from scheduler.core.events import RequestRecord
from scheduler.core.settings import Settings

_USUAL_CELLS = 500


def squared_coefficient_of_variation(values: Sequence[float]) -> float | None:
    """Variance over squared mean: 0 for equal jobs, 1 for exponential ones."""
    return float(np.var(values) / np.mean(values) ** 2) if any(values) else None


def mg1_wait_s(rate_per_s: float, service_s: float, variation: float) -> float | None:
    """Pollaczek-Khinchine's mean wait under FIFO; None where there is no steady state."""
    load = rate_per_s * service_s
    if load >= 1 or math.isclose(load, 1):
        return None
    return load / (1 - load) * service_s * (1 + variation) / 2


def busy_batch_size(settings: Settings, cost: CostModel, cells: float = _USUAL_CELLS) -> int:
    """How many run at once on a busy replica, if each holds so many `cells`."""
    if settings.auto_slots:
        return max_throughput_batch_size(cost, settings.slots, settings.kv_tokens, cells)
    return settings.slots


def offered_load(
    records: Sequence[RequestRecord], settings: Settings, cost: CostModel, now: float, span_s: float
) -> float:
    """The work that arrived lately, over what the box does since its start, every slot full.

    A request that has not finished is taken to be as long as those that have.
    """
    admitted = (r for r in records if r.end is None or r.end.reason != "rate_limit")
    arrived = [r for r in admitted if r.arrival.t >= now - span_s or r.end is None]
    if not arrived:
        return 0.0
    lengths = [r.generated for r in records if r.end is not None and r.end.outcome == "completed"]
    usual = sum(lengths) / len(lengths) if lengths else 100.0
    tokens = sum(r.generated if r.end and r.generated else max(r.generated, usual) for r in arrived)
    prompt = sum(r.arrival.prompt_tokens for r in arrived) / len(arrived)
    uncached = prompt - sum(r.cached_tokens for r in arrived) / len(arrived)
    batch = busy_batch_size(settings, cost, cells := prompt + usual / 2)
    work_s = tokens * cost.decode_step_s(batch, batch * cells) / batch + len(
        arrived
    ) * cost.prompt_s(round(uncached))
    return work_s / settings.replicas / max(1.0, now - min(record.arrival.t for record in arrived))


@dataclass
class QueueLab:
    """One server and a backlog, stepped through time with Poisson arrivals and gamma service."""

    arrivals_per_s: float = 2.0
    service_per_s: float = 3.0
    variation: float = 1.0
    now: float = 0.0
    backlog: list[int] = field(default_factory=list)  # after each step
    finished: int = 0
    _total_s: float = 0.0
    _in_system: list[tuple[float, float]] = field(default_factory=list)  # arrival and departure
    _random: random.Random = field(default_factory=lambda: random.Random(1))

    @property
    def expected_s(self) -> float | None:
        wait_s = mg1_wait_s(self.arrivals_per_s, 1 / self.service_per_s, self.variation)
        return None if wait_s is None else wait_s + 1 / self.service_per_s

    @property
    def measured_s(self) -> float | None:
        return self._total_s / self.finished if self.finished else None

    def reset(self) -> QueueLab:
        return QueueLab(self.arrivals_per_s, self.service_per_s, self.variation)

    def step(self, seconds: float = 1.0) -> None:
        draw = self._random
        end_s = self.now + seconds
        mean_s = 1 / self.service_per_s
        while (arrival_s := self.now + draw.expovariate(self.arrivals_per_s)) < end_s:
            self.now = arrival_s
            spread = self.variation
            service_s = draw.gammavariate(1 / spread, mean_s * spread) if spread else mean_s
            free_s = self._in_system[-1][1] if self._in_system else 0.0
            self._in_system.append((arrival_s, max(arrival_s, free_s) + service_s))
        self.now = end_s
        gone = [left - came for came, left in self._in_system if left <= end_s]
        del self._in_system[: len(gone)]
        self.finished += len(gone)
        self._total_s += sum(gone)
        self.backlog = [*self.backlog[-599:], len(self._in_system)]
