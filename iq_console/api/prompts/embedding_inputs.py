"""Builds the scheduler's task for an embedding or a reranking request.

All of a request's inputs are concatenated into one task, which records where each input ends.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from iq_console.api.errors import invalid_value
from iq_console.api.prompts.embedding_truncation import TokenizedText, Truncation
from iq_console.api.prompts.sampling_params import check_token_ids
from iq_console.api.submit_and_receive import GenerationRequest
from scheduler.backends.interface import Codec
from scheduler.errors import ContextLengthError, RequestError
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import Caller, Task

# These three limits bound the memory of one request and its response.
MAX_INPUTS = 16_384
_MAX_OUTPUT_FLOATS = 1 << 23
_MAX_INPUT_TOKENS = 1 << 22  # A query counts once for each document.
_HOW_TO_TRUNCATE = "To have it cut, send `truncate: true` or `truncate_prompt_tokens: -1`."

EmbeddingInput = str | Sequence[int]


class _Segments(NamedTuple):
    """The tokens of one text to embed, or of one query and document to rerank.

    `second` holds the document for a reranker with no template, such as BERT. Otherwise it is
    empty.
    """

    first: Sequence[int]
    second: Sequence[int] = ()

    @property
    def token_count(self) -> int:
        return len(self.first) + len(self.second)


def build_embedding_request(
    inputs: Sequence[EmbeddingInput],
    served_model: ServedModel,
    caller: Caller,
    param: str,
    truncation: Truncation | None = None,
    add_special: bool = True,
) -> GenerationRequest:
    """Tokenizes the texts or lists of token ids to embed, as one task for the scheduler.

    As in `transformers`, text that spells a special token is read as that token. A list of ids that
    already has the model's special tokens around it does not get them twice.
    """
    codec = served_model.codec
    truncation = truncation or Truncation(codec, served_model.context_tokens)
    max_inputs = min(MAX_INPUTS, _MAX_OUTPUT_FLOATS // max(1, codec.card.dimensions))
    _check_input_count(len(inputs), max_inputs, param)
    start, end = map(list, codec.text_affixes) if add_special else ([], [])

    def tokenize(text_or_ids: EmbeddingInput) -> _Segments:
        if isinstance(text_or_ids, str):
            tokens = truncation.tokenize(text_or_ids, True, param).tokens
        else:
            tokens = text_or_ids
            check_token_ids(tokens, codec, param)
            if tokens[: len(start)] == start:
                tokens = tokens[len(start) :]
            if end and tokens[-len(end) :] == end:
                tokens = tokens[: -len(end)]
        total_tokens = len(start) + len(tokens) + len(end)
        kept_count = truncation.text_tokens_to_keep(len(tokens), total_tokens, param)
        return _Segments([*start, *truncation.keep(tokens, kept_count), *end])

    return _concatenate_inputs(map(tokenize, inputs), served_model, caller, param)


def build_rerank_request(
    query: str,
    documents: Sequence[str],
    served_model: ServedModel,
    caller: Caller,
    param: str,
    truncation: Truncation,
    max_query_tokens: int = 0,
    max_document_tokens: int = 0,
) -> GenerationRequest:
    """Tokenizes a query with each document to score against it, as one task for the scheduler.

    `max_query_tokens` and `max_document_tokens` truncate those texts, unless they are 0.
    """
    _check_input_count(len(documents), MAX_INPUTS, param)
    codec = served_model.codec
    # In a prompt template, special tokens would let a document end the turn and score itself.
    parse_special = not codec.card.rerank_template

    def tokenize(text: str, max_tokens: int) -> TokenizedText:
        if not max_tokens:
            return truncation.tokenize(text, parse_special, param)
        limit = min(max_tokens, served_model.context_tokens)
        forced = truncation._replace(limit=limit, enabled=True)
        return forced.cut(forced.tokenize(text, parse_special, param), max_tokens)

    def pairs() -> Iterator[_Segments]:
        whole_query = tokenize(query, max_query_tokens)
        for text in documents:
            cut_query = whole_query
            document = tokenize(text, max_document_tokens)
            pair = _join_pair(cut_query, document, codec)
            # This may repeat, since text that is cut and put in a template can gain a token.
            while pair.token_count > truncation.limit:
                text_tokens = len(cut_query.tokens) + len(document.tokens)
                kept_count = truncation.text_tokens_to_keep(text_tokens, pair.token_count, param)
                cut_query, document = truncation.cut_pair(cut_query, document, kept_count)
                pair = _join_pair(cut_query, document, codec)
            yield pair

    return _concatenate_inputs(pairs(), served_model, caller, param)


def _join_pair(query: TokenizedText, document: TokenizedText, codec: Codec) -> _Segments:
    """Combines a query and a document, with the model's separator tokens or its rerank template."""
    if not codec.card.rerank_template:
        start, separator, end = codec.pair_affixes
        return _Segments([*start, *query.tokens, *separator], [*document.tokens, *end])

    # The texts are tokenized again, because their first and last tokens merge with the template's.
    texts = {"{query}": query.text, "{document}": document.text}
    spans = [""]
    for part in re.split(r"(\{query\}|\{document\})", codec.card.rerank_template):
        if part in texts:
            first_span, *later_spans = codec.chat.split_special_spellings(texts[part])
            spans[-1] += first_span
            spans += later_spans
        else:
            spans[-1] += part
    tokens = codec.encode_part(spans[0], True)
    for span in spans[1:]:
        tokens += codec.encode_continuation(span)
    return _Segments(tokens)


def _concatenate_inputs(
    inputs: Iterable[_Segments], served_model: ServedModel, caller: Caller, param: str
) -> GenerationRequest:
    """Packs a request's tokenized inputs end to end into one scheduler task, noting their ends.

    `inputs` tokenizes lazily, so an input that is too long raises here, where its index is known.
    """
    tokens = array("i")
    input_ends = array("i")
    document_starts = array("i")
    try:
        for segments in inputs:
            start = len(tokens)
            tokens.extend(segments.first)
            tokens.extend(segments.second)
            if not segments.token_count:
                # An empty text has no tokens if the model adds none, so a space is embedded.
                tokens.extend(served_model.codec.encode_part(" ", False))
            if len(tokens) == start:
                raise invalid_value(param, f"item {len(input_ends)} has no tokens")
            if len(tokens) > _MAX_INPUT_TOKENS:
                problem = f"it comes to over {_MAX_INPUT_TOKENS:,} tokens. Send it in parts"
                raise invalid_value(param, problem)
            input_ends.append(len(tokens))
            document_starts.append(len(segments.first))
    except ContextLengthError as error:
        culprit = f"Item {len(input_ends)} of `{param}` is too long."
        error.args = (f"{culprit} {error} {_HOW_TO_TRUNCATE}",)
        raise

    verb = served_model.settings.kind.removesuffix("s")  # This gives "embed" or "rerank".
    task = Task(
        model=served_model.name,
        model_version=served_model.version,
        caller=caller,
        tokens=tokens,
        input_ends=input_ends,
        document_starts=document_starts,
        prompt_summary=PromptSummary(f"({len(input_ends)} to {verb})", len(tokens)),
    )
    return GenerationRequest([task], id_prefix=f"{verb}-", prompt_param=param)


def _check_input_count(count: int, max_count: int, param: str) -> None:
    if not 0 < count <= max_count:
        raise RequestError(f"`{param}` has {count:,} items. Send from 1 to {max_count:,}.", param)
