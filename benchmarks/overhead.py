"""The time that a step spends outside llama.cpp at 16 slots, with a short and a long queue."""

from __future__ import annotations

import random
import tempfile
import time
from pathlib import Path

from benchmarks.common import MODEL
from iq_console.commands import Stop
from iq_console.server import Server, ServerOptions
from scheduler.backends.engine import Sampling
from scheduler.core.events import Sample
from scheduler.core.settings import Settings
from scheduler.predictors.cues import Question
from scheduler.runtime.engines import EngineOptions
from scheduler.runtime.job import Job

_SLOTS, _SETTLING_S, _MEASURED_S = 16, 8, 60


def overhead_ms(queued: int, state_dir: Path) -> tuple[float, int]:
    """Over a minute, so that it takes in a snapshot and a ranking of the whole queue."""
    options = ServerOptions(
        state_dir=state_dir,
        engine=EngineOptions(model=MODEL, slots=_SLOTS),
        settings=Settings(slots=_SLOTS),
        predictor="prompt-length",
    )
    server, draw = Server(options), random.Random(0)
    runtime = server.runtime
    tokens = runtime.engine.codec.encode_chat([{"role": "user", "content": "Tell me a story."}])
    samples = []
    while (now := runtime.hub.now()) < _SETTLING_S + _MEASURED_S:
        lengths = (draw.randint(50, 250) for _ in range(queued + _SLOTS - runtime.in_flight))
        runtime.submit_all(
            [
                Job(tokens=tokens, question=Question("", 0), sampling=Sampling(forced_tokens=n))
                for n in lengths
            ]
        )
        time.sleep(0.5)
        samples += [e for e in server.take() or () if isinstance(e, Sample) and now > _SETTLING_S]
    server.send(Stop(0))
    server.stopped.wait()
    steps = sum(row.steps for sample in samples for row in sample.steps)
    return 1000 * sum(sample.overhead_s for sample in samples) / steps, steps


def main() -> None:
    for queued in (10, 10_000, 10_000, 10):
        with tempfile.TemporaryDirectory() as scratch:
            spent_ms, steps = overhead_ms(queued, Path(scratch))
        print(f"{queued} queued: {spent_ms:.2f} ms a step, over {steps} steps", flush=True)


if __name__ == "__main__":
    main()
