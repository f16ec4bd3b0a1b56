"""The panes that set policies side by side: as they ran, and as they would have."""

from __future__ import annotations

from statistics import fmean

from rich.text import Text

from iq_console.reports import words
from iq_console.reports.plots import Series, plot, sparkline
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import (
    Column,
    Picture,
    Spot,
    Table,
    colour_of,
    fitting,
    gauge,
    key_of,
    levels,
    paragraph,
    policy_label,
)
from scheduler.policies import LIVE
from workloads.analysis.whatif import SIZES, UNFINISHED_NOTE, Figures, WhatIf


def this_run(desk: Desk, width: int, height: int) -> Picture:
    """`height` is the screen's: the pane grows with the number of policies used."""
    board = desk.board
    in_force = board.ledger.controls.policy
    used = [
        name for name in board.ledger.policies if name in board.depths or name in board.latencies
    ]
    used = [*(name for name in used if name != in_force), in_force][-(3 if height < 34 else 6) :]
    rows = 2 if height >= 34 and len(used) <= 3 else 1
    room = max(2, (width - 22) // 2)
    picture = Picture(title=f"This run  {board.source}")
    picture.note = fitting(
        width - 2, "latency and its mean | queue depth and its peak", "latency | queue"
    )
    for name in used:
        lines = [Text() for _ in range(rows)]
        label = Text.assemble(policy_label(name))
        label.truncate(10, pad=True)
        for y, line in enumerate(lines):
            line.append(label if y == rows - 1 else " " * 10)
        for series, style in ((board.latencies, "cyan"), (board.depths, "yellow")):
            values = tuple(series.get(name, ()))
            top = max((max(other) for other in series.values()), default=1.0)
            figure = words.count(max(values, default=0))
            if series is board.latencies:
                figure = words.seconds(fmean(values) if values else None)
            for y, (line, dots) in enumerate(
                zip(lines, sparkline(values, top, room, rows), strict=True)
            ):
                line.append(" ").append(dots, style).append(f"{figure * (y == rows - 1):>5}")
        picture.lines += lines
    return picture


def _not_yet(desk: Desk, title: str, width: int) -> Picture:
    why = "Once a few requests have come, the same traffic is simulated here under every policy."
    return Picture(paragraph(desk.what_if_trouble or why, width, "dim"), title)


def _verdict(desk: Desk, result: WhatIf, width: int) -> Text:
    live = result.policies.get(desk.board.ledger.controls.policy)
    if desk.rival and live and live.mean:
        change = result.policies[desk.rival].mean / live.mean - 1
        return Text(f"Under {desk.rival} the mean would move {change:+.0%}", "bold")
    if suggestion := result.suggestion():
        name, gain = suggestion
        key = key_of(name)
        return Text(f"Press {key}: {name} would cut the mean {gain:.0%}", "bold green")
    simulated, real = words.seconds(result.as_run.mean), words.seconds(result.real.mean)
    brief = f"{simulated} simulated, {real} {desk.board.source} ({result.error:+.0%})"
    return Text(fitting(width, f"As it ran, switches and all: {brief}", brief), "dim")


def what_if(desk: Desk, width: int, height: int) -> Picture:
    title = fitting(width - 2, "Same traffic under each policy  SIMULATED", "What if  SIMULATED")
    if (result := desk.what_if) is None:
        return _not_yet(desk, title, width)
    columns = (Column("policy", 10), Column("in the system", 0), Column("mean", 5, right=True))
    table = Table((*columns, Column("p99", 5, right=True), Column("", 6)), width)
    top = max(max(figures.in_system) for figures in (*result.policies.values(), result.real))
    in_force = desk.board.ledger.controls.policy

    def row(label: Text, figures: Figures, mark: str) -> Text:
        strip = Text(levels(figures.in_system, top, table.spare), label.style)
        times = (words.seconds(figures.mean), words.seconds(figures.percentiles[99]))
        return table.row(label, strip, *times, Text(mark, "bold"))

    roomy = height > 8
    picture = Picture([table.heading] * roomy, title)
    for name, figures in result.policies.items():
        picture.spots.append(Spot(len(picture.lines), 0, width, "rival", name))
        mark = "◀ live" if name == in_force else "◀ if" if name == desk.rival else ""
        if name == in_force and not roomy:
            mark = f"◀{words.seconds(result.real.mean):>5}"
        picture.lines.append(row(policy_label(name), figures, mark))
        if name == in_force and roomy:
            picture.lines.append(row(Text(f"  {desk.board.source}", "bold"), result.real, ""))
    verdict = _verdict(desk, result, width)
    counted = f"Last {result.requests} requests; {result.real.unfinished} {UNFINISHED_NOTE}."
    if roomy:
        picture.lines += [verdict, *paragraph(counted, width, "dim")]
    else:
        legend = f"mean, p99, ◀ live's {desk.board.source} mean"
        picture.note = legend if verdict.style == "dim" else verdict.plain
    return picture


def latency_curves(desk: Desk, width: int, height: int) -> Picture:
    title = "Latency (s) by percentile  SIMULATED"
    if (result := desk.what_if) is None:
        return _not_yet(desk, title, width)
    order = sorted(LIVE, key=lambda name: name in (desk.rival, desk.board.ledger.controls.policy))
    series = tuple(
        Series(tuple(range(101)), result.policies[name].percentiles, key_of(name), colour_of(name))
        for name in order
    )
    return Picture(plot(series, width, height), title, "each curve is drawn with its policy's key")


def outcomes(desk: Desk, width: int, height: int) -> Picture:
    title = "Who wins and who pays  SIMULATED"
    if (result := desk.what_if) is None:
        return Picture([Text("No traffic yet.", "dim")], title)
    bar = 8 if width >= 110 else 0
    figures = [
        Column(name, 6, need, True)
        for name, need in (("mean", 0), ("p50", 2), ("p99", 0), ("tok/s", 1))
    ]
    sizes = [Column(f"{name:>6}", 7 + bar) for name, _ in SIZES]
    table = Table(
        (Column("policy", 10), *figures, Column("starved", 7, 0, True), *sizes, Column("", 6)),
        width,
    )
    rows = [(policy_label(name), one, name) for name, one in result.policies.items()]
    rows.append((Text(f"  {desk.board.source}", "bold"), result.real, ""))
    worst = max((ratio or 0 for _, one, _ in rows for ratio in one.wait_to_service), default=0) or 1
    picture = Picture([table.heading], title)
    for label, one, name in rows:
        times = map(words.seconds, (one.mean, one.percentiles[50], one.percentiles[99]))
        ratios = (
            Text.assemble(
                f"{words.number(ratio, 1):>6} ", gauge((ratio or 0) / worst, bar, "yellow")
            )
            for ratio in one.wait_to_service
        )
        live = name == desk.board.ledger.controls.policy
        mark = "◀ live" if live else "◀ if" if name == desk.rival else ""
        picture.lines.append(
            table.row(label, *times, f"{one.tokens_per_s:.0f}", str(one.starved), *ratios, mark)
        )
    limits = f"up to {SIZES[0][1]}, up to {SIZES[1][1]}, and more tokens"
    picture.note = fitting(
        width - 2,
        f"short, medium, long: wait over service for answers of {limits}",
        "short, medium, long: wait over service, by the answer's size",
    )
    return picture
