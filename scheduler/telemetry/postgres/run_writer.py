"""Inserts a server's events into PostgreSQL, with tables of finished requests and of gauges."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from psycopg import sql

from scheduler.core import events as ev
from scheduler.core.length_distribution import LengthDistribution
from scheduler.telemetry.event_json import encode
from scheduler.telemetry.postgres.connection import Connection, stored_encoding
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.stats.bottleneck_diagnosis import busy_s
from scheduler.telemetry.stats.request_summary import ttft_s

_EVENTS_PER_TRANSACTION = 2000
# An event's time is clamped to this, so that a damaged one cannot overflow a timestamp.
_MAX_RUN_S = 1e10
# A row's values, in the order of its table's columns in `migrations`.
_Row = tuple[Any, ...]


class RunWriter:
    """Stores one server run's events, which must come in order. Storing one twice is harmless."""

    def __init__(self, connection: Connection, header: ev.RunStarted) -> None:
        self._connection = connection
        self._encoding = stored_encoding(connection)
        self._request_log = RequestLog()
        self._run = self._storable(header.run)
        self._started_at = datetime.fromtimestamp(header.started_at, UTC)
        self._insert("iq_runs", [self._run_row(header)])
        self._applied_seq = -1
        # The events up to this one are already in the database, so they are not sent again.
        self._stored_seq = self._find_stored_seq()

    def write(self, events: Iterable[ev.AnyEvent]) -> int:
        """Stores events, and returns how many of them the database did not already have."""
        new_count = 0
        events = iter(events)
        while batch := list(islice(events, _EVENTS_PER_TRANSACTION)):
            with self._connection.transaction():
                new_count += self._write_batch(batch)
        return new_count

    def _find_stored_seq(self) -> int:
        """Returns the sequence number of this server run's last event in the database.

        If an earlier event is missing there, it returns -1, so that all events are inserted again.
        """
        count, last_seq = self._connection.execute(
            "SELECT count(*), coalesce(max(seq), -1) FROM iq_events WHERE run = %s", [self._run]
        ).fetchall()[0]
        return int(last_seq) if count == last_seq + 1 else -1

    def _write_batch(self, batch: list[ev.AnyEvent]) -> int:
        """Inserts a batch's new events, and returns how many events were inserted.

        It also adds a row to `iq_requests` for each request that ends, and one to `iq_samples` for
        each periodic sample of the server's metrics.
        """
        event_rows = []
        sample_rows = []
        request_rows = []
        for event in batch:
            if event.seq <= self._applied_seq:
                continue
            self._applied_seq = event.seq
            self._request_log.apply(event)
            finished = self._request_log.ended.pop() if self._request_log.ended else None
            if event.seq <= self._stored_seq:
                continue
            event_rows.append(self._event_row(event))
            if finished is not None:
                request_rows.append(self._request_row(finished))
            elif isinstance(event, ev.Sample):
                sample_rows.append(self._sample_row(event))
            elif isinstance(event, ev.RunEnded):
                self._connection.execute(
                    "UPDATE iq_runs SET ended_at = %s WHERE run = %s",
                    [self._timestamp(event.t), self._run],
                )
        self._insert("iq_requests", request_rows)
        self._insert("iq_samples", sample_rows)
        return self._insert("iq_events", event_rows)

    def _run_row(self, header: ev.RunStarted) -> _Row:
        return (
            self._run,
            self._started_at,
            None,  # `ended_at` is set by the run's last event.
            header.source,
            self._storable(header.model.name),
            self._storable(header.model.device),
            header.settings.slots,
            header.settings.displayed_kv_tokens,
        )

    def _event_row(self, event: ev.AnyEvent) -> _Row:
        body = encode(event).decode()
        if self._encoding != "utf-8" and not body.isascii():
            body = json.dumps(json.loads(body), separators=(",", ":"))  # This escapes non-ASCII.
        event_type = event.__struct_config__.tag
        request_id = getattr(event, "id", None)
        return self._run, event.seq, self._timestamp(event.t), event_type, request_id, body

    def _sample_row(self, sample: ev.Sample) -> _Row:
        return (
            self._run,
            sample.seq,
            self._timestamp(sample.t),
            sample.waiting,
            sample.running,
            sample.kv_running,
            sample.kv_idle,
            sample.kv_paused,
            sample.generated,
            busy_s([sample]),
        )

    def _request_row(self, record: ev.RequestRecord) -> _Row:
        """Returns the `iq_requests` row of a finished request: its outcome, tokens and times."""
        assert record.end is not None
        arrival = record.arrival
        predicted_tokens = None
        if record.prediction:
            lengths = LengthDistribution(record.prediction.survival, record.prediction.cap)
            _, predicted_tokens, _ = lengths.interval()
        return (
            self._run,
            arrival.id,
            self._timestamp(arrival.first_arrival_s),
            self._storable(arrival.tenant),
            self._storable(arrival.service_class),
            self._storable(arrival.origin),
            self._storable(record.policy),
            record.end.outcome,
            self._storable(record.end.reason),
            arrival.prompt_tokens,
            record.cached_tokens,
            record.generated,
            predicted_tokens,
            record.wait_s,
            record.service_s,
            ttft_s(record),
            record.pauses,
        )

    def _storable(self, text: str) -> str:
        """Replaces what a text column cannot hold: NUL, and characters outside its encoding."""
        encoded = text.replace("\0", "\ufffd").encode(self._encoding, "backslashreplace")
        return encoded.decode(self._encoding)

    def _timestamp(self, t: float) -> datetime:
        return self._started_at + timedelta(seconds=max(-_MAX_RUN_S, min(t, _MAX_RUN_S)))

    def _insert(self, table: str, rows: list[_Row]) -> int:
        """Inserts those of the rows that a table does not have yet, and returns their number."""
        if not rows:
            return 0
        statement = sql.SQL("INSERT INTO {} VALUES ({}) ON CONFLICT DO NOTHING").format(
            sql.Identifier(table), sql.SQL(", ").join(sql.Placeholder() * len(rows[0]))
        )
        with self._connection.cursor() as cursor:
            cursor.executemany(statement, rows)
            return cursor.rowcount
