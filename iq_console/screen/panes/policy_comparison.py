"""The panes that set policies side by side: as they ran, and as they would have."""

from __future__ import annotations

from itertools import groupby

import numpy as np
from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.terminal_plots import Series, plot
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import (
    POLICY_KEYS,
    ClickTarget,
    Column,
    PaneContent,
    RowDemand,
    Table,
    bar,
    colour_of,
    fitting,
    gauge,
    key_of,
    levels,
    paragraph,
    policy_label,
)
from scheduler.policies import LIVE
from scheduler.telemetry.request_log import waited_s
from workloads.simulate.what_if import ANSWER_SIZES, WhatIfResult

_RUN_S = 300.0
_LABEL = 8
_WIDE = 56
_FEW_UNFINISHED = 0.05


def this_run(ui: UiState, width: int, height: int) -> PaneContent:
    return ui.dashboard.memoized(("this run", width), lambda: _this_run(ui.dashboard, width))


def _this_run(dashboard: DashboardState, width: int) -> PaneContent:
    """Over time, and with no figure by policy: one that takes over inherits the other's queue."""
    room = max(1, width - _LABEL - 11)
    records, samples = dashboard.recent_activity(_RUN_S)
    records = [r for r in records if r.end is None or r.end.outcome != "rejected"]
    first_s = max(
        dashboard.now - _RUN_S, min((r.arrival.t for r in records), default=dashboard.now)
    )
    span_s = max(dashboard.now - first_s, 1.0)
    picture = PaneContent(title=f"The last {formatting.seconds(span_s)}  {dashboard.source_label}")
    picture.footnote = "each wait stands where its request arrived"

    def column(t: float) -> int:
        return max(0, min(room - 1, int((t - first_s) / span_s * room)))

    depths = [0.0] * room
    waits = np.zeros(room)
    for sample, until_s in zip(samples, [*(s.t for s in samples[1:]), dashboard.now], strict=False):
        for x in range(column(sample.t), column(until_s) + 1):
            depths[x] = max(depths[x], sample.waiting)
    arrivals = np.array([record.arrival.t for record in records])
    columns = np.clip((arrivals - first_s) / span_s * room, 0, room - 1).astype(int)
    np.maximum.at(waits, columns, [waited_s(record, dashboard.now) for record in records])
    for label, values, figure, style in (
        ("queue", depths, formatting.short_count, "yellow"),
        ("wait", waits.tolist(), formatting.seconds, "cyan"),
    ):
        strip = (levels(values, max(values), room), style)
        picture.lines.append(
            Text.assemble(label.ljust(_LABEL), strip, f" peak {figure(max(values))}")
        )
    band = Text("policy".ljust(_LABEL))
    switches = [next(run) for _, run in groupby(dashboard.controls_history, lambda one: one.policy)]
    for controls, end in zip(switches, [*(column(c.t) for c in switches[1:]), room], strict=False):
        cells = end - column(controls.t)
        name = formatting.sanitize(controls.policy)
        band.append(name[:cells].ljust(cells, "─"), policy_label(controls.policy).style)
    picture.lines.append(band)
    return picture


def what_if_need(ui: UiState) -> RowDemand:
    return RowDemand(3, 3, len(LIVE) + 2) if ui.what_if else RowDemand(1, 3, 3)


def outcomes_need(ui: UiState) -> RowDemand:
    return RowDemand(*[len(LIVE) + 2 if ui.what_if else 1] * 3)


def _not_yet(ui: UiState, title: str, width: int) -> PaneContent:
    why = "Once a few requests have come, the same traffic is simulated here under every policy."
    return PaneContent(paragraph(ui.what_if_error or why, width, "dim"), title)


def _verdict(ui: UiState, result: WhatIfResult, width: int) -> Text:
    live = result.policies.get(ui.dashboard.request_log.controls.policy)
    if ui.compared_policy in result.policies and live and live.mean:
        change = result.policies[ui.compared_policy or ""].mean / live.mean - 1
        return Text(f"Under {ui.compared_policy} the mean would move {change:+.0%}", "bold")
    if suggestion := result.suggestion():
        name, gain = suggestion
        key = key_of(name)
        return Text(
            f"{f'Press {key}: ' * ui.controls_server}{name} would cut the mean {gain:.0%}",
            "bold green",
        )
    simulated = formatting.seconds(result.as_run.mean)
    real = formatting.seconds(result.real.mean)
    error = f"Error on what has really run: {result.simulation_error:+.0%}"
    means = f"mean {simulated}, against {real} {ui.dashboard.source_label}"
    return Text(fitting(width, f"{error} ({means})", error), "dim")


def _assumption(result: WhatIfResult, width: int) -> str:
    played = f"{result.requests} requests, played to the end"
    if not (count := result.real.unfinished):
        return played
    return fitting(
        width,
        f"{played}; {count} unfinished, with lengths drawn from predictions",
        f"{played}; {count} lengths are predictions",
        f"{count} of {result.requests} lengths are predictions",
    )


def _mark(ui: UiState, policy: str) -> str:
    if policy == ui.dashboard.request_log.controls.policy:
        return "◀ live"
    return "◀ if" if policy == ui.compared_policy else ""


