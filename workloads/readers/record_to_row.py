"""Turns a record of any known layout into rows."""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from scheduler.models.chat.render.normalize_messages import Message
from workloads.readers import aiperf_inputs
from workloads.readers.agent_traces import (
    MOONCAKE_BLOCK,
    PrefixBlocks,
    is_logged_call,
    with_timestamp_in_seconds,
)
from workloads.readers.numbers_and_dates import BadValueError, NumberParser, is_missing, parse_bool
from workloads.workload_row import WorkloadRow, estimate_tokens, user_turn

LABELS_FORMAT = 1
REFERENCE_MODEL = "llama-3.1-8b-instruct"
# The public answers were generated up to 4,096 tokens of each model's own.
PUBLIC_CAP = 4000
_MAX_TURNS = 1000
_BAILIAN_BLOCK = 16
_UNIX_FROM = 1e9
_DOUBT = (
    "`timestamp` beside `text` is read as {}, though it could be seconds or aiperf's milliseconds. "
    "To be sure, name it `arrival_s` for seconds, or name the text `text_input` for milliseconds."
)

# Each field, then its names in the Azure, Vidur, BurstGPT, Mooncake, guidellm and other layouts.
_NAMES = {
    "prompt": "prompts question instruction text input textinput",
    "messages": "conversations conversation chatmessages",
    "arrival_s": "arrival arrivaltime arrivedat timestamp time",
    "prompt_tokens": "contexttokens numprefilltokens requesttokens inputlength inputtokens "
    "prompttokenscount inputtokenscount",
    "output_tokens": "generatedtokens numdecodetokens responsetokens outputlength completiontokens "
    "outputtokenscount completiontokenscount",
    "max_tokens": "maxcompletiontokens maxoutputtokens",
    **dict.fromkeys(("censored", "predicted_tokens", "tenant", "class", "model"), ""),
    "system": "systemprompt",
    **dict.fromkeys(("turns", "payloads", "body", "lengths", "labels_format"), ""),
}
_FIELDS = {
    name: field
    for field, names in _NAMES.items()
    for name in (field.replace("_", ""), *names.split())
}
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation"), "tool"),
    **{role: role for role in ("system", "developer", "function")},
}


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def canonical_field(name: str) -> str | None:
    return _FIELDS.get(_plain(name))


def _text(name: str, value: Any) -> str:
    if isinstance(value, list):
        parts = (part.get("text") or "" if isinstance(part, dict) else part for part in value)
        return "\n".join(_text(name, None if isinstance(part, list) else part) for part in parts)
    if isinstance(value, dict) or value is None:
        raise BadValueError(f"{name} is not text.")
    # JSON can spell half of a surrogate pair, which no encoder accepts.
    return str(value).encode(errors="replace").decode()


def _list(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):  # JSON inside a CSV cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise BadValueError(f"{name} is text, where a JSON list belongs.") from None
    if not isinstance(value, list) or not 0 < len(value) <= _MAX_TURNS:
        raise BadValueError(f"{name} must be a list of 1 to {_MAX_TURNS} items.")
    return value


def _message(item: Any) -> Message:
    fields = {_plain(key): value for key, value in item.items()} if isinstance(item, dict) else {}
    if not isinstance(role := fields.get("role") or fields.get("from"), str):
        raise BadValueError("each message needs a role and content.")
    content = fields.get("content") or fields.get("value")
    if content is None and (calls := fields.get("toolcalls") or fields.get("functioncall")):
        content = json.dumps(calls)
    role = _text("role", role).strip().lower()
    return {"role": _ROLES.get(role, role), "content": _text("content", content or "")}


def _are_objects(turns: Any) -> bool:
    return isinstance(turns, list) and bool(turns) and all(isinstance(t, dict) for t in turns)


def _is_bare_time(value: Any) -> bool:
    """A number that does not show its own unit, as Unix time does."""
    if isinstance(value, str) and value.isascii() and value.replace(".", "", 1).isdigit():
        value = float(value)
    return isinstance(value, int | float) and 0 < value < _UNIX_FROM


