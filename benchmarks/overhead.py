"""The time that a step spends outside llama.cpp at 16 slots, queued and streaming."""

from __future__ import annotations

import random
import tempfile
import time
from pathlib import Path

from benchmarks.common import MODEL, asking, serving
from iq_console.server.assembly import Server
from iq_console.server.commands import Stop
from iq_console.server.options import ServerOptions
from scheduler.backends.engines import EngineOptions
from scheduler.core.events import Sample
from scheduler.core.settings import Settings
from scheduler.task import Sampling, Task
from workloads.traffic.bench import Target
from workloads.traffic.schedule import Traffic

_SLOTS, _SETTLING_S, _MEASURED_S = 16, 8, 60


def with_a_queue(queued: int, state_dir: Path) -> list[Sample]:
    """Over a minute, so that it takes in a snapshot and a ranking of the whole queue."""
    options = ServerOptions(
        state_dir=state_dir,
        engine=EngineOptions(model=MODEL, slots=_SLOTS),
        settings=Settings(slots=_SLOTS),
        predictor="prompt-length",
    )
    server, draw = Server(options), random.Random(0)
    server.start()
    service = server.service
    tokens = service.catalog.find().codec.encode_chat(
        [{"role": "user", "content": "Tell me a story."}]
    )
    samples = []
    while (now := service.hub.now()) < _SETTLING_S + _MEASURED_S:
        lengths = (draw.randint(50, 250) for _ in range(queued + _SLOTS - service.in_flight))
        service.submit([Task(tokens=tokens, sampling=Sampling(forced_tokens=n)) for n in lengths])
        time.sleep(0.5)
        samples += [e for e in server.take() or () if isinstance(e, Sample) and now > _SETTLING_S]
    server.send(Stop(0))
    server.stopped.wait()
    return samples


def with_streams() -> list[Sample]:
    with serving("--slots", _SLOTS) as served:
        rows = [asking(f"Tell story {number}.", 300) for number in range(_SLOTS)]
        Target(served.url, ignore_eos=True).run(rows, Traffic(), 0)
        return served.run().samples


def _tell(label: str, samples: list[Sample]) -> None:
    steps = sum(row.steps for sample in samples for row in sample.steps)
    spent_ms = 1000 * sum(sample.overhead_s for sample in samples) / steps
    print(f"{label}: {spent_ms:.2f} ms a step, over {steps} steps", flush=True)


def main() -> None:
    for queued in (10, 10_000, 10_000, 10):
        with tempfile.TemporaryDirectory() as scratch:
            _tell(f"{queued} queued", with_a_queue(queued, Path(scratch)))
    _tell(f"{_SLOTS} streams over HTTP", with_streams())


if __name__ == "__main__":
    main()
