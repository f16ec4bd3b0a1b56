"""Traces that say what each prompt has in common with those before it."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from scheduler.simulation.simulator import TextBlocks
from workloads.readers.numbers_and_dates import BadValueError, NumberParser
from workloads.workload_row import CHARS_PER_TOKEN, MAX_THINK_S, WorkloadRow, estimate_tokens

MOONCAKE_BLOCK = 512
_TEXT_BLOCK = 16
_MOST_NESTING = 8
_MICROSECONDS_FROM = 1e14  # as Unix time; no count of seconds or milliseconds is as large


class PrefixBlocks:
    """One file's. It numbers the blocks, and notes what a cache without limit would have."""

    def __init__(self, numbers: NumberParser, name: str) -> None:
        self._numbers = numbers
        self._name = name
        self._ids: dict[tuple[str, int | str], int] = {}
        self._last: tuple[str, float] | None = None  # a session, and when its last turn was sent

    def with_blocks(self, row: WorkloadRow, hashes: Any, size: int) -> WorkloadRow:
        if not isinstance(hashes, list) or not all(isinstance(h, int | str) for h in hashes):
            raise BadValueError("hash_ids must be a list of whole numbers, one for each block.")
        known = len(self._ids)
        tokens = row.prompt_length
        hashes = hashes[: -(-tokens // size)]
        ids = [self._ids.setdefault((row.cache_scope, one), len(self._ids)) for one in hashes]
        seen = next((i for i, id in enumerate(ids) if id >= known), len(ids))
        ends = np.minimum(np.arange(1, len(ids) + 1) * size, tokens)
        blocks = TextBlocks(np.array(ids, np.intc), ends.astype(np.intc))
        return replace(row, blocks=blocks, cached_tokens=min(seen * size, tokens - 1))

    def claude_code_rows(self, record: dict[str, Any], line: int) -> Iterator[WorkloadRow]:
        """One conversation, as in callanjfox/kv-cache-tester. It shares nothing with another."""
        size = self._numbers.tokens("block_size", record["block_size"])
        if not size:
            raise BadValueError("block_size must be at least 1.")
        scope = f"{self._name}:{line}:{len(self._ids)}"
        for number, (thread, request, gap_s) in enumerate(self._turns(record, "main", 0)):
            if not {"in", "out", "hash_ids"} <= request.keys():
                raise BadValueError(f"request {number + 1} needs `in`, `out` and `hash_ids`.")
            row = WorkloadRow(
                line=line,
                prompt_tokens=self._numbers.tokens("in", request["in"]),
                output_tokens=max(1, self._numbers.tokens("out", request["out"])),
                is_follow_up=number > 0,
                think_s=min(gap_s, MAX_THINK_S),
                cache_scope=scope,
                conversation=thread,
                calls_tool=request.get("stop") == "tool_use",
            )
            yield self.with_blocks(row, request["hash_ids"], size)

    def _turns(
        self, record: dict[str, Any], thread: str, depth: int
    ) -> Iterator[tuple[str, dict[str, Any], float]]:
        """Each with the pause before it. A sub-agent's come where it was called."""
        requests = record.get("requests")
        if not isinstance(requests, list) or not all(isinstance(r, dict) for r in requests):
            raise BadValueError("`requests` must be a list of objects.")
        if depth > _MOST_NESTING:
            raise BadValueError(f"sub-agents nest over {_MOST_NESTING} deep.")
        answered_s = 0.0
        for number, request in enumerate(requests):
            if "requests" in request:
                yield from self._turns(request, f"{thread}.{number}", depth + 1)
                continue
            sent_s, took_s, think_s = (
                None if request.get(name) is None else self._numbers.real(name, request[name])
                for name in ("t", "api_time", "think_time")
            )
            yield (
                thread,
                request,
                max(0.0, (sent_s or 0) - answered_s if think_s is None else think_s),
            )
            answered_s = (sent_s or 0.0) + (took_s or 0.0)

    def logged_call_row(self, row: WorkloadRow, record: dict[str, Any]) -> WorkloadRow:
        """A whole prompt and its answer as text, in the layout of LMCache/lmcache-agent-trace.

        The log has no time for the answer, so the whole gap between two calls counts as a pause.
        """
        session = str(record["session_id"])
        prompt = row.messages[-1]["content"]
        sent_s = row.arrival_s or 0.0
        last = self._last
        self._last = (session, sent_s)
        follows = last is not None and last[0] == session
        row = replace(
            row,
            arrival_s=None if follows else row.arrival_s,
            prompt_tokens=estimate_tokens(prompt),
            output_tokens=estimate_tokens(record["output"]),
            is_follow_up=follows,
            think_s=min(max(0.0, sent_s - last[1]), MAX_THINK_S) if last and follows else None,
            conversation=session,
            calls_tool=True,
        )
        return self.with_blocks(row, _text_hashes(prompt), _TEXT_BLOCK)


def is_logged_call(record: dict[str, Any]) -> bool:
    texts = (record.get(name) for name in ("input", "output"))
    return "session_id" in record and all(isinstance(text, str) and text for text in texts)


def with_timestamp_in_seconds(record: dict[str, Any]) -> dict[str, Any]:
    stamp = record.get("timestamp")
    micro = isinstance(stamp, int | float) and _MICROSECONDS_FROM <= stamp < 1e18
    return record | {"timestamp": record["timestamp"] / 1e6} if micro else record


def _text_hashes(text: str) -> Sequence[int]:
    chars = _TEXT_BLOCK * CHARS_PER_TOKEN
    parts = (text[at - chars : at].encode() for at in range(chars, len(text) + 1, chars))
    return list(accumulate(parts, lambda before, part: zlib.crc32(part, before), initial=0))[1:]
