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

from iq_console.api.answers import Expected
from iq_console.api.bodies import JsonObject, refuse_if_vast
from iq_console.api.errors import ApiError, invalid
from iq_console.api.generation import Wanted
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.knobs import Knobs, bad_grammar
from iq_console.api.prompts.pictures import Album, Tokenized, unmarked
from iq_console.api.schemas import checked_schema, schema_instruction
from iq_console.api.strict_calls import refuse_if_uncheckable
from iq_console.api.threads import conversation_of
from scheduler.errors import ContextError, RequestError
from scheduler.models.chat.enforcing import answer_grammar
from scheduler.models.chat.family import JSON
from scheduler.models.chat.format import Ending, Written
from scheduler.models.chat.history import Message
from scheduler.models.chat.schemas import Schema
from scheduler.predictors.cues import Question
from scheduler.serving.catalog import Catalog, Listing
from scheduler.task import Budget, Caller, Task

_NO_PARAMETERS = {"type": "object", "properties": {}}
_PREDICTED_CHARS_A_TOKEN = 6


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Names(NamedTuple):
    """What a protocol calls things."""

    id_prefix: str
    messages: str = "messages"
    schema: str = "response_format"
    call_prefix: str = "call_"


@dataclass(frozen=True, kw_only=True)
class Chat:
    names: Names
    messages: Sequence[Message]
    attachments: Attachments
    album: Album = field(default_factory=lambda: Album(""))  # `prepared` gives it the images.
    tools: Sequence[Function] = ()
    allowed: Collection[str] | None = None  # the tools that may be called, unless all may
    forced: bool = False  # one must be
    several: bool = True
    schema: Schema | None = None
    strict_schema: bool = False  # It is refused, and not relaxed, if a grammar cannot hold it.
    effort: str | None = None
    budget_tokens: int | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    ending: Ending | None = None  # with none, a last message that can be continued is
    echo: bool = False  # and the answer repeats it
    truncates: bool = False  # its oldest messages may be dropped, to fit
    opens: bool = True  # It begins a conversation, so a Modelfile's messages go before it.
    top_logprobs: int | None = None
    prediction: str = ""  # of the answer

    @property
    def callable(self) -> list[Function]:
        return [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]


def past_call(id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": id, "function": {"name": name, "arguments": arguments}}


def _ending(chat: Chat) -> Ending:
    """A grammar begins at an answer's start, so it cannot take up one that is half written."""
    last = chat.messages[-1]
    open_ended = last["role"] == "assistant" and not last.get("tool_calls")
    free = not chat.forced and chat.schema is None
    if chat.ending is Ending.CONTINUES and not (open_ended and free):
        problem = "only the assistant's text can be continued, with no schema or forced call"
        raise invalid(chat.names.messages, problem)
    return chat.ending or (Ending.CONTINUES if open_ended and free else Ending.OPENS)


def _chars(message: Message) -> int:
    return len(str([value for value in message.values() if value]))


def listing_for(chat: Chat, name: object, catalog: Catalog) -> Listing:
    return catalog.find(name, able=lambda codec: codec.sees or not chat.attachments.has_images)


def write(chat: Chat, listing: Listing) -> Written:
    """Write the prompt of a chat that has been `prepared`."""
    messages, codec = list(chat.messages), listing.codec
    if codec.card.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": codec.card.system})
    first = next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))
    messages[first:first] = codec.card.messages if chat.opens else ()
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
    refuse_if_vast(chars, listing.context_tokens, chat.names.messages)
    ending, last = _ending(chat), messages[-1]
    empty = not (last.get("content") or last.get("reasoning_content"))
    if ending is Ending.CONTINUES and not chat.ending and empty and len(messages) > 1:
        messages, ending = messages[:-1], Ending.OPENS  # some clients hold a place for the answer
    try:
        return codec.chat.write(messages, described, chat.variables, chat.effort, ending)
    except RequestError as error:
        raise RequestError(str(error), chat.names.messages) from None


def _tokens_of(
    chat: Chat, listing: Listing, caller: Caller, cap: int | None = None
) -> tuple[Written, Tokenized]:
    if chat.truncates:
        chat = _truncated(dataclasses.replace(chat, truncates=False), listing, caller, cap)
    written = write(chat, listing)
    return written, chat.album.prompt(written.spans, listing, caller.cache_scope)


