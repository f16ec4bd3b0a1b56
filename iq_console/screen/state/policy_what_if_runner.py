"""Keeps the what-if up to date: a simulation of the recent traffic under every policy.

The simulation runs in a helper process, and competes with the model for the CPU. So the runner
rests between simulations, for a multiple of the CPU time that the last one took. A burst of
requests cuts the rest short, because it makes the last result worthless: the burst is simulated as
soon as its lengths are predicted, again at doubling intervals, and once more when it has ended.
"""

from __future__ import annotations

import copy
import math
import time

from msgspec.structs import replace

from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import DashboardState
from scheduler.core.events import RequestRecord
from scheduler.core.request import matches_tenant
from scheduler.core.settings import Settings
from scheduler.helper_process import HelperProcess
from workloads.simulate.policy_what_if import (
    MAX_REQUESTS,
    TrafficWindow,
    WhatIfResult,
    recent_records,
)

_MIN_REST_S = 2.0
# The rest after a simulation, as a multiple of the CPU time that the simulation took.
_REST_FACTOR = 8
_LOW_CPU_REST_FACTOR = 150
_RESTART_DELAY_S = 3.0  # A helper process that has died is started again after this long.
_HOLD_WINDOW_S = 600.0  # A tenant that was held within this time is left out of the simulation.
# A burst has started once the queue has doubled, and grown by this many requests more.
_MIN_BURST = 8
_PREVIEW_REQUESTS = 60  # A large burst is first simulated with only this many waiting requests.
_FIRST_REFRESH_S = 5.0  # The first of the doubling intervals at which a burst is simulated again.
_PREDICTION_WAIT_S = 3.0  # A simulation waits at most this long for a burst's predictions.


class WhatIfRunner:
    """Simulates the recent traffic under every scheduling policy, at intervals, in a subprocess."""

    def __init__(self) -> None:
        self.result: WhatIfResult | None = None
        self.error = ""
        self._process: HelperProcess | None = None
        self._dashboard: DashboardState | None = None
        # The dashboard whose traffic the helper is simulating now, or None while it is idle.
        self._simulating: DashboardState | None = None

        # These describe the last simulation.
        self._last_traffic: tuple[object, ...] = ()
        self._last_predicted_count = 0
        self._last_was_preview = False
        self._last_cpu_s = 0.0

        # These two are on the monotonic clock.
        self._resting_since = -math.inf
        self._predictor_kept_up_at = -math.inf
        # These two are on the dashboard's clock.
        self._next_refresh_s = math.inf  # This is finite only during a burst.
        self._refresh_interval_s = _FIRST_REFRESH_S

    def update(self, dashboard: DashboardState, low_cpu: bool) -> None:
        """Collects the finished simulation of the policies, or starts one if due. Never blocks."""
        if dashboard is not self._dashboard:  # It is a new run, or a replay has opened or jumped.
            self._dashboard = dashboard
            self.result = None
            self._last_traffic = ()
            self._last_predicted_count = 0
            self._resting_since = -math.inf
            self._next_refresh_s = math.inf
        if self._simulating is None:
            self._start_if_due(dashboard, low_cpu)
        else:
            self._collect_result()

    def close(self) -> None:
        if self._process is not None:
            self._process.close(0)

    def _start_if_due(self, dashboard: DashboardState, low_cpu: bool) -> None:
        """Starts simulating the recent traffic under every policy, if a new result is due.

        One is due when the traffic has changed, and the pause that limits the simulations' CPU use
        is over. A burst of requests cuts the pause short, once their output lengths are predicted.
        """
        predicted_count, unpredicted_count = _count_predictions(dashboard)
        if unpredicted_count < _MIN_BURST:
            self._predictor_kept_up_at = time.monotonic()
        elif time.monotonic() < self._predictor_kept_up_at + _PREDICTION_WAIT_S:
            return

        in_flight = bool(dashboard.request_log.live)
        burst_started = predicted_count >= 2 * self._last_predicted_count + _MIN_BURST
        burst_ended = self._next_refresh_s < math.inf and not in_flight
        # A burst's first result rests on few measured steps, and on no finished answer.
        refresh_due = in_flight and dashboard.now >= self._next_refresh_s
        ready = burst_started or burst_ended or refresh_due or self._cooldown_elapsed(low_cpu)
        traffic = _traffic_fingerprint(dashboard)
        if not (self._last_was_preview or (ready and traffic != self._last_traffic)):
            return

        self._last_traffic = traffic
        self._last_predicted_count = predicted_count
        if burst_started or refresh_due:
            doubled_s = 2 * self._refresh_interval_s
            self._refresh_interval_s = _FIRST_REFRESH_S if burst_started else doubled_s
            self._next_refresh_s = dashboard.now + self._refresh_interval_s
        elif burst_ended:
            self._next_refresh_s = math.inf
        self._start_simulation(dashboard, may_preview=burst_started)

    def _cooldown_elapsed(self, low_cpu: bool) -> bool:
        factor = _LOW_CPU_REST_FACTOR if low_cpu else _REST_FACTOR
        return time.monotonic() >= self._resting_since + max(_MIN_REST_S, factor * self._last_cpu_s)

    def _start_simulation(self, dashboard: DashboardState, may_preview: bool) -> None:
        if self._process is None:
            self._process = HelperProcess("workloads.simulate.policy_what_if")
        records = _records_to_simulate(dashboard)
        # Hundreds of requests take many seconds to simulate, so the first of them go ahead alone.
        in_flight = [record for record in records if not record.end]
        preview = in_flight[: len(dashboard.running()) + _PREVIEW_REQUESTS]
        self._last_was_preview = (
            may_preview and _PREVIEW_REQUESTS <= len(preview) <= len(records) / 2
        )
        if self._last_was_preview:
            records = preview
        if len(records) < 2:
            self.result = None
            return
        window = _traffic_window(dashboard, records)
        if window is not None:
            self._process.send(window)
            self._simulating = dashboard

    def _collect_result(self) -> None:
        assert self._process is not None
        replies = self._process.receive(1, timeout_s=0)
        if replies is None:
            self.error = f"The simulation ended ({self._process.close(0)}); restarting it."
            self.result = None
            self._process = None
            self._last_traffic = ()
            self._resting_since = time.monotonic() + _RESTART_DELAY_S
        elif not replies:
            return
        elif self._simulating is self._dashboard:
            self.result, self._last_cpu_s = replies[0]
            self.error = ""
            self._resting_since = time.monotonic()
        self._simulating = None


