"""Has a draft model write drafts, where that pays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import perf_counter

from scheduler.backends.interface import Drafter
from scheduler.core.spec_decode.acceptance_rates import AcceptanceRates
from scheduler.core.spec_decode.draft_lengths import DraftCandidate, DraftChoice

# A kind of guess is how sure the draft model was, in fifths. The last is any, before it is made.
_PRIORS = (0.2, 0.35, 0.5, 0.7, 0.9, 0.7)
_ANY = 5
_DEEPEST = 12
_READ_IN_PASSING = 4  # tokens, with the first guess
_KEPT = 0.97  # of the usual odds, at each answer's end

Draft = tuple[list[int], list[float]]  # tokens, and each one's chance with all before it


class DraftModelProposer:
    def __init__(self) -> None:
        self._usual = AcceptanceRates(_PRIORS)
        self._odds: dict[int, AcceptanceRates] = {}
        self._guessed: dict[int, list[tuple[int, int]]] = {}  # in this step, each with its kind
        self.spent_s: dict[int, float] = {}  # on each, in this step

    def chance(self, id: int) -> float:
        if id not in self._odds:
            self._odds[id] = AcceptanceRates(self._usual)
        return self._odds[id].chances[_ANY]

    def prospect(self, id: int, most: int, context: int) -> DraftCandidate:
        chance = self.chance(id)
        chances = [chance**n for n in range(1, 1 + min(most, _DEEPEST))]
        return DraftCandidate(chances, context, needs_draft_model=True, max_length=most)

    def write(
        self,
        drafter: Drafter,
        choice: DraftChoice,
        unread: Mapping[int, int],
        most: Mapping[int, int],
        worth_s: Callable[[int], float],
        within_s: float,
    ) -> dict[int, Draft]:
        """For those in `unread` that the `choice` gave a draft. One that the model is behind with
        is read instead, if the rest of its answer is `worth_s` the reading."""
        chosen = [id for id in choice.lengths if id in unread]
        behind = [id for id in chosen if unread[id] > _READ_IN_PASSING]
        began = perf_counter()
        if repaying := [id for id in behind if drafter.cost.prompt_s(unread[id]) < worth_s(id)]:
            affordable = int(within_s / max(drafter.cost.prefill_s, 1e-9))
            nearest = min(repaying, key=unread.__getitem__)
            drafter.prefill(nearest, max(_READ_IN_PASSING, affordable))
            self.spent_s = {nearest: perf_counter() - began}
            return {}  # that has taken the step's allowance
        guesses: dict[int, Draft] = {id: ([], []) for id in chosen if id not in behind}
        drafts = {id: tokens for id, (tokens, _) in guesses.items()}
        while drafts:
            found = drafter.propose(drafts)
            drafts = {}
            for id, (token, sureness) in found.items():
                tokens, chances = guesses[id]
                kind = min(_ANY - 1, int(sureness * _ANY)) if sureness > 0 else 0
                self._guessed.setdefault(id, []).append((token, kind))
                tokens.append(token)
                chances.append(self._odds[id].chances[kind] * (chances[-1] if chances else 1))
                # It goes on while the next token is as likely as the last that was planned for.
                planned = self.chance(id) ** (choice.lengths[id] - 1)
                if chances[-1] >= 0.9 * planned and len(tokens) < min(most[id], _DEEPEST):
                    drafts[id] = tokens
        self.spent_s = {id: (perf_counter() - began) / len(guesses) for id in guesses}
        return guesses

    def note(self, id: int, tokens: list[int]) -> None:
        for (guess, kind), token in zip(self._guessed.pop(id, ()), tokens, strict=False):
            self._odds[id].record(kind, guess == token)
            self._odds[id].record(_ANY, guess == token)
            if guess != token:
                break

    def forget(self, id: int) -> None:
        if self._odds.pop(id, None) is not None:
            self._usual.decay(_KEPT)
