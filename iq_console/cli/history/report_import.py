"""The commands that read finished runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import recordings
from iq_console.cli import shared_options as opt
from iq_console.cli.history.usage import Since, Until, open_archive, parse_period
from iq_console.cli.output import print_json, print_line, print_message, print_table
from scheduler.errors import InferQueueError
from scheduler.telemetry.stats.request_summary import MAX_EXACT_REQUESTS, STARVATION_FACTOR

if TYPE_CHECKING:
    from scheduler.telemetry.recordings.run_archive import Period, ReportInput


@contextmanager
def _facts(
    recording: Path | None, db: str | None, run: str | None, period: "Period | None"
) -> Iterator[tuple[Iterator["ReportInput"], float]]:
    """Gives the facts, and the time from which they are complete.

    With a period they are streamed, and otherwise one run is read whole.
    """
    from scheduler.telemetry.recordings.run_archive import BULK_EVENT_TYPES, report_inputs
    from workloads.analysis.recorded_run import RecordedRun

    in_files = recording is not None and (not db or recording.exists())
    if period is not None:
        path = recordings.find(recording) if recording else None
        with open_archive(path, None if in_files else db) as archive:
            yield (
                report_inputs(archive.runs(period, BULK_EVENT_TYPES), period),
                archive.data_since(period),
            )
        return
    if recording is not None and in_files:
        whole = RecordedRun.read(recordings.find(recording), print_message)
    else:
        from scheduler.telemetry.postgres.connection import connect
        from scheduler.telemetry.postgres.run_reader import PostgresArchive

        with connect(db or "") as connection:
            whole = RecordedRun.from_events(
                PostgresArchive(connection).run_events(
                    run or (str(recording) if recording else None)
                )
            )
    yield whole.facts(), whole.begins_at


def report(
    recording: Annotated[
        Path | None,
        Argument(help="A recording or a state directory; with --db, a run's id. [XDG state]"),
    ] = None,
    since: Since = None,
    until: Until = None,
    state_dir: opt.StateDir = None,
    db: opt.Db = None,
    run: Annotated[str | None, Option(help="The run in the database. [the latest]")] = None,
    json: opt.AsJson = False,
    csv: Annotated[Path | None, Option(help="Also write a row for each request here.")] = None,
    html: Annotated[Path | None, Option(help="Also write a self-contained page here.")] = None,
    starved_after: opt.StarvedAfter = STARVATION_FACTOR,
) -> None:
    """Summarise a run, or all the runs of a period, and say what limited them."""
    from iq_console.reports import csv_export
    from iq_console.reports.report_tables import build_tables, headline_lines
    from scheduler.telemetry.recordings.sequential_reader import iso_time
    from workloads.analysis.run_report import ReportBuilder

    recording = recording or state_dir
    for target in filter(None, (csv, html)):
        if recording and target.exists() and recording.exists() and target.samefile(recording):
            raise InferQueueError(f"{target} is the recording itself. Choose another name.")
    many = since or until or (recording.is_dir() if recording else not db)
    if many and run:
        fix = "Leave out --since and --until." if since or until else "Give its recording's path."
        raise InferQueueError(f"--run names one run in a database. {fix}")
    period = parse_period(since, until) if many else None
    digest = ReportBuilder(MAX_EXACT_REQUESTS) if many else ReportBuilder()
    curves = csv_export.Curves()
    with _facts(recording, db, run, period) as (facts, data_since):
        facts = csv_export.writing_csv(facts, csv) if csv else facts
        for fact in curves.following(facts) if html else facts:
            digest.add(fact)
    if not digest.runs:
        raise InferQueueError(
            f"Nothing ran in that period, by the recordings, which have data from "
            f"{iso_time(data_since)}. Widen it, by {'--since' if since else '--until'}. "
            "`iq-console usage` has the totals of recordings that have expired."
        )
    found = digest.build(data_since, starved_after)
    if period and since and data_since > period.since:
        print_message(f"The recordings are complete only from {found.data_since}.")
    if html:
        csv_export.write_html(found, digest, curves, html)
    if json:
        print_json(found)
        return
    for line in headline_lines(found):
        print_line(line, "bold")
    for section in build_tables(found):
        print_table(*section[:3])
        if section.note:
            print_line(section.note, "dim")


def import_recordings(
    paths: Annotated[list[Path], Argument(metavar="RECORDING...")],
    db: opt.Db = None,
    json: opt.AsJson = False,
) -> None:
    """Copy recordings into PostgreSQL. Importing one twice adds nothing."""
    from itertools import chain

    from scheduler.core.events import RunStarted
    from scheduler.telemetry.postgres.connection import connect, migrate
    from scheduler.telemetry.postgres.run_writer import RunWriter
    from scheduler.telemetry.recordings.sequential_reader import read_recording

    if not db:
        raise InferQueueError("Name the database with --db URL.")
    added: dict[str, int] = {}
    with connect(db) as connection:
        migrate(connection)
        for path in paths:
            events = read_recording(recordings.find(path), print_message)
            header = next(events)
            assert isinstance(header, RunStarted)
            new = RunWriter(connection, header).write(chain([header], events))
            added[header.run] = added.get(header.run, 0) + new
            if not json:
                print_line(f"{path}: run {header.run}, {new} new events")
    if json:
        print_json({"new_events": added})
