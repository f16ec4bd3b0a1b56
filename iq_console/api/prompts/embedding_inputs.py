"""Texts to embed, or a query and its documents, made into one task that is read in pieces."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence

from iq_console.api.errors import invalid
from iq_console.api.generation import GenerationRequest
from iq_console.api.prompts.embedding_truncation import TokenizedText, Truncation
from iq_console.api.prompts.sampling_params import check_token_ids
from scheduler.backends.interface import Codec
from scheduler.errors import ContextLengthError, RequestError
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import Caller, Task

MAX_INPUTS = 16_384
_MAX_NUMBERS = 1 << 23  # in one answer
_MAX_TOKENS = 1 << 22  # a query counts once for each document
_HOW_TO_TRUNCATE = "To have it cut, send `truncate: true` or `truncate_prompt_tokens: -1`."
Input = str | Sequence[int]
# An input's tokens, and those of its document if the model must be told where that starts.
_Halves = tuple[Sequence[int], Sequence[int]]


def _wanted(
    inputs: Iterable[_Halves], served_model: ServedModel, caller: Caller, param: str
) -> GenerationRequest:
    tokens = array("i")
    ends = array("i")
    document_starts = array("i")
    try:
        for first, second in inputs:
            tokens.extend(first)
            tokens.extend(second)
            if not first and not second:
                # A model with no special tokens has nothing to read in an empty text.
                tokens.extend(served_model.codec.encode_part(" ", False))
            if len(tokens) == (ends[-1] if ends else 0):
                raise invalid(param, f"item {len(ends)} has no tokens")
            if len(tokens) > _MAX_TOKENS:
                raise invalid(param, f"it comes to over {_MAX_TOKENS:,} tokens. Send it in parts")
            ends.append(len(tokens))
            document_starts.append(len(first))
    except ContextLengthError as error:
        error.args = (f"Item {len(ends)} of `{param}` is too long. {error} {_HOW_TO_TRUNCATE}",)
        raise
    task = Task(
        model=served_model.name,
        model_version=served_model.version,
        caller=caller,
        tokens=tokens,
        input_ends=ends,
        document_starts=document_starts,
        prompt_summary=PromptSummary(
            f"({len(ends)} to {served_model.terms.kind[:-1]})", len(tokens)
        ),
    )
    return GenerationRequest([task], f"{served_model.terms.kind[:-1]}-", prompt_param=param)


def _check_count(count: int, most: int, param: str) -> None:
    if not 0 < count <= most:
        raise RequestError(f"`{param}` has {count:,} items. Send from 1 to {most:,}.", param)


def build_embedding_request(
    inputs: Sequence[Input],
    served_model: ServedModel,
    caller: Caller,
    param: str,
    truncation: Truncation | None = None,
    add_special: bool = True,
) -> GenerationRequest:
    """Make the task for some texts, or lists of tokens, which may bring their special ones.

    As in `transformers`, the spelling of a special token is that token.
    """
    codec = served_model.codec
    truncation = truncation or Truncation(codec, served_model.context_tokens)
    _check_count(len(inputs), min(MAX_INPUTS, _MAX_NUMBERS // max(1, codec.card.dimensions)), param)
    start, end = map(list, codec.text_affixes) if add_special else ([], [])

    def framed(given: Input) -> _Halves:
        if isinstance(given, str):
            tokens = truncation.tokenize(given, True, param).tokens
        else:
            check_token_ids(given, codec, param)
            tokens = given[len(start) :] if given[: len(start)] == start else given
            tokens = tokens[: -len(end)] if end and tokens[-len(end) :] == end else tokens
        room = truncation.room(len(tokens), len(start) + len(tokens) + len(end), param)
        return [*start, *truncation.keep(tokens, room), *end], ()

    return _wanted(map(framed, inputs), served_model, caller, param)


def _pair(query: TokenizedText, document: TokenizedText, codec: Codec) -> _Halves:
    if not codec.card.rerank_template:
        start, between, end = codec.pair_affixes
        return [*start, *query.tokens, *between], [*document.tokens, *end]
    # The prompt is tokenized whole, since a text's first and last tokens merge with the template's.
    texts = {"{query}": query.text, "{document}": document.text}
    spans = [""]
    for part in re.split(r"(\{query\}|\{document\})", codec.card.rerank_template):
        first, *rest = codec.chat.split_special_spellings(texts[part]) if part in texts else [part]
        spans[-1] += first
        spans += rest
    tokens = codec.encode_part(spans[0], True)
    for span in spans[1:]:
        tokens += codec.encode_continuation(span)
    return tokens, ()


def build_rerank_request(
    query: str,
    documents: Sequence[str],
    served_model: ServedModel,
    caller: Caller,
    param: str,
    truncation: Truncation,
    max_tokens: tuple[int, int] = (0, 0),
) -> GenerationRequest:
    """Make the task for a query and its documents. `max_tokens` may limit each of the two."""
    _check_count(len(documents), MAX_INPUTS, param)
    codec = served_model.codec
    # In a prompt, special tokens would let a document end the turn and give its own verdict.
    controls = not codec.card.rerank_template

    def tokenized(text: str, most: int) -> TokenizedText:
        if not most:
            return truncation.tokenize(text, controls, param)
        own = truncation._replace(limit=min(most, served_model.context_tokens), enabled=True)
        return own.cut(own.tokenize(text, controls, param), most)

    def pairs() -> Iterator[_Halves]:
        asked = tokenized(query, max_tokens[0])
        for document in documents:
            texts = asked, tokenized(document, max_tokens[1])
            # Text that is cut and then put in a template may come to a token more than planned.
            while (size := sum(map(len, pair := _pair(*texts, codec)))) > truncation.limit:
                room = truncation.room(sum(len(text.tokens) for text in texts), size, param)
                texts = truncation.cut_pair(*texts, room)
            yield pair

    return _wanted(pairs(), served_model, caller, param)
