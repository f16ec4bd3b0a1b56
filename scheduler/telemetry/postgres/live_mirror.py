"""Mirrors a live run into PostgreSQL from its own thread, catching up after an outage."""

from __future__ import annotations

import threading
import time
from contextlib import suppress

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.event_json import without_private_text
from scheduler.telemetry.postgres.connection import connect, migrate
from scheduler.telemetry.postgres.run_writer import RunWriter
from scheduler.telemetry.recordings.recorder import Recorder
from scheduler.telemetry.recordings.sequential_reader import read_recording

_BATCH_S = 1.0
_LAST_BATCH_S = 15.0
_SILENT_S = 5.0


class PostgresMirror:
    def __init__(self, url: str, bus: EventBus, recorder: Recorder, keep_text: bool) -> None:
        self.error = "the last batch took too long"
        self._url = url
        self._hub = bus
        self._recorder = recorder
        self._keep_text = keep_text
        self._closing = threading.Event()
        self._busy_since_s: float | None = None
        self._thread = threading.Thread(target=self._run, name="database", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Write the last batch. `trouble` is empty afterwards if the whole run is stored."""
        self._closing.set()
        self._thread.join(_LAST_BATCH_S)

    def check_responsive(self) -> None:
        """A server that is frozen still takes what is sent to it, so only the silence shows it."""
        since_s = self._busy_since_s
        if since_s is not None and time.monotonic() - since_s > _SILENT_S:
            self._tell(False, f"has not answered for {_SILENT_S:g} s; it will catch up.")

    def _run(self) -> None:
        while True:
            last_try = self._closing.is_set()
            try:
                self._follow()
            except InferQueueError as error:
                if last_try:
                    self.error = str(error)
                    return
                self._tell(False, f"down; it will catch up. {error}")
                self._closing.wait(2 * _BATCH_S)
            else:
                self.error = ""
                return

    def _tell(self, ok: bool, text: str) -> None:
        with self._hub.lock:
            if not self._hub.request_log.run_ended:
                self._hub.set_status("database", ok, text)

    def _follow(self) -> None:
        with connect(self._url) as connection:
            tables = "hypertables" if migrate(connection) else "plain tables"
            writer = RunWriter(connection, self._hub.header)
            # Subscribe first, then read the file: between them they hold every event.
            feed = self._hub.subscribe()
            try:
                self._recorder.flush()
                if self._recorder.path.is_file():
                    with suppress(InferQueueError):
                        writer.write(read_recording(self._recorder.path, warn=lambda _: None))
                self._tell(True, tables)
                while True:
                    last = self._closing.is_set()
                    self._busy_since_s = time.monotonic()
                    writer.write(map(self._stored_form, feed.take()))
                    self._busy_since_s = None
                    self._tell(True, tables)
                    if last:
                        return
                    self._closing.wait(_BATCH_S)
            finally:
                self._busy_since_s = None
                feed.close()

    def _stored_form(self, event: ev.AnyEvent) -> ev.AnyEvent:
        return event if self._keep_text else without_private_text(event)
