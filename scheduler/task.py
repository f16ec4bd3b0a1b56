"""A request as plain data: the same from the dialect that reads it to the engine that runs it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from scheduler.core.events import Origin
from scheduler.core.settings import DEFAULT_CROWD
from scheduler.core.step_plan import KVPayload
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.predictors.prompt_features import PromptSummary

MAX_PENALTY_WINDOW = 4096  # the most tokens that a penalty looks back
DEFAULT_SAMPLER_ORDER = (
    "dry",
    "top_n_sigma",
    "top_k",
    "typ_p",
    "top_p",
    "min_p",
    "xtc",
    "temperature",
)
_SAMPLER_ALIASES = {"temp": "temperature", "nucleus": "top_p", "topk": "top_k", "topp": "top_p"}
_SAMPLER_ALIASES |= {"minp": "min_p", "typ": "typ_p", "typical": "typ_p", "typical_p": "typ_p"}


def normalize_sampler_names(names: Iterable[str]) -> tuple[str, ...]:
    """From any of llama.cpp's spellings."""
    plain = (name.lower().replace("-", "_") for name in names)
    return tuple(_SAMPLER_ALIASES.get(name, name) for name in plain)


class DryParams(NamedTuple):
    """A penalty on going on with a run of tokens that has been written before."""

    multiplier: float
    base: float
    allowed_length: int
    window: int
    breakers: tuple[str, ...]


class ReasoningBudget(NamedTuple):
    """For thinking."""

    tokens: int
    stage: AnswerStage
    tools: tuple[str, ...] = ()  # a call of one is never cut short


class SamplingParams(Struct, frozen=True, kw_only=True):
    """The defaults are llama-server's, for a model that names none."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    repeat_penalty: float = 1.0
    repeat_window: int = 64
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    min_keep: int = 0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry: DryParams | None = None
    order: tuple[str, ...] = DEFAULT_SAMPLER_ORDER
    logit_bias: dict[int, float] = {}
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()  # Each of these ends an answer, as an end token does.
    include_stop: bool = False  # The stop string or token stays in the answer's text.
    min_tokens: int = 0  # No end token, stop token or stop string counts before so many tokens.
    spells_controls: bool = False  # Control tokens are spelled out in the answer's text.
    ignore_eos: bool = False
    top_logprobs: int | None = None
    post_sampling: bool = False  # logprobs are of what the samplers left, and not the model's own
    grammar: str | None = None  # its source, for `Codec.compile`
    min_indent: int = 0  # a line that is indented less ends the answer
    last_line_s: float = 0.0  # so long after its first token, the end of a line does
    budget: ReasoningBudget | None = None
    forced_tokens: int | None = None  # an exact length that the scheduler is not told

    @property
    def may_end_at_any_token(self) -> bool:
        """Whether an end token may come at any point."""
        return not (self.grammar or self.min_tokens or self.ignore_eos or self.forced_tokens)


class Caller(Struct, frozen=True, kw_only=True):
    tenant: str = "local"
    service_class: str = "default"
    key_class: str = ""  # its key's own, if it asked for a lower one
    weight: float = 1.0
    crowd: float = DEFAULT_CROWD
    cache_scope: str | None = ""  # prefixes are shared within one; None turns reuse off
    origin: Origin = "typed"
    key_id: str = ""  # The hash of its API key, so that revoking the key can end it.


class ConversationHints(Struct, frozen=True, kw_only=True):
    """What tells one from another, beyond the prompt's prefix."""

    key: str = ""  # the client's own
    opening: int = 0  # a hash of a chat's first user message
    continues: bool = False  # the chat holds an earlier answer


class ImageInput(NamedTuple):
    start: int  # its first token, in the prompt
    data: bytes  # as its client sent it


class Task(Struct, frozen=True, kw_only=True):
    tokens: Sequence[int]  # an array, where it may be long
    prompt_summary: PromptSummary = PromptSummary("", 0)  # what its length is predicted from
    model: str = ""  # with none, the catalog's first
    model_version: int = 0  # of the model's listing, whose codec made the tokens
    input_ends: Sequence[
        int
    ] = ()  # where each input ends, if it embeds or reranks and has no answer
    document_starts: Sequence[int] = ()  # within each input, if it is a query and a document
    images: tuple[ImageInput, ...] = ()
    image_tokens: int = 0
    caller: Caller = Caller()
    sampling: SamplingParams = SamplingParams()
    max_tokens: int | None = None
    streams: bool = False
    stage: AnswerStage | None = (
        None  # Where a chat's prompt leaves off. With none, the answer is raw.
    )
    tools: tuple[str, ...] = ()  # The names of those that it may call.
    last_message_end: int = 0  # the tokens up to the end of a chat's last message
    conversation: ConversationHints = ConversationHints()
    request_id: str = ""  # as its client is told
    predicted_output: Sequence[int] = ()  # what its client expects the answer to be
    # Where it goes on from another replica:
    resumed_tokens: Sequence[int] = ()
    kv_payload: KVPayload | None = None

    @property
    def is_chat(self) -> bool:
        """Whether its text is read as a chat format, so that special tokens stay, as marks."""
        return self.stage is not None

    @property
    def has_tools(self) -> bool:
        return bool(self.tools)

    @property
    def has_forced_length(self) -> bool:
        """Whether its length was set beforehand."""
        sampling = self.sampling
        if self.max_tokens is not None and sampling.min_tokens >= self.max_tokens:
            return True
        return bool(self.input_ends) or sampling.ignore_eos or sampling.forced_tokens is not None

    @property
    def has_natural_length(self) -> bool:
        """Whether the model alone chooses where it ends, so that a predictor may learn from it."""
        return not (self.has_forced_length or self.sampling.min_tokens)
