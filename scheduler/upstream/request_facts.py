"""Reads from a forwarded request what the queue needs to know: its size, and how it may end.

Only the upstream judges whether a request is valid, so a field of any shape is read without error.
"""

from __future__ import annotations

import zlib
from typing import Any

from msgspec import Struct

from scheduler.errors import RequestError
from scheduler.upstream.request_body import (
    PROMPT_NAMES,
    Fields,
    read_count,
    read_field,
    read_flag,
    read_limits,
    reject_unsafe_fields,
)
from scheduler.upstream.routes import Route
from scheduler.upstream.server_info import UpstreamKind

# A longer chat is read as one message, which bounds the memory that reading it takes.
_MAX_TURNS = 20_000
# An image, a sound or a file is taken to be this long, or a token a character if that is less.
MEDIA_TOKENS = 512
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "audio_url", "video_url")
_MEDIA_NAMES = ("images", "multimodal_data", "file_data")
# Templates do not show these, and clients change some of them from one turn to the next.
_HIDDEN_NAMES = ("type", "id", "status", "cache_control", "signature", "encrypted_content")
# Claude Code's system prompt starts with such a block, which differs in each request.
_BILLING_BLOCK = "x-anthropic-billing-header:"
_STRUCTURE_NAMES = ("format", "grammar", "json_schema", "structured_outputs", "regex", "ebnf")


class RequestFacts(Struct, frozen=True, kw_only=True):
    """What a request asks of its upstream."""

    # The text of all prompts, at about 4 bytes a token. A chat's next turn starts with this text.
    prompt: str
    # Each has a "role" and a text "content". A raw prompt is one message from the user.
    messages: list[dict[str, str]]
    is_chat: bool
    streams: bool
    inputs: int  # How many prompts there are, or texts to embed or rerank.
    answers: int  # How many answers are generated at once, over all prompts.
    max_tokens: int | None  # This is for each answer.
    ignore_eos: bool
    min_tokens: int
    is_structured: bool


def describe(route: Route, fields: Fields, kind: UpstreamKind = "other") -> RequestFacts:
    """Returns a request's facts. Raises RequestError for one that must not be forwarded."""
    reject_unsafe_fields(route, fields)
    is_chat = "messages" in fields or route.api == "responses"
    pieces: list[str] = []
    messages: list[dict[str, str]] = []
    for name in filter(fields.__contains__, PROMPT_NAMES):
        if name == "tools":  # Templates show these as JSON.
            pieces.append(str(fields[name], errors="replace"))
            continue
        value = read_field(fields, name)
        has_turns = is_chat and name in ("messages", "input") and isinstance(value, list)
        has_turns = has_turns and len(value) <= _MAX_TURNS
        default_role = "system" if name in ("system", "instructions") else "user"
        turns = value if has_turns else [{name: value}]
        for turn in turns:
            try:
                role, text, shown = _read_turn(turn, default_role)
            except RecursionError:
                raise RequestError(f"`{name}` is nested too deeply.", name) from None
            pieces.append(f"<|{role}|>\n{text}<|end|>\n" if is_chat and text else text)
            if not has_turns and messages and messages[-1]["role"] == role:
                messages[-1]["content"] += shown
            elif shown or has_turns:
                messages.append({"role": role, "content": shown})

    response_format = read_field(fields, "response_format")
    has_format = isinstance(response_format, dict) and response_format.get("type") != "text"
    inputs, answers = count_answers(route, fields, kind)
    streams_by_default = route.api == "ollama" and read_field(fields, "stream") is None
    return RequestFacts(
        prompt="".join(pieces),
        messages=messages,
        is_chat=is_chat,
        streams=route.kind == "generates" and (streams_by_default or read_flag(fields, "stream")),
        inputs=inputs,
        answers=answers,
        max_tokens=_obeyed_limit(route, fields, kind),
        ignore_eos=kind != "Ollama" and read_flag(fields, "ignore_eos"),
        min_tokens=read_count(fields, "min_tokens") or 0,
        is_structured=has_format or any(read_field(fields, name) for name in _STRUCTURE_NAMES),
    )


