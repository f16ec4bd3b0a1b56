"""The lines above every view: what is served, how it goes, and anything that is wrong."""

from __future__ import annotations

import time
from collections.abc import Sequence

from rich.text import Text

from iq_console.reports import words
from iq_console.screen.desk import RECENT_S, VIEWS, Desk
from iq_console.screen.drawing import Picture, Spot, gauge, levels, paragraph
from iq_console.screen.sources import Player
from scheduler.core.events import OUTCOMES
from scheduler.telemetry.diagnosis import busy_s
from workloads.analysis.theory import offered_load

_BADGES = {"REAL": "bold reverse green", "MOCK": "bold reverse yellow"}
_SHORT_OUTCOMES = ("done", "rej", "canc", "t/o", "fail")
_ERROR_SHOWN_S = 12.0
Piece = tuple[int, Text]  # the higher its number, the sooner it is left out


def _line(left: Sequence[Piece], right: Sequence[Piece], width: int) -> Text:
    for most in range(5, -1, -1):
        a, b = (
            Text("  ").join(t for need, t in side if need <= most and t) for side in (left, right)
        )
        if a.cell_len + b.cell_len + 2 <= width:
            break
    a.truncate(max(0, width - b.cell_len - 1), overflow="ellipsis", pad=True)
    return Text.assemble(a, " ", b)


def _identity(desk: Desk, width: int) -> Text:
    board = desk.board
    header, controls, statuses = board.ledger.header, board.ledger.controls, board.ledger.statuses
    assert header is not None
    model = header.model
    badge = Text.assemble((f" {board.source} ", _BADGES.get(board.source, "reverse")))
    if desk.player:
        badge = Text.assemble((" REPLAY ", "bold reverse cyan"), badge)
    device = words.harmless(model.device).removeprefix("NVIDIA ")[:22]
    offloaded = (
        f", {model.gpu_layers}/{model.layers} {'layers ' * (width >= 100)}on GPU"
        if model.layers
        else ""
    )
    name = Text(words.harmless(model.name), "bold")
    name.truncate(
        max(8, width - 34 - len(device + offloaded) - 8 * bool(desk.player)), overflow="ellipsis"
    )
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
            (0, Text(device + offloaded)),
            (2, Text(words.harmless(header.address) * (desk.player is None), "dim")),
            (4, Text("attached" * (desk.role == "attached"), "dim")),
        ],
        [(0, policy), (3, Text(dial * boosts)), (1, Text(" ").join(lights))],
        width,
    )


def _gauges(desk: Desk, width: int) -> Text:
    board = desk.board
    assert board.ledger.header is not None and board.cost is not None
    settings, sample, totals = board.ledger.header.settings, board.sample, board.ledger.totals
    depths = [s.waiting for s in list(board.samples)[-12:]]
    used = sample.kv_running / settings.kv_tokens
    lately = [s for s in list(board.samples)[-3:] if s.t > board.now - 4]
    rate = sum(s.generated for s in lately) / (busy_s(lately) or 1)
    load = offered_load(board.since(RECENT_S)[0], settings, board.cost, board.now, RECENT_S)
    names = [name.replace("_", " ") for name in OUTCOMES] if width >= 132 else _SHORT_OUTCOMES
    outcomes = Text(" " if width < 100 else "  ").join(
        Text(f"{words.count(totals[outcome])} {name}", "red" if totals[outcome] and i else "")
        for i, (outcome, name) in enumerate(zip(OUTCOMES, names, strict=True))
    )
    return _line(
        [
            (0, Text.assemble("queue ", (str(len(board.queue())), "bold"))),
            (3, Text(levels(depths, max(depths, default=0), len(depths)), "yellow")),
            (0, Text(f"KV {used:.0%}")),
            (2, gauge(used, 10, "red" if used > 0.9 else "green")),
            (0, Text(f"{rate:.0f} tok/s")),
            (1, Text(f"load {load:.2f}", "red" if load > 1 else "")),
        ],
        [(0, outcomes)],
        width,
    )


def _tabs(desk: Desk, picture: Picture, width: int) -> None:
    tabs = Text()
    for view in VIEWS:
        chosen = view == desk.view
        left = tabs.cell_len
        tabs.append(
            f"[{view.title()}]" if chosen else f" {view.title()} ", "bold reverse" if chosen else ""
        )
        picture.spots.append(Spot(len(picture.lines), left, tabs.cell_len, "view", view))
    board = desk.board
    controls, gpu = board.ledger.controls, board.sample.gpu
    predictor = board.ledger.statuses.get("predictor")
    busy = f" {gpu[2]}%" if gpu and gpu[2] else ""  # only NVIDIA's driver says
    flags = [
        (0, Text(f"/{words.harmless(desk.filter)[:20]}" * bool(desk.filter), "bold yellow")),
        (0, Text("HELD" * controls.held + "STOPPING" * controls.draining, "bold reverse red")),
        (
            1,
            Text(
                f"traffic {controls.traffic_per_s:.2g}/s" * bool(controls.traffic_per_s), "yellow"
            ),
        ),
        (2, Text(f"GPU {gpu[0] / 2**30:.1f}/{gpu[1] / 2**30:.0f} GiB{busy}" if gpu else "")),
        (
            3,
            Text(
                f"predictor: {words.harmless(predictor.text)}"
                if predictor and predictor.ok
                else "",
                "dim",
            ),
        ),
    ]
    picture.lines.append(_line([(0, tabs)], flags, width))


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
    board = desk.board
    if desk.notice[1] > time.monotonic():
        return paragraph(desk.notice[0], width, "bold yellow")[:2]
    if board.error is not None and board.now - board.error.t < _ERROR_SHOWN_S:
        return paragraph(board.error.text, width, "bold red")[:2]
    if caption := next((mark for mark in reversed(board.marks) if mark.kind == "caption"), None):
        return paragraph(caption.text, width, "bold")[:2]
    found = desk.diagnosis()
    style = "green" if found.name in ("healthy", "idle") else "yellow"
    line = Text.assemble((found.name, f"bold {style}"), f": {found.evidence}")
    if line.cell_len + len(found.advice) + 2 <= width:
        line.append(f". {found.advice}" * bool(found.advice), "dim")
    return [line]


def header(desk: Desk, width: int, height: int) -> Picture:
    ledger = desk.board.ledger
    if ledger.header is None:
        return Picture(
            [Text("Waiting for the server..." if desk.live else "No recording is open.")]
        )
    picture = Picture([_identity(desk, width), _gauges(desk, width), *_message(desk, width)])
    alerts = [f"{s.part}: {s.text}" for s in ledger.statuses.values() if not s.ok]
    alerts += [ledger.header.model.warning, desk.player.tape.problem if desk.player else ""]
    for alert in filter(None, alerts):
        picture.lines += paragraph(alert, width, "bold reverse red")[: 3 if height >= 24 else 1]
    for notice in ledger.header.model.notices:
        picture.lines += paragraph(notice, width, "yellow")[: 2 if height >= 24 else 1]
    if desk.player:
        _scrub_bar(desk.player, picture, width)
    _tabs(desk, picture, width)
    return picture
