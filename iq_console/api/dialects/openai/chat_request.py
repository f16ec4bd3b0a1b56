"""Reads the body of a chat completion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from iq_console.api.dialects.openai.choices import ChoicesBody
from iq_console.api.errors import ApiError, invalid, unsupported
from iq_console.api.http.json_decoding import MAX_MESSAGES, MAX_TOOLS, JsonObject, decode_body
from iq_console.api.prompts.attachments import Attachments, is_attachment
from iq_console.api.prompts.chat_prompt import ChatRequest, DialectNames, Function
from iq_console.api.prompts.conversation_keys import strip_billing_line
from iq_console.api.prompts.reasoning_params import reasoning_text
from iq_console.api.prompts.sampling_params import TopLogprobs
from scheduler.models.chat.chat_format import PromptEnding
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.render.normalize_messages import join_paragraphs

_NAMES = DialectNames("chatcmpl-")
_REFUSED = {
    "audio": "only text is generated.",
    "functions": "use `tools`.",
    "function_call": "use `tool_choice`.",
    "web_search_options": "this server does not search the web.",
}
_THOUGHTS = (
    *("thinking", "redacted_thinking", "think"),
    *("reasoning", "reasoning_text", "reasoning_content"),
)


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None
    file: Any = None
    filename: Any = None
    # A thought stands under the name of its type, or else in `text`.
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
    reasoning: Any = None  # the same, as vLLM, Ollama and OpenRouter name it


class _Tool(Struct):
    type: Literal["function"]
    function: Function


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoice(Struct):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: _Allowed | None = None


class _JsonSchema(Struct):
    schema: JsonObject | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(_JsonSchema):
    """A chat completion nests those fields. The Responses API and llama-server do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @property
    def is_strict(self) -> bool:
        return bool(self.strict or (self.json_schema and self.json_schema.strict))

    def answer_schema(self, param: str) -> Schema | None:
        given = self.json_schema or self
        if self.type == "text":
            return None
        if self.json_schema is None and self.schema is None:
            if self.type == "json_object":
                return {"type": "object"}
            message = f"`{param}` of type json_schema needs a schema."
            raise ApiError(400, message, "invalid_schema", param)
        schema = dict(given.schema or {})
        if given.description and given.description != schema.get("description"):
            schema["description"] = join_paragraphs(
                given.description, str(schema.get("description") or "")
            )
        return schema


class _Prediction(Struct):
    type: Literal["content"]
    content: str | list[ContentPart]


class ChatBody(ChoicesBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = field(default_factory=ResponseFormat)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = []
    continue_final_message: bool | str | None = None
    add_generation_prompt: bool | None = None
    echo: bool = False
    prediction: _Prediction | None = None


def _text(part: ContentPart, param: str, attachments: Attachments) -> str:
    if part.type in ("image_url", "input_image"):
        given = part.image_url
        if given is None:  # It names an uploaded file.
            return attachments.add_file(part.type)
        return attachments.add_image(given.get("url") if isinstance(given, dict) else given)
    if is_attachment(part.type):
        name = part.file.get("filename") if isinstance(part.file, dict) else part.filename
        return attachments.add_file(part.type, name)
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise unsupported(param, f"a content part of type {part.type[:40]!r}. Send text or images.")
    return part.text or part.refusal or ""


def text_of(
    content: str | Sequence[ContentPart] | None, param: str, attachments: Attachments
) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(
        _text(part, param, attachments) for part in content if part.type not in _THOUGHTS
    )


def thought_of(content: str | Sequence[ContentPart] | None) -> str:
    """The thoughts among a past answer's parts, as Anthropic's and Mistral's clients keep them."""
    parts = content if isinstance(content, list) else ()
    thoughts = (getattr(p, p.type, None) or p.text for p in parts if p.type in _THOUGHTS)
    return join_paragraphs(*map(reasoning_text, thoughts))


def said(role: str, text: str) -> dict[str, Any]:
    if role in ("system", "developer"):
        return {"role": "system", "content": strip_billing_line(text)}
    return {"role": role, "content": text}


def _message(message: _Message, attachments: Attachments) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(message)
    thought = message.reasoning_content or message.reasoning
    fields["reasoning_content"] = reasoning_text(thought) or thought_of(message.content)
    return fields | said(message.role, text_of(message.content, "messages", attachments))


def _choice(body: ChatBody) -> tuple[list[str] | None, bool, bool]:
    """The tools that may be called, whether one must be, and whether several may."""
    choice = body.tool_choice
    several = body.parallel_tool_calls
    if isinstance(choice, str):
        return [] if choice == "none" else None, choice == "required", several
    if choice.type == "function" and choice.function:
        return [choice.function.name], True, False
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return [tool.function.name for tool in allowed.tools], allowed.mode == "required", several
    raise invalid("tool_choice", f"it lacks `{choice.type}`")


def _ending(body: ChatBody) -> PromptEnding | None:
    """vLLM's two flags."""
    if body.continue_final_message and body.add_generation_prompt:
        raise invalid("continue_final_message", "it cannot stand beside `add_generation_prompt`")
    if body.continue_final_message:
        return PromptEnding.CONTINUE_FINAL_MESSAGE
    opens = body.add_generation_prompt or body.continue_final_message is False
    return PromptEnding.NEW_ANSWER if opens else None


def _predicted(prediction: _Prediction | None) -> str:
    content = prediction.content if prediction else ""
    if isinstance(content, str):
        return content
    if any(part.type != "text" for part in content):
        raise unsupported("prediction", "a content part that is not text.")
    return "".join(part.text or "" for part in content)


def read_chat(raw: bytearray) -> tuple[ChatBody, ChatRequest]:
    body = decode_body(raw, ChatBody, _REFUSED)
    allowed, forced, several = _choice(body)
    attachments = Attachments(_NAMES.messages)
    return body, ChatRequest(
        names=_NAMES,
        messages=[_message(message, attachments) for message in body.messages],
        attachments=attachments,
        tools=[tool.function for tool in body.tools],
        allowed=allowed,
        forced=forced,
        several=several,
        schema=body.response_format.answer_schema(_NAMES.schema),
        strict_schema=body.response_format.is_strict,
        effort=body.effort,
        budget_tokens=body.budget_tokens,
        variables=body.chat_template_kwargs,
        ending=_ending(body),
        echo=body.echo,
        prediction=_predicted(body.prediction),
        top_logprobs=body.top_logprobs if body.logprobs else body.n_probs or None,
    )
