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
from scheduler.models.chat.family_spec import REASONING_EFFORTS, THINK_TAGS, Delimiters
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.json_schema.simplify import simplify_for_template
from scheduler.models.chat.known_families import PLAIN, UNKNOWN, detect_family
from scheduler.models.chat.parse.output_parser import AnswerStage, OutputParser
from scheduler.models.chat.render.jinja_template import TemplateError
from scheduler.models.chat.render.normalize_messages import Message, Turn, normalize_messages
from scheduler.models.chat.render.prompt_renderer import PromptRenderer
from scheduler.models.chat.render.template_workarounds import ToolDefinition
from scheduler.models.chat.special_tokens import SpecialToken, SpecialTokens, trie_regex

_LIKE_A_CONTROL = re.compile(r"<\||\|>|｜")
_LIKE_MARKUP = re.compile(r"[<\[\]]")


@dataclass(frozen=True)
class SpecialVocabulary:
    """The tokens that a tokenizer finds by their spelling."""

    control_tokens: Mapping[str, int] = field(default_factory=dict)
    user_defined_tokens: Mapping[str, int] = field(
        default_factory=dict
    )  # markup, or just common strings
    bos_token: str = ""
    eos_token: str = ""
    stop_token_ids: Sequence[int] = ()  # any of these ends an answer, and is no part of it
    adds_space_prefix: bool = (
        False  # SentencePiece's space stands before each text, and is no part of it
    )


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt. No token may reach from one span into the next."""

    spans: list[str]
    stage: AnswerStage
    generation_prompt: str = ""  # what follows the last message, and opens the answer


class PromptEnding(Enum):
    """Of a prompt."""

    NEW_ANSWER = auto()  # a new answer
    CONTINUE_FINAL_MESSAGE = auto()  # the last message, which is the assistant's
    NO_GENERATION_PROMPT = auto()  # with the last message


@dataclass(frozen=True)
class _Begun:
    thought: str
    text: str
    thinking: bool  # it breaks off within its thought


def _begun(turn: Turn, thought: Delimiters) -> _Begun:
    for opener in (thought.open.strip(), THINK_TAGS.open.strip()):
        if turn.text.lstrip().startswith(opener):
            return _Begun(turn.text.lstrip().removeprefix(opener), "", True)
    return _Begun(turn.reasoning, turn.text, bool(turn.reasoning) and not turn.text)


class ChatFormat:
    def __init__(
        self, source: str, vocabulary: SpecialVocabulary, tool_source: str | None = None
    ) -> None:
        both = source + (tool_source or "")
        self.family = family = detect_family(both)
        specials = _specials(vocabulary, both, repr(family).replace("\\'", "'"))
        self.special_tokens = SpecialTokens(
            [s for s in specials if s.token not in vocabulary.stop_token_ids]
        )
        self.control_tokens = SpecialTokens(
            [s for s in self.special_tokens.by_placeholder.values() if not s.visible]
        )
        closer = family.reasoning_tags.close.strip()
        self.supports_reasoning = (
            family.always_reasons
            or closer in both
            or self.special_tokens.to_placeholders(closer) != closer
        )
        # A template may cut a message at the end of a thought, even where that is no token.
        guarded = [special.spelling for special in specials] + [closer] * (closer in both)
        self._spelling = re.compile(f"(?={trie_regex(guarded)}).", re.DOTALL)
        signs = (calls.opener or calls.head.partition("$")[0] for calls in family.call_syntaxes)
        self.tool_call_markers = tuple(
            self.special_tokens.to_placeholders(sign.strip()) for sign in signs if sign.strip()
        )
        self._spaced = vocabulary.adds_space_prefix
        self._gap = f"g{secrets.token_hex(8)}"
        self._writers: dict[bool, PromptRenderer] = {}
        self._efforts = family.efforts
        self.template_error = ""  # why no chat can be served
        constants = {"bos_token": vocabulary.bos_token, "eos_token": vocabulary.eos_token}
        try:
            writer = PromptRenderer(source, family, constants)
            tool_writer = PromptRenderer(tool_source, family, constants) if tool_source else writer
            self._writers = {False: writer, True: tool_writer}
            writer.render([Turn("user", "Hello")], (), {})
        except TemplateError as error:
            self.template_error = (
                f"The chat template cannot write a chat: {str(error).rstrip('.')}. "
                "Give another with --chat-template."
            )
        if family.effort_variable in both and not self.template_error:
            self._efforts = tuple(filter(self._takes, family.efforts))

    @property
    def warning(self) -> str:
        if self.family is UNKNOWN and not self.template_error:
            return "This chat format is not a known one, so tool calls may not be read."
        return ""

    @property
    def description(self) -> str:
        """One line, for an operator."""
        if self.family is PLAIN:
            return "plain chat: tools are described to the model, and calls may not be read"
        return self.warning or self.family.name

    def _takes(self, effort: str) -> bool:
        try:
            self._writers[False].render(
                [Turn("user", "Hello")], (), {self.family.effort_variable: effort}
            )
        except TemplateError:
            return False
        return True

    def _thinking(self, effort: str | None) -> dict[str, Any]:
        """An effort that the model lacks becomes the nearest that it has."""
        family = self.family
        on = effort != "none"
        variables: dict[str, Any] = {"enable_thinking": on}
        if effort and family.reasoning_switch:
            variables[family.reasoning_switch[0]] = family.reasoning_switch[2 if on else 1]
        if effort and self._efforts and (on or family.always_reasons):
            wanted = REASONING_EFFORTS.index(effort) if on else 0
            variables[family.effort_variable] = min(
                reversed(self._efforts),
                key=lambda level: abs(REASONING_EFFORTS.index(level) - wanted),
            )
        return variables

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolDefinition] = (),
        variables: Mapping[str, Any] | None = None,
        effort: str | None = None,
        ending: PromptEnding = PromptEnding.NEW_ANSWER,
    ) -> RenderedPrompt:
        """`effort` is "none" or one of `EFFORTS`. `variables` go to the template, and prevail."""
        if not self._writers:
            raise RequestError(self.template_error, "messages")
        if (levels := self.family.schema_depth) is not None:
            tools = [
                t | {"parameters": simplify_for_template(t["parameters"], levels)} for t in tools
            ]
        turns = normalize_messages(messages, self.family.reasoning_tags)
        begun = None
        if ending is PromptEnding.CONTINUE_FINAL_MESSAGE:
            begun = self._guard(_begun(turns.pop(), self.family.reasoning_tags))
            effort = effort if begun.thought or begun.thinking else "none"
        turns = self._guard(turns or [Turn("user")])
        writer = self._writers[bool(tools) or any(turn.calls for turn in turns)]
        variables = self._thinking(effort) | self._guard(variables or {})
        variables["add_generation_prompt"] = ending is not PromptEnding.NO_GENERATION_PROMPT
        try:
            text = writer.render(turns, self._guard(tools), variables)
            last = writer.render([Turn("user", self._gap)], (), variables).rpartition(self._gap)[2]
            stage = self._stage(text[-200:].rstrip())
            more = ""
            if begun is not None:
                more, stage = self._opening(begun, stage, self._lead(writer, variables, last))
        except TemplateError as error:
            cause = str(error).replace(self._gap, "").rstrip(".")
            message = f"The model's chat template refused these messages: {cause}."
            raise RequestError(message, "messages") from None
        tail = os.path.commonprefix([text[: -len(last) - 1 : -1], last[::-1]])[::-1]  # noqa: RUF071
        return RenderedPrompt(
            (text + more).split(self._gap), stage, tail + more.replace(self._gap, "")
        )

    def _lead(self, writer: PromptRenderer, variables: Mapping[str, Any], opening: str) -> str:
        """The space that the template puts between what opens an answer and its text."""
        turns = [Turn("user", self._gap), Turn("assistant", self._gap), Turn("user", "Hello")]
        between = writer.render(turns, (), variables).split(self._gap)[-2]
        lead = between.removeprefix(opening)
        return lead if lead.isspace() else ""

    def _opening(self, begun: _Begun, stage: AnswerStage, lead: str) -> tuple[str, AnswerStage]:
        """An answer's start as the model would have written it, and where that leaves off."""
        (opener, closer), answer = self.family.reasoning_tags, self.family.answer_tags
        text = lead * (stage is AnswerStage.START)
        if (begun.thought or begun.thinking) and stage in (
            AnswerStage.START,
            AnswerStage.IN_REASONING,
        ):
            text += opener * (stage is AnswerStage.START) + begun.thought
            stage = AnswerStage.IN_REASONING
        if stage is AnswerStage.IN_REASONING:
            if begun.thinking:
                return text, stage
            text += closer + "\n\n" * (closer == THINK_TAGS.close)
        if answer and stage is not AnswerStage.IN_ANSWER_TAGS:
            text += answer.open
        unthought = begun.thought * begun.thinking  # where the template lets it open no thought
        return text + unthought + begun.text, AnswerStage.IN_TEXT

    def split_special_spellings(self, text: str) -> list[str]:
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

    def _stage(self, ending: str) -> AnswerStage:
        family = self.family
        if family.has_channels:
            return AnswerStage.START
        if ending.endswith(family.reasoning_tags.open.strip()):
            return AnswerStage.IN_REASONING
        if family.answer_tags and ending.endswith(family.answer_tags.open):
            return AnswerStage.IN_ANSWER_TAGS
        return (
            AnswerStage.AFTER_REASONING
            if ending.endswith(family.reasoning_tags.close)
            else AnswerStage.START
        )

    def output_parser(
        self, tools: Mapping[str, Schema], stage: AnswerStage, spells_controls: bool = False
    ) -> OutputParser:
        return OutputParser(
            self.family, self.special_tokens, tools, stage, self._spaced, spells_controls
        )

    def tool_call_start_tokens(self) -> list[int]:
        """Those that begin a call, and nothing else."""
        openers = (
            self.special_tokens.split(self.special_tokens.to_placeholders(c.opener))
            for c in self.family.call_syntaxes
        )
        others = self.special_tokens.split(
            self.special_tokens.to_placeholders("".join(self.family.reasoning_tags))
        )
        firsts = [next((run for run in runs if isinstance(run, int)), None) for runs in openers]
        return [token for token in firsts if token is not None and token not in others]


def _specials(vocabulary: SpecialVocabulary, template: str, family: str) -> list[SpecialToken]:
    """Those that the format uses come first, since only so many get a mark."""
    specials = [
        SpecialToken(token, spelling, visible=True)
        for spelling, token in vocabulary.user_defined_tokens.items()
        if len(spelling) > 2
        and (
            _LIKE_A_CONTROL.search(spelling)
            or (_LIKE_MARKUP.search(spelling) and (spelling in template or spelling in family))
        )
    ]
    # Some converters make controls of tags that clients look for when they parse calls themselves.
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    specials += [
        SpecialToken(token, text, text in tags) for text, token in vocabulary.control_tokens.items()
    ]
    return sorted(specials, key=lambda s: (s.spelling not in family, s.spelling not in template))
