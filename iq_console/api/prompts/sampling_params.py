"""Reads a request's sampling parameters and output limits, under every name that clients use.

`SamplingFields` is the base of each API's request body. It accepts the fields of OpenAI,
llama-server, vLLM and SGLang, and converts them to the scheduler's `SamplingParams`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from iq_console.api.errors import invalid_grammar, invalid_value, unsupported_parameter
from iq_console.api.http.json_decoding import MAX_ANSWERS, UnsupportedField
from iq_console.api.output.answer_parser import ParseOptions, ReasoningFormat
from iq_console.api.prompts.conversation_hints import hash_client_key
from iq_console.api.prompts.unsupported_params import UNSUPPORTED_SAMPLING_FIELDS
from iq_console.api.submit_and_receive import GenerationRequest
from scheduler.backends.interface import Codec
from scheduler.errors import RequestError
from scheduler.models.chat.grammar import gbnf_to_lark
from scheduler.task import (
    DEFAULT_SAMPLER_ORDER,
    MAX_PENALTY_WINDOW,
    RANDOM_SEED,
    Caller,
    DryParams,
    SamplingParams,
    Task,
    normalize_sampler_names,
)

_MAX_LISTED_TOKENS = 1024  # This limits `logit_bias` and `stop_token_ids`.
# A banned token's bias is finite, so that a request that bans every token still gets one.
_MAX_BIAS = 1000.0
_DEFAULT_DRY_BASE = 1.75
# A larger count of tokens means the same, and might not fit the 64 bits of a restart's messages.
_MAX_COUNT = 1 << 30
_KNOWN_SAMPLERS = (*DEFAULT_SAMPLER_ORDER, "adaptive_p", "penalties", "infill", "tfs_z")
# llama.cpp also accepts an order of samplers as a string with one letter for each.
_SAMPLER_BY_LETTER = dict(zip("dskypmxtaeif", _KNOWN_SAMPLERS, strict=True))
_REASONING_BUDGET_FIELDS = (
    "reasoning_budget_tokens",
    "thinking_budget_tokens",
    "thinking_token_budget",
)
# `SamplingParams` has these fields under the same names.
_COPIED_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "top_n_sigma",
    "min_keep",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "dynatemp_range",
    "dynatemp_exponent",
    "xtc_probability",
    "xtc_threshold",
    "mirostat_tau",
    "mirostat_eta",
)

TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_AnswerCount = Annotated[int, Meta(ge=1, le=MAX_ANSWERS)]
_MaxTokens = Annotated[int, Meta(ge=-2)]  # A negative value means no limit.
_MinTokens = Annotated[int, Meta(ge=0, le=_MAX_COUNT)]
_CountOrUnlimited = Annotated[int, Meta(ge=-1)]
_Probability = Annotated[float, Meta(ge=0, le=1)]
_UpTo100 = Annotated[float, Meta(ge=0, le=100)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepeatPenalty = Annotated[float, Meta(ge=0.01, le=10)]
_MirostatMode = Annotated[int, Meta(ge=0, le=2)]
_ShortText = Annotated[str, Meta(max_length=256)]
_ShortTexts = Annotated[list[_ShortText], Meta(max_length=32)]
_DryBreakers = Annotated[list[Annotated[str, Meta(max_length=40)]], Meta(max_length=64)]
# OpenAI's `logit_bias` is an object, and llama-server's is a list of pairs. False bans a token.
_BiasObject = Annotated[
    dict[_ShortText, Annotated[float, Meta(ge=-100, le=100)] | bool],
    Meta(max_length=_MAX_LISTED_TOKENS),
]
_BiasPairs = Annotated[
    list[tuple[int | _ShortText, float | bool]], Meta(max_length=_MAX_LISTED_TOKENS)
]


class SamplingFields(Struct, kw_only=True):
    """The sampling parameters and output limits in a request's body, for all of the APIs.

    Many fields are synonyms from other servers, such as llama-server's `n_cmpl` for `n`, and
    `__post_init__` merges them. A sampling field that is None takes the model's own default.
    """

    unsupported_fields: ClassVar[dict[str, UnsupportedField]] = UNSUPPORTED_SAMPLING_FIELDS

    model: Any = ""
    stream: bool = False
    service_tier: Any = None

    # These fields set the number of answers, and their length.
    n: _AnswerCount = 1
    n_cmpl: _AnswerCount | None = None
    best_of: int = 1
    max_tokens: _MaxTokens | None = None
    max_completion_tokens: _MaxTokens | None = None
    max_output_tokens: _MaxTokens | None = None
    n_predict: _MaxTokens | None = None
    max_new_tokens: _MaxTokens | None = None
    min_tokens: _MinTokens = 0
    min_new_tokens: _MinTokens = 0

    # These fields say where an answer stops.
    stop: _ShortText | _ShortTexts | None = None
    stop_sequences: _ShortTexts | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=_MAX_LISTED_TOKENS)] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    n_indent: Annotated[int, Meta(ge=0, le=1 << 20)] = 0  # A line with less indent ends it.
    t_max_predict_ms: Annotated[float, Meta(le=1e12)] = 0.0  # After this, a newline ends it.

    # These fields configure the samplers.
    seed: int | None = None
    sampling_seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    do_sample: bool = True
    top_p: _Probability | None = None
    top_k: _CountOrUnlimited | None = None
    min_p: _Probability | None = None
    typical_p: _UpTo100 | None = None
    typical: _UpTo100 | None = None
    top_n_sigma: Annotated[float, Meta(ge=-1, le=100)] | None = None
    min_keep: Annotated[int, Meta(ge=0)] | None = None
    dynatemp_range: _UpTo100 | None = None
    dynatemp_exponent: _UpTo100 | None = None
    xtc_probability: _UpTo100 | None = None
    xtc_threshold: _UpTo100 | None = None
    mirostat: _MirostatMode | bool | None = None
    mirostat_mode: _MirostatMode | None = None
    mirostat_tau: _UpTo100 | None = None
    mirostat_eta: _UpTo100 | None = None
    samplers: _ShortTexts | _ShortText | None = None
    adaptive_target: float = -1.0
    logit_bias: _BiasObject | _BiasPairs = {}

    # These fields penalize repetition.
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repeat_penalty: _RepeatPenalty | None = None
    repetition_penalty: _RepeatPenalty | None = None
    repeat_last_n: _CountOrUnlimited | None = None
    penalize_newline: bool = True
    dry_multiplier: _UpTo100 = 0.0
    dry_base: _UpTo100 = _DEFAULT_DRY_BASE
    dry_allowed_length: Annotated[int, Meta(ge=0, le=1 << 20)] = 2
    dry_penalty_last_n: _CountOrUnlimited = 64
    # Some clients send this list as a string of JSON.
    dry_sequence_breakers: _DryBreakers | _ShortText = '["\\n", ":", "\\"", "*"]'

    # These fields limit reasoning, and say where it is returned.
    reasoning_budget_tokens: _CountOrUnlimited = -1
    thinking_budget_tokens: _CountOrUnlimited = -1
    thinking_token_budget: _CountOrUnlimited = -1
    include_reasoning: bool = True
    separate_reasoning: bool = True
    reasoning_format: Any = "auto"

    # These are llama-server's fields for structured output and adapters.
    grammar: Any = ""
    grammar_lazy: Any = False
    json_schema: Any = None
    lora: Any = None

    # These fields control the prefix cache.
    cache_prompt: bool | int = True
    cache_salt: str = ""
    prompt_cache_key: Any = None

    def __post_init__(self) -> None:
        self.n = self.n_cmpl or self.n
        self.stop = self.stop_sequences or self.stop
        self.min_tokens = self.min_tokens or self.min_new_tokens
        if self.seed is None:
            self.seed = self.sampling_seed
        if self.typical_p is None:
            self.typical_p = self.typical
        if self.mirostat is None:
            self.mirostat = self.mirostat_mode
        if not self.do_sample:
            self.temperature = 0.0
        if self.repeat_penalty is None:
            self.repeat_penalty = self.repetition_penalty
            # vLLM's penalty covers the whole prompt and answer, and llama.cpp's a short window.
            if self.repetition_penalty not in (None, 1) and self.repeat_last_n is None:
                self.repeat_last_n = -1
        if not isinstance(self.json_schema, dict | None):
            if self.json_schema:
                raise invalid_value("json_schema", "it must be an object")
            self.json_schema = None

    @property
    def _given_output_limits(self) -> list[int]:
        """The values of `max_tokens` and its synonyms that were sent, in order of precedence."""
        limits = (
            self.max_output_tokens,
            self.max_completion_tokens,
            self.max_tokens,
            self.n_predict,
            self.max_new_tokens,
        )
        return [min(limit, _MAX_COUNT) for limit in limits if limit is not None]

    @property
    def output_limit(self) -> int | None:
        """The most output tokens that the request allows, or None if it sets no limit."""
        return next((limit for limit in self._given_output_limits if limit >= 0), None)

    @property
    def reasoning_budgets(self) -> dict[str, int]:
        """The limits on reasoning tokens that the request sets, by the name of their field."""
        budgets = {name: getattr(self, name) for name in _REASONING_BUDGET_FIELDS}
        return {name: min(tokens, _MAX_COUNT) for name, tokens in budgets.items() if tokens >= 0}

    @property
    def reasoning_output_format(self) -> ReasoningFormat:
        """Whether reasoning is returned in a field of its own, in <think> tags, or not at all."""
        if self.reasoning_format == "hidden" or not self.include_reasoning:
            return "hidden"
        if self.reasoning_format in ("none", "raw") or not self.separate_reasoning:
            return "inline"
        return "separate"

    def to_sampling_params(self, codec: Codec, top_logprobs: int | None) -> SamplingParams:
        """Returns the model's default sampling parameters, overridden by those of the request."""
        self._validate(codec)
        given = {name: getattr(self, name) for name in _COPIED_FIELDS}
        overrides = {name: value for name, value in given.items() if value is not None}
        for name in ("temperature", "top_k", "min_keep"):
            if name in overrides:
                overrides[name] = min(max(0, overrides[name]), _MAX_COUNT)
        if self.mirostat is not None:
            overrides["mirostat"] = int(self.mirostat)
        if self.repeat_last_n is not None:
            overrides["repeat_window"] = min(self.repeat_last_n, MAX_PENALTY_WINDOW)
        if self.seed is not None:
            overrides["seed"] = None if self.seed == -1 else self.seed % RANDOM_SEED
        if self.stop is not None:
            overrides["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        if self.samplers is not None:
            overrides["order"] = self._sampler_order(self.samplers)
        if self.grammar:
            overrides["grammar"] = self._lark_grammar(codec)
        return replace(
            codec.default_sampling,
            **overrides,
            logit_bias=self._logit_bias_by_token(codec),
            dry=self._dry_params(),
            stop_tokens=tuple(self.stop_token_ids),
            include_stop=self.include_stop_str_in_output or self.no_stop_trim,
            min_tokens=self.min_tokens,
            keep_special_tokens=not self.skip_special_tokens,
            ignore_eos=self.ignore_eos,
            min_indent=self.n_indent,
            last_line_s=max(0.0, self.t_max_predict_ms / 1000),
            top_logprobs=top_logprobs,
        )

    def to_generation_request(
        self,
        prompt_tasks: list[Task],
        codec: Codec,
        parse_options: ParseOptions,
        *,
        grammar_param: str,
        id_prefix: str,
        prompt_param: str = "prompt",
        tool_call_id_prefix: str = "call_",
    ) -> GenerationRequest:
        """Compiles any grammar, and makes one scheduler task for each of `n` answers to a prompt.

        With a seed, each copy gets the next seed in turn, so that the answers differ.
        """
        sampling = prompt_tasks[0].sampling
        wants_infill_sampler = self.samplers is not None and "infill" in sampling.order
        if wants_infill_sampler and not (codec.fim and sampling.may_end_at_any_token):
            why = "`infill` needs a model for fill-in-the-middle, and no grammar or minimum length."
            raise unsupported_parameter("samplers", why)
        try:
            compiled = codec.prepare_sampling(sampling)
        except RequestError as error:
            raise invalid_grammar("grammar" if self.grammar else grammar_param, error) from None

        prefill_only = self.output_limit == 0
        max_tokens: int | None
        if prefill_only:
            # The step that ends a prefill always samples a token, which `Generation` discards.
            sampling = SamplingParams(ignore_eos=True)
            max_tokens = 1
        elif self._given_output_limits:
            max_tokens = self.output_limit
        else:
            max_tokens = codec.card.default_max_tokens

        seeds = [None if sampling.seed is None else sampling.seed + i for i in range(self.n)]
        tasks = [
            replace(
                task,
                sampling=replace(sampling, seed=seed),
                max_tokens=max_tokens,
                streams=self.stream,
                caller=self._with_cache_scope(task.caller),
            )
            for task in prompt_tasks
            for seed in seeds
        ]
        return GenerationRequest(
            tasks,
            id_prefix=id_prefix,
            answers_per_prompt=self.n,
            parse_options=parse_options,
            compiled=compiled,
            prefill_only=prefill_only,
            requested_class=class_of_tier(self.service_tier),
            prompt_param=prompt_param,
            tool_call_id_prefix=tool_call_id_prefix,
        )

    def _validate(self, codec: Codec) -> None:
        """Raises a 400 for the values and combinations that the fields' types cannot rule out."""
        if self.lora:
            adapters = self.lora if isinstance(self.lora, list) else [self.lora]
            if any(not isinstance(adapter, dict) or adapter.get("scale") for adapter in adapters):
                advice = "merge the adapter into a GGUF, and serve that."
                raise unsupported_parameter("lora", advice)
        if self.best_of > self.n:
            raise unsupported_parameter("best_of", "ask for `n` answers and choose among them.")
        if self.output_limit is not None and self.min_tokens > self.output_limit:
            problem = f"it is over the answer's limit of {self.output_limit} tokens"
            raise invalid_value("min_tokens", problem)
        if not self.penalize_newline and self.repeat_penalty not in (None, 1):
            why = "`repeat_penalty` applies to every token."
            raise unsupported_parameter("penalize_newline", why)
        check_token_ids(self.stop_token_ids, codec, "stop_token_ids")

    def _sampler_order(self, names: list[str] | str) -> tuple[str, ...]:
        """Parses `samplers`, which is a list of names, names between semicolons, or letters."""
        if isinstance(names, str):
            if set(names) <= _SAMPLER_BY_LETTER.keys() and names not in DEFAULT_SAMPLER_ORDER:
                names = [_SAMPLER_BY_LETTER[letter] for letter in names]
            else:
                names = names.split(";")
        order = tuple(dict.fromkeys(normalize_sampler_names(names)))
        for name in order:
            if name not in _KNOWN_SAMPLERS:
                known = ", ".join(DEFAULT_SAMPLER_ORDER)
                problem = f"there is none named {name!r}. Choose among: {known}"
                raise invalid_value("samplers", problem)
        if "adaptive_p" in order and self.adaptive_target >= 0:
            raise unsupported_parameter("adaptive_target", "use `min_p` and `temperature`.")
        return order

    def _lark_grammar(self, codec: Codec) -> str:
        """Translates the request's GBNF grammar to the Lark syntax that llguidance takes."""
        if self.json_schema:
            raise invalid_value("grammar", "it cannot be combined with `json_schema`")
        if self.grammar_lazy:
            why = "a grammar holds from the first token. Use `tools`."
            raise unsupported_parameter("grammar_lazy", why)
        tokenize = partial(codec.encode_part, controls=True)
        try:
            return gbnf_to_lark.translate(str(self.grammar), tokenize, len(codec.pieces))
        except RequestError as error:
            raise invalid_grammar("grammar", error) from None

    def _dry_params(self) -> DryParams | None:
        """Returns the settings of llama.cpp's DRY repetition penalty, or None if it is off."""
        if not self.dry_multiplier:
            return None
        breakers = self.dry_sequence_breakers
        if isinstance(breakers, str):
            try:
                breakers = msgspec.json.decode(breakers, type=_DryBreakers)
            except msgspec.MsgspecError:
                problem = "give a list of up to 64 strings"
                raise invalid_value("dry_sequence_breakers", problem) from None
        window = self.dry_penalty_last_n
        return DryParams(
            multiplier=self.dry_multiplier,
            base=self.dry_base if self.dry_base >= 1 else _DEFAULT_DRY_BASE,
            allowed_length=self.dry_allowed_length,
            window=MAX_PENALTY_WINDOW if window < 0 else min(window, MAX_PENALTY_WINDOW),
            breakers=tuple(dict.fromkeys(filter(None, breakers))),
        )

    def _logit_bias_by_token(self, codec: Codec) -> dict[int, float]:
        """Returns `logit_bias` by token id. A bias on a text applies to each token of that text."""
        pairs: list[tuple[int | str, float | bool]]
        if isinstance(self.logit_bias, dict):
            pairs = [
                (int(name) if name.removeprefix("-").isdecimal() else name, bias)
                for name, bias in self.logit_bias.items()
            ]
        else:
            pairs = self.logit_bias
        biases: dict[int, float] = {}
        for id_or_text, bias in pairs:
            if isinstance(id_or_text, int):
                tokens = [id_or_text]
            else:
                tokens = list(codec.encode_part(id_or_text, False))
            check_token_ids(tokens, codec, "logit_bias")
            value = -_MAX_BIAS if bias is False else max(-_MAX_BIAS, min(float(bias), _MAX_BIAS))
            biases |= dict.fromkeys(tokens, value)
        return biases

    def _with_cache_scope(self, caller: Caller) -> Caller:
        """Narrows which cached prefixes a request may reuse, by `cache_prompt` and `cache_salt`.

        `cache_prompt: false` turns the prefix cache off. A salt subdivides the sender's own part of
        the cache, so no salt can reach another tenant's prefixes.
        """
        if not self.cache_prompt or caller.cache_scope is None:
            return replace(caller, cache_scope=None)
        if not self.cache_salt:
            return caller
        salted_scope = f"{caller.cache_scope}\0{hash_client_key(self.cache_salt)}"
        return replace(caller, cache_scope=salted_scope)


def class_of_tier(service_tier: object) -> str:
    """Returns the class that OpenAI's `service_tier` asks for, or "" for the key's own."""
    return "batch" if service_tier in ("flex", "batch") else ""


def check_token_ids(tokens: Sequence[int], codec: Codec, param: str) -> None:
    """Raises a 400 if any of a client's token ids is outside the model's vocabulary."""
    if tokens and not 0 <= min(tokens) <= max(tokens) < len(codec.pieces):
        raise invalid_value(param, f"it has a token outside 0 to {len(codec.pieces) - 1}")
