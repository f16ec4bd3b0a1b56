"""A report's figures as tables of text, for the terminal and for the HTML page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from iq_console.reports import formatting
from scheduler.telemetry.stats.request_summary import Summary
from workloads.analysis.run_report import BATCHING_NOTE, GroupSummary, Report

_LISTED = 12
OUTCOME_HEADING = (
    "offered",
    "completed",
    "rejected",
    "cancelled",
    "timed out",
    "failed",
    "unfinished",
)


class Table(NamedTuple):
    title: str
    heading: Sequence[str]
    rows: list[list[str]]
    note: str = ""


def format_figure(value: float | None) -> str:
    return formatting.number(value, 2 if value is None or value < 100 else 0)


def outcome_cells(summary: Summary) -> list[str]:
    return [str(getattr(summary, name.replace(" ", "_"))) for name in OUTCOME_HEADING]


def _outcomes(title: str, by_name: Mapping[str, Summary]) -> Table:
    return Table(
        title, ("", *OUTCOME_HEADING), [[n, *outcome_cells(s)] for n, s in by_name.items()]
    )


def _cache(label: str, by_name: Mapping[str, Summary]) -> list[Table]:
    if not any(s.cached_tokens for s in by_name.values()):
        return []
    rows = [
        [
            name,
            *(f"{count:,}" for count in (s.prompt_tokens, s.prompt_tokens - s.cached_tokens)),
            formatting.percent(s.cached_tokens / s.prompt_tokens if s.prompt_tokens else None),
        ]
        for name, s in by_name.items()
    ]
    return [Table(f"Prompt tokens  {label}", ("", "sent", "read", "cached"), rows)]


def summary_tables(label: str, by_name: Mapping[str, Summary]) -> list[Table]:
    latency = []
    parts = []
    for name, s in by_name.items():
        counts = (
            format_figure(s.tokens_per_s),
            str(s.starved),
            str(s.pauses),
            format_figure(s.stall.max),
        )
        latency.append([name, *map(format_figure, astuple(s.latency)), *counts])
        spreads = (s.wait, s.service, s.ttft, s.wait_to_service)
        parts.append(
            [name, *(format_figure(value) for one in spreads for value in (one.mean, one.p95))]
        )
    return [
        _outcomes(f"Outcomes  {label}", by_name),
        Table(
            f"Latency of completed requests, in seconds  {label}",
            ("", "mean", "p50", "p95", "p99", "max", "tok/s", "starved", "pauses", "stall"),
            latency,
            "Stall: the longest that a begun answer stood still.",
        ),
        Table(
            f"Where the time went, as mean and p95  {label}",
            ("", "wait", "p95", "service", "p95", "first token", "p95", "wait/service", "p95"),
            parts,
        ),
        *_cache(label, by_name),
    ]


def _groups(kind: str, groups: Mapping[str, GroupSummary]) -> list[Table]:
    """Of many, only those with the most requests."""
    title = f"by {kind}" + f", the {_LISTED} busiest of {len(groups):,}" * (len(groups) > _LISTED)
    groups = dict(
        sorted(sorted(groups.items(), key=lambda p: -p[1].offered)[:_LISTED], key=lambda p: p[0])
    )
    rows = [
        [
            name,
            *map(format_figure, (g.service.mean, g.service.p50, g.service.p95, g.service_scv)),
            *map(format_figure, (g.wait.mean, g.wait.p95)),
            *map(formatting.percent, (g.prefix_reuse, g.objectives_met)),
        ]
        for name, g in groups.items()
    ]
    heading = ("", "service", "p50", "p95", "SCV", "wait", "p95", "reused", "on time")
    note = "SCV: variance over squared mean. Reused: of prompt tokens. On time: first tokens."
    return [
        _outcomes(f"Outcomes {title}", groups),
        Table(f"Seconds {title}", heading, rows, note),
    ]


def headline_lines(report: Report) -> list[str]:
    model = report.model
    found = report.diagnosis
    made = f"{report.injected} injected, {report.forced} of forced length"
    served = f"{len(report.models)} models" if len(report.models) > 1 else model.name
    runs = f"{report.runs} runs, the last of them" if report.runs > 1 else "run"
    # A policy that takes over inherits the queue of the one before.
    inherited = f", and {report.carried_over} requests count under one that inherited them"
    apart = (
        f"The policies served different traffic{inherited * bool(report.carried_over)}. "
        "`iq-console compare` runs each on the same."
    )
    slots = f"up to {report.slots}" if report.auto_slots else report.slots
    return [
        (
            f"{report.source.upper()} {runs} {report.run}: {served} on {model.device}, "
            f"{slots} slots"
            + f" on each of {len(report.replicas)} replicas"
            * (len(report.replicas) > 1)
        ),
        f"{report.total.offered} requests ({made})"
        + f", {report.model_loads} loads of models" * (report.model_loads > report.runs)
        + f". The recordings have data from {report.data_since}",
        f"Diagnosis: {found.name}: {found.evidence}. {found.advice}".strip(),
        *[apart] * (sum(summary.offered > 0 for summary in report.policies.values()) > 1),
    ]


def build_tables(report: Report) -> list[Table]:
    queueing = report.queueing
    kv = report.kv
    total = report.total
    checks = [
        ["arrivals a second", format_figure(queueing.arrivals_per_s)],
        ["utilisation (a step was running)", formatting.percent(queueing.utilisation)],
        ["slots in use", formatting.percent(queueing.slot_utilisation)],
        ["in the system, by Little's law", format_figure(queueing.in_system_by_little)],
        ["in the system, as sampled", format_figure(queueing.in_system_sampled)],
        ["mean wait, measured (s)", format_figure(total.wait.mean)],
        [
            "mean wait, M/G/1 (s)",
            "no steady state"
            if queueing.mg1_wait_s is None
            else format_figure(queueing.mg1_wait_s),
        ],
        ["start ranges that held", formatting.percent(total.start_range_held)],
        ["cost of pauses (s)", format_figure(total.pause_cost_s)],
    ]
    memory = [
        [
            name,
            f"{h.mean_tokens:.0f}",
            str(h.peak_tokens),
            formatting.byte_size(h.mean_bytes),
            formatting.byte_size(h.peak_bytes),
        ]
        for name, h in (
            ("running", kv.running),
            ("paused (host)", kv.paused),
            ("idle cached", kv.idle),
        )
    ]
    return [
        *summary_tables(report.source.upper(), {**report.policies, "total": total}),
        *_groups("class", report.classes),
        *_groups("tenant", report.tenants),
        *(_groups("model", report.models) if len(report.models) > 1 else ()),
        *(_groups("replica", report.replicas) if len(report.replicas) > 1 else ()),
        Table("Queueing", ("", "value"), checks, BATCHING_NOTE),
        Table(
            f"KV held while busy, of a pool of {kv.pool_tokens} tokens",
            ("", "mean tokens", "peak", "mean bytes", "peak"),
            memory,
            f"The oldest reservation reached {formatting.seconds(kv.oldest_reservation_s)}.",
        ),
    ]
