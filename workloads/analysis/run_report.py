"""Computes the latency, throughput and KV cache figures that `iq-console report` prints."""

from __future__ import annotations

import math
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import asdict, replace

from scheduler.core import events as ev
from scheduler.telemetry.recordings.search_past_runs import ReportInput
from scheduler.telemetry.recordings.sequential_reader import iso_time
from scheduler.telemetry.stats.bottleneck_diagnosis import Diagnoser, Diagnosis
from scheduler.telemetry.stats.request_summary import (
    STARVATION_FACTOR,
    Summary,
    SummaryBuilder,
    summary_entry,
)
from workloads.analysis.load_recorded_run import RecordedRun
from workloads.analysis.queueing_stats import QueueingFigures, QueueingStats
from workloads.analysis.queueing_theory import busy_batch_size


class GroupSummary(Summary, frozen=True, kw_only=True):
    """The latency and throughput figures of one tenant, priority class, model or replica."""

    service_scv: float | None  # The variance of the service time over its squared mean.
    prefix_reuse: float | None  # The share of prompt tokens that were prefix cache hits.
    objectives_met: float | None  # The share of requests that met their class's TTFT goal.


class KvUse(Struct, frozen=True):
    """The mean and peak KV cache held by one class of sequences: running, preempted or idle.

    It covers only the time in which the model was running steps.
    """

    mean_tokens: float
    peak_tokens: int
    mean_bytes: float
    peak_bytes: int


class KvReport(Struct, frozen=True):
    """How much KV cache was held by running requests, preempted ones, and idle cached prefixes."""

    pool_tokens: int  # The size of the KV cache.
    bytes_per_token: int
    running: KvUse
    paused: KvUse
    idle: KvUse
    oldest_reservation_s: float  # The longest that a request ran without being preempted.


class Report(Struct, frozen=True):
    """What `iq-console report` prints: latency, throughput and KV use, in all and by group.

    The fields are the keys of the report's JSON. If the report spans server restarts, `run` (the
    server's id), `model`, the slots and the KV cache's size are those after the last start.
    """

    source: ev.Source
    policies: dict[str, Summary]  # A request counts under the policy that started it.
    total: Summary
    run: str
    model: ev.ModelInfo
    slots: int
    auto_slots: bool
    injected: int  # Requests that the operator sent from the console as test traffic.
    forced: int  # Requests whose length was forced, and not chosen by the model.
    classes: dict[str, GroupSummary]
    tenants: dict[str, GroupSummary]
    queueing: QueueingFigures
    kv: KvReport
    diagnosis: Diagnosis
    runs: int
    carried_over: int  # Requests that arrived under one policy, and started under another.
    model_loads: int  # This includes each run's first load.
    models: dict[str, GroupSummary]
    replicas: dict[str, GroupSummary]  # A request counts under the replica where it ran last.
    data_since: str  # Recordings of any earlier time are missing, or were never made.
    crossed_restart: int  # Requests that a restart handed over. Each is counted once, and whole.
    handed_over: int  # Requests that left the last run unfinished, and count in the run after it.
    upstream_slots: dict[str, int]  # The last run's upstreams, each with its latest limit.
    has_only_upstreams: bool  # If so, `slots` and `kv` describe nothing.


def report_run(run: RecordedRun) -> Report:
    builder = ReportBuilder()
    for item in run.report_inputs():
        builder.add(item)
    return builder.build(run.begins_at)


