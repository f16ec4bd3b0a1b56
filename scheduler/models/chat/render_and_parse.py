"""`ChatFormat`, which renders one model's chat prompts and creates the parsers for its output.

A client's text must never be tokenized as a special token, or a user could forge the end of a
turn. So before the chat template runs, a random break marker is inserted into anything in that text
that spells a special token. The rendered prompt is then split at those markers into spans, and the
tokenizer encodes each span separately.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum, auto
from typing import Any

from scheduler.errors import RequestError
from scheduler.models.chat.family_spec import (
    REASONING_EFFORTS,
    THINK_TAGS,
    Delimiters,
    ModelFamily,
)
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.json_schema.simplify import simplify_for_template
from scheduler.models.chat.known_families import PLAIN, UNKNOWN, detect_family
from scheduler.models.chat.parse.output_parser import AnswerStage, OutputParser
from scheduler.models.chat.render.jinja_template import TemplateError
from scheduler.models.chat.render.normalize_messages import Message, Turn, normalize_messages
from scheduler.models.chat.render.prompt_renderer import PromptRenderer
from scheduler.models.chat.render.template_workarounds import ToolDefinition
from scheduler.models.chat.special_token_placeholders import SpecialToken, SpecialTokens, trie_regex

_LOOKS_LIKE_CONTROL_TOKEN = re.compile(r"<\||\|>|｜")
_LOOKS_LIKE_MARKUP = re.compile(r"[<\[\]]")
# Some GGUF converters make these control tokens. They stay visible, because clients that parse
# tool calls themselves look for them.
_VISIBLE_CONTROL_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# This much of a prompt's end is enough to hold any family's reasoning or answer tag.
_PROMPT_END_CHARS = 200


@dataclass(frozen=True)
class SpecialVocabulary:
    """What a chat format needs to know about a tokenizer: its special tokens, by spelling."""

    control_tokens: Mapping[str, int] = field(default_factory=dict)
    # Some of llama.cpp's user-defined tokens are markup, and others are just common strings.
    user_defined_tokens: Mapping[str, int] = field(default_factory=dict)
    bos_token: str = ""
    eos_token: str = ""
    stop_token_ids: Sequence[int] = ()  # Each of these ends an answer, and is not part of it.
    adds_space_prefix: bool = False  # SentencePiece puts a space before each text.


@dataclass(frozen=True)
class RenderedPrompt:
    """The text that a chat template produced, split into pieces that are tokenized separately."""

    spans: list[str]  # The prompt, in pieces. No token may reach from one piece into the next.
    stage: AnswerStage  # Where in its answer the model will start.
    generation_prompt: str = ""  # The end of the prompt, which follows the last message.


class PromptEnding(Enum):
    """How a chat prompt ends, like vLLM's `add_generation_prompt` and `continue_final_message`."""

    NEW_ANSWER = auto()  # The prompt opens a new assistant turn.
    CONTINUE_FINAL_MESSAGE = auto()  # The prompt leaves the assistant's last message open.
    NO_GENERATION_PROMPT = auto()  # The prompt stops after the last message.


@dataclass(frozen=True)
class _PartialAnswer:
    """The start of an answer, which a client has sent for the model to continue."""

    reasoning: str
    text: str
    ends_in_reasoning: bool

    @classmethod
    def from_turn(cls, turn: Turn, reasoning_tags: Delimiters) -> _PartialAnswer:
        text = turn.text.lstrip()
        for opener in (reasoning_tags.open.strip(), THINK_TAGS.open):
            if text.startswith(opener):
                return cls(text.removeprefix(opener), "", ends_in_reasoning=True)
        only_reasoning = bool(turn.reasoning) and not turn.text
        return cls(turn.reasoning, turn.text, ends_in_reasoning=only_reasoning)

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning) or self.ends_in_reasoning


