"""A recording that can be entered anywhere without reading what comes before."""

from __future__ import annotations

import mmap
import re
import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from scheduler.core import events as ev
from scheduler.telemetry.event_json import DECODE_ERRORS, decode, encode
from scheduler.telemetry.recordings.sequential_reader import (
    parse_header,
    pruned_warning,
    read_recording,
    recording_parts,
)

_HEADER, _SNAPSHOT, _MARK, _ARRIVED = (
    b'{"type":"%s"' % kind for kind in (b"run_started", b"snapshot", b"mark", b"arrived")
)
_PASSING = (b'{"type":"progress"', b'{"type":"ranked"')
_TIME = re.compile(rb'\{"type":"\w+","t":(\d+(?:\.\d+)?(?:e-?\d\d?)?)[,}]')
_DETAIL_S = 20.0


def _map(path: Path) -> mmap.mmap | None:
    """None unless the file is as the recorder wrote it."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if (
            data[: len(_HEADER)] == _HEADER
            and data[:65536].partition(b"\n")[0].isascii()
            and b"\r{" not in data[:65536]
        ):
            return data
    return None


def _line(data: mmap.mmap, at: int) -> bytes:
    end = data.find(b"\n", at)
    return data[at : len(data) if end < 0 else end + 1]


def _time_after(data: mmap.mmap, at: int) -> float:
    found = _TIME.search(data, at)
    return float(found[1]) if found else float("inf")


class SeekableRecording:
    def __init__(self, path: Path) -> None:
        self.warning = ""  # the latest damage met
        self._path = path
        mapped = [_map(part) for part in recording_parts(path)]
        self._parts = [data for data in mapped if data is not None]
        if len(self._parts) < len(mapped):
            self._parts = [self._rewritten()]
        self.header = parse_header(_line(self._parts[0], 0), path)
        self._starts = [_time_after(data, 1) for data in self._parts]
        self.end_s = self._last_time()
        self.start_s = min(self._starts[0], self.end_s)
        data = self._parts[0]
        if _line(data, data.find(b"\n") + 1).startswith(_SNAPSHOT):
            self.warning = pruned_warning(Path(path.name), self.header.started_at + self.start_s)
        self.first_arrival_s = min(self.end_s, _time_after(data, max(1, data.find(_ARRIVED))))

    def _rewritten(self) -> mmap.mmap:
        """A file that was compressed or saved by an editor is read once, into the plain form."""
        with tempfile.TemporaryFile() as file:
            for event in read_recording(self._path, lambda text: setattr(self, "warning", text)):
                file.write(encode(event) + b"\n")
            file.flush()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _last_time(self) -> float:
        data = self._parts[-1]
        end = len(data)
        while end > 0:
            start = data.rfind(b"\n", 0, end - 1) + 1
            if (event := self._decode(data[start:end])) is not None:
                return event.t
            end = start
        return 0.0

    def _decode(self, line: bytes) -> ev.AnyEvent | None:
        try:
            event = decode(line) if line.strip() else None
        except DECODE_ERRORS:
            self.warning = f"{self._path.name} is torn or damaged; what can be read is shown."
            return None
        return event if event is not None and event.run == self.header.run else None

    @cached_property
    def marks(self) -> list[ev.Mark]:
        marks = []
        for data in self._parts:
            at = 0
            while (at := data.find(_MARK, at + 1)) > 0:
                if isinstance(event := self._decode(_line(data, at)), ev.Mark):
                    marks.append(event)
        return marks

    def events(self, from_s: float, detail_from_s: float) -> Iterator[ev.AnyEvent]:
        """From the last snapshot before `from_s`, without progress long before `detail_from_s`."""
        yield self.header
        first = max(0, bisect_right(self._starts, from_s) - 1)
        data = self._parts[first]
        low = 0
        high = len(data)
        while high - low > 256:
            middle = (low + high) // 2
            low, high = (middle, high) if _time_after(data, middle) <= from_s else (low, middle)
        at = max(0, data.rfind(_SNAPSHOT, 0, low))
        skipping = True
        seq = -1
        for data in self._parts[first:]:
            while at < len(data):
                line = _line(data, at)
                at += len(line)
                if skipping and line.startswith(_PASSING):
                    skipping = _time_after(data, at - len(line)) < detail_from_s - _DETAIL_S
                    if skipping:
                        continue
                if (event := self._decode(line)) is not None and event.seq > seq:
                    seq = event.seq
                    yield event
            at = 0
