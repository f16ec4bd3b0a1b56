"""Writes a conversation through one template, and makes sure that all of it gets through.

What a template needs is found by trying it. It is given a skeleton of the conversation, with a
unique word for each text, under more and more remedies, until every word comes out.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from scheduler.models.chat.family_spec import ModelFamily, Workaround
from scheduler.models.chat.render.jinja_template import JinjaTemplate, TemplateError
from scheduler.models.chat.render.normalize_messages import PastToolCall, Turn
from scheduler.models.chat.render.template_workarounds import (
    ToolDefinition,
    apply_workarounds,
    to_template_messages,
)

_WORD = re.compile(r"qz\d+zq")
_FOR_ODD_CHATS = Workaround.MERGE_SYSTEM | Workaround.ALTERNATE_ROLES | Workaround.SYSTEM_AS_USER


class TurnShape(NamedTuple):
    """Of a turn."""

    role: str
    text: bool = True
    thought: bool = False
    results: tuple[bool, ...] = ()  # whether each call has one


_SYSTEM = TurnShape("system")
_USER = TurnShape("user")
_ASSISTANT = TurnShape("assistant")
_PLAIN_CHAT = (_SYSTEM, _USER, _ASSISTANT, _USER)
_TOOL_CHAT = (
    *(_SYSTEM, _USER, TurnShape("assistant", True, True, (True, True)), _ASSISTANT),
    *(_USER, TurnShape("assistant", True, True, (True,))),
)


def _subsets(remedies: Workaround) -> Iterator[Workaround]:
    """The mildest first."""
    return (Workaround(bits) for bits in range(remedies.value + 1) if not bits & ~remedies.value)


def _without_repeats(shapes: Sequence[TurnShape]) -> tuple[TurnShape, ...]:
    """Leaves out each loop that shows no new run of three turns, so a long chat is tried short."""
    kept: list[TurnShape] = []
    seen: set[tuple[TurnShape, ...]] = set()
    fixed = 0
    for shape in shapes:
        kept.append(shape)
        if (run := tuple(kept[-3:])) not in seen:
            seen.add(run)
            fixed = len(kept)
        elif ends := [n for n in range(fixed, len(kept)) if tuple(kept[n - 3 : n]) == run]:
            del kept[ends[0] :]
    return tuple(kept)


class PromptRenderer:
    def __init__(self, source: str, family: ModelFamily, constants: Mapping[str, Any]) -> None:
        self._template = JinjaTemplate(source, family.template_patches)
        self._family = family
        self._constants = constants
        self._inline_thoughts = family.inline_reasoning and family.reasoning_tags.close in source
        self._tag = f"a{secrets.token_hex(8)}"
        self._choose = lru_cache(256)(self._search)
        self._in_parts = False  # some templates for images take text only as a list of parts
        if self._loss(_PLAIN_CHAT, False, ~Workaround(0)):
            self._in_parts = True
            self._in_parts = not self._loss(_PLAIN_CHAT, False, ~Workaround(0))
        # Learned once, so that a chat is written the same way from one turn to the next.
        self.base_workarounds = {False: self._learn(_PLAIN_CHAT, False, Workaround(0))}
        knows_tools = re.search(r"""\btools\b|['"]tool['"]""", source)
        least = family.workarounds | (Workaround(0) if knows_tools else Workaround.RESULTS_AS_USER)
        self.base_workarounds[True] = self._learn(_TOOL_CHAT, True, least)

    def render(
        self, turns: Sequence[Turn], tools: Sequence[ToolDefinition], variables: Mapping[str, Any]
    ) -> str:
        shapes = tuple(
            TurnShape(
                t.role,
                bool(t.text),
                bool(t.reasoning),
                tuple(c.result is not None for c in t.calls),
            )
            for t in turns
        )
        remedies = self._choose(_without_repeats(shapes), bool(tools))
        if isinstance(remedies, str):
            raise TemplateError(remedies)
        try:
            return self._render(turns, tools, variables, remedies)
        except TemplateError:
            if not tools:
                raise
        # Those that print a schema in a notation of their own fail on parts of JSON Schema.
        return self._render(turns, tools, variables, remedies | Workaround.DESCRIBE_TOOLS)

    def _learn(self, shapes: Sequence[TurnShape], tools: bool, least: Workaround) -> Workaround:
        if self._loss(shapes, tools, least) and self._loss(shapes, tools, ~Workaround(0)):
            return least
        choices = (least | more for more in _subsets(~least))
        return next(choice for choice in choices if not self._loss(shapes, tools, choice))

    def _search(self, shapes: tuple[TurnShape, ...], tools: bool) -> Workaround | str:
        """The remedies for a chat of this shape, or why none will do."""
        habits = self.base_workarounds[tools or any(shape.results for shape in shapes)]
        losses = []
        for remedies in (
            *(habits | more for more in _subsets(_FOR_ODD_CHATS & ~habits)),
            ~Workaround(0),
        ):
            losses.append(self._loss(shapes, tools, remedies))
            if not losses[-1]:
                return remedies
        return losses[0]

    def _loss(self, shapes: Sequence[TurnShape], tools: bool, remedies: Workaround) -> str:
        """What goes wrong with a chat of this shape, if anything."""
        meanings: dict[str, str] = {}

        def word(meaning: str) -> str:
            meanings[new := f"qz{len(meanings)}zq"] = meaning
            return new

        turns = []
        for shape in shapes:
            turn = Turn(shape.role, reasoning="Hm." * shape.thought)
            turn.text = word(f"the text of a message from the {shape.role}") if shape.text else ""
            for answered in shape.results:
                call = PastToolCall("", word("a past call"), {"a": word("a past call's arguments")})
                call.result = word("a tool's result") if answered else None
                turn.calls.append(call)
            turns.append(turn)
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}}
        offered = [
            {"name": word("the tools"), "description": "A tool", "parameters": parameters}
            for _ in range(tools)
        ]
        try:
            found = _WORD.findall(self._render(turns, offered, {}, remedies))
        except TemplateError as error:
            return str(error)
        places = {word: place for place, word in enumerate(found)}
        if lost := [meaning for word, meaning in meanings.items() if word not in places]:
            return f"it would leave out {lost[0]}"
        for turn in turns:
            if (
                turn.text
                and turn.calls
                and places[turn.text] > places[turn.calls[0].arguments["a"]]
            ):
                return "it would put the assistant's text after its calls"
        return ""

    def _render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[ToolDefinition],
        variables: Mapping[str, Any],
        remedies: Workaround,
    ) -> str:
        family = self._family
        turns = apply_workarounds(turns, tools, family, remedies)
        if self._inline_thoughts:
            opener, closer = family.reasoning_tags
            turns = [
                replace(t, text=f"{opener}{t.reasoning}{closer}{t.text}") if t.reasoning else t
                for t in turns
            ]
        asides: list[str] = []
        if (
            family.preamble
            and Workaround.MOVE_PREAMBLE in remedies
            and Workaround.CALLS_AS_TEXT not in remedies
        ):
            for turn in turns:
                if turn.text and turn.calls:
                    turn.calls[0].name += f"{self._tag}{len(asides)}x"
                    asides.append(turn.text)
                    turn.text = ""
        given = {"messages": to_template_messages(turns, family, remedies)}
        for message in given["messages"] if self._in_parts else ():
            message["content"] = [{"type": "text", "text": message["content"]}]
        if tools and Workaround.DESCRIBE_TOOLS not in remedies:
            given["tools"] = [{"type": "function", "function": dict(tool)} for tool in tools]
        text = self._template.render(
            {"add_generation_prompt": True, **self._constants, **variables, **given}
        )
        return self._with_asides(text, asides) if asides else text

    def _with_asides(self, text: str, asides: list[str]) -> str:
        """Each goes before the call whose name was tagged for it."""
        assert self._family.preamble
        form, anchor = self._family.preamble
        pieces = re.split(rf"{self._tag}(\d+)x", text)
        for at in range(1, len(pieces), 2):
            number = int(pieces[at])
            before, found, after = pieces[at - 1].rpartition(anchor)
            if found and asides[number]:  # a result may repeat the name
                pieces[at - 1] = before + form.replace("$text", asides[number]) + found + after
                asides[number] = ""
        return "".join(pieces[::2])
