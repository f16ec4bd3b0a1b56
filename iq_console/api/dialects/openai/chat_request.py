"""Parses the body of OpenAI's POST /v1/chat/completions into a `ChatRequest`.

The Responses API reuses this module's content parts and response formats.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct, field

from iq_console.api.errors import ApiError, invalid_value, unsupported_parameter
from iq_console.api.http.json_decoding import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    UnsupportedField,
    decode_body,
)
from iq_console.api.http.json_encoding import Json
from iq_console.api.prompts.attachments import Attachments, is_attachment
from iq_console.api.prompts.chat_prompt import ChatRequest, DialectNames, Function, ToolChoice
from iq_console.api.prompts.conversation_hints import strip_billing_line
from iq_console.api.prompts.reasoning_params import ReasoningFields, reasoning_text
from iq_console.api.prompts.sampling_params import TopLogprobs
from iq_console.api.prompts.unsupported_params import TOKEN_ID_FIELDS, UNSUPPORTED_SAMPLING_FIELDS
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.render.normalize_messages import join_paragraphs
from scheduler.models.chat.render_and_parse import PromptEnding

_NAMES = DialectNames("chatcmpl-")
_UNSUPPORTED_FIELDS = {
    "audio": "only text is generated.",
    "functions": "use `tools`.",
    "function_call": "use `tool_choice`.",
    "web_search_options": "this server does not search the web.",
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal")
# Anthropic's, Mistral's and other clients keep an earlier answer's reasoning in parts like these.
_REASONING_PART_TYPES = (
    "thinking",
    "redacted_thinking",
    "think",
    "reasoning",
    "reasoning_text",
    "reasoning_content",
)


class ContentPart(Struct):
    """One item of a message's `content` list. Each `type` uses only a few of the fields."""

    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None
    file: Any = None
    filename: Any = None
    # A reasoning part has its text in the field that is named like its type, or else in `text`.
    thinking: Any = None
    think: Any = None
    reasoning: Any = None
    reasoning_content: Any = None


class _FunctionCall(Struct):
    name: str
    arguments: str | JsonObject | None = None


class _ToolCall(Struct):
    function: _FunctionCall
    id: str = ""


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None  # vLLM, Ollama and OpenRouter use this name for `reasoning_content`.


class _Tool(Struct):
    type: Literal["function"]
    function: Function


class _AllowedTools(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoiceObject(Struct):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class _SchemaFields(Struct):
    schema: JsonObject | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_SchemaFields):
    """A request's structured output format.

    Chat completions nest the schema's fields under `json_schema`. The Responses API and
    llama-server put them at the top level.
    """

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _SchemaFields | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.strict or (self.json_schema and self.json_schema.strict))

    def to_schema(self, param: str) -> Schema | None:
        """Returns the JSON schema that the answer must follow, or None if it may be any text."""
        if self.type == "text":
            return None
        if self.json_schema is None and self.schema is None:
            if self.type == "json_object":
                return {"type": "object"}
            message = f"`{param}` of type json_schema needs a schema."
            raise ApiError(400, message, "invalid_schema", param)
        fields = self.json_schema or self
        schema = dict(fields.schema or {})
        if fields.description and fields.description != schema.get("description"):
            own_description = str(schema.get("description") or "")
            schema["description"] = join_paragraphs(fields.description, own_description)
        return schema


class _Prediction(Struct):
    """OpenAI's predicted output: text that the answer is expected to repeat, used as a draft."""

    type: Literal["content"]
    content: str | list[ContentPart]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionFields(ReasoningFields, kw_only=True):
    """The request fields that chat completions and text completions have in common."""

    unsupported_fields: ClassVar[dict[str, UnsupportedField]] = {
        name: rule
        for name, rule in UNSUPPORTED_SAMPLING_FIELDS.items()
        if name not in TOKEN_ID_FIELDS
    } | {"post_sampling_probs": UnsupportedField("use /completion.")}

    n_probs: TopLogprobs = 0  # This is llama-server's name for `top_logprobs`.
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    timings_per_token: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChatBody(CompletionFields, kw_only=True):
    """The JSON body of POST /v1/chat/completions."""

    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | _ToolChoiceObject = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = field(default_factory=ResponseFormat)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = []
    continue_final_message: bool | str | None = None
    add_generation_prompt: bool | None = None
    echo: bool = False
    prediction: _Prediction | None = None

    @property
    def omits_generation_prompt(self) -> bool:
        """Whether `add_generation_prompt` is false, and no final message is to be continued."""
        return self.add_generation_prompt is False and not self.continue_final_message


