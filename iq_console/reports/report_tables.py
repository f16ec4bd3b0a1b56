"""Lays out the figures of `report` and `compare` as tables, for the terminal and the HTML page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from iq_console.reports import formatting
from scheduler.core.events import OUTCOMES
from scheduler.telemetry.stats.request_summary import Summary
from workloads.analysis.run_report import GroupSummary, KvReport, KvUse, Report

# A table by tenant, class, model or replica lists only this many, those with the most requests.
_MAX_GROUPS = 12
_MG1_NOTE = (
    "M/G/1 serves one request at a time, in order, from Poisson arrivals. Batching serves several "
    "at once and slows each, so read it as a baseline and not as a prediction."
)


class ReportTable(NamedTuple):
    """A table whose cells are already text, with an optional note to print under it."""

    title: str
    heading: Sequence[str]
    rows: list[list[str]]
    note: str = ""


def format_figure(value: float | None) -> str:
    """Formats a figure with two decimals, or with none from 100 on."""
    return formatting.number(value, 2 if value is None or value < 100 else 0)


def headline_lines(report: Report) -> list[str]:
    """Returns the lines above a report's tables: what ran, its requests, and its bottleneck."""
    diagnosis = report.diagnosis
    lines = [
        _run_line(report),
        _requests_line(report),
        f"Diagnosis: {diagnosis.name}: {diagnosis.evidence}. {diagnosis.advice}".strip(),
    ]
    if note := formatting.estimates_note(
        report.total.estimated_tokens, report.total.cache_estimates
    ):
        lines.append(note)
    if report.handed_over:
        lines.append(
            "Requests that a restart handed to the next run, and that count there: "
            f"{report.handed_over}. A report on the state directory has both runs."
        )
    policies_used = [summary for summary in report.policies.values() if summary.offered]
    if len(policies_used) > 1:
        warning = "The policies served different traffic"
        if report.carried_over:
            warning += f", and {report.carried_over} requests count under one that inherited them"
        lines.append(f"{warning}. `iq-console compare` runs each policy on the same requests.")
    return lines


def _run_line(report: Report) -> str:
    runs = f"{report.runs} runs, the last of them" if report.runs > 1 else "run"
    models = f"{len(report.models)} models" if len(report.models) > 1 else report.model.name
    if report.upstream_slots and len(report.models) == 1:
        (models,) = report.models
    places = [
        f"{name}, {formatting.slots(slots, auto=False)}"
        for name, slots in report.upstream_slots.items()
    ]
    if not report.has_only_upstreams:
        local = f"{report.model.device}, {formatting.slots(report.slots, report.auto_slots)}"
        replicas = len(report.replicas.keys() - report.upstream_slots.keys())
        places.insert(0, f"{local} on each of {replicas} replicas" if replicas > 1 else local)
    where = "; and on ".join(places) or "upstreams that never answered"
    return f"{report.source.upper()} {runs} {report.run}: {models} on {where}"


def _requests_line(report: Report) -> str:
    line = (
        f"{report.total.offered} requests "
        f"({report.injected} injected, {report.forced} of forced length)"
    )
    if report.crossed_restart:
        line += f", {report.crossed_restart} across a restart"
    if report.model_loads > report.runs:
        line += f", {report.model_loads} model loads"
    return f"{line}. The recordings have data from {report.data_since}"


def build_tables(report: Report) -> list[ReportTable]:
    """Returns every table of `iq-console report`, in the order in which they are printed."""
    tables = summary_tables(report.source.upper(), {**report.policies, "total": report.total})
    tables += _group_tables("class", report.classes)
    tables += _group_tables("tenant", report.tenants)
    if len(report.models) > 1:
        tables += _group_tables("model", report.models)
    if len(report.replicas) > 1:
        tables += _group_tables("replica", report.replicas)
    tables.append(_queueing_table(report))
    return tables if report.has_only_upstreams else [*tables, _kv_cache_table(report.kv)]


def summary_tables(label: str, summaries: Mapping[str, Summary]) -> list[ReportTable]:
    """Returns the tables of outcomes, latency and cache hits, with a row for each policy.

    `label` goes in their titles, and says where the figures came from: REAL, SIMULATED or MOCK.
    """
    tables = [
        _outcomes_table(f"Outcomes  {label}", summaries),
        _latency_table(label, summaries),
        _time_breakdown_table(label, summaries),
    ]
    if any(summary.cached_tokens for summary in summaries.values()):
        tables.append(_prefix_cache_table(label, summaries))
    return tables


def _outcomes_table(title: str, summaries: Mapping[str, Summary]) -> ReportTable:
    counts = ("offered", *OUTCOMES, "unfinished")
    rows = [
        [name, *(str(getattr(summary, count)) for count in counts)]
        for name, summary in summaries.items()
    ]
    return ReportTable(title, ("", *(count.replace("_", " ") for count in counts)), rows)


