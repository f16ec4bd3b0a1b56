"""Writes events and the rows that follow from them."""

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

_BATCH = 2000
Rows = list[tuple[Any, ...]]


class RunWriter:
    """Takes one run's events in order. Writing one twice changes nothing."""

    def __init__(self, connection: Connection, header: ev.RunStarted) -> None:
        self._connection = connection
        self._encoding = stored_encoding(connection)
        self._ledger = RequestLog()
        self._run = self._text(header.run)
        self._began = datetime.fromtimestamp(header.started_at, UTC)
        model = header.model
        settings = header.settings
        about = (header.source, self._text(model.name), self._text(model.device))
        row = (self._run, self._began, None, *about, settings.slots, settings.displayed_kv_tokens)
        self._insert("iq_runs", [row])
        stored = connection.execute(
            "SELECT count(*), coalesce(max(seq), -1) FROM iq_events WHERE run = %s", [self._run]
        ).fetchall()[0]
        # Only an unbroken stretch from the start can be skipped unseen.
        self._stored_seq: int = stored[1] if stored[0] == stored[1] + 1 else -1
        self._seq = -1

    def write(self, events: Iterable[ev.AnyEvent]) -> int:
        """Returns how many events were new."""
        new = 0
        events = iter(events)
        while batch := list(islice(events, _BATCH)):
            with self._connection.transaction():
                new += self._write_batch(batch)
        return new

    def _text(self, value: str) -> str:
        """A text column holds no NUL, and only what its encoding has. The event's JSON has all."""
        kept = value.replace("\0", "\ufffd").encode(self._encoding, "backslashreplace")
        return kept.decode(self._encoding)

    def _json(self, event: ev.AnyEvent) -> str:
        body = encode(event).decode()
        if self._encoding == "utf-8" or body.isascii():
            return body
        return json.dumps(json.loads(body), separators=(",", ":"))

    def _at(self, t: float) -> datetime:
        return self._began + timedelta(seconds=min(t, 1e10))

    def _write_batch(self, batch: list[ev.AnyEvent]) -> int:
        events: Rows = []
        samples: Rows = []
        requests: Rows = []
        for event in batch:
            if event.seq <= self._seq:
                continue
            self._seq = event.seq
            self._ledger.apply(event)
            ended = self._ledger.ended.pop() if self._ledger.ended else None
            if event.seq <= self._stored_seq:
                continue
            key = (self._run, event.seq, self._at(event.t))
            kind = event.__struct_config__.tag
            events.append((*key, kind, getattr(event, "id", None), self._json(event)))
            if ended is not None:
                requests.append(self._request_row(ended))
            elif isinstance(event, ev.Sample):
                gauges = (event.waiting, event.running, event.kv_running, event.kv_idle)
                samples.append((*key, *gauges, event.kv_paused, event.generated, busy_s([event])))
            elif isinstance(event, ev.RunEnded):
                self._connection.execute(
                    "UPDATE iq_runs SET ended_at = %s WHERE run = %s", [key[2], self._run]
                )
        self._insert("iq_requests", requests)
        self._insert("iq_samples", samples)
        return self._insert("iq_events", events)

    def _request_row(self, record: ev.RequestRecord) -> tuple[Any, ...]:
        arrival = record.arrival
        end = record.end
        guess = record.prediction
        assert end is not None
        names = (arrival.tenant, arrival.service_class, arrival.origin, record.policy)
        return (
            *(self._run, arrival.id, self._at(arrival.t), *map(self._text, names)),
            *(end.outcome, self._text(end.reason)),
            *(arrival.prompt_tokens, record.cached_tokens, record.generated),
            LengthDistribution(guess.survival, guess.cap).interval()[1] if guess else None,
            *(record.wait_s, record.service_s, ttft_s(record), record.pauses),
        )

    def _insert(self, table: str, rows: Rows) -> int:
        if not rows:
            return 0
        statement = sql.SQL("INSERT INTO {} VALUES ({}) ON CONFLICT DO NOTHING").format(
            sql.Identifier(table), sql.SQL(", ").join(sql.Placeholder() * len(rows[0]))
        )
        with self._connection.cursor() as cursor:
            cursor.executemany(statement, rows)
            return cursor.rowcount
