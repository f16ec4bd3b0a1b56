"""When each row of a workload is sent."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scheduler.errors import InferQueueError
from workloads.row import Row
from workloads.traffic.arrivals import Pattern, conversations, draw_times, own_times, think_times


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """`rate_per_s` of None keeps the file's own pace, times `speed`."""

    pattern: Pattern = "file"
    rate_per_s: float | None = None
    speed: float = 1.0
    requests: int | None = None
    think_s: float = 5.0

    @classmethod
    def of(cls, pattern: Pattern | None, rate_per_s: float | None, **rest: Any) -> Traffic:
        """Unless told otherwise, a rate means Poisson arrivals."""
        return cls(
            pattern=pattern or ("poisson" if rate_per_s else "file"), rate_per_s=rate_per_s, **rest
        )


def schedule(
    rows: Sequence[Row], traffic: Traffic, seed: int
) -> list[tuple[int, float, float | None]]:
    """For each request: its row's position, its arrival, and its think time if it follows one."""
    chats = conversations(rows)
    times = own_times(rows)[[chat[0] for chat in chats]]
    turns_a_chat = len(rows) / len(chats)
    if traffic.requests is not None:
        picks = np.random.default_rng([seed, 0]).integers(len(chats), size=traffic.requests)
        chats = [chats[pick] for pick in picks]
        gaps = np.diff(np.sort(times))
        times = np.cumsum(np.append(0.0, np.resize(gaps, len(chats) - 1)))
    if traffic.pattern != "file":
        rate = traffic.rate_per_s or (len(rows) / np.ptp(own_times(rows)) if np.ptp(times) else 0)
        if not rate:
            raise InferQueueError(
                f"--arrivals {traffic.pattern} needs a pace: give --load or --rate."
            )
        times = draw_times(traffic.pattern, len(chats), rate / turns_a_chat, seed)
    elif traffic.rate_per_s is not None:
        if not np.ptp(times):
            raise InferQueueError("The file has no arrival times to scale. Use --arrivals poisson.")
        times = times * (len(chats) * turns_a_chat / traffic.rate_per_s / np.ptp(times))
    thinks = iter(think_times(sum(map(len, chats)), traffic.think_s, seed).tolist())
    plan = [
        (position, arrival_s / traffic.speed, next(thinks) if position != chat[0] else None)
        for chat, arrival_s in zip(chats, times.tolist(), strict=True)
        for position in chat
    ]
    return plan[: traffic.requests]
