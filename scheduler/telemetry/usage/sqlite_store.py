"""Stores each tenant's request and token totals in an SQLite file in the state directory.

Each transaction adds some of one server run's events to the totals, and stores the sequence number
of the last. So every event is counted once, whether it comes from a live server or from a
recording.
"""

from __future__ import annotations

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.search_past_runs import BULK_EVENT_TYPES, FolderArchive, Period
from scheduler.telemetry.usage.token_meter import DailyTokens
from scheduler.telemetry.usage.totals import (
    COUNTER_NAMES,
    ESTIMATE_NAMES,
    UsageAccumulator,
    UsageCounts,
    UsageKey,
)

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
# This is a table apart, so that a release without it can share the file during a restart.
_ESTIMATES_TABLE = """estimates (
    quarter INTEGER NOT NULL,
    tenant TEXT NOT NULL,
    person TEXT NOT NULL,
    model TEXT NOT NULL,
    source TEXT NOT NULL,
    estimated_tokens INTEGER NOT NULL, -- these are among the prompt and output tokens in `usage`
    cache_estimates INTEGER NOT NULL, -- the requests whose cached tokens are estimates
    PRIMARY KEY (quarter, tenant, person, model, source)
) WITHOUT ROWID"""
_ESTIMATES_QUERY = """
SELECT min(quarter), tenant, person, model, source, sum(estimated_tokens), sum(cache_estimates)
FROM estimates WHERE quarter >= ? AND quarter < ? GROUP BY tenant, person, model, source
"""
_ADD_ESTIMATES = """
INSERT INTO estimates VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (quarter, tenant, person, model, source) DO UPDATE
SET estimated_tokens = estimated_tokens + excluded.estimated_tokens,
    cache_estimates = cache_estimates + excluded.cache_estimates
"""
_KEY_COLUMNS = len(UsageKey._fields)
_TOTALS_QUERY = f"""
SELECT min(quarter), tenant, person, model, source,
    {", ".join(f"sum({name})" for name in (*COUNTER_NAMES, "service_s", "wait_s"))},
    max(max_wait_s), group_concat(trim(waits, '{{}}')), group_concat(trim(refusals, '{{}}'))
FROM usage WHERE quarter >= ? AND quarter < ? GROUP BY tenant, person, model, source
"""
# Counting skips these events. It does need "progress", for the tokens of unfinished requests.
_SKIPPED_EVENT_TYPES = (BULK_EVENT_TYPES - {"progress"}) | {"sample"}


class NewerUsageError(InferQueueError):
    """Raised when a newer release of InferQueue wrote the usage database.

    The server then stops, rather than serve requests whose usage it cannot store.
    """


class CountedRun(NamedTuple):
    """A row of the `runs` table: which of a run's events the usage totals already include.

    A run is one lifetime of the server, from start to stop.
    """

    run: str
    source: ev.Source
    counted_from: float
    counted_until: float
    counted_seq: int


