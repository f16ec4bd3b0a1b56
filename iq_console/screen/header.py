"""Draws the lines above every view: the model and device, live gauges, any alerts, and the tabs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.reason_code_text import server_name
from iq_console.screen.panes.prefix_cache import hit_rate
from iq_console.screen.panes.replicas import limit_label
from iq_console.screen.queue_summary_line import summary_line
from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.bars import gauge
from iq_console.screen.widgets.model_labels import model_symbol, short_names
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.request_labels import DRAFT_COLOUR
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import OUTCOMES, RunStarted, Sample, Status
from scheduler.telemetry.stats.bottleneck_diagnosis import tokens_per_s

_BADGE_STYLES = {"REAL": "bold reverse green", "MOCK": "bold reverse yellow"}
_SHORT_OUTCOME_NAMES = {
    "completed": "done",
    "rejected": "rej",
    "cancelled": "canc",
    "timed_out": "t/o",
    "failed": "fail",
}
_ERROR_SHOWN_S = 12.0
_RESTART_SHOWN_S = 60.0
_HIT_RATE_WINDOW_S = 300.0
_KV_NEARLY_FULL = 0.9


class _Item(NamedTuple):
    """A piece of text in a header line, which may be left out when the terminal is narrow.

    The piece with the highest `drop_order` goes first, and one with 0 always stays.
    """

    text: Text
    drop_order: int = 0


def draw_header(ui: UiState, width: int, screen_height: int) -> PaneContent:
    dashboard = ui.dashboard
    run = dashboard.request_log.header
    if run is None:
        text = "Waiting for the server..." if ui.live else "No recording is open."
        return PaneContent([Text(text)])
    content = PaneContent(
        [
            _identity_line(ui, run, width),
            _summary_line(ui, width),
            *_message_or_gauges(ui, width),
            *_reminder_line(ui),
            *_restart_lines(ui, run, width),
            *_caption_and_alerts(ui, run, width, screen_height),
        ]
    )
    if ui.replay:
        _add_seek_bar(content, ui.replay, width)
    _add_tabs(content, ui, width)
    return content


def _summary_line(ui: UiState, width: int) -> Text:
    """Summarises the queue, or says that the console is waiting for the server's next run."""
    if ui.replay or ui.disconnected_s is None:
        return Text(
            summary_line(ui, width), "bold yellow" if ui.dashboard.queue() else "bold green"
        )
    cause = "ended" if ui.dashboard.request_log.run_ended else "crashed"
    text = (
        f"The run shown here has {cause}. Waiting {fmt.stopwatch(ui.disconnected_s)} for the next."
    )
    return _restarting_line(text, width)


def _restarting_line(text: str, width: int) -> Text:
    line = Text.assemble(("RESTARTING", "bold reverse yellow"), " ", (fmt.sanitize(text), "yellow"))
    line.truncate(width, overflow="ellipsis")
    return line


def _justify(left: Sequence[_Item], right: Sequence[_Item], width: int) -> Text:
    """Returns a line of items aligned left and right, dropping minor ones until they fit."""
    kept = [item for item in (*left, *right) if item.text]
    while sum(item.text.cell_len + 2 for item in kept) - 2 > width:
        least_needed = max(reversed(kept), key=lambda item: item.drop_order)
        if least_needed.drop_order == 0:
            break
        kept = [item for item in kept if item is not least_needed]

    def joined(side: Sequence[_Item]) -> Text:
        return Text("  ").join(item.text for item in side if any(item is other for other in kept))

    left_text = joined(left)
    right_text = joined(right)
    left_text.truncate(max(0, width - right_text.cell_len - 1), overflow="ellipsis", pad=True)
    return Text.assemble(left_text, " ", right_text)