def _count_predictions(dashboard: DashboardState) -> tuple[int, int]:
    """Returns two counts of the first queued requests: with a predicted length, and without."""
    head = dashboard.queue()[:MAX_REQUESTS]
    predicted = sum(1 for record in head if record.prediction and record.prediction.by != "prior")
    return predicted, len(head) - predicted


def _traffic_fingerprint(dashboard: DashboardState) -> tuple[object, ...]:
    """Returns a value that changes with the traffic, to avoid repeating a simulation."""
    request_log = dashboard.request_log
    second = int(dashboard.now) if request_log.live else None
    return sum(request_log.totals.values()), request_log.controls, second


def _records_to_simulate(dashboard: DashboardState) -> list[RequestRecord]:
    """Returns the recent requests to simulate, except those of tenants that were lately paused.

    The operator caused those tenants' waits, so the waits say nothing about a scheduling policy.
    """
    held_tenants: set[str] = set()
    for controls in reversed(dashboard.controls_history):
        held_tenants.update(controls.held_tenants)
        if controls.t <= dashboard.now - _HOLD_WINDOW_S:
            break
    records = dashboard.request_log.records()
    not_held = [r for r in records if not matches_tenant(r.arrival.tenant, held_tenants)]
    return recent_records(not_held, dashboard.now)


def _traffic_window(
    dashboard: DashboardState, records: list[RequestRecord]
) -> TrafficWindow | None:
    """Returns a simulation's input: recent requests, the settings and measured step times."""
    header = dashboard.request_log.header
    cost = dashboard.cost_model
    if header is None or cost is None:
        return None
    # Another thread sends the records while this one goes on applying events to the live ones.
    records = [record if record.end else copy.copy(record) for record in records]
    main_model = dashboard.main_model
    steps = []
    for sample in dashboard.samples:
        if sample.t >= records[0].arrival.t and sample.model in ("", main_model):
            steps += [measured for measured in sample.steps if measured.seconds]
    settings = _measured_settings(dashboard, header.settings)
    controls = list(dashboard.controls_history)
    return TrafficWindow(records, settings, controls, cost, steps, dashboard.now)


def _measured_settings(dashboard: DashboardState, settings: Settings) -> Settings:
    """Returns the settings to simulate, with the measured speeds, load times and replica count.

    The main model's speed (its cost model) is left as None, because the simulation fits one itself
    from that model's measured step times.
    """
    load_times_s = {model.name: model.last_event.load_s for model in dashboard.models()}
    models = []
    for model in settings.models:
        is_main = model.name == dashboard.main_model
        cost = None if is_main else dashboard.cost_models.get(model.name, model.cost)
        load_s = load_times_s[model.name] or model.load_s
        # An upstream's slots are found as it runs.
        slots = server_limits.model_settings(dashboard, model.name).slots
        models.append(replace(model, cost=cost, load_s=load_s, slots=slots))
    return replace(settings, models=tuple(models), replicas=dashboard.request_log.serving_replicas)
