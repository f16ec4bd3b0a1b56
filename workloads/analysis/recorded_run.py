"""A recorded run, read whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, CostModel, embedding_cost
from scheduler.core.estimate.cost_fitting import fit_cost
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.run_archive import ReportInput
from scheduler.telemetry.recordings.sequential_reader import Warn, read_recording
from scheduler.telemetry.request_log import RequestLog


@dataclass(frozen=True)
class RecordedRun:
    header: ev.RunStarted
    request_log: RequestLog
    records: list[ev.RequestRecord]
    samples: list[ev.Sample]
    controls: list[ev.Controls]
    model_events: list[ev.ModelMoved] = field(default_factory=list)
    begins_s: float = 0.0  # This is later if the first parts of its recording are gone.

    @classmethod
    def from_events(cls, events: Iterable[ev.AnyEvent]) -> RecordedRun:
        request_log = RequestLog()
        samples = []
        controls = []
        moves = []
        begins_s = 0.0
        for position, event in enumerate(events):
            request_log.apply(event)
            if position == 1 and isinstance(event, ev.Snapshot):
                begins_s = event.t
            if isinstance(event, ev.Sample):
                samples.append(event)
            elif isinstance(event, ev.ModelMoved):
                moves.append(event)
            elif isinstance(event, ev.Controls | ev.Snapshot):
                controls.append(request_log.controls)
            elif isinstance(event, ev.Ended) and request_log.ended:
                request_log.ended[-1].answer = ""  # a month of them would not fit in memory
        if request_log.header is None:
            raise InferQueueError("That run has lost its first event. Import its recording again.")
        return cls(
            request_log.header,
            request_log,
            request_log.records(),
            samples,
            controls,
            moves,
            begins_s,
        )

    @classmethod
    def read(cls, path: Path, warn: Warn = lambda _: None) -> RecordedRun:
        return cls.from_events(read_recording(path, warn))

    @property
    def begins_at(self) -> float:
        return self.header.started_at + self.begins_s

    def facts(self) -> Iterator[ReportInput]:
        """Its requests come by arrival, each after the controls that it started under."""
        yield self.header
        yield ev.RunEnded(t=self.request_log.now)
        yield from self.samples
        yield from self.model_events
        controls = self.controls[::-1]
        for record in sorted(self.records, key=lambda record: record.arrival.id):
            while controls and controls[-1].t <= (record.started_s or 0.0):
                yield controls.pop()
            yield record
        yield from reversed(controls)

    def fitted_cost(self, model: str | None = None) -> CostModel:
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
        prior = embedding_cost(prior) if terms and terms.kind != "generates" else prior
        last = last or usual
        prior = prior.with_backend_terms_of(usual)
        return replace(fit_cost(rows, prior), copy_s=last.copy_s, image_s=last.image_s)

    def fitted_settings(self) -> Settings:
        """With each model's own costs."""
        settings = self.header.settings
        models = (replace(terms, cost=self.fitted_cost(terms.name)) for terms in settings.models)
        return replace(settings, models=tuple(models))
