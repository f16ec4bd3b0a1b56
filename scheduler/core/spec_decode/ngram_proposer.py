"""Follows one answer, and guesses that it goes on as some known text did (after SuffixDecoding).

Every token shows whether the guess was right, so the odds are learned even where none is drafted.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress

from scheduler.core.spec_decode.acceptance_rates import AcceptanceRates
from scheduler.core.spec_decode.ngram_index import MAX_NGRAM, NgramHashes, NgramIndex, ngram_hashes

# A kind of guess is where it comes from, and how long the match before it is.
_OWN, _RECENT, _PREDICTED, _RESUMED = range(4)
_MATCHES = (0, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LONGEST = _MATCHES[-1]
_BANDS = [bisect_right(_MATCHES, matched) - 1 for matched in range(_LONGEST + 1)]
_FOUND = (0.1, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)
_EXPECTED = (0.5, 0.7, 0.8, 0.85, 0.9, 0.9, 0.9, 0.95, 0.95, 0.95)
PRIOR_ACCEPTANCE_RATES = (*_FOUND, *_FOUND, *_EXPECTED, *_EXPECTED)
_COMPARED = 32
_DETOUR_TOKENS = 24  # an edit mostly takes up its source again within so many
_ANSWER_ROOM = 4096
_LIKELY = 0.5


class NgramProposer:
    def __init__(
        self,
        prompt: Sequence[int],
        prediction: Sequence[int],
        recent: NgramIndex | None,
        usual: AcceptanceRates,
    ) -> None:
        self.foreseen = self.missed = 0  # of its likely guesses
        self._own = NgramIndex(prompt, _ANSWER_ROOM)
        self._odds = AcceptanceRates(usual)
        self._answer_at = len(self._own.tokens)
        self._keys: NgramHashes = ngram_hashes(self._own.tokens[-MAX_NGRAM:])
        self._sources = [(self._own, _OWN)]
        if recent is not None:
            self._sources.append((recent, _RECENT))
        self._corpus = self._own
        self._source = _OWN
        self._place = 0
        self._matched = 0
        self._left: tuple[NgramIndex, int, int] | None = None  # where a long match broke, and when
        self._predicted = NgramIndex(prediction, 0) if prediction else None
        if self._predicted is not None:
            self._sources.insert(0, (self._predicted, _PREDICTED))
            self._corpus = self._predicted
            self._source = _PREDICTED
            self._place = MAX_NGRAM
            self._left = self._predicted, MAX_NGRAM, self._answer_at

    @property
    def answer(self) -> Sequence[int]:
        return self._own.tokens[self._answer_at :]

    @property
    def follows_prediction(self) -> bool:
        return self._corpus is self._predicted

    def _kind(self, ahead: int) -> int:
        return self._source * len(_MATCHES) + _BANDS[min(_LONGEST, self._matched + ahead)]

    def append(self, token: int) -> None:
        own = self._own
        source = self._corpus.tokens
        place = self._place
        right = False
        if 0 < place < len(source):
            kind = self._kind(0)
            right = source[place] == token
            if self._odds.chances[kind] >= _LIKELY:
                self.foreseen = self.foreseen + right
                self.missed = self.missed + (not right)
            self._odds.record(kind, right)
        own.append(token, self._keys)
        self._keys = ngram_hashes(own.tokens[-MAX_NGRAM:])
        if right:
            self._place = place + 1
            self._matched = self._matched + 1
        else:
            if self._matched >= MAX_NGRAM:
                self._left = self._corpus, place, len(own.tokens)
            self._place = self._matched = 0
        if self._matched < MAX_NGRAM:
            self._seek()

    def _seek(self) -> None:
        """A long match is taken up again if it can be. Otherwise the likeliest wins."""
        text = self._own.tokens
        if self._left is not None and not (self._place and self._source in (_PREDICTED, _RESUMED)):
            self._resume(*self._left)
        if self._place and self._source == _RESUMED:
            return
        chances = self._odds.chances
        best = chances[self._kind(0)] if self._place else 0.0
        for corpus, source in self._sources:
            place, matched = corpus.find(self._keys, text, _COMPARED)
            if place and (chance := chances[source * len(_MATCHES) + _BANDS[matched]]) > best:
                self._corpus = corpus
                self._source = source
                best = chance
                self._place = place
                self._matched = matched

    def _resume(self, corpus: NgramIndex, left: int, when: int) -> None:
        """At first as if one token had been replaced, and later after the last one written."""
        text = self._own.tokens
        place = left + 1 if when == len(text) else 0
        if len(text) - when >= _DETOUR_TOKENS:
            self._left = None
        with suppress(ValueError):
            place = place or 1 + corpus.tokens.index(text[-1], left, left + _DETOUR_TOKENS)
        if 0 < place < len(corpus.tokens):
            self._corpus = corpus
            self._source = _RESUMED
            self._place = place
            self._matched = corpus.matched(place, text, _COMPARED)

    def propose(self, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """The next tokens, each with the chance that it and all before it are right."""
        tokens: list[int] = []
        chances: list[float] = []
        source = self._corpus.tokens
        place = self._place
        chance = 1.0
        for ahead in range(most if place else 0):
            chance *= self._odds.chances[self._kind(ahead)]
            if place + ahead < len(source):
                token = source[place + ahead]
            elif self._corpus is self._own:  # it repeats itself, and the copy overtakes its source
                token = tokens[place + ahead - len(source)]
            else:
                break
            if chance < least_chance or token < 0:
                break
            tokens.append(token)
            chances.append(chance)
        return tokens, chances
