"""Turns the requests in a server's event log into a workload, so that they can be replayed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scheduler.core.events import Arrived, RequestRecord, Sample
from scheduler.core.length_distribution import LengthDistribution
from scheduler.simulation.simulator import ExternalEnd, TextBlocks
from scheduler.telemetry.recordings.sequential_reader import Warn, read_recording
from scheduler.telemetry.request_log import RequestLog, draft_hits_and_misses
from workloads.workload_row import MAX_THINK_S, WorkloadRow, user_turn

# A request ends for one of these reasons when the server cannot keep up.
CAPACITY_REASONS = ("queue_full", "work_limit", "queue_timeout")
# The end of a block is stored in 32 bits, and a damaged recording may have any count.
_MAX_BLOCK_END = 1 << 30


class _Turn(NamedTuple):
    """A recorded request that belongs to a conversation."""

    arrival: Arrived
    ended_s: float
    row: WorkloadRow


def recording_rows(path: Path, warn: Warn) -> Iterator[WorkloadRow]:
    """Yields a recorded run's requests as a workload: the single ones, then each conversation's."""
    turns = []
    request_log = RequestLog()
    upstream_slots: dict[str, int] = {}
    for record in _records(request_log, upstream_slots, path, warn):
        row = _row(record, request_log)
        if record.arrival.forwarded:
            row = replace(row, upstream_slots=upstream_slots.get(record.arrival.model, 0))
        end = record.end
        if record.arrival.conversation is None:
            yield row
        else:
            row = replace(row, calls_tool=end is not None and end.called)
            turns.append(_Turn(record.arrival, end.t if end else math.inf, row))
    yield from _conversation_rows(sorted(turns, key=lambda turn: turn.arrival.id))


def _records(
    request_log: RequestLog, upstream_slots: dict[str, int], path: Path, warn: Warn
) -> Iterator[RequestRecord]:
    """Yields each recorded request as it ends, and at last those that never ended.

    It keeps the latest limit of each model's upstream in `upstream_slots`.
    """
    for event in read_recording(path, warn):
        if isinstance(event, Sample) and event.upstream:
            upstream_slots[event.model] = event.upstream.slots
        request_log.apply(event)
        while request_log.ended:
            yield request_log.ended.pop()
    yield from request_log.live.values()


def _row(record: RequestRecord, request_log: RequestLog) -> WorkloadRow:
    """Converts one recorded request to a workload's, with what a simulation needs to repeat it."""
    arrival = record.arrival
    prediction = record.prediction
    is_real = request_log.header is not None and request_log.header.source == "real"
    loads_s = [load.load_s for load in request_log.models.values() if load.model == arrival.model]
    return WorkloadRow(
        line=arrival.seq + 1,
        arrival_s=arrival.t,
        model=arrival.model,
        model_load_s=max(loads_s, default=None),
        messages=user_turn(arrival.text) if arrival.text else (),
        prompt_tokens=arrival.prompt_tokens,
        image_tokens=arrival.image_tokens,
        inputs=arrival.inputs,
        has_predicted_output=arrival.has_prediction,
        max_tokens=arrival.max_tokens,
        output_tokens=1 if arrival.inputs else record.generated or None,
        censored=record.end is None or record.end.reason != "stop",
        interrupted=_was_interrupted(record) and not arrival.inputs,
        forced_length=arrival.forced or not is_real,
        streams=arrival.streams,
        early_exit=early_exit(record),
        ngram_hits_and_misses=draft_hits_and_misses(record),
        predicted=LengthDistribution(prediction.survival, prediction.cap) if prediction else None,
        tenant=arrival.tenant,
        service_class=arrival.service_class,
        weight=arrival.weight,
        max_people=arrival.crowd,
        cached_tokens=record.cached_tokens,
    )


def _was_interrupted(record: RequestRecord) -> bool:
    """Whether the recorded server was stopped or killed with this request in flight."""
    end = record.end
    return end is None or (end.outcome != "rejected" and end.reason in ("shutdown", "worker"))


def early_exit(record: RequestRecord) -> ExternalEnd | None:
    """Returns when and how a recorded request was cancelled, failed or was rate limited.

    A simulation then ends the request in the same way. The result is None if the request completed
    or the server stopped. It is also None after a full queue or a queue timeout, which the
    simulation decides by its own limits.
    """
    end = record.end
    if end is None or end.outcome in ("completed", "timed_out") or _was_interrupted(record):
        return None
    if end.reason in CAPACITY_REASONS:
        return None
    return ExternalEnd(max(0.0, end.t - record.arrival.t), end.outcome, end.reason)


def _conversation_rows(turns: list[_Turn]) -> Iterator[WorkloadRow]:
    """Yields recorded multi-turn requests, linked so that a simulation repeats their cache hits.

    Prompts that shared a prefix get the same block ids for it.
    """
    blocks_by_request: dict[int | None, TextBlocks] = {}
    rows = []
    for block_id, (arrival, _, row) in enumerate(turns):
        # What it found cached beyond the earlier prompt was that prompt's answer.
        shared_tokens = min(max(arrival.common_tokens, row.cached_tokens), arrival.prompt_tokens)
        total_tokens = arrival.prompt_tokens + (row.output_tokens or 0)
        earlier = blocks_by_request.get(arrival.earlier)
        blocks = _continued_blocks(earlier, shared_tokens, block_id, total_tokens)
        blocks_by_request[arrival.id] = blocks
        rows.append(replace(row, blocks=blocks, conversation=str(arrival.conversation)))
    times = ((arrival.conversation, arrival.t, ended_s) for arrival, ended_s, _ in turns)
    for chain in follow_up_chains(times):
        for index, think_s in chain:
            if think_s is None:
                yield rows[index]
            else:
                yield replace(rows[index], is_follow_up=True, think_s=min(think_s, MAX_THINK_S))


def follow_up_chains(
    turns: Iterable[tuple[object, float, float]],
) -> list[list[tuple[int, float | None]]]:
    """Groups requests into chains, in which each one waited for the answer before it.

    `turns` has each request's conversation, arrival time and end time, in order of arrival. A chain
    has each request's index, and the time since that answer, which is None for the first. A request
    that came before its conversation's last answer did not wait for it, and starts a new chain.
    """
    chains: list[list[tuple[int, float | None]]] = []
    # Each conversation has its latest chain, and the time at which that was last answered.
    latest: dict[object, tuple[list[tuple[int, float | None]], float]] = {}
    for index, (conversation, arrived_s, ended_s) in enumerate(turns):
        chain, answered_s = latest.get(conversation, ([], math.inf))
        if answered_s <= arrived_s:
            chain.append((index, arrived_s - answered_s))
        else:
            chain = [(index, None)]
            chains.append(chain)
        latest[conversation] = chain, ended_s
    return chains


def _continued_blocks(
    earlier: TextBlocks | None, shared_tokens: int, new_id: int, total_tokens: int
) -> TextBlocks:
    """Returns the block ids and end positions of a text that begins like an earlier text.

    The first `shared_tokens` keep the earlier text's block ids, so that a simulated prefix cache
    hits on them. The rest is one block with the id `new_id`.
    """
    ids, ends = earlier or (np.empty(0, np.intc), np.empty(0, np.intc))
    kept = int(np.searchsorted(ends, shared_tokens)) + 1 if shared_tokens else 0
    last_end = np.intc(min(total_tokens, _MAX_BLOCK_END))
    return TextBlocks(
        ids=np.append(ids[:kept], np.intc(new_id)),
        ends=np.append(np.minimum(ends[:kept], shared_tokens), last_end),
    )
