"""Converts the tools of a Responses request to the plain functions that chat templates know.

Namespaces are flattened, and a custom tool, which takes free text, becomes a function with one
string argument. Hosted tools such as web search run only on OpenAI's servers, and are left out.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from iq_console.api.dialects.openai.chat_request import tool_choice_from_mode
from iq_console.api.errors import invalid_value, unsupported_parameter
from iq_console.api.http.json_decoding import MAX_TOOLS, JsonObject, convert_fields
from iq_console.api.http.json_encoding import Json
from iq_console.api.prompts.chat_prompt import Function, ToolChoice

_CUSTOM_TOOL_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _InputGrammar(Struct):
    syntax: str = ""
    definition: str = ""


class _Tool(Struct):
    type: str
    name: Annotated[str, Meta(max_length=128)] = ""
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False
    format: _InputGrammar | None = None  # Only a custom tool has this.
    tools: list[dict[str, Any]] = []  # Only a namespace has these.


class _ToolChoiceObject(Struct):
    type: str
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[dict[str, Any]] = []


class ClientTool(NamedTuple):
    """A tool's name, namespace and type as the client declared them, for naming its calls."""

    name: str
    namespace: str = ""
    type: str = "function"  # The other types are "custom" and "tool_search".


class ToolSet:
    """The tools of one Responses request, as the plain functions that the model is shown.

    It maps the client's names to the model's and back. A function is named "namespace__name" if
    several namespaces have a tool of that name.
    """

    def __init__(self, definitions: Sequence[Json]) -> None:
        self.hosted_types: set[str] = set()  # The tools of these types were left out.
        # A tool search may return a tool a second time, and then the later definition counts.
        tools = {(tool.name, namespace): tool for tool, namespace in self._flatten(definitions, "")}
        if len(tools) > MAX_TOOLS:
            raise invalid_value("tools", f"there are over {MAX_TOOLS}")
        self.definitions = [tool for tool in definitions if tool["type"] not in self.hosted_types]

        self.functions: list[Function] = []
        self.client_tools: dict[str, ClientTool] = {}  # These are keyed by the function's name.
        name_counts = Counter(name for name, _ in tools)
        for (name, namespace), tool in tools.items():
            is_ambiguous = namespace and name_counts[name] > 1
            function_name = f"{namespace}__{name}" if is_ambiguous else name
            self.client_tools[function_name] = ClientTool(name, namespace, tool.type)
            self.functions.append(_to_function(tool, function_name, namespace))
        self._function_names = {
            (tool.name, tool.namespace): function_name
            for function_name, tool in self.client_tools.items()
        }

    def function_name(self, name: str, namespace: str) -> str:
        """Returns the name under which the model knows one of the client's tools."""
        return self._function_names.get((name, namespace), name)

    def convert_tool_choice(self, tool_choice: str | Json, parallel: bool) -> ToolChoice:
        """Converts a request's `tool_choice`, which uses the client's names for the tools."""
        if isinstance(tool_choice, str):
            return tool_choice_from_mode(tool_choice, parallel)
        choice = convert_fields(tool_choice, _ToolChoiceObject, "tool_choice")
        if choice.type in ("function", "custom"):
            name = self.function_name(choice.name, choice.namespace)
            return ToolChoice([name], required=True, parallel=False)
        if choice.type != "allowed_tools":
            why = f"no tool of type {choice.type[:40]!r} runs here."
            raise unsupported_parameter("tool_choice", why)

        names = []
        for fields in choice.tools:
            allowed = convert_fields(fields, _ToolChoiceObject, "tool_choice")
            if allowed.type == "namespace":
                tools = self.client_tools.items()
                names += [name for name, tool in tools if tool.namespace == allowed.name]
            elif allowed.type in ("function", "custom"):
                names.append(self.function_name(allowed.name, allowed.namespace))
        return ToolChoice(names, required=choice.mode == "required", parallel=parallel)

    def _flatten(self, definitions: Sequence[Json], namespace: str) -> Iterator[tuple[_Tool, str]]:
        """Yields each tool that the client runs with its namespace, unpacking nested namespaces.

        Tools that only OpenAI can run, such as web search, are skipped and noted in `hosted_types`.
        """
        for fields in definitions:
            tool_type = fields.get("type")
            if not isinstance(tool_type, str):
                raise invalid_value("tools", "one has no `type`")
            if tool_type == "tool_search" and fields.get("execution") == "client":
                yield convert_fields({**fields, "name": tool_type}, _Tool, "tools"), namespace
                continue
            if tool_type not in ("function", "custom", "namespace"):
                self.hosted_types.add(tool_type)
                continue
            tool = convert_fields(fields, _Tool, "tools")
            if not tool.name:
                raise invalid_value("tools", f"a {tool_type} has no `name`")
            if tool_type == "namespace":
                yield from self._flatten(tool.tools, tool.name)
            else:
                yield tool, namespace


def _to_function(tool: _Tool, name: str, namespace: str) -> Function:
    """Converts a Responses tool to a function definition for the chat template.

    A "custom" tool gets one string argument. Its grammar is described to the model, but not
    enforced.
    """
    description = f"({namespace}) {tool.description}" if namespace else tool.description
    if tool.type != "custom":
        return Function(name, description, tool.parameters, tool.strict)
    description += "\nHere it is called like any other tool, with that raw text as its `input`."
    if tool.format and tool.format.definition:
        description += f" That must match this {tool.format.syntax} grammar:\n"
        description += tool.format.definition
    return Function(name, description, _CUSTOM_TOOL_PARAMETERS)
