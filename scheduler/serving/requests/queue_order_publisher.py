"""Publishes the waiting requests' positions and estimated starts, for the console and `status`.

Working out the order takes time in proportion to the queue's length. So the longer the queue, the
less often all of it is ordered, and in between only its head is.
"""

from __future__ import annotations

import math
import queue
from concurrent.futures import Future

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.telemetry.event_bus import EventBus

# The order is published this often while requests come and go.
_CHANGED_INTERVAL_S = 0.5
# It is published this often otherwise, since the estimated starts move with time.
_UNCHANGED_INTERVAL_S = 2.0
# The head of the queue is this many requests, which is more than a screen shows.
_HEAD_LENGTH = 64
# Each waiting request adds this much to the time between two publications of the whole queue.
_WHOLE_INTERVAL_S_PER_REQUEST = 0.01
# Callers of `request_order` get a new order at most this often.
_MIN_QUERY_INTERVAL_S = 0.25
# Each waiting request adds this much to how long those callers are given the same order.
_QUERY_REUSE_S_PER_REQUEST = 0.001

QueueOrder = tuple[ev.QueuePosition, ...]


class QueueOrderPublisher:
    """Publishes the waiting requests' positions and estimated starts, and answers queries.

    A published estimate is later compared with the true start, and the estimator learns from that.
    So queries are answered separately, and never change when or what the service publishes.
    """

    def __init__(self, dispatcher: Dispatcher, bus: EventBus) -> None:
        # Whether the last event listed any request, so that another must follow to clear it.
        self.shows_waiting_requests = False
        self._dispatcher = dispatcher
        self._bus = bus
        self._has_changed = False
        self._published_s = -math.inf
        self._published_whole_s = -math.inf
        self._queries: queue.SimpleQueue[Future[QueueOrder]] = queue.SimpleQueue()
        self._queried_order: QueueOrder = ()
        self._queried_s = -math.inf

    def request_order(self) -> Future[QueueOrder]:
        """Returns a future for all waiting requests' positions, which `publish_if_due` resolves.

        This is the only method of the class that other threads may call.
        """
        order = Future[QueueOrder]()
        self._queries.put(order)
        return order

    def mark_changed(self) -> None:
        self._has_changed = True

    def refresh_now(self) -> None:
        """Has the queue's order published at once, so that the operator sees an action's effect."""
        self._has_changed = True
        self._published_s = -math.inf
        self._published_whole_s = -math.inf

    def publish_if_due(self) -> None:
        """Publishes the waiting requests' positions and estimated starts, if an update is due.

        Due or not, it first resolves the futures that `request_order` has handed out.
        """
        now = self._bus.now()
        waiting = self._dispatcher.waiting_count
        self._answer_queries(now, waiting)
        interval_s = _CHANGED_INTERVAL_S if self._has_changed else _UNCHANGED_INTERVAL_S
        if now - self._published_s < interval_s:
            return
        self._has_changed = False
        if not waiting and not self.shows_waiting_requests:
            return
        is_whole_due = now - self._published_whole_s >= waiting * _WHOLE_INTERVAL_S_PER_REQUEST
        head_only = waiting > _HEAD_LENGTH and not is_whole_due
        limit = _HEAD_LENGTH if head_only else None
        positions = self._dispatcher.queue_positions(now, limit, quoted=True)
        self._published_s = now
        if not head_only:
            self._published_whole_s = now
        self.shows_waiting_requests = bool(positions)
        self._bus.publish([ev.Ranked(t=now, places=positions, head_only=head_only)])

    def _answer_queries(self, now: float, waiting: int) -> None:
        age_s = now - self._queried_s
        if self._queries.empty() or age_s < _MIN_QUERY_INTERVAL_S:
            return
        if age_s >= waiting * _QUERY_REUSE_S_PER_REQUEST:
            self._queried_order = self._dispatcher.queue_positions(now, None, quoted=False)
            self._queried_s = now
        while not self._queries.empty():
            query = self._queries.get()
            if query.set_running_or_notify_cancel():
                query.set_result(self._queried_order)
