"""Decides when each request of a workload is sent, for simulations and for live traffic alike."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from scheduler.core.length_distribution import Floats
from scheduler.errors import InferQueueError
from workloads.traffic.arrival_processes import (
    ArrivalPattern,
    conversation_ranges,
    draw_arrival_times,
    file_arrival_times,
)
from workloads.workload_row import WorkloadRow


@dataclass(frozen=True, kw_only=True)
class TrafficSpec:
    """How a workload's requests are to be sent: in what arrival pattern, how fast, and how many."""

    pattern: ArrivalPattern = "file"
    rate_per_s: float | None = None  # None keeps the file's own rate.
    speed: float = 1.0  # All times that come from the file or the pattern are divided by this.
    requests: int | None = None  # The rows are resampled to this many. None sends each once.
    think_s: float = 5.0  # The mean pause before a follow-up turn, where the file gives none.
    # With a number of agents, that many conversations run at once, and one starts as one ends.
    agents: int | None = None

    @classmethod
    def from_flags(
        cls, pattern: ArrivalPattern | None, rate_per_s: float | None, **fields: Any
    ) -> TrafficSpec:
        """Builds a `TrafficSpec` from command-line options.

        Without a `pattern`, arrivals are Poisson if a rate is given, and otherwise the file's own.
        """
        default_pattern: ArrivalPattern = "poisson" if rate_per_s else "file"
        return cls(pattern=pattern or default_pattern, rate_per_s=rate_per_s, **fields)


class ScheduledRequest(NamedTuple):
    """When to send one request of a workload.

    In a schedule, which is a list of these, the turns of a conversation are adjacent and in order.
    """

    row_index: int
    # The time at which its conversation starts. Infinity means "when another conversation ends".
    arrival_s: float
    # A follow-up turn is sent this long after the answer before it. A first turn has None.
    think_s: float | None

    @property
    def is_follow_up(self) -> bool:
        return self.think_s is not None


def build_schedule(
    rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int
) -> list[ScheduledRequest]:
    """Returns which of a workload's requests to send, and when.

    Resampling and arrival times apply to whole conversations, so that their turns stay together.
    """
    conversations = conversation_ranges(rows)
    if traffic.agents is not None:
        requests = traffic.requests or len(rows)
        conversations = _conversations_for_agents(conversations, traffic.agents, requests, seed)
        starts_s = [0.0 if i < traffic.agents else math.inf for i in range(len(conversations))]
        return _schedule_turns(rows, conversations, starts_s, traffic, seed)

    times = file_arrival_times(rows)[[turns[0] for turns in conversations]]
    turns_each = len(rows) / len(conversations)
    if traffic.requests is not None:
        picks = np.random.default_rng([seed, 0]).integers(len(conversations), size=traffic.requests)
        conversations = [conversations[pick] for pick in picks]
        # The file's gaps between arrivals are repeated for as long as they are needed.
        gaps = np.resize(np.diff(np.sort(times)), len(conversations) - 1)
        times = np.cumsum(np.append(0.0, gaps))
    times = _apply_pattern(times, turns_each, rows, traffic, seed)
    return _schedule_turns(rows, conversations, times.tolist(), traffic, seed)[: traffic.requests]


def repeat_numbers(schedule: Sequence[ScheduledRequest]) -> list[int]:
    """Returns, for each scheduled request, how often the same one has been sent before it."""
    times_sent = Counter[int]()
    numbers = []
    for request in schedule:
        numbers.append(times_sent[request.row_index])
        times_sent[request.row_index] += 1
    return numbers


def _conversations_for_agents(
    conversations: list[range], agents: int, requests: int, seed: int
) -> list[range]:
    """Picks the conversations for `agents` simulated clients, each running one at a time.

    It cycles through `conversations` in a shuffled order, until it has at least one for each client
    and at least `requests` turns in all.
    """
    order = cycle(np.random.default_rng([seed, 3]).permutation(len(conversations)).tolist())
    chosen: list[range] = []
    while len(chosen) < agents or requests > 0:
        chosen.append(conversations[next(order)])
        requests -= len(chosen[-1])
    return chosen


def _apply_pattern(
    times: Floats, turns_each: float, rows: Sequence[WorkloadRow], traffic: TrafficSpec, seed: int
) -> Floats:
    """Returns the time at which each conversation starts, under `traffic`'s arrival pattern.

    For the "file" pattern these are `times`, the file's own, scaled to any requested rate. Other
    patterns draw them at random. The rate counts requests, so it is divided by `turns_each`, the
    mean number of turns in a conversation.
    """
    span_s = np.ptp(times)
    rate_per_s = traffic.rate_per_s
    if traffic.pattern == "file":
        if rate_per_s is None:
            return times
        if not span_s:
            raise InferQueueError("The file has no arrival times to scale. Use --arrivals poisson.")
        scaled: Floats = times * (len(times) * turns_each / rate_per_s / span_s)
        return scaled
    if not rate_per_s:
        if not span_s:
            raise InferQueueError(
                f"--arrivals {traffic.pattern} needs a rate: give --load or --rate."
            )
        rate_per_s = len(rows) / float(np.ptp(file_arrival_times(rows)))
    return draw_arrival_times(traffic.pattern, len(times), rate_per_s / turns_each, seed)


def _schedule_turns(
    rows: Sequence[WorkloadRow],
    conversations: list[range],
    starts_s: list[float],
    traffic: TrafficSpec,
    seed: int,
) -> list[ScheduledRequest]:
    total_turns = sum(map(len, conversations))
    generator = np.random.default_rng([seed, 2])
    drawn_think_s = iter(generator.exponential(traffic.think_s, total_turns).tolist())
    schedule = []
    for turns, start_s in zip(conversations, starts_s, strict=True):
        arrival_s = start_s / traffic.speed
        schedule.append(ScheduledRequest(turns[0], arrival_s, None))
        for row_index in turns[1:]:
            file_think_s = rows[row_index].think_s
            think_s = next(drawn_think_s) if file_think_s is None else file_think_s / traffic.speed
            schedule.append(ScheduledRequest(row_index, arrival_s, think_s))
    return schedule
