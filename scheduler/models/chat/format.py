"""One model's chat format: its templates, its family and its special tokens together."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from scheduler.errors import RequestError
from scheduler.models.chat.easing import for_notation
from scheduler.models.chat.families import PLAIN, UNKNOWN, recognise
from scheduler.models.chat.family import EFFORTS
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
    ) -> Written:
        """`effort` is "none" or one of `EFFORTS`. `variables` go to the template, and prevail."""
        if not self._writers:
            raise RequestError(self.fault, "messages")
        if (levels := self.family.schema_levels) is not None:
            tools = [t | {"parameters": for_notation(t["parameters"], levels)} for t in tools]
        turns = self._guard(turns_of(messages, self.family.thought))
        writer = self._writers[bool(tools) or any(turn.calls for turn in turns)]
        variables = self._thinking(effort) | self._guard(variables or {})
        try:
            text = writer.write(turns, self._guard(tools), variables)
            ending = writer.write([Turn("user", self._gap)], (), variables).rpartition(self._gap)[2]
        except TemplateError as error:
            cause = str(error).replace(self._gap, "").rstrip(".")
            message = f"The model's chat template refused these messages: {cause}."
            raise RequestError(message, "messages") from None
        tail = os.path.commonprefix([text[: -len(ending) - 1 : -1], ending[::-1]])[::-1]  # noqa: RUF071
        return Written(text.split(self._gap), self._stage(text[-200:].rstrip()), tail)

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

    def reader(self, tools: Mapping[str, Schema], stage: Stage) -> Reader:
        return Reader(self.family, self.marks, tools, stage, self._spaced)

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
