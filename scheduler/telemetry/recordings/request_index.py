"""Finds a tenant's requests in the recordings that a server is still writing, without a search.

Each file is indexed when it is first needed, newest first, and after that only what has been
appended to it is read. So an id that is not on record costs no more than any other. The index takes
32 bytes for each request, and is never stored.
"""

from __future__ import annotations

import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.event_json import DECODE_ERRORS, SNAPSHOT_PREFIX, decode
from scheduler.telemetry.recordings.recorder import LINK_SUFFIX, PART_NAME
from scheduler.telemetry.recordings.search_past_runs import Events, RequestQuery, decode_lines
from scheduler.telemetry.recordings.sequential_reader import parse_header
from scheduler.telemetry.request_log import with_true_prompt
from scheduler.text_file_reader import open_binary

# The random part at the end of a request's id is this long.
_TOKEN_CHARS = 24
_HASH = struct.Struct("q")
_KEY_BYTES = 2 * _HASH.size
_MAX_HEADER_BYTES = 1 << 20
_SNAPSHOT_PREFIX = SNAPSHOT_PREFIX.encode()
_REQUEST_PREFIXES = (b'{"type":"arrived"', b'{"type":"declined"', b'{"type":"ended"')


class RecordedRequest(NamedTuple):
    """The first and last events of one request in one run."""

    header: ev.RunStarted
    first: ev.Arrived | ev.HttpRequestRefused
    end: ev.Ended | None


class _FileIndex:
    """The byte offsets of the requests and the snapshots in one file of a recording."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode = path.stat().st_ino
        with open_binary(path) as file:
            self.header = parse_header(file.readline(_MAX_HEADER_BYTES), path)
        self._indexed_bytes = 0
        # These three have a row for each request. A key is the hashes of its tenant and its token.
        self._keys = bytearray()
        self._first_offsets = array("q")
        self._end_offsets = array("q")  # An offset of 0 means that this file has no end for it.
        self._snapshot_offsets = array("q", [0])
        self._unfinished_rows: dict[int, int] = {}  # These are keyed by the request's number.
        # These are the ends of the requests that arrived in an earlier file, by number.
        self.late_end_offsets: dict[int, int] = {}

    @property
    def was_replaced(self) -> bool:
        stat = self.path.stat()
        return stat.st_ino != self._inode or stat.st_size < self._indexed_bytes

    def find(self, tenant: str, token: str = "") -> Iterator[tuple[int, int]]:
        """Yields the offsets of the first and last events of a tenant's requests, newest first.

        With a `token`, it yields only the requests whose id ends with that.
        """
        self._index_new_lines()
        wanted = _key(tenant, token)[: _KEY_BYTES if token else _HASH.size]
        position = len(self._keys)
        while (position := self._keys.rfind(wanted, 0, position)) >= 0:
            row, misalignment = divmod(position, _KEY_BYTES)
            if not misalignment:
                yield self._first_offsets[row], self._end_offsets[row]

    def snapshot_before(self, offset: int) -> int:
        """Returns the offset of the last snapshot before `offset`, or else the file's start."""
        return self._snapshot_offsets[bisect_right(self._snapshot_offsets, offset) - 1]

    def lines_from(self, offset: int) -> Iterator[str]:
        with open_binary(self.path) as file:
            file.seek(offset)
            yield from (line.decode(errors="replace") for line in file)

    def _index_new_lines(self) -> None:
        if self.path.stat().st_size == self._indexed_bytes:
            return
        with open_binary(self.path) as file:
            file.seek(self._indexed_bytes)
            for line in file:
                if not line.endswith(b"\n"):  # The line is still being written.
                    break
                if line.startswith(_REQUEST_PREFIXES):
                    with suppress(*DECODE_ERRORS):
                        self._add_event(decode(line), self._indexed_bytes)
                elif line.startswith(_SNAPSHOT_PREFIX):
                    self._snapshot_offsets.append(self._indexed_bytes)
                self._indexed_bytes += len(line)

    def _add_event(self, event: ev.AnyEvent, offset: int) -> None:
        if isinstance(event, ev.Ended):
            row = self._unfinished_rows.pop(event.id, None)
            if row is None:
                self.late_end_offsets[event.id] = offset
            else:
                self._end_offsets[row] = offset
            return
        assert isinstance(event, ev.Arrived | ev.HttpRequestRefused)
        if isinstance(event, ev.Arrived):
            self._unfinished_rows[event.id] = len(self._first_offsets)
        # A request that did not come by HTTP has no id, and is indexed under no tenant.
        tenant = event.tenant if event.request_id else ""
        self._keys += _key(tenant, event.request_id[-_TOKEN_CHARS:])
        self._first_offsets.append(offset)
        self._end_offsets.append(0)


