"""Proposes draft tokens by finding an answer's last tokens in known text (after SuffixDecoding).

The known texts are the request's own prompt and answer, its tenant's recent answers, and the
client's `prediction`. The proposer keeps a cursor in one of them, and proposes what follows the
cursor. Each generated token shows whether the next proposal was right, so acceptance rates are
learned even while nothing is drafted.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from scheduler.core.spec_decode.acceptance_rates import AcceptanceRates
from scheduler.core.spec_decode.ngram_index import MAX_NGRAM, NgramHashes, NgramIndex, ngram_hashes

# An acceptance rate is learned for each source of a match and each bucket of its length.
_OWN_TEXT = 0
_RECENT_ANSWERS = 1
_PREDICTION = 2
_RESUMED_MATCH = 3  # A long match that broke, as at an edit, and was picked up again.
_BUCKET_STARTS = (0, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LONGEST_MATCH = _BUCKET_STARTS[-1]
_BUCKET_OF = [bisect_right(_BUCKET_STARTS, length) - 1 for length in range(_LONGEST_MATCH + 1)]

# These are the prior rates by bucket: for a match found by search, and for one that was expected.
_FOUND_RATES = (0.1, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)
_EXPECTED_RATES = (0.5, 0.7, 0.8, 0.85, 0.9, 0.9, 0.9, 0.95, 0.95, 0.95)
PRIOR_ACCEPTANCE_RATES = (*_FOUND_RATES, *_FOUND_RATES, *_EXPECTED_RATES, *_EXPECTED_RATES)

# A new match is measured backwards for at most this many tokens.
_MAX_COMPARED = 32
# An edit usually returns to the text that it copies within this many tokens.
_MAX_EDIT_TOKENS = 24
# The index of a request's own text is sized for an answer of this many tokens.
_EXPECTED_ANSWER_TOKENS = 4096
# A proposal with at least this chance counts in `foreseen` or `missed`.
_CONFIDENT_CHANCE = 0.5


class _BrokenMatch(NamedTuple):
    """Where the answer stopped copying a known text, so that drafting can pick it up again."""

    text: NgramIndex
    position: int
    own_length: int  # The length of the request's own text at that moment.


class NgramProposer:
    """Follows one answer token by token, and proposes its continuation from known text."""

    def __init__(
        self,
        prompt: Sequence[int],
        prediction: Sequence[int],
        recent: NgramIndex | None,
        model_rates: AcceptanceRates,
    ) -> None:
        self.foreseen = 0  # Confident proposals that were right.
        self.missed = 0  # Confident proposals that were wrong.
        self._rates = AcceptanceRates(model_rates)
        self._own = NgramIndex(prompt, _EXPECTED_ANSWER_TOKENS)
        self._answer_start = len(self._own.tokens)
        self._hashes: NgramHashes = ngram_hashes(self._own.tokens[-MAX_NGRAM:])
        self._searched = [(self._own, _OWN_TEXT)]
        if recent is not None:
            self._searched.append((recent, _RECENT_ANSWERS))

        # The cursor is at `_position` of `_text`, after `_matched` tokens that the answer also ends
        # with. A position of 0 means that there is no match.
        self._text = self._own
        self._source = _OWN_TEXT
        self._position = 0
        self._matched = 0
        self._broken: _BrokenMatch | None = None

        self._prediction = NgramIndex(prediction, 0) if prediction else None
        if self._prediction is not None:
            self._searched.insert(0, (self._prediction, _PREDICTION))
            self._move_cursor(self._prediction, _PREDICTION, position=MAX_NGRAM, matched=0)
            self._broken = _BrokenMatch(self._prediction, MAX_NGRAM, self._answer_start)

    @property
    def answer(self) -> Sequence[int]:
        return self._own.tokens[self._answer_start :]

    @property
    def follows_prediction(self) -> bool:
        """Whether the next draft comes from the predicted output that the client sent."""
        return self._text is self._prediction

    def propose(self, max_tokens: int, min_chance: float) -> tuple[list[int], list[float]]:
        """Returns draft tokens, and for each the chance that it and all before it are accepted."""
        tokens: list[int] = []
        chances: list[float] = []
        position = self._position
        if not position:
            return tokens, chances
        known = self._text.tokens
        chance = 1.0
        for ahead in range(max_tokens):
            chance *= self._rates.chances[self._kind(ahead)]
            if position + ahead < len(known):
                token = known[position + ahead]
            elif self._text is self._own:
                # The answer is repeating itself, so the proposal continues from its own tokens.
                token = tokens[position + ahead - len(known)]
            else:
                break
            if chance < min_chance or token < 0:
                break
            tokens.append(token)
            chances.append(chance)
        return tokens, chances

    def append(self, token: int) -> None:
        """Takes the answer's next token, updates the acceptance rates, and finds the next match."""
        own = self._own
        known = self._text.tokens
        position = self._position
        right = False
        if 0 < position < len(known):
            kind = self._kind(0)
            right = known[position] == token
            if self._rates.chances[kind] >= _CONFIDENT_CHANCE:
                if right:
                    self.foreseen += 1
                else:
                    self.missed += 1
            self._rates.record(kind, right)
        own.append(token, self._hashes)
        self._hashes = ngram_hashes(own.tokens[-MAX_NGRAM:])
        if right:
            self._position += 1
            self._matched += 1
        else:
            if self._matched >= MAX_NGRAM:
                self._broken = _BrokenMatch(self._text, position, len(own.tokens))
            self._position = 0
            self._matched = 0
        if self._matched < MAX_NGRAM:
            self._find_better_match()

    def _kind(self, ahead: int) -> int:
        """Returns the index of the acceptance rate for the draft token `ahead` places from now.

        A rate is learned for each source of text, such as the prompt, and each range of match
        lengths.
        """
        bucket = _BUCKET_OF[min(_LONGEST_MATCH, self._matched + ahead)]
        return self._source * len(_BUCKET_STARTS) + bucket

    def _move_cursor(self, text: NgramIndex, source: int, position: int, matched: int) -> None:
        self._text = text
        self._source = source
        self._position = position
        self._matched = matched

    def _find_better_match(self) -> None:
        """Chooses the place in a known text, such as the prompt, from which to copy draft tokens.

        It first tries to rejoin a long passage that the answer was copying until it diverged.
        Failing that, it takes the n-gram match with the highest learned acceptance rate.
        """
        is_on_expected_text = self._position and self._source in (_PREDICTION, _RESUMED_MATCH)
        if self._broken is not None and not is_on_expected_text:
            self._resume(self._broken)
        if self._position and self._source == _RESUMED_MATCH:
            return
        chances = self._rates.chances
        best_chance = chances[self._kind(0)] if self._position else 0.0
        for text, source in self._searched:
            position, matched = text.find(self._hashes, self._own.tokens, _MAX_COMPARED)
            if position:
                chance = chances[source * len(_BUCKET_STARTS) + _BUCKET_OF[matched]]
                if chance > best_chance:
                    best_chance = chance
                    self._move_cursor(text, source, position, matched)

    def _resume(self, broken: _BrokenMatch) -> None:
        """Tries to go on drafting from the text that the answer was copying until it diverged."""
        own_tokens = self._own.tokens
        known = broken.text.tokens
        tokens_since = len(own_tokens) - broken.own_length
        if tokens_since >= _MAX_EDIT_TOKENS:
            self._broken = None
        if tokens_since == 0:
            position = broken.position + 1  # At first, assume that one token was replaced.
        else:
            end = broken.position + _MAX_EDIT_TOKENS
            try:
                position = known.index(own_tokens[-1], broken.position, end) + 1
            except ValueError:
                return
        if position < len(known):
            matched = broken.text.match_length(position, own_tokens, _MAX_COMPARED)
            self._move_cursor(broken.text, _RESUMED_MATCH, position, matched)
