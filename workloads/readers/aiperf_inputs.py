"""The inputs of NVIDIA's aiperf and genai-perf: turns, sessions, and times in milliseconds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from scheduler.simulation.simulator import TextBlocks
from workloads.workload_row import WorkloadRow

MEDIA = frozenset({"image", "images", "audio", "audios", "video", "videos"})
_OWN = {"texts", "text_input", "delay", "payload", "output_length", "input_length"}
_DOCUMENTED = _OWN | MEDIA | {"text", "timestamp", "session_id", "role", "extra", "type"}
_FIRST_OWN_BLOCK = 1 << 30


def is_turn(record: dict[str, Any]) -> bool:
    """Whether it has a field that only those tools use, or no field that they lack."""
    return bool(record.keys() & _OWN) or ("text" in record and record.keys() <= _DOCUMENTED)


def is_doubtful(record: dict[str, Any]) -> bool:
    """Whether a log in seconds could look just the same."""
    return "text" in record and not record.keys() & _OWN


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    """With its texts as one, and the request's own fields at the top."""
    record = dict(record)
    for name in ("payload", "extra"):
        if isinstance(record.get(name), dict):
            record |= record.pop(name)
    if isinstance(texts := record.pop("texts", None), list):
        named = (one.get("contents") if isinstance(one, dict) else one for one in texts)
        record["text"] = [
            text for one in named for text in (one if isinstance(one, list) else [one])
        ]
    if record.keys() & {"text", "text_input"} and "output_length" in record:
        record.setdefault("max_tokens", record["output_length"])
    return record


class Sessions:
    """Their turns may stand anywhere in a file, so they are given at its end."""

    def __init__(self) -> None:
        self._turns: dict[object, list[WorkloadRow]] = {}
        self._blocks = count(_FIRST_OWN_BLOCK)
        self._clock_s = 0.0

    def alone(self, row: WorkloadRow, delay_s: float | None) -> WorkloadRow:
        """With no time of its own, its delay counts from the row before."""
        if row.arrival_s is None and delay_s is not None:
            row = replace(row, arrival_s=self._clock_s + delay_s)
        self._clock_s = row.arrival_s or self._clock_s
        return row

    def add(self, session: object, row: WorkloadRow, delay_s: float | None) -> None:
        """A later turn holds those before it. It follows the last answer, unless it has a time."""
        if not (turns := self._turns.setdefault(session, [])):
            turns.append(self.alone(row, delay_s))
            return
        last = turns[-1]
        if row.messages and last.messages:
            if len(row.messages) == 1:
                answer = {"role": "assistant", "content": ""}
                row = replace(row, messages=[*last.messages, answer, *row.messages])
        else:
            turns[-1] = last = replace(last, blocks=self._shape(last))
            row = self._extending(last, row)
        timed = row.arrival_s is not None and delay_s is None
        turns.append(
            row
            if timed
            else replace(row, arrival_s=None, is_follow_up=True, think_s=delay_s or 0.0)
        )

    def _shape(self, row: WorkloadRow) -> TextBlocks:
        whole = (np.array([value], np.intc) for value in (next(self._blocks), row.prompt_length))
        return row.blocks or TextBlocks(*whole)

    def _extending(self, last: WorkloadRow, row: WorkloadRow) -> WorkloadRow:
        before = self._shape(last)
        own = self._shape(row)
        held = last.prompt_length + (last.output_tokens or 0)
        ids = np.concatenate([before.ids, [next(self._blocks)], own.ids], dtype=np.intc)
        ends = np.concatenate([before.ends, [held], own.ends + held], dtype=np.intc)
        return replace(
            row,
            messages=(),
            prompt_tokens=held + row.prompt_length,
            cached_tokens=last.prompt_length,
            blocks=TextBlocks(ids, ends),
        )

    def turns(self, session: object) -> int:
        return len(self._turns.get(session, ()))

    def rows(self) -> Iterator[WorkloadRow]:
        for turns in self._turns.values():
            yield from turns
