"""Finds the conversation that a prompt continues, and the replica likely to have its prefix cached.

Prompts are remembered as hashes of blocks of tokens, long after their KV state is evicted. That
also tells why a prompt missed the prefix cache: it was new, it was evicted, or its text changed.
A client may name its conversation with a key. Otherwise the prompt's prefix identifies it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from scheduler.core import events as ev
from scheduler.core.kvcache.reuse_prediction import (
    FIRST_TURN,
    ReuseForecast,
    ReusePredictor,
    TurnGap,
    pace_of,
    turn_kind,
)
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Request, State

_BLOCK_TOKENS = 16
# A chat template may rewrite this many tokens at a prompt's end when the next turn is added.
_REWRITTEN_TOKENS = 3 * _BLOCK_TOKENS
# Past either of these limits, the least recently used prompt is forgotten.
_MAX_PROMPTS = 4096
_MAX_BLOCKS = 8 << 20
# A block's hash is the sum of its tokens, each times one of these odd numbers.
_FACTORS = np.random.default_rng(0).integers(1 << 62, size=_BLOCK_TOKENS, dtype=np.uint64) * 2 + 1

Hashes = NDArray[np.uint64]
# A prompt is looked up by its cache scope and one of three things: the hash of its first block
# that no earlier prompt had, the client's key, or the negated hash of its first user message.
_LookupKey = tuple[str, str | int]


class PromptFingerprint(NamedTuple):
    """A prompt's hashes, by which the dispatcher matches it to earlier ones without its text."""

    cache_scope: str
    hashes: Hashes  # These come from `block_hashes`.
    conversation_key: str = ""  # The client's own name for the conversation, if it gave one.
    first_message_hash: int = 0  # The hash of the first user message, or 0 for a raw prompt.
    has_earlier_answer: bool = False

    @property
    def conversation_lookup(self) -> _LookupKey:
        return self.cache_scope, self.conversation_key or -self.first_message_hash


