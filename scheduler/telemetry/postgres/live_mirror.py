"""Copies a server's events to PostgreSQL, catching up from its JSONL recording after an outage."""

from __future__ import annotations

import threading
import time
from contextlib import closing, suppress

from scheduler.errors import InferQueueError
from scheduler.telemetry.event_bus import EventBus, Subscription
from scheduler.telemetry.event_json import without_private_text
from scheduler.telemetry.postgres.connection import connect, migrate
from scheduler.telemetry.postgres.run_writer import RunWriter
from scheduler.telemetry.recordings.recorder import Recorder
from scheduler.telemetry.recordings.sequential_reader import read_recording

_WRITE_EVERY_S = 1.0
_RECONNECT_AFTER_S = 2.0
_CLOSE_TIMEOUT_S = 15.0
# A write that takes longer than this marks the database as unhealthy.
_UNRESPONSIVE_AFTER_S = 5.0


class PostgresMirror:
    """Writes a server's events to the database from its own thread, so serving never waits."""

    def __init__(self, url: str, bus: EventBus, recorder: Recorder, keep_text: bool) -> None:
        # The thread replaces this as it ends, so it remains only if `close` times out.
        self.error = "the last batch took too long"
        self._url = url
        self._bus = bus
        self._recorder = recorder
        self._keep_text = keep_text
        self._closing = threading.Event()
        self._writing_since_s: float | None = None
        self._thread = threading.Thread(target=self._run, name="database", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Writes the last events and stops. Afterwards `error` is empty if all have been stored."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def check_responsive(self) -> None:
        """Reports the database as unhealthy if a write hangs. Call this from another thread.

        A frozen database server still accepts data on its socket, so the write raises no error.
        """
        since_s = self._writing_since_s
        if since_s is not None and time.monotonic() - since_s > _UNRESPONSIVE_AFTER_S:
            text = f"has not answered for {_UNRESPONSIVE_AFTER_S:g} s; it will catch up."
            self._set_status(False, text)

    def _run(self) -> None:
        while True:
            is_last_try = self._closing.is_set()
            try:
                self._mirror_until_closed()
            except InferQueueError as error:
                if is_last_try:
                    self.error = str(error)
                    return
                self._set_status(False, f"down; it will catch up. {error}")
                self._closing.wait(_RECONNECT_AFTER_S)
            else:
                self.error = ""
                return

    def _mirror_until_closed(self) -> None:
        with connect(self._url) as connection:
            healthy_text = "hypertables" if migrate(connection) else "plain tables"
            writer = RunWriter(connection, self._bus.header)
            # Subscribing before the recording is read leaves no event between the two.
            with closing(self._bus.subscribe()) as subscription:
                self._catch_up(writer)
                self._set_status(True, healthy_text)
                while True:
                    is_last_write = self._closing.is_set()
                    self._write_new_events(writer, subscription)
                    self._set_status(True, healthy_text)
                    if is_last_write:
                        return
                    self._closing.wait(_WRITE_EVERY_S)

    def _catch_up(self, writer: RunWriter) -> None:
        self._recorder.flush()
        if self._recorder.path.is_file():
            with suppress(InferQueueError):  # A recording that cannot be read only leaves a gap.
                writer.write(read_recording(self._recorder.path, warn=lambda _: None))

    def _write_new_events(self, writer: RunWriter, subscription: Subscription) -> None:
        self._writing_since_s = time.monotonic()
        try:
            events = subscription.take()
            writer.write(events if self._keep_text else map(without_private_text, events))
        finally:
            self._writing_since_s = None

    def _set_status(self, ok: bool, text: str) -> None:
        self._bus.set_status_unless_ended("database", ok, text)
