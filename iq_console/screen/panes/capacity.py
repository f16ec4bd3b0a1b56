"""How much more the box can take, and a queue to play with."""

from __future__ import annotations

from msgspec.structs import replace
from rich.text import Text

from iq_console.reports import words
from iq_console.reports.plots import Series, plot
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import Picture, gauge, paragraph
from workloads.analysis.flow import Flow
from workloads.analysis.theory import full_batch, offered_load

_SPAN_S = 300.0
# The field, its label, its step and its limits.
KNOBS = (
    ("arrivals_per_s", "arrivals a second", 0.25, 0.25, 20.0),
    ("service_per_s", "service a second", 0.25, 0.25, 20.0),
    ("variation", "variability (SCV)", 0.5, 0.0, 10.0),
)


def littles_law(desk: Desk, width: int, height: int) -> Picture:
    return desk.cached(("little", width, height), lambda: _littles_law(desk, width, height))


def _littles_law(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    picture = Picture(title=f"Last 5 minutes  {board.source}")
    records, samples = board.since(_SPAN_S)
    if not records or board.ledger.header is None or board.cost is None:
        picture.lines = [Text("No traffic lately.", "dim")]
        return picture
    settings = board.ledger.header.settings
    flow, batch = Flow(), full_batch(settings, board.cost)
    for record in records:
        flow.add_record(record, board.now, batch)
    for sample in samples:
        flow.add_sample(sample)
    found = flow.queueing()
    load = 0.0
    for terms, *_ in board.models():
        own = [r for r in records if (r.arrival.model or board.first_model) == terms.name]
        cost = board.costs.get(terms.name) or terms.cost or board.cost
        sized = replace(
            settings, slots=terms.slots, auto_slots=terms.auto_slots, replicas=board.ledger.serving
        )
        load += offered_load(own, sized, cost, board.now, _SPAN_S)
    time_s = found.in_system_by_little / (found.arrivals_per_s or 1)
    room = max(4, min(30, width - 22))

    def meter(label: str, share: float) -> Text:
        return Text.assemble(
            f"{label:<13}", gauge(share, room, "red" if share > 0.9 else "green"), f" {share:.0%}"
        )

    headroom = (
        f"{1 / load:.1f} times this traffic" if 0 < load < 1 else "none" if load else "all of it"
    )
    if (waiting := len(board.queue())) and load < 1:
        headroom = f"none now; {waiting} waiting"
    picture.lines = [
        Text("Little's law: L = rate x time", "bold"),
        Text(
            f"{found.arrivals_per_s:.2f}/s x {words.seconds(time_s)} = "
            f"{found.in_system_by_little:.1f} requests"
        ),
        Text(f"counted in the system: {words.number(found.in_system_sampled, 1)}"),
        meter("offered load", load),
        meter("slots in use", found.slot_utilisation),
        meter("KV pool now", board.sample.kv_running / board.pool_tokens),
        Text.assemble("Headroom: ", (headroom, "bold")),
    ]
    return picture


def lab(desk: Desk, width: int, height: int) -> Picture:
    queue = desk.lab
    picture = Picture(title="Queue lab  SIMULATED")
    for i, (name, label, *_) in enumerate(KNOBS):
        chosen = i == desk.lab_knob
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
        Text(f"At {queue.now:.0f} s: backlog {backlog[-1]}, mean {words.seconds(queue.measured_s)}")
    )
    picture.note = "backlog, second by second"
    times = tuple(queue.now - len(backlog) + 1 + i for i in range(len(backlog)))
    picture.lines += plot(
        (Series(times, tuple(backlog), colour="yellow"),), width, height - len(picture.lines)
    )
    return picture
