"""The commands that read finished runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import recordings
from iq_console.cli import options as opt
from iq_console.cli.output import print_json, show, table, tell
from scheduler.errors import InferQueueError
from scheduler.telemetry.summary import STARVED_AFTER

if TYPE_CHECKING:
    from workloads.analysis.run import Run


def _read(recording: Path | None, db: str | None, run: str | None) -> "Run":
    from workloads.analysis.run import Run

    if recording is not None and (not db or recording.exists()):
        return Run.read(recordings.find(recording), tell)
    if not db:
        raise InferQueueError("Name a recording, or a database with --db URL.")
    from scheduler.telemetry.postgres.connection import connect
    from scheduler.telemetry.postgres.store import read_run

    with connect(db) as connection:
        return Run.of(read_run(connection, run or (str(recording) if recording else None)))


def report(
    recording: Annotated[Path | None, Argument(help="A recording; with --db, a run's id.")] = None,
    db: opt.Db = None,
    run: Annotated[str | None, Option(help="The run in the database. [the latest]")] = None,
    json: opt.AsJson = False,
    csv: Annotated[Path | None, Option(help="Also write a row for each request here.")] = None,
    html: Annotated[Path | None, Option(help="Also write a self-contained page here.")] = None,
    starved_after: opt.StarvedAfter = STARVED_AFTER,
) -> None:
    """Summarise a run, and say what limited it."""
    from iq_console.reports import exports
    from iq_console.reports.sections import headline, sections
    from workloads.analysis.report import report as make_report

    for target in filter(None, (csv, html)):
        if recording and target.exists() and recording.exists() and target.samefile(recording):
            raise InferQueueError(f"{target} is the recording itself. Choose another name.")
    whole = _read(recording, db, run)
    found = make_report(whole, starved_after)
    if csv:
        exports.write_csv(whole, csv)
    if html:
        exports.write_html(whole, found, html)
    if json:
        print_json(found)
        return
    for line in headline(found):
        show(line, "bold")
    for section in sections(found):
        table(*section[:3])
        if section.note:
            show(section.note, "dim")


def import_recordings(
    paths: Annotated[list[Path], Argument(metavar="RECORDING...")],
    db: opt.Db = None,
    json: opt.AsJson = False,
) -> None:
    """Copy recordings into PostgreSQL. Importing one twice adds nothing."""
    from itertools import chain

    from scheduler.core.events import RunStarted
    from scheduler.telemetry.postgres.connection import connect, migrate
    from scheduler.telemetry.postgres.store import RunWriter
    from scheduler.telemetry.recording import read_recording

    if not db:
        raise InferQueueError("Name the database with --db URL.")
    added: dict[str, int] = {}
    with connect(db) as connection:
        migrate(connection)
        for path in paths:
            events = read_recording(recordings.find(path), tell)
            header = next(events)
            assert isinstance(header, RunStarted)
            new = RunWriter(connection, header).write(chain([header], events))
            added[header.run] = added.get(header.run, 0) + new
            if not json:
                show(f"{path}: run {header.run}, {new} new events")
    if json:
        print_json({"new_events": added})
