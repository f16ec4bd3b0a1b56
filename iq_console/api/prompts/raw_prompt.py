"""Builds the scheduler's tasks for prompts with no chat template: completions and code infill."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from iq_console.api.errors import invalid_grammar, invalid_value, unsupported_parameter
from iq_console.api.http.json_decoding import MAX_ANSWERS, reject_if_far_too_long
from iq_console.api.output.answer_parser import ParseOptions
from iq_console.api.prompts.conversation_hints import hash_client_key
from iq_console.api.prompts.images import MEDIA_MARKER, PromptImages
from iq_console.api.prompts.json_schemas import validate_schema
from iq_console.api.prompts.sampling_params import SamplingFields, check_token_ids
from iq_console.api.submit_and_receive import GenerationRequest
from scheduler.backends.interface import Codec, FimTokens
from scheduler.errors import RequestError
from scheduler.models.chat.grammar.structured_output import json_grammar
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import Caller, ConversationHints, ImageInput, SamplingParams, Task

# Each string in a list of strings and tokens costs one call of the tokenizer.
_MAX_TEXT_PIECES = 4096
# Before infill input is tokenized, it is cut to this many characters for each token of context.
_INFILL_CHARS_PER_TOKEN = 5
# An infill prompt has up to three special tokens, for its prefix, suffix and middle.
_FIM_SPECIAL_TOKENS = 3

# A prompt is a string, or a list in which strings and token ids may be mixed.
TextOrTokens = str | Sequence[int | str]


class RawPrompt(NamedTuple):
    """A prompt tokenized with no chat template, and its text for `echo` and length prediction."""

    text: str
    tokens: Sequence[int]
    images: tuple[ImageInput, ...] = ()
    image_tokens: int = 0


class InfillInput(NamedTuple):
    """The code before and after a gap that the model should fill in, and any related files.

    Text in them that spells a special token is tokenized as ordinary text.
    """

    prefix: TextOrTokens
    suffix: TextOrTokens
    files: Sequence[tuple[str, str]] = ()  # These are the names and texts of related files.


def build_raw_generation(
    prompts: Sequence[RawPrompt],
    params: SamplingFields,
    sampling: SamplingParams,
    served_model: ServedModel,
    caller: Caller,
    id_prefix: str,
    schema_param: str = "json_schema",
) -> GenerationRequest:
    """Builds the scheduler's tasks for prompts with no chat template: `n` for each prompt."""
    if served_model.codec.chat.supports_reasoning:
        _reject_reasoning_fields(params)
    if params.json_schema is not None and not params.grammar:
        schema = validate_schema(params.json_schema, schema_param)
        try:
            sampling = replace(sampling, grammar=json_grammar(schema))
        except RequestError as error:
            raise invalid_grammar(schema_param, error) from None

    tasks = []
    for prompt in prompts:
        summary = PromptSummary.from_messages(
            [{"role": "user", "content": prompt.text}],
            max_tokens=params.output_limit or None,
            structured=bool(sampling.grammar),
        )
        task = Task(
            model=served_model.name,
            model_version=served_model.version,
            caller=caller,
            tokens=prompt.tokens,
            images=prompt.images,
            image_tokens=prompt.image_tokens,
            prompt_summary=summary.with_request(len(prompt.tokens), caller.tenant),
            sampling=sampling,
            conversation=ConversationHints(key=hash_client_key(params.prompt_cache_key)),
        )
        tasks.append(task)
    return params.to_generation_request(
        tasks, served_model.codec, ParseOptions(), grammar_param=schema_param, id_prefix=id_prefix
    )


def _reject_reasoning_fields(params: SamplingFields) -> None:
    """Raises a 400 if a request with a raw prompt asks to limit or to hide the model's reasoning.

    Without a chat template, the server cannot tell where the reasoning starts.
    """
    why = "a raw prompt's reasoning is part of its text. Leave the field out, or send a chat."
    if params.reasoning_budgets:
        raise unsupported_parameter(next(iter(params.reasoning_budgets)), why)
    if params.reasoning_output_format == "hidden":
        param = "reasoning_format" if params.include_reasoning else "include_reasoning"
        raise unsupported_parameter(param, why)


def tokenize_raw_prompts(
    prompts: Sequence[TextOrTokens],
    answers_per_prompt: int,
    served_model: ServedModel,
    add_bos: bool = True,
) -> list[RawPrompt]:
    """Tokenizes completion prompts, parsing special tokens, since the client did the templating.

    Only a prompt that starts with text, and not with a token id, gets the model's BOS token.
    """
    if not 0 < len(prompts) * answers_per_prompt <= MAX_ANSWERS:
        raise invalid_value("prompt", f"prompts times `n` must be from 1 to {MAX_ANSWERS}")
    codec = served_model.codec
    tokenized = []
    for prompt in prompts:
        reject_if_far_too_long(_char_count(prompt), served_model.context_tokens, "prompt")
        if isinstance(prompt, str):
            tokens = codec.encode(prompt) if add_bos else tokenize_mixed(prompt, codec, "prompt")
            text = prompt
        else:
            if prompt and isinstance(prompt[0], str):
                tokens = codec.encode(prompt[0]) + tokenize_mixed(prompt[1:], codec, "prompt")
            else:
                tokens = tokenize_mixed(prompt, codec, "prompt")
            text = detokenize(tokens, codec.pieces)
        tokenized.append(RawPrompt(text, tokens))
        if len(tokens) > served_model.context_tokens:
            break  # The request will be rejected, so the other prompts are not tokenized.
    return tokenized


