"""Turns a JSON object or CSV row into a workload's requests, under any tool's field names."""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from scheduler.models.chat.render.normalize_messages import Message
from workloads.readers import aiperf_inputs
from workloads.readers.numbers_and_dates import BadValueError, NumberParser, is_missing, parse_bool
from workloads.readers.prefix_cache_traces import (
    BAILIAN_BLOCK_TOKENS,
    MOONCAKE_BLOCK_TOKENS,
    PrefixBlocks,
    is_logged_call,
    with_timestamp_in_seconds,
)
from workloads.workload_row import WorkloadRow, estimate_tokens, user_turn

# This is the version of the files that `iq-console label` writes.
LABELS_FORMAT = 1
# Where a dataset has several models' answers, this model's lengths are the ones to use.
_REFERENCE_MODEL = "llama-3.1-8b-instruct"
# The public datasets' answers stop at 4,096 of each model's own tokens, so one this long was cut.
DATASET_MAX_TOKENS = 4000
# A record describes a request only if it has one of these fields.
REQUEST_FIELDS = frozenset({"prompt", "messages", "turns", "prompt_tokens", "output_tokens"})
_MAX_TURNS = 1000
# A timestamp of at least this is Unix time, whose size shows its unit.
_MIN_UNIX_TIME = 1e9
_TIME_UNIT_WARNING = (
    "`timestamp` beside `text` is read as {}, though it could be seconds or aiperf's milliseconds. "
    "To be sure, name it `arrival_s` for seconds, or name the text `text_input` for milliseconds."
)

# Each field has its other names in the layouts of Azure, Vidur, BurstGPT, Mooncake, guidellm and
# others. Names are compared in lower case, without spaces or punctuation.
_ALIASES = {
    "prompt": "prompts question instruction text input textinput",
    "messages": "conversations conversation chatmessages",
    "arrival_s": "arrival arrivaltime arrivedat timestamp time",
    "prompt_tokens": "contexttokens numprefilltokens requesttokens inputlength inputtokens "
    "prompttokenscount inputtokenscount",
    "output_tokens": "generatedtokens numdecodetokens responsetokens outputlength completiontokens "
    "outputtokenscount completiontokenscount",
    "max_tokens": "maxcompletiontokens maxoutputtokens",
    "system": "systemprompt",
    "censored": "",
    "predicted_tokens": "",
    "tenant": "",
    "class": "",
    "model": "",
    "turns": "",
    "payloads": "",
    "body": "",
    "lengths": "",
    "labels_format": "",
}
_FIELD_BY_NAME = {
    name: field
    for field, aliases in _ALIASES.items()
    for name in (field.replace("_", ""), *aliases.split())
}
_ROLE_BY_NAME = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "function")},
}


def canonical_field(name: str) -> str | None:
    """Returns our name for a JSON key or CSV column, such as "prompt" for "question", or None."""
    return _FIELD_BY_NAME.get(_normalized(name))


def reference_model(lengths_by_model: Mapping[str, object]) -> str:
    """Returns the name of the model whose output lengths to use, where a dataset has several.

    That is `_REFERENCE_MODEL` if the dataset has it, and otherwise the first one listed.
    """
    return (
        _REFERENCE_MODEL if _REFERENCE_MODEL in lengths_by_model else next(iter(lengths_by_model))
    )