class RecordConverter:
    def __init__(self, path: Path) -> None:
        self.numbers = NumberParser(path)
        self._reuse = PrefixBlocks(self.numbers, path.name)
        self.sessions = aiperf_inputs.Sessions()
        self.warnings: defaultdict[str, list[int]] = defaultdict(list)  # and their lines

    def rows(self, record: Any, line: int) -> Iterator[WorkloadRow]:
        if isinstance(record, str) and record.strip():
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise BadValueError('a row must be a JSON object, such as {"prompt": "..."}.')
        if {"block_size", "requests"} <= record.keys():
            yield from self._reuse.claude_code_rows(record, line)
        elif is_logged_call(record):
            rows = self._plain_rows(with_timestamp_in_seconds(record), line)
            yield from (self._reuse.logged_call_row(row, record) for row in rows)
        elif "parent_chat_id" in record:  # Alibaba's Bailian traces
            yield from self._shaped_rows(record, line, 1.0, _BAILIAN_BLOCK)
        elif any(_are_objects(turns := record.get(name)) for name in ("turns", "payloads")):
            session = object()
            for turn in _list("turns", turns):
                yield from self._turn(turn, line, session)
        elif aiperf_inputs.is_turn(record):
            yield from self._turn(record, line, record.get("session_id"))
        else:
            if _is_bare_time(record.get("timestamp")) and aiperf_inputs.is_doubtful(record):
                self.warnings[_DOUBT.format("seconds")].append(line)
            yield from self._shaped_rows(record, line, None, MOONCAKE_BLOCK)

    def _turn(self, record: dict[str, Any], line: int, session: object) -> Iterator[WorkloadRow]:
        """A session's are kept back."""
        if record.keys() & aiperf_inputs.MEDIA:
            self.warnings["images, audio and video are left out."].append(line)
            if not record.keys() & {"text", "texts"}:
                return
        bare = _is_bare_time(record.get("timestamp"))
        if bare and aiperf_inputs.is_doubtful(record) and session is None:
            self.warnings[_DOUBT.format("milliseconds")].append(line)
        delay = record.get("delay")
        delay_s = None if is_missing(delay) else self.numbers.real("delay", delay) / 1000
        if not isinstance(session, Hashable):
            raise BadValueError("session_id must be text.")
        record = aiperf_inputs.flattened(record)
        for row in self._shaped_rows(record, line, 0.001 if bare else None, MOONCAKE_BLOCK):
            if isinstance(role := record.get("role"), str) and len(row.messages) == 1:
                row = replace(row, messages=[_message({**row.messages[0], "role": role})])
            if is_missing(session):
                yield self.sessions.alone(row, delay_s)
            elif self.sessions.turns(session) >= _MAX_TURNS:
                raise BadValueError(f"a session may have {_MAX_TURNS} turns.")
            else:
                self.sessions.add(session, row, delay_s)

    def _shaped_rows(
        self, record: dict[str, Any], line: int, unit_s: float | None, block: int
    ) -> Iterator[WorkloadRow]:
        hashes = record.get("hash_ids")
        for row in self._plain_rows(record, line, unit_s):
            yield self._reuse.with_blocks(row, hashes, block) if isinstance(hashes, list) else row

    def _plain_rows(
        self, record: dict[str, Any], line: int, unit_s: float | None = None
    ) -> Iterator[WorkloadRow]:
        fields = self._fields(record)
        if isinstance(body := fields.pop("body", None), dict):
            fields |= self._fields(body)
        if not fields.keys() & {"prompt", "messages", "turns", "prompt_tokens", "output_tokens"}:
            lists = [v for v in record.values() if isinstance(v, list) and v]
            if len(lists) != 1 or not all(
                isinstance(item, dict) and self._fields(item) for item in lists[0]
            ):
                raise BadValueError(
                    "this row has no prompt, messages, prompt_tokens or output_tokens "
                    f"(it has: {', '.join(record)[:80] or 'nothing'}). Add one, or remove the row."
                )
            for item in lists[0]:  # rows wrapped in one object
                yield from self.rows(item, line)
            return
        row = self._counts(fields, {_plain(key) for key in record}, line, unit_s)
        system = [
            {"role": "system", "content": _text("system", s)} for s in [fields.get("system")] if s
        ]
        if fields.get("messages") == []:
            self.warnings["an empty chat is skipped."].append(line)
        elif "messages" in fields:
            chat = [*system, *map(_message, _list("messages", fields["messages"]))]
            if any(message["role"] not in _ROLES for message in chat):
                self.warnings["a role is not system, user, assistant or tool."].append(line)
            yield from _chat(row, chat)
        elif "turns" in fields:
            messages: list[Message] = [*system]
            for number, turn in enumerate(_list("turns", fields["turns"])):
                messages = [*messages, *user_turn(_text("turns", turn))]
                yield replace(row, messages=messages, is_follow_up=number > 0)
                messages = [*messages, {"role": "assistant", "content": ""}]
        elif "prompt" in fields:
            yield replace(row, messages=[*system, *user_turn(_text("prompt", fields["prompt"]))])
        else:
            yield row

    def _fields(self, record: dict[str, Any]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in record.items():
            field = canonical_field(key)
            absent = value in (None, "") if field in ("prompt", "tenant") else is_missing(value)
            if field is None or absent:
                continue
            if field == "prompt" and field in fields:  # an instruction and its input
                value = f"{_text(key, fields[field])}\n\n{_text(key, value)}"
            fields[field] = value
        return fields

    def _counts(
        self, fields: dict[str, Any], keys: set[str], line: int, unit_s: float | None
    ) -> WorkloadRow:
        numbers = self.numbers
        if numbers.real("labels_format", fields.get("labels_format", 0)) > LABELS_FORMAT:
            raise BadValueError("these labels come from a newer InferQueue. Upgrade to read them.")
        known: dict[str, Any] = {
            name: numbers.tokens(name, fields[name])
            for name in ("prompt_tokens", "output_tokens", "max_tokens")
            if name in fields
        }
        if "arrival_s" in fields:
            # Mooncake counts milliseconds. Azure writes dates, or a spreadsheet's numbers.
            mooncake = {"timestamp", "inputlength"} <= keys
            unit_s = unit_s or (0.001 if mooncake else None if "contexttokens" in keys else 1.0)
            known["arrival_s"] = numbers.seconds("the arrival time", fields["arrival_s"], unit_s)
        if "predicted_tokens" in fields:
            known["predicted_tokens"] = numbers.real(
                "predicted_tokens", fields["predicted_tokens"], True
            )
        if "censored" in fields:
            known["censored"] = parse_bool("censored", fields["censored"])
        if "tenant" in fields:
            known["tenant"] = _text("tenant", fields["tenant"]).strip()
        if isinstance(model := fields.get("model"), str):
            known["model"] = sys.intern(model.strip()[:128])
        if "class" in fields:
            known["service_class"] = _text("class", fields["class"]).strip().lower()
            if known["service_class"] not in ("interactive", "default", "batch"):
                raise BadValueError(
                    f"class is {fields['class']!r}. Write interactive, default or batch."
                )
        if isinstance(lengths := fields.get("lengths"), dict) and lengths:
            answers = {
                model: [numbers.tokens("lengths", n) for n in _list("lengths", counts)]
                for model, counts in lengths.items()
            }
            tokens = (answers.get(REFERENCE_MODEL) or next(iter(answers.values())))[0]
            known |= {"answers": answers, "output_tokens": tokens, "censored": tokens >= PUBLIC_CAP}
        return WorkloadRow(line=line, **known)


def _chat(row: WorkloadRow, messages: list[Message]) -> Iterator[WorkloadRow]:
    """A chat that ends in an answer is a transcript: one request for each answer in it."""
    answers = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    if messages[-1]["role"] != "assistant" or not answers or row.output_tokens is not None:
        yield replace(row, messages=messages)
        return
    for number, i in enumerate(answers):
        tokens = estimate_tokens(messages[i]["content"])
        yield replace(row, messages=messages[:i], output_tokens=tokens, is_follow_up=number > 0)
