"""Keeps the usage totals in an SQLite file in the state directory.

Each transaction adds a stretch of one run's events to the totals, and notes the `seq` of the last
of them. So an event counts once, whether it comes from the server or later from its recording.
"""

from __future__ import annotations

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.run_archive import BULK_EVENT_TYPES, FolderArchive, Period
from scheduler.telemetry.usage.totals import COUNTER_NAMES, UsageAccumulator, UsageCounts, UsageKey

FORMAT = 1
USAGE_FILE_NAME = "usage.sqlite3"
_SCHEMA = f"""
BEGIN;
CREATE TABLE runs (
    run TEXT PRIMARY KEY,
    source TEXT NOT NULL,
    counted_from REAL NOT NULL, -- Unix time
    counted_until REAL NOT NULL,
    counted_seq INTEGER NOT NULL -- the last event that the totals hold
) WITHOUT ROWID;
CREATE TABLE usage (
    quarter INTEGER NOT NULL, -- the Unix time at which the quarter hour of the arrivals began
    tenant TEXT NOT NULL,
    person TEXT NOT NULL,
    model TEXT NOT NULL,
    source TEXT NOT NULL,
    completed INTEGER NOT NULL,
    rejected INTEGER NOT NULL,
    cancelled INTEGER NOT NULL,
    timed_out INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    unfinished INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL, -- these are among the prompt's
    output_tokens INTEGER NOT NULL,
    service_s REAL NOT NULL,
    wait_s REAL NOT NULL, -- the sum, over the completed
    max_wait_s REAL NOT NULL,
    waits TEXT NOT NULL, -- JSON: seconds, to two digits, and how many waited that long
    refusals TEXT NOT NULL, -- JSON: each reason, and how many were rejected for it
    PRIMARY KEY (quarter, tenant, person, model, source)
) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_KEY_WIDTH = len(UsageKey._fields)
_IRRELEVANT = (BULK_EVENT_TYPES - {"progress"}) | {"sample"}


class NewerUsageError(InferQueueError):
    """A server that went on without its record would lose usage, so this stops it."""


class CountedRun(NamedTuple):
    run: str
    source: ev.Source
    counted_from: float
    counted_until: float
    counted_seq: int


class UsageStore:
    """Its methods raise `sqlite3.Error` if the file cannot be read or written."""

    def __init__(self, path: Path, writing: bool) -> None:
        self.path = path
        if writing:
            path.touch(0o600)  # It holds people's names.
        uri = f"{path.absolute().as_uri()}?mode={'rw' if writing else 'ro'}"
        self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(writing)
        except BaseException:
            self._db.close()
            raise

    def _prepare(self, writing: bool) -> None:
        if not writing:
            self._db.execute("BEGIN")  # A reader sees one moment, however the server goes on.
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise NewerUsageError(
                f"{self.path} has usage format {version}, and this InferQueue reads up to "
                f"{FORMAT}. Upgrade to open it."
            )
        if writing:
            (verdict,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict)
            # A commit then survives SIGKILL without an fsync, and readers never block it.
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        if not version:
            if not writing:  # The server has only just made the file.
                self._db.close()
                self._db = sqlite3.connect(":memory:")
            self._db.executescript(_SCHEMA)

    def runs(self) -> dict[str, CountedRun]:
        return {row[0]: CountedRun(*row) for row in self._db.execute("SELECT * FROM runs")}

    def periods(self) -> dict[str, Period]:
        return {name: Period(r.counted_from, r.counted_until) for name, r in self.runs().items()}

    def rows(self, period: Period) -> Iterator[tuple[UsageKey, UsageCounts]]:
        """The totals of the quarter hours that begin within the period."""
        query = "SELECT * FROM usage WHERE quarter >= ? AND quarter < ?"
        for row in self._db.execute(query, period):
            yield UsageKey(*row[:_KEY_WIDTH]), _counts_of(row)

    def add(self, fold: UsageAccumulator, counted_from: float) -> None:
        """If this fails, the fold keeps its changes for the next try."""
        changes = fold.changes()
        header = fold.header
        db = self._db
        with db:
            db.execute("BEGIN IMMEDIATE")
            for key, change in changes.items():
                stored = db.execute(
                    "SELECT * FROM usage "
                    "WHERE (quarter, tenant, person, model, source) = (?, ?, ?, ?, ?)",
                    key,
                ).fetchone()
                counts = _counts_of(stored) if stored else UsageCounts()
                counts.add(change)
                row = _row_of(key, counts)
                db.execute(f"REPLACE INTO usage VALUES ({', '.join('?' * len(row))})", row)
            db.execute(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?) ON CONFLICT (run) DO UPDATE "
                "SET counted_until = max(counted_until, excluded.counted_until), "
                "counted_seq = excluded.counted_seq",
                (header.run, header.source, counted_from, fold.counted_until, fold.seq),
            )
        changes.clear()

    def restore_deleted_file(self) -> UsageStore:
        """Copy a file that was removed back to its path. This connection can still read it."""
        draft = self.path.with_name(f".{USAGE_FILE_NAME}.part")
        draft.touch(0o600)
        with closing(sqlite3.connect(draft)) as copy:
            self._db.backup(copy)
        self._db.close()
        for suffix in ("-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)
        draft.replace(self.path)
        return UsageStore(self.path, writing=True)

    def close(self) -> None:
        # Without a write-ahead log the file stands alone, and opens on a read-only disk too.
        with closing(self._db), suppress(sqlite3.Error):
            self._db.execute("PRAGMA journal_mode = DELETE")


def _counts_of(row: tuple[Any, ...]) -> UsageCounts:
    *totals, service_s, wait_s, max_wait_s, waits, refusals = row[_KEY_WIDTH:]
    return UsageCounts(
        Counter(dict(zip(COUNTER_NAMES, totals, strict=True))),
        service_s,
        wait_s,
        max_wait_s,
        Counter({float(seconds): count for seconds, count in json.loads(waits).items()}),
        Counter(json.loads(refusals)),
    )


def _row_of(key: UsageKey, counts: UsageCounts) -> tuple[object, ...]:
    return (
        *key,
        *(counts.totals[name] for name in COUNTER_NAMES),
        *(counts.service_s, counts.wait_s, counts.max_wait_s),
        *(json.dumps(tally, separators=(",", ":")) for tally in (counts.waits, counts.refusals)),
    )


@contextmanager
def open_usage_for_reading(state_dir: Path) -> Iterator[UsageStore | None]:
    """Gives None if the directory has no usage record."""
    path = state_dir / USAGE_FILE_NAME
    if not path.is_file():
        yield None
        return
    try:
        with closing(UsageStore(path, writing=False)) as store:
            yield store
    except sqlite3.Error as error:
        raise InferQueueError(
            f"Cannot read {path}: {error}. Check its permissions, or restore it from a backup. "
            "Without one, the next start counts the recordings that remain."
        ) from None


def uncounted_usage(
    folder: FolderArchive, counted: Mapping[str, CountedRun], period: Period
) -> Iterator[tuple[UsageAccumulator, float]]:
    """A fold of what the recordings hold beyond the totals for each run, and when it begins."""
    for span in folder.spans(period):
        known = counted.get(span.header.run)
        if known and known.counted_seq >= span.last_seq:
            continue
        fold = UsageAccumulator(span.header, known.counted_seq if known else 0)
        since = max(period.since, known.counted_until) if known else period.since
        for event in folder.events(span.header.run, since, _IRRELEVANT):
            fold.apply(event)
        fold.seq = max(fold.seq, span.last_seq)
        yield fold, span.begins_at
