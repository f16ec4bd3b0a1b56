"""Ollama's ways to load and unload a model: a request with no prompt, and `keep_alive: 0`.

A load is a request of one token, so it waits, counts against its key and causes a swap as any other
does. How long an idle model stays is the operator's choice, so any other `keep_alive` is not used.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from starlette.responses import Response

from iq_console.api.endpoint import Json, PreparedRequest, RequestContext, ResponseFormatter
from iq_console.api.errors import ApiError, json_response
from iq_console.api.generation import Generation, GenerationRequest
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.prompts.embedding_inputs import build_embedding_request
from iq_console.api.prompts.raw_prompt import build_raw_generation, tokenize_raw_prompts
from iq_console.api.prompts.sampling_params import SamplingFields
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.service import Service
from scheduler.task import Caller, SamplingParams

_ZERO = re.compile(r"[+-]?(0*\.?0+\.?(ns|us|µs|ms|s|m|h)?)+")
_SERVICE_REPLY_S = 60.0
_Handle = Callable[[RequestContext], PreparedRequest | Response]


class _Body(Struct):
    model: Any = ""
    keep_alive: Any = None

    @property
    def unloads(self) -> bool:
        text = str(self.keep_alive)
        return len(text) <= 12 and bool(_ZERO.fullmatch(text))


class _Loaded(ResponseFormatter):
    def __init__(self, answer: Json, generation: Generation) -> None:
        self._answer = answer
        self._generation = generation

    async def whole(self) -> Json:
        await self._generation.wholes()
        return self._answer


class _UnloadingAfterwards(ResponseFormatter):
    """Asks for the unload once its request is in the queue, whose arrival would call it off.

    The request is answered even if its model must stay.
    """

    def __init__(
        self,
        service: Service,
        wording: Callable[[Generation], ResponseFormatter],
        generation: Generation,
    ) -> None:
        self._unload = partial(service.request_unload, generation.model, generation.tenant)
        self._wording = wording(generation)
        self.stream_type = self._wording.stream_type

    async def whole(self) -> Any:
        self._unload()
        return await self._wording.whole()

    def stream(self) -> AsyncIterator[bytes]:
        self._unload()
        return self._wording.stream()

    def ping(self) -> bytes:
        return self._wording.ping()


def with_keep_alive(handle: _Handle) -> _Handle:
    """`handle` must return a `Response` only for a request that has no prompt."""

    def wrapped(asked: RequestContext) -> PreparedRequest | Response:
        made = handle(asked)
        if isinstance(made, Response):
            return _load_or_unload(asked, msgspec.json.decode(bytes(made.body)))
        if b"keep_alive" in asked.body and decode_body(asked.body, _Body).unloads:
            return PreparedRequest(
                made.wanted, partial(_UnloadingAfterwards, asked.service, made.wording)
            )
        return made

    return wrapped


def _load_or_unload(asked: RequestContext, answer: Json) -> PreparedRequest | Response:
    body = decode_body(asked.body, _Body)
    service = asked.service
    served_model = service.catalog.find(answer.get("model", body.model), None)
    if body.unloads:
        if body.model and not service.catalog.has_model(body.model):
            raise ApiError(404, f"There is no model {str(body.model)[:80]!r} to unload.")
        if why := service.request_unload(served_model.name, asked.caller.tenant).result(
            _SERVICE_REPLY_S
        ):
            raise ApiError(409, f"{served_model.name} stays loaded, since {why}.", "model_in_use")
        return json_response(answer | ({"done_reason": "unload"} if "done" in answer else {}))
    if any(
        instance.model == served_model.name and instance.running_count
        for instance in service.model_instances()
    ):
        return json_response(answer)
    return PreparedRequest(_smallest_request(served_model, asked.caller), partial(_Loaded, answer))


def _smallest_request(served_model: ServedModel, caller: Caller) -> GenerationRequest:
    if served_model.codec.kind != "generates":
        return build_embedding_request(["."], served_model, caller, "model")
    prompts = tokenize_raw_prompts(["."], 1, served_model)
    knobs = SamplingFields(max_tokens=0, cache_prompt=False)
    return build_raw_generation(prompts, knobs, SamplingParams(), served_model, caller, "ollama-")
