"""Prompts that go through no chat template: text, tokens, and the two sides of a gap in code."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import add
from typing import NamedTuple

from msgspec.structs import replace

from iq_console.api.errors import invalid, unsupported
from iq_console.api.generation import GenerationRequest
from iq_console.api.http.json_decoding import MAX_ANSWERS, reject_if_far_too_long
from iq_console.api.output.answer_parser import ParseOptions
from iq_console.api.prompts.conversation_keys import hash_client_key
from iq_console.api.prompts.images import MEDIA_MARKER, PromptImages
from iq_console.api.prompts.json_schemas import checked_schema
from iq_console.api.prompts.sampling_params import SamplingFields, bad_grammar, check_token_ids
from scheduler.backends.interface import Codec, FimTokens
from scheduler.errors import RequestError
from scheduler.models.chat.grammar.structured_output import json_grammar
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import Caller, ConversationHints, ImageInput, SamplingParams, Task

_MAX_TEXTS = 4096
_CHARS_A_TOKEN_AT_MOST = 5  # of code, as far as cutting it beforehand goes
TextOrTokens = str | Sequence[int | str]  # text, tokens, or both in turn


class RawPrompt(NamedTuple):
    text: str
    tokens: Sequence[int]
    pictures: tuple[ImageInput, ...] = ()
    image_tokens: int = 0


def detokenize(tokens: Sequence[int], pieces: Sequence[bytes]) -> str:
    """An image's cells have none."""
    return b"".join(pieces[token] for token in tokens if token >= 0).decode(errors="replace")


def tokenize_mixed(
    given: TextOrTokens, codec: Codec, param: str, controls: bool = True
) -> list[int]:
    if not isinstance(given, str) and sum(isinstance(item, str) for item in given) > _MAX_TEXTS:
        raise invalid(param, f"it is in over {_MAX_TEXTS} pieces of text")
    tokens: list[int] = []
    for item in [given] if isinstance(given, str) else given:
        tokens += codec.encode_part(item, controls) if isinstance(item, str) else [item]
    check_token_ids(tokens, codec, param)
    return tokens


def _size(given: TextOrTokens) -> int:
    return len(given) if isinstance(given, str) else sum(len(str(item)) for item in given)


def tokenize_raw_prompts(
    prompts: Sequence[TextOrTokens], n: int, served_model: ServedModel, adds_start: bool = True
) -> list[RawPrompt]:
    """Their writer does the templating, so a control token's spelling is that token."""
    if not 0 < len(prompts) * n <= MAX_ANSWERS:
        raise invalid("prompt", f"prompts times `n` must be from 1 to {MAX_ANSWERS}")
    codec = served_model.codec
    made = []
    for prompt in prompts:
        reject_if_far_too_long(_size(prompt), served_model.context_tokens, "prompt")
        if isinstance(prompt, str):
            tokens = codec.encode(prompt) if adds_start else tokenize_mixed(prompt, codec, "prompt")
            made.append(RawPrompt(prompt, tokens))
        else:
            opening = prompt[0] if prompt and isinstance(prompt[0], str) else None
            tokens = [] if opening is None else codec.encode(opening)
            tokens += tokenize_mixed(prompt[opening is not None :], codec, "prompt")
            made.append(RawPrompt(detokenize(tokens, codec.pieces), tokens))
        if len(made[-1].tokens) > served_model.context_tokens:
            break  # the request will be refused, so the rest need no tokenizing
    return made


def tokenize_with_images(
    text: str, given: Sequence[object], served_model: ServedModel, param: str
) -> RawPrompt:
    """An image goes where the text has MEDIA, and those left over go first."""
    album, (first, *rest) = PromptImages(param), text.split(MEDIA_MARKER)
    marks = [album.add(image) for image in given]
    if (spare := len(marks) - len(rest)) < 0:
        raise invalid(
            param, f"the prompt has {len(rest)} of {MEDIA_MARKER}, but {len(marks)} images"
        )
    reject_if_far_too_long(len(text), served_model.context_tokens, "prompt")
    marked = "".join([*marks[:spare], first, *map(add, marks[spare:], rest)])
    return RawPrompt(text, *album.prompt([marked], served_model, None))


class InfillInput(NamedTuple):
    """All of it is text, even where the code spells a control token."""

    prefix: TextOrTokens
    suffix: TextOrTokens
    files: Sequence[tuple[str, str]] = ()  # others that may help, by name


