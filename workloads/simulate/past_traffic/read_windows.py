"""Cuts a server's recorded traffic into windows, each of which can be simulated by itself.

`WindowReader` sees each event once, and hands a window on as soon as it is complete, so its memory
does not grow with the history. All its times are Unix times, which carry on across a restart.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import msgspec

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.request import matches_tenant
from scheduler.telemetry.recordings.search_past_runs import BULK_EVENT_TYPES, MAX_HANDOVER_S, Period
from scheduler.telemetry.recordings.sequential_reader import iso_time
from scheduler.telemetry.request_log import RequestLog
from workloads.readers.recording_to_rows import CAPACITY_REASONS

# A replay needs the predictions, and none of the other bulk events.
SKIPPED_EVENT_TYPES = BULK_EVENT_TYPES - {"predicted"}
# A request that waited no longer than this only waited for the current step to end.
_NO_WAIT_S = 0.1
# A window keeps at most this many of the requests that arrived after it.
_MAX_LATER_REQUESTS = 300
# A window keeps about this many samples of each model, to fit its step times to.
_MAX_SAMPLES = 300


class ServerState(NamedTuple):
    """How a recorded server was set up at one moment, and which models it had loaded."""

    header: ev.RunStarted  # Its settings are those of the config that was then in force.
    replicas: int
    controls: ev.Controls
    models: tuple[ev.ModelStateChanged, ...]


@dataclass(frozen=True, slots=True, eq=False)
class PastRequest:
    """A recorded request, and the state of the server when it arrived.

    A request that the operator held is taken to arrive at its release, since neither a policy nor
    a GPU would have shortened the hold.
    """

    record: ev.RequestRecord
    server: ServerState
    arrived_at: float
    ended_at: float  # For a request that never ended, this is the end of its recording.
    held_s: float
    is_in_period: bool

    def unix_time(self, t: float) -> float:
        """Converts a time in this request's record."""
        return self.server.header.started_at + t

    @property
    def is_completed(self) -> bool:
        return self.record.end is not None and self.record.end.outcome == "completed"

    @property
    def has_queued(self) -> bool:
        """Whether it waited for more than a step, was preempted, or was rejected by the queue."""
        record = self.record
        if record.started_s is None or record.pauses:
            return True
        return self.unix_time(record.started_s) - self.arrived_at > _NO_WAIT_S


@dataclass(slots=True, eq=False)
class Window:
    """Requests that arrived one after another, with all that their simulation needs.

    Only `requests` are judged. `inherited` were in flight when the first of them arrived, and
    `later` arrived before the last of them ended, so both competed with them.
    """

    requests: list[PastRequest]
    inherited: list[PastRequest]
    # Since the real queue was last empty, the server had taken this many more than it had rejected.
    backlog_requests: int
    later: list[PastRequest] = field(default_factory=list)
    ends_at: float = 0.0
    controls: list[tuple[float, ev.Controls]] = field(default_factory=list)  # With their times.
    samples: dict[str, list[ev.Sample]] = field(default_factory=dict)  # By model.
    costs: dict[str, CostModel] = field(default_factory=dict)  # The server's own, by model.
    upstream_slots: dict[str, int] = field(default_factory=dict)  # The latest limits, by model.
    loads: list[tuple[float, float]] = field(default_factory=list)  # Each one's start and seconds.

    @property
    def begins_at(self) -> float:
        return self.requests[0].arrived_at

    @property
    def loads_until(self) -> float:
        """The time up to which a model load that begins counts in this window, and not the next."""
        return self.requests[-1].arrived_at + 1

    @property
    def size(self) -> int:
        """How many requests a simulation of this window has."""
        return len(self.inherited) + len(self.requests) + len(self.later)

    @property
    def server(self) -> ServerState:
        return self.requests[0].server

    def first(self, count: int) -> Window:
        """Returns the window of only the first requests, with the others as its later ones."""
        later = [*self.requests[count:], *self.later]
        return replace(self, requests=self.requests[:count], later=later)


# Says whether a request begins a new window, given the current one and how many are in flight.
WindowRule = Callable[[Window, PastRequest, int], bool]


def was_lost(record: ev.RequestRecord) -> bool:
    """Whether a request was rejected for a full queue, or timed out in it."""
    return record.end is not None and record.end.reason in CAPACITY_REASONS


