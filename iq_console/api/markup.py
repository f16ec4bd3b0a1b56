"""Splits a model's text into reasoning, content and tool calls, as it streams.

It knows `<think>`, Qwen's `<tool_call>` with JSON or XML inside, and Llama 3's bare JSON call.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from scheduler.runtime.answer import held_back

_THINK, _THINK_END = "<think>", "</think>"
_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


@dataclass(frozen=True)
class Text:
    kind: Literal["content", "reasoning"]
    text: str


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False).encode(errors="replace").decode()


Part = Text | Call


class Markup:
    """However the text is cut into pieces, the parts add up to the same."""

    def __init__(self, tools: Mapping[str, Any], thinking: bool = False) -> None:
        self._tools = tools  # each one's parameter schema, by name
        self._state = "reasoning" if thinking else "opening"
        self._held = ""
        self._trim = thinking  # whitespace after a tag belongs to the tag

    def feed(self, text: str, last: bool = False) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        state = None
        while state != self._state:
            state = self._state
            if self._trim:
                self._held = self._held.lstrip()
                self._trim = not self._held
            parts += getattr(self, f"_{state}")(last)
        return [part for part in parts if not isinstance(part, Text) or part.text]

    def _enter(self, state: str, rest: str) -> None:
        self._state, self._held, self._trim = state, rest, True

    def _opening(self, last: bool) -> Iterator[Part]:
        start = self._held.lstrip()
        if start.startswith(_THINK):
            self._enter("reasoning", start.removeprefix(_THINK))
        elif self._tools and start.startswith("{"):
            self._state = "bare"
        elif last or not _THINK.startswith(start):
            self._state = "content"
        yield from ()

    def _until(
        self, kind: Literal["content", "reasoning"], tag: str, then: str, last: bool
    ) -> Text:
        before, found, after = self._held.partition(tag)
        if found:
            self._enter(then, after)
            return Text(kind, before.rstrip())
        safe = before if last else before[: len(before) - held_back(before, [tag])].rstrip()
        self._held = before[len(safe) :]
        return Text(kind, safe)

    def _reasoning(self, last: bool) -> Iterator[Part]:
        yield self._until("reasoning", _THINK_END, "opening", last)

    def _content(self, last: bool) -> Iterator[Part]:
        if self._tools:
            yield self._until("content", _CALL, "call", last)
        else:
            text, self._held = self._held, ""
            yield Text("content", text)

    def _call(self, last: bool) -> Iterator[Part]:
        inside, found, after = self._held.partition(_CALL_END)
        if found or last:
            self._enter("content", after)
            yield from self._calls(inside) or [Text("content", f"{_CALL}{inside}{found}")]

    def _bare(self, last: bool) -> Iterator[Part]:
        if last:
            text, self._held = self._held, ""
            yield from self._calls(text) or [Text("content", text)]

    def _calls(self, text: str) -> list[Part]:
        """None at all, unless the whole text is calls of tools that were offered."""
        if function := _XML_FUNCTION.fullmatch(text):
            name = function[1]
            found = _XML_PARAMETER.findall(function[2])
            return [Call(name, {k: self._typed(name, k, v) for k, v in found})] * (
                name in self._tools
            )
        calls: list[Part] = []
        try:
            while text := text.lstrip(" \n\t\r;"):
                value, end = json.JSONDecoder().raw_decode(text)
                arguments = value.get("arguments", value.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if value["name"] not in self._tools or not isinstance(arguments, dict):
                    return []
                calls.append(Call(value["name"], arguments))
                text = text[end:]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []
        return calls

    def _typed(self, tool: str, parameter: str, text: str) -> Any:
        """XML has only text, so the schema says which values are JSON."""
        try:
            is_text = self._tools[tool]["properties"][parameter]["type"] == "string"
        except (KeyError, TypeError):
            is_text = False
        try:
            return text if is_text else json.loads(text)
        except (ValueError, RecursionError):
            return text
