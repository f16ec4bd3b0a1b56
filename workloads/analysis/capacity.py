"""Sizes a server: what fits in memory, and the highest rate that meets an objective."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
from msgspec import Struct

from scheduler.core.cost import CostModel
from scheduler.core.events import Footprint, Record
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.models.fit import Outline
from scheduler.simulation import simulate
from scheduler.telemetry.summary import latency_s, ttft_s
from workloads.analysis.scenario import Scenario
from workloads.traffic.arrivals import own_times
from workloads.traffic.schedule import Traffic

HOURS_A_MONTH = 730
_SLOT_CHOICES = (1, 2, 4, 8, 16, 32, 64)
_HIGHEST_LOAD, _LOWEST_LOAD, _HALVINGS = 0.98, 0.01, 7
_OBJECTIVE = re.compile(
    r"(?:(?P<a>mean|max|p\d\d?(?:\.\d+)?)\W*)?(?P<what>ttft|first.?token|latency|wait)\W*?"
    r"(?P<b>mean|max|p\d\d?(?:\.\d+)?)?\s*(?:<=?|=|:|under)\s*(?P<limit>\d*\.?\d+)\s*(?P<unit>m?s)?"
)


@dataclass(frozen=True)
class Objective:
    statistic: str
    measure: str
    limit_s: float

    @classmethod
    def parse(cls, text: str) -> Objective:
        found = _OBJECTIVE.fullmatch(text.strip().lower().replace("_", " "))
        if found is None or not float(found["limit"]):
            raise InferQueueError(
                f"Cannot read the objective {text!r}. Write it like 'p95 ttft < 2s': mean, max or "
                "a percentile, of ttft, latency or wait."
            )
        measure = "ttft" if found["what"].startswith("first") else found["what"]
        limit_s = float(found["limit"]) / (1000 if found["unit"] == "ms" else 1)
        return cls(found["a"] or found["b"] or "p95", measure, limit_s)

    def __str__(self) -> str:
        return f"{self.statistic} {self.measure} < {self.limit_s:g} s"

    def figure(self, values: Sequence[float]) -> float:
        if self.statistic == "mean":
            return float(np.mean(values))
        return float(
            np.percentile(values, 100 if self.statistic == "max" else float(self.statistic[1:]))
        )


class Capacity(Struct, frozen=True):
    """What one policy allows."""

    rate_per_s: float  # 0 if the objective is missed even when almost idle
    load: float
    gpus: int | None = None
    gpus_saved: int | None = None  # against the first policy
    monthly_cost: float | None = None
    monthly_saving: float | None = None


class Sizing(Struct, frozen=True):
    source: str
    objective: str
    kv_bytes_per_token: int
    pool_tokens_that_fit: int
    mean_cells_per_request: float
    max_concurrent: int
    max_concurrent_at_largest: int
    slots: int
    kv_tokens: int
    demand_per_s: float | None
    policies: dict[str, Capacity]
    assumptions: list[str]
    memory: Footprint  # with those slots and that pool


@dataclass(frozen=True)
class Room:
    """A model on one GPU. A recurrent state takes its memory by the slot, so slots count too."""

    outline: Outline
    pool_tokens: Callable[[int], int]  # the most that fit, by slots
    footprint: Callable[[int, int], Footprint]  # by slots and pool
    assumption: str


@dataclass(frozen=True)
class Planner:
    scenario: Scenario
    traffic: Traffic
    settings: Settings
    cost: CostModel
    objective: Objective
    seed: int = 0
    on_run: Callable[[], object] = lambda: None

    def _meets(self, settings: Settings, rate_per_s: float) -> bool:
        requests = self.scenario.requests(replace(self.traffic, rate_per_s=rate_per_s), self.seed)
        records = simulate(requests, settings, self.cost).records()
        self.on_run()
        measure: dict[str, Callable[[Record], float | None]] = {
            "ttft": ttft_s,
            "latency": latency_s,
            "wait": lambda r: r.wait_s,
        }
        # A request that was refused has missed any objective.
        values = [
            measure[self.objective.measure](r) or 0.0 if r.first_token_s is not None else 1e12
            for r in records
        ]
        return self.objective.figure(values) <= self.objective.limit_s

    def highest_rate(self, settings: Settings, halvings: int = _HALVINGS) -> Capacity:
        """Bisects the load below saturation, past which a finite run would only seem to pass."""
        capacity = self.scenario.capacity_per_s(settings, self.cost)
        low, high = 0.0, _HIGHEST_LOAD
        for _ in range(halvings):
            load = max(_LOWEST_LOAD, (low + high) / 2)
            low, high = (load, high) if self._meets(settings, load * capacity) else (low, load)
        return Capacity(low * capacity, low)

    def settings_for(self, slots: int, pool_tokens: int) -> Settings:
        """Room for the largest request, and for twice what the slots hold on average."""
        wanted = self.scenario.largest_cells() + 2 * slots * self.scenario.mean_cells()
        kv_tokens = min(pool_tokens, 256 * math.ceil(wanted / 256))
        return msgspec.structs.replace(self.settings, slots=slots, kv_tokens=kv_tokens)

    def best_settings(self, pool_tokens: Callable[[int], int]) -> Settings:
        """The fewest slots that come within 5% of the best rate, under the default policy."""
        mean = self.scenario.mean_cells()
        choices = [
            self.settings_for(n, pool_tokens(n))
            for n in _SLOT_CHOICES
            if n == 1 or n * mean <= pool_tokens(n)
        ]
        rates = [self.highest_rate(settings, halvings=5).rate_per_s for settings in choices]
        return next(s for s, rate in zip(choices, rates, strict=True) if rate >= 0.95 * max(rates))

    def offers(
        self,
        settings: Settings,
        policies: Sequence[str],
        demand_per_s: float | None,
        price: float | None,
    ) -> dict[str, Capacity]:
        offers: dict[str, Capacity] = {}
        for name in policies:
            offer = self.highest_rate(msgspec.structs.replace(settings, policy=name))
            if demand_per_s and offer.rate_per_s:
                gpus = math.ceil(demand_per_s / offer.rate_per_s)
                first = next(iter(offers.values())).gpus if offers else gpus
                saved = None if first is None else first - gpus
                month = None if price is None else price * HOURS_A_MONTH
                saving = None if month is None or saved is None else month * saved
                offer = Capacity(
                    offer.rate_per_s, offer.load, gpus, saved, month and month * gpus, saving
                )
            offers[name] = offer
        return offers

    def plan(
        self,
        room: Room,
        policies: Sequence[str],
        *,
        slots: int | None = None,
        kv_tokens: int | None = None,
        demand_per_s: float | None = None,
        price: float | None = None,
    ) -> Sizing:
        scenario, outline = self.scenario, room.outline

        def pool(slots: int) -> int:
            return min(room.pool_tokens(slots), kv_tokens or room.pool_tokens(slots))

        settings = self.settings_for(slots, pool(slots)) if slots else self.best_settings(pool)
        if kv_tokens:
            settings = msgspec.structs.replace(settings, kv_tokens=pool(settings.slots))
        fits = room.pool_tokens(settings.slots)
        span_s = float(np.ptp(own_times(scenario.rows)))
        demand_per_s = demand_per_s or (len(scenario.rows) / span_s if span_s else None)
        if price and not demand_per_s:
            raise InferQueueError("The file has no arrival times, so --gpu-price needs a --rate.")
        mean, largest = scenario.mean_cells(), scenario.largest_cells()
        requests = self.traffic.requests or len(scenario.rows)
        assumptions = [
            room.assumption,
            f"A running request holds {mean:.0f} tokens on average, and the largest {largest}.",
            f"Each rate is one simulation of {requests} requests with {self.traffic.pattern} "
            f"arrivals (seed {self.seed}), found to 1% of capacity and never above "
            f"{_HIGHEST_LOAD:.0%} of it.",
            (
                f"Lengths are predicted by {scenario.predictor}. A refused request misses the "
                "objective."
            ),
        ]
        if not slots:
            assumptions.append("The slots are the fewest within 5% of the best rate under boost.")
        if largest > outline.context_tokens > 0:
            assumptions.append(
                f"The model's context of {outline.context_tokens} is ignored: larger requests "
                "would be refused."
            )
        if demand_per_s:
            assumptions.append(
                f"{demand_per_s:.3g} requests a second are split evenly over whole GPUs, "
                "each with its "
                f"own server. Savings are against {policies[0]}"
                + (f", at {price:g} an hour for {HOURS_A_MONTH} hours a month." if price else ".")
            )
        return Sizing(
            "simulated",
            str(self.objective),
            outline.kv_bytes_per_token,
            fits,
            mean,
            int(fits / mean),
            fits // largest,
            settings.slots,
            settings.kv_tokens,
            demand_per_s,
            self.offers(settings, policies, demand_per_s, price),
            assumptions,
            room.footprint(settings.slots, settings.kv_tokens),
        )