def _identity_line(ui: UiState, run: RunStarted, width: int) -> Text:
    """Draws the header's first line: a REAL or MOCK badge, the models, device, policy and time."""
    dashboard = ui.dashboard
    request_log = dashboard.request_log
    source = dashboard.source_label
    badges = Text()
    if ui.replay:
        badges.append(" REPLAY ", "bold reverse cyan")
    badges.append(f" {source} ", _BADGE_STYLES.get(source, "reverse"))

    device = device_label(dashboard, run)
    # The models get what the other items that are never dropped leave over.
    reserved = len(device) + (56 if ui.replay else 48)
    models = _model_names(dashboard, max(8, width - reserved))
    left = [_Item(badges), _Item(models), _Item(Text(device))]
    if request_log.has_only_upstreams and len(request_log.replicas) == 1:
        (name,) = request_log.replicas
        left.append(_Item(Text(f"at {fmt.sanitize(name)}"), drop_order=3))
        left.append(
            _Item(Text(limit_label(dashboard.upstream_readings.latest(name))), drop_order=1)
        )
    if run.model.layers:
        layers = Text(f"{run.model.gpu_layers}/{run.model.layers} layers on GPU")
        partly_offloaded = 0 < run.model.gpu_layers < run.model.layers
        left.append(_Item(layers, drop_order=1 if partly_offloaded else 3))
    if not ui.replay:
        left.append(
            _Item(Text(fmt.sanitize(run.url if run.tls else run.address), "dim"), drop_order=2)
        )
    if ui.read_only:
        left.append(_Item(Text("read-only", "dim"), drop_order=1))
    elif ui.launch_mode == "attached":
        left.append(_Item(Text("attached", "dim"), drop_order=4))

    controls = request_log.controls
    right = [_Item(Text.assemble("policy ", (fmt.sanitize(controls.policy), "bold cyan")))]
    if controls.policy in ("boost", "deadline"):
        dial = f"dial {controls.dial:g}, window {fmt.seconds(dashboard.last_sample.window_s)}"
        right.append(_Item(Text(dial), drop_order=4))
    unix_time = dashboard.unix_time(dashboard.now) if ui.replay else time.time()
    right.append(_Item(Text(fmt.time_of_day(unix_time))))
    if not ui.replay:
        right.append(_Item(_storage_indicators(dashboard), drop_order=1))
    return _justify(left, right, width)


def device_label(dashboard: DashboardState, run: RunStarted) -> str:
    """Says what runs the models, as in "2 x H100", "vLLM" or "CPU + 1 of 2 upstreams"."""
    request_log = dashboard.request_log
    upstreams = list(request_log.upstreams.values())
    parts = []
    if not request_log.has_only_upstreams:
        device = fmt.sanitize(run.model.device).removeprefix("NVIDIA ")[:22]
        up = sum(one.is_working and not one.upstream for one in request_log.replicas.values())
        parts.append(f"{up} x {device}" if request_log.is_cluster else device)
    if len(upstreams) == 1:
        parts.append(server_name(upstreams[0]))
    elif upstreams:
        up = sum(one.is_working for one in upstreams)
        of = f"{up} of " if up < len(upstreams) else ""
        parts.append(f"{of}{len(upstreams)} upstreams")
    return fmt.sanitize(" + ".join(parts))


