"""Renders a conversation with a chat template, and makes sure that the template drops none of it.

Many templates reject or silently drop a system message, a tool's result or a second tool call. What
a template supports is found by probing it. A probe is a conversation of the same shape as the real
one, in which each text is a unique word. It is rendered with more and more workarounds, until every
word appears in the prompt. The result is cached by the conversation's shape.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from scheduler.models.chat.family_spec import (
    ALL_WORKAROUNDS,
    NO_WORKAROUNDS,
    ModelFamily,
    Workaround,
)
from scheduler.models.chat.render.jinja_template import JinjaTemplate, TemplateError
from scheduler.models.chat.render.normalize_messages import PastToolCall, Turn
from scheduler.models.chat.render.template_workarounds import (
    ToolDefinition,
    apply_workarounds,
    to_template_messages,
)

_PROBE_WORD = re.compile(r"qz\d+zq")
_MENTIONS_TOOLS = re.compile(r"""\btools\b|['"]tool['"]""")
# A conversation whose roles come in an unusual order may need these as well.
_ROLE_ORDER_WORKAROUNDS = (
    Workaround.MERGE_SYSTEM | Workaround.ALTERNATE_ROLES | Workaround.SYSTEM_AS_USER
)


class _TurnShape(NamedTuple):
    """A chat message's role and which parts it has, which is all that a template branches on."""

    role: str
    has_text: bool = True
    has_reasoning: bool = False
    call_has_result: tuple[bool, ...] = ()  # This has one item for each tool call.

    @classmethod
    def from_turn(cls, turn: Turn) -> _TurnShape:
        call_has_result = tuple(call.result is not None for call in turn.calls)
        return cls(turn.role, bool(turn.text), bool(turn.reasoning), call_has_result)


_TYPICAL_CHAT = (
    _TurnShape("system"),
    _TurnShape("user"),
    _TurnShape("assistant"),
    _TurnShape("user"),
)
_TYPICAL_TOOL_CHAT = (
    _TurnShape("system"),
    _TurnShape("user"),
    _TurnShape("assistant", has_reasoning=True, call_has_result=(True, True)),
    _TurnShape("assistant"),
    _TurnShape("user"),
    _TurnShape("assistant", has_reasoning=True, call_has_result=(True,)),
)


