"""Keeps the what-if simulation of a board's recent traffic up to date, from another process."""

from __future__ import annotations

import copy
import math
import time
from itertools import takewhile

from msgspec.structs import replace

from iq_console.screen.state.dashboard import DashboardState
from scheduler.core.request import matches_tenant
from scheduler.core.settings import Settings
from scheduler.helper_process import HelperProcess
from workloads.simulate.what_if import MAX_REQUESTS, TrafficWindow, WhatIfResult, recent_records

_MIN_PAUSE_S = 2.0
_RESTART_S = 3.0
_HELD_S = 600.0
_REST, _FRUGAL_REST = 8, 150  # the pause after a simulation, in multiples of its processor time
_BURST = 8  # The queue has grown by a burst once it has doubled, and by so many more.
_PREVIEW = 60  # A large burst is first simulated with only so many of its waiting requests.
_SECOND_LOOK_S = 5.0  # A burst is simulated again after so long, and then at doubling intervals.
_PREDICTIONS_S = 3.0  # A simulation waits so long for a burst's predictions.


def _count_predictions(dashboard: DashboardState) -> tuple[int, int]:
    """How many at the head of the queue have their prediction, and how many have none."""
    guesses = [record.prediction for record in dashboard.queue()[:MAX_REQUESTS]]
    missing = sum(guess is None or guess.by == "prior" for guess in guesses)
    return len(guesses) - missing, missing


def _as_measured(dashboard: DashboardState, settings: Settings) -> Settings:
    """The first model that generates is left to the cost that the simulation is given."""
    load_s = {one.terms.name: one.last_event.load_s for one in dashboard.models()}
    costs = {t.name: dashboard.costs.get(t.name, t.cost) for t in settings.models}
    costs[dashboard.main_model] = None
    models = (
        replace(t, cost=costs[t.name], load_s=load_s[t.name] or t.load_s) for t in settings.models
    )
    return replace(settings, models=tuple(models), replicas=dashboard.request_log.serving_replicas)


class WhatIfRunner:
    def __init__(self) -> None:
        self.result: WhatIfResult | None = None
        self.error = ""
        self._sidecar: HelperProcess | None = None
        self._board: DashboardState | None = None
        self._asked: tuple[object, ...] = ()
        self._pending: DashboardState | None = None
        self._answered_at = -math.inf
        self._spent_s = 0.0
        self._predicted = 0  # of those that waited at the last simulation
        self._previewed = False  # whether the last simulation was of a part of a burst
        self._look_again_s, self._interval_s = math.inf, _SECOND_LOOK_S  # on the board's clock
        self._predicted_at = -math.inf  # when the predictor was last seen to keep up

    def update(self, dashboard: DashboardState, frugal: bool) -> None:
        if dashboard is not self._board:
            self._board = dashboard
            self.result = None
            self._asked = ()
            self._answered_at = -math.inf
        if self._pending is not None:
            self._collect()
            return
        request_log = dashboard.request_log
        state = (
            sum(request_log.totals.values()),
            request_log.controls,
            int(dashboard.now) if request_log.live else None,
        )
        predicted, missing = _count_predictions(dashboard)
        if missing < _BURST:
            self._predicted_at = time.monotonic()
        elif time.monotonic() < self._predicted_at + _PREDICTIONS_S:
            return
        # A burst's start and its end each make the last result worthless, so they end the rest.
        began = predicted >= 2 * self._predicted + _BURST
        ended = self._predicted >= _BURST and not request_log.live
        # A burst's first result rests on few measured steps and no finished answer.
        outdated = bool(request_log.live) and dashboard.now >= self._look_again_s
        rest_s = max(_MIN_PAUSE_S, (_FRUGAL_REST if frugal else _REST) * self._spent_s)
        resting = time.monotonic() < self._answered_at + rest_s and not (began or ended or outdated)
        if (resting or state == self._asked) and not self._previewed:
            return
        self._asked = state
        self._predicted = predicted
        if began or outdated:
            self._interval_s = _SECOND_LOOK_S if began else 2 * self._interval_s
            self._look_again_s = dashboard.now + self._interval_s
        self._sidecar = self._sidecar or HelperProcess("workloads.simulate.what_if")
        # How long they were held is no policy's doing.
        lately = takewhile(
            lambda one: one.t > dashboard.now - _HELD_S, reversed(dashboard.controls_history)
        )
        changes = list(dashboard.controls_history)[-1 - len(list(lately)) :]
        held = {tenant for one in changes for tenant in one.held_tenants}
        free = [r for r in request_log.records() if not matches_tenant(r.arrival.tenant, held)]
        records = recent_records(free, dashboard.now)
        # Hundreds of requests take many seconds to simulate, so the first of them go ahead alone.
        preview = [r for r in records if not r.end][: len(dashboard.running()) + _PREVIEW]
        self._previewed = began and len(preview) >= _PREVIEW and len(records) >= 2 * len(preview)
        if self._previewed:
            records = preview
        if len(records) < 2:
            self.result = None
        elif request_log.header is not None and dashboard.cost is not None:
            # They are sent from another thread, while this one goes on folding events into them.
            records = [record if record.end else copy.copy(record) for record in records]
            samples = (sample for sample in dashboard.samples if sample.t >= records[0].arrival.t)
            own = (sample for sample in samples if sample.model in ("", dashboard.main_model))
            steps = [row for sample in own for row in sample.steps if row.seconds]
            settings = _as_measured(dashboard, request_log.header.settings)
            controls = list(dashboard.controls_history)
            self._sidecar.send(
                TrafficWindow(records, settings, controls, dashboard.cost, steps, dashboard.now)
            )
            self._pending = dashboard

    def _collect(self) -> None:
        assert self._sidecar is not None
        replies = self._sidecar.receive(1, timeout_s=0)
        if replies is None:
            self.error = f"The simulation ended ({self._sidecar.close(0)}); restarting it."
            self._sidecar = None
            self._asked = ()
            self._answered_at = time.monotonic() + _RESTART_S
            self.result = None
        elif not replies:
            return
        elif self._pending is self._board:
            self.result, self._spent_s = replies[0]
            self.error = ""
            self._answered_at = time.monotonic()
        self._pending = None

    def close(self) -> None:
        if self._sidecar is not None:
            self._sidecar.close(0)
