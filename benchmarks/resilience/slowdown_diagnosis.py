"""Slows prefill, then decode, fivefold on the mock under steady traffic, and times the recovery."""

from __future__ import annotations

import random
import time

from benchmarks.harness.servers import capture_engines
from scheduler.backends.engine_factory import EngineOptions
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.serving.local_startup import serve_locally
from scheduler.task import SamplingParams, Task
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.stats.bottleneck_diagnosis import detect_slowdown

_RATE_PER_S = 2.5
_MAX_QUEUE = 30
_SPELL_S = 20


def main() -> None:
    options = EngineOptions(model="mock", kv_tokens=8192, reuse_prefixes=False)
    with capture_engines() as engines:
        service = serve_locally(options, Settings(max_queue=_MAX_QUEUE))
    engine = engines[0]
    draw = random.Random(0)
    request_log = RequestLog()
    feed = service.bus.subscribe()
    samples: list[ev.Sample] = []

    def serve(seconds: float, named: str | None = None) -> tuple[float | None, float | None]:
        """When the diagnosis first had that name, and when the queue was first empty."""
        began = service.bus.now()
        seen = None
        empty = None
        while (elapsed := service.bus.now() - began) < seconds:
            time.sleep(draw.expovariate(_RATE_PER_S))
            sampling = SamplingParams(ignore_eos=True)
            cap = draw.randint(10, 70)
            service.submit(
                [Task(tokens=[1] * 400, sampling=sampling, max_tokens=cap, streams=True)]
            )
            for event in feed.take():
                request_log.apply(event)
                samples.extend([event] if isinstance(event, ev.Sample) else [])
            found = detect_slowdown(samples)
            seen = seen or (elapsed if (found and found.name) == named else None)
            empty = empty or (elapsed if len(request_log.live) <= 4 else None)
        return seen, empty

    serve(_SPELL_S)
    for phase, factors in (("prefill", (1, 5)), ("decode", (5, 1))):
        engine.prior_cost = GPU_PRIOR.scaled(*factors)
        first = len(request_log.ended)
        named_s, _ = serve(_SPELL_S, f"{phase} slowed")
        fitted = getattr(samples[-1], f"{phase}_slowdown")
        peak = max(s.waiting for s in samples[-_SPELL_S:])
        engine.prior_cost = GPU_PRIOR
        cleared_s, empty_s = serve(2 * _SPELL_S)
        held = [r.range_held for r in list(request_log.ended)[first:] if r.range_held is not None]
        print(
            f"MOCK {phase}: named after {named_s} s, fitted {fitted}x, queue at most {peak}, "
            f"ranges held {sum(held)}/{len(held)}; afterwards cleared in {cleared_s} s, "
            f"queue empty in {empty_s} s"
        )
    service.close()


if __name__ == "__main__":
    main()
