"""A recorded run as a workload."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scheduler.core.events import Arrived, Record
from scheduler.core.lengths import Lengths
from scheduler.simulation import Blocks, Leaving
from scheduler.telemetry.ledger import Ledger, foresight_of
from scheduler.telemetry.recording import Warn, read_recording
from workloads.row import MAX_THINK_S, Row, user_turn


def _is_interrupted(record: Record) -> bool:
    """Whether the server was stopped or killed with this request in flight."""
    end = record.end
    return end is None or (end.outcome != "rejected" and end.reason in ("shutdown", "worker"))


def _leaving(record: Record) -> Leaving | None:
    """A full queue and a timeout are left to the simulation, whose limits may be others."""
    end = record.end
    if end is None or end.outcome in ("completed", "timed_out") or _is_interrupted(record):
        return None
    if end.reason in ("queue_full", "work_limit"):
        return None
    return Leaving(max(0.0, end.t - record.arrival.t), end.outcome, end.reason)


def row_of(record: Record, real: bool = True) -> Row:
    arrival, guess = record.arrival, record.prediction
    return Row(
        line=arrival.seq + 1,
        messages=user_turn(arrival.text) if arrival.text else (),
        arrival_s=arrival.t,
        prompt_tokens=arrival.prompt_tokens,
        output_tokens=1 if arrival.inputs else record.generated or None,
        censored=record.end is None or record.end.reason != "stop",
        interrupted=_is_interrupted(record) and not arrival.inputs,
        max_tokens=arrival.max_tokens,
        tenant=arrival.tenant,
        service_class=arrival.service_class,
        weight=arrival.weight,
        crowd=arrival.crowd,
        streams=arrival.streams,
        forced=arrival.forced or not real,
        cached_tokens=record.cached_tokens,
        predicted=Lengths(guess.survival, guess.cap) if guess else None,
        leaving=_leaving(record),
        model=arrival.model,
        image_tokens=arrival.image_tokens,
        inputs=arrival.inputs,
        foresight=foresight_of(record),
        has_prediction=arrival.has_prediction,
    )


class _Turn(NamedTuple):
    arrival: Arrived
    ended_s: float
    row: Row


def recording_rows(path: Path, warn: Warn) -> Iterator[Row]:
    """Those that cannot reuse, in the order in which they ended, and then the conversations."""
    turns = []
    ledger = Ledger()
    for record in _records(ledger, path, warn):
        real = ledger.header is not None and ledger.header.source == "real"
        loads = (m.load_s for m in ledger.models.values() if m.model == record.arrival.model)
        row, end = replace(row_of(record, real), load_s=max(loads, default=None)), record.end
        if record.arrival.conversation is None:
            yield row
        else:
            row = replace(row, calls=end is not None and end.called)
            turns.append(_Turn(record.arrival, end.t if end else math.inf, row))
    yield from _conversations(sorted(turns, key=lambda turn: turn.arrival.id))


def _records(ledger: Ledger, path: Path, warn: Warn) -> Iterator[Record]:
    for event in read_recording(path, warn):
        ledger.apply(event)
        while ledger.ended:
            yield ledger.ended.pop()
    yield from ledger.live.values()


def _conversations(turns: list[_Turn]) -> Iterator[Row]:
    """A turn that came after its conversation's last answer follows that answer."""
    shapes: dict[int | None, Blocks] = {}
    chains: list[list[Row]] = []
    latest: dict[int | None, tuple[list[Row], float]] = {}
    for number, (arrival, ended_s, row) in enumerate(turns):
        # What it found cached beyond the earlier prompt was that one's answer.
        common = min(max(arrival.common_tokens, row.cached_tokens), arrival.prompt_tokens)
        total = arrival.prompt_tokens + (row.output_tokens or 0)
        blocks = shapes[arrival.id] = _sequel(shapes.get(arrival.earlier), common, number, total)
        row = replace(row, blocks=blocks, conversation=str(arrival.conversation))
        chain, answered_s = latest.get(arrival.conversation, ([], math.inf))
        if answered_s <= arrival.t:
            row = replace(row, follows=True, think_s=min(arrival.t - answered_s, MAX_THINK_S))
        else:
            chains.append(chain := [])
        chain.append(row)
        latest[arrival.conversation] = chain, ended_s
    return (row for chain in chains for row in chain)


def _sequel(earlier: Blocks | None, common: int, id: int, total: int) -> Blocks:
    ids, ends = earlier or (np.empty(0, np.intc), np.empty(0, np.intc))
    kept = int(np.searchsorted(ends, common)) + 1 if common else 0
    ends = np.append(np.minimum(ends[:kept], common), np.intc(min(total, 1 << 30)))
    return Blocks(np.append(ids[:kept], np.intc(id)), ends)
