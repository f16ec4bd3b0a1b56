"""The lines above every view: what is served, how it goes, and anything that is wrong."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.text import Text

from iq_console.reports import words
from iq_console.screen.board import Board
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import DRAFT_INK, Picture, Spot, gauge, paragraph
from iq_console.screen.roster import LIGHTS, short_names
from iq_console.screen.sources import Player
from iq_console.screen.verdict import verdict
from scheduler.core.events import OUTCOMES
from scheduler.telemetry.diagnosis import tokens_per_s

_BADGES = {"REAL": "bold reverse green", "MOCK": "bold reverse yellow"}
_SHORT_OUTCOMES = ("done", "rej", "canc", "t/o", "fail")
_ERROR_SHOWN_S, _HITS_S = 12.0, 300.0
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


def _names(board: Board, width: int) -> Text:
    """With several, each has a light for its state. If they do not fit, they are counted."""
    listed = board.models()
    if len(listed) == 1 and listed[0].state == "loaded":
        name = Text(words.harmless(listed[0].terms.name), "bold")
        name.truncate(width, overflow="ellipsis")
        return name
    lights = [Text(*LIGHTS[one.state]) for one in listed]
    room = max(6, (width + 2) // len(listed) - 4)
    labels = short_names([one.terms.name for one in listed], room)
    whole = sum(len(name) + 4 for name in labels) - 2 <= width
    names = (Text(words.harmless(name), "bold") for name in (labels if whole else labels.values()))
    each = Text("  ").join(name + " " + light for name, light in zip(names, lights, strict=True))
    return each if each.cell_len <= width else Text.assemble(f"{len(listed)} models ", *lights[:8])


def _identity(desk: Desk, width: int) -> Text:
    board = desk.board
    header, controls, statuses = board.ledger.header, board.ledger.controls, board.ledger.statuses
    assert header is not None
    model = header.model
    badge = Text.assemble((f" {board.source} ", _BADGES.get(board.source, "reverse")))
    if desk.player:
        badge = Text.assemble((" REPLAY ", "bold reverse cyan"), badge)
    device = words.harmless(model.device).removeprefix("NVIDIA ")[:22]
    if replicas := board.ledger.replicas.values():
        device = f"{sum(one.works for one in replicas)} x {device}"
    offloaded = f"{model.gpu_layers}/{model.layers} layers on GPU" * bool(model.layers)
    name = _names(board, max(8, width - 48 - len(device) - 8 * bool(desk.player)))
    now = header.started_at + board.now if desk.player else time.time()
    role = "read-only" if desk.read_only else "attached" * (desk.role == "attached")
    policy = Text.assemble("policy ", (words.harmless(controls.policy), "bold cyan"))
    boosts = controls.policy in ("boost", "deadline")
    dial = f"dial {controls.dial:g}, window {words.seconds(board.sample.window_s)}"
    lights = [
        Text(f"● {label}", "green") if status.ok else Text(f"! {label}", "bold red")
        for part, label in (("recording", "rec"), ("database", "db"))
        if (status := statuses.get(part)) and not desk.player
    ]
    return _line(
        [
            (0, badge),
            (0, name),
            (0, Text(device)),
            (1 if 0 < model.gpu_layers < model.layers else 3, Text(offloaded)),
            (2, Text(words.harmless(header.address) * (desk.player is None), "dim")),
            (1 if desk.read_only else 4, Text(role, "dim")),
        ],
        [
            (0, policy),
            (4, Text(dial * boosts)),
            (0, Text(words.time_of_day(now))),
            (1, Text(" ").join(lights)),
        ],
        width,
    )


def gauges(board: Board, width: int) -> Text:
    assert board.ledger.header is not None
    sample, totals = board.sample, board.ledger.totals
    host, gpu, up = sample.host, sample.gpu, not board.ledger.is_down
    used = sample.kv_running / board.pool_tokens if up else 0.0
    each = board.lately().values()
    lately = [sample for own in each for sample in own]
    generated, accepted = sum(s.generated for s in lately), sum(s.accepted for s in lately)
    rate, stride = sum(map(tokens_per_s, each)), generated / max(1, generated - accepted)
    speculates = generated and (accepted or board.ledger.header.settings.draft_rows)
    places = (board.places.get(record.arrival.id) for record in reversed(board.queue()))
    ranges = filter(None, (place.starts_in_s(board.now) for place in places if place))
    last = board.cached("backlog", lambda: next(ranges, None))
    hits = board.cached("hit rate", lambda: board.hit_rate(_HITS_S))
    names = [name.replace("_", " ") for name in OUTCOMES] if width >= 160 else _SHORT_OUTCOMES
    outcomes = [
        (
            1 if totals[outcome] else 5,
            Text(f"{words.count(totals[outcome])} {name}", "red" if totals[outcome] and i else ""),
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
                Text(f"{stride:.1f}/step" * bool(speculates), DRAFT_INK * (accepted > 0)),
            ),
            (2, Text(f"backlog {words.seconds(sum(last) / 2)}" if last and up else "", "yellow")),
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


def _tabs(desk: Desk, picture: Picture, width: int) -> None:
    tabs, views = Text(), desk.views
    whole = width >= 76
    gap = "" if whole and width < sum(len(view) + 2 for view in views) + 2 else " "
    for view in views:
        chosen, left = view == desk.view, tabs.cell_len
        name = view.title()[: None if chosen or whole else 3]
        tabs.append(f"[{name}]" if chosen else f"{gap}{name} ", "bold reverse" if chosen else "")
        picture.spots.append(Spot(len(picture.lines), left, tabs.cell_len, "view", view))
        tabs.append(" " * (chosen and not gap))
    predictor = desk.board.ledger.statuses.get("predictor")
    by = f"predictor: {words.harmless(predictor.text)}" if predictor and predictor.ok else ""
    picture.lines.append(_line([(0, tabs)], [(3, Text(by, "dim"))], width))


def _flags(desk: Desk) -> list[Text]:
    """What the operator has left in an unusual state."""
    controls = desk.board.ledger.controls
    held = ", ".join(controls.held_tenants[:8]) + ", ..." * (len(controls.held_tenants) > 8)
    flags = (
        ("STOPPING" * controls.draining, "bold reverse red"),
        ("ADMISSION HELD" * controls.held, "bold reverse red"),
        (f"HELD: {held}" * bool(held), "bold reverse red"),
        (f"injecting {controls.traffic_per_s:.2g}/s" * bool(controls.traffic_per_s), "yellow"),
        (f"filter: {desk.filter[:40]} (esc clears)" * bool(desk.filter), "bold yellow"),
    )
    shown = [Text(words.harmless(text), style) for text, style in flags if text]
    return [Text("  ").join(shown)] if shown else []


def _scrub_bar(player: Player, picture: Picture, width: int) -> None:
    tape, now = player.tape, player.board.now
    state = "ended " if player.at_end else "▶ play" if player.playing else "paused"
    left = f"{state} {player.speed:>4g}x "
    right = f" {words.clock(now)}/{words.clock(tape.end_s)}"
    room = max(2, width - len(left) - len(right))

    def column(t: float) -> int:
        share = (t - tape.start_s) / max(tape.end_s - tape.start_s, 1e-9)
        return min(room - 1, max(0, int(share * room)))

    cells = ["━" if x < column(now) else "─" for x in range(room)]
    for mark in tape.marks:
        cells[column(mark.t)] = "┼"
    cells[column(now)] = "●"
    picture.spots.append(Spot(len(picture.lines), len(left), len(left) + room, "time", None))
    picture.lines.append(Text.assemble(left, ("".join(cells), "cyan"), right))


def _message(desk: Desk, width: int) -> list[Text]:
    """For a few seconds, one takes the gauges' place."""
    board = desk.board
    if desk.notice[1] > time.monotonic():
        return paragraph(desk.notice[0], width, "bold yellow")[:2]
    if board.error is not None and board.now - board.error.t < _ERROR_SHOWN_S:
        return paragraph(board.error.text, width, "bold red")[:2]
    return [gauges(board, width)]


