"""Reads the input files of NVIDIA's aiperf and genai-perf, which have sessions of turns.

These tools count time in milliseconds, and give only the new text of each turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from scheduler.simulation.simulator import TextBlocks
from workloads.workload_row import WorkloadRow

MEDIA_FIELDS = frozenset({"image", "images", "audio", "audios", "video", "videos"})
# A record with one of these fields is taken to be from these tools.
_AIPERF_ONLY_FIELDS = {"texts", "text_input", "delay", "payload", "output_length", "input_length"}
_DOCUMENTED_FIELDS = (
    _AIPERF_ONLY_FIELDS
    | MEDIA_FIELDS
    | {"text", "timestamp", "session_id", "role", "extra", "type"}
)
# Blocks that are made up here get ids from this number on, apart from those of a file's hashes.
_FIRST_MADE_UP_BLOCK = 1 << 30


def is_aiperf_record(record: dict[str, Any]) -> bool:
    """Whether a JSON object is a request in the format of aiperf or genai-perf.

    True if it has a field unique to those tools, or if it has `text` and all its fields are ones
    that they document.
    """
    if record.keys() & _AIPERF_ONLY_FIELDS:
        return True
    return "text" in record and record.keys() <= _DOCUMENTED_FIELDS


def has_ambiguous_time_unit(record: dict[str, Any]) -> bool:
    """Whether a request's timestamp could be aiperf's milliseconds, or a plain log's seconds."""
    return "text" in record and not record.keys() & _AIPERF_ONLY_FIELDS


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Returns an aiperf request with its nested fields at the top, and its texts in one list."""
    record = dict(record)
    for name in ("payload", "extra"):
        if isinstance(record.get(name), dict):
            record |= record.pop(name)
    texts = record.pop("texts", None)
    if isinstance(texts, list):
        record["text"] = []
        for item in texts:
            contents = item.get("contents") if isinstance(item, dict) else item
            record["text"] += contents if isinstance(contents, list) else [contents]
    if record.keys() & {"text", "text_input"} and "output_length" in record:
        record.setdefault("max_tokens", record["output_length"])
    return record


class Sessions:
    """Groups an aiperf file's requests, which may be interleaved, into multi-turn conversations."""

    def __init__(self) -> None:
        self._turns: dict[object, list[WorkloadRow]] = {}
        self._block_ids = count(_FIRST_MADE_UP_BLOCK)
        self._last_arrival_s = 0.0

    def with_arrival(self, row: WorkloadRow, delay_s: float | None) -> WorkloadRow:
        """Sets the arrival time of a request that starts a conversation, or is in none.

        Without a time of its own, it arrives `delay_s` after the previous such request.
        """
        if row.arrival_s is None and delay_s is not None:
            row = replace(row, arrival_s=self._last_arrival_s + delay_s)
        self._last_arrival_s = row.arrival_s or self._last_arrival_s
        return row

    def add(self, session: object, row: WorkloadRow, delay_s: float | None) -> None:
        """Appends a request to the conversation `session`, and prepends the history to its prompt.

        A follow-up is sent `delay_s` after the previous answer ends. If `delay_s` is None, it is
        sent at its own timestamp, or with no delay if it has none.
        """
        turns = self._turns.setdefault(session, [])
        if not turns:
            turns.append(self.with_arrival(row, delay_s))
            return
        if not (row.messages and turns[-1].messages):
            turns[-1] = replace(turns[-1], blocks=self._blocks_of(turns[-1]))
            row = self._with_history_as_blocks(turns[-1], row)
        elif len(row.messages) == 1:
            unknown_answer = {"role": "assistant", "content": ""}
            row = replace(row, messages=[*turns[-1].messages, unknown_answer, *row.messages])
        if row.arrival_s is None or delay_s is not None:
            row = replace(row, arrival_s=None, is_follow_up=True, think_s=delay_s or 0.0)
        turns.append(row)

    def turn_count(self, session: object) -> int:
        return len(self._turns.get(session, ()))

    def rows(self) -> Iterator[WorkloadRow]:
        """Yields all requests, one conversation after another. Call this at the end of the file."""
        for turns in self._turns.values():
            yield from turns

    def _blocks_of(self, row: WorkloadRow) -> TextBlocks:
        """Returns a prompt as blocks: ids that stand in for its text in the simulated prefix cache.

        If the request has no blocks yet, its whole prompt becomes one block with a new id.
        """
        ids = np.array([next(self._block_ids)], np.intc)
        return row.blocks or TextBlocks(ids, np.array([row.prompt_length], np.intc))

    def _with_history_as_blocks(self, last: WorkloadRow, row: WorkloadRow) -> WorkloadRow:
        """Returns the follow-up `row` with the history prepended, for prompts that have no text.

        The prompt is given as blocks, which are ids that stand in for text in the simulated prefix
        cache: those of the previous prompt (`last`), one for its answer, and those of the new
        message.
        """
        history = self._blocks_of(last)
        new = self._blocks_of(row)
        history_tokens = last.prompt_length + (last.output_tokens or 0)
        ids = np.concatenate([history.ids, [next(self._block_ids)], new.ids], dtype=np.intc)
        ends = np.concatenate(
            [history.ends, [history_tokens], new.ends + history_tokens], dtype=np.intc
        )
        return replace(
            row,
            messages=(),
            prompt_tokens=history_tokens + row.prompt_length,
            cached_tokens=last.prompt_length,
            blocks=TextBlocks(ids, ends),
        )
