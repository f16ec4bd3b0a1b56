"""A recorded run as a workload."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from scheduler.core.events import Record
from scheduler.core.lengths import Lengths
from scheduler.telemetry.ledger import Ledger
from scheduler.telemetry.recording import Warn, read_recording
from workloads.row import Row, user_turn


def row_of(record: Record, real: bool = True) -> Row:
    arrival, guess = record.arrival, record.prediction
    return Row(
        line=arrival.seq + 1,
        messages=user_turn(arrival.text) if arrival.text else (),
        arrival_s=arrival.t,
        prompt_tokens=arrival.prompt_tokens,
        output_tokens=record.generated or None,
        censored=record.end is None or record.end.reason != "stop",
        max_tokens=arrival.max_tokens,
        tenant=arrival.tenant,
        service_class=arrival.service_class,
        weight=arrival.weight,
        crowd=arrival.crowd,
        streams=arrival.streams,
        forced=arrival.forced or not real,
        cached_tokens=record.cached_tokens,
        predicted=Lengths(guess.survival, guess.cap) if guess else None,
    )


def recording_rows(path: Path, warn: Warn) -> Iterator[Row]:
    """In the order in which the requests ended."""
    ledger = Ledger()
    real = True
    for event in read_recording(path, warn):
        ledger.apply(event)
        real = ledger.header is not None and ledger.header.source == "real"
        while ledger.ended:
            yield row_of(ledger.ended.pop(), real)
    yield from (row_of(record, real) for record in ledger.live.values())
