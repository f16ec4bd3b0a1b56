"""A recorded run as a workload."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scheduler.core.events import Arrived, RequestRecord
from scheduler.core.length_distribution import LengthDistribution
from scheduler.simulation.simulator import EarlyExit, TextBlocks
from scheduler.telemetry.recordings.sequential_reader import Warn, read_recording
from scheduler.telemetry.request_log import RequestLog, draft_hits_and_misses
from workloads.workload_row import MAX_THINK_S, WorkloadRow, user_turn


def _is_interrupted(record: RequestRecord) -> bool:
    """Whether the server was stopped or killed with this request in flight."""
    end = record.end
    return end is None or (end.outcome != "rejected" and end.reason in ("shutdown", "worker"))


def _leaving(record: RequestRecord) -> EarlyExit | None:
    """A full queue and a timeout are left to the simulation, whose limits may be others."""
    end = record.end
    if end is None or end.outcome in ("completed", "timed_out") or _is_interrupted(record):
        return None
    if end.reason in ("queue_full", "work_limit"):
        return None
    return EarlyExit(max(0.0, end.t - record.arrival.t), end.outcome, end.reason)


def row_of(record: RequestRecord, real: bool = True) -> WorkloadRow:
    arrival = record.arrival
    guess = record.prediction
    return WorkloadRow(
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
        max_people=arrival.crowd,
        streams=arrival.streams,
        forced_length=arrival.forced or not real,
        cached_tokens=record.cached_tokens,
        predicted=LengthDistribution(guess.survival, guess.cap) if guess else None,
        early_exit=_leaving(record),
        model=arrival.model,
        image_tokens=arrival.image_tokens,
        inputs=arrival.inputs,
        draft_guesses=draft_hits_and_misses(record),
        has_prediction=arrival.has_prediction,
    )


class _Turn(NamedTuple):
    arrival: Arrived
    ended_s: float
    row: WorkloadRow


def recording_rows(path: Path, warn: Warn) -> Iterator[WorkloadRow]:
    """Those that cannot reuse, in the order in which they ended, and then the conversations."""
    turns = []
    request_log = RequestLog()
    for record in _records(request_log, path, warn):
        real = request_log.header is not None and request_log.header.source == "real"
        loads = (m.load_s for m in request_log.models.values() if m.model == record.arrival.model)
        row = replace(row_of(record, real), model_load_s=max(loads, default=None))
        end = record.end
        if record.arrival.conversation is None:
            yield row
        else:
            row = replace(row, calls_tool=end is not None and end.called)
            turns.append(_Turn(record.arrival, end.t if end else math.inf, row))
    yield from _conversations(sorted(turns, key=lambda turn: turn.arrival.id))


def _records(request_log: RequestLog, path: Path, warn: Warn) -> Iterator[RequestRecord]:
    for event in read_recording(path, warn):
        request_log.apply(event)
        while request_log.ended:
            yield request_log.ended.pop()
    yield from request_log.live.values()


def _conversations(turns: list[_Turn]) -> Iterator[WorkloadRow]:
    """A turn that came after its conversation's last answer follows that answer."""
    shapes: dict[int | None, TextBlocks] = {}
    chains: list[list[WorkloadRow]] = []
    latest: dict[int | None, tuple[list[WorkloadRow], float]] = {}
    for number, (arrival, ended_s, row) in enumerate(turns):
        # What it found cached beyond the earlier prompt was that one's answer.
        common = min(max(arrival.common_tokens, row.cached_tokens), arrival.prompt_tokens)
        total = arrival.prompt_tokens + (row.output_tokens or 0)
        blocks = shapes[arrival.id] = _sequel(shapes.get(arrival.earlier), common, number, total)
        row = replace(row, blocks=blocks, conversation=str(arrival.conversation))
        chain, answered_s = latest.get(arrival.conversation, ([], math.inf))
        if answered_s <= arrival.t:
            row = replace(row, is_follow_up=True, think_s=min(arrival.t - answered_s, MAX_THINK_S))
        else:
            chains.append(chain := [])
        chain.append(row)
        latest[arrival.conversation] = chain, ended_s
    return (row for chain in chains for row in chain)


def _sequel(earlier: TextBlocks | None, common: int, id: int, total: int) -> TextBlocks:
    ids, ends = earlier or (np.empty(0, np.intc), np.empty(0, np.intc))
    kept = int(np.searchsorted(ends, common)) + 1 if common else 0
    ends = np.append(np.minimum(ends[:kept], common), np.intc(min(total, 1 << 30)))
    return TextBlocks(np.append(ids[:kept], np.intc(id)), ends)
