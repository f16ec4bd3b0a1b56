"""When each row of a workload is sent."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

import numpy as np

from scheduler.errors import InferQueueError
from workloads.traffic.arrival_processes import (
    ArrivalPattern,
    conversation_ranges,
    draw_arrival_times,
    draw_think_times,
    file_arrival_times,
)
from workloads.workload_row import WorkloadRow


@dataclass(frozen=True, kw_only=True)
class TrafficSpec:
    """`rate_per_s` of None keeps the file's own pace, times `speed`."""

    pattern: ArrivalPattern = "file"
    rate_per_s: float | None = None
    speed: float = 1.0
    requests: int | None = None
    think_s: float = 5.0
    agents: int | None = None  # so many conversations at once, the next starting as one ends

    @classmethod
    def from_flags(
        cls, pattern: ArrivalPattern | None, rate_per_s: float | None, **rest: Any
    ) -> TrafficSpec:
        """Unless told otherwise, a rate means Poisson arrivals."""
        return cls(
            pattern=pattern or ("poisson" if rate_per_s else "file"), rate_per_s=rate_per_s, **rest
        )


def build_schedule(
    rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int
) -> list[tuple[int, float, float | None]]:
    """For each request: its row's position, its arrival, and its think time if it follows one.

    A conversation that starts when another ends arrives at infinity.
    """
    chats = conversation_ranges(rows)
    if traffic.agents is not None:
        chats = _in_turn(chats, traffic.agents, traffic.requests or len(rows), seed)
        starts = [0.0 if i < traffic.agents else math.inf for i in range(len(chats))]
        return _plan(rows, chats, starts, traffic, seed)
    times = file_arrival_times(rows)[[chat[0] for chat in chats]]
    turns_a_chat = len(rows) / len(chats)
    if traffic.requests is not None:
        picks = np.random.default_rng([seed, 0]).integers(len(chats), size=traffic.requests)
        chats = [chats[pick] for pick in picks]
        gaps = np.diff(np.sort(times))
        times = np.cumsum(np.append(0.0, np.resize(gaps, len(chats) - 1)))
    if traffic.pattern != "file":
        rate = traffic.rate_per_s or (
            len(rows) / np.ptp(file_arrival_times(rows)) if np.ptp(times) else 0
        )
        if not rate:
            raise InferQueueError(
                f"--arrivals {traffic.pattern} needs a pace: give --load or --rate."
            )
        times = draw_arrival_times(traffic.pattern, len(chats), rate / turns_a_chat, seed)
    elif traffic.rate_per_s is not None:
        if not np.ptp(times):
            raise InferQueueError("The file has no arrival times to scale. Use --arrivals poisson.")
        times = times * (len(chats) * turns_a_chat / traffic.rate_per_s / np.ptp(times))
    return _plan(rows, chats, times.tolist(), traffic, seed)[: traffic.requests]


def repeat_numbers(plan: Sequence[tuple[int, float, float | None]]) -> list[int]:
    """For each request, how often its row has come before."""
    counts = defaultdict[int, Iterator[int]](count)
    return [next(counts[position]) for position, _, _ in plan]


def _in_turn(chats: list[range], agents: int, requests: int, seed: int) -> list[range]:
    """In a seeded order, and over again until every agent has one and there are enough requests."""
    order = cycle(np.random.default_rng([seed, 3]).permutation(len(chats)).tolist())
    chosen: list[range] = []
    while len(chosen) < agents or requests > 0:
        chosen.append(chats[next(order)])
        requests -= len(chosen[-1])
    return chosen


def _plan(
    rows: Sequence[WorkloadRow],
    chats: list[range],
    starts: list[float],
    traffic: TrafficSpec,
    seed: int,
) -> list[tuple[int, float, float | None]]:
    drawn = iter(draw_think_times(sum(map(len, chats)), traffic.think_s, seed).tolist())

    def think_s(row: WorkloadRow) -> float:
        return next(drawn) if row.think_s is None else row.think_s / traffic.speed

    return [
        (
            position,
            start_s / traffic.speed,
            think_s(rows[position]) if position != chat[0] else None,
        )
        for chat, start_s in zip(chats, starts, strict=True)
        for position in chat
    ]
