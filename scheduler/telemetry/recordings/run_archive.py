"""The past, over all the runs in a folder of recordings, read without being held."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.event_json import DECODE_ERRORS, decode
from scheduler.telemetry.recordings.recorder import LINK_SUFFIX
from scheduler.telemetry.recordings.sequential_reader import (
    Warn,
    open_recording,
    parse_header,
    recording_parts,
)
from scheduler.telemetry.request_log import RequestLog
from scheduler.text_file_reader import open_binary

Events = Iterator[ev.AnyEvent]
# Each run gives its header first. `RunEnded` has its last time, and only the unfinished follow it.
ReportInput = (
    ev.RunStarted
    | ev.Configured
    | ev.Controls
    | ev.Sample
    | ev.ModelMoved
    | ev.RequestRecord
    | ev.RunEnded
)
BULK_EVENT_TYPES = frozenset(
    {"progress", "ranked", "predicted", "log", "mark", "status", "declined"}
)
_CHUNK_CHARS = 1 << 20
_MOST_LEAD_CHARS = 32 << 20
_TIME = re.compile(r'"t": ?(\d+(?:\.\d+)?)[,}]')
_SEQ = re.compile(r'"seq": ?(\d{1,15})[,}]')
_NO_END = 2**53


class Period(NamedTuple):
    """In Unix time. A request belongs to the period in which it arrived."""

    since: float = -math.inf
    until: float = math.inf


class RequestQuery(NamedTuple):
    """A request: by the random part of its id, or by its number."""

    token: str = ""
    number: int = 0
    run: str | None = None

    @property
    def pattern(self) -> str:
        """In its event's JSON. It means the same to Python and to PostgreSQL."""
        if self.token:
            return f'"request_id": ?"[a-z_-]*{self.token}"'
        return f'"id": ?{self.number}, ?"prompt_tokens"'


class RunArchive(Protocol):
    def runs(self, period: Period, skipped: frozenset[str]) -> Iterator[Events]:
        """Oldest first: the header, and then the events from a snapshot before the period."""

    def events_around(self, query: RequestQuery) -> Events | None:
        """Likewise from before a request came, in the latest run that has it."""

    def data_since(self, period: Period) -> float:
        """The time from which nothing is known to be missing, up to the period's end."""


def report_inputs(runs: Iterable[Events], period: Period) -> Iterator[ReportInput]:
    for events in runs:
        request_log = RequestLog()
        header = next(events)
        assert isinstance(header, ev.RunStarted)
        request_log.apply(header)
        since_s, until_s = (limit - header.started_at for limit in period)
        yield header
        for event in events:
            request_log.apply(event)
            if request_log.ended:
                if since_s <= (record := request_log.ended.pop()).arrival.t < until_s:
                    yield record
            elif isinstance(event, ev.Sample | ev.ModelMoved):
                if since_s <= event.t < until_s:
                    yield event
            elif isinstance(event, ev.Configured | ev.Controls) and event.t < until_s:
                yield event
            if event.t >= until_s and all(
                r.arrival.t >= until_s for r in request_log.live.values()
            ):
                break
        yield ev.RunEnded(t=request_log.now)
        yield from (r for r in request_log.records() if since_s <= r.arrival.t < until_s)


class _Part(NamedTuple):
    path: Path
    header: ev.RunStarted
    begins_at: float


class RecordedSpan(NamedTuple):
    """What remains of a run's recording. It begins after the run if its first parts are gone."""

    header: ev.RunStarted
    begins_at: float
    ends_at: float
    last_seq: int


