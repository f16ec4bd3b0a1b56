"""One request: its prediction, its history, and why it stands where it does."""

from __future__ import annotations

import numpy as np
from rich.text import Text

from iq_console.reports import words
from iq_console.screen.board import Board, lengths_of
from iq_console.screen.desk import Desk
from iq_console.screen.drawing import Picture, levels, paragraph, position_of, prompt_of
from iq_console.screen.panes.cache import why_missed
from iq_console.screen.panes.timeline import strip
from scheduler.core.events import Record
from scheduler.core.lengths import EDGES
from scheduler.telemetry.ledger import is_waiting, served_s, waited_s
from workloads.analysis.whatif import spans_of

REASONS = {
    "in turn": "it is served in order of arrival",
    "short": "it looks smaller than the average job, so it goes before larger ones",
    "long": "it looks larger than the average job, so smaller ones may pass it",
    "aged": "it has waited long enough that no newcomer of its tenant and class can pass it",
    "due": "its first token would be late, so it was moved up",
    "paused": "it gave up its slot or its cells, and will go on where it stopped",
    "memory": "a slot is free, but the KV pool has too little room for it",
    "share": "its tenant has had more than its share, and yields to the others",
    "front": "the operator moved it to the front",
    "held": "the operator is holding admission",
}


def _standing(record: Record, board: Board) -> str:
    if record.end is not None:
        return f"{record.end.outcome.replace('_', ' ').capitalize()} ({record.end.reason})."
    if not is_waiting(record):
        return f"Running: it was started under {record.policy}."
    position = (position_of(record.arrival.id, board.queue()) or 0) + 1
    if (place := board.places.get(record.arrival.id)) is None:
        return "It has just joined the queue."
    starts = words.seconds_range(place.earliest_s - board.now, place.latest_s - board.now)
    why = REASONS.get(place.reason, place.reason)
    return f"Number {position} in the queue: {why}. Likely to start in {starts}."


def _prediction(record: Record, width: int) -> list[Text]:
    if record.prediction is None:
        return []
    lengths = lengths_of(record)
    low, median, high = lengths.interval()
    text = f"Predicted {median} tokens, 80% within {low}-{high}, by {record.prediction.by}."
    if record.looping:
        text += f" It is looping, so it is expected to run to its cap of {lengths.cap}."
    elif record.generated and record.end is None:
        text += f" After {record.generated}: about {lengths.interval(record.generated)[1]} in all."
    # Each bar is the chance of one step up the logarithmic scale; the last also holds the cap's.
    chances = -np.diff([*lengths.survival[:-1], 0.0])
    bars = levels(chances.tolist(), float(chances.max()), min(len(chances), width - 12))
    return [
        *paragraph(text, width),
        Text.assemble(f"{EDGES[1]} ", (bars, "cyan"), f" {lengths.cap}"),
    ]


def detail(desk: Desk, width: int, height: int) -> Picture:
    board = desk.board
    if (record := board.find(desk.selected)) is None:
        return Picture([Text("That request is no longer kept.")], "Request", "esc close")
    arrival, now = record.arrival, board.now
    spent = (
        f"Waited {words.seconds(waited_s(record, now))}, served "
        f"{words.seconds(served_s(record, now))}"
    )
    history = ", ".join(
        f"{phase} +{words.seconds(t - arrival.t)}" for t, phase in record.phases[-12:]
    )
    facts = (
        f"{arrival.tenant}, class {arrival.service_class}, {arrival.origin}"
        f"{', forced length' * arrival.forced}. {arrival.prompt_tokens} prompt tokens "
        f"({record.cached_tokens} cached{'; ' * bool(record.miss)}{why_missed(record)}), "
        f"{record.generated} generated of at most {arrival.max_tokens}."
    )
    lines = [
        *paragraph(_standing(record, board), width, "bold"),
        *paragraph(facts, width),
        Text(),
        *_prediction(record, width),
        Text(),
        *paragraph(f"{spent}, paused {record.pauses} times: {history}.", width),
        strip(spans_of(record), arrival.t, record.end.t if record.end else now, now, width),
        Text(),
        *paragraph(prompt_of(record), width, "dim")[:2],
    ]
    lines += paragraph(record.answer, width)[-max(1, height - 4 - len(lines)) :]
    keys = "x cancel  f to the front  " * (desk.player is None and record.end is None)
    return Picture(lines, f"Request #{arrival.id}", f"{keys}esc close")