class ReportBuilder:
    """Accumulates the recorded requests and metrics of any number of server runs into a `Report`.

    Percentiles are exact for up to `max_exact` requests in a group. Past that they are
    approximate, and memory stays bounded.
    """

    def __init__(self, max_exact: float = math.inf) -> None:
        def new_groups() -> defaultdict[str, SummaryBuilder]:
            return defaultdict(lambda: SummaryBuilder(max_exact))

        self.runs: list[ev.RunStarted] = []
        self.policies = new_groups()
        self._classes = new_groups()
        self._tenants = new_groups()
        self._models = new_groups()
        self._replicas = new_groups()
        self._total = SummaryBuilder(max_exact)
        self._queueing = QueueingStats()
        self._diagnoser = Diagnoser()

        self._kv_running = _KvGauge()
        self._kv_paused = _KvGauge()
        self._kv_idle = _KvGauge()
        self._kv_tokens = 0
        self._oldest_reservation_s = 0.0
        self._upstream_slots: dict[str, int] = {}

        self._injected = 0
        self._forced = 0
        self._carried_over = 0
        self._model_loads = 0
        self._crossed_restart = 0
        self._handed_over = 0

        self._now = 0.0
        self._policy = ""
        self._policy_since_s = 0.0

    def add(self, item: ReportInput) -> None:
        if isinstance(item, ev.Sample):
            self._add_sample(item)
        elif isinstance(item, ev.RequestRecord):
            self._add_record(item)
        elif isinstance(item, ev.RunStarted):
            self._start_run(item)
        elif isinstance(item, ev.ModelStateChanged):
            models = self.runs[-1].settings.models
            if item.state == "loaded" and not any(item.replica in one.upstreams for one in models):
                self._model_loads += 1
            self._diagnoser.add_model_change(item)
        elif isinstance(item, ev.Configured):
            self.runs[-1] = replace(self.runs[-1], settings=item.settings)
        elif isinstance(item, ev.Controls):
            self._diagnoser.add_controls(item)
            if item.policy != self._policy:
                self._switch_policy(item.policy, item.t)
        elif isinstance(item, ev.HandedOver):
            self._handed_over += 1
        else:
            self._now = item.t

    def _start_run(self, header: ev.RunStarted) -> None:
        self.runs.append(header)
        if not header.settings.models:  # An early release recorded no event for its one load.
            self._model_loads += 1
        self._queueing.start_run(header.started_at)
        self._handed_over = 0
        self._kv_tokens = 0
        self._upstream_slots = {}
        self._diagnoser.start_run()
        self._switch_policy(header.settings.policy, 0.0)

    def _switch_policy(self, policy: str, t: float) -> None:
        self._policy = policy
        self._policy_since_s = t
        _list_group(self.policies, policy)

    def _add_sample(self, sample: ev.Sample) -> None:
        self._queueing.add_sample(sample)
        self._kv_tokens = max(self._kv_tokens, sample.kv_tokens)
        if sample.own is not None:
            _list_group(self._replicas, sample.replica)
        if sample.is_busy:
            self._diagnoser.add_sample(sample, self.runs[-1].settings)
        if sample.upstream:
            self._upstream_slots[sample.replica] = sample.upstream.slots
        elif sample.is_busy:
            self._kv_running.add(sample.kv_running)
            self._kv_paused.add(sample.kv_paused)
            self._kv_idle.add(sample.kv_idle)
            self._oldest_reservation_s = max(
                self._oldest_reservation_s, sample.oldest_reservation_s
            )

    def _add_record(self, record: ev.RequestRecord) -> None:
        """Counts a request in the total, and under its policy, class, tenant, model and replica."""
        arrival = record.arrival
        header = self.runs[-1]
        groups = [
            self._total,
            self.policies[record.policy],
            self._classes[arrival.service_class],
            self._tenants[arrival.tenant],
        ]
        if arrival.model:
            groups.append(self._models[arrival.model])
        if record.replicas:
            groups.append(self._replicas[record.replicas[-1]])
        ttft_goal_s = header.settings.service_class(arrival.service_class).first_token_s
        entry = summary_entry(record, self._now, ttft_goal_s)
        for group in groups:
            group.add(entry, header)

        slots = self._upstream_slots.get(record.replicas[-1]) if record.replicas else None
        batch_size = slots or busy_batch_size(header.settings, header.cost)
        self._queueing.add_record(record, self._now, batch_size)
        self._diagnoser.add_record(record, self._now)
        if arrival.origin == "injected":
            self._injected += 1
        if arrival.handover:
            self._crossed_restart += 1
        if arrival.forced and not arrival.inputs:  # An embedding has no answer to force.
            self._forced += 1
        if record.started_s and arrival.t < self._policy_since_s <= record.started_s:
            self._carried_over += 1

    def build(self, data_since: float, starved_after: float = STARVATION_FACTOR) -> Report:
        """Returns the report on everything that has been added.

        A request counts as starved if later arrivals still went ahead of it after it had waited
        `starved_after` times the mean service time.
        """
        header = self.runs[-1]
        models = header.settings.models
        has_only_upstreams = bool(models) and all(one.upstreams for one in models)
        starvation_s = self._total.starvation_limit_s(starved_after)

        def summarize(groups: dict[str, SummaryBuilder]) -> dict[str, GroupSummary]:
            return {name: _group_summary(groups[name], starvation_s) for name in sorted(groups)}

        return Report(
            source="mock" if any(run.source == "mock" for run in self.runs) else header.source,
            policies={name: group.build(starvation_s) for name, group in self.policies.items()},
            total=self._total.build(starvation_s),
            run=header.run,
            model=header.model,
            slots=header.settings.slots,
            auto_slots=header.settings.auto_slots,
            injected=self._injected,
            forced=self._forced,
            classes=summarize(self._classes),
            tenants=summarize(self._tenants),
            queueing=self._queueing.figures(),
            kv=self._kv_report(header, has_only_upstreams),
            diagnosis=self._diagnoser.diagnosis(),
            runs=len(self.runs),
            carried_over=self._carried_over,
            model_loads=self._model_loads,
            models=summarize(self._models),
            replicas=summarize(self._replicas),
            data_since=iso_time(data_since),
            crossed_restart=self._crossed_restart,
            handed_over=self._handed_over,
            upstream_slots=self._upstream_slots,
            has_only_upstreams=has_only_upstreams,
        )

    def _kv_report(self, header: ev.RunStarted, has_only_upstreams: bool) -> KvReport:
        settings = header.settings
        token_bytes = header.model.kv_bytes_per_token
        host_token_bytes = settings.pause.unit_bytes if settings.pause else token_bytes
        local_tokens = 0 if has_only_upstreams else settings.displayed_kv_tokens
        return KvReport(
            pool_tokens=self._kv_tokens or local_tokens,
            bytes_per_token=token_bytes,
            running=self._kv_running.use(token_bytes),
            paused=self._kv_paused.use(host_token_bytes),
            idle=self._kv_idle.use(token_bytes),
            oldest_reservation_s=self._oldest_reservation_s,
        )


class _KvGauge:
    """Keeps the mean and the peak of a sampled number of KV tokens."""

    def __init__(self) -> None:
        self._samples = 0
        self._total = 0
        self._peak = 0

    def add(self, tokens: int) -> None:
        self._samples += 1
        self._total += tokens
        self._peak = max(self._peak, tokens)

    def use(self, token_bytes: int) -> KvUse:
        mean = self._total / (self._samples or 1)
        return KvUse(mean, self._peak, mean * token_bytes, self._peak * token_bytes)


def _list_group(groups: defaultdict[str, SummaryBuilder], name: str) -> SummaryBuilder:
    """Creates a group if it is missing, so that the report lists it even with no requests."""
    return groups[name]


def _group_summary(builder: SummaryBuilder, starvation_s: float) -> GroupSummary:
    summary = builder.build(starvation_s)
    prompt_tokens = summary.prompt_tokens
    return GroupSummary(
        **asdict(summary),
        service_scv=builder.service_variation,
        prefix_reuse=summary.cached_tokens / prompt_tokens if prompt_tokens else None,
        objectives_met=builder.met_objective / summary.offered if summary.offered else None,
    )