class RecordConverter:
    """Converts one file's records (JSON objects or CSV rows) into requests.

    It remembers the conversations and prefixes that later records may continue. A bad value raises
    `BadValueError`, and lesser problems are collected in `warnings`.
    """

    def __init__(self, path: Path) -> None:
        self.numbers = NumberParser(path)
        self.warnings: defaultdict[str, list[int]] = defaultdict(list)  # Each has its lines.
        self._blocks = PrefixBlocks(self.numbers, path.name)
        self._sessions = aiperf_inputs.Sessions()

    def rows(self, record: Any, line: int) -> Iterator[WorkloadRow]:
        """Recognises which tool wrote a JSON object or CSV row, and yields the requests in it.

        The turns of a multi-turn session from the aiperf benchmark tool are stored instead, for
        `session_rows` to yield once the whole file is read.
        """
        if isinstance(record, str) and record.strip():
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise BadValueError('a row must be a JSON object, such as {"prompt": "..."}.')
        if {"block_size", "requests"} <= record.keys():
            yield from self._blocks.claude_code_rows(record, line)
        elif is_logged_call(record):
            for row in self._plain_rows(with_timestamp_in_seconds(record), line):
                yield self._blocks.logged_call_row(row, record)
        elif "parent_chat_id" in record:  # This is one of Alibaba's Bailian traces.
            yield from self._rows_with_blocks(record, line, 1.0, BAILIAN_BLOCK_TOKENS)
        elif turns := _turn_objects(record):
            session = object()
            for turn in _as_list("turns", turns):
                yield from self._aiperf_rows(turn, line, session)
        elif aiperf_inputs.is_aiperf_record(record):
            yield from self._aiperf_rows(record, line, record.get("session_id"))
        else:
            if _has_unitless_time(record) and aiperf_inputs.has_ambiguous_time_unit(record):
                self.warnings[_TIME_UNIT_WARNING.format("seconds")].append(line)
            yield from self._rows_with_blocks(record, line, None, MOONCAKE_BLOCK_TOKENS)

    def session_rows(self) -> Iterator[WorkloadRow]:
        """Yields the requests of aiperf's multi-turn sessions, once the whole file is read."""
        return self._sessions.rows()

    def _aiperf_rows(
        self, record: dict[str, Any], line: int, session: object
    ) -> Iterator[WorkloadRow]:
        """Yields the request in a record in the format of aiperf, NVIDIA's benchmark tool.

        A turn of a multi-turn `session` is stored instead, for `session_rows` to yield once the
        whole file is read.
        """
        if record.keys() & aiperf_inputs.MEDIA_FIELDS:
            self.warnings["images, audio and video are left out."].append(line)
            if not record.keys() & {"text", "texts"}:
                return
        unit_s = 0.001 if _has_unitless_time(record) else None
        if unit_s and session is None and aiperf_inputs.has_ambiguous_time_unit(record):
            self.warnings[_TIME_UNIT_WARNING.format("milliseconds")].append(line)
        delay = record.get("delay")
        delay_s = None if is_missing(delay) else self.numbers.real("delay", delay) / 1000
        if not isinstance(session, Hashable):
            raise BadValueError("session_id must be text.")
        record = aiperf_inputs.flattened(record)
        role = record.get("role")
        for row in self._rows_with_blocks(record, line, unit_s, MOONCAKE_BLOCK_TOKENS):
            if isinstance(role, str) and len(row.messages) == 1:
                row = replace(row, messages=[_as_message({**row.messages[0], "role": role})])
            if is_missing(session):
                yield self._sessions.with_arrival(row, delay_s)
            elif self._sessions.turn_count(session) >= _MAX_TURNS:
                raise BadValueError(f"a session may have {_MAX_TURNS} turns.")
            else:
                self._sessions.add(session, row, delay_s)

    def _rows_with_blocks(
        self, record: dict[str, Any], line: int, unit_s: float | None, block_tokens: int
    ) -> Iterator[WorkloadRow]:
        hashes = record.get("hash_ids")
        for row in self._plain_rows(record, line, unit_s):
            if isinstance(hashes, list):
                row = self._blocks.with_blocks(row, hashes, block_tokens)
            yield row

    def _plain_rows(
        self, record: dict[str, Any], line: int, unit_s: float | None = None
    ) -> Iterator[WorkloadRow]:
        """Yields the requests of an object with a prompt, messages, turns, or only token counts."""
        fields = _known_fields(record)
        body = fields.pop("body", None)
        if isinstance(body, dict):  # This is a line of OpenAI's Batch API.
            fields |= _known_fields(body)
        if not fields.keys() & REQUEST_FIELDS:
            for wrapped in _wrapped_records(record):
                yield from self.rows(wrapped, line)
            return

        row = self._row_without_text(fields, line, unit_s or _default_time_unit_s(record))
        system: list[Message] = []
        if fields.get("system"):
            system = [{"role": "system", "content": _as_text("system", fields["system"])}]
        if fields.get("messages") == []:
            self.warnings["an empty chat is skipped."].append(line)
        elif "messages" in fields:
            chat = [*system, *map(_as_message, _as_list("messages", fields["messages"]))]
            if any(message["role"] not in _ROLE_BY_NAME for message in chat):
                self.warnings["a role is not system, user, assistant or tool."].append(line)
            yield from _chat_rows(row, chat)
        elif "turns" in fields:
            history = system
            for number, turn in enumerate(_as_list("turns", fields["turns"])):
                messages = [*history, *user_turn(_as_text("turns", turn))]
                yield replace(row, messages=messages, is_follow_up=number > 0)
                history = [*messages, {"role": "assistant", "content": ""}]
        elif "prompt" in fields:
            yield replace(row, messages=[*system, *user_turn(_as_text("prompt", fields["prompt"]))])
        else:
            yield row

    def _row_without_text(
        self, fields: dict[str, Any], line: int, unit_s: float | None
    ) -> WorkloadRow:
        """Parses a request's token counts, arrival time, tenant and so on: all but its prompt."""
        numbers = self.numbers
        if numbers.real("labels_format", fields.get("labels_format", 0)) > LABELS_FORMAT:
            raise BadValueError("these labels come from a newer InferQueue. Upgrade to read them.")
        values: dict[str, Any] = {
            name: numbers.tokens(name, fields[name])
            for name in ("prompt_tokens", "output_tokens", "max_tokens")
            if name in fields
        }
        if "arrival_s" in fields:
            values["arrival_s"] = numbers.seconds("the arrival time", fields["arrival_s"], unit_s)
        if "predicted_tokens" in fields:
            predicted = fields["predicted_tokens"]
            values["predicted_tokens"] = numbers.real("predicted_tokens", predicted, whole=True)
        if "censored" in fields:
            values["censored"] = parse_bool("censored", fields["censored"])
        if "tenant" in fields:
            values["tenant"] = _as_text("tenant", fields["tenant"]).strip()
        if isinstance(fields.get("model"), str):
            values["model"] = sys.intern(fields["model"].strip()[:128])
        if "class" in fields:
            values["service_class"] = _as_service_class(fields["class"])
        if isinstance(fields.get("lengths"), dict) and fields["lengths"]:
            lengths_by_model = {
                model: [numbers.tokens("lengths", n) for n in _as_list("lengths", lengths)]
                for model, lengths in fields["lengths"].items()
            }
            values["lengths_by_model"] = lengths_by_model
            values["output_tokens"] = lengths_by_model[reference_model(lengths_by_model)][0]
            values["censored"] = values["output_tokens"] >= DATASET_MAX_TOKENS
        return WorkloadRow(line=line, **values)


