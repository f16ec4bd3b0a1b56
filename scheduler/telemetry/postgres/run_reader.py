"""Reads runs back from the database."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.event_json import DECODE_ERRORS, decode
from scheduler.telemetry.postgres.connection import Connection, schema_version
from scheduler.telemetry.recordings.run_archive import Events, Period, RequestQuery

_BATCH = 5000
_LATEST = 2.5e11


class PostgresArchive:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        query = "SELECT run FROM iq_runs ORDER BY started_at"
        self._runs = [run for (run,) in self._rows(query)] if schema_version(connection) else []
        if not self._runs:
            raise InferQueueError(
                "The database holds no run. Serve with --db, or import a recording."
            )

    def _rows(self, query: Any, *values: object) -> list[Any]:
        return self._connection.execute(query, values).fetchall()

    def run_events(self, run: str | None) -> Events:
        """All of it. The latest, unless one is named."""
        if run is not None and run not in self._runs:
            latest = ", ".join(self._runs[:-6:-1])
            raise InferQueueError(f"No run {run!r} in the database. The latest: {latest}.")
        return self._events(run or self._runs[-1], 0, frozenset())

    def runs(self, period: Period, skipped: frozenset[str]) -> Iterator[Events]:
        since, until = (min(max(0.0, limit), _LATEST) for limit in period)
        for run in self._runs:
            within = self._rows(
                "SELECT seq FROM iq_events WHERE run = %s AND at >= to_timestamp(%s) "
                "AND at < to_timestamp(%s) ORDER BY seq LIMIT 1",
                *(run, since, until),
            )
            if within:
                yield self._events(run, within[0][0], skipped)

    def data_since(self, period: Period) -> float:
        """A run that was imported without its first parts begins with a snapshot."""
        header, *first = islice(self.run_events(self._runs[0]), 2)
        assert isinstance(header, ev.RunStarted)
        return header.started_at + sum(e.t for e in first if isinstance(e, ev.Snapshot))

    def events_around(self, query: RequestQuery) -> Events | None:
        for run in (run for run in reversed(self._runs) if query.run in (None, run)):
            found = self._rows(
                "SELECT seq FROM iq_events WHERE run = %s AND type IN ('arrived', 'declined') "
                "AND strpos(body::text, %s) > 0 AND body::text ~ %s ORDER BY seq + 0 LIMIT 1",
                *(run, query.token, query.pattern),
            )
            if found:
                return self._events(run, found[0][0], frozenset({"progress", "sample"}))
        return None

    def _events(self, run: str, seq: int, skipped: frozenset[str]) -> Events:
        """The header, and all from the last snapshot before `seq`."""
        snapshot = self._rows(
            "SELECT seq FROM iq_events WHERE run = %s AND seq <= %s AND type = 'snapshot' "
            "ORDER BY seq DESC LIMIT 1",
            *(run, seq),
        )
        query = "SELECT seq, body::text FROM iq_events WHERE run = %s AND "
        rows = self._rows(query + "seq = 0", run)
        if not rows:
            raise InferQueueError(
                f"Run {run} has lost its first event. Import its recording again."
            )
        after = snapshot[0][0] - 1 if snapshot else 0
        query += "seq > %s AND type <> ALL(%s) ORDER BY seq LIMIT %s"
        while rows:
            for number, body in rows:
                try:
                    yield decode(body)
                except DECODE_ERRORS as error:
                    raise InferQueueError(
                        f"Event {number} of run {run} cannot be read ({error}). Upgrade InferQueue."
                    ) from None
            after = max(after, rows[-1][0])
            rows = self._rows(query, run, after, list(skipped), _BATCH)
