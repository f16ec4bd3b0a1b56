"""The time that a step spends outside llama.cpp at 16 slots, with a short and a long queue."""

from __future__ import annotations

import time

from benchmarks.common import MODEL
from scheduler.backends.engine import Sampling
from scheduler.core.events import Sample
from scheduler.core.settings import Settings
from scheduler.predictors.cues import Question
from scheduler.runtime.engines import EngineOptions, open_engine
from scheduler.runtime.job import Job
from scheduler.runtime.runtime import Runtime

_SLOTS, _MEASURED_S = 16, 20


def main() -> None:
    for queued in (10, 10_000):
        engine, pool = open_engine(EngineOptions(model=MODEL, slots=_SLOTS))
        runtime = Runtime(engine, Settings(slots=_SLOTS, kv_tokens=pool))
        tokens = engine.codec.encode_chat([{"role": "user", "content": "Tell me a story."}])

        def refill(
            runtime: Runtime = runtime, wanted: int = queued + _SLOTS, tokens: list[int] = tokens
        ) -> None:
            job = Job(tokens=tokens, question=Question("", 0), sampling=Sampling(forced_tokens=150))
            runtime.submit_all([job] * (wanted - runtime.in_flight))

        refill()
        time.sleep(4)
        feed, began_s = runtime.hub.subscribe(), runtime.hub.now()
        for _ in range(_MEASURED_S):
            time.sleep(1)
            refill()
        samples = [e for e in feed.take() if isinstance(e, Sample) and e.t > began_s]
        runtime.close()
        steps = sum(row.steps for sample in samples for row in sample.steps)
        overhead_ms = 1000 * sum(sample.overhead_s for sample in samples) / steps
        print(f"{queued} queued: {overhead_ms:.2f} ms a step outside llama.cpp, over {steps} steps")


if __name__ == "__main__":
    main()
