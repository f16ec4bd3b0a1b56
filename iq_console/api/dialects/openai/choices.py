"""What both kinds of completion share: a list of choices, whole or in chunks."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import ClassVar

from msgspec import Struct, field

from iq_console.api.dialects.openai.errors import error_body
from iq_console.api.endpoint import Json, ResponseFormatter, sse
from iq_console.api.errors import ApiError
from iq_console.api.generation import Delta, Generation
from iq_console.api.http.json_decoding import UnsupportedField
from iq_console.api.prompts.reasoning_params import ReasoningFields
from iq_console.api.prompts.sampling_params import TopLogprobs
from iq_console.api.prompts.unsupported_params import TOKEN_ID_FIELDS


class _StreamOptions(Struct):
    include_usage: bool | None = None


class ChoicesBody(ReasoningFields, kw_only=True):
    refusals: ClassVar[dict[str, UnsupportedField]] = {
        **{
            name: why
            for name, why in ReasoningFields.refusals.items()
            if name not in TOKEN_ID_FIELDS
        },
        "post_sampling_probs": UnsupportedField("use /completion."),
    }

    n_probs: TopLogprobs = 0  # It is llama-server's name for `top_logprobs`.
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    timings_per_token: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class Choices(ResponseFormatter):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, generation: Generation) -> None:
        self.generation = generation
        self._include_usage = bool(body.stream_options.include_usage)
        self._always_timed = body.timings_per_token
        self.returns_ids = body.return_token_ids
        self.names_by_id = body.return_tokens_as_token_ids
        # A client that wants ids pairs them with logprobs, so a token with no text gets one too.
        self.shows_every_token = self.returns_ids or self.names_by_id
        self._ids_sent: dict[int, int] = {}  # by answer

    def choice(self, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def token_ids(self, index: int) -> Json:
        """vLLM's fields for the ids of an answer that have yet to be sent, and of its prompt."""
        if not self.returns_ids:
            return {}
        tokens = self.generation.gains[index].tokens
        fields: Json = {"token_ids": tokens[self._ids_sent.get(index, 0) :]}
        if index not in self._ids_sent:
            fields["prompt_token_ids"] = list(self.generation.tasks[index].tokens)
        self._ids_sent[index] = len(tokens)
        return fields

    def _usage(self) -> Json:
        prompt, cached, output = self.generation.counts()
        details = {"reasoning_tokens": self.generation.thought_tokens}
        if self.generation.tasks[0].predicted_output:
            own = [result.drafts.from_prediction for result in self.generation.results.values()]
            drafted, accepted = map(sum, zip(*own, strict=True))
            details["accepted_prediction_tokens"] = accepted
            details["rejected_prediction_tokens"] = drafted - accepted
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": details,
        }

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        generation = self.generation
        head = {"id": generation.id, "object": kind, "created": generation.created}
        return head | {"model": generation.model, "choices": choices}

    async def whole(self) -> Json:
        generation = self.generation
        choices = [self.choice(delta, False) for delta in await generation.wholes()]
        figures = {"timings": generation.speeds(), "inferqueue": generation.timing()}
        return self.envelope(self.whole_object, choices) | {"usage": self._usage(), **figures}

    async def stream(self) -> AsyncIterator[bytes]:
        generation = self.generation
        unfinished = len(generation.tasks)
        usage: Json = {"usage": None} if self._include_usage else {}
        try:
            async for delta in generation.deltas():
                steps = [Delta(delta.index, delta.parts, delta.logprobs, None)]
                if delta.finish:
                    # Clients expect the reason in a chunk of its own.
                    steps = steps[: bool(delta.parts or delta.logprobs)]
                    steps.append(Delta(delta.index, (), (), delta.finish))
                    unfinished -= 1
                chunks = [
                    self.envelope(self.chunk_object, [self.choice(s, True)]) | usage for s in steps
                ]
                if self._always_timed or not unfinished:
                    chunks[-1]["timings"] = generation.speeds(delta.index)
                if not unfinished:
                    chunks[-1]["inferqueue"] = generation.timing()
                yield b"".join(map(sse, chunks))
        except ApiError as error:
            yield sse(error_body(error))
            return
        last = self.envelope(self.chunk_object, [])
        last |= {"usage": self._usage(), "timings": generation.speeds()}
        yield (sse(last) if self._include_usage else b"") + b"data: [DONE]\n\n"
