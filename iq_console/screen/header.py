"""The lines above every view: what is served, how it goes, and anything that is wrong."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.text import Text

from iq_console.reports import formatting
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.model_status import MODEL_INDICATORS, short_names
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.summary_line import summary_line
from iq_console.screen.widgets.pane_content import (
    DRAFT_COLOUR,
    ClickTarget,
    PaneContent,
    gauge,
    paragraph,
)
from scheduler.core.events import OUTCOMES
from scheduler.telemetry.stats.bottleneck_diagnosis import tokens_per_s

_BADGES = {"REAL": "bold reverse green", "MOCK": "bold reverse yellow"}
_SHORT_OUTCOMES = ("done", "rej", "canc", "t/o", "fail")
_ERROR_SHOWN_S = 12.0
_HITS_S = 300.0
Piece = tuple[int, Text]  # the higher its number, the sooner it is left out


def _line(left: Sequence[Piece], right: Sequence[Piece], width: int) -> Text:
    pieces = [(need, side, t) for side, own in enumerate((left, right)) for need, t in own if t]
    while sum(text.cell_len + 2 for *_, text in pieces) - 2 > width:
        if not (dearest := max(reversed(pieces), key=lambda piece: piece[0]))[0]:
            break
        pieces = [piece for piece in pieces if piece is not dearest]
    a, b = (Text("  ").join(text for _, own, text in pieces if own == side) for side in (0, 1))
    a.truncate(max(0, width - b.cell_len - 1), overflow="ellipsis", pad=True)
    return Text.assemble(a, " ", b)


def _names(dashboard: DashboardState, width: int) -> Text:
    """With several, each has a light for its state. If they do not fit, they are counted."""
    listed = dashboard.models()
    if len(listed) == 1 and listed[0].state == "loaded":
        name = Text(formatting.sanitize(listed[0].terms.name), "bold")
        name.truncate(width, overflow="ellipsis")
        return name
    lights = [Text(*MODEL_INDICATORS[one.state]) for one in listed]
    room = max(6, (width + 2) // len(listed) - 4)
    labels = short_names([one.terms.name for one in listed], room)
    whole = sum(len(name) + 4 for name in labels) - 2 <= width
    names = (
        Text(formatting.sanitize(name), "bold") for name in (labels if whole else labels.values())
    )
    each = Text("  ").join(name + " " + light for name, light in zip(names, lights, strict=True))
    return each if each.cell_len <= width else Text.assemble(f"{len(listed)} models ", *lights[:8])


def _identity(ui: UiState, width: int) -> Text:
    dashboard = ui.dashboard
    header = dashboard.request_log.header
    controls = dashboard.request_log.controls
    statuses = dashboard.request_log.statuses
    assert header is not None
    model = header.model
    badge = Text.assemble(
        (f" {dashboard.source_label} ", _BADGES.get(dashboard.source_label, "reverse"))
    )
    if ui.player:
        badge = Text.assemble((" REPLAY ", "bold reverse cyan"), badge)
    device = formatting.sanitize(model.device).removeprefix("NVIDIA ")[:22]
    if replicas := dashboard.request_log.replicas.values():
        device = f"{sum(one.is_working for one in replicas)} x {device}"
    offloaded = f"{model.gpu_layers}/{model.layers} layers on GPU" * bool(model.layers)
    name = _names(dashboard, max(8, width - 48 - len(device) - 8 * bool(ui.player)))
    now = header.started_at + dashboard.now if ui.player else time.time()
    role = "read-only" if ui.read_only else "attached" * (ui.role == "attached")
    policy = Text.assemble("policy ", (formatting.sanitize(controls.policy), "bold cyan"))
    boosts = controls.policy in ("boost", "deadline")
    dial = f"dial {controls.dial:g}, window {formatting.seconds(dashboard.last_sample.window_s)}"
    lights = [
        Text(f"● {label}", "green") if status.ok else Text(f"! {label}", "bold red")
        for part, label in (("recording", "rec"), ("database", "db"))
        if (status := statuses.get(part)) and not ui.player
    ]
    return _line(
        [
            (0, badge),
            (0, name),
            (0, Text(device)),
            (1 if 0 < model.gpu_layers < model.layers else 3, Text(offloaded)),
            (2, Text(formatting.sanitize(header.address) * (ui.player is None), "dim")),
            (1 if ui.read_only else 4, Text(role, "dim")),
        ],
        [
            (0, policy),
            (4, Text(dial * boosts)),
            (0, Text(formatting.time_of_day(now))),
            (1, Text(" ").join(lights)),
        ],
        width,
    )


def gauges_line(dashboard: DashboardState, width: int) -> Text:
    assert dashboard.request_log.header is not None
    sample = dashboard.last_sample
    totals = dashboard.request_log.totals
    host = sample.host
    gpu = sample.gpu
    up = not dashboard.request_log.all_replicas_down
    used = sample.kv_running / dashboard.kv_tokens if up else 0.0
    each = dashboard.recent_samples().values()
    lately = [sample for own in each for sample in own]
    generated = sum(s.generated for s in lately)
    accepted = sum(s.accepted for s in lately)
    rate = sum(map(tokens_per_s, each))
    stride = generated / max(1, generated - accepted)
    speculates = generated and (accepted or dashboard.request_log.header.settings.draft_rows)
    places = (dashboard.places.get(record.arrival.id) for record in reversed(dashboard.queue()))
    ranges = filter(None, (place.starts_in_s(dashboard.now) for place in places if place))
    last = dashboard.memoized("backlog", lambda: next(ranges, None))
    hits = dashboard.memoized("hit rate", lambda: dashboard.cache_hit_rate(_HITS_S))
    names = [name.replace("_", " ") for name in OUTCOMES] if width >= 160 else _SHORT_OUTCOMES
    outcomes = [
        (
            1 if totals[outcome] else 5,
            Text(
                f"{formatting.short_count(totals[outcome])} {name}",
                "red" if totals[outcome] and i else "",
            ),
        )
        for i, (outcome, name) in enumerate(zip(OUTCOMES, names, strict=True))
    ]
    machine = (
        f"CPU {host.cpu_percent:.0f}%  mem {_of(host.used_bytes, host.total_bytes)}" if host else ""
    )
    busy = f" {gpu[2]}%" if gpu and gpu[2] else ""  # only NVIDIA's driver says
    return _line(
        [
            (0, Text(f"{rate:.0f} tok/s")),
            (
                1 if accepted else 4,
                Text(f"{stride:.1f}/step" * bool(speculates), DRAFT_COLOUR * (accepted > 0)),
            ),
            (
                2,
                Text(
                    f"backlog {formatting.seconds(sum(last) / 2)}" if last and up else "", "yellow"
                ),
            ),
            (0, Text(f"KV {used:.0%}", "red" * (used > 0.9))),
            (4, gauge(used, 10, "red" if used > 0.9 else "green")),
            (3, Text("" if hits is None else f"cached {hits:.0%}")),
            (0, Text(f"GPU {_of(gpu[0], gpu[1])}{busy}" if gpu else "")),
            (0, Text(machine)),
        ],
        outcomes,
        width,
    )


def _of(used_bytes: int, total_bytes: int) -> str:
    return f"{used_bytes / 2**30:.1f}/{total_bytes / 2**30:.0f}G"


def _tabs(ui: UiState, picture: PaneContent, width: int) -> None:
    tabs = Text()
    views = ui.views
    whole = width >= 76
    gap = "" if whole and width < sum(len(view) + 2 for view in views) + 2 else " "
    for view in views:
        chosen = view == ui.view
        left = tabs.cell_len
        name = view.title()[: None if chosen or whole else 3]
        tabs.append(f"[{name}]" if chosen else f"{gap}{name} ", "bold reverse" if chosen else "")
        picture.click_targets.append(
            ClickTarget(len(picture.lines), left, tabs.cell_len, "view", view)
        )
        tabs.append(" " * (chosen and not gap))
    predictor = ui.dashboard.request_log.statuses.get("predictor")
    by = f"predictor: {formatting.sanitize(predictor.text)}" if predictor and predictor.ok else ""
    picture.lines.append(_line([(0, tabs)], [(3, Text(by, "dim"))], width))


def _flags(ui: UiState) -> list[Text]:
    """What the operator has left in an unusual state."""
    controls = ui.dashboard.request_log.controls
    held = ", ".join(controls.held_tenants[:8]) + ", ..." * (len(controls.held_tenants) > 8)
    flags = (
        ("STOPPING" * controls.draining, "bold reverse red"),
        ("ADMISSION HELD" * controls.held, "bold reverse red"),
        (f"HELD: {held}" * bool(held), "bold reverse red"),
        (f"injecting {controls.traffic_per_s:.2g}/s" * bool(controls.traffic_per_s), "yellow"),
        (f"filter: {ui.filter[:40]} (esc clears)" * bool(ui.filter), "bold yellow"),
    )
    shown = [Text(formatting.sanitize(text), style) for text, style in flags if text]
    return [Text("  ").join(shown)] if shown else []


def _scrub_bar(player: ReplaySource, picture: PaneContent, width: int) -> None:
    tape = player.recording
    now = player.dashboard.now
    state = "ended " if player.at_end else "▶ play" if player.playing else "paused"
    left = f"{state} {player.speed:>4g}x "
    right = f" {formatting.stopwatch(now)}/{formatting.stopwatch(tape.end_s)}"
    room = max(2, width - len(left) - len(right))

    def column(t: float) -> int:
        share = (t - tape.start_s) / max(tape.end_s - tape.start_s, 1e-9)
        return min(room - 1, max(0, int(share * room)))

    cells = ["━" if x < column(now) else "─" for x in range(room)]
    for mark in tape.marks:
        cells[column(mark.t)] = "┼"
    cells[column(now)] = "●"
    picture.click_targets.append(
        ClickTarget(len(picture.lines), len(left), len(left) + room, "time", None)
    )
    picture.lines.append(Text.assemble(left, ("".join(cells), "cyan"), right))


def _message(ui: UiState, width: int) -> list[Text]:
    """For a few seconds, one takes the gauges' place."""
    dashboard = ui.dashboard
    if ui.notice[1] > time.monotonic():
        return paragraph(ui.notice[0], width, "bold yellow")[:2]
    if dashboard.last_error is not None and dashboard.now - dashboard.last_error.t < _ERROR_SHOWN_S:
        return paragraph(dashboard.last_error.text, width, "bold red")[:2]
    return [gauges_line(dashboard, width)]


