"""Draws the "what-if": a simulation of the recent traffic under each scheduling policy.

The Live view has the summary, and the Compare view has the full table and the latency curves.
"""

from __future__ import annotations

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.terminal_plots import Series, plot
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import bar, gauge
from iq_console.screen.widgets.pane_interface import PaneContent, RowDemand
from iq_console.screen.widgets.policy_labels import policy_colour, policy_digit, policy_label
from iq_console.screen.widgets.table import FILL, Column, Table, number_column
from iq_console.screen.widgets.text_fitting import first_that_fits, paragraph
from scheduler.policies import LIVE
from workloads.simulate.policy_what_if import ANSWER_SIZES, WhatIfResult

_FULL_TABLE_ROWS = len(LIVE) + 2  # A heading, a row for each policy, and a closing line.
_WIDE_SUMMARY = 56  # From this width, the summary spells out its headings and markers.
# The real run is shown beside the simulations once at most this fraction of it is unfinished.
_MAX_UNFINISHED = 0.05


def _no_result_yet(ui: UiState, title: str, width: int) -> PaneContent:
    why = "After a few requests, the same traffic is simulated here under every policy."
    return PaneContent(paragraph(ui.what_if_error or why, width, "dim"), title)


def _policy_marker(ui: UiState, policy: str, wide: bool = True) -> str:
    """Returns the label beside a policy's name in the comparison of simulated policies.

    It is "◀ live" for the server's current policy, and "◀ if" for the one that the operator has
    picked to compare with it.
    """
    if policy == ui.dashboard.request_log.controls.policy:
        return "◀ live" if wide else "◀"
    if policy == ui.compared_policy:
        return "◀ if" if wide else "if"
    return ""


def _assumptions(result: WhatIfResult, width: int) -> str:
    """Returns a footnote on how many requests were simulated, and how many are unfinished.

    The simulation draws an unfinished request's output length from its prediction.
    """
    simulated = f"{result.requests} requests, played to the end"
    unfinished = result.real.unfinished
    if not unfinished:
        return simulated
    return first_that_fits(
        width,
        f"{simulated}; {unfinished} unfinished, with lengths drawn from predictions",
        f"{simulated}; {unfinished} lengths are predictions",
        f"{unfinished} of {result.requests} lengths are predictions",
    )


def summary_rows(ui: UiState) -> RowDemand:
    return RowDemand(3, 3, _FULL_TABLE_ROWS) if ui.what_if else RowDemand(1, 3, 3)


