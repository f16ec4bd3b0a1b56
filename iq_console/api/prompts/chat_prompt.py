"""Renders a chat with the model's template, tokenizes it, and builds the scheduler's tasks.

Each API's handler parses its own request into a `ChatRequest`, and calls `build_chat_generation`.
The result returns to `_Api.handle_request` in `app.py`, which submits it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from iq_console.api.errors import ApiError, invalid_grammar, invalid_value
from iq_console.api.http.json_decoding import JsonObject, reject_if_far_too_long
from iq_console.api.output.answer_parser import ParseOptions
from iq_console.api.output.strict_tool_calls import reject_if_uncheckable
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.chat_truncation import drop_oldest_messages, message_chars
from iq_console.api.prompts.conversation_hints import identify_conversation
from iq_console.api.prompts.images import PromptImages, TokenizedPrompt, replace_image_markers
from iq_console.api.prompts.json_schemas import schema_instruction, validate_schema
from iq_console.api.prompts.sampling_params import SamplingFields
from iq_console.api.submit_and_receive import GenerationRequest
from scheduler.backends.interface import Codec
from scheduler.errors import ContextLengthError, RequestError
from scheduler.models.chat.family_spec import JSON_ARGUMENTS
from scheduler.models.chat.grammar.structured_output import chat_answer_grammar
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.chat.render_and_parse import PromptEnding, RenderedPrompt
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ModelCatalog, ServedModel
from scheduler.task import Caller, ReasoningBudget, SamplingParams, Task

_NO_PARAMETERS = {"type": "object", "properties": {}}
# A predicted output is cut to this many characters for each token of context, before tokenizing.
_PREDICTED_CHARS_PER_TOKEN = 6


class Function(Struct):
    """A tool that the model may call, in the form of OpenAI's function definitions."""

    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ToolChoice(NamedTuple):
    """A request's limits on which tools the model calls, and how many."""

    allowed: Collection[str] | None = None  # With None, every tool may be called.
    required: bool = False  # The answer must be a tool call.
    parallel: bool = True  # The answer may have more than one call.


class DialectNames(NamedTuple):
    """The names that differ between the HTTP APIs, such as OpenAI's and Anthropic's.

    They are the prefixes of generated ids, and the request fields that error messages point to.
    """

    id_prefix: str
    messages_param: str = "messages"
    schema_param: str = "response_format"
    tool_call_id_prefix: str = "call_"


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """A chat's messages, tools and output format, in one form for OpenAI's and every other API."""

    names: DialectNames
    messages: Sequence[Message]
    # The messages hold placeholders for these, until `resolve_chat` fills in `images`.
    attachments: Attachments
    images: PromptImages = field(default_factory=lambda: PromptImages(""))
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    response_schema: Schema | None = None
    # A strict schema that no grammar can enforce is rejected. Any other schema is relaxed.
    strict_schema: bool = False
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # Reasoning is closed after this many tokens.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    # With None, a final assistant message is continued, and otherwise a new answer starts.
    ending: PromptEnding | None = None
    echo: bool = False  # The answer repeats the message that it continues.
    truncate: bool = False  # The oldest messages may be dropped, so that the prompt fits.
    add_preset_messages: bool = True  # The messages of an Ollama Modelfile go first.
    top_logprobs: int | None = None
    predicted_output: str = ""  # It is used as a draft, for speculative decoding.

    @property
    def callable_tools(self) -> list[Function]:
        """The tools that `tool_choice` allows."""
        allowed = self.tool_choice.allowed
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]

    @property
    def is_structured(self) -> bool:
        """Whether a grammar must constrain the answer, to a tool call or to a JSON schema."""
        return self.tool_choice.required or self.response_schema is not None


