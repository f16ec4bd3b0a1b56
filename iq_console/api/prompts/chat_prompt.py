"""A chat's messages and tools, made into tasks."""

from __future__ import annotations

import dataclasses
import math
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from iq_console.api.errors import ApiError, invalid
from iq_console.api.generation import GenerationRequest
from iq_console.api.http.json_decoding import JsonObject, reject_if_far_too_long
from iq_console.api.output.answer_parser import ParseOptions
from iq_console.api.output.strict_tool_calls import reject_if_uncheckable
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.conversation_keys import identify_conversation
from iq_console.api.prompts.images import PromptImages, TokenizedPrompt, unmarked
from iq_console.api.prompts.json_schemas import checked_schema, schema_instruction
from iq_console.api.prompts.sampling_params import SamplingFields, bad_grammar
from scheduler.errors import ContextLengthError, RequestError
from scheduler.models.chat.chat_format import PromptEnding, RenderedPrompt
from scheduler.models.chat.family_spec import JSON_ARGUMENTS
from scheduler.models.chat.grammar.structured_output import chat_answer_grammar
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ModelCatalog, ServedModel
from scheduler.task import Caller, ReasoningBudget, Task

_NO_PARAMETERS = {"type": "object", "properties": {}}
_PREDICTED_CHARS_A_TOKEN = 6


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class DialectNames(NamedTuple):
    """What a protocol calls things."""

    id_prefix: str
    messages: str = "messages"
    schema: str = "response_format"
    call_prefix: str = "call_"


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    names: DialectNames
    messages: Sequence[Message]
    attachments: Attachments
    album: PromptImages = field(
        default_factory=lambda: PromptImages("")
    )  # `prepared` gives it the images.
    tools: Sequence[Function] = ()
    allowed: Collection[str] | None = None  # the tools that may be called, unless all may
    forced: bool = False  # one must be
    several: bool = True
    schema: Schema | None = None
    strict_schema: bool = False  # It is refused, and not relaxed, if a grammar cannot hold it.
    effort: str | None = None
    budget_tokens: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    ending: PromptEnding | None = None  # with none, a last message that can be continued is
    echo: bool = False  # and the answer repeats it
    truncates: bool = False  # its oldest messages may be dropped, to fit
    opens: bool = True  # It begins a conversation, so a Modelfile's messages go before it.
    top_logprobs: int | None = None
    prediction: str = ""  # of the answer

    @property
    def callable(self) -> list[Function]:
        return [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]