def _key(tenant: str, token: str) -> bytes:
    return _HASH.pack(hash(tenant)) + _HASH.pack(hash(token))


def _event_at(file: BinaryIO, offset: int) -> ev.AnyEvent:
    file.seek(offset)
    event: ev.AnyEvent = decode(file.readline())
    return event


class RequestIndex:
    """An index of the recordings in a state directory's folder, by tenant and request id."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: list[_FileIndex] = []  # The newest comes first.

    def refresh(self) -> None:
        """Notices the files that have been added, deleted or replaced. It skips unreadable ones."""
        known = {file.path: file for file in self._files}
        self._files = []
        for path in self._folder.glob("*"):
            is_recording = PART_NAME.fullmatch(path.name) or path.suffix == LINK_SUFFIX
            with suppress(OSError, InferQueueError):
                # A link may lead to a pipe or a device, which would block a reader.
                if is_recording and path.is_file():
                    file = known.get(path)
                    self._files.append(file if file and not file.was_replaced else _FileIndex(path))
        self._files.sort(key=lambda file: (file.header.started_at, file.path.name), reverse=True)

    def requests_since(self, tenant: str, since: float) -> Iterator[RecordedRequest]:
        """Yields a tenant's requests, newest first, from the files written since a Unix time.

        An id comes once for each of its answers, and for each run that it was in.
        """
        for position, file in enumerate(self._files):
            if file.path.stat().st_mtime >= since:
                yield from self._requests_in(position, tenant, "")

    def answers(self, tenant: str, token: str) -> list[RecordedRequest]:
        """Returns the answers of the tenant's request whose id ends with `token`, oldest first.

        They are those of the newest file that has any, so older files need not be indexed.
        """
        for position in range(len(self._files)):
            if found := list(self._requests_in(position, tenant, token)):
                return found[::-1]
        return []

    def events_around(self, tenant: str, token: str, query: RequestQuery) -> Events | None:
        """Returns a run's events, from the last snapshot before a tenant's request arrived in it.

        `query` picks among the answers and the runs that have the request's `token`.
        """
        for position, file in enumerate(self._files):
            if query.run not in (None, file.header.run):
                continue
            for offset, _ in file.find(tenant, token):
                if re.search(query.pattern, next(file.lines_from(offset))):
                    later_files = self._later_files_of_run(position)
                    lines = _read_on(file, file.snapshot_before(offset), later_files)
                    return decode_lines(file.header, lines, frozenset({"sample"}), lambda _: None)
        return None

    def _requests_in(self, position: int, tenant: str, token: str) -> Iterator[RecordedRequest]:
        file = self._files[position]
        with open_binary(file.path) as opened:
            for first_offset, end_offset in file.find(tenant, token):
                first = _event_at(opened, first_offset)
                assert isinstance(first, ev.Arrived | ev.HttpRequestRefused)
                end = _event_at(opened, end_offset) if end_offset else None
                end = end or self._late_end(first, position)
                assert end is None or isinstance(end, ev.Ended)
                if isinstance(first, ev.Arrived):
                    first = with_true_prompt(first, end)
                # The keys are only hashes, and two tenants' could be equal.
                if first.tenant == tenant and first.request_id.endswith(token):
                    yield RecordedRequest(file.header, first, end)

    def _late_end(
        self, first: ev.Arrived | ev.HttpRequestRefused, position: int
    ) -> ev.AnyEvent | None:
        """Returns a request's end from a later file than its arrival, or None if it has none."""
        if isinstance(first, ev.Arrived):
            for file in self._later_files_of_run(position):
                if first.id in file.late_end_offsets:
                    with open_binary(file.path) as opened:
                        return _event_at(opened, file.late_end_offsets[first.id])
        return None

    def _later_files_of_run(self, position: int) -> list[_FileIndex]:
        run = self._files[position].header.run
        return [file for file in reversed(self._files[:position]) if file.header.run == run]


def _read_on(file: _FileIndex, offset: int, later_files: Sequence[_FileIndex]) -> Iterator[str]:
    yield from file.lines_from(offset)
    for later in later_files:
        yield from later.lines_from(0)