def what_if(ui: UiState, width: int, height: int) -> PaneContent:
    title = fitting(width - 2, "Same traffic under each policy  SIMULATED", "What if  SIMULATED")
    if (result := ui.what_if) is None:
        return _not_yet(ui, title, width)
    wide = width >= _WIDE
    columns = (
        Column("policy", 10),
        Column("", 0, 2, least=4),
        Column("wait", 5, right=True),
        Column("vs FIFO" if wide else "FIFO", 7 if wide else 5, right=True),
        Column("latency", 7, 3, right=True),
        Column("p99", 5, 1, right=True),
        Column("", 6 if wide else 2),
    )
    table = Table(columns, width)
    # Policies often tie but for a float's last bit, which must not pick the rows.
    waits = {name: round(figures.wait, 6) for name, figures in result.policies.items()}
    # With room for only some: the one in force, the one picked out, FIFO, and then the best.
    first = (ui.dashboard.request_log.controls.policy, ui.compared_policy, "fifo")
    shown = sorted(waits, key=lambda name: (name not in first, waits[name]))[:height]
    # Where hardly anyone waits, the bars must not make much of a few milliseconds.
    longest_s = max(*waits.values(), result.policies["fifo"].mean / 4) or 1.0
    roomy = height > len(LIVE)
    picture = PaneContent([table.heading] * roomy, title)
    for name in (name for name in LIVE if name in shown):
        figures = result.policies[name]
        label = policy_label(name)
        mark = _mark(ui, name)
        change = round(100 * result.wait_change(name))
        picture.click_targets.append(ClickTarget(len(picture.lines), 0, width, "rival", name))
        line = table.row(
            label,
            Text(bar(figures.wait / longest_s, table.spare), label.style),
            formatting.seconds(figures.wait),
            Text(f"{change:+}%" if change and result.has_queue else "", "bold"),
            formatting.seconds(figures.mean),
            formatting.seconds(figures.percentiles[99]),
            Text(mark if wide else {"◀ live": "◀", "◀ if": "if"}.get(mark, ""), "bold"),
        )
        picture.lines.append(line)
    if roomy:
        picture.lines.append(_verdict(ui, result, width))
        picture.footnote = _assumption(result, width - 4)
    else:
        picture.footnote = "mean wait, vs FIFO" + (", mean" if table.has("latency") else "")
        picture.footnote += ", p99 latency" if table.has("p99") else ""
    return picture


def latency_curves(ui: UiState, width: int, height: int) -> PaneContent:
    """More than three lines could not be told apart."""
    title = "Latency (s) by percentile  SIMULATED"
    if (result := ui.what_if) is None:
        return _not_yet(ui, title, width)
    wanted = ("fifo", ui.policy_to_compare, ui.dashboard.request_log.controls.policy)
    series = tuple(
        Series(tuple(range(101)), result.policies[name].percentiles, key_of(name), colour_of(name))
        for name in dict.fromkeys(wanted)
        if name in result.policies
    )
    names = (
        Text.assemble((f"─{s.marker}─", s.colour or ""), f" {POLICY_KEYS.get(s.marker, '')}")
        for s in series
    )
    lines = [*plot(series, width, height - 1), Text("  ").join(names)]
    return PaneContent(lines, title, "p picks another policy")


def outcomes(ui: UiState, width: int, height: int) -> PaneContent:
    title = "Who wins and who pays  SIMULATED"
    if (result := ui.what_if) is None:
        return PaneContent([Text("No traffic yet.", "dim")], title)
    bar_width = 8 if width >= 110 else 0
    figures = [
        Column(name, 6, need, True)
        for name, need in (("mean", 0), ("p50", 2), ("p99", 0), ("tok/s", 1))
    ]
    sizes = [Column(f"{name:>6}", 7 + bar_width) for name, _ in ANSWER_SIZES]
    table = Table(
        (Column("policy", 10), *figures, Column("starved", 7, 0, True), *sizes, Column("", 6)),
        width,
    )
    rows = [(policy_label(name), one, name) for name, one in result.policies.items()]
    # The real run can stand beside the simulations only once nearly all of it has ended too.
    comparable = result.real.unfinished <= _FEW_UNFINISHED * result.requests
    if comparable:
        rows.append((Text(f"  {ui.dashboard.source_label}", "bold"), result.real, ""))
    worst = max((ratio or 0 for _, one, _ in rows for ratio in one.wait_to_service), default=0) or 1
    picture = PaneContent([table.heading], title)
    for label, one, name in rows:
        times = map(formatting.seconds, (one.mean, one.percentiles[50], one.percentiles[99]))
        ratios = (
            Text.assemble(
                f"{formatting.number(ratio, 1):>6} ",
                gauge((ratio or 0) / worst, bar_width, "yellow"),
            )
            for ratio in one.wait_to_service
        )
        mark = _mark(ui, name)
        picture.lines.append(
            table.row(label, *times, f"{one.tokens_per_s:.0f}", str(one.starved), *ratios, mark)
        )
    if not comparable:
        picture.lines.append(Text(_assumption(result, width), "dim"))
    limits = f"up to {ANSWER_SIZES[0][1]}, up to {ANSWER_SIZES[1][1]}, and more tokens"
    picture.footnote = fitting(
        width - 2,
        f"short, medium, long: wait over service for answers of {limits}",
        "short, medium, long: wait over service, by the answer's size",
    )
    return picture
