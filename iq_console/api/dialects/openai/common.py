"""The fields that all of OpenAI's endpoints share."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from iq_console.api.bodies import MAX_ANSWERS
from iq_console.api.errors import ApiError
from scheduler.backends.engine import Codec
from scheduler.task import Sampling, Task

Cap = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=256)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Common(Struct, kw_only=True):
    model: Any = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: Annotated[int, Meta(ge=-1)] = -1  # llama-server's "no limit"
    max_completion_tokens: Cap | None = None
    max_output_tokens: Cap | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] = []
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    logit_bias: Annotated[
        dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    ignore_eos: bool = False
    prompt_cache_key: Any = None

    def __post_init__(self) -> None:
        if self.max_tokens == 0:
            raise ApiError(400, "`max_tokens` must be at least 1.", "invalid_value", "max_tokens")

    @property
    def cap(self) -> int | None:
        return (
            self.max_output_tokens or self.max_completion_tokens or max(0, self.max_tokens) or None
        )

    def sampling(self, codec: Codec, top_logprobs: int | None) -> Sampling:
        """What the request leaves out is as the model's makers set it."""
        vocabulary = len(codec.pieces)
        if not all(0 <= token < vocabulary for token in self.logit_bias):
            message = f"`logit_bias` names a token outside 0 to {vocabulary - 1}."
            raise ApiError(400, message, "invalid_value", "logit_bias")
        given: dict[str, Any] = {
            name: max(0, value)
            for name in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")
            if (value := getattr(self, name)) is not None
        }
        return replace(
            codec.defaults,
            **given,
            seed=None if self.seed == -1 else self.seed,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self.logit_bias,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
        )

    def answers(self, task: Task) -> list[Task]:
        """The task, once for each of `n`. Seeded answers must not all be the same."""
        seed = task.sampling.seed
        task = replace(task, max_tokens=self.cap, streams=self.stream)
        return [
            task if seed is None else replace(task, sampling=replace(task.sampling, seed=seed + n))
            for n in range(self.n)
        ]
