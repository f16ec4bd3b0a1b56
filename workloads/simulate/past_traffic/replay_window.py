"""Simulates one window of recorded traffic within a bound on work, and tabulates its times."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.core import events as ev
from scheduler.core.length_distribution import Floats
from scheduler.policies import LIVE
from scheduler.simulation.simulator import Simulation
from scheduler.telemetry.request_log import served_s, waited_s
from scheduler.telemetry.stats.request_summary import ttft_s
from workloads.simulate.past_traffic.read_windows import PastRequest, Window, was_lost
from workloads.simulate.past_traffic.window_setup import Variant, WindowSetup

# A simulation's work stands for its time, but is the same on every machine. Each batch is one unit,
# of about 0.3 ms, and one more for every so many requests in flight, up to a limit.
_IN_FLIGHT_PER_WORK = 35
_MAX_WORK_PER_BATCH = 10
# A window of this many requests is simulated coarsely, in batches of at least this many steps.
_COARSE_REQUESTS = 100
_COARSE_STEPS = 32


class Times(NamedTuple):
    """What became of each of a window's requests. One that was cut off has its times until then."""

    wait_s: Floats
    ttft_s: Floats
    latency_s: Floats
    completed: NDArray[np.bool_]
    lost: NDArray[np.bool_]  # It was rejected for a full queue, or timed out in it.

    @classmethod
    def join(cls, parts: Iterable[Times]) -> Times:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


class Replay(NamedTuple):
    """The result of simulating one window."""

    times: Times
    cut_off: NDArray[np.bool_]  # Which of the requests had not ended when the simulation stopped.
    work: float
    largest_batch: int  # The most requests that ran at once, on all replicas together.
    loads_at: list[float]  # When each model load began, less those that it started with.


def real_times(requests: Sequence[PastRequest]) -> Times:
    """Returns the times that requests really had, less any time for which they were held."""
    return _times(
        (request.record, request.ended_at - request.unix_time(0.0), -request.held_s)
        for request in requests
    )


def _times(entries: Iterable[tuple[ev.RequestRecord, float, float]]) -> Times:
    """Tabulates records, each given with its run's last time and the seconds to add to its wait."""
    rows = []
    for record, now, added_s in entries:
        wait_s = waited_s(record, now)
        latency_s = wait_s + served_s(record, now)
        first_token_s = ttft_s(record)
        seconds = (wait_s, latency_s if first_token_s is None else first_token_s, latency_s)
        is_completed = record.end is not None and record.end.outcome == "completed"
        rows.append((*(max(0.0, s + added_s) for s in seconds), is_completed, was_lost(record)))
    waits, ttfts, latencies, completed, lost = np.array(rows, np.float64).reshape(-1, 5).T
    return Times(waits, ttfts, latencies, completed > 0, lost > 0)


def replay_window(window: Window, variant: Variant, max_work: float) -> Replay:
    """Simulates a window until its own requests have ended, or cuts them off at `max_work`."""
    setup = WindowSetup(window)
    settings = setup.settings(variant)
    order, requests = setup.schedule(settings.replicas)
    cost = settings.models[0].cost or window.server.header.cost
    loaded = setup.loaded(settings.replicas)
    simulation = Simulation(requests, settings, cost, loaded)
    if window.size >= _COARSE_REQUESTS:
        simulation.coarsen(_COARSE_STEPS)

    request_log = simulation.request_log
    records: dict[PastRequest, ev.RequestRecord] = {}
    unfinished = set(window.requests)
    loads_at: list[float] = []
    on_upstreams = {model.name for model in settings.models if model.upstreams}
    batches = 0
    work = 0.0
    changes = [] if variant.fifo else window.controls
    for at, controls in [*changes, (math.inf, None)]:
        is_active = at > setup.begins_at
        while is_active and unfinished and work < max_work:
            now = setup.begins_at + simulation.now
            is_active = simulation.step(at - setup.begins_at)
            new_batches = sum([each.batches_run for each in simulation.replicas.values()]) - batches
            batches += new_batches
            per_batch = min(_MAX_WORK_PER_BATCH, 1 + simulation.in_flight / _IN_FLIGHT_PER_WORK)
            work += max(1, new_batches) * per_batch
            states = request_log.models.values()
            loads = sum(_loads_begun(each) for each in states if each.model not in on_upstreams)
            loads_at += [now] * (loads - len(loads_at))
            while request_log.ended:
                record = request_log.ended.pop()
                request = order[simulation.index_by_id[record.arrival.id]]
                records[request] = record
                unfinished.discard(request)
        if controls is not None:
            policy = LIVE.get(controls.policy, LIVE["fifo"])
            simulation.set_controls(policy, controls.dial, held=False)

    records |= {order[simulation.index_by_id[id]]: each for id, each in request_log.live.items()}
    entries = []
    for request in window.requests:
        arrival = request.record.arrival
        # The time to read and tokenize a request is not simulated, and is the same everywhere.
        before_s = arrival.handover.queued_after_s if arrival.handover else arrival.before_s
        never_arrived = ev.RequestRecord(arrival, [(math.inf, "waiting")], "")
        entries.append((records.get(request, never_arrived), simulation.now, before_s))
    return Replay(
        times=_times(entries),
        cut_off=np.array([request in unfinished for request in window.requests]),
        work=work,
        largest_batch=_most_running(records.values()),
        loads_at=loads_at[sum(map(len, loaded)) :],
    )


def _loads_begun(model: ev.ModelStateChanged) -> int:
    return model.loads + 1 if model.state == "loading" else model.loads


def _most_running(records: Iterable[ev.RequestRecord]) -> int:
    changes = []
    for record in records:
        ends = [*(t for t, _ in record.phases[1:]), record.end.t if record.end else math.inf]
        for (begin, phase), end in zip(record.phases, ends, strict=True):
            if phase in ("prefill", "decode"):
                changes += [(begin, 1), (end, -1)]
    return int(np.cumsum([change for _, change in sorted(changes)]).max(initial=0))
