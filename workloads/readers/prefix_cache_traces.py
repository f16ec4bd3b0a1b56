"""Reads traces that say which prompts begin alike, so that the prefix cache can be simulated.

Such a trace cuts each prompt into blocks of tokens, and gives a hash for each block. Mooncake's
traces, Alibaba's Bailian traces and Claude Code traces have the hashes. For LMCache's logs of
agents' calls, they are computed here from the text.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from scheduler.simulation.simulator import TextBlocks
from workloads.readers.numbers_and_dates import BadValueError, NumberParser
from workloads.workload_row import CHARS_PER_TOKEN, MAX_THINK_S, WorkloadRow, estimate_tokens

# These are the tokens in a block, for the traces that do not say it themselves.
MOONCAKE_BLOCK_TOKENS = 512
BAILIAN_BLOCK_TOKENS = 16
_TEXT_BLOCK_TOKENS = 16
_MAX_SUB_AGENT_DEPTH = 8
# A Unix time in microseconds lies in this range. No count of seconds or milliseconds is as large.
_MIN_MICROSECONDS = 1e14
_MAX_MICROSECONDS = 1e18


class PrefixBlocks:
    """Reads a trace's hashes of prompt blocks, and gives equal blocks equal ids across the file."""

    def __init__(self, numbers: NumberParser, file_name: str) -> None:
        self._numbers = numbers
        self._file_name = file_name
        self._id_by_hash: dict[tuple[str, int | str], int] = {}
        # These are of the last logged call.
        self._last_session: str | None = None
        self._last_sent_s = 0.0

    def with_blocks(self, row: WorkloadRow, hashes: Any, block_tokens: int) -> WorkloadRow:
        """Returns a request with an id for each block of its prompt, from the trace's hashes.

        Its `cached_tokens` is set to the hit that a prefix cache of unlimited size would give.
        """
        if not isinstance(hashes, list) or not all(isinstance(h, int | str) for h in hashes):
            raise BadValueError("hash_ids must be a list of whole numbers, one for each block.")
        tokens = row.prompt_length
        first_new_id = len(self._id_by_hash)
        ids = [
            self._id_by_hash.setdefault((row.cache_scope, block_hash), len(self._id_by_hash))
            for block_hash in hashes[: math.ceil(tokens / block_tokens)]
        ]
        known_blocks = next((i for i, id in enumerate(ids) if id >= first_new_id), len(ids))
        ends = np.minimum(np.arange(1, len(ids) + 1) * block_tokens, tokens)
        return replace(
            row,
            blocks=TextBlocks(np.array(ids, np.intc), ends.astype(np.intc)),
            cached_tokens=min(known_blocks * block_tokens, tokens - 1),
        )

    def claude_code_rows(self, record: dict[str, Any], line: int) -> Iterator[WorkloadRow]:
        """Yields the requests of a Claude Code conversation from callanjfox/kv-cache-tester.

        Its block hashes mean nothing outside it, so it shares no prefix with another conversation.
        """
        block_tokens = self._numbers.tokens("block_size", record["block_size"])
        if not block_tokens:
            raise BadValueError("block_size must be at least 1.")
        scope = f"{self._file_name}:{line}:{len(self._id_by_hash)}"
        for number, (agent, request, think_s) in enumerate(self._requests(record, "main", 0)):
            if not {"in", "out", "hash_ids"} <= request.keys():
                raise BadValueError(f"request {number + 1} needs `in`, `out` and `hash_ids`.")
            row = WorkloadRow(
                line=line,
                prompt_tokens=self._numbers.tokens("in", request["in"]),
                output_tokens=max(1, self._numbers.tokens("out", request["out"])),
                is_follow_up=number > 0,
                think_s=min(think_s, MAX_THINK_S),
                cache_scope=scope,
                conversation=agent,
                calls_tool=request.get("stop") == "tool_use",
            )
            yield self.with_blocks(row, request["hash_ids"], block_tokens)

    def _requests(
        self, record: dict[str, Any], agent: str, depth: int
    ) -> Iterator[tuple[str, dict[str, Any], float]]:
        """Yields each request of a Claude Code trace, with its agent and the think time before it.

        A sub-agent's requests come at the point where it was called.
        """
        requests = record.get("requests")
        if not isinstance(requests, list) or not all(isinstance(r, dict) for r in requests):
            raise BadValueError("`requests` must be a list of objects.")
        if depth > _MAX_SUB_AGENT_DEPTH:
            raise BadValueError(f"sub-agents nest over {_MAX_SUB_AGENT_DEPTH} deep.")
        answered_s = 0.0
        for number, request in enumerate(requests):
            if "requests" in request:
                yield from self._requests(request, f"{agent}.{number}", depth + 1)
                continue
            sent_s = self._optional_seconds(request, "t") or 0.0
            took_s = self._optional_seconds(request, "api_time") or 0.0
            think_s = self._optional_seconds(request, "think_time")
            if think_s is None:
                think_s = max(0.0, sent_s - answered_s)
            yield agent, request, think_s
            answered_s = sent_s + took_s

    def _optional_seconds(self, request: dict[str, Any], name: str) -> float | None:
        value = request.get(name)
        return None if value is None else self._numbers.real(name, value)

    def logged_call_row(self, row: WorkloadRow, record: dict[str, Any]) -> WorkloadRow:
        """Adds token counts and block hashes to a request from LMCache/lmcache-agent-trace.

        A session's later calls become follow-ups, each sent a delay (`think_s`) after the previous
        answer ends. The log does not say when answers ended, so that delay is the whole gap between
        the two calls, up to `MAX_THINK_S`.
        """
        session = str(record["session_id"])
        prompt = row.messages[-1]["content"]
        sent_s = row.arrival_s or 0.0
        if session == self._last_session:
            think_s = min(max(0.0, sent_s - self._last_sent_s), MAX_THINK_S)
            row = replace(row, arrival_s=None, is_follow_up=True, think_s=think_s)
        else:
            row = replace(row, is_follow_up=False, think_s=None)
        self._last_session = session
        self._last_sent_s = sent_s
        row = replace(
            row,
            prompt_tokens=estimate_tokens(prompt),
            output_tokens=estimate_tokens(record["output"]),
            conversation=session,
            calls_tool=True,
        )
        return self.with_blocks(row, _text_hashes(prompt), _TEXT_BLOCK_TOKENS)


def is_logged_call(record: dict[str, Any]) -> bool:
    """Whether a JSON object is from LMCache's agent traces: a session id, input and output."""
    texts = (record.get("input"), record.get("output"))
    return "session_id" in record and all(isinstance(text, str) and text for text in texts)


def with_timestamp_in_seconds(record: dict[str, Any]) -> dict[str, Any]:
    """Converts a record's `timestamp` to seconds if it is Unix time in microseconds."""
    timestamp = record.get("timestamp")
    if isinstance(timestamp, int | float) and _MIN_MICROSECONDS <= timestamp < _MAX_MICROSECONDS:
        return record | {"timestamp": timestamp / 1e6}
    return record


def _text_hashes(text: str) -> list[int]:
    """Hashes each block of a prompt with all before it, so equal hashes mean equal prefixes."""
    block_chars = _TEXT_BLOCK_TOKENS * CHARS_PER_TOKEN
    hashes = []
    running_hash = 0
    for end in range(block_chars, len(text) + 1, block_chars):
        running_hash = zlib.crc32(text[end - block_chars : end].encode(), running_hash)
        hashes.append(running_hash)
    return hashes