def _latency_table(label: str, summaries: Mapping[str, Summary]) -> ReportTable:
    rows = [
        [
            name,
            *map(format_figure, astuple(summary.latency)),
            format_figure(summary.tokens_per_s),
            str(summary.starved),
            str(summary.pauses),
            format_figure(summary.stall.max),
        ]
        for name, summary in summaries.items()
    ]
    return ReportTable(
        f"Latency of completed requests, in seconds  {label}",
        ("", "mean", "p50", "p95", "p99", "max", "tok/s", "starved", "preemptions", "stall"),
        rows,
        "Stall: the longest time that a started answer went without a token.",
    )


def _time_breakdown_table(label: str, summaries: Mapping[str, Summary]) -> ReportTable:
    rows = []
    for name, summary in summaries.items():
        row = [name]
        for times in (summary.wait, summary.service, summary.ttft, summary.wait_to_service):
            row += [format_figure(times.mean), format_figure(times.p95)]
        rows.append(row)
    return ReportTable(
        f"Queue wait, service time and time to first token, as mean and p95  {label}",
        ("", "wait", "p95", "service", "p95", "TTFT", "p95", "wait/service", "p95"),
        rows,
    )


def _prefix_cache_table(label: str, summaries: Mapping[str, Summary]) -> ReportTable:
    rows = [
        [
            name,
            formatting.about(f"{summary.prompt_tokens:,}", summary.estimated_tokens),
            formatting.about(
                f"{summary.prompt_tokens - summary.cached_tokens:,}", summary.cache_estimates
            ),
            formatting.about(
                formatting.percent_of(summary.cached_tokens, summary.prompt_tokens),
                summary.cache_estimates,
            ),
        ]
        for name, summary in summaries.items()
    ]
    return ReportTable(f"Prompt tokens  {label}", ("", "sent", "prefilled", "cached"), rows)


def _group_tables(kind: str, groups: Mapping[str, GroupSummary]) -> list[ReportTable]:
    """Returns tables of outcomes, waits and service times by tenant, class, model or replica."""
    by_kind = f"by {kind}"
    if len(groups) > _MAX_GROUPS:
        by_kind += f", the {_MAX_GROUPS} busiest of {len(groups):,}"
    busiest = sorted(groups, key=lambda name: -groups[name].offered)[:_MAX_GROUPS]
    listed = {name: groups[name] for name in sorted(busiest)}
    rows = [
        [
            name,
            format_figure(group.service.mean),
            format_figure(group.service.p50),
            format_figure(group.service.p95),
            format_figure(group.service_scv),
            format_figure(group.wait.mean),
            format_figure(group.wait.p95),
            formatting.about(formatting.percent(group.prefix_reuse), group.cache_estimates),
            formatting.percent(group.objectives_met),
        ]
        for name, group in listed.items()
    ]
    heading = ("", "service", "p50", "p95", "SCV", "wait", "p95", "cached", "on time")
    note = (
        "SCV: variance over squared mean. Cached: of prompt tokens. "
        "On time: met the target time to first token."
    )
    return [
        _outcomes_table(f"Outcomes {by_kind}", listed),
        ReportTable(f"Seconds {by_kind}", heading, rows, note),
    ]


def _queueing_table(report: Report) -> ReportTable:
    queueing = report.queueing
    unit = "request" if report.has_only_upstreams else "step"
    mg1_wait = format_figure(queueing.mg1_wait_s)
    if queueing.mg1_wait_s is None:
        mg1_wait = "no steady state"
    rows = [
        ["arrivals a second", format_figure(queueing.arrivals_per_s)],
        [f"utilisation (a {unit} was running)", formatting.percent(queueing.utilisation)],
        ["slots in use", formatting.percent(queueing.slot_utilisation)],
        ["in the system, by Little's law", format_figure(queueing.in_system_by_little)],
        ["in the system, as sampled", format_figure(queueing.in_system_sampled)],
        ["mean wait, measured (s)", format_figure(report.total.wait.mean)],
        ["mean wait, M/G/1 (s)", mg1_wait],
        ["started within their ETA", formatting.percent(report.total.start_range_held)],
        ["cost of preemptions (s)", format_figure(report.total.pause_cost_s)],
    ]
    return ReportTable("Queueing", ("", "value"), rows, _MG1_NOTE)


def _kv_cache_table(kv: KvReport) -> ReportTable:
    def row(name: str, use: KvUse) -> list[str]:
        return [
            name,
            f"{use.mean_tokens:.0f}",
            str(use.peak_tokens),
            formatting.byte_size(use.mean_bytes),
            formatting.byte_size(use.peak_bytes),
        ]

    longest = formatting.seconds(kv.oldest_reservation_s)
    return ReportTable(
        f"KV cache in use while busy, of {kv.pool_tokens} tokens",
        ("", "mean tokens", "peak", "mean bytes", "peak"),
        [row("running", kv.running), row("paused (host)", kv.paused), row("idle cached", kv.idle)],
        f"The longest that a request ran, and so held its KV cache, without a break was {longest}.",
    )