def tokenize_with_images(
    text: str, encoded_images: Sequence[object], served_model: ServedModel, param: str
) -> RawPrompt:
    """Tokenizes a prompt with an image at each `MEDIA_MARKER`. Extra images go at the start."""
    images = PromptImages(param)
    markers = [images.add(image) for image in encoded_images]
    first_text, *later_texts = text.split(MEDIA_MARKER)
    extra_count = len(markers) - len(later_texts)
    if extra_count < 0:
        problem = f"the prompt has {len(later_texts)} of {MEDIA_MARKER}, but {len(markers)} images"
        raise invalid_value(param, problem)
    reject_if_far_too_long(len(text), served_model.context_tokens, "prompt")

    pieces = [*markers[:extra_count], first_text]
    for marker, later_text in zip(markers[extra_count:], later_texts, strict=True):
        pieces += [marker, later_text]
    prompt = images.tokenize(["".join(pieces)], served_model, None)
    return RawPrompt(text, prompt.tokens, prompt.images, prompt.image_tokens)


def build_infill_prompt(
    infill: InfillInput, served_model: ServedModel, param: str, max_tokens: int | None = None
) -> RawPrompt:
    """Builds a fill-in-the-middle (FIM) prompt, cut to `max_tokens` if that is given.

    The related files are cut first, and then the code that is furthest from the gap. The suffix
    keeps at least a quarter of the tokens.
    """
    codec = served_model.codec
    fim = codec.fim
    if fim is None:
        why = "this model has no tokens for fill-in-the-middle. Serve one such as Qwen2.5-Coder."
        raise unsupported_parameter(param, why)
    if max_tokens is not None:
        infill = _cut_to_chars(infill, _INFILL_CHARS_PER_TOKEN * served_model.context_tokens)
    file_chars = sum(len(name) + len(text) for name, text in infill.files)
    chars = _char_count(infill.prefix) + _char_count(infill.suffix) + file_chars
    reject_if_far_too_long(chars, served_model.context_tokens, param)

    prefix = tokenize_mixed(infill.prefix, codec, param, parse_special=False)
    suffix = tokenize_mixed(infill.suffix, codec, param, parse_special=False)
    files = _tokenize_related_files(infill.files, fim, codec)
    if max_tokens is not None:
        budget = max(1, max_tokens - len(codec.bos_tokens) - _FIM_SPECIAL_TOKENS)
        suffix = suffix[: max(budget // 4, budget - len(prefix))]
        prefix = prefix[max(0, len(prefix) + len(suffix) - budget) :]
        files = files[max(0, len(files) + len(prefix) + len(suffix) - budget) :]

    if fim.middle is None:
        # A model with no token for the middle reads the suffix first, and continues the prefix.
        around_gap = [fim.suffix, *suffix, fim.prefix, *prefix]
    else:
        around_gap = [fim.prefix, *prefix, fim.suffix, *suffix, fim.middle]
    return RawPrompt(detokenize(prefix, codec.pieces), [*codec.bos_tokens, *files, *around_gap])


def _cut_to_chars(infill: InfillInput, chars: int) -> InfillInput:
    """Drops the fill-in-the-middle text that is too far from the gap to fit, before tokenizing."""
    sizes = list(accumulate(len(name) + len(text) for name, text in reversed(infill.files)))
    kept_count = bisect_right(sizes, chars) + 1  # The last files are kept, with one that overflows.
    files = [(name[:256], text[-chars // 2 :]) for name, text in infill.files[-kept_count:]]
    return InfillInput(infill.prefix[-chars:], infill.suffix[: chars // 2], files)


def _tokenize_related_files(
    files: Sequence[tuple[str, str]], fim: FimTokens, codec: Codec
) -> list[int]:
    """Tokenizes the files that precede an infill prompt.

    If the model has the tokens for it, this is the repository format of Qwen2.5-Coder (arXiv
    2409.12186). Otherwise the files' texts are separated by blank lines.
    """
    if not files:
        return []
    items: list[int | str] = []
    if fim.repo is not None:
        items += [fim.repo, "project\n"]
    for name, text in (*files, ("current", "")):
        if fim.file is not None:
            items += [fim.file, f"{name}\n{text}"]
        else:
            items.append(f"{text}\n\n" if text else "")
    return tokenize_mixed(items, codec, "input_extra", parse_special=False)


def tokenize_mixed(
    prompt: TextOrTokens, codec: Codec, param: str, parse_special: bool = True
) -> list[int]:
    """Tokenizes a string, or a list of strings and token ids, without adding a BOS token."""
    items = [prompt] if isinstance(prompt, str) else prompt
    if sum(1 for item in items if isinstance(item, str)) > _MAX_TEXT_PIECES:
        raise invalid_value(param, f"it is in over {_MAX_TEXT_PIECES} pieces of text")
    tokens: list[int] = []
    for item in items:
        if isinstance(item, str):
            tokens += codec.encode_part(item, parse_special)
        else:
            tokens.append(item)
    check_token_ids(tokens, codec, param)
    return tokens


def detokenize(tokens: Sequence[int], pieces: Sequence[bytes]) -> str:
    """Returns the text of some tokens, skipping the negative ones that represent images."""
    return b"".join(pieces[token] for token in tokens if token >= 0).decode(errors="replace")


def _char_count(prompt: TextOrTokens) -> int:
    """Returns a prompt's size in characters. A token id counts as its digits."""
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(str(item)) for item in prompt)
