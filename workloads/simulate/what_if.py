"""Simulates recent traffic under every policy, in a process of low priority.

Each simulation runs until its last request ends, so every policy is judged on the same requests.
An answer that has not really ended has no length yet. It gets several, drawn from its prediction,
and the figures are of all the draws together. Its median alone would make the predictor exact, and
so flatter the policies that rely on it.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from scheduler.core.cost_model import CostModel, MeasuredSteps
from scheduler.core.estimate.cost_fitting import fit_cost
from scheduler.core.events import Controls, Phase, RequestRecord
from scheduler.core.length_distribution import (
    PRIOR_LENGTHS,
    LengthDistribution,
    interned_distribution,
)
from scheduler.core.settings import Settings
from scheduler.helper_process import parent_channel
from scheduler.policies import LIVE
from scheduler.simulation.simulator import SimulatedRequest, Simulation
from scheduler.telemetry.request_log import draft_hits_and_misses, served_s, waited_s
from scheduler.telemetry.stats.request_summary import starvation_limit_s

MAX_REQUESTS = 400
ANSWER_SIZES = (("short", 50), ("medium", 250), ("long", 1 << 30))  # by tokens in the answer
_QUANTILES = (np.arange(16) + 0.5) / 16  # of a prediction, from which lengths are drawn
# A small window gets more draws, since one answer's length weighs more in it.
_MOST_DRAWS = 4
_REQUESTS_IN_ALL_DRAWS = 100
_MIN_REQUESTS = 12
_MIN_GAIN = 0.15
_MIN_WAITING = 0.05

RequestTimeline = tuple[list[tuple[float, Phase]], float | None]  # a request's phases, and its end


@dataclass(frozen=True)
class TrafficWindow:
    records: Sequence[RequestRecord]
    settings: Settings
    controls: Sequence[Controls]  # as they changed, up to those in force
    cost: CostModel
    steps: Sequence[MeasuredSteps]
    now: float


@dataclass(frozen=True)
class PolicyFigures:
    """Latencies in seconds. A request that is `unfinished` counts with its time so far."""

    mean: float
    wait: float
    percentiles: tuple[float, ...]  # 0 to 100
    unfinished: int
    tokens_per_s: float
    starved: int
    wait_to_service: tuple[float | None, ...]  # by `SIZES`
    timelines: dict[int, RequestTimeline]  # by the real request's id, on the real run's clock


@dataclass(frozen=True)
class WhatIfResult:
    requests: int
    span_s: float
    policies: dict[str, PolicyFigures]  # to the end of the last request
    real: PolicyFigures  # up to the present
    as_run: PolicyFigures  # up to the present too, simulated under the policies that were in force
    current_policy: str
    single_policy: bool = True  # no other policy had any of this traffic

    @property
    def has_queue(self) -> bool:
        """Whether requests would wait under FIFO, for more than a trifle of their time."""
        fifo = self.policies["fifo"]
        return fifo.wait > _MIN_WAITING * fifo.mean

    @property
    def is_conclusive(self) -> bool:
        """Whether there were enough requests, and enough waiting, to judge a policy by."""
        return self.requests >= _MIN_REQUESTS and self.has_queue

    @property
    def simulation_error(self) -> float:
        """How far the simulation of what really ran is from what happened."""
        return self.as_run.mean / self.real.mean - 1 if self.real.mean else 0.0

    def wait_change(self, policy: str) -> float:
        """The policy's mean wait against FIFO's: -0.4 is 40% less."""
        fifo_s = self.policies["fifo"].wait
        return self.policies[policy].wait / fifo_s - 1 if fifo_s else 0.0

    def suggestion(self) -> tuple[str, float] | None:
        """A policy and its gain, if that is well above the error and spares the tail."""
        if self.current_policy not in self.policies or self.requests < _MIN_REQUESTS:
            return None
        live = self.policies[self.current_policy]
        gains = {
            name: 1 - figures.mean / live.mean
            for name, figures in self.policies.items()
            if live.mean
            and figures.percentiles[99] <= 1.25 * live.percentiles[99]
            and figures.starved <= live.starved
        }
        best = max(gains, key=gains.__getitem__, default=None)
        if best is None or gains[best] <= max(_MIN_GAIN, 3 * abs(self.simulation_error)):
            return None
        return best, gains[best]


def recent_records(
    records: Sequence[RequestRecord], now: float, span_s: float = 600.0
) -> list[RequestRecord]:
    """The trailing window, begun where the server was empty if there is such a moment."""
    served = (r for r in records if r.generated or not r.end or (r.arrival.inputs and r.service_s))
    ordered = sorted(served, key=lambda r: r.arrival.id)
    first = next((i for i, r in enumerate(ordered) if r.arrival.t >= now - span_s), len(ordered))
    # Under a very long queue, keep to its older part: the newest have not been served at all.
    last = max((i for i, r in enumerate(ordered) if r.end), default=0) + MAX_REQUESTS // 2
    ordered = ordered[: max(last, first + MAX_REQUESTS)]
    first = max(first, len(ordered) - MAX_REQUESTS)
    busy_until_s = 0.0
    for i, record in enumerate(ordered[: (first + len(ordered)) // 2 + 1]):
        if i >= first and record.arrival.t >= busy_until_s:
            return ordered[i:]
        busy_until_s = max(busy_until_s, record.end.t if record.end else now)
    return ordered[first:]


def _answer_tokens(record: RequestRecord, lengths: LengthDistribution, draws: int) -> list[int]:
    """One length for each draw. Each request keeps its draws, so the figures do not jitter."""
    if record.end or record.looping:
        return [record.generated if record.end else record.arrival.max_tokens] * draws
    # Its draws are spread evenly over its prediction, and come in an order of its own.
    generator = np.random.default_rng(record.arrival.id)
    first = generator.integers(len(_QUANTILES))
    picks = (first + generator.permutation(draws) * len(_QUANTILES) // draws) % len(_QUANTILES)
    return [round(tokens) for tokens in lengths.quantiles(_QUANTILES[picks], record.generated)]


def _draws(records: Sequence[RequestRecord]) -> list[list[SimulatedRequest]]:
    """The same requests in each draw. Only the lengths of the unfinished differ."""
    most = 1 if all(record.end for record in records) else _MOST_DRAWS
    count = min(most, max(1, _REQUESTS_IN_ALL_DRAWS // len(records)))
    draws: list[list[SimulatedRequest]] = [[] for _ in range(count)]
    for record in records:
        guess = record.prediction
        lengths = interned_distribution(guess.survival, guess.cap) if guess else PRIOR_LENGTHS
        for draw, tokens in zip(draws, _answer_tokens(record, lengths, count), strict=True):
            draw.append(_request(record, lengths, tokens))
    return draws


def _request(record: RequestRecord, lengths: LengthDistribution, tokens: int) -> SimulatedRequest:
    arrival = record.arrival
    return SimulatedRequest(
        arrival.t,
        arrival.prompt_tokens,
        tokens,
        lengths,
        arrival.max_tokens,
        record.cached_tokens,
        arrival.tenant,
        arrival.service_class,
        arrival.weight,
        crowd=arrival.crowd,
        streams=arrival.streams,
        model=arrival.model,
        image_tokens=arrival.image_tokens,
        inputs=arrival.inputs,
        draft_guesses=draft_hits_and_misses(record),
        has_prediction=arrival.has_prediction,
    )


def timeline_of(record: RequestRecord) -> RequestTimeline:
    return record.phases, record.end.t if record.end else None


def _figures(
    runs: Sequence[Sequence[RequestRecord]], ids: Sequence[int], now: float
) -> PolicyFigures:
    """Of one run for each draw. `ids` are the real requests', in the order of a run's records."""
    records = [record for run in runs for record in run]
    waits = np.array([waited_s(record, now) for record in records])
    services = np.array([served_s(record, now) for record in records])
    latencies = waits + services
    tokens = np.array([record.generated for record in records])
    size = np.searchsorted([limit for _, limit in ANSWER_SIZES], tokens)
    span_s = sum(max(r.end.t if r.end else now for r in run) - run[0].arrival.t for run in runs)
    limit_s = starvation_limit_s(records)
    return PolicyFigures(
        float(latencies.mean()),
        float(waits.mean()),
        tuple(np.percentile(latencies, range(101)).tolist()),
        sum(record.end is None for record in runs[0]),
        float(tokens.sum()) / max(span_s, 1e-9),
        round(sum(record.passed_after_s > limit_s for record in records) / len(runs)),
        tuple(
            float(waits[size == i].sum() / served)
            if (served := services[size == i].sum())
            else None
            for i in range(len(ANSWER_SIZES))
        ),
        dict(zip(ids, map(timeline_of, runs[0]), strict=False)),
    )


def simulate_what_if(window: TrafficWindow) -> WhatIfResult:
    records = window.records
    draws = _draws(records)
    ids = [record.arrival.id for record in records]
    cost = fit_cost(window.steps, window.cost) if window.steps else window.cost
    # These requests were admitted, so no limit turns them away here.
    unlimited = replace(
        window.settings, max_queue=None, max_queued_work_s=None, queue_timeout_s=None
    )

    def run(
        requests: Sequence[SimulatedRequest], controls: Sequence[Controls], until_s: float
    ) -> list[RequestRecord]:
        simulation = Simulation(requests, replace(unlimited, policy="fifo"), cost)
        for one in controls:
            simulation.run(until_s=one.t)
            simulation.dispatcher.set_controls(
                LIVE.get(one.policy, LIVE["fifo"]), one.dial, one.held, False
            )
        simulation.run(until_s)
        return sorted(simulation.request_log.records(), key=lambda record: record.arrival.id)

    last = window.controls[-1]
    first_s = records[0].arrival.t
    policies = {}
    for name in LIVE:
        controls = [Controls(t=0.0, policy=name, dial=last.dial)]
        runs = [run(requests, controls, math.inf) for requests in draws]
        policies[name] = _figures(runs, ids, window.now)
    before = [one for one in window.controls if one.t <= first_s][-1:]
    steered = {(c.policy, c.dial, c.held) for c in window.controls if c.t > first_s or c in before}
    steady = steered == {(last.policy, last.dial, False)} and last.policy in policies
    as_run = _figures([run(draws[0], window.controls, window.now)], ids, window.now)
    real = _figures([records], ids, window.now)
    return WhatIfResult(
        len(records), window.now - first_s, policies, real, as_run, last.policy, steady
    )


if __name__ == "__main__":
    from workloads.simulate import what_if

    os.nice(10)
    import scipy.optimize  # noqa: F401  now, and not in the time that a simulation is charged

    with parent_channel() as parent:
        while windows := parent.receive(16):
            began = time.process_time()
            parent.send((what_if.simulate_what_if(windows[-1]), time.process_time() - began))
