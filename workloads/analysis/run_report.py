"""What `report` says of a run, or of many."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import partial

from msgspec import Struct
from msgspec.structs import asdict, replace

from scheduler.core import events as ev
from scheduler.telemetry.recordings.run_archive import ReportInput
from scheduler.telemetry.recordings.sequential_reader import iso_time
from scheduler.telemetry.stats.bottleneck_diagnosis import Diagnoser, Diagnosis
from scheduler.telemetry.stats.request_summary import (
    STARVATION_FACTOR,
    Summary,
    SummaryBuilder,
    summary_entry,
)
from workloads.analysis.queueing_stats import QueueingFigures, QueueingStats
from workloads.analysis.queueing_theory import busy_batch_size
from workloads.analysis.recorded_run import RecordedRun

BATCHING_NOTE = (
    "M/G/1 serves one request at a time, in order, from Poisson arrivals. Batching serves several "
    "at once and slows each, so read it as a baseline and not as a prediction."
)


class GroupSummary(Summary, frozen=True, kw_only=True):
    service_scv: float | None
    prefix_reuse: float | None  # the share of prompt tokens that were found cached
    objectives_met: float | None


class KvUse(Struct, frozen=True):
    mean_tokens: float
    peak_tokens: int
    mean_bytes: float
    peak_bytes: int


class KvReport(Struct, frozen=True):
    pool_tokens: int
    bytes_per_token: int
    running: KvUse
    paused: KvUse
    idle: KvUse
    oldest_reservation_s: float


class Report(Struct, frozen=True):
    source: ev.Source
    policies: dict[str, Summary]
    total: Summary
    run: str
    model: ev.ModelInfo
    slots: int
    auto_slots: bool
    injected: int
    forced: int
    classes: dict[str, GroupSummary]
    tenants: dict[str, GroupSummary]
    queueing: QueueingFigures
    kv: KvReport
    diagnosis: Diagnosis
    runs: int
    carried_over: int  # requests that arrived under one policy, and started under another
    model_loads: int  # the first among them
    models: dict[str, GroupSummary]
    replicas: dict[str, GroupSummary]  # on a cluster, by the one where each request ran last
    data_since: str  # Recordings of any earlier time are missing, or were never made.


class _Gauge:
    def __init__(self) -> None:
        self.count = self.total = self.peak = 0

    def add(self, cells: int) -> None:
        self.count = self.count + 1
        self.total = self.total + cells
        self.peak = max(self.peak, cells)

    def held(self, size: int) -> KvUse:
        mean = self.total / (self.count or 1)
        return KvUse(mean, self.peak, mean * size, self.peak * size)


class ReportBuilder:
    """Takes the facts of any number of runs. With `most_exact`, its memory is bounded."""

    def __init__(self, most_exact: float = math.inf) -> None:
        self.runs: list[ev.RunStarted] = []
        self.total = SummaryBuilder(most_exact)
        self.flow = QueueingStats()
        self._symptoms = Diagnoser()
        groups = (
            defaultdict[str, SummaryBuilder](partial(SummaryBuilder, most_exact)) for _ in range(5)
        )
        self.policies, self._classes, self._tenants, self._models, self._replicas = groups
        self._running = _Gauge()
        self._paused = _Gauge()
        self._idle = _Gauge()
        self._origins = Counter[str]()
        self._now = self._oldest_s = self._switched_s = 0.0
        self._policy = ""
        self._loads = 0
        self._pooled_tokens = 0

    def add(self, fact: ReportInput) -> None:
        if isinstance(fact, ev.Sample):
            self._add_sample(fact)
        elif isinstance(fact, ev.RequestRecord):
            self._add_record(fact)
        elif isinstance(fact, ev.RunStarted):
            self.runs.append(fact)
            self._loads += not fact.settings.models  # an older recording tells of no loads
            self.flow.next_run()
            self._pooled_tokens = 0
            self._symptoms.held_until_s = {}
            self._steer(fact.settings.policy, 0.0)
        elif isinstance(fact, ev.ModelMoved):
            self._loads += fact.state == "loaded"
            self._symptoms.add_model_change(fact)
        elif isinstance(fact, ev.Configured):
            self.runs[-1] = replace(self.runs[-1], settings=fact.settings)
        elif isinstance(fact, ev.Controls):
            self._symptoms.add_controls(fact)
            if fact.policy != self._policy:
                self._steer(fact.policy, fact.t)
        else:
            self._now = fact.t

    def _steer(self, policy: str, t: float) -> None:
        """A policy is listed even if it started nothing."""
        self._policy = policy
        self._switched_s = t
        self.policies[policy] = self.policies[policy]

    def _add_sample(self, sample: ev.Sample) -> None:
        self.flow.add_sample(sample)
        self._pooled_tokens = max(self._pooled_tokens, sample.kv_tokens)
        if sample.own is not None:
            self._replicas[sample.replica] = self._replicas[sample.replica]  # even an idle one
        if sample.steps:
            self._symptoms.add_sample(sample, self.runs[-1].settings)
            self._running.add(sample.kv_running)
            self._paused.add(sample.kv_paused)
            self._idle.add(sample.kv_idle)
            self._oldest_s = max(self._oldest_s, sample.oldest_reservation_s)

    def _add_record(self, record: ev.RequestRecord) -> None:
        arrival = record.arrival
        header = self.runs[-1]
        now = self._now
        objective_s = header.settings.service_class(arrival.service_class).first_token_s
        entry = summary_entry(record, now, objective_s)
        groups = self._classes[arrival.service_class], self._tenants[arrival.tenant]
        own = [self._models[model]] if (model := arrival.model) else []
        own += [self._replicas[name] for name in record.replicas[-1:]]
        for builder in (self.total, self.policies[record.policy], *groups, *own):
            builder.add(entry, len(self.runs))
        self.flow.add_record(record, now, busy_batch_size(header.settings, header.cost))
        self._symptoms.add_record(record, now)
        self._origins[arrival.origin] += 1
        self._origins["forced"] += arrival.forced
        self._origins["carried"] += arrival.t < self._switched_s <= (record.started_s or -1.0)

    def build(self, data_since: float, starved_after: float = STARVATION_FACTOR) -> Report:
        """The model, the slots and the pool are the last run's."""
        header = self.runs[-1]
        limit_s = self.total.starvation_limit_s(starved_after)
        settings = header.settings
        size = header.model.kv_bytes_per_token

        def groups(summings: dict[str, SummaryBuilder]) -> dict[str, GroupSummary]:
            return {name: _group(summings[name], limit_s) for name in sorted(summings)}

        return Report(
            "mock" if any(run.source == "mock" for run in self.runs) else header.source,
            {name: builder.build(limit_s) for name, builder in self.policies.items()},
            self.total.build(limit_s),
            header.run,
            header.model,
            settings.slots,
            settings.auto_slots,
            self._origins["injected"],
            self._origins["forced"],
            groups(self._classes),
            groups(self._tenants),
            self.flow.figures(),
            KvReport(
                self._pooled_tokens or settings.displayed_kv_tokens,
                size,
                self._running.held(size),
                self._paused.held(settings.pause.unit_bytes if settings.pause else size),
                self._idle.held(size),
                self._oldest_s,
            ),
            self._symptoms.diagnosis(),
            len(self.runs),
            self._origins["carried"],
            self._loads,
            groups(self._models),
            groups(self._replicas),
            iso_time(data_since),
        )


def _group(builder: SummaryBuilder, limit_s: float) -> GroupSummary:
    summary = builder.build(limit_s)
    return GroupSummary(
        **asdict(summary),
        service_scv=builder.service_variation,
        prefix_reuse=summary.cached_tokens / summary.prompt_tokens
        if summary.prompt_tokens
        else None,
        objectives_met=builder.met_objective / summary.offered if summary.offered else None,
    )


def report_run(run: RecordedRun) -> Report:
    digest = ReportBuilder()
    for fact in run.facts():
        digest.add(fact)
    return digest.build(run.begins_at)