def _fim(codec: Codec, param: str) -> FimTokens:
    if codec.fim is None:
        why = "this model has no tokens for fill-in-the-middle. Serve one such as Qwen2.5-Coder."
        raise unsupported(param, why)
    return codec.fim


def _files(gap: InfillInput, fim: FimTokens, codec: Codec) -> list[int]:
    """After Qwen2.5-Coder (arXiv 2409.12186), where the model has the tokens for it."""
    if not gap.files:
        return []
    items: list[int | str] = [] if fim.repo is None else [fim.repo, "project\n"]
    for name, text in (*gap.files, ("current", "")):
        items += [text + "\n\n" * bool(text)] if fim.file is None else [fim.file, f"{name}\n{text}"]
    return tokenize_mixed(items, codec, "input_extra", False)


def _near(gap: InfillInput, chars: int) -> InfillInput:
    """Without what cannot fit anyway, and so need not be tokenized."""
    sizes = list(accumulate(len(name) + len(text) for name, text in reversed(gap.files)))
    kept = gap.files[max(0, len(sizes) - bisect_right(sizes, chars) - 1) :]
    files = [(name[:256], text[-chars // 2 :]) for name, text in kept]
    return InfillInput(gap.prefix[-chars:], gap.suffix[: chars // 2], files)


def build_infill_prompt(
    gap: InfillInput, served_model: ServedModel, param: str, room: int | None = None
) -> RawPrompt:
    """To fit a `room`, other files are cut first, and then what is furthest from the gap."""
    codec = served_model.codec
    fim = _fim(served_model.codec, param)
    if room is not None:
        gap = _near(gap, _CHARS_A_TOKEN_AT_MOST * served_model.context_tokens)
    chars = _size(gap.prefix) + _size(gap.suffix) + _size([*map("".join, gap.files)])
    reject_if_far_too_long(chars, served_model.context_tokens, param)
    prefix, suffix = (tokenize_mixed(side, codec, param, False) for side in gap[:2])
    files = _files(gap, fim, codec)
    if room is not None:
        room = max(1, room - len(codec.bos_tokens) - 3)
        suffix = suffix[: max(room // 4, room - len(prefix))]
        prefix = prefix[max(0, len(prefix) + len(suffix) - room) :]
        files = files[max(0, len(files) + len(prefix) + len(suffix) - room) :]
    before = [fim.prefix, *prefix]
    after = [fim.suffix, *suffix]
    sides = [*after, *before] if fim.middle is None else [*before, *after, fim.middle]
    return RawPrompt(detokenize(prefix, codec.pieces), [*codec.bos_tokens, *files, *sides])


def _refuse_thought_fields(knobs: SamplingFields) -> None:
    """With no template there is no telling where a thought begins, so it can be neither cut short
    nor left out."""
    why = "a raw prompt's thought is part of its text. Leave the field out, or send a chat."
    if name := next(iter(knobs.thinking_budgets), None):
        raise unsupported(name, why)
    if knobs.thought_format == "hidden":
        name = "reasoning_format" if knobs.include_reasoning else "include_reasoning"
        raise unsupported(name, why)


def build_raw_generation(
    prompts: Sequence[RawPrompt],
    knobs: SamplingFields,
    sampling: SamplingParams,
    served_model: ServedModel,
    caller: Caller,
    id_prefix: str,
    schema_param: str = "json_schema",
) -> GenerationRequest:
    if served_model.codec.chat.supports_reasoning:
        _refuse_thought_fields(knobs)
    if knobs.json_schema is not None and not knobs.grammar:
        schema = checked_schema(knobs.json_schema, schema_param)
        try:
            sampling = replace(sampling, grammar=json_grammar(schema))
        except RequestError as error:
            raise bad_grammar(schema_param, error) from None
    tasks = [
        Task(
            model=served_model.name,
            model_version=served_model.version,
            images=pictures,
            image_tokens=image_tokens,
            caller=caller,
            tokens=tokens,
            prompt_summary=PromptSummary.from_messages(
                [{"role": "user", "content": text}],
                max_tokens=knobs.cap or None,
                structured=bool(sampling.grammar),
            ).with_request(len(tokens), caller.tenant),
            sampling=sampling,
            conversation=ConversationHints(key=hash_client_key(knobs.prompt_cache_key)),
        )
        for text, tokens, pictures, image_tokens in prompts
    ]
    return knobs.wanted(
        tasks, served_model.codec, ParseOptions(), schema_param, id_prefix=id_prefix
    )
