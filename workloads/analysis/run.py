"""A recorded run, read whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR, CostModel
from scheduler.core.fitting import fit_cost
from scheduler.errors import InferQueueError
from scheduler.telemetry.history import Fact
from scheduler.telemetry.ledger import Ledger
from scheduler.telemetry.recording import Warn, read_recording


@dataclass(frozen=True)
class Run:
    header: ev.RunStarted
    ledger: Ledger
    records: list[ev.Record]
    samples: list[ev.Sample]
    controls: list[ev.Controls]

    @classmethod
    def of(cls, events: Iterable[ev.AnyEvent]) -> Run:
        ledger = Ledger()
        samples, controls = [], []
        for event in events:
            ledger.apply(event)
            if isinstance(event, ev.Sample):
                samples.append(event)
            elif isinstance(event, ev.Controls | ev.Snapshot):
                controls.append(ledger.controls)
            elif isinstance(event, ev.Ended) and ledger.ended:
                ledger.ended[-1].answer = ""  # a month of them would not fit in memory
        if ledger.header is None:
            raise InferQueueError("That run has lost its first event. Import its recording again.")
        return cls(ledger.header, ledger, ledger.records(), samples, controls)

    @classmethod
    def read(cls, path: Path, warn: Warn = lambda _: None) -> Run:
        return cls.of(read_recording(path, warn))

    def facts(self) -> Iterator[Fact]:
        """Its requests come by arrival, each after the controls that it started under."""
        yield self.header
        yield ev.RunEnded(t=self.ledger.now)
        yield from self.samples
        controls = self.controls[::-1]
        for record in sorted(self.records, key=lambda record: record.arrival.id):
            while controls and controls[-1].t <= (record.started_s or 0.0):
                yield controls.pop()
            yield record
        yield from reversed(controls)

    def cost(self) -> CostModel:
        """Fitted to every step of the run."""
        rows = [row for sample in self.samples for row in sample.steps if row.steps and row.seconds]
        if not rows:
            return self.header.cost
        on_cpu = self.header.source == "real" and not self.header.model.gpu_layers
        copy_s = next((s.cost for s in reversed(self.samples) if s.cost), self.header.cost).copy_s
        return replace(fit_cost(rows, CPU_PRIOR if on_cpu else GPU_PRIOR), copy_s=copy_s)