def build_chat_generation(
    chat: ChatRequest, params: SamplingFields, served_model: ServedModel, caller: Caller
) -> GenerationRequest:
    """Validates, renders and tokenizes a chat, and returns what to submit to the scheduler.

    The result has one generation task for each of the `n` answers that the client asked for.
    """
    codec = served_model.codec
    sent_count = len(chat.messages)  # `resolve_chat` may add a message.
    chat = resolve_chat(chat, params, served_model, caller)
    rendered, prompt = _tokenize_chat(chat, served_model, caller, params.output_limit)
    tool_schemas = _callable_tool_schemas(chat)
    sampling = _chat_sampling(chat, params, codec, rendered.stage, tool_schemas)

    text_messages = _messages_without_images(chat)
    summary = PromptSummary.from_messages(
        text_messages, max_tokens=params.output_limit or None, structured=bool(sampling.grammar)
    )
    generation_prompt_tokens = len(codec.encode_spans([rendered.generation_prompt]))
    task = Task(
        model=served_model.name,
        model_version=served_model.version,
        caller=caller,
        tokens=prompt.tokens,
        images=prompt.images,
        image_tokens=prompt.image_tokens,
        prompt_summary=summary.with_request(len(prompt.tokens), caller.tenant),
        sampling=sampling,
        # The output of a client's own grammar is plain text, and is not parsed.
        stage=None if params.grammar else rendered.stage,
        tools=tuple(tool_schemas),
        last_message_end=max(0, len(prompt.tokens) - generation_prompt_tokens),
        conversation=identify_conversation(chat.messages[:sent_count], params.prompt_cache_key),
        predicted_output=_tokenize_predicted_output(chat, served_model),
    )

    strict_tools = _tools_to_validate(chat, codec, tool_schemas)
    echoes = chat.echo and _prompt_ending(chat) is PromptEnding.CONTINUE_FINAL_MESSAGE
    parse_options = ParseOptions(
        stage=task.stage,
        tools=tool_schemas,
        strict_tools=strict_tools,
        single_tool_call=not chat.tool_choice.parallel,
        echo=text_messages[-1]["content"] if echoes else "",
        keep_special_tokens=sampling.keep_special_tokens,
        reasoning_format=params.reasoning_output_format,
    )
    return params.to_generation_request(
        [task],
        codec,
        parse_options,
        grammar_param=_grammar_param(chat),
        id_prefix=chat.names.id_prefix,
        prompt_param=chat.names.messages_param,
        tool_call_id_prefix=chat.names.tool_call_id_prefix,
    )


def count_prompt_tokens(
    chat: ChatRequest, params: SamplingFields, catalog: ModelCatalog, caller: Caller
) -> int:
    """Returns how many tokens a chat's prompt has after the chat template, without running it."""
    served_model = find_chat_model(chat, params.model, catalog)
    chat = resolve_chat(chat, params, served_model, caller)
    _, prompt = _tokenize_chat(chat, served_model, caller, params.output_limit)
    return len(prompt.tokens)


def find_chat_model(chat: ChatRequest, name: object, catalog: ModelCatalog) -> ServedModel:
    """Returns the served model called `name`.

    If no model is named and the chat has images, it picks a model that supports images.
    """
    has_images = chat.attachments.has_images
    return catalog.find(name, supports=lambda codec: codec.supports_images or not has_images)


def resolve_chat(
    chat: ChatRequest, params: SamplingFields, served_model: ServedModel, caller: Caller
) -> ChatRequest:
    """Prepares a chat for the chat template, or raises a 400 if the request is invalid.

    This decodes its images, validates its tools and schemas, and applies llama-server's
    `json_schema` and `grammar` fields.
    """
    messages, images = chat.attachments.resolve(chat.messages, served_model, caller.cache_scope)
    images.require_vision_model(served_model)
    tools = [_validate_tool(tool) for tool in chat.tools]
    chat = dataclasses.replace(chat, messages=messages, images=images, tools=tools)

    unknown_tools = set(chat.tool_choice.allowed or ()) - {tool.name for tool in tools}
    if unknown_tools or (chat.tool_choice.required and not chat.callable_tools):
        message = "`tool_choice` asks for a tool that `tools` lacks."
        raise ApiError(400, message, param="tool_choice")

    if params.json_schema and chat.response_schema is None:
        names = chat.names._replace(schema_param="json_schema")
        chat = dataclasses.replace(chat, response_schema=params.json_schema, names=names)
    if chat.response_schema is not None:
        schema = validate_schema(chat.response_schema, chat.names.schema_param)
        chat = dataclasses.replace(chat, response_schema=schema)

    if params.grammar:
        if chat.callable_tools or chat.response_schema is not None:
            raise invalid_value("grammar", "it cannot be combined with tools or a schema")
        # A grammar applies from the first token, so the prompt must end past any reasoning.
        if _prompt_ending(chat) is not PromptEnding.CONTINUE_FINAL_MESSAGE:
            messages = [*messages, {"role": "assistant", "content": ""}]
        ending = PromptEnding.CONTINUE_FINAL_MESSAGE
        return dataclasses.replace(chat, messages=messages, ending=ending)
    if chat.tool_choice.required:
        return dataclasses.replace(chat, response_schema=None)
    return chat