def parse_chat_request(raw_body: bytearray) -> tuple[ChatBody, ChatRequest]:
    """Parses a chat completion's JSON, and returns the validated body and a `ChatRequest`.

    `ChatRequest` is the API-independent form of a chat, from which the prompt is built.
    """
    body = decode_body(raw_body, ChatBody, _UNSUPPORTED_FIELDS)
    tool_choice = _convert_tool_choice(body)
    attachments = Attachments(_NAMES.messages_param)
    return body, ChatRequest(
        names=_NAMES,
        messages=[_convert_message(message, attachments) for message in body.messages],
        attachments=attachments,
        tools=[tool.function for tool in body.tools],
        tool_choice=tool_choice,
        response_schema=body.response_format.to_schema(_NAMES.schema_param),
        strict_schema=body.response_format.is_strict,
        reasoning_effort=body.effort,
        reasoning_budget=body.budget_for_effort,
        template_variables=body.chat_template_kwargs,
        ending=_requested_ending(body),
        echo=body.echo,
        predicted_output=_prediction_text(body.prediction),
        top_logprobs=body.top_logprobs if body.logprobs else (body.n_probs or None),
    )


def _convert_message(message: _Message, attachments: Attachments) -> Json:
    """Converts a chat message for the template, with its content and reasoning as plain strings."""
    fields: Json = msgspec.to_builtins(message)
    reasoning = reasoning_text(message.reasoning_content or message.reasoning)
    fields["reasoning_content"] = reasoning or content_reasoning(message.content)
    text = content_text(message.content, "messages", attachments)
    return fields | text_message(message.role, text)


def text_message(role: str, text: str) -> Json:
    """Returns a message for the chat template. The `developer` role becomes `system`."""
    if role in ("system", "developer"):
        return {"role": "system", "content": strip_billing_line(text)}
    return {"role": role, "content": text}


def content_text(
    content: str | Sequence[ContentPart] | None, param: str, attachments: Attachments
) -> str:
    """Joins a message's content into one string, with placeholders for attachments.

    Reasoning parts are left out. `content_reasoning` returns those.
    """
    if content is None or isinstance(content, str):
        return content or ""
    parts = [part for part in content if part.type not in _REASONING_PART_TYPES]
    return "\n".join(_part_text(part, param, attachments) for part in parts)


def content_reasoning(content: str | Sequence[ContentPart] | None) -> str:
    """Joins the reasoning parts of an earlier assistant message's content."""
    if content is None or isinstance(content, str):
        return ""
    texts = [
        reasoning_text(getattr(part, part.type, None) or part.text)
        for part in content
        if part.type in _REASONING_PART_TYPES
    ]
    return join_paragraphs(*texts)


def _part_text(part: ContentPart, param: str, attachments: Attachments) -> str:
    if part.type in ("image_url", "input_image"):
        image_url = part.image_url
        if image_url is None:  # The part names a file that was uploaded to OpenAI.
            return attachments.add_file(part.type)
        url = image_url.get("url") if isinstance(image_url, dict) else image_url
        return attachments.add_image(url)
    if is_attachment(part.type):
        name = part.file.get("filename") if isinstance(part.file, dict) else part.filename
        return attachments.add_file(part.type, name)
    if part.type not in _TEXT_PART_TYPES:
        why = f"a content part of type {part.type[:40]!r}. Send text or images."
        raise unsupported_parameter(param, why)
    return part.text or part.refusal or ""


def tool_choice_from_mode(mode: str, parallel: bool) -> ToolChoice:
    """Converts a `tool_choice` that is one of the words "none", "auto" and "required"."""
    allowed: list[str] | None = [] if mode == "none" else None
    return ToolChoice(allowed, required=mode == "required", parallel=parallel)


def _convert_tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice
    parallel = body.parallel_tool_calls
    if isinstance(choice, str):
        return tool_choice_from_mode(choice, parallel)
    if choice.type == "function" and choice.function:
        return ToolChoice([choice.function.name], required=True, parallel=False)
    if choice.type == "allowed_tools" and choice.allowed_tools:
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        required = choice.allowed_tools.mode == "required"
        return ToolChoice(names, required=required, parallel=parallel)
    raise invalid_value("tool_choice", f"it lacks `{choice.type}`")


def _requested_ending(body: ChatBody) -> PromptEnding | None:
    """Returns whether the prompt should start a new answer or continue the last message.

    The body chooses with vLLM's fields `add_generation_prompt` and `continue_final_message`. The
    result is None if it chooses neither, and an error is raised if both are true.
    """
    if body.continue_final_message:
        if body.add_generation_prompt:
            problem = "it cannot be combined with `add_generation_prompt`"
            raise invalid_value("continue_final_message", problem)
        return PromptEnding.CONTINUE_FINAL_MESSAGE
    if body.add_generation_prompt or body.continue_final_message is False:
        return PromptEnding.NEW_ANSWER
    return None


def _prediction_text(prediction: _Prediction | None) -> str:
    if prediction is None:
        return ""
    if isinstance(prediction.content, str):
        return prediction.content
    if any(part.type != "text" for part in prediction.content):
        raise unsupported_parameter("prediction", "a content part that is not text.")
    return "".join(part.text or "" for part in prediction.content)
