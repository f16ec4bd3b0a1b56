"""One model's chat format: its templates, its family and its special tokens together."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum, auto
from typing import Any

from scheduler.errors import RequestError
from scheduler.models.chat.easing import for_notation
from scheduler.models.chat.families import PLAIN, UNKNOWN, recognise
from scheduler.models.chat.family import EFFORTS, THINK, Pair
from scheduler.models.chat.history import Message, Turn, turns_of
from scheduler.models.chat.marks import Marks, Special, any_of
from scheduler.models.chat.reader import Reader, Stage
from scheduler.models.chat.remedies import Offered
from scheduler.models.chat.schemas import Schema
from scheduler.models.chat.template import TemplateError
from scheduler.models.chat.writer import Writer

_LIKE_A_CONTROL = re.compile(r"<\||\|>|｜")
_LIKE_MARKUP = re.compile(r"[<\[\]]")


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that a tokenizer finds by their spelling."""

    controls: Mapping[str, int] = field(default_factory=dict)
    defined: Mapping[str, int] = field(default_factory=dict)  # markup, or just common strings
    start: str = ""
    end: str = ""
    ends: Sequence[int] = ()  # any of these ends an answer, and is no part of it
    spaced: bool = False  # SentencePiece's space stands before each text, and is no part of it


@dataclass(frozen=True)
class Written:
    """A prompt. No token may reach from one span into the next."""

    spans: list[str]
    stage: Stage
    tail: str = ""  # what follows the last message, and opens the answer


class Ending(Enum):
    """Of a prompt."""

    OPENS = auto()  # a new answer
    CONTINUES = auto()  # the last message, which is the assistant's
    CLOSES = auto()  # with the last message


@dataclass(frozen=True)
class _Begun:
    thought: str
    text: str
    thinking: bool  # it breaks off within its thought


def _begun(turn: Turn, thought: Pair) -> _Begun:
    for opener in (thought.open.strip(), THINK.open.strip()):
        if turn.text.lstrip().startswith(opener):
            return _Begun(turn.text.lstrip().removeprefix(opener), "", True)
    return _Begun(turn.thought, turn.text, bool(turn.thought) and not turn.text)