def draw_summary(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws each policy's simulated mean wait as a bar, with its change from FIFO's."""
    title = first_that_fits(
        width - 2, "Same traffic under each policy  SIMULATED", "What if  SIMULATED"
    )
    result = ui.what_if
    if result is None:
        return _no_result_yet(ui, title, width)
    wide = width >= _WIDE_SUMMARY
    columns = (
        Column("policy", 10),
        Column("", FILL, drop_order=2, min_width=4),
        number_column("wait", 5),
        number_column("vs FIFO", 7) if wide else number_column("FIFO", 5),
        number_column("latency", 7, drop_order=3),
        number_column("p99", 5, drop_order=1),
        Column("", 6 if wide else 2),
    )
    table = Table(columns, width)
    # Policies often tie but for a float's last bit, which must not decide the rows shown.
    waits = {name: round(figures.wait, 6) for name, figures in result.policies.items()}
    # A low pane shows the policy in force, the picked one and FIFO, and then the best of the rest.
    essential = (ui.dashboard.request_log.controls.policy, ui.compared_policy, "fifo")
    shown = sorted(waits, key=lambda name: (name not in essential, waits[name]))[:height]
    # Where hardly anything waits, a few milliseconds must not fill a bar.
    full_bar_s = max(*waits.values(), result.policies["fifo"].mean / 4) or 1.0

    content = PaneContent(title=title)
    has_spare_rows = height > len(LIVE)
    if has_spare_rows:
        content.lines.append(table.heading)
    for name in LIVE:
        if name not in shown:
            continue
        figures = result.policies[name]
        label = policy_label(name)
        change_percent = round(100 * result.wait_change(name))
        line = table.row(
            label,
            Text(bar(figures.wait / full_bar_s, table.fill_width), label.style),
            fmt.seconds(figures.wait),
            Text(f"{change_percent:+}%" if change_percent and result.has_queue else "", "bold"),
            fmt.seconds(figures.mean),
            fmt.seconds(figures.percentiles[99]),
            Text(_policy_marker(ui, name, wide), "bold"),
        )
        content.add_click_target(0, width, "policy", name)
        content.lines.append(line)

    if has_spare_rows:
        content.lines.append(_closing_line(ui, result, width))
        content.footnote = _assumptions(result, width - 4)
    else:  # There is no heading, so the footnote names the columns.
        content.footnote = "mean wait, vs FIFO"
        if table.has_column("latency"):
            content.footnote += ", mean"
        if table.has_column("p99"):
            content.footnote += ", p99 latency"
    return content


def _closing_line(ui: UiState, result: WhatIfResult, width: int) -> Text:
    """Returns the line under the policies' bars, which is the first of these that applies.

    It gives how the policy that the operator picked would change mean latency, or suggests a better
    policy, or says how far the simulation is from the real run.
    """
    current = result.policies.get(ui.dashboard.request_log.controls.policy)
    picked = result.policies.get(ui.compared_policy or "")
    if picked and current and current.mean:
        change = picked.mean / current.mean - 1
        return Text(f"Under {ui.compared_policy} the mean would move {change:+.0%}", "bold")
    suggestion = result.suggestion()
    if suggestion:
        name, gain = suggestion
        prompt = f"Press {policy_digit(name)}: " if ui.can_control_server else ""
        return Text(f"{prompt}{name} would cut the mean {gain:.0%}", "bold green")
    error = f"Error against the actual run: {result.simulation_error:+.0%}"
    means = (
        f"mean {fmt.seconds(result.as_run.mean)}, "
        f"against {fmt.seconds(result.real.mean)} {ui.dashboard.source_label}"
    )
    return Text(first_that_fits(width, f"{error} ({means})", error), "dim")


def table_rows(ui: UiState) -> RowDemand:
    return RowDemand.exactly(_FULL_TABLE_ROWS if ui.what_if else 1)


def draw_table(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws each policy's latency, throughput and starvation, and its waits by answer length."""
    title = "Latency by policy and answer length  SIMULATED"
    result = ui.what_if
    if result is None:
        return PaneContent([Text("No traffic yet.", "dim")], title)
    bar_width = 8 if width >= 110 else 0
    columns = (
        Column("policy", 10),
        number_column("mean", 6),
        number_column("p50", 6, drop_order=2),
        number_column("p99", 6),
        number_column("tok/s", 6, drop_order=1),
        number_column("starved", 7),
        *(Column(f"{name:>6}", 7 + bar_width) for name, _ in ANSWER_SIZES),
        Column("", 6),
    )
    table = Table(columns, width)
    rows = [
        (policy_label(name), figures, _policy_marker(ui, name))
        for name, figures in result.policies.items()
    ]
    # The simulations run to their end, so a real run that is cut short would look better.
    real_is_comparable = result.real.unfinished <= _MAX_UNFINISHED * result.requests
    if real_is_comparable:
        rows.append((Text(f"  {ui.dashboard.source_label}", "bold"), result.real, ""))
    worst_ratio = max(ratio or 0 for _, figures, _ in rows for ratio in figures.wait_to_service)

    def ratio_cell(ratio: float | None) -> Text:
        meter = gauge((ratio or 0) / (worst_ratio or 1), bar_width, "yellow")
        return Text.assemble(f"{fmt.number(ratio, 1):>6} ", meter)

    content = PaneContent([table.heading], title)
    for label, figures, marker in rows:
        line = table.row(
            label,
            fmt.seconds(figures.mean),
            fmt.seconds(figures.percentiles[50]),
            fmt.seconds(figures.percentiles[99]),
            f"{figures.tokens_per_s:.0f}",
            str(figures.starved),
            *map(ratio_cell, figures.wait_to_service),
            marker,
        )
        content.lines.append(line)
    if not real_is_comparable:
        content.lines.append(Text(_assumptions(result, width), "dim"))
    (_, short_tokens), (_, medium_tokens), _ = ANSWER_SIZES
    content.footnote = first_that_fits(
        width - 2,
        "short, medium, long: wait over service for answers of "
        f"up to {short_tokens}, up to {medium_tokens}, and more tokens",
        "short, medium, long: wait over service, by the answer's length",
    )
    return content


def draw_latency_curves(ui: UiState, width: int, height: int) -> PaneContent:
    """Plots simulated latency by percentile for FIFO, the current policy and the one to compare.

    More than three curves could not be told apart on a terminal.
    """
    title = "Latency (s) by percentile  SIMULATED"
    result = ui.what_if
    if result is None:
        return _no_result_yet(ui, title, width)
    wanted = ("fifo", ui.policy_to_compare, ui.dashboard.request_log.controls.policy)
    series = []
    legend = []
    for name in dict.fromkeys(wanted):
        if name in result.policies:
            latencies = result.policies[name].percentiles
            colour = policy_colour(name)
            series.append(Series(tuple(range(101)), latencies, policy_digit(name), colour))
            legend.append(Text.assemble((f"─{policy_digit(name)}─", colour), f" {name}"))
    lines = [*plot(tuple(series), width, height - 1), Text("  ").join(legend)]
    return PaneContent(lines, title, "p picks another policy")
