"""`iq-console usage` totals the requests and tokens of a period, by month, tenant and model."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC, date, datetime
from itertools import groupby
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
    from workloads.analysis.usage_by_tenant import MonthTotals, UsageReport, UsageSums, UsageTotals

_MAX_TENANTS_LISTED = 40
_UNKNOWN_MODEL = "(not read)"


def usage(
    since: Since = None,
    until: Until = None,
    month: Annotated[
        str | None,
        Option(
            metavar="YYYY-MM", help="Cover this calendar month, in place of --since and --until."
        ),
    ] = None,
    state_dir: opt.StateDir = None,
    db: opt.Db = None,
    json: opt.AsJson = False,
    csv: Annotated[
        Path | None,
        Option(
            help="Also write a CSV row for each month, tenant and model to this file. "
            "With -, print only that."
        ),
    ] = None,
    earlier_db: str | None = None,  # This is no flag: `--config` sets it.
) -> None:
    """Total who used how much over a period, by month and model."""
    from iq_console.reports.csv_export import write_usage_csv
    from workloads.analysis.usage_by_tenant import build_report

    csv_on_stdout = str(csv) == "-"
    if json and csv_on_stdout:
        raise InferQueueError(
            "--json and --csv - both print to standard output. Give --csv a file."
        )
    if month is not None:
        if since is not None or until is not None:
            raise InferQueueError("--month sets the whole period. Leave out --since and --until.")
        since, until = _month_dates(month)
    period = parse_period(since, until)
    sums = _read_usage(state_dir, db, period)
    if earlier_db and period.since < sums.data_since:
        _add_earlier_usage(sums, earlier_db)
    report = build_report(sums)
    data_since = datetime.fromisoformat(report.data_since).timestamp()
    if period.since < data_since and (since or period.until <= data_since):
        print_message(f"There is data only from {report.data_since}.")
    if csv is not None:
        write_usage_csv(report, sys.stdout if csv_on_stdout else csv)
    if json:
        print_json(report)
    elif not csv_on_stdout:
        data_starts_within = period.since < data_since < period.until
        _print_months(report)
        _print_usage(report, report.data_since if data_starts_within else since, until)


def _month_dates(month: str) -> tuple[str, str]:
    """Returns the first day of a month such as "2026-10", and the first day of the next."""
    from workloads.analysis.usage_by_tenant import month_period

    try:
        since, until = month_period(datetime.strptime(month.strip(), "%Y-%m").date())
        return str(date.fromtimestamp(since)), str(date.fromtimestamp(until))
    except (ValueError, OverflowError):
        raise InferQueueError(f"--month is {month[:60]!r}. Write it like 2026-10.") from None


def _read_usage(state_dir: Path | None, db: str | None, period: "Period") -> "UsageSums":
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


def _add_earlier_usage(sums: "UsageSums", db: str) -> None:
    """Adds the usage that only the server's database has, or warns that it cannot be reached."""
    from scheduler.telemetry.recordings.sequential_reader import iso_time

    begins = iso_time(sums.data_since)
    with ExitStack() as stack:
        try:
            database = stack.enter_context(open_archive(None, db))
        except InferQueueError as error:
            print_message(f"Any use before {begins} is left out. {error}")
            return
        if database.data_since(sums.period) < sums.data_since:
            print_message(f"Reading the use before {begins} from the database.")
            sums.add_earlier(database)


def _print_months(report: "UsageReport") -> None:
    """Prints a table for each month, with a row for each tenant and each model that it used."""
    listed = set(list(report.tenants)[:_MAX_TENANTS_LISTED])
    heading = ("", "model", "requests", "rejected", "prompt", "output", "tokens", "service")
    for name, month in report.months.items():
        title = f"{name}, partial: {_covered_part(month)}" if month.partial else name
        if not month.requests and not month.unfinished:
            print_line()
            print_line(f"{title}: no use", "bold")
            continue
        rows = []
        shown = (row for row in report.rows if row.month == name and row.tenant in listed)
        for tenant, group in groupby(shown, lambda row: row.tenant):
            models = list(group)
            rows += [[tenant, row.model or _UNKNOWN_MODEL, *_month_cells(row)] for row in models]
            if len(models) > 1:
                rows.append([tenant, "(all)", *_month_cells(*models)])
        rows.append(["total", "", *_month_cells(month)])
        print_table(f"{title}  {report.source.upper()}", heading, rows)


def _covered_part(month: "MonthTotals") -> str:
    since, until = (datetime.fromisoformat(edge) for edge in (month.since, month.until))
    end = "now" if until > datetime.now(UTC) else f"{until:%Y-%m-%d %H:%M}"
    return f"{since:%Y-%m-%d %H:%M} to {end}"


def _month_cells(*parts: "UsageTotals") -> list[str]:
    """Returns the cells of a row that sums `parts`."""
    requests = sum(part.requests for part in parts)
    rejected = sum(part.rejected for part in parts)
    prompt = sum(part.prompt_tokens for part in parts)
    output = sum(part.output_tokens for part in parts)
    service = formatting.seconds(sum(part.service_s for part in parts))
    has_estimates = any(part.estimated_tokens for part in parts)
    tokens = (formatting.about(f"{n:,}", has_estimates) for n in (prompt, output, prompt + output))
    return [f"{requests:,}", f"{rejected:,}", *tokens, service]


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
        _print_totals(
            f"By model{label}",
            [(name or _UNKNOWN_MODEL, one) for name, one in report.models.items()],
        )
    print_line("Lost: timed out, cancelled or failed. Tokens: prompt plus output.", "dim")
    print_line("Service: time in a slot. Wait: the mean queue wait of completed requests.", "dim")
    if note := formatting.estimates_note(
        report.total.estimated_tokens, report.total.cache_estimates
    ):
        print_line(note, "dim")
    if "" in report.models:
        print_line(
            f"{_UNKNOWN_MODEL}: rejected by a key's limit, before the model was read.", "dim"
        )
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
            formatting.about(f"{totals.prompt_tokens:,}", totals.estimated_tokens),
            formatting.about(
                formatting.percent_of(totals.cached_tokens, totals.prompt_tokens),
                totals.cache_estimates,
            ),
            formatting.about(f"{totals.output_tokens:,}", totals.estimated_tokens),
            formatting.seconds(totals.service_s),
            formatting.seconds(totals.wait.mean),
            formatting.seconds(totals.wait.p95),
        ]
        for name, totals in totals_by_name
    ]
    print_table(title, ("", *counts, "service", "wait", "p95"), rows)
