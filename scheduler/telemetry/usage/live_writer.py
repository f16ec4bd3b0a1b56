"""Keeps the usage record of a running server, from its own thread.

The thread commits each second, and at once when an answer ends. The publisher of that end waits
for the commit, so an answer that a client has received is on record even after SIGKILL. It does
not wait for a disk that is stalled or failing: the changes then stay in memory.
"""

from __future__ import annotations

import queue
import sqlite3
import threading
import time
from contextlib import suppress
from pathlib import Path

from scheduler.telemetry.event_bus import EventBus, Subscription
from scheduler.telemetry.recordings.run_archive import FolderArchive, Period
from scheduler.telemetry.recordings.sequential_reader import Warn
from scheduler.telemetry.usage.sqlite_store import (
    USAGE_FILE_NAME,
    NewerUsageError,
    UsageStore,
    uncounted_usage,
)
from scheduler.telemetry.usage.totals import UsageAccumulator

_COMMIT_EVERY_S = 1.0
_MAX_WAIT_S = 0.2


class UsageWriter:
    def __init__(self, state_dir: Path, tell: Warn) -> None:
        """Count what the recordings hold beyond the record, as at the first start."""
        self.error = ""
        self.old_runs_counted = False  # Until this is true, no recording may be deleted.
        self._state_dir = state_dir
        self._tell = tell
        self._store: UsageStore | None = None
        self._hub: EventBus | None = None
        self._thread: threading.Thread | None = None
        self._commits: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        self._committed = threading.Event()
        self._committed.set()
        try:
            self._open()
        except NewerUsageError:
            raise
        except Exception as error:  # Serving goes on, and the thread tries again.
            self._note(error)

    def start(self, bus: EventBus) -> None:
        """Call this before the run's first request."""
        self._hub = bus
        self._tell = lambda text: bus.log("warning", text)
        feed = bus.subscribe(may_skip=False)
        self._thread = threading.Thread(
            target=self._run, args=(bus, feed), name="usage", daemon=True
        )
        self._thread.start()
        bus.after_answer = self._wait_for_commit

    def close(self) -> None:
        """`trouble` is empty afterwards if the whole run is on record."""
        if self._thread is not None:
            self._commits.put(None)
            self._thread.join(10)
        elif self._store is not None:
            self._store.close()

    def _wait_for_commit(self) -> None:
        if self._committed.is_set() and not self.error:
            self._committed = committed = threading.Event()
            self._commits.put(committed)
            committed.wait(_MAX_WAIT_S)

    def _run(self, bus: EventBus, feed: Subscription) -> None:
        fold = UsageAccumulator(bus.header)
        stored_seq = -1
        waiter: threading.Event | None = threading.Event()
        while waiter is not None:
            with suppress(queue.Empty):
                waiter = self._commits.get(timeout=_COMMIT_EVERY_S)
            for event in feed.take():
                fold.apply(event)
            was_troubled = bool(self.error)
            try:
                store = self._open()
                if fold.seq > stored_seq:
                    store.add(fold, bus.header.started_at)
                stored_seq = fold.seq
                self.error = ""
            except Exception as error:  # The feed must be read, whatever became of the store.
                self._note(error)
            if (was_troubled or self.error) and not bus.request_log.run_ended:
                bus.set_status("usage", not self.error, self.error or USAGE_FILE_NAME)
            if waiter is not None:
                waiter.set()
        feed.close()
        if self._store is not None:
            self._store.close()

    def _note(self, error: Exception) -> None:
        self.error = f"Cannot write {self._state_dir / USAGE_FILE_NAME}: {error}."

    def _open(self) -> UsageStore:
        """The store, with the earlier runs in it."""
        if self._store is None:
            self._store = self._undamaged_store()
        elif not self._store.path.exists():
            self._state_dir.mkdir(0o700, parents=True, exist_ok=True)
            removed = self._store
            self._store = self._store.restore_deleted_file()
            self._tell(f"{removed.path} was removed, and has been written again.")
        if not self.old_runs_counted:
            self._count_old_runs(self._store)
            self.old_runs_counted = True
        return self._store

    def _undamaged_store(self) -> UsageStore:
        path = self._state_dir / USAGE_FILE_NAME
        try:
            return UsageStore(path, writing=True)
        except sqlite3.OperationalError:  # The file is sound, but locked or out of reach.
            raise
        except sqlite3.DatabaseError as error:
            aside = path.rename(f"{path}.damaged-{time.strftime('%Y%m%dT%H%M%S')}")
            self._tell(
                f"Warning: {path} is damaged ({error}). It is kept as {aside.name}, and usage is "
                "counted again from the recordings that remain."
            )
        return UsageStore(path, writing=True)

    def _count_old_runs(self, store: UsageStore) -> None:
        counted = store.runs()
        folder = FolderArchive(self._state_dir / "recordings", self._tell, store.periods())
        if self._hub is not None:
            folder.exclude_run(
                self._hub.header.run
            )  # Its events are counted as they are published.
        if not counted and not folder.is_empty:
            self._tell("Filling the usage record from the recordings that are there...")
        for fold, begins_at in uncounted_usage(folder, counted, Period()):
            store.add(fold, begins_at)
