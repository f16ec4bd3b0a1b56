"""The commands that ask about the past, over all runs."""

import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_json, print_line, print_message, print_table
from iq_console.reports import formatting
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from scheduler.telemetry.recordings.run_archive import Period, RunArchive
    from workloads.analysis.usage_totals import UsageReport, UsageTotals

Since = Annotated[
    str | None, Option(metavar="WHEN", help="As 90m, 12h, 1d, 2w, or a local date and time.")
]
Until = Annotated[str | None, Option(metavar="WHEN", help="As for --since. [now]")]
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_LISTED_TENANTS = 40


def parse_period(since: str | None, until: str | None) -> "Period":
    from scheduler.telemetry.recordings.run_archive import Period

    def moment(flag: str, text: str) -> float:
        if ago := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower()):
            return time.time() - float(ago[1]) * _UNITS_S[ago[2]]
        try:
            return datetime.fromisoformat(text.strip()).timestamp()
        except (ValueError, OverflowError):
            raise InferQueueError(
                f"--{flag} is {text[:60]!r}. Write how long ago, as 90m, 12h, 1d or 2w, or a time "
                "like '2026-01-31 15:00'."
            ) from None

    given = {"since": since, "until": until}
    period = Period(**{flag: moment(flag, t) for flag, t in given.items() if t is not None})
    if period.since >= period.until:
        raise InferQueueError("--since must be earlier than --until.")
    return period


def _is_in_files(path: Path | None, db: str | None) -> bool:
    """A path beats a database that only the environment names."""
    return not db or (path is not None and db == os.environ.get("INFERQUEUE_DB"))


@contextmanager
def open_archive(path: Path | None, db: str | None) -> Iterator["RunArchive"]:
    from scheduler.telemetry.recordings.run_archive import FolderArchive
    from scheduler.telemetry.usage.sqlite_store import open_usage_for_reading

    if not db or _is_in_files(path, db):
        path = opt.resolve_state_dir(path)
        ran = None
        # The usage record only adds what is known of deleted recordings.
        with suppress(InferQueueError), open_usage_for_reading(path) as store:
            ran = store.periods() if store else None
        if (folder := FolderArchive(path, print_message, ran)).is_empty:
            raise InferQueueError(
                f"{path} holds no recordings. Give the --state-dir that the server had."
            )
        yield folder
        return
    from scheduler.telemetry.postgres.connection import connect
    from scheduler.telemetry.postgres.run_reader import PostgresArchive

    with connect(db) as connection:
        yield PostgresArchive(connection)


def explain(
    id: Annotated[str, Argument(help="Any id that its client was given, or '#12'.")],
    state_dir: opt.StateDir = None,
    db: opt.Db = None,
    run: Annotated[str | None, Option(help="For '#12'. [the latest run that has one]")] = None,
    json: opt.AsJson = False,
) -> None:
    """Tell one request's story: who it waited for and why, its pauses, and its cache."""
    from iq_console.reports.explain_text import explanation_paragraphs
    from scheduler.telemetry.recordings.run_archive import Period
    from scheduler.telemetry.recordings.sequential_reader import iso_time
    from workloads.analysis.explain_request import explain_request, parse_request_id

    query = parse_request_id(id, run)
    with open_archive(state_dir, db) as archive:
        events = archive.events_around(query)
        story = explain_request(events, query) if events else None
        if story is None:
            flags = "--run, and --state-dir or --db" if run else "--state-dir or --db"
            raise InferQueueError(
                f"No request {id[:80]} is on record, which has data from "
                f"{iso_time(archive.data_since(Period()))}. Check {flags}; recordings are "
                "deleted after --keep-days."
            )
    if json:
        print_json(story)
        return
    names = dict.fromkeys((story.id, *[f"#{story.number}"] * (story.number is not None)))
    print_line(f"{' '.join(names)}, of {story.source.upper()} run {story.run}", "bold")
    for paragraph in explanation_paragraphs(story):
        print_line()
        for line in textwrap.wrap(paragraph, min(100, shutil.get_terminal_size().columns)):
            print_line(line)