@lru_cache(maxsize=1024)
def _normalized(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _known_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Renames an object's fields to ours, such as "question" to "prompt", and drops the unknown.

    Fields with no value are dropped too.
    """
    fields: dict[str, Any] = {}
    for key, value in record.items():
        field = canonical_field(key)
        # A prompt or a tenant may really be "None" or "NA".
        is_absent = value in (None, "") if field in ("prompt", "tenant") else is_missing(value)
        if field is None or is_absent:
            continue
        if field == "prompt" and field in fields:  # The record has an instruction and its input.
            value = f"{_as_text(key, fields[field])}\n\n{_as_text(key, value)}"
        fields[field] = value
    return fields


def _wrapped_records(record: dict[str, Any]) -> list[Any]:
    """Returns the list of requests inside a wrapper object such as {"data": [...]}.

    Raises `BadValueError` if the object is not such a wrapper.
    """
    lists = [value for value in record.values() if isinstance(value, list) and value]
    if len(lists) == 1 and all(isinstance(item, dict) and _known_fields(item) for item in lists[0]):
        return lists[0]
    raise BadValueError(
        "this row has no prompt, messages, prompt_tokens or output_tokens "
        f"(it has: {', '.join(record)[:80] or 'nothing'}). Add one, or remove the row."
    )


def _turn_objects(record: dict[str, Any]) -> list[Any] | None:
    """Returns the `turns` or `payloads` of an aiperf session, or None if the object is not one."""
    for name in ("turns", "payloads"):
        turns = record.get(name)
        if isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns):
            return turns
    return None


def _has_unitless_time(record: dict[str, Any]) -> bool:
    """Whether a request's `timestamp` is a plain number that is too small to be Unix time."""
    value = record.get("timestamp")
    if isinstance(value, str) and value.isascii() and value.replace(".", "", 1).isdigit():
        value = float(value)
    return isinstance(value, int | float) and 0 < value < _MIN_UNIX_TIME


def _default_time_unit_s(record: dict[str, Any]) -> float | None:
    """Returns the seconds in one unit of a trace's timestamps, going by its field names.

    It returns None for Azure's traces, where the unit must be guessed from a timestamp's size.
    """
    names = {_normalized(key) for key in record}
    if {"timestamp", "inputlength"} <= names:  # Mooncake counts milliseconds.
        return 0.001
    if "contexttokens" in names:  # Azure writes dates, which a spreadsheet turns into days.
        return None
    return 1.0


def _chat_rows(row: WorkloadRow, messages: list[Message]) -> Iterator[WorkloadRow]:
    """Yields the requests for a chat's messages, as copies of `row`.

    Usually that is one request. A chat that ends with an assistant message, and has no stated
    output length, is a transcript. It gives a request for each assistant message, with the messages
    before that one as the prompt.
    """
    answers = [i for i, message in enumerate(messages) if i > 0 and message["role"] == "assistant"]
    is_transcript = answers and messages[-1]["role"] == "assistant" and row.output_tokens is None
    if not is_transcript:
        yield replace(row, messages=messages)
        return
    for number, i in enumerate(answers):
        tokens = estimate_tokens(messages[i]["content"])
        yield replace(row, messages=messages[:i], output_tokens=tokens, is_follow_up=number > 0)


def _as_text(name: str, value: Any) -> str:
    """Returns a value as text. A list of strings or of content parts is joined into lines."""
    if isinstance(value, list):
        parts = [part.get("text") or "" if isinstance(part, dict) else part for part in value]
        if not any(isinstance(part, list) for part in parts):
            return "\n".join(_as_text(name, part) for part in parts)
    if value is None or isinstance(value, dict | list):
        raise BadValueError(f"{name} is not text.")
    # JSON can spell half of a surrogate pair, which no encoder accepts.
    return str(value).encode(errors="replace").decode()


def _as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):  # A CSV cell holds a list as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadValueError(f"{name} is text, where a JSON list belongs.") from None
    if not isinstance(value, list) or not 0 < len(value) <= _MAX_TURNS:
        raise BadValueError(f"{name} must be a list of 1 to {_MAX_TURNS} items.")
    return value


def _as_message(item: Any) -> Message:
    """Reads a message in OpenAI's or ShareGPT's layout. Tool calls stand in for missing text."""
    fields = {}
    if isinstance(item, dict):
        fields = {_normalized(key): value for key, value in item.items()}
    role = fields.get("role") or fields.get("from")
    if not isinstance(role, str):
        raise BadValueError("each message needs a role and content.")
    content = fields.get("content") or fields.get("value")
    calls = fields.get("toolcalls") or fields.get("functioncall")
    if content is None and calls:
        content = json.dumps(calls)
    role = _as_text("role", role).strip().lower()
    return {"role": _ROLE_BY_NAME.get(role, role), "content": _as_text("content", content or "")}


def _as_service_class(value: Any) -> str:
    name = _as_text("class", value).strip().lower()
    if name not in ("interactive", "default", "batch"):
        raise BadValueError(f"class is {value!r}. Write interactive, default or batch.")
    return name
