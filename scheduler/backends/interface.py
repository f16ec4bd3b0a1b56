"""What a replica needs of something that generates text."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from scheduler.core.cost_model import CostModel
from scheduler.core.events import ModelInfo, Source
from scheduler.core.settings import ModelKind, OffloadSize
from scheduler.core.step_plan import StepPlan, StepResult
from scheduler.models.chat.chat_format import ChatFormat
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.image_decoding import Image
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.models.sizing.fit_to_memory import LoadOptions
from scheduler.task import SamplingParams, Task

Pooling = Literal["mean", "cls", "last"]


@dataclass(frozen=True, kw_only=True)
class EngineOptions(LoadOptions):
    model: str | None = None
    name: str = ""  # with none, its file's
    threads: int | None = None
    chat_template: Path | None = None
    mmproj: Path | None = None
    draft: str | None = None  # named as a model is
    pooling: Pooling | None = None  # overrides the GGUF's, for a model that embeds
    parameters: SamplingDefaults = SamplingDefaults()  # noqa: RUF009  (it is frozen)
    modelfile_template: str | None = None  # in Jinja; `open_codec` sets it, for other replicas


class Compiled:
    """A part of a sampler that is slow to make. Its codec finds it again while anyone holds it."""

    def __init__(self, made: Any) -> None:
        self.native = made


class ModelCard(NamedTuple):
    """What a client may be told of a model."""

    file: str = ""  # without its folder
    size_bytes: int = 0
    modified_at: float = 0.0
    architecture: str = "mock"
    size_label: str = ""
    quantization: str = ""
    template: str = ""
    bos_text: str = ""
    eos_text: str = ""
    default_system_prompt: str = ""  # for a chat that brings none
    preset_messages: tuple[Message, ...] = ()  # that begin every chat, after its system prompt
    default_max_tokens: int | None = None  # for a request that sets no limit
    notices: tuple[str, ...] = ()  # for the operator, on what a Modelfile asks in vain
    dimensions: int = 0  # of its vectors
    rerank_template: str = ""  # a reranker's prompt, with {query} and {document} in it

    @property
    def name(self) -> str:
        return re.sub(r"(-00001-of-\d+)?\.gguf$", "", self.file) or "mock"


class FimTokens(NamedTuple):
    """The tokens of fill-in-the-middle. With no `middle`, the suffix comes first."""

    prefix: int
    suffix: int
    middle: int | None
    repo: int | None = None
    file: int | None = None


class Codec(Protocol):
    """Between text and tokens. Safe to call from any thread."""

    pieces: Sequence[bytes]  # each token's text; nothing for a control token
    pieces_with_special: Sequence[bytes]  # the same, with control tokens spelled out
    bos_tokens: Sequence[int]  # what a prompt begins with
    chat: ChatFormat
    default_sampling: SamplingParams
    card: ModelCard
    fim: FimTokens | None
    kind: ModelKind
    supports_images: bool  # it has a projector for images
    text_affixes: tuple[Sequence[int], Sequence[int]]  # of an input that it embeds
    pair_affixes: Sequence[Sequence[int]]  # before, between and after a query and a document

    def encode(self, text: str) -> list[int]: ...

    def encode_part(self, text: str, controls: bool) -> array[int]:
        """With no `start`. Without `controls`, what spells a special token stays text."""

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        """Within a `scope`, what an earlier prompt held need not be tokenized again."""

    def encode_image(self, image: Image) -> array[int]: ...

    def encode_continuation(self, text: str, scope: str | None = None) -> array[int]:
        """The tokens of text that follows other text."""

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]: ...

    def compile_grammar(self, lark: str) -> Compiled: ...

    def prepare_sampling(self, sampling: SamplingParams) -> list[Compiled]:
        """Makes its slow parts on this thread, so that the worker need not."""


class Engine(Protocol):
    """Only one thread may call it at a time."""

    source: Source
    info: ModelInfo
    prior_cost: CostModel
    step_tokens: int
    cached_prefixes: int
    offload_size: OffloadSize | None

    @property
    def codec(self) -> Codec: ...

    def add_request(self, id: int, task: Task) -> None: ...

    def remove_request(self, id: int) -> None:
        """Its cells stay until a plan drops them."""

    def execute(self, plan: StepPlan) -> StepResult: ...

    def gpu_usage(self) -> tuple[int, int, int] | None:
        """Bytes used, bytes in all and percent busy, over the devices that hold the model."""

    def unload(self) -> None:
        """Free the model. It keeps its requests, and its pages in host memory."""

    def reload(self) -> None: ...

    def close(self) -> None: ...


RequestTokens = Mapping[
    int, tuple[Sequence[int], str | None]
]  # requests' tokens, and their cache scopes


class Drafter(Protocol):
    """A draft model."""

    cost: CostModel

    def warm_up(self) -> None: ...

    def begin_step(self, texts: RequestTokens) -> dict[int, int]:
        """Begins a step. For each that it has room for, the tokens that it has yet to read."""

    def prefill(self, id: int, most: int) -> None: ...

    def propose(self, drafts: Mapping[int, Sequence[int]]) -> dict[int, tuple[int, float]]:
        """The token after each of this step's drafts so far, and how sure it is of that."""


@runtime_checkable
class Speculating(Protocol):
    """An engine that checks a plan's drafts. With no `draft_rows` it must be given none."""

    draft_rows: int

    @property
    def drafter(self) -> Drafter | None: ...

    def request_tokens(self, ids: Iterable[int]) -> RequestTokens:
        """Of those without images."""

    def in_vocabulary(self, tokens: Sequence[int]) -> bool:
        """Whether all are in its vocabulary."""

    def truncate(self, id: int, cells: int) -> None:
        """Leave a request only so many cells."""