class UsageStore:
    """The open SQLite database of usage totals. Its methods raise `sqlite3.Error` if that fails."""

    def __init__(self, path: Path, writing: bool) -> None:
        self.path = path
        if writing:
            path.touch(0o600)  # The file is private, because it holds people's names.
        uri = f"{path.absolute().as_uri()}?mode={'rw' if writing else 'ro'}"
        self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        try:
            if writing:
                self._prepare_to_write()
            else:
                self._prepare_to_read()
        except BaseException:
            self._db.close()
            raise

    def _prepare_to_write(self) -> None:
        version = self._read_format_version()
        (verdict,) = self._db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)
        # With a write-ahead log, a commit survives SIGKILL without an fsync or a wait for readers.
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        if version == 0:
            self._db.executescript(_SCHEMA)
        self._db.execute(f"CREATE TABLE IF NOT EXISTS {_ESTIMATES_TABLE}")

    def _prepare_to_read(self) -> None:
        self._db.execute("BEGIN")  # All reads then see one moment, while a server goes on writing.
        if self._read_format_version() == 0:
            # A server has only just created the file, so it reads as an empty record.
            self._db.close()
            self._db = sqlite3.connect(":memory:")
            self._db.executescript(_SCHEMA)
        if not self._db.execute("PRAGMA table_info(estimates)").fetchall():
            self._db.execute(f"CREATE TEMP TABLE {_ESTIMATES_TABLE}")

    def _read_format_version(self) -> int:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise NewerUsageError(
                f"{self.path} has usage format {version}, and this InferQueue reads up to "
                f"{FORMAT}. Upgrade to open it."
            )
        return int(version)

    def runs(self) -> dict[str, CountedRun]:
        """Returns each server run whose requests are in the usage totals, by the run's id."""
        return {row[0]: CountedRun(*row) for row in self._db.execute("SELECT * FROM runs")}

    def periods(self) -> dict[str, Period]:
        """Returns the period that the usage totals cover in each server run, by the run's id."""
        return {id: Period(run.counted_from, run.counted_until) for id, run in self.runs().items()}

    def totals(self, period: Period) -> Iterator[tuple[UsageKey, UsageCounts]]:
        """Sums the quarter hours that begin within `period`, by tenant, person, model and source.

        Each sum's key has the first of its quarter hours. Estimates come as sums of their own.
        """
        for *row, waits, refusals in self._db.execute(_TOTALS_QUERY, period):
            counts = _counts_from_row((*row, "{}", "{}"))
            counts.waits.update({float(seconds): n for seconds, n in _sum_members(waits).items()})
            counts.refusals.update(_sum_members(refusals))
            yield UsageKey(*row[:_KEY_COLUMNS]), counts
        for row in self._db.execute(_ESTIMATES_QUERY, period):
            estimates = dict(zip(ESTIMATE_NAMES, row[_KEY_COLUMNS:], strict=True))
            yield UsageKey(*row[:_KEY_COLUMNS]), UsageCounts(Counter(estimates))

    def daily_tokens(self, since: date, source: ev.Source) -> DailyTokens:
        """Returns the prompt and output tokens of real or of mock runs, from a local date on."""
        tokens: DailyTokens = Counter()
        for are_estimates, sum_and_table in (
            (False, "sum(prompt_tokens + output_tokens) FROM usage"),
            (True, "sum(estimated_tokens) FROM estimates"),
        ):
            rows = self._db.execute(
                "SELECT date(quarter, 'unixepoch', 'localtime') AS day, tenant, person, "
                f"{sum_and_table} WHERE quarter >= ? AND source = ? GROUP BY day, tenant, person",
                (time.mktime(since.timetuple()), source),
            )
            for day, tenant, person, count in rows:
                tokens[date.fromisoformat(day), tenant, person, are_estimates] = count
        return tokens

    def version(self) -> int:
        """Returns a number that changes whenever another process commits to the database."""
        (version,) = self._db.execute("PRAGMA data_version").fetchone()
        return int(version)

    def add(self, accumulator: UsageAccumulator, counted_from: float) -> None:
        """Adds the accumulator's unsaved usage to the database, in one transaction.

        If that fails, the accumulator keeps the usage for a retry. `counted_from` is the Unix time
        at which counting began for this run of the server.
        """
        changes = accumulator.changes()
        header = accumulator.header
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for key, change in changes.items():
                self._add_to_row(key, change)
            self._db.execute(
                "INSERT INTO runs VALUES (?, ?, ?, ?, ?) ON CONFLICT (run) DO UPDATE "
                "SET counted_until = max(counted_until, excluded.counted_until), "
                "counted_seq = excluded.counted_seq",
                (
                    header.run,
                    header.source,
                    counted_from,
                    accumulator.counted_until,
                    accumulator.seq,
                ),
            )
        changes.clear()

    def _add_to_row(self, key: UsageKey, change: UsageCounts) -> None:
        stored = self._db.execute(
            "SELECT * FROM usage WHERE (quarter, tenant, person, model, source) = (?, ?, ?, ?, ?)",
            key,
        ).fetchone()
        counts = _counts_from_row(stored) if stored else UsageCounts()
        counts.add(change)
        row = _to_row(key, counts)
        placeholders = ", ".join("?" for _ in row)
        self._db.execute(f"REPLACE INTO usage VALUES ({placeholders})", row)
        estimates = [change.totals[name] for name in ESTIMATE_NAMES]
        if any(estimates):
            self._db.execute(_ADD_ESTIMATES, (*key, *estimates))

    def restore_deleted_file(self) -> UsageStore:
        """Recreates a usage file that was deleted while open, and returns its new store."""
        temporary = self.path.with_name(f".{USAGE_FILE_NAME}.part")
        temporary.touch(0o600)
        with closing(sqlite3.connect(temporary)) as copy:
            self._db.backup(copy)
        self._db.close()
        for suffix in ("-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)
        temporary.replace(self.path)
        return UsageStore(self.path, writing=True)

    def close(self) -> None:
        # Without a write-ahead log the file stands alone, and can be opened on a read-only disk.
        with closing(self._db), suppress(sqlite3.Error):
            self._db.execute("PRAGMA journal_mode = DELETE")


@contextmanager
def open_usage_for_reading(state_dir: Path) -> Iterator[UsageStore | None]:
    """Opens a state directory's usage database read-only, or yields None if it has none."""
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
    archive: FolderArchive, counted_runs: Mapping[str, CountedRun], period: Period
) -> Iterator[tuple[UsageAccumulator, float]]:
    """Yields the usage that is in the recorded event logs but not yet in the database.

    Such gaps follow a crash or an upgrade. There is one item for each server run (start to stop)
    with a gap: the missing totals, and the time at which the run's log begins.
    """
    for span in archive.spans(period):
        counted = counted_runs.get(span.header.run)
        if counted and counted.counted_seq >= span.last_seq:
            continue
        accumulator = UsageAccumulator(span.header, counted.counted_seq if counted else 0)
        since = max(period.since, counted.counted_until) if counted else period.since
        for event in archive.events(span.header.run, since, _SKIPPED_EVENT_TYPES):
            accumulator.apply(event)
        # The recording's last events may be of the skipped types.
        accumulator.seq = max(accumulator.seq, span.last_seq)
        yield accumulator, span.begins_at


def _counts_from_row(row: tuple[Any, ...]) -> UsageCounts:
    *totals, service_s, wait_s, max_wait_s, waits, refusals = row[_KEY_COLUMNS:]
    return UsageCounts(
        Counter(dict(zip(COUNTER_NAMES, totals, strict=True))),
        service_s,
        wait_s,
        max_wait_s,
        Counter({float(seconds): count for seconds, count in json.loads(waits).items()}),
        Counter(json.loads(refusals)),
    )


def _sum_members(members: str) -> Counter[str]:
    """Sums the members of many JSON objects of counts, given as text such as `"a":1,,"b":2,"a":1`.

    Each distinct member is parsed once, since a year has millions of them and most are alike.
    """
    sums = Counter[str]()
    for member, repeats in Counter(members.split(",")).items():
        if member:
            name, _, count = member.rpartition(":")
            sums[name.strip('"')] += int(count) * repeats
    return sums


def _to_row(key: UsageKey, counts: UsageCounts) -> tuple[object, ...]:
    return (
        *key,
        *(counts.totals[name] for name in COUNTER_NAMES),
        counts.service_s,
        counts.wait_s,
        counts.max_wait_s,
        json.dumps(counts.waits, separators=(",", ":")),
        json.dumps(counts.refusals, separators=(",", ":")),
    )
