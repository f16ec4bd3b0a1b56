"""`iq-console usage` totals the requests and tokens of each tenant and model over a period."""

import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from iq_console.cli import shared_options as opt
from iq_console.cli.history.period_and_source_options import (
    Since,
    Until,
    open_archive,
    parse_period,
    should_read_files,
)
from iq_console.cli.output import print_json, print_line, print_message, print_table
from iq_console.reports import formatting
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from scheduler.telemetry.recordings.search_past_runs import Period
    from workloads.analysis.usage_by_tenant import UsageReport, UsageTotals

_MAX_TENANTS_LISTED = 40


def usage(
    since: Since = None,
    until: Until = None,
    state_dir: opt.StateDir = None,
    db: opt.Db = None,
    json: opt.AsJson = False,
    csv: Annotated[
        Path | None,
        Option(help="Also write a CSV row for each tenant to this file. With -, print only that."),
    ] = None,
) -> None:
    """Total each tenant's requests, tokens and waits over a period."""
    from iq_console.reports.csv_export import write_usage_csv

    csv_on_stdout = str(csv) == "-"
    if json and csv_on_stdout:
        raise InferQueueError(
            "--json and --csv - both print to standard output. Give --csv a file."
        )
    period = parse_period(since, until)
    report = _read_usage(state_dir, db, period)
    data_since = datetime.fromisoformat(report.data_since).timestamp()
    if period.since < data_since and (since or period.until <= data_since):
        print_message(f"There is data only from {report.data_since}.")
    if csv is not None:
        write_usage_csv(report, sys.stdout if csv_on_stdout else csv)
    if json:
        print_json(report)
    elif not csv_on_stdout:
        data_starts_within = period.since < data_since < period.until
        _print_usage(report, report.data_since if data_starts_within else since, until)


def _read_usage(state_dir: Path | None, db: str | None, period: "Period") -> "UsageReport":
    """Totals the usage of a period, from the state directory's SQLite totals if it has any.

    Those totals outlive the recordings. Without them, the recordings' or PostgreSQL's events are
    summed.
    """
    from scheduler.telemetry.recordings.search_past_runs import FolderArchive
    from scheduler.telemetry.recordings.sequential_reader import iso_time
    from scheduler.telemetry.usage.sqlite_store import open_usage_for_reading
    from workloads.analysis.usage_by_tenant import (
        usage_from_events,
        usage_from_record,
        widen_to_quarter_hours,
    )

    if should_read_files(state_dir, db):
        path = opt.resolve_state_dir(state_dir)
        with open_usage_for_reading(path) as store:
            run_periods = store.periods() if store else None
            if store and run_periods:
                recordings = FolderArchive(path / "recordings", print_message, run_periods)
                widened = widen_to_quarter_hours(period, recordings)
                for flag, asked, taken in zip(("--since", "--until"), period, widened, strict=True):
                    if taken != asked:
                        print_message(
                            f"{flag} is taken as {iso_time(taken)}: where recordings have "
                            "expired, usage is kept by the quarter hour."
                        )
                return usage_from_record(store, recordings, widened)
    with open_archive(state_dir, db) as archive:
        return usage_from_events(archive, period)


def _print_usage(report: "UsageReport", since: str | None, until: str | None) -> None:
    scope = []
    if since:
        scope.append(f"since {since}")
    if until:
        scope.append(f"until {until}")
    scope.append("in 1 run" if report.runs == 1 else f"in {report.runs} runs")
    label = f"  {report.source.upper()}" if report.runs else ""
    tenants = list(report.tenants.items())[:_MAX_TENANTS_LISTED]
    _print_totals(f"Usage {', '.join(scope)}{label}", [*tenants, ("total", report.total)])
    if len(report.models) > 1:
        _print_totals(f"By model{label}", report.models.items())
    print_line("Lost: timed out, cancelled or failed. Prompt and output: tokens.", "dim")
    print_line("Service: time in a slot. Wait: the mean queue wait of completed requests.", "dim")
    unlisted = len(report.tenants) - len(tenants)
    if unlisted:
        print_line(f"{unlisted:,} more tenants used less. --csv and --json have them all.", "dim")


def _print_totals(title: str, totals_by_name: Iterable[tuple[str, "UsageTotals"]]) -> None:
    counts = ("requests", "rejected", "lost", "prompt", "cached", "output")
    rows = [
        [
            name,
            f"{totals.requests:,}",
            f"{totals.rejected:,}",
            f"{totals.timed_out + totals.cancelled + totals.failed:,}",
            f"{totals.prompt_tokens:,}",
            formatting.percent_of(totals.cached_tokens, totals.prompt_tokens),
            f"{totals.output_tokens:,}",
            formatting.seconds(totals.service_s),
            formatting.seconds(totals.wait.mean),
            formatting.seconds(totals.wait.p95),
        ]
        for name, totals in totals_by_name
    ]
    print_table(title, ("", *counts, "service", "wait", "p95"), rows)