def block_hashes(tokens: ArrayLike) -> Hashes:
    """Returns a hash for each whole block of tokens, which covers all the blocks before it too.

    A collision can cause no wrong output, since the prefix cache compares the tokens themselves.
    """
    ids = np.asarray(tokens)
    blocks = ids[: len(ids) // _BLOCK_TOKENS * _BLOCK_TOKENS].astype(np.uint64)
    mixed = blocks.reshape(-1, _BLOCK_TOKENS) @ _FACTORS
    mixed += np.arange(1, len(mixed) + 1, dtype=np.uint64) * _FACTORS[0]
    mixed = (mixed ^ (mixed >> np.uint64(31))) * _FACTORS[1]
    return np.cumsum(mixed ^ (mixed >> np.uint64(29)), dtype=np.uint64)


class _CachedPrefix(NamedTuple):
    """How many of a prompt's tokens one replica has computed, and for which request."""

    tokens: int
    request: Request


@dataclass(slots=True, eq=False)
class _SeenPrompt:
    """An earlier prompt's hashes and where it is cached, until its conversation's next prompt."""

    hashes: Hashes
    request_id: int
    tokens: int
    conversation: int
    first_prompt_tokens: int  # The length of its conversation's first prompt.
    lookups: list[_LookupKey] = field(default_factory=list)
    gap: TurnGap | None = None  # This times the wait for the next turn, once the answer has ended.
    cached_on: dict[ModelInstance, _CachedPrefix] = field(default_factory=dict)


class _Turn(NamedTuple):
    """One request in flight: the earlier prompts that share its prefix, and its cache hits."""

    prompt: _SeenPrompt
    pace: int
    common_tokens: int  # The longest prefix that it shares with any earlier prompt.
    previous_tokens: int  # The length of its conversation's previous prompt, or 0 with none.
    relatives: list[tuple[_SeenPrompt, int]]  # Prompts and the tokens in common, the most first.
    reported_hits: dict[ModelInstance, int]  # The cache hits that replicas have reported for it.


class ConversationTracker:
    """Remembers recent prompts, to tell each one's conversation and which replica has it cached."""

    def __init__(self) -> None:
        self._reuse = ReusePredictor()
        self._prompts: dict[_SeenPrompt, None] = {}  # The least recently used is first.
        self._by_lookup: dict[_LookupKey, _SeenPrompt] = {}
        self._blocks = 0  # The number of hashes in all the prompts.
        self._turns: dict[int, _Turn] = {}  # by request id

    @property
    def reuse_forecast(self) -> ReuseForecast:
        """The current estimate of how soon conversations continue, which guides cache eviction."""
        return self._reuse.forecast

    def refit_reuse_forecast(self, now: float) -> ReuseForecast | None:
        """Refits and returns the forecast of how soon conversations continue, for cache eviction.

        Returns None if too few requests have ended since the last fit.
        """
        return self._reuse.refit_if_due(now)

    def identify(
        self, arrival: ev.Arrived, fingerprint: PromptFingerprint
    ) -> tuple[ev.Arrived, int]:
        """Finds which conversation a new prompt continues, and remembers the prompt.

        Returns the arrival event with its conversation filled in, and a category for predicting
        cache reuse: whether the prompt starts a conversation, or came soon or long after the last
        answer.
        """
        relatives = self._find_relatives(fingerprint)
        closest, common_tokens = relatives[0] if relatives else (None, 0)
        previous = self._previous_turn(fingerprint, closest, common_tokens)
        pace = FIRST_TURN
        if previous is not None and previous.gap is not None:
            previous.gap.note_return(arrival.t)
            pace = pace_of(arrival.t - previous.gap.ended_s)
        prompt = _SeenPrompt(
            hashes=fingerprint.hashes,
            request_id=arrival.id,
            tokens=arrival.prompt_tokens,
            conversation=previous.conversation if previous else arrival.id,
            first_prompt_tokens=previous.first_prompt_tokens if previous else arrival.prompt_tokens,
        )
        previous_tokens = previous.tokens if previous else 0
        self._turns[arrival.id] = _Turn(prompt, pace, common_tokens, previous_tokens, relatives, {})

        common_blocks = common_tokens // _BLOCK_TOKENS
        if previous is not None and previous is closest and _covers(common_tokens, previous.tokens):
            self._replace(previous, prompt, common_tokens)
        elif common_blocks < len(prompt.hashes):
            self._add_lookup(prompt, (fingerprint.cache_scope, int(prompt.hashes[common_blocks])))
        if fingerprint.conversation_key or fingerprint.first_message_hash:
            self._add_lookup(prompt, fingerprint.conversation_lookup)
        self._remember(prompt)

        identified = replace(
            arrival,
            conversation=prompt.conversation,
            earlier=closest.request_id if closest else None,
            common_tokens=common_tokens,
        )
        return identified, pace

    def explain_miss(self, started: ev.Started) -> tuple[ev.Started, int]:
        """Returns a `Started` event with its cache miss explained, and the tokens evicted.

        The cause is "new", "evicted", "changed" (the client edited the conversation), or None for a
        hit. On input, `changed_at` is the prompt's longest match with any prompt that the replica
        remembers. On output it is the position of the edit, or None unless the cause is "changed".
        """
        turn = self._turns.get(started.id)
        if turn is None:
            return replace(started, changed_at=None), 0
        known_to_replica = started.changed_at or 0
        common = max(turn.common_tokens, known_to_replica)
        replica_forgot = known_to_replica < common
        evicted = common - started.cached_tokens
        changed = turn.previous_tokens - common
        if changed > _REWRITTEN_TOKENS and (changed >= evicted or not replica_forgot):
            return replace(started, miss="changed", changed_at=common), 0
        if evicted > _REWRITTEN_TOKENS and (turn.previous_tokens or replica_forgot):
            return replace(started, miss="evicted", changed_at=None), evicted
        is_hit = turn.previous_tokens or started.cached_tokens >= turn.prompt.tokens - 1
        return replace(started, miss=None if is_hit else "new", changed_at=None), 0

    def note_started(self, request: Request, instance: ModelInstance) -> None:
        """Records that a request has started on a replica, which now caches its conversation."""
        turn = self._turns.get(request.id)
        if turn is None:
            return
        turn.reported_hits.clear()
        cached_on = turn.prompt.cached_on
        for other, prefix in list(cached_on.items()):
            if prefix.request.spec.conversation == request.spec.conversation:
                del cached_on[other]
        cached_on[instance] = _CachedPrefix(request.prompt_tokens, request)
        for relative, common_tokens in turn.relatives:
            known = relative.cached_on.get(instance)
            if known is None or known.tokens < common_tokens:
                relative.cached_on[instance] = _CachedPrefix(common_tokens, request)

    def note_cache_match(self, request: Request, instance: ModelInstance) -> None:
        """Records the cache hit that a replica has just reported for a queued request."""
        turn = self._turns.get(request.id)
        if turn:
            turn.reported_hits[instance] = request.cached_tokens

    def note_ended(self, ended: ev.Ended) -> None:
        """Stops tracking an ended request, and starts timing the wait for its conversation's next.

        Those waits train the forecast of prefix reuse. A request with no output is not timed.
        """
        turn = self._turns.pop(ended.id, None)
        if turn is not None and ended.output_tokens:
            turn.prompt.gap = self._reuse.turn_ended(turn_kind(turn.pace, ended.called), ended.t)

    def cached_tokens_on(self, request: Request, instance: ModelInstance) -> int:
        """Returns how many of a request's prompt tokens a replica probably has, or is prefilling.

        If the replica has reported its cache hit for the request, that is used. Otherwise the hit
        is guessed from the earlier prompts that ran there. A shared prefix that is still being
        prefilled counts in both cases.
        """
        turn = self._turns.get(request.id)
        if turn is None:
            return 0
        cached_tokens = turn.reported_hits.get(instance, 0)
        for relative, common_tokens in turn.relatives:
            prefix = relative.cached_on.get(instance)
            if prefix:
                in_progress = prefix.request.prefilling and prefix.request.state is State.RUNNING
                if in_progress or instance not in turn.reported_hits:
                    cached_tokens = max(cached_tokens, min(common_tokens, prefix.tokens))
        return cached_tokens

    def instance_with_prefix(self, request: Request) -> ModelInstance | None:
        """Returns the replica that has computed the most of a request's prompt, if any has."""
        turn = self._turns.get(request.id)
        if turn is None:
            return None
        for relative, _ in turn.relatives:
            if relative.cached_on:
                newest_first = reversed(relative.cached_on.items())
                instance, _ = max(newest_first, key=lambda item: item[1].tokens)
                return instance
        return None

    def _find_relatives(self, fingerprint: PromptFingerprint) -> list[tuple[_SeenPrompt, int]]:
        """Returns earlier prompts that begin like this one, with the tokens in common, most first.

        Each prompt is indexed by its first block that was new. So the search follows one prompt as
        far as it matches, looks up the next block, and goes on with the prompt found there.
        """
        hashes = fingerprint.hashes
        relatives = []
        blocks = 0
        while blocks < len(hashes):
            prompt = self._by_lookup.get((fingerprint.cache_scope, int(hashes[blocks])))
            if prompt is None:
                break
            count = min(len(hashes), len(prompt.hashes))
            differs = hashes[:count] != prompt.hashes[:count]
            common_blocks = int(differs.argmax()) if differs.any() else count
            if common_blocks <= blocks:
                break
            blocks = common_blocks
            relatives.append((prompt, blocks * _BLOCK_TOKENS))
        relatives.reverse()
        # In this order, a prompt is never forgotten before those that are found through it.
        for prompt, _ in relatives:
            self._prompts[prompt] = self._prompts.pop(prompt)
        return relatives

    def _previous_turn(
        self, fingerprint: PromptFingerprint, closest: _SeenPrompt | None, common_tokens: int
    ) -> _SeenPrompt | None:
        """Returns the previous prompt of the same conversation, or None if this one starts it."""
        named = self._by_lookup.get(fingerprint.conversation_lookup)
        if fingerprint.conversation_key:
            if closest and named and closest.conversation == named.conversation:
                return closest
            return named
        is_raw_prompt = not fingerprint.first_message_hash
        may_continue = fingerprint.has_earlier_answer or is_raw_prompt
        if may_continue and closest and _covers(common_tokens, closest.first_prompt_tokens):
            return closest
        return named if fingerprint.has_earlier_answer else None

    def _replace(self, old: _SeenPrompt, new: _SeenPrompt, common_tokens: int) -> None:
        """Replaces a conversation's remembered prompt `old` by its next prompt, `new`.

        Replicas that cached `old` are taken to have cached up to `common_tokens` of `new`.
        """
        for instance, prefix in old.cached_on.items():
            new.cached_on[instance] = prefix._replace(tokens=min(common_tokens, prefix.tokens))
        for lookup in self._forget(old):
            self._add_lookup(new, lookup)

    def _add_lookup(self, prompt: _SeenPrompt, lookup: _LookupKey) -> None:
        if lookup not in prompt.lookups:
            prompt.lookups.append(lookup)
        self._by_lookup[lookup] = prompt

    def _remember(self, prompt: _SeenPrompt) -> None:
        self._prompts[prompt] = None
        self._blocks += len(prompt.hashes)
        while len(self._prompts) > _MAX_PROMPTS or self._blocks > _MAX_BLOCKS:
            self._forget(next(iter(self._prompts)))

    def _forget(self, prompt: _SeenPrompt) -> list[_LookupKey]:
        """Forgets an earlier prompt, and returns the index keys that still pointed to it."""
        del self._prompts[prompt]
        self._blocks -= len(prompt.hashes)
        lookups = [lookup for lookup in prompt.lookups if self._by_lookup.get(lookup) is prompt]
        for lookup in lookups:
            del self._by_lookup[lookup]
        return lookups


def _covers(common_tokens: int, prompt_tokens: int) -> bool:
    """Returns whether a shared prefix covers all of an earlier prompt but its last few tokens.

    A chat template may rewrite a prompt's last few tokens when the next turn is added.
    """
    return common_tokens >= max(prompt_tokens - _REWRITTEN_TOKENS, prompt_tokens / 2)
