"""A recorded run, read whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR, CostModel, for_inputs
from scheduler.core.fitting import fit_cost
from scheduler.core.settings import Settings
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
    moves: list[ev.ModelMoved] = field(default_factory=list)
    begins_s: float = 0.0  # This is later if the first parts of its recording are gone.

    @classmethod
    def of(cls, events: Iterable[ev.AnyEvent]) -> Run:
        ledger = Ledger()
        samples, controls, moves = [], [], []
        begins_s = 0.0
        for position, event in enumerate(events):
            ledger.apply(event)
            if position == 1 and isinstance(event, ev.Snapshot):
                begins_s = event.t
            if isinstance(event, ev.Sample):
                samples.append(event)
            elif isinstance(event, ev.ModelMoved):
                moves.append(event)
            elif isinstance(event, ev.Controls | ev.Snapshot):
                controls.append(ledger.controls)
            elif isinstance(event, ev.Ended) and ledger.ended:
                ledger.ended[-1].answer = ""  # a month of them would not fit in memory
        if ledger.header is None:
            raise InferQueueError("That run has lost its first event. Import its recording again.")
        return cls(ledger.header, ledger, ledger.records(), samples, controls, moves, begins_s)

    @classmethod
    def read(cls, path: Path, warn: Warn = lambda _: None) -> Run:
        return cls.of(read_recording(path, warn))

    @property
    def begins_at(self) -> float:
        return self.header.started_at + self.begins_s

    def facts(self) -> Iterator[Fact]:
        """Its requests come by arrival, each after the controls that it started under."""
        yield self.header
        yield ev.RunEnded(t=self.ledger.now)
        yield from self.samples
        yield from self.moves
        controls = self.controls[::-1]
        for record in sorted(self.records, key=lambda record: record.arrival.id):
            while controls and controls[-1].t <= (record.started_s or 0.0):
                yield controls.pop()
            yield record
        yield from reversed(controls)

    def cost(self, model: str | None = None) -> CostModel:
        """Fitted to every step of one of the run's models: by default, the first."""
        header = self.header
        name = model or header.model.name
        terms = next((one for one in header.settings.models if one.name == name), None)
        samples = [sample for sample in self.samples if sample.model in ("", name)]
        last = next((s.cost for s in reversed(samples) if s.cost), None)
        usual = header.cost if name == header.model.name else (terms and terms.cost) or header.cost
        rows = [row for sample in samples for row in sample.steps if row.steps and row.seconds]
        if not rows:
            return usual
        prior = CPU_PRIOR if header.source == "real" and not header.model.gpu_layers else GPU_PRIOR
        prior = for_inputs(prior) if terms and terms.kind != "generates" else prior
        last, prior = last or usual, prior.on_backend_of(usual)
        return replace(fit_cost(rows, prior), copy_s=last.copy_s, image_s=last.image_s)

    def settings(self) -> Settings:
        """With each model's own costs."""
        settings = self.header.settings
        models = (replace(terms, cost=self.cost(terms.name)) for terms in settings.models)
        return replace(settings, models=tuple(models))
