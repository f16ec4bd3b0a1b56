"""Writes a run's events to disk from its own thread, and keeps old recordings within bounds."""

from __future__ import annotations

import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.event_json import encode, without_private_text

PART_NAME = re.compile(r"(\d{8}T\d{6}-[0-9a-f]{6})\.(\d{4,})\.jsonl")
LINK_SUFFIX = ".link"
_FLUSH_S = 0.25
_MAX_UNWRITTEN_BYTES = 16 << 20


@dataclass(frozen=True)
class Retention:
    """For the recordings that the operator did not name."""

    part_bytes: int = 64 << 20
    total_bytes: int = 2 << 30
    days: float = 30.0


def prune(folder: Path, retention: Retention, keep: Path) -> None:
    """Delete the oldest parts. Only files that we named are ever touched."""
    parts = [(path, path.stat()) for path in folder.iterdir() if PART_NAME.fullmatch(path.name)]
    total = sum(stat.st_size for _, stat in parts)
    for path, stat in sorted(parts, key=lambda part: part[1].st_mtime):
        expired = time.time() - stat.st_mtime > retention.days * 86400
        if path != keep and (expired or total + retention.part_bytes > retention.total_bytes):
            path.unlink()
            total -= stat.st_size


def check_record_path(path: Path) -> None:
    """Refuse a `--record` file before the model takes its time to load."""
    if PART_NAME.fullmatch(path.name):
        raise InferQueueError(f"{path.name} is named like the recordings that expire. Rename it.")
    try:
        if path.is_file() and path.stat().st_size:
            raise InferQueueError(
                f"{path} exists and would be lost. Move it away, or give --record another name."
            )
        existed = path.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise InferQueueError(
            f"Cannot record to {path}: {describe_os_error(error)}. Give --record a file that can be written."
        ) from None


class Recorder:
    """While the disk refuses, events wait in memory; past a limit a snapshot bridges the gap."""

    def __init__(
        self,
        bus: EventBus,
        named: Path | None,
        folder: Path,
        keep_text: bool,
        retention: Retention,
        may_prune: Callable[[], bool] = lambda: True,
    ) -> None:
        self.path = named or folder / f"{bus.header.run}.0001.jsonl"
        self.error = ""
        self._hub = bus
        self._feed = bus.subscribe()
        self._rotates = named is None
        self._keep_text = keep_text
        self._retention = retention
        self._may_prune = may_prune
        self._part = 1
        self._part_bytes = 0
        self._descriptor: int | None = None
        self._unwritten = bytearray()
        self._pruned_s = -float("inf")
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self.flush()
        if named is not None:  # so that the state directory knows every run
            with suppress(OSError):
                folder.mkdir(exist_ok=True)
                (folder / f"{bus.header.run}{LINK_SUFFIX}").symlink_to(named.absolute())
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(10)

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_S):
            self.flush()
        self.flush()
        self._feed.close()
        self._close_file()

    def flush(self) -> None:
        with self._lock:
            if len(self._unwritten) < _MAX_UNWRITTEN_BYTES:
                for event in self._feed.take():
                    self._add(event)
            self._write()
            if not self._hub.request_log.run_ended:
                self._hub.set_status("recording", not self.error, self.error or self.path.name)

    def _add(self, event: ev.AnyEvent) -> None:
        full = self._rotates and self._part_bytes >= self._retention.part_bytes
        if full and isinstance(event, ev.Snapshot) and self._write():
            # A part begins with the header and a snapshot, so it can be read without the others.
            self._close_file()
            self._part = self._part + 1
            self._part_bytes = 0
            self.path = self.path.with_name(f"{event.run}.{self._part:04}.jsonl")
            self._pruned_s = -float("inf")
            self._add(self._hub.header)
        line = encode(event if self._keep_text else without_private_text(event)) + b"\n"
        self._unwritten += line
        self._part_bytes += len(line)

    def _write(self) -> bool:
        try:
            if self._descriptor is None:
                self._descriptor = self._open()
            elif not os.fstat(self._descriptor).st_nlink:
                self._write_again(self._descriptor)
            if self._rotates and time.monotonic() - self._pruned_s > 3600 and self._may_prune():
                self._pruned_s = time.monotonic()
                with suppress(OSError):
                    prune(self.path.parent, self._retention, self.path)
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]
        except OSError as error:
            self.error = f"{describe_os_error(error)}: cannot write {self.path}. Serving goes on."
            return False
        self.error = ""
        return True

    def _open(self) -> int:
        if self._rotates:  # its folder's own is the state directory, which is private
            self.path.parents[1].mkdir(0o700, parents=True, exist_ok=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def _write_again(self, removed: int) -> None:
        """A file that was removed can still be read through its descriptor."""
        with os.fdopen(removed, "rb", closefd=False) as old, os.fdopen(self._open(), "ab") as new:
            new.truncate(0)
            old.seek(0)
            shutil.copyfileobj(old, new)
        self._descriptor = self._open()
        os.close(removed)
        self._hub.log("warning", f"{self.path} was removed, and has been written again.")

    def _close_file(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.fsync(self._descriptor)
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