def past_tool_call(id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def _ending(chat: ChatRequest) -> PromptEnding:
    """A grammar begins at an answer's start, so it cannot take up one that is half written."""
    last = chat.messages[-1]
    open_ended = last["role"] == "assistant" and not last.get("tool_calls")
    free = not chat.forced and chat.schema is None
    if chat.ending is PromptEnding.CONTINUE_FINAL_MESSAGE and not (open_ended and free):
        problem = "only the assistant's text can be continued, with no schema or forced call"
        raise invalid(chat.names.messages, problem)
    return chat.ending or (
        PromptEnding.CONTINUE_FINAL_MESSAGE if open_ended and free else PromptEnding.NEW_ANSWER
    )


def _chars(message: Message) -> int:
    return len(str([value for value in message.values() if value]))


def find_chat_model(chat: ChatRequest, name: object, catalog: ModelCatalog) -> ServedModel:
    return catalog.find(
        name, supports=lambda codec: codec.supports_images or not chat.attachments.has_images
    )


def write(chat: ChatRequest, served_model: ServedModel) -> RenderedPrompt:
    """Write the prompt of a chat that has been `prepared`."""
    messages = list(chat.messages)
    codec = served_model.codec
    if codec.card.default_system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": codec.card.default_system_prompt})
    first = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    messages[first:first] = codec.card.preset_messages if chat.opens else ()
    if chat.schema and (instruction := schema_instruction(chat.schema)):
        messages.insert(first, {"role": "system", "content": instruction})
    # The model is shown every tool when a grammar confines it, so that the prompt's start stays.
    described = [
        {
            "name": tool.name,
            "description": tool.description or "",
            "parameters": tool.parameters or _NO_PARAMETERS,
        }
        for tool in (chat.tools if chat.forced else chat.callable)
    ]
    chars = sum(map(_chars, messages)) + len(str(described))
    reject_if_far_too_long(chars, served_model.context_tokens, chat.names.messages)
    ending = _ending(chat)
    last = messages[-1]
    empty = not (last.get("content") or last.get("reasoning_content"))
    if (
        ending is PromptEnding.CONTINUE_FINAL_MESSAGE
        and not chat.ending
        and empty
        and len(messages) > 1
    ):
        messages, ending = (
            messages[:-1],
            PromptEnding.NEW_ANSWER,
        )  # some clients hold a place for the answer
    try:
        return codec.chat.render(messages, described, chat.variables, chat.effort, ending)
    except RequestError as error:
        raise RequestError(str(error), chat.names.messages) from None


def _tokens_of(
    chat: ChatRequest, served_model: ServedModel, caller: Caller, cap: int | None = None
) -> tuple[RenderedPrompt, TokenizedPrompt]:
    if chat.truncates:
        chat = _truncated(dataclasses.replace(chat, truncates=False), served_model, caller, cap)
    written = write(chat, served_model)
    return written, chat.album.prompt(written.spans, served_model, caller.cache_scope)


def count_tokens(
    chat: ChatRequest, knobs: SamplingFields, catalog: ModelCatalog, caller: Caller
) -> int:
    """Count the prompt that the same request would be answered from."""
    served_model = find_chat_model(chat, knobs.model, catalog)
    chat = prepared(chat, knobs, served_model, caller)
    return len(_tokens_of(chat, served_model, caller, knobs.cap)[1].tokens)


def _truncated(
    chat: ChatRequest, served_model: ServedModel, caller: Caller, cap: int | None
) -> ChatRequest:
    """It keeps the system prompt and the last question, and leaves room for an answer.

    It cuts only at fixed places, at most a quarter of the context apart, so that the next few turns
    begin alike and find their prefix cached.
    """
    messages = chat.messages
    context = served_model.context_tokens
    room = context - min(cap or context, context // 8)
    first = next((n for n, m in enumerate(messages) if m["role"] != "system"), 0)
    asked = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=len(messages))
    before = [0, *accumulate(map(_chars, messages))]
    starts = [
        n
        for n, message in enumerate(messages)
        if message["role"] == "user" or (n > asked and message["role"] == "assistant")
    ]

    def from_on(cut: int) -> ChatRequest:
        question = [messages[asked]] if asked < cut else []
        return dataclasses.replace(chat, messages=[*messages[:first], *question, *messages[cut:]])

    def fits(cut: int) -> bool:
        try:
            return len(_tokens_of(from_on(cut), served_model, caller)[1].tokens) <= room
        except ContextLengthError:
            return False

    if not starts or fits(first):
        return chat
    least = before[starts[bisect_left(starts[:-1], True, key=fits)]]
    stride = 1 << ((before[-1] - least) // 8).bit_length()
    cuts = (n for n in starts if before[n] >= -(-least // stride) * stride)
    return from_on(next(cuts, starts[-1]))


def _checked_tool(tool: Function) -> Function:
    if tool.parameters is None:
        return tool
    return replace(tool, parameters=checked_schema(tool.parameters, "tools"))


def prepared(
    chat: ChatRequest, knobs: SamplingFields, served_model: ServedModel, caller: Caller
) -> ChatRequest:
    """Check a chat, resolve its attachments, and apply the request's `json_schema` or `grammar`."""
    messages, album = chat.attachments.resolve(chat.messages, served_model, caller.cache_scope)
    album.check_seen_by(served_model)
    tools = list(map(_checked_tool, chat.tools))
    chat = dataclasses.replace(chat, messages=messages, album=album, tools=tools)
    if {*(chat.allowed or ())} - {tool.name for tool in chat.tools} or (
        chat.forced and not chat.callable
    ):
        message = "`tool_choice` asks for a tool that `tools` lacks."
        raise ApiError(400, message, None, "tool_choice")
    if knobs.json_schema and chat.schema is None:
        names = chat.names._replace(schema="json_schema")
        chat = dataclasses.replace(chat, schema=knobs.json_schema, names=names)
    if chat.schema is not None:
        chat = dataclasses.replace(chat, schema=checked_schema(chat.schema, chat.names.schema))
    if not knobs.grammar:
        return dataclasses.replace(chat, schema=None) if chat.forced else chat
    if chat.callable or chat.schema is not None:
        raise invalid("grammar", "it cannot stand beside tools or a schema")
    # It holds from the first token, so the prompt must be past any thought.
    if _ending(chat) is not PromptEnding.CONTINUE_FINAL_MESSAGE:
        messages.append({"role": "assistant", "content": ""})
    return dataclasses.replace(chat, messages=messages, ending=PromptEnding.CONTINUE_FINAL_MESSAGE)


def _prediction(chat: ChatRequest, served_model: ServedModel) -> Sequence[int]:
    """It is only a hint, so what no answer could reach is dropped and not refused."""
    text = chat.prediction[: _PREDICTED_CHARS_A_TOKEN * served_model.context_tokens]
    return (
        served_model.codec.encode_part(text, False)[: served_model.context_tokens] if text else ()
    )


def build_chat_generation(
    chat: ChatRequest, knobs: SamplingFields, served_model: ServedModel, caller: Caller
) -> GenerationRequest:
    sent = len(chat.messages)
    chat = prepared(chat, knobs, served_model, caller)
    codec = served_model.codec
    conversation = identify_conversation(chat.messages[:sent], knobs.prompt_cache_key)
    written, (tokens, pictures, image_tokens) = _tokens_of(chat, served_model, caller, knobs.cap)
    closed = _NO_PARAMETERS | {"additionalProperties": False}
    tools = {t.name: closed if t.parameters is None else dict(t.parameters) for t in chat.callable}
    strict = frozenset(tool.name for tool in chat.callable if tool.strict)
    structured = chat.forced or chat.schema is not None
    param = "tools" if chat.forced else chat.names.schema
    sampling = knobs.sampling(codec, chat.top_logprobs)
    budgets = [n for n in (chat.budget_tokens, *knobs.thinking_budgets.values()) if n is not None]
    if budgets and not knobs.grammar:
        sampling = replace(
            sampling, budget=ReasoningBudget(min(budgets), written.stage, tuple(tools))
        )
    if structured:
        try:
            lark = chat_answer_grammar(
                codec.chat,
                written.stage,
                chat.schema,
                tools,
                chat.several,
                strict,
                chat.strict_schema,
            )
        except RequestError as error:
            raise bad_grammar(param, error) from None
        sampling = replace(sampling, grammar=lark)
    elif chat.tools and not tools and not knobs.grammar:
        banned = dict.fromkeys(codec.chat.tool_call_start_tokens(), -math.inf)
        sampling = replace(sampling, logit_bias={**sampling.logit_bias, **banned})
    plain = chat.messages
    if chat.album:
        plain = [{**m, "content": unmarked(m.get("content") or "")} for m in plain]
    question = PromptSummary.from_messages(
        plain, max_tokens=knobs.cap or None, structured=bool(sampling.grammar)
    )
    task = Task(
        model=served_model.name,
        model_version=served_model.version,
        images=pictures,
        image_tokens=image_tokens,
        caller=caller,
        tokens=tokens,
        prompt_summary=question.with_request(len(tokens), caller.tenant),
        sampling=sampling,
        stage=None if knobs.grammar else written.stage,
        tools=tuple(tools),
        last_message_end=max(0, len(tokens) - len(codec.encode_spans([written.generation_prompt]))),
        conversation=conversation,
        predicted_output=_prediction(chat, served_model),
    )
    enforced = structured and codec.chat.family.call_syntaxes[0].arguments == JSON_ARGUMENTS
    checked_later = frozenset() if enforced else strict
    for name in sorted(checked_later):
        reject_if_uncheckable(name, tools[name])
    repeats = chat.echo and _ending(chat) is PromptEnding.CONTINUE_FINAL_MESSAGE
    expected = ParseOptions(
        task.stage,
        tools,
        checked_later,
        one_call=not chat.several,
        echo=plain[-1]["content"] if repeats else "",
        spells_controls=sampling.spells_controls,
        thoughts=knobs.thought_format,
    )
    id_prefix, prompt_param, _, call_prefix = chat.names
    return knobs.wanted(
        [task],
        codec,
        expected,
        param,
        id_prefix=id_prefix,
        prompt_param=prompt_param,
        call_prefix=call_prefix,
    )
