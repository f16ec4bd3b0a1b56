"""The tools of a Responses request, as the plain functions that a model knows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from iq_console.api.endpoint import Json
from iq_console.api.errors import invalid, unsupported
from iq_console.api.http.json_decoding import MAX_TOOLS, JsonObject, convert_fields
from iq_console.api.prompts.chat_prompt import Function

_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Format(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: Annotated[str, Meta(max_length=128)] = ""
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False
    format: _Format | None = None
    tools: list[dict[str, Any]] = []


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[dict[str, Any]] = []


class ToolOrigin(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    kind: str = "function"  # or custom, which takes text, or tool_search


class ToolSet:
    def __init__(self, given: Sequence[Json]) -> None:
        self.left_out: set[str] = set()  # kinds that only OpenAI's own servers or models run
        flat = self._flat(given, _Tool(""))  # a search may find a tool that it has found before
        found = list({(tool.name, space.name): (tool, space) for tool, space in flat}.values())
        if len(found) > MAX_TOOLS:
            raise invalid("tools", f"there are over {MAX_TOOLS}")
        self.offered = [tool for tool in given if tool["type"] not in self.left_out]
        self.functions: list[Function] = []
        self.origins: dict[str, ToolOrigin] = {}
        uses = Counter(tool.name for tool, _ in found)
        for tool, space in found:
            shared = space.name and uses[tool.name] > 1
            name = f"{space.name}__{tool.name}" if shared else tool.name
            self.origins[name] = ToolOrigin(tool.name, space.name, tool.type)
            self.functions.append(_function(name, tool, space))
        self._names = {origin[:2]: name for name, origin in self.origins.items()}

    def _flat(self, given: Sequence[Json], space: _Tool) -> Iterator[tuple[_Tool, _Tool]]:
        for fields in given:
            if not isinstance(kind := fields.get("type"), str):
                raise invalid("tools", "one has no `type`")
            if kind == "tool_search" and fields.get("execution") == "client":
                yield convert_fields({**fields, "name": kind}, _Tool, "tools"), space
            elif kind not in ("function", "custom", "namespace"):
                self.left_out.add(kind)
            elif not (tool := convert_fields(fields, _Tool, "tools")).name:
                raise invalid("tools", f"a {kind} has no `name`")
            elif kind == "namespace":
                yield from self._flat(tool.tools, tool)
            else:
                yield tool, space

    def name_of(self, name: str, namespace: str) -> str:
        """As the model knows it."""
        return self._names.get((name, namespace), name)

    def choice(self, given: str | Json, several: bool) -> tuple[list[str] | None, bool, bool]:
        """The tools that may be called, whether one must be, and whether several may."""
        if isinstance(given, str):
            return [] if given == "none" else None, given == "required", several
        choice = convert_fields(given, _Choice, "tool_choice")
        if choice.type in ("function", "custom"):
            return [self.name_of(choice.name, choice.namespace)], True, False
        if choice.type != "allowed_tools":
            raise unsupported("tool_choice", f"no tool of type {choice.type[:40]!r} runs here.")
        names = []
        for one in (convert_fields(fields, _Choice, "tool_choice") for fields in choice.tools):
            if one.type == "namespace":
                names += [name for name, o in self.origins.items() if o.namespace == one.name]
            elif one.type in ("function", "custom"):
                names.append(self.name_of(one.name, one.namespace))
        return names, choice.mode == "required", several


def _function(name: str, tool: _Tool, space: _Tool) -> Function:
    description = f"({space.name}) {tool.description}" if space.name else tool.description
    if tool.type != "custom":
        return Function(name, description, tool.parameters, tool.strict)
    description += "\nHere it is called like any other tool, with that raw text as its `input`."
    if tool.format and tool.format.definition:
        description += f" That must match this {tool.format.syntax} grammar:\n"
        description += tool.format.definition
    return Function(name, description, _TEXT_INPUT)
