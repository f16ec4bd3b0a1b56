"""What both kinds of completion share: a list of choices, whole or in chunks."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import ClassVar

from iq_console.api.dialects.openai.common import Common
from iq_console.api.errors import ApiError
from iq_console.api.generation import Delta, Generation
from iq_console.api.reply import Json, sse
from scheduler.models.chat.parts import Part, Text


def joined(parts: Sequence[Part], kind: str) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.kind == kind)


class Choices:
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Common, generation: Generation) -> None:
        self.generation = generation
        self._include_usage = bool(body.stream_options.include_usage)

    def choice(self, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        prompt, cached, output = self.generation.counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        generation = self.generation
        head = {"id": generation.id, "object": kind, "created": generation.created}
        return head | {"model": generation.model, "choices": choices}

    async def whole(self) -> Json:
        generation = self.generation
        deltas: list[list[Delta]] = [[] for _ in generation.tasks]
        async for delta in generation.deltas():
            deltas[delta.index].append(delta)
        merged = (
            Delta(
                index,
                [part for delta in own for part in delta.parts],
                [logprob for delta in own for logprob in delta.logprobs],
                own[-1].finish,
            )
            for index, own in enumerate(deltas)
        )
        body = self._envelope(self.whole_object, [self.choice(delta, False) for delta in merged])
        return body | {"usage": self._usage(), "inferqueue": generation.timing()}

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
                    self._envelope(self.chunk_object, [self.choice(s, True)]) | usage for s in steps
                ]
                if not unfinished:
                    chunks[-1]["inferqueue"] = generation.timing()
                yield b"".join(map(sse, chunks))
        except ApiError as error:
            yield sse(error.body)
            return
        last = self._envelope(self.chunk_object, []) | {"usage": self._usage()}
        yield (sse(last) if self._include_usage else b"") + b"data: [DONE]\n\n"
