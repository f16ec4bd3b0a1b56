"""Draws the Capacity view: the server's load and headroom, and a toy queue to experiment with."""

from __future__ import annotations

from typing import NamedTuple

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.terminal_plots import Series, plot
from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import gauge
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.cost_model import CostModel
from scheduler.core.events import RequestRecord
from workloads.analysis.queueing_stats import QueueingStats
from workloads.analysis.queueing_theory import busy_batch_size, offered_load

_WINDOW_S = 300.0


class QueueDemoParameter(NamedTuple):
    """A setting of the Capacity view's toy queue, such as its arrival rate, and its range."""

    field: str  # The name of the attribute of `QueueingDemo`.
    label: str
    step: float
    minimum: float
    maximum: float


LAB_PARAMETERS = (
    QueueDemoParameter(
        "arrivals_per_s", "arrivals a second", step=0.25, minimum=0.25, maximum=20.0
    ),
    QueueDemoParameter("service_per_s", "service a second", step=0.25, minimum=0.25, maximum=20.0),
    QueueDemoParameter("variation", "variability (SCV)", step=0.5, minimum=0.0, maximum=10.0),
)


def draw_load(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws the last five minutes' load: utilisation, Little's law and room for more traffic."""
    return ui.memoized(("load", width), lambda: _load_content(ui.dashboard, width))


def _load_content(dashboard: DashboardState, width: int) -> PaneContent:
    """Builds the pane of the last five minutes' utilisation, Little's law and spare capacity."""
    title = f"Last 5 minutes  {dashboard.source_label}"
    records, samples = dashboard.recent_activity(_WINDOW_S)
    header = dashboard.request_log.header
    cost = dashboard.cost_model
    if not records or header is None or cost is None:
        return PaneContent([Text("No traffic lately.", "dim")], title)

    stats = QueueingStats()
    local_batch_size = busy_batch_size(header.settings, cost)
    upstream_slots = {
        model.name: server_limits.model_settings(dashboard, model.name).slots
        for model in dashboard.models()
        if model.settings.upstreams
    }
    for record in records:
        batch_size = upstream_slots.get(record.arrival.model, local_batch_size)
        stats.add_record(record, dashboard.now, batch_size)
    for sample in samples:
        stats.add_sample(sample)
    figures = stats.figures()
    in_system = figures.in_system_by_little
    mean_time_s = in_system / (figures.arrivals_per_s or 1)
    load = _total_offered_load(dashboard, records, cost)

    def meter(label: str, fraction: float | None) -> Text:
        if fraction is None:
            return Text.assemble(f"{label:<13}", ("not reported", "dim"))
        bar = gauge(fraction, max(4, min(30, width - 22)), "red" if fraction > 0.9 else "green")
        return Text.assemble(f"{label:<13}", bar, f" {fraction:.0%}")

    product = f"{figures.arrivals_per_s:.2f}/s x {fmt.seconds(mean_time_s)}"
    lines = [
        Text("Little's law: L = rate x time", "bold"),
        Text(f"{product} = {in_system:.1f} requests"),
        Text(f"counted in the system: {fmt.number(figures.in_system_sampled, 1)}"),
        meter("offered load", load),
        meter("slots in use", figures.slot_utilisation),
        meter("KV cache now", server_limits.kv_used_fraction(dashboard)),
        Text.assemble("Headroom: ", (_headroom(load, len(dashboard.queue())), "bold")),
    ]
    return PaneContent(lines, title)


def _total_offered_load(
    dashboard: DashboardState, records: list[RequestRecord], cost: CostModel
) -> float:
    """Returns the recent arriving work as a fraction of the server's capacity, over all models.

    Each model's part is worked out with its own batch size and step times.
    """
    main_model = dashboard.main_model
    load = 0.0
    for model in dashboard.models():
        model_records = [r for r in records if (r.arrival.model or main_model) == model.name]
        model_cost = dashboard.cost_models.get(model.name) or model.settings.cost or cost
        model_settings = server_limits.model_settings(dashboard, model.name)
        load += offered_load(model_records, model_settings, model_cost, dashboard.now, _WINDOW_S)
    return load


def _headroom(load: float, waiting: int) -> str:
    if load >= 1:
        return "none"
    if waiting:
        return f"none now; {waiting} waiting"
    return f"{1 / load:.1f} times this traffic" if load else "all of it"


def draw_queue_lab(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws a toy single-server queue that shows how waits grow: its settings and its backlog."""
    lab = ui.lab
    content = PaneContent(title="Queue lab  SIMULATED")
    for index, parameter in enumerate(LAB_PARAMETERS):
        setting = f"{parameter.label:<18}{getattr(lab, parameter.field):>6g}"
        if index == ui.lab_parameter:
            content.lines.append(Text(f"▶ {setting}", "bold cyan"))
        else:
            content.lines.append(Text(f"  {setting}"))

    load = f"Load {lab.arrivals_per_s / lab.service_per_s:.2f}"
    if lab.expected_s is None:
        overload = f"{load}: no steady state; the backlog grows for ever."
        content.lines += paragraph(overload, width, "bold red")
    else:
        content.lines += paragraph(
            f"{load}: mean {lab.expected_s:.3g} s in the system.", width, "bold"
        )

    backlog = lab.backlog[-2 * width :]  # A Braille plot has two dots across each character.
    if not backlog:
        content.lines += paragraph("Press g to play, or e for one step.", width, "dim")
        return content
    content.lines.append(
        Text(f"At {lab.now:.0f} s: backlog {backlog[-1]}, mean {fmt.seconds(lab.measured_s)}")
    )
    times = tuple(lab.now - len(backlog) + 1 + second for second in range(len(backlog)))
    series = Series(times, tuple(backlog), colour="yellow")
    content.lines += plot((series,), width, height - len(content.lines))
    content.footnote = "backlog, second by second"
    return content
