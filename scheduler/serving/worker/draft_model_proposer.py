"""Proposes speculative drafts with a small draft model, and learns how often they are accepted.

A draft token's chance of acceptance is learned for each request, by how confident the draft model
was of that token. A draft grows one token at a time for as long as its chance stays high enough.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import perf_counter

from scheduler.backends.interface import Drafter
from scheduler.core.spec_decode.acceptance_rates import AcceptanceRates
from scheduler.core.spec_decode.draft_lengths import DraftCandidate, DraftChoice

# Acceptance rates are kept for this many equal bins of the draft model's confidence.
_CONFIDENCE_BINS = 5
# One more rate covers every token, for planning a draft before its confidence is known.
_ANY_CONFIDENCE = _CONFIDENCE_BINS
# The rates that are assumed at first: one for each bin, and then the overall one.
_PRIOR_RATES = (0.2, 0.35, 0.5, 0.7, 0.9, 0.7)
# The rates shared by all requests keep this much of their weight each time an answer ends.
_RATE_DECAY = 0.97
# No draft is longer than this, since each token takes a step of the draft model.
_MAX_DRAFT_LENGTH = 12
# A draft goes on while its chance is at least this share of the one that its plan assumed.
_MIN_SHARE_OF_PLANNED_CHANCE = 0.9
# The draft model can read this many tokens that it has missed along with its first proposal.
_MAX_UNREAD_TOKENS = 4

# A draft's tokens, and for each the chance that it is accepted along with all those before it.
Draft = tuple[list[int], list[float]]


class DraftModelProposer:
    """Runs a draft model for a target model's requests, and tracks its acceptance rates."""

    def __init__(self) -> None:
        self._shared_rates = AcceptanceRates(_PRIOR_RATES)
        self._rates: dict[int, AcceptanceRates] = {}
        # For the current step: each proposed token with its confidence bin, and the time taken.
        self._proposed: dict[int, list[tuple[int, int]]] = {}
        self._spent_s: dict[int, float] = {}

    def acceptance_rate(self, id: int) -> float:
        """Returns the chance that the draft model gets a request's next token right."""
        if id not in self._rates:
            self._rates[id] = AcceptanceRates(self._shared_rates)
        return self._rates[id].chances[_ANY_CONFIDENCE]

    def candidate(self, id: int, max_length: int, context: int) -> DraftCandidate:
        """Returns a request's chances that a draft of 1, 2, 3 or more tokens is accepted whole.

        The draft model is not run. The estimate is used to choose how long a draft to ask it for.
        """
        rate = self.acceptance_rate(id)
        chances = [rate**length for length in range(1, 1 + min(max_length, _MAX_DRAFT_LENGTH))]
        return DraftCandidate(chances, context, needs_draft_model=True, max_length=max_length)

    def propose(
        self,
        drafter: Drafter,
        choice: DraftChoice,
        unread: Mapping[int, int],
        max_lengths: Mapping[int, int],
        expected_saving_s: Callable[[int], float],
        budget_s: float,
    ) -> dict[int, Draft]:
        """Runs the draft model, and returns the speculative drafts that it made, by request id.

        `choice` names the requests to draft for. `unread` gives the number of each request's tokens
        that the draft model has yet to prefill, and a request with more than a few gets no draft.
        If prefilling such a request takes less time than drafts should save it
        (`expected_saving_s`), this call instead spends about `budget_s` seconds on that prefill,
        and returns no drafts.
        """
        began_s = perf_counter()
        chosen = [id for id in choice.lengths if id in unread]
        behind = [id for id in chosen if unread[id] > _MAX_UNREAD_TOKENS]
        repaying = [
            id for id in behind if drafter.cost.prompt_s(unread[id]) < expected_saving_s(id)
        ]
        if repaying:
            nearest = min(repaying, key=lambda id: unread[id])
            affordable_tokens = int(budget_s / max(drafter.cost.prefill_s, 1e-9))
            drafter.prefill(nearest, max(_MAX_UNREAD_TOKENS, affordable_tokens))
            self._spent_s = {nearest: perf_counter() - began_s}
            return {}
        drafts: dict[int, Draft] = {id: ([], []) for id in chosen if id not in behind}
        growing = {id: tokens for id, (tokens, _) in drafts.items()}
        while growing:
            proposals = drafter.propose(growing)
            growing = {}
            for id, (token, confidence) in proposals.items():
                tokens, chances = drafts[id]
                confidence_bin = _confidence_bin(confidence)
                self._proposed.setdefault(id, []).append((token, confidence_bin))
                chance_so_far = chances[-1] if chances else 1.0
                tokens.append(token)
                chances.append(chance_so_far * self._rates[id].chances[confidence_bin])
                planned_chance = self.acceptance_rate(id) ** (choice.lengths[id] - 1)
                is_likely = chances[-1] >= _MIN_SHARE_OF_PLANNED_CHANCE * planned_chance
                if is_likely and len(tokens) < min(max_lengths[id], _MAX_DRAFT_LENGTH):
                    growing[id] = tokens
        self._spent_s = {id: (perf_counter() - began_s) / len(drafts) for id in drafts}
        return drafts

    def take_spent_s(self, id: int) -> float:
        """Returns the draft model's seconds spent on a request in this step, and resets them."""
        return self._spent_s.pop(id, 0.0)

    def record_tokens(self, id: int, tokens: list[int]) -> None:
        """Updates a request's acceptance rates, by comparing its draft with the sampled tokens."""
        proposed = self._proposed.pop(id, ())
        for (draft_token, confidence_bin), token in zip(proposed, tokens, strict=False):
            is_accepted = draft_token == token
            self._rates[id].record(confidence_bin, is_accepted)
            self._rates[id].record(_ANY_CONFIDENCE, is_accepted)
            if not is_accepted:
                break

    def remove_request(self, id: int) -> None:
        if self._rates.pop(id, None) is not None:
            self._shared_rates.decay(_RATE_DECAY)


def _confidence_bin(confidence: float) -> int:
    if confidence > 0:  # This also keeps a NaN out.
        return min(_CONFIDENCE_BINS - 1, int(confidence * _CONFIDENCE_BINS))
    return 0
