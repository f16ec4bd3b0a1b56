"""Asks the predictor's process how long each answer will be, and reports the true lengths to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.request import Account
from scheduler.predictors.subprocess_client import PredictorProcessClient
from scheduler.predictors.subprocess_messages import Health, Notice, PredictorReply, PredictorSetup
from scheduler.serving.requests.request_state import RequestState
from scheduler.telemetry.event_bus import EventBus

# With no backlog, predictions are put off no longer than until an answer has this many tokens.
_MAX_TOKENS_UNPREDICTED = 32
# With only this many outstanding, one API key's flood delays another key's by one batch at most.
_MAX_OUTSTANDING = 64


class LengthPredictions:
    """Sends requests to the answer-length predictor, and gives its results to the dispatcher.

    API keys are served round-robin. Until its prediction comes, a request is ranked by a default
    length distribution. Only the service's thread may call this, except for `start` and `close`.
    """

    def __init__(
        self, dispatcher: Dispatcher, bus: EventBus, requests: Mapping[int, RequestState]
    ) -> None:
        self.client: PredictorProcessClient | None = None
        self._dispatcher = dispatcher
        self._bus = bus
        self._requests = requests
        self._unsent: dict[Account, dict[int, RequestState]] = {}  # By API key, in turn order.
        self._outstanding: dict[int, RequestState] = {}
        self._sent_ids: set[int] = set()  # The predictor keeps these until it is told their end.

    def start(self, setup: PredictorSetup, on_reply: Callable[[PredictorReply], None]) -> None:
        """Starts the length predictor's process.

        `on_reply` is called on another thread, and must pass the reply to `handle_reply` on the
        service's thread.
        """
        self._bus.set_status("predictor", True, "loading; the prior stands in")
        self.client = PredictorProcessClient(setup, on_reply)

    def close(self) -> None:
        if self.client is not None:
            self.client.close()

    def add_request(self, state: RequestState) -> None:
        """Queues a request for the predictor, which after a restart may not have started yet."""
        key = state.request.account.key_account
        self._unsent.setdefault(key, {})[state.request.id] = state

    def send_due(self) -> None:
        """Sends new requests to the length predictor, round-robin across API keys."""
        if self.client is None or not self._unsent or self._can_wait():
            return
        while self._unsent and len(self._outstanding) < _MAX_OUTSTANDING:
            key = next(iter(self._unsent))
            states = self._unsent.pop(key)
            id = next(iter(states))
            was_sent = self._send(states[id])
            if was_sent:
                self._outstanding[id] = states.pop(id)
                self._sent_ids.add(id)
            if states:
                self._unsent[key] = states  # This puts the key at the back of the line.
            if not was_sent:
                return

    def _can_wait(self) -> bool:
        """Whether to put off predicting answer lengths, so as not to delay a first token.

        Predictions compete for the CPU, and are needed only to order a queue. So while no request
        lacks a slot, they wait until every unpredicted request has its first token, or until one
        has generated `_MAX_TOKENS_UNPREDICTED` tokens.
        """
        if self._dispatcher.has_backlog():
            return False
        counts = [one.generated for states in self._unsent.values() for one in states.values()]
        return min(counts) == 0 and max(counts) < _MAX_TOKENS_UNPREDICTED

    def _send(self, state: RequestState) -> bool:
        """Asks for one prediction, and returns False if the predictor is too far behind."""
        assert self.client is not None
        # What the predictor learns belongs to the model's file, whatever name it is served under.
        model = state.model.codec.card.name
        return self.client.request_prediction(state.request.id, state.task.prompt_summary, model)

    def handle_reply(self, reply: PredictorReply) -> None:
        """Gives predicted lengths to the dispatcher, or publishes the predictor's status."""
        if isinstance(reply, Health):
            before = self._bus.request_log.statuses.get("predictor")
            if reply.ok and before is not None and not before.ok:
                self._resend_outstanding()
            self._bus.set_status("predictor", reply.ok, reply.text)
        elif isinstance(reply, Notice):
            self._bus.log("warning", reply.text)
        else:
            for id, survival, predicted_by in reply:
                self._outstanding.pop(id, None)
                state = self._requests.get(id)
                if state is not None and not state.is_looping:
                    length = LengthDistribution(survival)
                    self._dispatcher.set_prediction(id, length, predicted_by, self._bus.now())

    def _resend_outstanding(self) -> None:
        """Queues the unanswered requests again, since a restarted predictor has lost them."""
        for state in self._outstanding.values():
            self.add_request(state)
        self._outstanding.clear()

    def request_ended(self, state: RequestState, ended: ev.Ended) -> None:
        """Tells the length predictor that a request has ended, with its true length to train on.

        A length that the client forced is not passed on.
        """
        was_unsent = self._remove_unsent(state)
        if self.client is None:
            return
        id = ended.id
        self._outstanding.pop(id, None)
        is_natural = state.model.source == "real" and state.task.has_natural_length
        tokens_to_learn = ended.output_tokens if is_natural else 0
        # The predictor can only learn from a prompt that it has seen, so one is sent even now.
        if id in self._sent_ids or (was_unsent and tokens_to_learn and self._send(state)):
            self._sent_ids.discard(id)
            self.client.report_answer(id, tokens_to_learn, censored=ended.reason != "stop")

    def _remove_unsent(self, state: RequestState) -> bool:
        """Removes a request from those waiting to be sent to the length predictor.

        Returns False if it was not among them.
        """
        key = state.request.account.key_account
        states = self._unsent.get(key, {})
        if states.pop(state.request.id, None) is None:
            return False
        if not states:
            del self._unsent[key]
        return True