def _model_names(dashboard: DashboardState, width: int) -> Text:
    """Names the models, each with a symbol for its load state, or counts them if too many."""
    models = dashboard.models()
    if len(models) == 1 and models[0].state == "loaded":
        name = Text(fmt.sanitize(models[0].name), "bold")
        name.truncate(width, overflow="ellipsis")
        return name
    names = [model.name for model in models]
    extra = len(" ●  ")  # Each name is followed by its symbol and a gap.
    if sum(len(name) + extra for name in names) - 2 > width:
        names = list(short_names(names, max(6, (width + 2) // len(names) - extra)).values())
    symbols = [Text(*model_symbol(model)) for model in models]
    named = Text("  ").join(
        Text(fmt.sanitize(name), "bold") + " " + symbol
        for name, symbol in zip(names, symbols, strict=True)
    )
    if named.cell_len <= width:
        return named
    return Text.assemble(f"{len(models)} models ", *symbols[:8])


def _storage_indicators(dashboard: DashboardState) -> Text:
    """Draws green or red lights for whether the recording and the database are being written."""
    indicators = []
    for part, label in (("recording", "rec"), ("database", "db")):
        status = dashboard.request_log.statuses.get(part)
        if status and status.ok:
            indicators.append(Text(f"● {label}", "green"))
        elif status:
            indicators.append(Text(f"! {label}", "bold red"))
    return Text(" ").join(indicators)


def _message_or_gauges(ui: UiState, width: int) -> list[Text]:
    """Returns the header's line of gauges or, for a few seconds, a new message or error instead."""
    dashboard = ui.dashboard
    error = dashboard.last_error
    if ui.notice:
        return paragraph(ui.notice, width, "bold yellow")[:2]
    if error is not None and dashboard.now - error.t < _ERROR_SHOWN_S:
        return paragraph(error.text, width, "bold red")[:2]
    return [gauges_line(dashboard, width)]


def gauges_line(dashboard: DashboardState, width: int) -> Text:
    """Draws throughput, queue delay, KV cache and hardware use, and request counts by outcome."""
    sample = dashboard.last_sample
    items = _throughput_items(dashboard)
    if not dashboard.request_log.all_replicas_down:
        last_eta = dashboard.memoized("last ETA", lambda: _last_eta(dashboard))
        if last_eta:
            backlog = Text(f"backlog {fmt.seconds(sum(last_eta) / 2)}", "yellow")
            items.append(_Item(backlog, drop_order=2))
    kv_used = server_limits.kv_used_fraction(dashboard)
    if kv_used is not None:
        nearly_full = kv_used > _KV_NEARLY_FULL
        items.append(_Item(Text(f"KV {kv_used:.0%}", "red" if nearly_full else "")))
        items.append(_Item(gauge(kv_used, 10, "red" if nearly_full else "green"), drop_order=4))
    hits = dashboard.memoized(
        "hit rate", lambda: hit_rate(dashboard.recent_activity(_HIT_RATE_WINDOW_S)[0])
    )
    if hits is not None:
        _, percentage = hits
        items.append(_Item(Text(f"cached {percentage}"), drop_order=3))
    items += _hardware_items(sample)
    return _justify(items, _outcome_items(dashboard, width), width)


def _throughput_items(dashboard: DashboardState) -> list[_Item]:
    """Returns the header's tokens a second and, with speculative decoding, tokens per step."""
    run = dashboard.request_log.header
    assert run is not None
    samples_by_replica = dashboard.recent_samples().values()
    items = [_Item(Text(f"{sum(map(tokens_per_s, samples_by_replica)):.0f} tok/s"))]
    samples = [sample for replica_samples in samples_by_replica for sample in replica_samples]
    generated = sum(sample.generated for sample in samples)
    accepted = sum(sample.accepted for sample in samples)
    per_step = f"{generated / max(1, generated - accepted):.1f}/step"
    if generated and accepted:
        items.append(_Item(Text(per_step, DRAFT_COLOUR), drop_order=1))
    elif generated and run.settings.draft_rows:
        items.append(_Item(Text(per_step), drop_order=4))
    return items


def _last_eta(dashboard: DashboardState) -> tuple[float, float] | None:
    """Returns the range of seconds until the last request in the queue is expected to start.

    Requests without an estimate are skipped. The header shows the result as the backlog.
    """
    for record in reversed(dashboard.queue()):
        position = dashboard.queue_positions.get(record.arrival.id)
        eta = position.starts_in_s(dashboard.now) if position else None
        if eta:
            return eta
    return None


def _hardware_items(sample: Sample) -> list[_Item]:
    def gibibytes(used_bytes: int, total_bytes: int) -> str:
        return f"{used_bytes / 2**30:.1f}/{total_bytes / 2**30:.0f}G"

    items = []
    if sample.gpu:
        used_bytes, total_bytes, busy_percent = sample.gpu
        text = f"GPU {gibibytes(used_bytes, total_bytes)}"
        if busy_percent:  # Only NVIDIA's driver reports this.
            text += f" {busy_percent}%"
        items.append(_Item(Text(text)))
    if sample.host:
        memory = gibibytes(sample.host.used_bytes, sample.host.total_bytes)
        items.append(_Item(Text(f"CPU {sample.host.cpu_percent:.0f}%  mem {memory}")))
    return items


def _outcome_items(dashboard: DashboardState, width: int) -> list[_Item]:
    items = []
    for outcome in OUTCOMES:
        count = dashboard.request_log.totals[outcome]
        name = outcome.replace("_", " ") if width >= 160 else _SHORT_OUTCOME_NAMES[outcome]
        style = "red" if count and outcome != "completed" else ""
        text = Text(f"{fmt.short_count(count)} {name}", style)
        items.append(_Item(text, drop_order=1 if count else 5))
    return items


def _reminder_line(ui: UiState) -> list[Text]:
    """Returns a warning line about temporary states that the operator might forget, if any.

    The states are: the server is stopping, the queue is paused for all or some tenants, test
    traffic is being sent, or the tables are filtered.
    """
    controls = ui.dashboard.request_log.controls
    flags = []
    if controls.draining:
        flags.append(Text("STOPPING", "bold reverse red"))
    if controls.held:
        flags.append(Text("ADMISSION HELD", "bold reverse red"))
    if controls.held_tenants:
        names = ", ".join(controls.held_tenants[:8])
        if len(controls.held_tenants) > 8:
            names += ", ..."
        flags.append(Text(fmt.sanitize(f"HELD: {names}"), "bold reverse red"))
    if controls.traffic_per_s:
        flags.append(Text(f"injecting {controls.traffic_per_s:.2g}/s", "yellow"))
    if ui.filter:
        flags.append(Text(fmt.sanitize(f"filter: {ui.filter[:40]} (esc clears)"), "bold yellow"))
    return [Text("  ").join(flags)] if flags else []


def _restart_lines(ui: UiState, run: RunStarted, width: int) -> list[Text]:
    """Returns a line on a restart that is under way, or on a recent one of the server or engine."""
    dashboard = ui.dashboard
    live = None if ui.replay else ui.live
    if live and live.disconnected_at is not None:
        return []
    restart = dashboard.request_log.statuses.get("restart")
    if restart and restart.ok:
        return [_restarting_line(restart.text, width)]
    lines = []
    if live and live.previous_run and dashboard.now < _RESTART_SHOWN_S:
        what = "crashed, and started again" if live.previous_run == "crashed" else "restarted"
        lines.append(f"The server {what} at {fmt.time_of_day(run.started_at)}: run {run.run}")
    worker = dashboard.request_log.statuses.get("worker")
    if worker and worker.ok and dashboard.now - worker.t < _RESTART_SHOWN_S:
        lines.append(f"worker: {worker.text}")
    return [paragraph(line, width, "yellow")[0] for line in lines]


def _describe_fault(status: Status) -> str:
    subject = "The restart failed" if status.part == "restart" else status.part
    return f"{subject}: {status.text}"


def _caption_and_alerts(ui: UiState, run: RunStarted, width: int, screen_height: int) -> list[Text]:
    """Returns the header's messages: a demo recording's caption, faults, and model warnings."""
    dashboard = ui.dashboard
    lines = []
    caption = next((mark for mark in reversed(dashboard.marks) if mark.kind == "caption"), None)
    if caption:
        lines += paragraph(caption.text, width, "bold")[:2]

    statuses = dashboard.request_log.statuses.values()
    alerts = [_describe_fault(status) for status in statuses if not status.ok]
    if run.model.warning:
        alerts.append(run.model.warning)
    if ui.replay and ui.replay.recording.warning:
        alerts.append(ui.replay.recording.warning)
    failed = [model.name[:24] for model in dashboard.models() if model.state == "failed"]
    if failed:
        alerts.append(f"{', '.join(failed)} cannot be loaded. The Models view has the cause.")
    low_screen = screen_height < 24
    for alert in alerts:
        lines += paragraph(alert, width, "bold reverse red")[: 1 if low_screen else 3]
    for notice in run.model.notices:
        lines += paragraph(notice, width, "yellow")[: 1 if low_screen else 2]
    return lines


def _add_seek_bar(content: PaneContent, replay: ReplaySource, width: int) -> None:
    """Appends a replay's clickable progress bar, with a tick at each operator action or caption."""
    recording = replay.recording
    now = replay.dashboard.now
    state = "▶ play" if replay.playing else "paused"
    if replay.at_end:
        state = "ended "
    left = f"{state} {replay.speed:>4g}x "
    right = f" {fmt.stopwatch(now)}/{fmt.stopwatch(recording.end_s)}"
    bar_width = max(2, width - len(left) - len(right))

    def column_at(t: float) -> int:
        fraction = (t - recording.start_s) / max(recording.end_s - recording.start_s, 1e-9)
        return min(bar_width - 1, max(0, int(fraction * bar_width)))

    bar = list(("━" * column_at(now)).ljust(bar_width, "─"))
    for mark in recording.marks:
        bar[column_at(mark.t)] = "┼"
    bar[column_at(now)] = "●"
    content.add_click_target(len(left), len(left) + bar_width, "seek_bar", None)
    content.lines.append(Text.assemble(left, ("".join(bar), "cyan"), right))


def _add_tabs(content: PaneContent, ui: UiState, width: int) -> None:
    """Appends the views' tabs. A narrow screen gets them closer together, or abbreviated."""
    views = ui.views
    abbreviated = width < 76
    tight = not abbreviated and width < sum(len(view) + 2 for view in views) + 2
    tabs = Text()
    for view in views:
        left = tabs.cell_len
        if view == ui.view:
            tabs.append(f"[{view.title()}]", "bold reverse")
        else:
            name = view.title()[:3] if abbreviated else view.title()
            tabs.append(f"{name} " if tight else f" {name} ")
        content.add_click_target(left, tabs.cell_len, "view", view)
        if tight and view == ui.view:
            tabs.append(" ")

    right = []
    predictor = ui.dashboard.request_log.statuses.get("predictor")
    if predictor and predictor.ok:
        right.append(_Item(Text(f"predictor: {fmt.sanitize(predictor.text)}", "dim"), drop_order=3))
    content.lines.append(_justify([_Item(tabs)], right, width))
