"""Measures how soon the diagnosis names a slowdown, and how soon the queue recovers from it.

Under steady traffic on the mock, first prefill and then decode is made five times as slow.
"""

from __future__ import annotations

import random
import time

from benchmarks.harness.servers import capture_engines
from scheduler.backends.interface import EngineOptions
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.serving.in_process_startup import serve_locally
from scheduler.serving.service import Service
from scheduler.task import SamplingParams, Task
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.stats.bottleneck_diagnosis import detect_slowdown

_RATE_PER_S = 2.5
_SLOTS = 4
_MAX_QUEUE = 30
_PERIOD_S = 20
_SLOWED_COSTS = {"prefill": GPU_PRIOR.scaled(1, 5), "decode": GPU_PRIOR.scaled(5, 1)}


class SteadyTraffic:
    """Sends Poisson arrivals to a service, and follows its events."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._events = service.bus.subscribe()
        self._rng = random.Random(0)
        self.request_log = RequestLog()
        self.samples: list[ev.Sample] = []

    def run(self, seconds: float, diagnosis: str | None) -> tuple[float | None, float | None]:
        """Send requests for a while.

        Returns when the diagnosis first had this name, and when the queue was first empty.
        """
        started = self._service.bus.now()
        diagnosed_s = None
        emptied_s = None
        while (elapsed_s := self._service.bus.now() - started) < seconds:
            time.sleep(self._rng.expovariate(_RATE_PER_S))
            task = Task(
                tokens=[1] * 400,
                sampling=SamplingParams(ignore_eos=True),
                max_tokens=self._rng.randint(10, 70),
                streams=True,
            )
            self._service.submit([task])
            for event in self._events.take():
                self.request_log.apply(event)
                if isinstance(event, ev.Sample):
                    self.samples.append(event)
            slowdown = detect_slowdown(self.samples)
            if diagnosed_s is None and (slowdown.name if slowdown else None) == diagnosis:
                diagnosed_s = round(elapsed_s, 1)
            if emptied_s is None and len(self.request_log.live) <= _SLOTS:
                emptied_s = round(elapsed_s, 1)
        return diagnosed_s, emptied_s


def main() -> None:
    options = EngineOptions(model="mock", slots=_SLOTS, kv_tokens=8192, reuse_prefixes=False)
    with capture_engines() as engines:
        service = serve_locally(options, Settings(slots=_SLOTS, max_queue=_MAX_QUEUE))
    (engine,) = engines
    traffic = SteadyTraffic(service)
    traffic.run(_PERIOD_S, diagnosis=None)
    for phase, slowed_cost in _SLOWED_COSTS.items():
        ended_before = len(traffic.request_log.ended)
        engine.prior_cost = slowed_cost
        diagnosed_s, _ = traffic.run(_PERIOD_S, f"{phase} slowed")
        fitted_factor = getattr(traffic.samples[-1], f"{phase}_slowdown")
        longest_queue = max(sample.waiting for sample in traffic.samples[-_PERIOD_S:])
        engine.prior_cost = GPU_PRIOR
        cleared_s, emptied_s = traffic.run(2 * _PERIOD_S, diagnosis=None)
        records = list(traffic.request_log.ended)[ended_before:]
        held = [record.range_held for record in records if record.range_held is not None]
        print(
            f"MOCK {phase}: named after {diagnosed_s} s, fitted {fitted_factor}x, queue at most "
            f"{longest_queue}, start estimates held {sum(held)}/{len(held)}; afterwards cleared "
            f"in {cleared_s} s, queue empty in {emptied_s} s"
        )
    service.close()


if __name__ == "__main__":
    main()
