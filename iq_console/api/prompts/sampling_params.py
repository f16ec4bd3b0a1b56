"""How long an answer may be and how it is sampled: the fields of OpenAI, llama-server, vLLM
and SGLang."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from iq_console.api.errors import ApiError, invalid, unsupported
from iq_console.api.generation import GenerationRequest
from iq_console.api.http.json_decoding import MAX_ANSWERS, UnsupportedField
from iq_console.api.output.answer_parser import ParseOptions, ReasoningFormat
from iq_console.api.prompts.conversation_keys import hash_client_key
from iq_console.api.prompts.unsupported_params import UNSUPPORTED
from scheduler.backends.interface import Codec
from scheduler.errors import RequestError
from scheduler.models.chat.grammar import gbnf_to_lark
from scheduler.task import (
    DEFAULT_SAMPLER_ORDER,
    MAX_PENALTY_WINDOW,
    Caller,
    DryParams,
    SamplingParams,
    Task,
    normalize_sampler_names,
)

Cap = Annotated[int, Meta(ge=-2)]  # below 0 is no limit
Fraction = Annotated[float, Meta(ge=0, le=1)]
Modest = Annotated[float, Meta(ge=0, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepeatPenalty = Annotated[float, Meta(ge=0.01, le=10)]
Length = Annotated[int, Meta(ge=0, le=1 << 30)]
Reach = Annotated[int, Meta(ge=-1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Short = Annotated[str, Meta(max_length=256)]
Stops = Annotated[list[Short], Meta(max_length=32)]
Breakers = Annotated[list[Annotated[str, Meta(max_length=40)]], Meta(max_length=64)]

_MAX_BIASES = 1024
_BAN = -1000.0  # finite, so that a request that bans every token still gets one
_KNOWN_SAMPLERS = (*DEFAULT_SAMPLER_ORDER, "adaptive_p", "penalties", "infill", "tfs_z")
_LETTERS = dict(zip("dskypmxtaeif", _KNOWN_SAMPLERS, strict=True))
_BUDGETS = ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
_AS_NAMED = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "top_n_sigma", "min_keep"),
    *("repeat_penalty", "frequency_penalty", "presence_penalty"),
    *("dynatemp_range", "dynatemp_exponent", "xtc_probability", "xtc_threshold"),
    *("mirostat_tau", "mirostat_eta"),
)


class SamplingFields(Struct, kw_only=True):
    refusals: ClassVar[dict[str, UnsupportedField]] = UNSUPPORTED

    model: Any = ""
    stream: bool = False
    n: Annotated[int, Meta(ge=1, le=MAX_ANSWERS)] = 1
    n_cmpl: Annotated[int, Meta(ge=1, le=MAX_ANSWERS)] | None = None
    max_tokens: Cap | None = None
    max_completion_tokens: Cap | None = None
    max_output_tokens: Cap | None = None
    n_predict: Cap | None = None
    max_new_tokens: Cap | None = None
    min_tokens: Length = 0
    min_new_tokens: Length = 0
    best_of: int = 1
    stop: Short | Stops | None = None
    stop_sequences: Stops | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=_MAX_BIASES)] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    n_indent: Annotated[int, Meta(ge=0, le=1 << 20)] = 0
    t_max_predict_ms: Annotated[float, Meta(le=1e12)] = 0.0
    seed: int | None = None
    sampling_seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Reach | None = None
    min_p: Fraction | None = None
    typical_p: Modest | None = None
    typical: Modest | None = None
    do_sample: bool = True
    top_n_sigma: Annotated[float, Meta(ge=-1, le=100)] | None = None
    min_keep: Annotated[int, Meta(ge=0)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repeat_penalty: RepeatPenalty | None = None
    repetition_penalty: RepeatPenalty | None = None
    penalize_newline: bool = True
    repeat_last_n: Reach | None = None
    dynatemp_range: Modest | None = None
    dynatemp_exponent: Modest | None = None
    xtc_probability: Modest | None = None
    xtc_threshold: Modest | None = None
    mirostat: Annotated[int, Meta(ge=0, le=2)] | bool | None = None
    mirostat_mode: Annotated[int, Meta(ge=0, le=2)] | None = None  # llama-cpp-python's name
    mirostat_tau: Modest | None = None
    mirostat_eta: Modest | None = None
    dry_multiplier: Modest = 0.0
    dry_base: Modest = 1.75
    dry_allowed_length: Annotated[int, Meta(ge=0, le=1 << 20)] = 2
    dry_penalty_last_n: Reach = 64
    dry_sequence_breakers: Breakers | Short = '["\\n", ":", "\\"", "*"]'  # some send JSON in JSON
    samplers: Annotated[list[Short], Meta(max_length=32)] | Short | None = None
    adaptive_target: float = -1.0
    logit_bias: (
        Annotated[
            dict[Short, Annotated[float, Meta(ge=-100, le=100)] | bool],
            Meta(max_length=_MAX_BIASES),
        ]
        | Annotated[list[tuple[int | Short, float | bool]], Meta(max_length=_MAX_BIASES)]
    ) = {}
    reasoning_budget_tokens: Reach = -1
    thinking_budget_tokens: Reach = -1
    thinking_token_budget: Reach = -1
    include_reasoning: bool = True
    separate_reasoning: bool = True
    reasoning_format: Any = "auto"
    grammar: Any = ""
    grammar_lazy: Any = False
    json_schema: Any = None
    lora: Any = None
    cache_prompt: bool | int = True
    cache_salt: str = ""
    prompt_cache_key: Any = None
    service_tier: Any = None

    def __post_init__(self) -> None:
        self.n = self.n_cmpl or self.n
        self.stop = self.stop_sequences or self.stop
        self.min_tokens = self.min_tokens or self.min_new_tokens
        self.seed = self.sampling_seed if self.seed is None else self.seed
        self.typical_p = self.typical if self.typical_p is None else self.typical_p
        self.temperature = self.temperature if self.do_sample else 0.0
        self.mirostat = self.mirostat_mode if self.mirostat is None else self.mirostat
        if self.repeat_penalty is None and self.repetition_penalty not in (None, 1):
            # vLLM's looks at the whole prompt and answer, and llama.cpp's at a short window.
            self.repeat_last_n = -1 if self.repeat_last_n is None else self.repeat_last_n
        self.repeat_penalty = self.repeat_penalty or self.repetition_penalty
        if not isinstance(self.json_schema, dict | None):
            if self.json_schema:
                raise invalid("json_schema", "it must be an object")
            self.json_schema = None

    @property
    def _caps(self) -> list[int]:
        caps = (self.max_output_tokens, self.max_completion_tokens, self.max_tokens, self.n_predict)
        return [cap for cap in (*caps, self.max_new_tokens) if cap is not None]

    @property
    def cap(self) -> int | None:
        return next((cap for cap in self._caps if cap >= 0), None)

    @property
    def thinking_budgets(self) -> dict[str, int]:
        """The limits on a thought's tokens that the request sets, by the name of their field."""
        return {name: tokens for name in _BUDGETS if (tokens := getattr(self, name)) >= 0}

    @property
    def thought_format(self) -> ReasoningFormat:
        if self.reasoning_format == "hidden" or not self.include_reasoning:
            return "hidden"
        if self.reasoning_format in ("none", "raw") or not self.separate_reasoning:
            return "inline"
        return "separate"

    def _check(self, codec: Codec) -> None:
        adapters = self.lora if isinstance(self.lora, list) else [self.lora] * bool(self.lora)
        if any(not isinstance(one, dict) or one.get("scale") for one in adapters):
            raise unsupported("lora", "merge the adapter into a GGUF, and serve that.")
        if self.best_of > self.n:
            raise unsupported("best_of", "ask for `n` answers and choose among them.")
        if self.cap is not None and self.min_tokens > self.cap:
            raise invalid("min_tokens", f"it is over the answer's limit of {self.cap} tokens")
        if not self.penalize_newline and self.repeat_penalty not in (None, 1):
            raise unsupported("penalize_newline", "`repeat_penalty` applies to every token.")
        check_token_ids(self.stop_token_ids, codec, "stop_token_ids")

    def sampling(self, codec: Codec, top_logprobs: int | None) -> SamplingParams:
        """What the request leaves out is as the model's makers set it."""
        self._check(codec)
        given = {name: value for name in _AS_NAMED if (value := getattr(self, name)) is not None}
        given |= {name: max(0, given[name]) for name in ("temperature", "top_k") if name in given}
        given |= {"mirostat": int(self.mirostat)} if self.mirostat is not None else {}
        if self.repeat_last_n is not None:
            given["repeat_window"] = min(self.repeat_last_n, MAX_PENALTY_WINDOW)
        if self.seed is not None:
            given["seed"] = None if self.seed == -1 else self.seed
        if self.stop is not None:
            given["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        if self.samplers is not None:
            given["order"] = self._order(self.samplers)
        if self.grammar:
            given["grammar"] = self._lark(codec)
        return replace(
            codec.default_sampling,
            **given,
            logit_bias=self._biases(codec),
            dry=self._dry(),
            stop_tokens=tuple(self.stop_token_ids),
            include_stop=self.include_stop_str_in_output or self.no_stop_trim,
            min_tokens=self.min_tokens,
            spells_controls=not self.skip_special_tokens,
            ignore_eos=self.ignore_eos,
            min_indent=self.n_indent,
            last_line_s=max(0.0, self.t_max_predict_ms / 1000),
            top_logprobs=top_logprobs,
        )

    def _order(self, names: list[str] | str) -> tuple[str, ...]:
        if isinstance(names, str):
            lettered = {*names} <= _LETTERS.keys() and names not in DEFAULT_SAMPLER_ORDER
            names = [_LETTERS[letter] for letter in names] if lettered else names.split(";")
        order = tuple(dict.fromkeys(normalize_sampler_names(names)))
        if unknown := [name for name in order if name not in _KNOWN_SAMPLERS]:
            known = ", ".join(DEFAULT_SAMPLER_ORDER)
            raise invalid("samplers", f"there is none named {unknown[0]!r}. Choose among: {known}")
        if "adaptive_p" in order and self.adaptive_target >= 0:
            raise unsupported("adaptive_target", "use `min_p` and `temperature`.")
        return order

    def _lark(self, codec: Codec) -> str:
        if self.json_schema:
            raise invalid("grammar", "it cannot stand beside `json_schema`")
        if self.grammar_lazy:
            raise unsupported("grammar_lazy", "a grammar holds from the first token. Use `tools`.")
        tokenize = partial(codec.encode_part, controls=True)
        try:
            return gbnf_to_lark.translate(str(self.grammar), tokenize, len(codec.pieces))
        except RequestError as error:
            raise bad_grammar("grammar", error) from None

    def _dry(self) -> DryParams | None:
        if not self.dry_multiplier:
            return None
        breakers = self.dry_sequence_breakers
        window = self.dry_penalty_last_n
        try:
            if isinstance(breakers, str):
                breakers = msgspec.json.decode(breakers, type=Breakers)
        except msgspec.MsgspecError:
            raise invalid("dry_sequence_breakers", "give a list of up to 64 strings") from None
        return DryParams(
            self.dry_multiplier,
            self.dry_base if self.dry_base >= 1 else 1.75,
            self.dry_allowed_length,
            MAX_PENALTY_WINDOW if window < 0 else min(window, MAX_PENALTY_WINDOW),
            tuple(dict.fromkeys(filter(None, breakers))),
        )

    def _biases(self, codec: Codec) -> dict[int, float]:
        """A token is named by its number, or by text, whose every token is then meant."""
        biases = {}
        given = self.logit_bias
        if isinstance(given, dict):
            numbered = (name.removeprefix("-").isdecimal() for name in given)
            names: list[int | str] = [
                int(name) if is_id else name for name, is_id in zip(given, numbered, strict=True)
            ]
            given = list(zip(names, given.values(), strict=True))
        for name, bias in given:
            tokens = [name] if isinstance(name, int) else codec.encode_part(name, False)
            check_token_ids(tokens, codec, "logit_bias")
            for token in tokens:
                biases[token] = _BAN if bias is False else max(_BAN, min(float(bias), -_BAN))
        return biases

    def _scoped(self, caller: Caller) -> Caller:
        """A salt divides the caller's own cache further, so it can never reach another's."""
        if not self.cache_prompt or caller.cache_scope is None:
            return replace(caller, cache_scope=None)
        if not self.cache_salt:
            return caller
        return replace(
            caller, cache_scope=f"{caller.cache_scope}\0{hash_client_key(self.cache_salt)}"
        )

    def wanted(
        self,
        tasks: list[Task],
        codec: Codec,
        expected: ParseOptions,
        grammar_param: str,
        **more: Any,
    ) -> GenerationRequest:
        """Each task once for each of `n`. Seeded answers must not all be the same."""
        sampling = tasks[0].sampling
        asks_infill = self.samplers is not None and "infill" in sampling.order
        if asks_infill and not (codec.fim and sampling.may_end_at_any_token):
            why = "`infill` needs a model for fill-in-the-middle, and no grammar or least length."
            raise unsupported("samplers", why)
        try:
            held = codec.prepare_sampling(sampling)
        except RequestError as error:
            raise bad_grammar("grammar" if self.grammar else grammar_param, error) from None
        if silent := self.cap == 0:  # a step that reads a prompt always gives a token
            sampling = SamplingParams(ignore_eos=True)
        cap = self.cap if self._caps else codec.card.default_max_tokens
        seeds = [None if sampling.seed is None else sampling.seed + n for n in range(self.n)]
        answers = [
            replace(
                task,
                sampling=replace(sampling, seed=seed),
                max_tokens=1 if silent else cap,
                streams=self.stream,
                caller=self._scoped(task.caller),
            )
            for task in tasks
            for seed in seeds
        ]
        return GenerationRequest(
            answers,
            answers_each=self.n,
            expected=expected,
            held=held,
            silent=silent,
            service_class="batch" if self.service_tier in ("flex", "batch") else "",
            **more,
        )


def check_token_ids(tokens: Sequence[int], codec: Codec, param: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < len(codec.pieces):
        raise invalid(param, f"it has a token outside 0 to {len(codec.pieces) - 1}")


def bad_grammar(param: str, error: RequestError) -> ApiError:
    return ApiError(400, f"Invalid `{param}`. {error}", "invalid_schema", param)