class ChatFormat:
    """Renders one model's chat prompts, and knows its syntax for reasoning and tool calls.

    `source` is the Jinja chat template. Some models have a second template, `tool_source`, for
    chats with tools. A template that does not work raises nothing here, since the model can still
    serve raw completions: `template_error` then gives the cause.
    """

    def __init__(
        self, source: str, vocabulary: SpecialVocabulary, tool_source: str | None = None
    ) -> None:
        all_source = source + (tool_source or "")
        family = detect_family(all_source)
        self.family = family

        specials = _find_special_tokens(vocabulary, all_source, family)
        self.special_tokens = SpecialTokens(
            [special for special in specials if special.token not in vocabulary.stop_token_ids]
        )
        # These are the special tokens that clients never see.
        self.control_tokens = SpecialTokens(
            [token for token in self.special_tokens.by_placeholder.values() if not token.visible]
        )
        self.tool_call_markers = self._find_tool_call_markers()

        reasoning_end = family.reasoning_tags.close.strip()
        has_reasoning_token = self.special_tokens.to_placeholders(reasoning_end) != reasoning_end
        self.supports_reasoning = (
            family.always_reasons or reasoning_end in all_source or has_reasoning_token
        )

        spellings = [special.spelling for special in specials]
        if reasoning_end in all_source:
            # A template may cut a message at this tag, even if the tag is not a special token.
            spellings.append(reasoning_end)
        self._start_of_spelling = re.compile(f"(?={trie_regex(spellings)}).", re.DOTALL)
        self._break_marker = f"g{secrets.token_hex(8)}"
        self._adds_space_prefix = vocabulary.adds_space_prefix

        self.template_error = ""
        self._renderer: PromptRenderer | None = None
        self._tool_renderer: PromptRenderer | None = None
        self._efforts = family.efforts
        constants = {"bos_token": vocabulary.bos_token, "eos_token": vocabulary.eos_token}
        try:
            renderer = PromptRenderer(source, family, constants)
            if tool_source:
                self._tool_renderer = PromptRenderer(tool_source, family, constants)
            self._renderer = renderer
            renderer.render([Turn("user", "Hello")], (), {})
        except TemplateError as error:
            self.template_error = (
                f"The chat template cannot write a chat: {str(error).rstrip('.')}. "
                "Give another with --chat-template."
            )
        else:
            if family.effort_variable in all_source:
                self._efforts = _accepted_efforts(renderer, family)

    @property
    def warning(self) -> str:
        """A warning for the operator if the model's tool call syntax is not recognized, or ""."""
        if self.family is UNKNOWN and not self.template_error:
            return "This chat format is not a known one, so tool calls may not be read."
        return ""

    @property
    def description(self) -> str:
        """One line for `iq-console doctor` that says which chat format the model has."""
        if self.family is PLAIN:
            return "plain chat: tools are described to the model, and calls may not be read"
        return self.warning or self.family.name

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolDefinition] = (),
        variables: Mapping[str, Any] | None = None,
        effort: str | None = None,
        ending: PromptEnding = PromptEnding.NEW_ANSWER,
    ) -> RenderedPrompt:
        """Applies the chat template to messages in OpenAI's format.

        `effort` is "none" or one of `REASONING_EFFORTS`. `variables` are the request's
        `chat_template_kwargs`, and override whatever `effort` sets.
        """
        if self._renderer is None:
            raise RequestError(self.template_error, "messages")
        depth = self.family.schema_depth
        if depth is not None:
            tools = [
                tool | {"parameters": simplify_for_template(tool["parameters"], depth)}
                for tool in tools
            ]
        turns = normalize_messages(messages, self.family.reasoning_tags)
        partial = None
        if ending is PromptEnding.CONTINUE_FINAL_MESSAGE:
            partial = _PartialAnswer.from_turn(turns.pop(), self.family.reasoning_tags)
            partial = self._escape(partial)
            if not partial.has_reasoning:
                effort = "none"
        turns = self._escape(turns or [Turn("user")])

        renderer = self._renderer
        if self._tool_renderer and (tools or any(turn.calls for turn in turns)):
            renderer = self._tool_renderer
        variables = self._reasoning_variables(effort) | self._escape(variables or {})
        variables["add_generation_prompt"] = ending is not PromptEnding.NO_GENERATION_PROMPT
        try:
            text = renderer.render(turns, self._escape(tools), variables)
            after_user = self._text_after_user_message(renderer, variables)
            stage = self._stage_after(text)
            answer_start = ""
            if partial is not None:
                space = self._space_before_answer(renderer, variables, after_user)
                answer_start, stage = self._render_partial_answer(partial, stage, space)
        except TemplateError as error:
            cause = str(error).replace(self._break_marker, "").rstrip(".")
            message = f"The model's chat template refused these messages: {cause}."
            raise RequestError(message, "messages") from None

        spans = (text + answer_start).split(self._break_marker)
        answer_start = answer_start.replace(self._break_marker, "")
        return RenderedPrompt(spans, stage, _common_suffix(text, after_user) + answer_start)

    def output_parser(
        self, tools: Mapping[str, Schema], stage: AnswerStage, keep_special_tokens: bool = False
    ) -> OutputParser:
        """Creates the parser that splits one answer into reasoning, content and tool calls.

        `tools` gives each callable tool's JSON Schema, and `stage` says whether the prompt has
        already opened or closed the reasoning.
        """
        return OutputParser(
            self.family,
            self.special_tokens,
            tools,
            stage,
            self._adds_space_prefix,
            keep_special_tokens,
        )

    def split_special_spellings(self, text: str) -> list[str]:
        """Splits a client's text inside each "<|im_end|>" or the like, so that it stays plain text.

        The tokenizer encodes each piece separately, and so cannot find a special token there.
        """
        spans: list[str] = self._escape(text).split(self._break_marker)
        return spans

    def tool_call_start_tokens(self) -> list[int]:
        """Returns the special tokens that only start tool calls, for `tool_choice: none` to ban."""
        reasoning_tokens = self._special_token_ids("".join(self.family.reasoning_tags))
        tokens = []
        for syntax in self.family.call_syntaxes:
            opener_tokens = self._special_token_ids(syntax.opener)
            if opener_tokens and opener_tokens[0] not in reasoning_tokens:
                tokens.append(opener_tokens[0])
        return tokens

    def _special_token_ids(self, markup: str) -> list[int]:
        pieces = self.special_tokens.split(self.special_tokens.to_placeholders(markup))
        return [piece for piece in pieces if isinstance(piece, int)]

    def _find_tool_call_markers(self) -> tuple[str, ...]:
        """Returns the strings that show, without parsing, that an answer has a tool call."""
        markers = []
        for syntax in self.family.call_syntaxes:
            marker = (syntax.opener or syntax.head.partition("$")[0]).strip()
            if marker:
                markers.append(self.special_tokens.to_placeholders(marker))
        return tuple(markers)

    def _escape(self, value: Any) -> Any:
        """Returns a deep copy of a client's value, whose text cannot tokenize as a special token.

        A random marker is put after the first character of each "<|im_end|>" or the like. The
        rendered prompt is later split at the markers, and the pieces are tokenized separately.
        """
        if isinstance(value, str):
            return self._start_of_spelling.sub(rf"\g<0>{self._break_marker}", value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            fields = {name: self._escape(item) for name, item in vars(value).items()}
            return replace(value, **fields)
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value

    def _reasoning_variables(self, effort: str | None) -> dict[str, Any]:
        """Returns the chat template variables that select a reasoning effort.

        If the template does not accept `effort`, the nearest level that it accepts is used.
        """
        family = self.family
        enabled = effort != "none"
        variables: dict[str, Any] = {"enable_thinking": enabled}
        if not effort:
            return variables
        if family.reasoning_switch:
            name, off_value, on_value = family.reasoning_switch
            variables[name] = on_value if enabled else off_value
        if self._efforts and (enabled or family.always_reasons):
            wanted = REASONING_EFFORTS.index(effort) if enabled else 0
            # The order is reversed so that a tie goes to the higher effort.
            variables[family.effort_variable] = min(
                reversed(self._efforts),
                key=lambda candidate: abs(REASONING_EFFORTS.index(candidate) - wanted),
            )
        return variables

    def _stage_after(self, prompt: str) -> AnswerStage:
        """Returns the output parser's initial state, judging by the tag that ends the prompt.

        For example, after "<think>" the model's output starts inside its reasoning.
        """
        family = self.family
        if family.has_channels:
            return AnswerStage.START
        end = prompt[-_PROMPT_END_CHARS:].rstrip()
        if end.endswith(family.reasoning_tags.open.strip()):
            return AnswerStage.IN_REASONING
        if family.answer_tags and end.endswith(family.answer_tags.open):
            return AnswerStage.IN_ANSWER_TAGS
        if end.endswith(family.reasoning_tags.close):
            return AnswerStage.AFTER_REASONING
        return AnswerStage.START

    def _text_after_user_message(
        self, renderer: PromptRenderer, variables: Mapping[str, Any]
    ) -> str:
        """Returns all that the chat template writes after the text of a final user message."""
        prompt = renderer.render([Turn("user", self._break_marker)], (), variables)
        return prompt.rpartition(self._break_marker)[2]

    def _space_before_answer(
        self, renderer: PromptRenderer, variables: Mapping[str, Any], after_user: str
    ) -> str:
        """Returns the whitespace that the chat template puts before an assistant message's text.

        Only whitespace that the generation prompt does not already include is counted.
        """
        marker = self._break_marker
        turns = [Turn("user", marker), Turn("assistant", marker), Turn("user", "Hello")]
        between_texts = renderer.render(turns, (), variables).split(marker)[-2]
        space = between_texts.removeprefix(after_user)
        return space if space.isspace() else ""

    def _render_partial_answer(
        self, partial: _PartialAnswer, stage: AnswerStage, leading_space: str
    ) -> tuple[str, AnswerStage]:
        """Formats the start of an answer that a client sent, with the model's reasoning tags.

        Returns the text to append to the prompt, and whether the model then continues in its
        reasoning or in its content. `stage` says which tags the prompt already has.
        """
        reasoning_tags = self.family.reasoning_tags
        text = leading_space if stage is AnswerStage.START else ""
        if partial.has_reasoning and stage is AnswerStage.START:
            text += reasoning_tags.open
            stage = AnswerStage.IN_REASONING
        if stage is AnswerStage.IN_REASONING:
            text += partial.reasoning
            if partial.ends_in_reasoning:
                return text, stage
            text += reasoning_tags.close
            if reasoning_tags.close == THINK_TAGS.close:
                text += "\n\n"
        if self.family.answer_tags and stage is not AnswerStage.IN_ANSWER_TAGS:
            text += self.family.answer_tags.open
        if partial.ends_in_reasoning:
            # The template has already closed the reasoning, so it continues as ordinary text.
            text += partial.reasoning
        return text + partial.text, AnswerStage.IN_TEXT


def _find_special_tokens(
    vocabulary: SpecialVocabulary, template_source: str, family: ModelFamily
) -> list[SpecialToken]:
    """Returns a vocabulary's control tokens, and its user-defined ones that look like tags.

    The output parser can tell only the first 2,048 in the list from plain text of the same
    spelling. So the tokens that the chat template or the tool call syntax uses are put first.
    """
    family_markup = repr(family).replace("\\'", "'")

    def is_markup(spelling: str) -> bool:
        if len(spelling) <= 2:
            return False
        if _LOOKS_LIKE_CONTROL_TOKEN.search(spelling):
            return True
        if not _LOOKS_LIKE_MARKUP.search(spelling):
            return False
        return spelling in template_source or spelling in family_markup

    def priority(special: SpecialToken) -> tuple[bool, bool]:
        return special.spelling not in family_markup, special.spelling not in template_source

    specials = [
        SpecialToken(token, spelling, visible=True)
        for spelling, token in vocabulary.user_defined_tokens.items()
        if is_markup(spelling)
    ]
    specials += [
        SpecialToken(token, spelling, visible=spelling in _VISIBLE_CONTROL_TOKENS)
        for spelling, token in vocabulary.control_tokens.items()
    ]
    return sorted(specials, key=priority)


def _accepted_efforts(renderer: PromptRenderer, family: ModelFamily) -> tuple[str, ...]:
    """Returns the `reasoning_effort` values that a chat template renders without an error."""
    accepted = []
    for effort in family.efforts:
        try:
            renderer.render([Turn("user", "Hello")], (), {family.effort_variable: effort})
        except TemplateError:
            continue
        accepted.append(effort)
    return tuple(accepted)


def _common_suffix(text: str, other: str) -> str:
    reversed_end = text[: -len(other) - 1 : -1]
    return os.path.commonprefix([reversed_end, other[::-1]])[::-1]  # noqa: RUF071  (not paths)
