"""Sizes a server: what fits in memory, and the highest rate that meets an objective."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from scheduler.core.cost_model import CostModel
from scheduler.core.events import MemoryFootprint, RequestRecord
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.models.sizing.fit_to_memory import ModelShape
from scheduler.telemetry.stats.request_summary import latency_s, span_s, ttft_s
from workloads.simulate.compare_policies import simulate_requests
from workloads.simulate.multi_model_settings import with_uniform_model_sizes
from workloads.simulate.scenario import Scenario
from workloads.traffic.arrival_processes import arrival_span_s, conversation_ranges
from workloads.traffic.send_schedule import TrafficSpec

HOURS_PER_MONTH = 730
_MOST_AGENTS = 512
_LOADS = [percent / 100 for percent in range(1, 99)]
_STEADY_S = 60.0  # Arrivals over less time than this say nothing of a steady rate.
_MOST_RUNS_FOR_RATE = 10
_MOST_RUNS_FOR_AGENTS = 15
REJECTED_S = 1e12
_OBJECTIVE = re.compile(
    r"(?:(?P<a>mean|max|p\d\d?(?:\.\d+)?)\W*)?(?P<what>ttft|first.?token|latency|wait)\W*?"
    r"(?P<b>mean|max|p\d\d?(?:\.\d+)?)?\s*(?:<=?|=|:|under)\s*(?P<limit>\d*\.?\d+)\s*(?P<unit>m?s)?"
)


@dataclass(frozen=True)
class LatencyObjective:
    statistic: str
    measure: str
    limit_s: float

    @classmethod
    def parse(cls, text: str) -> LatencyObjective:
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


class PolicyCapacity(Struct, frozen=True):
    """What one policy allows."""

    rate_per_s: float  # 0 if the objective is missed even when almost idle
    load: float
    gpus: int | None = None
    gpus_saved: int | None = None  # against the first policy
    monthly_cost: float | None = None
    monthly_saving: float | None = None
    agents: int | None = None  # the most at once, where the workload is of agents
    best_s: float | None = None  # the objective's figure when almost idle, where even that misses


class ExtraGpu(Struct, frozen=True):
    """What one more GPU behind the same queue would buy."""

    policy: str
    replicas: int  # with it
    rate_per_s: float
    agents: int | None
    times: float | None  # what is carried without it, if anything is
    # The objective's figure at the load that is provided for:
    figure_s: float | None
    figure_without_s: float | None


class CapacityPlan(Struct, frozen=True):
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
    policies: dict[str, PolicyCapacity]
    assumptions: list[str]
    memory: MemoryFootprint  # with those slots and that pool
    replicas: int
    one_more_gpu: ExtraGpu


@dataclass(frozen=True)
class GpuFit:
    """A model on one GPU. A recurrent state takes its memory by the slot, so slots count too."""

    outline: ModelShape
    slots: int
    pool_tokens: int  # the most that fit beside those slots
    footprint: Callable[[int], MemoryFootprint]  # by the pool
    assumption: str


@dataclass
class CapacityPlanner:
    scenario: Scenario
    traffic: TrafficSpec
    settings: Settings
    cost: CostModel
    objective: LatencyObjective
    seed: int = 0
    on_progress: Callable[[int, int], object] = lambda done, total: None
    on_offer: Callable[[str, PolicyCapacity], object] = lambda policy, capacity: None
    _runs: int = field(default=0, init=False)
    _most_runs: int = field(default=0, init=False)
    # Policies mostly carry about the same, so each search starts where the last one ended.
    _load_hint: int = field(default=len(_LOADS) - 1, init=False)

    @property
    def of_agents(self) -> bool:
        """Whether the workload is conversations that set their own pace."""
        return self.traffic.agents is not None

    def _records(self, settings: Settings, **traffic: Any) -> list[RequestRecord]:
        """Of the requests that can be judged: not those cancelled or refused in a recording."""
        requests = self.scenario.requests(replace(self.traffic, **traffic), self.seed)
        records = simulate_requests(requests, with_uniform_model_sizes(settings), self.cost)
        self._advance_to(self._runs + 1)
        stayed = [record for i, record in records.items() if not requests[i].early_exit]
        return stayed or list(records.values())

    def _advance_to(self, runs: int) -> None:
        self._runs = runs
        self.on_progress(runs, self._most_runs)

    @property
    def _most_runs_a_search(self) -> int:
        return _MOST_RUNS_FOR_AGENTS if self.of_agents else _MOST_RUNS_FOR_RATE

    def _figure(self, records: Sequence[RequestRecord]) -> float:
        measure: dict[str, Callable[[RequestRecord], float | None]] = {
            "ttft": ttft_s,
            "latency": latency_s,
            "wait": lambda r: r.wait_s,
        }
        # A request that was refused has missed any objective.
        values = [
            measure[self.objective.measure](r) or 0.0 if r.first_token_s is not None else REJECTED_S
            for r in records
        ]
        return self.objective.figure(values)

    def highest_rate(self, settings: Settings) -> PolicyCapacity:
        """Bisects the load below saturation, past which a finite run would only seem to pass."""
        capacity = self.scenario.capacity_per_s(settings, self.cost)
        low, high = -1, len(_LOADS)  # The first load meets the objective, and the second misses it.
        hints = [self._load_hint + offset for offset in (0, 1, -1, 8, -8)]
        while high - low > 1:
            at = next((hint for hint in hints if low < hint < high), (low + high) // 2)
            figure_s = self._figure(self._records(settings, rate_per_s=_LOADS[at] * capacity))
            low, high = (at, high) if figure_s <= self.objective.limit_s else (low, at)
        self._load_hint = max(0, low)
        if low < 0:
            return PolicyCapacity(0.0, 0.0, best_s=figure_s)
        return PolicyCapacity(_LOADS[low] * capacity, _LOADS[low])

    def most_agents(self, settings: Settings) -> PolicyCapacity:
        """Doubles, and then bisects. The first turns, which all come at once, are not judged."""
        rows = self.scenario.rows
        best = PolicyCapacity(0.0, 0.0, agents=0)
        turns = len(rows) / len(conversation_ranges(rows))
        low = 0
        high = math.inf
        while low < _MOST_AGENTS and high - low > max(1, low // 16):
            agents = max(1, 2 * low) if high == math.inf else int(low + high) // 2
            requests = max(self.traffic.requests or len(rows), round(2 * agents * turns))
            records = self._records(settings, agents=agents, requests=requests)
            last_s = max(record.arrival.t for record in records)
            figure_s = self._figure([r for r in records if r.arrival.t or not last_s])
            if figure_s <= self.objective.limit_s:
                rate = len(records) / span_s(records, 0.0)
                load = rate / self.scenario.capacity_per_s(settings, self.cost)
                low = agents
                best = PolicyCapacity(rate, load, agents=agents)
            else:
                high = agents
                best = best if low else PolicyCapacity(0.0, 0.0, agents=0, best_s=figure_s)
        return best

    def _search(self, settings: Settings) -> PolicyCapacity:
        """The runs that a search turns out not to need count as done."""
        runs_after = self._runs + self._most_runs_a_search
        found = self.most_agents(settings) if self.of_agents else self.highest_rate(settings)
        self._advance_to(runs_after)
        return found

    def settings_for(self, slots: int, pool_tokens: int) -> Settings:
        """Room for the largest request, and for twice what the slots hold on average."""
        wanted = self.scenario.max_kv_tokens() + 2 * slots * self.scenario.mean_kv_tokens()
        # Agents' prefixes can use all that there is.
        kv_tokens = min(pool_tokens, math.inf if self.of_agents else 256 * math.ceil(wanted / 256))
        return msgspec.structs.replace(self.settings, slots=slots, kv_tokens=int(kv_tokens))

    def offers(
        self,
        settings: Settings,
        policies: Sequence[str],
        demand_per_s: float | None,
        price: float | None,
    ) -> dict[str, PolicyCapacity]:
        offers: dict[str, PolicyCapacity] = {}
        for name in policies:
            under = msgspec.structs.replace(settings, policy=name)
            self.on_offer(name, offer := self._search(under))
            demand = self.traffic.agents if self.of_agents else demand_per_s
            if demand and offer.rate_per_s:
                gpus = math.ceil(demand * settings.replicas / (offer.agents or offer.rate_per_s))
                first = next(iter(offers.values())).gpus if offers else gpus
                saved = None if first is None else first - gpus
                month = None if price is None else price * HOURS_PER_MONTH
                saving = None if month is None or saved is None else month * saved
                offer = PolicyCapacity(
                    offer.rate_per_s,
                    offer.load,
                    gpus,
                    saved,
                    month and month * gpus,
                    saving,
                    offer.agents,
                )
            offers[name] = offer
        return offers

    def upgrade(
        self, settings: Settings, offers: dict[str, PolicyCapacity], demand_per_s: float | None
    ) -> ExtraGpu:
        """Under the default policy, or else the last."""
        name = settings.policy if settings.policy in offers else [*offers][-1]
        without = msgspec.structs.replace(settings, policy=name)
        more = msgspec.structs.replace(without, replicas=settings.replicas + 1)
        was = offers[name]
        offer = self._search(more)
        carried = was.agents or was.rate_per_s
        times = (offer.agents or offer.rate_per_s) / carried if carried else None

        def figure_s(under: Settings) -> float | None:
            if self.of_agents or not demand_per_s:
                return None
            found_s = self._figure(self._records(under, rate_per_s=demand_per_s))
            return found_s if found_s < REJECTED_S / 1e6 else None

        carries = (offer.rate_per_s, offer.agents, times)
        return ExtraGpu(name, more.replicas, *carries, figure_s(more), figure_s(without))

    def plan(
        self,
        room: GpuFit,
        policies: Sequence[str],
        *,
        kv_tokens: int | None = None,
        demand_per_s: float | None = None,
        price: float | None = None,
    ) -> CapacityPlan:
        scenario = self.scenario
        outline = room.outline
        settings = self.settings_for(room.slots, room.pool_tokens)
        fits = room.pool_tokens
        if kv_tokens:
            settings = msgspec.structs.replace(settings, kv_tokens=min(fits, kv_tokens))
        file_s = 0.0 if self.of_agents else arrival_span_s(scenario.rows)
        if not demand_per_s and file_s >= _STEADY_S:
            demand_per_s = len(scenario.rows) / file_s
        no_rate = (
            f"The file's {len(scenario.rows):,} requests came within {math.ceil(file_s)} s, "
            "which gives no steady rate"
            if file_s
            else "The file has no arrival times"
        )
        if price and self.traffic.agents == 0:
            raise InferQueueError("--gpu-price needs --agents, the number to provide for.")
        if price and not demand_per_s and not self.of_agents:
            raise InferQueueError(f"{no_rate}, so --gpu-price needs a --rate.")
        mean = scenario.mean_kv_tokens()
        largest = scenario.max_kv_tokens()
        requests = self.traffic.requests or len(scenario.rows)
        assumptions = [
            room.assumption,
            f"A running request holds {mean:.0f} tokens on average, and the largest {largest}.",
            f"Each rate is one simulation of {requests} requests with {self.traffic.pattern} "
            f"arrivals (seed {self.seed}), found to 1% of capacity and never above "
            f"{_LOADS[-1]:.0%} of it.",
            (
                f"Lengths are predicted by {scenario.predictor}. A refused request misses the "
                "objective."
            ),
        ]
        if self.of_agents:
            assumptions[2] = (
                f"Each count is one simulation (seed {self.seed}) of that many conversations at "
                f"once, the next starting as one ends, found to 6% and never above {_MOST_AGENTS}. "
                f"Host memory keeps {settings.host_tokens:,} tokens. The first turns, which all "
                "come at once, are not judged."
            )
        if settings.auto_slots:
            assumptions.append(f"The scheduler chooses the batch, of up to {settings.slots}.")
        if largest > outline.context_tokens > 0:
            assumptions.append(
                f"The model's context of {outline.context_tokens} is ignored: larger requests "
                "would be refused."
            )
        if demand_per_s:
            spread = "are split evenly over whole GPUs, each with its own server"
            if settings.replicas > 1:
                spread = f"take whole GPUs, at the rate of {settings.replicas} behind one queue"
            assumptions.append(
                f"{demand_per_s:.3g} requests a second {spread}. Savings are against {policies[0]}"
                + (f", at {price:g} an hour for {HOURS_PER_MONTH} hours a month." if price else ".")
            )
        elif not self.of_agents:
            assumptions.append(f"{no_rate}, so no GPUs are counted. Give --rate for that.")
        self._most_runs = (len(policies) + 1) * self._most_runs_a_search
        if demand_per_s and not self.of_agents:
            self._most_runs += 2  # The demand is also simulated with and without one more GPU.
        self._advance_to(0)
        offers = self.offers(settings, policies, demand_per_s, price)
        most = settings.slots if outline.state_bytes or outline.window_bytes else fits
        return CapacityPlan(
            "simulated",
            str(self.objective),
            outline.kv_bytes_per_token,
            fits,
            mean,
            min(most, int(fits / mean)),
            min(most, fits // largest),
            settings.slots,
            settings.kv_tokens,
            demand_per_s,
            offers,
            assumptions,
            room.footprint(settings.kv_tokens),
            settings.replicas,
            self.upgrade(settings, offers, demand_per_s),
        )
