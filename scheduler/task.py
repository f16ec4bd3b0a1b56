"""A request as plain data: its tokens, its sampling parameters and its caller.

Each of the HTTP APIs builds a `Task`, and the same object travels through the service to the
engine. The scheduling core never sees it, and keeps records of its own under the request's id.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from scheduler.core.events import Origin
from scheduler.core.settings import DEFAULT_CROWD
from scheduler.core.step_plan import KVPayload
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.predictors.prompt_features import PromptSummary

# llama.cpp takes this seed, LLAMA_DEFAULT_SEED, for a random one. Any other is used modulo this.
RANDOM_SEED = 0xFFFFFFFF
# No repetition penalty looks back further than this many tokens.
MAX_PENALTY_WINDOW = 4096
# This is the order of llama.cpp's own sampler chain.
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
# llama.cpp also accepts these names for the samplers above.
_SAMPLER_ALIASES = {
    "temp": "temperature",
    "nucleus": "top_p",
    "topk": "top_k",
    "topp": "top_p",
    "minp": "min_p",
    "typ": "typ_p",
    "typical": "typ_p",
    "typical_p": "typ_p",
}


def normalize_sampler_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the names that `DEFAULT_SAMPLER_ORDER` uses, given any of llama.cpp's spellings."""
    lowered = (name.lower().replace("-", "_") for name in names)
    return tuple(_SAMPLER_ALIASES.get(name, name) for name in lowered)


class DryParams(NamedTuple):
    """The settings of the DRY sampler, which penalizes a token that extends a repeated run."""

    multiplier: float
    base: float  # The penalty is multiplied by this for each further token of the run.
    allowed_length: int  # A repeated run up to this long is not penalized.
    window: int  # How many tokens back it looks.
    breakers: tuple[str, ...]  # A run does not continue across any of these strings.


class ReasoningBudget(NamedTuple):
    """A limit on an answer's reasoning, after which the model is made to close it and answer."""

    tokens: int
    stage: AnswerStage  # Where the prompt leaves off, which may be inside the reasoning already.
    tools: tuple[str, ...] = ()  # A call of one of these tools is never cut short.


class SamplingParams(Struct, frozen=True, kw_only=True):
    """How an answer's tokens are chosen, and what ends it.

    The fields down to `order` are llama.cpp's samplers, with llama-server's defaults.
    """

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
    keep_special_tokens: bool = False  # Control tokens are spelled out in the answer's text.
    ignore_eos: bool = False
    top_logprobs: int | None = None  # How many alternatives each token lists. None asks for none.
    post_sampling: bool = False  # Log-probabilities are taken after the samplers, not before.
    grammar: str | None = None  # The source of a grammar that the answer must follow.
    min_indent: int = 0  # A line that is indented by less than this ends the answer.
    last_line_s: float = 0.0  # This long after the first token, the next newline ends the answer.
    budget: ReasoningBudget | None = None
    # An exact length that the scheduler is not told, for replaying a workload's true lengths.
    forced_tokens: int | None = None

    @property
    def may_end_at_any_token(self) -> bool:
        """Whether end-of-sequence is never banned, by a grammar, `min_tokens` or the like."""
        return not (self.grammar or self.min_tokens or self.ignore_eos or self.forced_tokens)


class Caller(Struct, frozen=True, kw_only=True):
    """Who sent a request, which decides its fair share and whose cached prefixes it may reuse."""

    tenant: str = "local"
    service_class: str = "default"
    key_class: str = ""  # The API key's own class, if the request asked for a lower one.
    weight: float = 1.0
    max_people: float = DEFAULT_CROWD  # The key's end users get at most this many fair shares.
    cache_scope: str | None = ""  # The prefix cache's salt. None turns reuse off.
    origin: Origin = "typed"
    key_id: str = ""  # The hash of the API key, so that revoking the key can cancel the request.


class ConversationHints(Struct, frozen=True, kw_only=True):
    """Clues to which conversation a request belongs to, besides its prompt's prefix.

    The router uses them to follow a conversation from one request to the next.
    """

    key: str = ""  # The client's own name for the conversation, if it gave one.
    opening: int = 0  # A hash of the chat's first user message.
    continues: bool = False  # Whether the chat holds an earlier answer.


class ImageInput(NamedTuple):
    """An image in a prompt."""

    start: int  # The index in the prompt of the image's first token.
    data: bytes  # The image file, as the client sent it.


class ForwardedRequest(Struct, frozen=True, kw_only=True):
    """A request for an upstream's model, as the client sent it, but for its credentials."""

    route: str  # The path of one of the upstream's inference routes.
    fields: dict[str, bytes]  # The JSON of each of the body's top-level fields.
    headers: dict[str, str] = {}
    answers: int = 1  # How many answers the upstream generates for it at once.


class Task(Struct, frozen=True, kw_only=True):
    """One tokenized request: to generate an answer, or to embed or rerank some inputs."""

    tokens: Sequence[int]  # A long prompt is an `array`, which takes far less memory than a list.
    prompt_summary: PromptSummary = PromptSummary("", 0)  # The length predictor's input.
    model: str = ""  # An empty name means the default model.
    model_version: int = 0  # The `ServedModel.version` whose tokenizer made the tokens.
    # Where each input ends in `tokens`. Only a task that embeds or reranks has any.
    input_ends: Sequence[int] = ()
    # For reranking, where the document starts within each input, after the query.
    document_starts: Sequence[int] = ()
    images: tuple[ImageInput, ...] = ()
    image_tokens: int = 0  # How many of the tokens stand for images.
    caller: Caller = Caller()
    sampling: SamplingParams = SamplingParams()
    max_tokens: int | None = None
    streams: bool = False
    # The part of a chat's answer in which the prompt leaves off. It is None for a raw completion.
    stage: AnswerStage | None = None
    tools: tuple[str, ...] = ()  # The names of the tools that the answer may call.
    last_message_end: int = 0  # How many tokens there are up to the end of a chat's last message.
    conversation: ConversationHints = ConversationHints()
    request_id: str = ""  # The id that the client is given.
    waited_for_restart: bool = False  # A restart has delayed it, so no queue limit applies.
    predicted_output: Sequence[int] = ()  # The answer that the client expects, as a draft source.
    # A request that migrates from another replica has its answer so far, and perhaps its KV cache.
    resumed_tokens: Sequence[int] = ()
    kv_payload: KVPayload | None = None
    # An upstream is sent this, and tokenizes it itself. The `tokens` are then only an estimate.
    forwarded: ForwardedRequest | None = None

    @property
    def is_chat(self) -> bool:
        """Whether the output is parsed for reasoning and tool calls, unlike a raw completion."""
        return self.stage is not None

    @property
    def answers(self) -> int:
        """How many answers the task has. Only an upstream is given several in one task."""
        return self.forwarded.answers if self.forwarded else 1

    @property
    def is_embedding_or_rerank(self) -> bool:
        """Whether the task asks for embeddings or reranking scores, and generates no tokens."""
        return bool(self.input_ends)

    @property
    def has_forced_length(self) -> bool:
        """Whether the answer's length was set beforehand, and not left to the model."""
        sampling = self.sampling
        if self.max_tokens is not None and sampling.min_tokens >= self.max_tokens:
            return True
        is_forced = sampling.ignore_eos or sampling.forced_tokens is not None
        return is_forced or self.is_embedding_or_rerank

    @property
    def has_natural_length(self) -> bool:
        """Whether the model alone ends the answer, so the length predictor may train on it."""
        return not (self.has_forced_length or self.sampling.min_tokens)