def render_chat(chat: ChatRequest, served_model: ServedModel) -> RenderedPrompt:
    """Applies the model's chat template to a validated chat, and returns the prompt's text."""
    messages = _messages_with_additions(chat, served_model.codec)
    # When a grammar restricts the calls, the prompt still lists every tool. The prompt's start then
    # stays the same from one request to the next, and is found in the prefix cache.
    shown_tools = chat.tools if chat.tool_choice.required else chat.callable_tools
    tools = [
        {
            "name": tool.name,
            "description": tool.description or "",
            "parameters": tool.parameters or _NO_PARAMETERS,
        }
        for tool in shown_tools
    ]
    chars = sum(map(message_chars, messages)) + len(str(tools))
    reject_if_far_too_long(chars, served_model.context_tokens, chat.names.messages_param)

    ending = _prompt_ending(chat)
    continues_by_default = chat.ending is None and ending is PromptEnding.CONTINUE_FINAL_MESSAGE
    last_is_empty = not (messages[-1].get("content") or messages[-1].get("reasoning_content"))
    if continues_by_default and last_is_empty and len(messages) > 1:
        # Some clients add an empty assistant message, as a placeholder for the answer.
        messages = messages[:-1]
        ending = PromptEnding.NEW_ANSWER
    try:
        return served_model.codec.chat.render(
            messages, tools, chat.template_variables, chat.reasoning_effort, ending
        )
    except RequestError as error:
        raise RequestError(str(error), chat.names.messages_param) from None


