"""Decides when an upstream's last free slot is kept for a request that has not arrived yet.

An upstream cannot preempt, so a newcomer to a full one waits for some answer to end. The last slot
is therefore filled with a long request only once that wait would be short. Answers then end at
different times, which keeps later waits short at no further cost. Either of two rules keeps it:

- Newcomers and short requests have lately arrived so often that their waits outweigh the loss.
- Other API keys exist, and the loss is a small share of the time that the backlog will take.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from scheduler.core.queueing.policy import ReplicaView
from scheduler.core.request import ReplicaRequest

# The wait for the next free slot is estimated so that it is this seldom longer.
_LONGER_WAIT_CHANCE = 0.05
# A request is short if it should take at most this share of that wait.
_SHORT_SHARE = 0.5
# Arrivals are counted with a weight that decays over this time.
_ARRIVALS_DECAY_S = 120.0
# For idle keys, the aim is a wait of this share of the backlog's time.
_WAIT_SHARE = 0.19
# That may cost this share of the backlog's time.
_MAX_LOSS = 0.02
# Long answers that all start together would shut a newcomer out until they end. So the first slot
# that is kept among them may cost this share, if they take so many seconds and tokens each.
_MAX_FIRST_LOSS = 0.1
_LONG_S = 4.0
_LONG_TOKENS = 150


class ReservedSlot:
    """Weighs the waits that a free slot would save against the throughput that it costs."""

    def __init__(self, view: ReplicaView) -> None:
        self.backlog = 0.0  # This is the last `SetBacklog`'s.
        self._view = view
        self._arrivals = 0.0  # A weighted count of those that a free slot would have helped.
        self._last_id = -1
        self._now = 0.0
        self._is_kept = False
        # For how many steps the slot has been kept since the queue was last empty. Seconds would
        # run out too soon on an upstream that is slower than its cost model says so far.
        self._kept_steps = 0
        self._generated: dict[int, int] = {}  # While it is kept, each answer's length at `_now`.
        self._is_first = True  # Since the queue was empty, it has not been kept and then filled.

    def note_arrival(self, request: ReplicaRequest, slots: int) -> None:
        """Counts a request that is about to be queued, if it is one that a free slot is for."""
        view = self._view
        running = view.running.values()
        is_new, self._last_id = request.id > self._last_id, max(request.id, self._last_id)
        if not is_new or len(running) < max(1, slots - 1):
            return
        self.note_state(self._is_kept)
        # A newcomer's wait counts as much as the same delay to another tenant's whole backlog.
        if request.account not in view.queue.by_account and is_favoured(request, running):
            self._arrivals += request.weight / min(r.weight for r in running)
        elif self._service_s(request) <= _SHORT_SHARE * self._wait_s(running):
            self._arrivals += 1 / (len(running) + len(view.queue))

    def note_state(self, is_kept: bool) -> None:
        """Records whether the slot is kept from now on."""
        elapsed_s = max(0.0, self._view.now - self._now)
        self._now = self._view.now
        self._arrivals *= math.exp(-elapsed_s / _ARRIVALS_DECAY_S)
        running = self._view.running
        before = self._generated
        if running and (is_kept or self._is_kept):
            step_s = self._step_s(len(running))
            after = {id: each.likely_generated(self._now, step_s) for id, each in running.items()}
            self._kept_steps += max([0, *(after[id] - before[id] for id in before if id in after)])
            self._generated = after if is_kept else {}
        elif not running or not self._view.queue:
            self._kept_steps = 0
            self._is_first = True
        if self._is_kept and not is_kept:
            self._is_first = False
        self._is_kept = is_kept

    def hold_s(self, request: ReplicaRequest) -> float:
        """Returns for how much longer `request` should leave the last free slot to others."""
        view = self._view
        running = view.running.values()
        if not running or not (self.backlog or self._arrivals) or is_favoured(request, running):
            return 0.0
        wait_s = self._wait_s(running)
        service_s = self._service_s(request)
        if service_s <= _SHORT_SHARE * wait_s:
            return 0.0
        self.note_state(self._is_kept)
        # One free slot wastes its part of each step's fixed cost in a long run. It wastes more
        # before a short queue, which may then need another round.
        loss = max(self._fixed_share() / (len(running) + 1), 1 / (1 + self._queued))
        for_arrivals_s = wait_s - loss * _ARRIVALS_DECAY_S / max(self._arrivals, 1e-9)
        if not self.backlog:
            return for_arrivals_s
        return max(for_arrivals_s, self._hold_for_idle_keys_s(request, wait_s, service_s))

    def _hold_for_idle_keys_s(
        self, request: ReplicaRequest, wait_s: float, service_s: float
    ) -> float:
        """Returns the time until a newcomer's wait would be short, or the loss too large."""
        slots = len(self._view.running) + 1
        queued = self._queued
        kept_s = self._kept_steps * self._step_s(slots)
        # If the running answers are as long as feared, those behind them probably are too.
        round_s = max(service_s, wait_s + kept_s if self._is_first else wait_s)
        backlog_s = wait_s + round_s * (queued - 1) / slots
        is_long = service_s > _LONG_S and request.steps_left > _LONG_TOKENS
        if self._is_first and is_long and queued >= slots:
            max_loss = _MAX_FIRST_LOSS
        else:
            max_loss = _MAX_LOSS * min(1.0, queued / slots)
        affordable_s = max_loss * backlog_s / self._fixed_share() - kept_s
        return min(wait_s - _WAIT_SHARE * backlog_s, affordable_s)

    @property
    def _queued(self) -> float:
        return max(self.backlog, len(self._view.queue))

    def _fixed_share(self) -> float:
        """Returns the share of a full batch's step that does not depend on the batch's size."""
        slots = len(self._view.running) + 1
        return max(0.05, 1 - slots * (1 - self._step_s(slots - 1) / self._step_s(slots)))

    def _wait_s(self, running: Collection[ReplicaRequest]) -> float:
        """Returns a high estimate of the time until the first running request ends."""
        step_s = self._step_s(len(running) + 1)
        share = 1 - _LONGER_WAIT_CHANCE ** (1 / len(running))

        def tokens_left(request: ReplicaRequest) -> float:
            generated = request.likely_generated(self._view.now, step_s)
            return request.predicted_length.quantile(share, generated) - generated

        return step_s * min(map(tokens_left, running))

    def _service_s(self, request: ReplicaRequest) -> float:
        step_s = self._step_s(len(self._view.running) + 1)
        return self._view.estimates.prefill_s(request) + step_s * request.steps_left

    def _step_s(self, rows: int) -> float:
        running = self._view.running.values()
        context = rows * sum(request.tokens for request in running) / len(running)
        return max(1e-9, self._view.estimates.cost.decode_step_s(rows, context))


def is_favoured(request: ReplicaRequest, running: Collection[ReplicaRequest]) -> bool:
    """Returns whether a request may have the last slot however long it is.

    It may if the operator put it first, its tenant has nothing running, or it has more weight than
    some request that runs, as an interactive one has.
    """
    return (
        request.at_front
        or all(other.account != request.account for other in running)
        or any(other.weight < request.weight for other in running)
    )
