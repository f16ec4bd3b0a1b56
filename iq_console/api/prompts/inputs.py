"""Texts to embed, or a query and its documents, made into one task that is read in pieces."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence

from iq_console.api.errors import invalid
from iq_console.api.generation import Wanted
from iq_console.api.prompts.raw import check_tokens
from scheduler.errors import ContextError, RequestError
from scheduler.predictors.cues import Question
from scheduler.serving.catalog import Listing
from scheduler.task import Caller, Task

MAX_INPUTS = 16_384
_MAX_NUMBERS = 1 << 23  # in one answer
_MAX_TOKENS = 1 << 22  # a query counts once for each document
_CHARS_A_TOKEN_AT_MOST = 64
Input = str | Sequence[int]


def _tokens(given: Input, room: int, listing: Listing, param: str, cuts: bool) -> Sequence[int]:
    """What spells a special token stays text."""
    if isinstance(given, str):
        tokens: Sequence[int] = listing.codec.encode_part(
            given[: _CHARS_A_TOKEN_AT_MOST * room] if cuts else given, False
        )
    else:
        check_tokens(tokens := given, listing.codec, param)
    if len(tokens) > room and not cuts:
        context = listing.context_tokens
        raise ContextError(len(tokens) + context - room, context, param)
    return tokens[:room]


def _wanted(
    inputs: Iterable[Sequence[Sequence[int]]], listing: Listing, caller: Caller, param: str
) -> Wanted:
    tokens, ends = array("i"), array("i")
    try:
        for parts in inputs:
            for part in parts:
                tokens.extend(part)
            if len(tokens) == (ends[-1] if ends else 0):
                raise invalid(param, f"item {len(ends)} is empty")
            if len(tokens) > _MAX_TOKENS:
                raise invalid(param, f"it comes to over {_MAX_TOKENS:,} tokens. Send it in parts")
            ends.append(len(tokens))
    except ContextError as error:
        error.args = (f"Item {len(ends)} of `{param}` is too long. {error}",)
        raise
    task = Task(
        model=listing.name,
        edition=listing.edition,
        caller=caller,
        tokens=tokens,
        ends=ends,
        question=Question(f"({len(ends)} to {listing.terms.kind[:-1]})", len(tokens)),
    )
    return Wanted([task], f"{listing.terms.kind[:-1]}-", prompt_param=param)


def _check_count(count: int, most: int, param: str) -> None:
    if not 0 < count <= most:
        raise RequestError(f"`{param}` has {count:,} items. Send from 1 to {most:,}.", param)


def to_embed(
    inputs: Sequence[Input], listing: Listing, caller: Caller, param: str, cuts: bool = False
) -> Wanted:
    """Tokens get those around a text too, unless they bring them."""
    dimensions = max(1, listing.codec.card.dimensions)
    _check_count(len(inputs), min(MAX_INPUTS, _MAX_NUMBERS // dimensions), param)
    start, end = (list(side) for side in listing.codec.around_text)
    room = listing.context_tokens - len(start) - len(end)

    def framed(given: Input) -> Sequence[Sequence[int]]:
        if not isinstance(given, str):
            given = given[len(start) :] if given[: len(start)] == start else given
            given = given[: -len(end)] if end and given[-len(end) :] == end else given
        return start, _tokens(given, room, listing, param, cuts), end

    return _wanted(map(framed, inputs), listing, caller, param)


def to_rerank(
    query: str,
    documents: Sequence[str],
    listing: Listing,
    caller: Caller,
    param: str,
    cuts: bool,
    most_tokens: int | None,
) -> Wanted:
    """To fit, the query is cut to half of the context, and each document to the rest."""
    _check_count(len(documents), MAX_INPUTS, param)
    start, between, end = listing.codec.around_pair
    room = listing.context_tokens - len(start) - len(between) - len(end)
    asked = _tokens(query, room // 2 if cuts else room, listing, "query", cuts)
    room -= len(asked)
    if most_tokens is not None and most_tokens <= room:
        room, cuts = most_tokens, True
    own = (_tokens(document, room, listing, param, cuts) for document in documents)
    return _wanted(((start, asked, between, one, end) for one in own), listing, caller, param)