def draw_header(ui: UiState, width: int, height: int) -> PaneContent:
    request_log = ui.dashboard.request_log
    if request_log.header is None:
        return PaneContent(
            [Text("Waiting for the server..." if ui.live else "No recording is open.")]
        )
    said = Text(summary_line(ui, width), "bold yellow" if ui.dashboard.queue() else "bold green")
    picture = PaneContent([_identity(ui, width), said, *_message(ui, width), *_flags(ui)])
    if caption := next((m for m in reversed(ui.dashboard.marks) if m.kind == "caption"), None):
        picture.lines += paragraph(caption.text, width, "bold")[:2]
    alerts = [f"{s.part}: {s.text}" for s in request_log.statuses.values() if not s.ok]
    alerts += [request_log.header.model.warning, ui.player.recording.warning if ui.player else ""]
    if failed := [one.terms.name[:24] for one in ui.dashboard.models() if one.state == "failed"]:
        alerts.append(f"{', '.join(failed)} cannot be loaded. The Models view has the cause.")
    for alert in filter(None, alerts):
        picture.lines += paragraph(alert, width, "bold reverse red")[: 3 if height >= 24 else 1]
    for notice in request_log.header.model.notices:
        picture.lines += paragraph(notice, width, "yellow")[: 2 if height >= 24 else 1]
    if ui.player:
        _scrub_bar(ui.player, picture, width)
    _tabs(ui, picture, width)
    return picture
