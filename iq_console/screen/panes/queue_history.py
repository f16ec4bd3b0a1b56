"""Draws sparklines of the last five minutes' queue length and waits, with the policy in force."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

import numpy as np
from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import sparkline
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.policy_labels import policy_label
from scheduler.telemetry.request_log import waited_s

_WINDOW_S = 300.0
_LABEL_WIDTH = 8
_PEAK_WIDTH = len(" peak 0.00s")


def draw_queue_history(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws the queue's length and the longest waits over time, above the policy in force.

    There are no totals by policy. A policy inherits the queue that the one before it left, so such
    totals would mislead.
    """
    dashboard = ui.dashboard
    return dashboard.memoized(("queue history", width), lambda: _content(dashboard, width))


def _content(dashboard: DashboardState, width: int) -> PaneContent:
    """Computes the pane that `draw_queue_history` caches."""
    now = dashboard.now
    columns = max(1, width - _LABEL_WIDTH - _PEAK_WIDTH)
    records, samples = dashboard.recent_activity(_WINDOW_S)
    records = [r for r in records if r.end is None or r.end.outcome != "rejected"]
    start_s = max(now - _WINDOW_S, min((record.arrival.t for record in records), default=now))
    span_s = max(now - start_s, 1.0)

    def column_at(t: float) -> int:
        return max(0, min(columns - 1, int((t - start_s) / span_s * columns)))

    queue_lengths = [0.0] * columns
    sample_ends = [*(sample.t for sample in samples[1:]), now]
    for sample, end_s in zip(samples, sample_ends, strict=False):
        for x in range(column_at(sample.t), column_at(end_s) + 1):
            queue_lengths[x] = max(queue_lengths[x], sample.waiting)

    # There may be thousands of requests, so numpy finds the longest wait in each column.
    arrivals_s = np.array([record.arrival.t for record in records])
    arrival_columns = np.clip((arrivals_s - start_s) / span_s * columns, 0, columns - 1).astype(int)
    longest_waits = np.zeros(columns)
    np.maximum.at(longest_waits, arrival_columns, [waited_s(record, now) for record in records])

    lines = [
        _strip("queue", queue_lengths, fmt.short_count, "yellow"),
        _strip("wait", longest_waits.tolist(), fmt.seconds, "cyan"),
        _policy_band(dashboard, column_at, columns),
    ]
    title = f"The last {fmt.seconds(span_s)}  {dashboard.source_label}"
    return PaneContent(lines, title, "each wait is drawn at its request's arrival")


def _strip(label: str, values: list[float], format: Callable[[float], str], style: str) -> Text:
    peak = max(values)
    bars = sparkline(values, peak, len(values))
    return Text.assemble(label.ljust(_LABEL_WIDTH), (bars, style), f" peak {format(peak)}")


def _policy_band(
    dashboard: DashboardState, column_at: Callable[[float], int], columns: int
) -> Text:
    """Draws each policy's name, followed by a line for as long as that policy was in force."""
    runs = groupby(dashboard.controls_history, lambda controls: controls.policy)
    switches = [next(run) for _, run in runs]
    end_columns = [*(column_at(switch.t) for switch in switches[1:]), columns]
    band = Text("policy".ljust(_LABEL_WIDTH))
    for switch, end_column in zip(switches, end_columns, strict=False):
        length = end_column - column_at(switch.t)
        name = fmt.sanitize(switch.policy)[:length]
        band.append(name.ljust(length, "─"), policy_label(switch.policy).style)
    return band
