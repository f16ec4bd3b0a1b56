"""How much more the box can take, and a queue to play with."""

from __future__ import annotations

from msgspec.structs import replace
from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.terminal_plots import Series, plot
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import PaneContent, gauge, paragraph
from workloads.analysis.queueing_stats import QueueingStats
from workloads.analysis.queueing_theory import busy_batch_size, offered_load

_SPAN_S = 300.0
# The field, its label, its step and its limits.
KNOBS = (
    ("arrivals_per_s", "arrivals a second", 0.25, 0.25, 20.0),
    ("service_per_s", "service a second", 0.25, 0.25, 20.0),
    ("variation", "variability (SCV)", 0.5, 0.0, 10.0),
)


def littles_law(ui: UiState, width: int, height: int) -> PaneContent:
    return ui.memoized(("little", width, height), lambda: _littles_law(ui, width, height))


def _littles_law(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    picture = PaneContent(title=f"Last 5 minutes  {dashboard.source_label}")
    records, samples = dashboard.recent_activity(_SPAN_S)
    if not records or dashboard.request_log.header is None or dashboard.cost is None:
        picture.lines = [Text("No traffic lately.", "dim")]
        return picture
    settings = dashboard.request_log.header.settings
    flow = QueueingStats()
    batch = busy_batch_size(settings, dashboard.cost)
    for record in records:
        flow.add_record(record, dashboard.now, batch)
    for sample in samples:
        flow.add_sample(sample)
    found = flow.figures()
    load = 0.0
    for terms, *_ in dashboard.models():
        own = [r for r in records if (r.arrival.model or dashboard.main_model) == terms.name]
        cost = dashboard.costs.get(terms.name) or terms.cost or dashboard.cost
        sized = replace(
            settings,
            slots=terms.slots,
            auto_slots=terms.auto_slots,
            replicas=dashboard.request_log.serving_replicas,
        )
        load += offered_load(own, sized, cost, dashboard.now, _SPAN_S)
    time_s = found.in_system_by_little / (found.arrivals_per_s or 1)
    room = max(4, min(30, width - 22))

    def meter(label: str, share: float) -> Text:
        return Text.assemble(
            f"{label:<13}", gauge(share, room, "red" if share > 0.9 else "green"), f" {share:.0%}"
        )

    headroom = (
        f"{1 / load:.1f} times this traffic" if 0 < load < 1 else "none" if load else "all of it"
    )
    if (waiting := len(dashboard.queue())) and load < 1:
        headroom = f"none now; {waiting} waiting"
    picture.lines = [
        Text("Little's law: L = rate x time", "bold"),
        Text(
            f"{found.arrivals_per_s:.2f}/s x {formatting.seconds(time_s)} = "
            f"{found.in_system_by_little:.1f} requests"
        ),
        Text(f"counted in the system: {formatting.number(found.in_system_sampled, 1)}"),
        meter("offered load", load),
        meter("slots in use", found.slot_utilisation),
        meter("KV pool now", dashboard.last_sample.kv_running / dashboard.kv_tokens),
        Text.assemble("Headroom: ", (headroom, "bold")),
    ]
    return picture


def lab(ui: UiState, width: int, height: int) -> PaneContent:
    queue = ui.lab
    picture = PaneContent(title="Queue lab  SIMULATED")
    for i, (name, label, *_) in enumerate(KNOBS):
        chosen = i == ui.lab_knob
        line = f"{'▶' if chosen else ' '} {label:<18}{getattr(queue, name):>6g}"
        picture.lines.append(Text(line, "bold cyan" if chosen else ""))
    load = f"Load {queue.arrivals_per_s / queue.service_per_s:.2f}"
    if (expected_s := queue.expected_s) is None:
        picture.lines += paragraph(
            f"{load}: no steady state; the backlog grows for ever.", width, "bold red"
        )
    else:
        picture.lines += paragraph(f"{load}: mean {expected_s:.3g} s in the system.", width, "bold")
    backlog = queue.backlog[-2 * width :]
    if not backlog:
        picture.lines += paragraph("Press g to play, or e for one step.", width, "dim")
        return picture
    picture.lines.append(
        Text(
            f"At {queue.now:.0f} s: backlog {backlog[-1]}, mean {formatting.seconds(queue.measured_s)}"
        )
    )
    picture.footnote = "backlog, second by second"
    times = tuple(queue.now - len(backlog) + 1 + i for i in range(len(backlog)))
    picture.lines += plot(
        (Series(times, tuple(backlog), colour="yellow"),), width, height - len(picture.lines)
    )
    return picture