def count_tokens(chat: Chat, knobs: Knobs, catalog: Catalog, caller: Caller) -> int:
    """Count the prompt that the same request would be answered from."""
    listing = listing_for(chat, knobs.model, catalog)
    chat = prepared(chat, knobs, listing, caller)
    return len(_tokens_of(chat, listing, caller, knobs.cap)[1].tokens)


def _truncated(chat: Chat, listing: Listing, caller: Caller, cap: int | None) -> Chat:
    """It keeps the system prompt and the last question, and leaves room for an answer.

    It cuts only at fixed places, at most a quarter of the context apart, so that the next few turns
    begin alike and find their prefix cached.
    """
    messages, context = chat.messages, listing.context_tokens
    room = context - min(cap or context, context // 8)
    first = next((n for n, m in enumerate(messages) if m["role"] != "system"), 0)
    asked = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=len(messages))
    before = [0, *accumulate(map(_chars, messages))]
    starts = [
        n
        for n, message in enumerate(messages)
        if message["role"] == "user" or (n > asked and message["role"] == "assistant")
    ]

    def from_on(cut: int) -> Chat:
        question = [messages[asked]] if asked < cut else []
        return dataclasses.replace(chat, messages=[*messages[:first], *question, *messages[cut:]])

    def fits(cut: int) -> bool:
        try:
            return len(_tokens_of(from_on(cut), listing, caller)[1].tokens) <= room
        except ContextError:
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


def prepared(chat: Chat, knobs: Knobs, listing: Listing, caller: Caller) -> Chat:
    """Check a chat, resolve its attachments, and apply the request's `json_schema` or `grammar`."""
    messages, album = chat.attachments.resolve(chat.messages, listing, caller.cache_scope)
    album.check_seen_by(listing)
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
    if _ending(chat) is not Ending.CONTINUES:
        messages.append({"role": "assistant", "content": ""})
    return dataclasses.replace(chat, messages=messages, ending=Ending.CONTINUES)


def _prediction(chat: Chat, listing: Listing) -> Sequence[int]:
    """It is only a hint, so what no answer could reach is dropped and not refused."""
    text = chat.prediction[: _PREDICTED_CHARS_A_TOKEN * listing.context_tokens]
    return listing.codec.encode_part(text, False)[: listing.context_tokens] if text else ()


def chat_wanted(chat: Chat, knobs: Knobs, listing: Listing, caller: Caller) -> Wanted:
    sent = len(chat.messages)
    chat, codec = prepared(chat, knobs, listing, caller), listing.codec
    conversation = conversation_of(chat.messages[:sent], knobs.prompt_cache_key)
    written, (tokens, pictures, image_tokens) = _tokens_of(chat, listing, caller, knobs.cap)
    closed = _NO_PARAMETERS | {"additionalProperties": False}
    tools = {t.name: closed if t.parameters is None else dict(t.parameters) for t in chat.callable}
    strict = frozenset(tool.name for tool in chat.callable if tool.strict)
    structured = chat.forced or chat.schema is not None
    param = "tools" if chat.forced else chat.names.schema
    sampling = knobs.sampling(codec, chat.top_logprobs)
    budgets = [n for n in (chat.budget_tokens, *knobs.thinking_budgets.values()) if n is not None]
    if budgets and not knobs.grammar:
        sampling = replace(sampling, budget=Budget(min(budgets), written.stage, tuple(tools)))
    if structured:
        try:
            lark = answer_grammar(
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
        banned = dict.fromkeys(codec.chat.call_tokens(), -math.inf)
        sampling = replace(sampling, logit_bias={**sampling.logit_bias, **banned})
    plain = chat.messages
    if chat.album:
        plain = [{**m, "content": unmarked(m.get("content") or "")} for m in plain]
    question = Question.of(plain, max_tokens=knobs.cap or None, structured=bool(sampling.grammar))
    task = Task(
        model=listing.name,
        edition=listing.edition,
        pictures=pictures,
        image_tokens=image_tokens,
        caller=caller,
        tokens=tokens,
        question=question.asked(len(tokens), caller.tenant),
        sampling=sampling,
        stage=None if knobs.grammar else written.stage,
        tools=tuple(tools),
        settled=max(0, len(tokens) - len(codec.encode_spans([written.tail]))),
        conversation=conversation,
        prediction=_prediction(chat, listing),
    )
    enforced = structured and codec.chat.family.calls[0].arguments == JSON
    checked_later = frozenset() if enforced else strict
    for name in sorted(checked_later):
        refuse_if_uncheckable(name, tools[name])
    repeats = chat.echo and _ending(chat) is Ending.CONTINUES
    expected = Expected(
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
