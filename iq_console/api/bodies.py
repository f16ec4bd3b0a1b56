"""Reads a request's body within the limits, and the fields that every endpoint shares."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import anyio
import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request

from iq_console.api.errors import ApiError, unsupported
from scheduler.backends.engine import Codec, Sampling

MAX_BODY_BYTES = 4 << 20
MAX_DEPTH = 64
MAX_MESSAGES = 2000
MAX_ANSWERS = 16
_UPLOAD_S = 30.0

Cap = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=256)]
Body = TypeVar("Body", bound=Struct)

# Other servers' ways to constrain an answer. Ignoring one would return what was not asked for.
_CONSTRAINTS = (
    *("grammar", "json_schema", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)


class StreamOptions(Struct):
    include_usage: bool | None = None


class Common(Struct, kw_only=True):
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


async def read_body(request: Request) -> bytearray:
    too_large = ApiError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(_UPLOAD_S):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
        return body
    raise ApiError(408, f"The body took over {_UPLOAD_S:g} s to arrive.", "timeout")


def parse(body: bytearray, kind: type[Body], refused: dict[str, str]) -> Body:
    """Null stands for a field's default. `refused` has the fields that cannot be obeyed."""
    too_deep = ApiError(400, f"The body nests over {MAX_DEPTH} levels deep.", "invalid_json")
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not a JSON object: {error}.", "invalid_json") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        children = (
            c for node in level for c in (node.values() if isinstance(node, dict) else node)
        )
        level = [child for child in children if child and isinstance(child, dict | list)]
    if level:
        raise too_deep
    for name, why in (dict.fromkeys(_CONSTRAINTS, "use `response_format`.") | refused).items():
        if fields.get(name):
            raise unsupported(name, why)
    return convert({name: value for name, value in fields.items() if value is not None}, kind)


def convert(value: Any, kind: type[Body], param: str | None = None) -> Body:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        param = param or (named[1] if named else None)
        raise ApiError(
            400, f"Invalid `{param}`: {str(error)[:300]}.", "invalid_value", param
        ) from None