class PromptRenderer:
    """Renders conversations with one chat template, rewriting them where it would drop a part.

    `constants` are the template variables that never change, such as `bos_token`.
    """

    def __init__(self, source: str, family: ModelFamily, constants: Mapping[str, Any]) -> None:
        """Compiles the template, and finds by trial renders which rewrites typical chats need."""
        self._template = JinjaTemplate(source, family.template_patches)
        self._family = family
        self._constants = constants
        self._inline_reasoning = family.inline_reasoning and family.reasoning_tags.close in source
        self._preamble_marker = f"a{secrets.token_hex(8)}"
        self._cached_workarounds = lru_cache(256)(self._find_workarounds)

        # Some multimodal templates accept a message's content only as a list of parts.
        self._content_as_parts = False
        if self._probe(_TYPICAL_CHAT, False, ALL_WORKAROUNDS):
            self._content_as_parts = True
            if self._probe(_TYPICAL_CHAT, False, ALL_WORKAROUNDS):
                self._content_as_parts = False

        # Every chat gets the workarounds that a typical chat needs, even while it is still short.
        # Its early turns are then rendered the same way as it grows, and hit the prefix cache.
        self._plain_workarounds = self._minimal_workarounds(_TYPICAL_CHAT, False, NO_WORKAROUNDS)
        required = family.workarounds
        if not _MENTIONS_TOOLS.search(source):
            required |= Workaround.RESULTS_AS_USER
        self._tool_workarounds = self._minimal_workarounds(_TYPICAL_TOOL_CHAT, True, required)

    def render(
        self, turns: Sequence[Turn], tools: Sequence[ToolDefinition], variables: Mapping[str, Any]
    ) -> str:
        """Returns a chat's prompt, or raises `TemplateError` if the template would lose a part."""
        shapes = _remove_loops([_TurnShape.from_turn(turn) for turn in turns])
        workarounds = self._cached_workarounds(shapes, bool(tools))
        if isinstance(workarounds, str):
            raise TemplateError(workarounds)
        try:
            return self._render_with(turns, tools, variables, workarounds)
        except TemplateError:
            if not tools:
                raise
        # Templates that print a schema in their own notation fail on some parts of JSON Schema.
        return self._render_with(turns, tools, variables, workarounds | Workaround.DESCRIBE_TOOLS)

    def _minimal_workarounds(
        self, shapes: Sequence[_TurnShape], has_tools: bool, required: Workaround
    ) -> Workaround:
        """Returns `required` plus the mildest rewrites with which a test chat renders in full.

        If none suffice, it returns only `required`.
        """
        if not self._probe(shapes, has_tools, required):
            return required
        if self._probe(shapes, has_tools, ALL_WORKAROUNDS):
            return required
        candidates = (required | extra for extra in _subsets(~required))
        return next(found for found in candidates if not self._probe(shapes, has_tools, found))

    def _find_workarounds(
        self, shapes: tuple[_TurnShape, ...], has_tools: bool
    ) -> Workaround | str:
        """Returns the rewrites that the template needs for this sequence of roles and tool calls.

        If it would reject or drop a part of such a chat even with all of them, the result is an
        error message.
        """
        uses_tools = has_tools or any(shape.call_has_result for shape in shapes)
        base = self._tool_workarounds if uses_tools else self._plain_workarounds
        candidates = [base | extra for extra in _subsets(_ROLE_ORDER_WORKAROUNDS & ~base)]
        first_problem = ""
        for workarounds in (*candidates, ALL_WORKAROUNDS):
            problem = self._probe(shapes, has_tools, workarounds)
            if not problem:
                return workarounds
            first_problem = first_problem or problem
        return first_problem

    def _probe(self, shapes: Sequence[_TurnShape], has_tools: bool, workarounds: Workaround) -> str:
        """Renders a test chat with these roles and calls, and says what the template got wrong.

        The result is "" if the prompt holds all of the chat.
        """
        probe = _ProbeChat(shapes, has_tools)
        try:
            prompt = self._render_with(probe.turns, probe.tools, {}, workarounds)
        except TemplateError as error:
            return str(error)
        return probe.find_problem(prompt)

    def _render_with(
        self,
        turns: Sequence[Turn],
        tools: Sequence[ToolDefinition],
        variables: Mapping[str, Any],
        workarounds: Workaround,
    ) -> str:
        """Rewrites a chat as `workarounds` says, and runs the chat template on the result."""
        family = self._family
        turns = apply_workarounds(turns, tools, family, workarounds)
        if self._inline_reasoning:
            turns = [self._with_inline_reasoning(turn) for turn in turns]
        preambles = []
        if (
            family.preamble
            and Workaround.MOVE_PREAMBLE in workarounds
            and Workaround.CALLS_AS_TEXT not in workarounds
        ):
            preambles = self._extract_preambles(turns)
        messages = to_template_messages(turns, family, workarounds)
        if self._content_as_parts:
            for message in messages:
                message["content"] = [{"type": "text", "text": message["content"]}]
        context = {"add_generation_prompt": True, **self._constants, **variables}
        context["messages"] = messages
        if tools and Workaround.DESCRIBE_TOOLS not in workarounds:
            context["tools"] = [{"type": "function", "function": dict(tool)} for tool in tools]
        prompt = self._template.render(context)
        return self._insert_preambles(prompt, preambles) if preambles else prompt

    def _with_inline_reasoning(self, turn: Turn) -> Turn:
        if not turn.reasoning:
            return turn
        tags = self._family.reasoning_tags
        return replace(turn, text=f"{tags.open}{turn.reasoning}{tags.close}{turn.text}")

    def _extract_preambles(self, turns: Sequence[Turn]) -> list[str]:
        """Removes and returns the text that an assistant wrote before its tool calls.

        This is for templates that drop or misplace such text. A numbered marker is appended to the
        name of the message's first call, to show where in the rendered prompt the text belongs.
        """
        preambles: list[str] = []
        for turn in turns:
            if turn.text and turn.calls:
                turn.calls[0].name += f"{self._preamble_marker}{len(preambles)}x"
                preambles.append(turn.text)
                turn.text = ""
        return preambles

    def _insert_preambles(self, prompt: str, preambles: list[str]) -> str:
        """Puts the assistant's text back in front of its tool calls, in the rendered prompt.

        `_extract_preambles` took the text out before rendering, and marked each call's name.
        """
        assert self._family.preamble
        markup, anchor = self._family.preamble
        pending = dict(enumerate(preambles))
        pieces = re.split(rf"{self._preamble_marker}(\d+)x", prompt)
        texts = pieces[::2]
        for index, number in enumerate(map(int, pieces[1::2])):
            before, found, after = texts[index].rpartition(anchor)
            # A marker may appear twice, since a tool's result can repeat the name of the call.
            if found and number in pending:
                texts[index] = before + markup.replace("$text", pending.pop(number)) + found + after
        return "".join(texts)