class ChatFormat:
    def __init__(self, source: str, vocabulary: Vocabulary, tool_source: str | None = None) -> None:
        both = source + (tool_source or "")
        self.family = family = recognise(both)
        specials = _specials(vocabulary, both, repr(family).replace("\\'", "'"))
        self.marks = Marks([s for s in specials if s.token not in vocabulary.ends])
        self.controls = Marks([s for s in self.marks.specials.values() if not s.shown])
        closer = family.thought.close.strip()
        self.thinks = family.thinks or closer in both or self.marks.mark(closer) != closer
        # A template may cut a message at the end of a thought, even where that is no token.
        guarded = [special.spelling for special in specials] + [closer] * (closer in both)
        self._spelling = re.compile(f"(?={any_of(guarded)}).", re.DOTALL)
        signs = (calls.opener or calls.head.partition("$")[0] for calls in family.calls)
        self.call_signs = tuple(self.marks.mark(sign.strip()) for sign in signs if sign.strip())
        self._spaced = vocabulary.spaced
        self._gap = f"g{secrets.token_hex(8)}"
        self._writers: dict[bool, Writer] = {}
        self._efforts = family.efforts
        self.fault = ""  # why no chat can be served
        constants = {"bos_token": vocabulary.start, "eos_token": vocabulary.end}
        try:
            writer = Writer(source, family, constants)
            tool_writer = Writer(tool_source, family, constants) if tool_source else writer
            self._writers = {False: writer, True: tool_writer}
            writer.write([Turn("user", "Hello")], (), {})
        except TemplateError as error:
            self.fault = (
                f"The chat template cannot write a chat: {str(error).rstrip('.')}. "
                "Give another with --chat-template."
            )
        if family.effort in both and not self.fault:
            self._efforts = tuple(filter(self._takes, family.efforts))

    @property
    def notice(self) -> str:
        if self.family is UNKNOWN and not self.fault:
            return "This chat format is not a known one, so tool calls may not be read."
        return ""

    @property
    def account(self) -> str:
        """One line, for an operator."""
        if self.family is PLAIN:
            return "plain chat: tools are described to the model, and calls may not be read"
        return self.notice or self.family.name

    def _takes(self, effort: str) -> bool:
        try:
            self._writers[False].write([Turn("user", "Hello")], (), {self.family.effort: effort})
        except TemplateError:
            return False
        return True

    def _thinking(self, effort: str | None) -> dict[str, Any]:
        """An effort that the model lacks becomes the nearest that it has."""
        family, on = self.family, effort != "none"
        variables: dict[str, Any] = {"enable_thinking": on}
        if effort and family.switch:
            variables[family.switch[0]] = family.switch[2 if on else 1]
        if effort and self._efforts and (on or family.thinks):
            wanted = EFFORTS.index(effort) if on else 0
            variables[family.effort] = min(
                reversed(self._efforts), key=lambda level: abs(EFFORTS.index(level) - wanted)
            )
        return variables

    def write(
        self,
        messages: Sequence[Message],
        tools: Sequence[Offered] = (),
        variables: Mapping[str, Any] | None = None,
        effort: str | None = None,
        ending: Ending = Ending.OPENS,
    ) -> Written:
        """`effort` is "none" or one of `EFFORTS`. `variables` go to the template, and prevail."""
        if not self._writers:
            raise RequestError(self.fault, "messages")
        if (levels := self.family.schema_levels) is not None:
            tools = [t | {"parameters": for_notation(t["parameters"], levels)} for t in tools]
        turns, begun = turns_of(messages, self.family.thought), None
        if ending is Ending.CONTINUES:
            begun = self._guard(_begun(turns.pop(), self.family.thought))
            effort = effort if begun.thought or begun.thinking else "none"
        turns = self._guard(turns or [Turn("user")])
        writer = self._writers[bool(tools) or any(turn.calls for turn in turns)]
        variables = self._thinking(effort) | self._guard(variables or {})
        variables["add_generation_prompt"] = ending is not Ending.CLOSES
        try:
            text = writer.write(turns, self._guard(tools), variables)
            last = writer.write([Turn("user", self._gap)], (), variables).rpartition(self._gap)[2]
            stage, more = self._stage(text[-200:].rstrip()), ""
            if begun is not None:
                more, stage = self._opening(begun, stage, self._lead(writer, variables, last))
        except TemplateError as error:
            cause = str(error).replace(self._gap, "").rstrip(".")
            message = f"The model's chat template refused these messages: {cause}."
            raise RequestError(message, "messages") from None
        tail = os.path.commonprefix([text[: -len(last) - 1 : -1], last[::-1]])[::-1]  # noqa: RUF071
        return Written((text + more).split(self._gap), stage, tail + more.replace(self._gap, ""))

    def _lead(self, writer: Writer, variables: Mapping[str, Any], opening: str) -> str:
        """The space that the template puts between what opens an answer and its text."""
        turns = [Turn("user", self._gap), Turn("assistant", self._gap), Turn("user", "Hello")]
        between = writer.write(turns, (), variables).split(self._gap)[-2]
        lead = between.removeprefix(opening)
        return lead if lead.isspace() else ""

    def _opening(self, begun: _Begun, stage: Stage, lead: str) -> tuple[str, Stage]:
        """An answer's start as the model would have written it, and where that leaves off."""
        (opener, closer), answer = self.family.thought, self.family.answer
        text = lead * (stage is Stage.OPEN)
        if (begun.thought or begun.thinking) and stage in (Stage.OPEN, Stage.THINKING):
            text += opener * (stage is Stage.OPEN) + begun.thought
            stage = Stage.THINKING
        if stage is Stage.THINKING:
            if begun.thinking:
                return text, stage
            text += closer + "\n\n" * (closer == THINK.close)
        if answer and stage is not Stage.ANSWERING:
            text += answer.open
        unthought = begun.thought * begun.thinking  # where the template lets it open no thought
        return text + unthought + begun.text, Stage.CONTINUING

    def as_text(self, text: str) -> list[str]:
        """Spans in which nothing spells a special token."""
        spans: list[str] = self._guard(text).split(self._gap)
        return spans

    def _guard(self, value: Any) -> Any:
        """A copy, with a gap after the first character of whatever spells a special token."""
        if isinstance(value, str):
            return self._spelling.sub(rf"\g<0>{self._gap}", value)
        if isinstance(value, Mapping):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{k: self._guard(v) for k, v in vars(value).items()})
        return [self._guard(item) for item in value] if isinstance(value, list | tuple) else value

    def _stage(self, ending: str) -> Stage:
        family = self.family
        if family.channels:
            return Stage.OPEN
        if ending.endswith(family.thought.open.strip()):
            return Stage.THINKING
        if family.answer and ending.endswith(family.answer.open):
            return Stage.ANSWERING
        return Stage.THOUGHT if ending.endswith(family.thought.close) else Stage.OPEN

    def reader(
        self, tools: Mapping[str, Schema], stage: Stage, spells_controls: bool = False
    ) -> Reader:
        return Reader(self.family, self.marks, tools, stage, self._spaced, spells_controls)

    def call_tokens(self) -> list[int]:
        """Those that begin a call, and nothing else."""
        openers = (self.marks.split(self.marks.mark(c.opener)) for c in self.family.calls)
        others = self.marks.split(self.marks.mark("".join(self.family.thought)))
        firsts = [next((run for run in runs if isinstance(run, int)), None) for runs in openers]
        return [token for token in firsts if token is not None and token not in others]


def _specials(vocabulary: Vocabulary, template: str, family: str) -> list[Special]:
    """Those that the format uses come first, since only so many get a mark."""
    specials = [
        Special(token, spelling, shown=True)
        for spelling, token in vocabulary.defined.items()
        if len(spelling) > 2
        and (
            _LIKE_A_CONTROL.search(spelling)
            or (_LIKE_MARKUP.search(spelling) and (spelling in template or spelling in family))
        )
    ]
    # Some converters make controls of tags that clients look for when they parse calls themselves.
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    specials += [Special(token, text, text in tags) for text, token in vocabulary.controls.items()]
    return sorted(specials, key=lambda s: (s.spelling not in family, s.spelling not in template))