def _usage_of(state_dir: Path | None, db: str | None, period: "Period") -> "UsageReport":
    from scheduler.telemetry.recordings.run_archive import FolderArchive
    from scheduler.telemetry.recordings.sequential_reader import iso_time
    from scheduler.telemetry.usage.sqlite_store import open_usage_for_reading
    from workloads.analysis.usage_totals import (
        usage_from_events,
        usage_from_record,
        widen_to_quarter_hours,
    )

    if _is_in_files(state_dir, db):
        path = opt.resolve_state_dir(state_dir)
        with open_usage_for_reading(path) as store:
            if store and (ran := store.periods()):
                folder = FolderArchive(path / "recordings", print_message, ran)
                rounded = widen_to_quarter_hours(period, folder)
                for flag, asked, taken in zip(period._fields, period, rounded, strict=True):
                    if taken != asked:
                        print_message(
                            f"--{flag} is taken as {iso_time(taken)}: where recordings have "
                            "expired, usage is kept by the quarter hour."
                        )
                return usage_from_record(store, folder, rounded)
    with open_archive(state_dir, db) as archive:
        return usage_from_events(archive, period)


def _usage_table(title: str, uses: Iterable[tuple[str, "UsageTotals"]]) -> None:
    print_table(
        title,
        ("", "requests", "refused", "lost", "prompt", "cached", "output", "service", "wait", "p95"),
        (
            [
                name,
                *(f"{count:,}" for count in (use.requests, use.rejected)),
                f"{use.timed_out + use.cancelled + use.failed:,}",
                f"{use.prompt_tokens:,}",
                formatting.percent(
                    use.cached_tokens / use.prompt_tokens if use.prompt_tokens else None
                ),
                f"{use.output_tokens:,}",
                *map(formatting.seconds, (use.service_s, use.wait.mean, use.wait.p95)),
            ]
            for name, use in uses
        ),
    )


def usage(
    since: Since = None,
    until: Until = None,
    state_dir: opt.StateDir = None,
    db: opt.Db = None,
    json: opt.AsJson = False,
    csv: Annotated[
        Path | None, Option(help="Also write a row for each tenant here; - prints only that.")
    ] = None,
) -> None:
    """Total each tenant's requests, tokens, waits and refusals, over all runs."""
    from iq_console.reports.csv_export import write_usage

    if json and str(csv) == "-":
        raise InferQueueError(
            "--json and --csv - both print to standard output. Give --csv a file."
        )
    period = parse_period(since, until)
    found = _usage_of(state_dir, db, period)
    data_since = datetime.fromisoformat(found.data_since).timestamp()
    if period.since < data_since and (since or period.until <= data_since):
        print_message(f"There is data only from {found.data_since}.")
    if csv is not None:
        write_usage(found, sys.stdout if str(csv) == "-" else csv)
    if json:
        print_json(found)
    if json or str(csv) == "-":
        return
    if period.since < data_since < period.until:
        since = found.data_since
    title = "Use " + ", ".join(
        f"{word} {when}" for word, when in (("since", since), ("until", until)) if when
    )
    title += ", in 1 run" if found.runs == 1 else f", in {found.runs} runs"
    label = f"  {found.source.upper()}" if found.runs else ""
    listed = list(found.tenants.items())[:_LISTED_TENANTS]
    _usage_table(title + label, [*listed, ("total", found.total)])
    if len(found.models) > 1:
        _usage_table(f"By model{label}", found.models.items())
    print_line("Lost: timed out, cancelled or failed. Prompt and output: tokens.", "dim")
    print_line("Service: time in a slot. Wait: the mean, of those that completed.", "dim")
    if (more := len(found.tenants) - _LISTED_TENANTS) > 0:
        print_line(f"{more:,} more tenants used less. --csv and --json have them all.", "dim")