class _ProbeChat:
    """A test chat in which each text is a unique word, to find out what a chat template drops."""

    def __init__(self, shapes: Sequence[_TurnShape], has_tools: bool) -> None:
        self._descriptions: dict[str, str] = {}  # What each word stands for, for error messages.
        self.turns = [self._make_turn(shape) for shape in shapes]
        self.tools: list[ToolDefinition] = []
        if has_tools:
            properties = {"a": {"type": "string", "description": "A"}}
            parameters = {"type": "object", "properties": properties}
            name = self._new_word("the tools")
            self.tools.append({"name": name, "description": "A tool", "parameters": parameters})

    def find_problem(self, prompt: str) -> str:
        """Says which part of the test chat a rendered prompt lacks or misplaces, or returns ""."""
        positions = {word: index for index, word in enumerate(_PROBE_WORD.findall(prompt))}
        for word, description in self._descriptions.items():
            if word not in positions:
                return f"it would leave out {description}"
        for turn in self.turns:
            if turn.text and turn.calls:
                first_argument = turn.calls[0].arguments["a"]
                if positions[turn.text] > positions[first_argument]:
                    return "it would put the assistant's text after its calls"
        return ""

    def _make_turn(self, shape: _TurnShape) -> Turn:
        turn = Turn(shape.role)
        if shape.has_reasoning:
            turn.reasoning = "Hm."  # This is not a word to look for: templates may drop reasoning.
        if shape.has_text:
            turn.text = self._new_word(f"the text of a message from the {shape.role}")
        for has_result in shape.call_has_result:
            name = self._new_word("a past call")
            call = PastToolCall("", name, {"a": self._new_word("a past call's arguments")})
            if has_result:
                call.result = self._new_word("a tool's result")
            turn.calls.append(call)
        return turn

    def _new_word(self, description: str) -> str:
        word = f"qz{len(self._descriptions)}zq"
        self._descriptions[word] = description
        return word


def _subsets(workarounds: Workaround) -> Iterator[Workaround]:
    """Yields every combination of the given chat rewrites, those that change the least first."""
    for bits in range(workarounds.value + 1):
        if not bits & ~workarounds.value:
            yield Workaround(bits)


def _remove_loops(shapes: Sequence[_TurnShape]) -> tuple[_TurnShape, ...]:
    """Shortens a long chat's outline, so that testing a chat template on it is fast.

    The outline gives each message's role and which parts it has. Stretches that only repeat an
    earlier pattern are dropped, but every distinct sequence of three consecutive messages is kept.
    """
    kept: list[_TurnShape] = []
    seen: set[tuple[_TurnShape, ...]] = set()
    needed = 0  # This many of the kept turns lead up to a new sequence, so they must stay.
    for shape in shapes:
        kept.append(shape)
        last_three = tuple(kept[-3:])
        if last_three not in seen:
            seen.add(last_three)
            needed = len(kept)
            continue
        for end in range(needed, len(kept)):
            if tuple(kept[end - 3 : end]) == last_three:
                del kept[end:]
                break
    return tuple(kept)