def count_answers(route: Route, fields: Fields, kind: UpstreamKind = "other") -> tuple[int, int]:
    """Returns the numbers of a request's inputs, and of the answers to all of them."""
    names: tuple[str, ...] = ("input", "content", "documents", "texts")
    if route.kind == "generates":
        names = ("prompt",) if route.path in ("/v1/completions", "/completion") else ()
    inputs = 1
    for name in names:
        value = read_field(fields, name)
        # A list that holds a token id is one prompt.
        if isinstance(value, list) and not any(isinstance(item, int) for item in value):
            inputs = max(inputs, len(value))
    if route.kind != "generates":
        return inputs, 1
    if route.api in ("ollama", "anthropic") or kind == "Ollama":
        return 1, 1
    copies = read_count(fields, "n") or 1
    # llama-server prefers this name, and an upstream of unknown kind may be one.
    llama_copies = read_count(fields, "n_cmpl")
    if llama_copies and kind in ("llama-server", "other"):
        copies = llama_copies if kind == "llama-server" else max(copies, llama_copies)
    return inputs, inputs * copies


def _obeyed_limit(route: Route, fields: Fields, kind: UpstreamKind) -> int | None:
    """Returns a length that no answer can pass, so that a false limit cannot jump the queue."""
    limits = read_limits(route, fields)
    if kind != "llama-server":
        reads_both = route.path == "/v1/chat/completions" and kind != "Ollama"
        obeyed = route.limit_names[: 2 if reads_both else 1]
        if limits.keys().isdisjoint(obeyed):
            return None
    return max(filter(None, limits.values())) if limits and all(limits.values()) else None


def _read_turn(item: Any, default_role: str) -> tuple[str, str, str]:
    """Returns a message's role, all that the model reads of it, and its content's text."""
    if not isinstance(item, dict):
        item = {"content": item}
    role = item.get("role")
    if not isinstance(role, str):
        # The Responses API has items with no role, for a tool's call and for its output.
        is_output = str(item.get("type")).endswith("_output")
        role = "tool" if is_output else "assistant" if "type" in item else default_role
    content = item.get("content")
    blocks = [part for part in content if isinstance(part, dict)] if type(content) is list else []
    if blocks and all(block.get("type") == "tool_result" for block in blocks):
        role = "tool"
    said = {name: item[name] for name in sorted(item) if name != "role"}
    text = _flatten(said, keeps_sizes=True)
    shown = _flatten(item.get("content", said), keeps_sizes=False)
    return "system" if role == "developer" else role, text, shown


def _flatten(value: Any, keeps_sizes: bool) -> str:
    """Joins all the text in a JSON value.

    With `keeps_sizes`, each token id and image becomes a text of about its size in tokens, which is
    the same whenever the id or the image is.
    """
    if isinstance(value, str):
        return "" if value.startswith(_BILLING_BLOCK) and len(value) < 256 else value
    if isinstance(value, int):
        return f"{value & 0xFFFF:04x}" if keeps_sizes else ""
    if isinstance(value, list):
        return "".join([_flatten(item, keeps_sizes) for item in value])
    if not isinstance(value, dict):
        return ""
    if value.get("type") in _MEDIA_TYPES:
        value = {"images": [[item for name, item in value.items() if name not in _HIDDEN_NAMES]]}
    pieces = []
    for name, item in value.items():
        if name in _MEDIA_NAMES and item:
            files = item if isinstance(item, list) else [item]
            pieces += [_media_stand_in(file) if keeps_sizes else "[image]" for file in files]
        elif name not in _HIDDEN_NAMES:
            pieces.append(_flatten(item, keeps_sizes))
    return "".join(pieces)


def _media_stand_in(media: Any) -> str:
    source = _flatten(media, keeps_sizes=True).encode()
    two_tokens = f"{zlib.crc32(source):08x}"
    return two_tokens * (min(len(source), MEDIA_TOKENS) // 2)