class FolderArchive:
    """A state directory, a folder of recordings, or one recording. It may hold no run."""

    def __init__(self, path: Path, warn: Warn, ran: Mapping[str, Period] | None = None) -> None:
        """`ran` says when each run was served, even one whose recording is gone."""
        self._warn = warn
        self._ran = ran or {}
        folder = path / "recordings" if (path / "recordings").is_dir() else path
        files = recording_parts(path) if path.is_file() else sorted(folder.glob("[!.]*"))
        runs: defaultdict[str, dict[float, _Part]] = defaultdict(dict)
        for file in files:
            # A run may have been recorded to a pipe or a device, where reading could block.
            # A link to a file that has been moved gets a warning, unless its run is a known gap.
            wanted = file.is_file() or not (file.exists() or file.stem in self._ran)
            if wanted and (path.is_file() or {".jsonl", LINK_SUFFIX} & set(file.suffixes)):
                try:
                    part = _part(file)
                    runs[part.header.run].setdefault(part.begins_at, part)  # a copy counts once
                except InferQueueError as error:
                    if path.is_file():
                        raise
                    warn(f"{error} It is left out.")
        ordered = ([parts[at] for at in sorted(parts)] for parts in runs.values())
        oldest_first = sorted(ordered, key=lambda parts: parts[0].header.started_at)
        self._runs = {parts[0].header.run: parts for parts in oldest_first}

    @property
    def is_empty(self) -> bool:
        return not self._runs

    def exclude_run(self, run: str) -> None:
        self._runs.pop(run, None)

    def spans(self, period: Period) -> list[RecordedSpan]:
        """The runs whose recordings reach into the period, oldest first."""
        begun = (parts for parts in self._runs.values() if parts[0].begins_at < period.until)
        return [span for span in map(_span, begun) if span.ends_at >= period.since]

    def gaps(self, period: Period) -> list[Period]:
        """The stretches that reach into the period, and whose recordings are gone."""
        gaps = [ran for run, ran in self._ran.items() if run not in self._runs]
        firsts = (parts[0] for parts in self._runs.values())
        gaps += [Period(first.header.started_at, first.begins_at) for first in firsts]
        return [g for g in gaps if max(g.since, period.since) < min(g.until, period.until)]

    def data_since(self, period: Period) -> float:
        earliest = min((parts[0].begins_at for parts in self._runs.values()), default=0.0)
        return max([earliest, *(gap.until for gap in self.gaps(period))])

    def events(self, run: str, since: float, skipped: frozenset[str]) -> Events:
        """The header, and all from the start of the part that holds that time."""
        parts = self._runs[run]
        first = max(0, sum(part.begins_at < since for part in parts) - 1)
        return self._events(parts[0].header, _lines(parts[first:]), skipped)

    def runs(self, period: Period, skipped: frozenset[str]) -> Iterator[Events]:
        return (self.events(span.header.run, period.since, skipped) for span in self.spans(period))

    def events_around(self, query: RequestQuery) -> Events | None:
        pattern = re.compile(query.pattern)
        for parts in reversed(self._runs.values()):
            for i, part in enumerate(parts if query.run in (None, parts[0].header.run) else ()):
                lines = _lines_around(part.path, pattern, query.token)
                if (first := next(lines, None)) is not None:
                    rest = chain([first], lines, _lines(parts[i + 1 :]))
                    return self._events(part.header, rest, frozenset({"progress", "sample"}))
        return None

    def _events(
        self, header: ev.RunStarted, lines: Iterator[str], skipped: frozenset[str]
    ) -> Events:
        yield header
        passed = tuple(f'{{"type":{gap}"{kind}"' for gap in ("", " ") for kind in sorted(skipped))
        seq = 0
        damaged = False
        for line in lines:
            if line.startswith(passed) or line.isspace():
                continue
            try:
                event = decode(line)
            except DECODE_ERRORS:
                if not damaged and line.endswith("\n"):  # or else it is still being written
                    self._warn(f"The recording of run {header.run} is damaged; the rest is read.")
                    damaged = True
                continue
            if event.run == header.run and event.seq not in (0, seq):
                seq = event.seq
                yield event


def _part(path: Path) -> _Part:
    with open_recording(path) as file:
        header = parse_header(file.readline(_CHUNK_CHARS), path)
        line = file.readline(256)
    # Only a later part begins with a snapshot.
    first = _TIME.search(line) if '"snapshot"' in line else None
    return _Part(path, header, header.started_at + (float(first[1]) if first else 0.0))


def _span(parts: list[_Part]) -> RecordedSpan:
    """Where the last part's tail cannot be read, as when it is compressed, the span has no end."""
    header = parts[0].header
    last = parts[-1].path
    with open_binary(last) as file:
        file.seek(max(0, last.stat().st_size - (1 << 16)))
        tail = file.read().decode(errors="replace")
    ends_at = header.started_at + max(map(float, _TIME.findall(tail)), default=math.inf)
    last_seq = max(map(int, _SEQ.findall(tail)), default=_NO_END)
    return RecordedSpan(header, parts[0].begins_at, ends_at, last_seq)


def _lines(parts: list[_Part]) -> Iterator[str]:
    for part in parts:
        with open_recording(part.path) as file:
            yield from file


def _lines_around(path: Path, pattern: re.Pattern[str], token: str) -> Iterator[str]:
    """From the last snapshot before the first match, or nothing if there is none."""
    lead: list[str] = []
    with open_recording(path) as file:
        while chunk := file.read(_CHUNK_CHARS) + file.readline():
            found = pattern.search(chunk) if token in chunk else None
            at = chunk.rfind('{"type":"snapshot"', 0, found.end() if found else None)
            lead = [chunk[at:]] if at >= 0 else [*lead, chunk][-_MOST_LEAD_CHARS // _CHUNK_CHARS :]
            if found:
                yield from (f"{line}\n" for text in lead for line in text.split("\n"))
                yield from file
                return
