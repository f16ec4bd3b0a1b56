"""Tells which conversation a prompt belongs to, and why it was not found in the cache.

It remembers prompts as hashes, long after their cells have gone. The client's key names a
conversation where there is one, and otherwise the prefix does. It also remembers which
replica read each, and so is likely to have it.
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
    ReusePredictor,
    TurnGap,
    pace_of,
    turn_kind,
)
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Request, State

_BLOCK = 16
_REWRITTEN = 3 * _BLOCK  # tokens at a prompt's end that a template may write anew in the next turn
_STRANDS = 4096
_BLOCKS = 8 << 20
_FACTORS = np.random.default_rng(0).integers(1 << 62, size=_BLOCK, dtype=np.uint64) * 2 + 1

Hashes = NDArray[np.uint64]


class PromptFingerprint(NamedTuple):
    scope: str
    hashes: Hashes  # one for each block, of the whole prompt up to its end
    key: str = ""  # the client's own, for the conversation
    opening: int = 0  # a hash of its first user message
    continues: bool = False  # it holds an earlier answer


def block_hashes(tokens: ArrayLike) -> Hashes:
    """A collision can mislead only a diagnosis: cells are found by the tokens themselves."""
    ids = np.asarray(tokens)
    blocks = ids[: len(ids) // _BLOCK * _BLOCK].astype(np.uint64)
    mixed = blocks.reshape(-1, _BLOCK) @ _FACTORS
    mixed += np.arange(1, len(mixed) + 1, dtype=np.uint64) * _FACTORS[0]
    mixed = (mixed ^ (mixed >> np.uint64(31))) * _FACTORS[1]
    return np.cumsum(mixed ^ (mixed >> np.uint64(29)), dtype=np.uint64)


class _Home(NamedTuple):
    tokens: int  # of a strand's
    reader: Request


@dataclass(slots=True, eq=False)
class _Strand:
    """A prompt, which each prompt that extends it replaces."""

    hashes: Hashes
    id: int
    tokens: int
    conversation: int
    first_tokens: int  # of its conversation's first prompt
    names: list[tuple[str, str | int]]
    gap: TurnGap | None = None
    homes: dict[ModelInstance, _Home] = field(default_factory=dict)


class _Turn(NamedTuple):
    strand: _Strand
    pace: int
    common: int
    before: int  # the tokens of its conversation's last prompt, if it had one
    kin: list[tuple[_Strand, int]]  # and the tokens in common, from the most
    prices: dict[ModelInstance, int]  # what replicas have said that they have of it


class ConversationTracker:
    def __init__(self) -> None:
        self.returns = ReusePredictor()
        self._strands: dict[_Strand, None] = {}  # least recently used first
        # By scope, and by the hash of a first new block, a client's key or an opening.
        self._named: dict[tuple[str, str | int], _Strand] = {}
        self._blocks = 0
        self._turns: dict[int, _Turn] = {}  # of the requests in flight

    def trace(self, arrival: ev.Arrived, clues: PromptFingerprint) -> tuple[ev.Arrived, int]:
        """The arrival with its place among the others, and its pace."""
        chain = self._chain(clues)
        closest, blocks = chain[-1] if chain else (None, 0)
        common = blocks * _BLOCK
        last = self._last_turn(clues, closest, common)
        pace = FIRST_TURN
        if last is not None and last.gap is not None:
            last.gap.returned_s = min(last.gap.returned_s, arrival.t)
            pace = pace_of(arrival.t - last.gap.ended_s)
        strand = _Strand(
            clues.hashes,
            arrival.id,
            arrival.prompt_tokens,
            last.conversation if last else arrival.id,
            last.first_tokens if last else arrival.prompt_tokens,
            [],
        )
        kin = [(one, reach * _BLOCK) for one, reach in reversed(chain)]
        self._turns[arrival.id] = _Turn(strand, pace, common, last.tokens if last else 0, kin, {})
        if closest is not None and closest is last and _covers(common, closest.tokens):
            homes = closest.homes.items()
            strand.homes = {instance: _Home(min(common, had), by) for instance, (had, by) in homes}
            for name in self._forget(closest):
                self._name(strand, name)
        elif blocks < len(clues.hashes):
            self._name(strand, (clues.scope, int(clues.hashes[blocks])))
        if clues.key or clues.opening:
            self._name(strand, (clues.scope, clues.key or -clues.opening))
        self._strands[strand] = None
        self._blocks += len(strand.hashes)
        while len(self._strands) > _STRANDS or self._blocks > _BLOCKS:
            self._forget(next(iter(self._strands)))
        earlier = closest.id if closest else None
        return replace(
            arrival, conversation=strand.conversation, earlier=earlier, common_tokens=common
        ), pace

    def explain(self, started: ev.Started) -> tuple[ev.Started, int]:
        """The event with its reason for a miss, and the tokens lost to eviction.

        The replica's `changed_at` is where the prompt leaves all that the replica still has.
        """
        if (turn := self._turns.get(started.id)) is None:
            return replace(started, changed_at=None), 0
        common = max(turn.common, started.changed_at or 0)
        evicted = common - started.cached_tokens
        changed = turn.before - common
        if changed > _REWRITTEN and (changed >= evicted or (started.changed_at or 0) >= common):
            return replace(started, miss="changed", changed_at=common), 0
        lost = evicted > _REWRITTEN and (turn.before or (started.changed_at or 0) < common)
        known = turn.before or started.cached_tokens >= turn.strand.tokens - 1
        miss: ev.MissReason | None = "evicted" if lost else None if known else "new"
        return replace(started, miss=miss, changed_at=None), evicted if lost else 0

    def end(self, ended: ev.Ended) -> None:
        if (turn := self._turns.pop(ended.id, None)) is not None and ended.output_tokens:
            turn.strand.gap = self.returns.turn_ended(turn_kind(turn.pace, ended.called), ended.t)

    def settle(self, request: Request, instance: ModelInstance) -> None:
        """It has started there, and its conversation has left wherever it was."""
        if (turn := self._turns.get(request.id)) is None:
            return
        turn.prices.clear()
        homes = turn.strand.homes
        for old in [
            s for s, home in homes.items() if home.reader.conversation == request.conversation
        ]:
            del homes[old]
        homes[instance] = _Home(request.prompt_tokens, request)
        for strand, tokens in turn.kin:
            if instance not in strand.homes or strand.homes[instance].tokens < tokens:
                strand.homes[instance] = _Home(tokens, request)

    def priced(self, request: Request, instance: ModelInstance) -> None:
        if (turn := self._turns.get(request.id)) is not None:
            turn.prices[instance] = request.cached_tokens

    def cached_at(self, request: Request, instance: ModelInstance) -> int:
        """The tokens of its prompt that a replica has, or is reading, as far as is known."""
        if (turn := self._turns.get(request.id)) is None:
            return 0
        cached = turn.prices.get(instance, 0)
        for strand, tokens in turn.kin:
            if (home := strand.homes.get(instance)) is not None:
                reading = home.reader.prefilling and home.reader.state is State.RUNNING
                if reading or instance not in turn.prices:
                    cached = max(cached, min(tokens, home.tokens))
        return cached

    def home_of(self, request: Request) -> ModelInstance | None:
        """The replica that has read most of its prompt."""
        turn = self._turns.get(request.id)
        homes = next((strand.homes for strand, _ in turn.kin if strand.homes), {}) if turn else {}
        return max(reversed(homes), key=lambda instance: homes[instance].tokens, default=None)

    def _chain(self, clues: PromptFingerprint) -> list[tuple[_Strand, int]]:
        """Prompts with ever more blocks in common, and how many."""
        hashes = clues.hashes
        chain = list[tuple[_Strand, int]]()
        blocks = 0
        while blocks < len(hashes):
            if (strand := self._named.get((clues.scope, int(hashes[blocks])))) is None:
                break
            count = min(len(hashes), len(strand.hashes))
            differs = hashes[:count] != strand.hashes[:count]
            if (reach := int(differs.argmax()) if differs.any() else count) <= blocks:
                break
            chain.append((strand, reach))
            blocks = reach
        for strand, _ in reversed(chain):  # none may be forgotten before those found through it
            self._strands[strand] = self._strands.pop(strand)
        return chain

    def _last_turn(
        self, clues: PromptFingerprint, closest: _Strand | None, common: int
    ) -> _Strand | None:
        named = self._named.get((clues.scope, clues.key or -clues.opening))
        if clues.key:
            akin = closest and named and closest.conversation == named.conversation
            return closest if akin else named
        may_continue = clues.continues or not clues.opening  # of a raw prompt, nothing is known
        if may_continue and closest is not None and _covers(common, closest.first_tokens):
            return closest
        return named if clues.continues else None

    def _name(self, strand: _Strand, name: tuple[str, str | int]) -> None:
        if name not in strand.names:
            strand.names.append(name)
        self._named[name] = strand

    def _forget(self, strand: _Strand) -> list[tuple[str, str | int]]:
        """Returns the names that it had."""
        del self._strands[strand]
        self._blocks -= len(strand.hashes)
        names = [name for name in strand.names if self._named.get(name) is strand]
        for name in names:
            del self._named[name]
        return names


def _covers(common: int, tokens: int) -> bool:
    return common >= max(tokens - _REWRITTEN, tokens / 2)