class WindowReader:
    """Turns the events of any number of runs into windows of the requests in a period.

    A window also ends where the server's settings or its number of replicas changed.
    """

    def __init__(
        self,
        period: Period,
        begins_window: WindowRule,
        on_window: Callable[[Window], None],
        on_progress: Callable[[str], None],
    ) -> None:
        # This counts the period's requests that are in no window, as "rejected" or "unserved".
        self.left_out: Counter[str] = Counter()
        self._period = period
        self._begins_window = begins_window
        self._on_window = on_window
        self._on_progress = on_progress
        self._serial_numbers = count()  # These break ties in the heaps.

        # These describe the run that is being read.
        self._request_log: RequestLog | None = None
        self._server: ServerState
        self._servers_at_arrival: dict[int, ServerState] = {}
        self._released_s: dict[int, float] = {}
        self._has_handed_over = False

        # Requests end in any order, so they wait in a heap until all the earlier ones have ended.
        self._by_arrival: list[tuple[float, int, int, PastRequest]] = []
        self._in_flight: list[tuple[float, int, PastRequest]] = []  # A heap, by the time of ending.
        self._backlog_requests = 0
        self._current: Window | None = None
        self._closed: deque[Window] = deque()  # These still collect their later requests.
        self._controls: deque[tuple[float, ev.Controls]] = deque()
        self._samples: deque[tuple[float, str, ev.Sample]] = deque()
        self._costs: dict[str, CostModel] = {}
        self._upstream_slots: dict[str, int] = {}
        self._loads: deque[tuple[float, float]] = deque()  # When each began, and how long it took.

    def observe(self, event: ev.AnyEvent, request_log: RequestLog) -> None:
        """Takes the next event, which `request_log` has just applied. Each run has its own log."""
        if request_log is not self._request_log:
            self._start_run(request_log)
        header = self._server.header
        match event:
            case ev.Sample():
                if event.upstream:
                    self._upstream_slots[event.model] = event.upstream.slots
                if event.is_busy:
                    model = event.model or header.model.name
                    slim = msgspec.structs.replace(event, cache=None)  # That is most of its memory.
                    self._samples.append((header.started_at + event.t, model, slim))
            case ev.Arrived():
                self._servers_at_arrival[event.id] = self._server
            case ev.Ended():
                if request_log.ended and request_log.ended[-1].end is event:
                    self._add_request(request_log.ended[-1], event.t)
            case ev.HandedOver():
                self._has_handed_over = True
            case ev.ModelStateChanged():
                models = header.settings.models
                is_upstream = any(event.replica in model.upstreams for model in models)
                if event.state == "loaded" and not is_upstream:
                    self._loads.append((header.started_at + event.t - event.load_s, event.load_s))
                self._update_server(request_log, event.t)
            case ev.Controls() | ev.Configured() | ev.ReplicaChanged():
                self._update_server(request_log, event.t)
            case ev.Snapshot():
                self._update_server(request_log, event.t)
                # Around a restart, requests that arrived earlier are on their way to the next run.
                if event.t > MAX_HANDOVER_S and not self._has_handed_over:
                    arrivals_s = (
                        record.arrival.first_arrival_s
                        for record in event.live
                        if not _is_held(record, event.controls)
                    )
                    self._take_arrivals(header.started_at + min(arrivals_s, default=event.t))

    def finish(self) -> None:
        """Hands on the remaining windows, once the last event has been observed."""
        self._has_handed_over = False
        self._end_run()

    def _start_run(self, request_log: RequestLog) -> None:
        self._end_run()
        self._request_log = request_log
        self._server = _server_state(request_log)
        self._controls.append((self._server.header.started_at, request_log.controls))

    def _end_run(self) -> None:
        """Adds the requests that a run left unfinished. Only a restart carries its queue on."""
        if self._request_log is not None:
            for record in self._request_log.live.values():
                self._add_request(record, self._request_log.now)
        self._request_log = None
        self._servers_at_arrival.clear()
        self._released_s.clear()
        if not self._has_handed_over:
            self._take_arrivals(math.inf)
            self._close_window()
            while self._closed:
                self._hand_on(self._closed.popleft())
            self._in_flight.clear()
            self._controls.clear()
            self._samples.clear()
            self._costs.clear()
            self._loads.clear()
        self._has_handed_over = False

    def _update_server(self, request_log: RequestLog, t: float) -> None:
        before = self._server.controls
        self._server = _server_state(request_log)
        controls = request_log.controls
        if controls != before:
            self._controls.append((self._server.header.started_at + t, controls))
            for id, record in request_log.live.items():
                if _is_held(record, before) and not _is_held(record, controls):
                    self._released_s[id] = t

    def _add_request(self, record: ev.RequestRecord, ended_s: float) -> None:
        arrival = record.arrival
        server = self._servers_at_arrival.pop(arrival.id, self._server)
        started_at = server.header.started_at
        arrived_s = arrival.first_arrival_s
        is_in_period = self._period.since <= started_at + arrived_s < self._period.until
        queued_s = max(arrived_s, self._released_s.pop(arrival.id, arrived_s))
        if why := _why_left_out(record, self._server.controls):
            self.left_out[why] += is_in_period
            return
        record.answer = ""
        request = PastRequest(
            record=record,
            server=server,
            arrived_at=started_at + queued_s,
            ended_at=started_at + max(queued_s, ended_s),
            held_s=queued_s - arrived_s,
            is_in_period=is_in_period,
        )
        heapq.heappush(
            self._by_arrival, (request.arrived_at, arrival.id, next(self._serial_numbers), request)
        )

    def _take_arrivals(self, until: float) -> None:
        """Puts the requests that arrived before a time into windows, in order of arrival."""
        while self._by_arrival and self._by_arrival[0][0] < until:
            request = heapq.heappop(self._by_arrival)[-1]
            while self._in_flight and self._in_flight[0][0] <= request.arrived_at:
                heapq.heappop(self._in_flight)
            if not self._in_flight:
                self._backlog_requests = 0
            if self._current is None or self._ends_window(self._current, request):
                self._close_window()
                inherited = sorted((entry[-1] for entry in self._in_flight), key=_arrival_time)
                self._current = Window([], inherited, max(0, self._backlog_requests))
            self._current.requests.append(request)

            while self._closed and self._closed[0].ends_at <= request.arrived_at:
                self._hand_on(self._closed.popleft())
            for window in self._closed:
                if request.arrived_at < window.ends_at and len(window.later) < _MAX_LATER_REQUESTS:
                    window.later.append(request)

            heapq.heappush(self._in_flight, (request.ended_at, next(self._serial_numbers), request))
            if not request.has_queued:
                self._backlog_requests = 0
            self._backlog_requests += -1 if was_lost(request.record) else 1

    def _ends_window(self, window: Window, request: PastRequest) -> bool:
        first = window.requests[0]
        if _setup(request) != _setup(first):
            return True
        return self._begins_window(window, request, len(self._in_flight))

    def _close_window(self) -> None:
        if self._current is not None:
            self._current.ends_at = max(request.ended_at for request in self._current.requests)
            self._closed.append(self._current)
        self._current = None

    def _hand_on(self, window: Window) -> None:
        """Gives a window the controls, model loads and step times of its time, and passes it on."""
        self._forget_before(window.begins_at)
        if not window.requests[0].is_in_period:
            return
        window.controls = [change for change in self._controls if change[0] < window.ends_at]
        window.loads = [load for load in self._loads if load[0] <= window.loads_until]
        by_model: defaultdict[str, list[ev.Sample]] = defaultdict(list)
        for at, model, sample in self._samples:
            if at > window.ends_at + 1:  # A sample reports the second before it.
                break
            by_model[model].append(sample)
        window.costs = dict(self._costs)
        window.upstream_slots = dict(self._upstream_slots)
        for model, samples in by_model.items():
            window.samples[model] = samples[:: 1 + len(samples) // _MAX_SAMPLES]
            if cost := samples[len(samples) // 2].cost:
                window.costs[model] = cost
        self._on_progress(f"Reading: up to {iso_time(window.begins_at)}")
        self._on_window(window)

    def _forget_before(self, time: float) -> None:
        while len(self._controls) > 1 and self._controls[1][0] <= time:
            self._controls.popleft()
        while self._loads and self._loads[0][0] < time - 1:
            self._loads.popleft()
        while self._samples and self._samples[0][0] < time:
            _, model, sample = self._samples.popleft()
            if sample.cost:
                self._costs[model] = sample.cost


def _server_state(request_log: RequestLog) -> ServerState:
    assert request_log.header is not None
    header = request_log.header
    replicas = request_log.serving_replicas
    if request_log.has_only_upstreams:
        replicas = max([1, *(len(model.upstreams) for model in header.settings.models)])
    return ServerState(header, replicas, request_log.controls, tuple(request_log.models.values()))


def _setup(request: PastRequest) -> tuple[object, ...]:
    """Returns what all the requests of one window have in common."""
    server = request.server
    return request.is_in_period, server.header.source, server.header.settings, server.replicas


def _arrival_time(request: PastRequest) -> float:
    return request.arrived_at


def _is_held(record: ev.RequestRecord, controls: ev.Controls) -> bool:
    """Whether the operator keeps a request from its first start."""
    if record.started_s is not None:
        return False
    return controls.held or matches_tenant(record.arrival.tenant, controls.held_tenants)


def _why_left_out(record: ev.RequestRecord, controls: ev.Controls) -> str:
    """Says why no policy and no GPU would have served a request, or returns "" if one might have.

    It is "rejected" for a cause other than the queue, such as its key's limits. It is "unserved"
    if it was never released from a hold, or its model failed or changed before it started.
    """
    end = record.end
    if end is not None and end.outcome == "rejected" and not was_lost(record):
        return "rejected"
    if _is_held(record, controls):
        return "unserved"
    if end is not None and record.started_s is None and end.reason in ("model", "changed"):
        return "unserved"
    return ""