def header(desk: Desk, width: int, height: int) -> Picture:
    ledger = desk.board.ledger
    if ledger.header is None:
        return Picture(
            [Text("Waiting for the server..." if desk.live else "No recording is open.")]
        )
    said = Text(verdict(desk, width), "bold yellow" if desk.board.queue() else "bold green")
    picture = Picture([_identity(desk, width), said, *_message(desk, width), *_flags(desk)])
    if caption := next((m for m in reversed(desk.board.marks) if m.kind == "caption"), None):
        picture.lines += paragraph(caption.text, width, "bold")[:2]
    alerts = [f"{s.part}: {s.text}" for s in ledger.statuses.values() if not s.ok]
    alerts += [ledger.header.model.warning, desk.player.tape.problem if desk.player else ""]
    if failed := [one.terms.name[:24] for one in desk.board.models() if one.state == "failed"]:
        alerts.append(f"{', '.join(failed)} cannot be loaded. The Models view has the cause.")
    for alert in filter(None, alerts):
        picture.lines += paragraph(alert, width, "bold reverse red")[: 3 if height >= 24 else 1]
    for notice in ledger.header.model.notices:
        picture.lines += paragraph(notice, width, "yellow")[: 2 if height >= 24 else 1]
    if desk.player:
        _scrub_bar(desk.player, picture, width)
    _tabs(desk, picture, width)
    return picture
