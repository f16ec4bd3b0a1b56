"""Chooses how many requests run at once, under `--slots auto`.

A step has a fixed cost, which all its rows share, and a cost for each row. One more row gives its
request a token without a step of its own, and those behind it start that much sooner. It also
lengthens the step for the shorter requests, which would otherwise have ended first. The batch is
as wide as makes the gain, less that delay, greatest.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scheduler.core.cost_model import BATCH_SIZES, CostModel
from scheduler.core.settings import BatchLimit

_READABLE_STEP_S = 1 / 8  # People read about five tokens a second.


class BatchCandidate(NamedTuple):
    size_s: float  # Its Gittins index: the work that it takes for each chance of finishing.
    cells: int
    streams: bool
    is_first_stream_of_key: bool = (
        False  # It is its key's first stream, and other keys have requests too.
    )


class KeyLoad(NamedTuple):
    """What one key has at the head of the order."""

    weight: float
    rows: int
    cells: int


class BatchSize(NamedTuple):
    slots: int
    limited_by: BatchLimit  # What keeps it from being wider.


def longest_step_s(cost: CostModel, cells: float) -> float:
    """A stream should keep up with its reader, unless it could not even alone."""
    alone_s = cost.decode_step_s(1, cells)
    return max(_READABLE_STEP_S, 2 * alone_s) if alone_s <= _READABLE_STEP_S else math.inf


def fair_step_s(keys: Collection[KeyLoad], cost: CostModel, gap_s: float) -> float:
    """Others' rows slow a key's steps only as its share of the time would, or by half a gap."""
    total_weight = sum(key.weight for key in keys)
    longest_s = math.inf
    for weight, rows, cells in keys:
        own_s = cost.decode_step_s(rows, cells)
        longest_s = min(longest_s, max(own_s * total_weight / weight, own_s + gap_s / 2))
    return longest_s if len(keys) > 1 else math.inf


def choose_batch_size(
    order: Iterable[BatchCandidate],
    in_flight: float,
    cost: CostModel,
    cap: int,
    fair_s: float = math.inf,
) -> BatchSize:
    """`order` is the head of the `in_flight` requests, in the order in which they would run.

    Where all of them should run, the width also has room for the newcomers that would. As long as
    steps stay short enough, it is never so narrow that one key's requests stop another's stream.
    """
    rows = best_rows = context = 0
    step_s = sizes_s = gain_s = best_gain_s = 0.0
    limit_s = math.inf
    for size_s, cells, streams, leads_a_key in order:
        wider_s = cost.decode_step_s(rows + 1, context + cells)
        if streams and limit_s == math.inf:
            limit_s = longest_step_s(cost, cells)
        if rows == cap or (rows and wider_s > min(limit_s, fair_s)):
            return BatchSize(best_rows, "cap" if best_rows == cap else "compute")
        row_s = wider_s - step_s
        usual_row_s = cost.decode_step_s(rows + 1, context + context / max(1, rows)) - step_s
        fixed_s = step_s - rows * usual_row_s
        # Each request ahead counts by how surely it ends first: one of equal size counts nothing.
        shorter = max(0.0, rows - sizes_s / size_s)
        rows = rows + 1
        context = context + cells
        step_s = wider_s
        sizes_s = sizes_s + size_s
        if rows > 1:
            # Only some of those behind it gain as much. The root did best in simulated bursts.
            gain_s += fixed_s * math.sqrt(in_flight / rows) - row_s * shorter
        if gain_s >= best_gain_s or leads_a_key:
            best_rows = rows
            best_gain_s = gain_s
    if best_rows < rows:
        return BatchSize(best_rows, "compute")
    return BatchSize(cap, "cap")


def max_throughput_batch_size(cost: CostModel, cap: int, kv_tokens: int, cells: float) -> int:
    """The width that gives most tokens a second, for requests that hold so many `cells` each."""
    most = max(1, min(cap, int(kv_tokens / max(1.0, cells))))
    widths = (most, *(rows for rows in reversed(BATCH_SIZES) if rows < most))
    return min(widths, key=lambda rows: cost.decode_step_s(rows, rows * cells) / rows)
