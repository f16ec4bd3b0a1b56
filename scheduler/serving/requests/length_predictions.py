"""Decides which requests the predictor is asked about, and when, and teaches it their lengths."""

from __future__ import annotations

from scheduler.core.events import Ended
from scheduler.core.request import Account
from scheduler.predictors.process_client import PredictorProcessClient
from scheduler.serving.requests.request_state import RequestState

_UNPREDICTED_TOKENS = 32
_AT_ONCE = 64  # so that a flood puts another key's prediction off by one batch at most


class LengthPredictions:
    def __init__(self, link: PredictorProcessClient) -> None:
        self.link = link
        self._unasked: dict[Account, dict[int, RequestState]] = {}  # by key
        self._awaited: dict[int, RequestState] = {}
        self._asked: set[int] = set()

    def want(self, flight: RequestState) -> None:
        self._unasked.setdefault(flight.request.account.key_account, {})[flight.request.id] = flight

    def heard(self, id: int) -> None:
        self._awaited.pop(id, None)

    def start_over(self) -> None:
        """The predictor is back, and may have lost what it was asked."""
        for flight in self._awaited.values():
            self.want(flight)
        self._awaited.clear()

    def ask(self, anyone_waits: bool) -> None:
        """A prediction takes a core, and eight together take as long as two apart.

        So with nobody waiting, they are put off until all have a first token, or one is well on.
        """
        if self._unasked and not anyone_waits:
            counts = [len(f.tokens) for own in self._unasked.values() for f in own.values()]
            if min(counts) == 0 and max(counts) < _UNPREDICTED_TOKENS:
                return
        while self._unasked and len(self._awaited) < _AT_ONCE:
            key = next(iter(self._unasked))
            own = self._unasked.pop(key)
            id = next(iter(own))
            if self._ask(own[id]):
                self._awaited[id] = own.pop(id)
                self._asked.add(id)
            if own:
                self._unasked[key] = own  # and so to the back
            if id in own:
                return

    def _ask(self, flight: RequestState) -> bool:
        """What is learned belongs to a model's file, whatever it is named."""
        return self.link.request_prediction(
            flight.request.id, flight.task.prompt_summary, flight.listing.codec.card.name
        )

    def settle(self, flight: RequestState, ended: Ended) -> None:
        id = ended.id
        key = flight.request.account.key_account
        teaches = (
            flight.listing.source == "real"
            and flight.task.has_natural_length
            and ended.output_tokens
        )
        unasked = self._unasked.get(key, {}).pop(id, None)
        if not self._unasked.get(key, True):
            del self._unasked[key]
        self._awaited.pop(id, None)
        if id in self._asked or (unasked and teaches and self._ask(flight)):
            self._asked.discard(id)
            tokens = ended.output_tokens if teaches else 0
            self.link.report_answer(id, tokens, censored=ended.reason != "stop")
