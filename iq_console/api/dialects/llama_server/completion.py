"""`/completion` and `/infill`."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from iq_console.api.dialects.llama_server.errors import error_body
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext, ResponseFormatter, sse
from iq_console.api.errors import ApiError, unsupported
from iq_console.api.generation import Delta, Generation
from iq_console.api.http.chunked_json import raw_json
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.output.answer_parser import join_text
from iq_console.api.prompts.raw_prompt import (
    InfillInput,
    RawPrompt,
    TextOrTokens,
    build_infill_prompt,
    build_raw_generation,
    detokenize,
    tokenize_raw_prompts,
    tokenize_with_images,
)
from iq_console.api.prompts.sampling_params import SamplingFields
from iq_console.api.prompts.unsupported_params import UNSUPPORTED_WITH_RAW_PROMPT
from scheduler.core.step_plan import Logprob
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import SamplingParams

_NO_SEED = 0xFFFFFFFF
_SETTINGS = (
    *("temperature", "dynatemp_range", "dynatemp_exponent", "top_k", "top_p", "min_p"),
    *("top_n_sigma", "xtc_probability", "xtc_threshold", "typical_p", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau", "mirostat_eta"),
    *("stop", "ignore_eos", "min_keep"),
)


class _Body(SamplingFields, kw_only=True):
    refusals = SamplingFields.refusals | UNSUPPORTED_WITH_RAW_PROMPT

    temperature: Annotated[float, Meta(le=100)] | None = None
    n_probs: Annotated[int, Meta(ge=0, le=100)] = 0
    logprobs: Annotated[int, Meta(ge=0, le=100)] | bool = 0  # It is another name for `n_probs`.
    post_sampling_probs: bool = False
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: Annotated[list[str], Meta(max_length=64)] = []


class _Media(Struct):
    prompt_string: str
    multimodal_data: list[Any] | None = None


class _Completion(_Body, kw_only=True):
    prompt: str | _Media | list[str | int | _Media | list[str | int]]


class _File(Struct):
    text: str
    filename: str = "tmp"


class _Infill(_Body, kw_only=True):
    input_prefix: str | list[str | int]
    input_suffix: str | list[str | int]
    input_extra: Annotated[list[_File], Meta(max_length=1024)] = []
    prompt: str = ""  # the last of the prefix


def _prompts(body: _Completion) -> list[TextOrTokens]:
    """A list with a token in it is one prompt."""
    items = body.prompt if isinstance(body.prompt, list) else [body.prompt]
    plain = [item.prompt_string if isinstance(item, _Media) else item for item in items]
    if not any(isinstance(item, int) for item in plain):
        return [item for item in plain if not isinstance(item, int)]
    return [[part for item in plain for part in (item if isinstance(item, list) else [item])]]


def _parsed(
    prompts: Sequence[RawPrompt], body: _Body, served_model: ServedModel, asked: RequestContext
) -> PreparedRequest:
    body.n_probs = body.n_probs or int(body.logprobs)
    sampling = body.sampling(served_model.codec, body.n_probs or None)
    sampling = replace(sampling, post_sampling=bool(body.n_probs) and body.post_sampling_probs)
    wanted = build_raw_generation(prompts, body, sampling, served_model, asked.caller, "cmpl-")
    return PreparedRequest(
        wanted, partial(_Completions, body, served_model.codec.pieces_with_special)
    )


def complete(asked: RequestContext) -> PreparedRequest:
    body = decode_body(asked.body, _Completion)
    items = body.prompt if isinstance(body.prompt, list) else [body.prompt]
    if media := [item for item in items if isinstance(item, _Media) and item.multimodal_data]:
        if len(items) > 1:
            raise unsupported("multimodal_data", "beside other prompts. Send it by itself.")
        served_model = asked.service.catalog.find(
            body.model, supports=lambda codec: codec.supports_images
        )
        text = media[0].prompt_string
        images = media[0].multimodal_data or ()
        prompt = tokenize_with_images(text, images, served_model, "multimodal_data")
        body.prompt = ""  # The body is kept while the request waits, and must not hold its images.
        return _parsed([prompt], body, served_model, asked)
    served_model = asked.service.catalog.find(body.model)
    return _parsed(
        tokenize_raw_prompts(_prompts(body), body.n, served_model), body, served_model, asked
    )


def fill_in(asked: RequestContext) -> PreparedRequest:
    """An editor sends all that it has, and counts on the server to cut it."""
    body = decode_body(asked.body, _Infill)
    served_model = asked.service.catalog.find(body.model, supports=lambda codec: codec.fim)
    prefix = body.input_prefix
    before = prefix + body.prompt if isinstance(prefix, str) else [*prefix, body.prompt]
    gap = InfillInput(
        before, body.input_suffix, [(file.filename, file.text) for file in body.input_extra]
    )
    context = served_model.context_tokens
    room = context - min(body.cap or context, context // 4)
    return _parsed(
        [build_infill_prompt(gap, served_model, "input_suffix", room)], body, served_model, asked
    )


def settings_of(sampling: SamplingParams, cap: int) -> Json:
    fields = asdict(sampling)
    return {name: fields[name] for name in _SETTINGS} | {
        **dict.fromkeys(("n_predict", "max_tokens"), cap),
        "seed": _NO_SEED if sampling.seed is None else sampling.seed % _NO_SEED,
        "repeat_last_n": sampling.repeat_window,
        "dry_multiplier": sampling.dry.multiplier if sampling.dry else 0.0,
        "n_probs": sampling.top_logprobs or 0,
        "samplers": sampling.order,
    }


class _Completions(ResponseFormatter):
    def __init__(self, body: _Body, spellings: Sequence[bytes], generation: Generation) -> None:
        self._body = body
        self._spellings = spellings
        self._generation = generation
        self._new_lines: set[int] = set()

    async def whole(self) -> Json | list[Json]:
        answers = [self._last(delta) for delta in await self._generation.wholes()]
        return answers if len(answers) > 1 else answers[0]

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for delta in self._generation.deltas():
                chunks = list(self._pieces(delta))
                if delta.finish:
                    chunks.append(self._last(Delta(delta.index, (), (), delta.finish)))
                yield b"".join(map(sse, chunks))
        except ApiError as error:
            yield sse(error_body(error))

    def _common(self, index: int, text: str, logprobs: Sequence[Logprob]) -> Json:
        generation = self._generation
        if "\n" in text:
            self._new_lines.add(index)
        return {
            "index": index,
            "content": text,
            "id_slot": -1,  # a request has no slot of its own
            "tokens_predicted": len(generation.gains[index].tokens),
            "tokens_evaluated": len(generation.tasks[index].tokens),
        } | ({"completion_probabilities": list(map(self._odds, logprobs))} if logprobs else {})

    def _odds(self, logprob: Logprob) -> msgspec.Raw:
        name = "prob" if self._body.post_sampling_probs else "logprob"

        def entry(token: int, value: float) -> Json:
            text = (piece := self._generation.pieces[token]).decode(errors="replace")
            odds = math.exp(value) if name == "prob" else value
            return {"id": token, "token": text, "bytes": list(piece), name: odds}

        others = [entry(*other) for other in logprob.top]
        return raw_json(entry(*logprob[:2]) | {f"top_{name}s": others})

    def _pieces(self, delta: Delta) -> Iterator[Json]:
        """With probabilities, each token has a chunk, so that a client can colour its text."""
        count = len(delta.tokens)
        starts = range(count) if delta.logprobs else range(bool(delta.tokens or delta.parts))
        for start in starts:
            own = slice(start, None if start == starts[-1] else start + 1)
            chunk = self._common(delta.index, "".join(delta.texts[own]), delta.logprobs[own])
            chunk |= {"tokens": delta.tokens[own], "stop": False}
            if self._body.timings_per_token:
                chunk["timings"] = self._generation.speeds(delta.index)
            yield chunk

    def _last(self, delta: Delta) -> Json:
        generation = self._generation
        index = delta.index
        task = generation.tasks[index]
        result = generation.results[index]
        tokens = generation.gains[index].tokens
        sampling = task.sampling
        limit = result.reason == "length"
        fields = self._common(index, join_text(delta.parts, "content"), delta.logprobs) | {
            "tokens": delta.tokens if self._body.return_tokens else [],
            "stop": True,
            "model": generation.model,
            "generation_settings": settings_of(sampling, generation.caps[index]),
            "prompt": detokenize(task.tokens, self._spellings),
            "has_new_line": index in self._new_lines,
            "truncated": len(task.tokens) + len(tokens) >= generation.context_tokens,
            "stop_type": "word" if result.stop_string else "limit" if limit else "eos",
            "stopping_word": result.stop_string,
            "tokens_cached": len(task.tokens) + max(0, len(tokens) - 1),
            "timings": generation.speeds(index),
            "inferqueue": generation.timing(),
        }
        return _only(self._body.response_fields, fields) if self._body.response_fields else fields


def _only(paths: Sequence[str], fields: Json) -> Json:
    found = {}
    for path in paths:
        value: Any = fields
        for name in path.split("/"):
            value = value.get(name) if isinstance(value, dict) else None
        if value is not None:
            found[path] = value
    return found