def past_tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Returns one item of an assistant message's `tool_calls`, for a call in the chat's history."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def _tokenize_chat(
    chat: ChatRequest, served_model: ServedModel, caller: Caller, output_limit: int | None
) -> tuple[RenderedPrompt, TokenizedPrompt]:
    """Renders and tokenizes a chat. With truncation on, its oldest messages are dropped to fit."""

    def tokenize(messages: Sequence[Message]) -> tuple[RenderedPrompt, TokenizedPrompt]:
        rendered = render_chat(dataclasses.replace(chat, messages=messages), served_model)
        return rendered, chat.images.tokenize(rendered.spans, served_model, caller.cache_scope)

    if not chat.truncate:
        return tokenize(chat.messages)

    # Up to an eighth of the context is left for the answer.
    context = served_model.context_tokens
    max_prompt_tokens = context - min(output_limit or context, context // 8)

    def fits(messages: Sequence[Message]) -> bool:
        try:
            _, prompt = tokenize(messages)
        except ContextLengthError:
            return False
        return len(prompt.tokens) <= max_prompt_tokens

    return tokenize(drop_oldest_messages(chat.messages, fits))


def _messages_with_additions(chat: ChatRequest, codec: Codec) -> list[Message]:
    """Returns a chat's messages with those that the server adds near its start.

    They are the system prompt and messages of the model's Ollama Modelfile, and a message that
    shows the model its response schema.
    """
    messages = list(chat.messages)
    if codec.card.default_system_prompt and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": codec.card.default_system_prompt})
    after_system = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    if chat.add_preset_messages:
        messages[after_system:after_system] = codec.card.preset_messages
    instruction = schema_instruction(chat.response_schema) if chat.response_schema else ""
    if instruction:
        messages.insert(after_system, {"role": "system", "content": instruction})
    return messages


def _prompt_ending(chat: ChatRequest) -> PromptEnding:
    """Decides whether the model starts a new answer, or continues the final assistant message.

    A grammar matches from the start of an answer, so a structured answer cannot be continued.
    """
    last = chat.messages[-1]
    ends_in_assistant_text = last["role"] == "assistant" and not last.get("tool_calls")
    can_continue = ends_in_assistant_text and not chat.is_structured
    if chat.ending is PromptEnding.CONTINUE_FINAL_MESSAGE and not can_continue:
        problem = "only the assistant's text can be continued, with no schema or forced call"
        raise invalid_value(chat.names.messages_param, problem)
    if chat.ending is not None:
        return chat.ending
    return PromptEnding.CONTINUE_FINAL_MESSAGE if can_continue else PromptEnding.NEW_ANSWER


def _chat_sampling(
    chat: ChatRequest,
    params: SamplingFields,
    codec: Codec,
    stage: AnswerStage,
    tool_schemas: Mapping[str, Schema],
) -> SamplingParams:
    """Returns a chat's sampling parameters, with its reasoning budget and its grammar."""
    sampling = params.to_sampling_params(codec, chat.top_logprobs)
    budgets = list(params.reasoning_budgets.values())
    if chat.reasoning_budget is not None:
        budgets.append(chat.reasoning_budget)
    if budgets and not params.grammar:
        budget = ReasoningBudget(min(budgets), stage, tuple(tool_schemas))
        sampling = replace(sampling, budget=budget)

    if chat.is_structured:
        try:
            grammar = chat_answer_grammar(
                codec.chat,
                stage,
                chat.response_schema,
                tool_schemas,
                chat.tool_choice.parallel,
                _strict_tool_names(chat),
                chat.strict_schema,
            )
        except RequestError as error:
            raise invalid_grammar(_grammar_param(chat), error) from None
        return replace(sampling, grammar=grammar)
    if chat.tools and not tool_schemas and not params.grammar:
        # `tool_choice` allows no call, so the tokens that would start one are banned.
        banned = dict.fromkeys(codec.chat.tool_call_start_tokens(), -math.inf)
        return replace(sampling, logit_bias={**sampling.logit_bias, **banned})
    return sampling


def _grammar_param(chat: ChatRequest) -> str:
    """Returns the request field that the error should name if the chat's grammar does not compile.

    That is `tools` if a tool call is required, and otherwise the field with the response schema.
    """
    return "tools" if chat.tool_choice.required else chat.names.schema_param


def _validate_tool(tool: Function) -> Function:
    if tool.parameters is None:
        return tool
    return replace(tool, parameters=validate_schema(tool.parameters, "tools"))


def _callable_tool_schemas(chat: ChatRequest) -> dict[str, Schema]:
    """Returns the callable tools' schemas by name. A tool without a schema takes no arguments."""
    no_arguments = _NO_PARAMETERS | {"additionalProperties": False}
    return {
        tool.name: no_arguments if tool.parameters is None else dict(tool.parameters)
        for tool in chat.callable_tools
    }


def _strict_tool_names(chat: ChatRequest) -> frozenset[str]:
    return frozenset(tool.name for tool in chat.callable_tools if tool.strict)


def _tools_to_validate(
    chat: ChatRequest, codec: Codec, tool_schemas: Mapping[str, Schema]
) -> frozenset[str]:
    """Returns the strict tools that no grammar enforces, whose calls are validated afterwards."""
    if chat.is_structured and codec.chat.family.call_syntaxes[0].arguments == JSON_ARGUMENTS:
        return frozenset()
    names = _strict_tool_names(chat)
    for name in sorted(names):
        reject_if_uncheckable(name, tool_schemas[name])
    return names


def _messages_without_images(chat: ChatRequest) -> Sequence[Message]:
    """Returns the messages with "[image]" for each image, as the length predictor reads them."""
    if not chat.images:
        return chat.messages
    return [
        {**message, "content": replace_image_markers(message.get("content") or "", "[image]")}
        for message in chat.messages
    ]


def _tokenize_predicted_output(chat: ChatRequest, served_model: ServedModel) -> Sequence[int]:
    """Tokenizes OpenAI's `prediction`, the text that speculative decoding uses as a draft.

    It is only a hint, so any part past the context size is dropped.
    """
    context = served_model.context_tokens
    text = chat.predicted_output[: _PREDICTED_CHARS_PER_TOKEN * context]
    if not text:
        return ()
    return served_model.codec.encode_part(text, False)[:context]
