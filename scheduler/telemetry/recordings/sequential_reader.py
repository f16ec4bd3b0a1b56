"""Reads a recording from its start, through every part that is still there."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.event_json import DECODE_ERRORS, decode
from scheduler.telemetry.recordings.recorder import PART_NAME
from scheduler.text_file_reader import decode_file, numbered_lines, open_binary

_MAX_LINE = 256 << 20  # a snapshot holds the whole queue
_MAX_WARNINGS = 5

Warn = Callable[[str], None]


def iso_time(unix_s: float) -> str:
    """The local date and time with its offset, as `--since` takes it."""
    moment = datetime.fromtimestamp(min(max(0.0, unix_s), 2e11), UTC)
    return moment.astimezone().isoformat(timespec="seconds")


def pruned_warning(path: Path, begins_at: float) -> str:
    return f"{path}: the run's first parts are missing, so it has data from {iso_time(begins_at)}."


@contextmanager
def open_recording(path: Path) -> Iterator[io.TextIOWrapper]:
    """One that is as the recorder wrote it is streamed: it has any size, and may be torn."""
    with open_binary(path) as file:
        own = file.peek().startswith((b'{"type":"run_started"', b'{"type": "run_started"'))
        yield io.TextIOWrapper(file, "utf-8", "replace") if own else decode_file(file, path)


def recording_parts(path: Path) -> list[Path]:
    if (named := PART_NAME.fullmatch(path.name)) and path.exists():
        return sorted(
            p for p in path.parent.glob(f"{named[1]}.*.jsonl") if PART_NAME.fullmatch(p.name)
        )
    return [path]


def parse_header(line: str | bytes, path: Path) -> ev.RunStarted:
    try:
        fields = json.loads(line)
        if fields["type"] == "run_started" and fields["format"] > ev.FORMAT:
            raise InferQueueError(
                f"{path} has recording format {fields['format']}, and this InferQueue reads up to "
                f"{ev.FORMAT}. Upgrade to open it."
            )
        if isinstance(header := decode(line), ev.RunStarted):
            return header
    except (ValueError, KeyError, TypeError, *DECODE_ERRORS):
        pass
    raise InferQueueError(
        f"{path} is not a recording, or is torn in its first line: that line is no run_started "
        "event. Give a file that --record wrote."
    )


def read_recording(path: Path, warn: Warn) -> Iterator[ev.AnyEvent]:
    """The header once, then each event that can be read. What cannot is told to `warn`."""
    warnings = 0

    def note(problem: str) -> None:
        nonlocal warnings
        warnings += 1
        if warnings <= _MAX_WARNINGS:
            warn(problem)

    seq = 0
    lines = _lines(path, note)
    header = next(lines).event
    assert isinstance(header, ev.RunStarted)
    yield header
    for line, following in pairwise(chain(lines, [None])):
        assert line is not None
        event = line.event
        # Its neighbours leave just one place, so that is its own, whatever it says.
        if event.seq != seq + 1 and following and following.event.seq == seq + 2:
            note(f"{line.where}: its seq is {event.seq}, and is read as {seq + 1}.")
            event = replace(event, seq=seq + 1)
        elif following and seq < following.event.seq < event.seq:
            note(f"{line.where}: its seq, {event.seq}, is out of order; the rest is read.")
            continue
        if event.seq > seq:
            if not seq and event.seq > 1 and isinstance(event, ev.Snapshot):
                note(pruned_warning(path, header.started_at + event.t))
            elif event.seq > seq + 1 and not line.after_damage:
                note(f"{line.where}: {event.seq - seq - 1} events are missing.")
            seq = event.seq
            yield event
    if warnings > _MAX_WARNINGS:
        warn(f"{path}: {warnings - _MAX_WARNINGS} more such problems.")


class _Line(NamedTuple):
    event: ev.AnyEvent
    part: Path
    number: int
    after_damage: bool

    @property
    def where(self) -> str:
        return f"{self.part}, line {self.number}"


def _lines(path: Path, note: Warn) -> Iterator[_Line]:
    """Those of the first run, its header once."""
    header = None
    for part in recording_parts(path):
        with open_recording(part) as file:
            torn = False
            for number, line in numbered_lines(file, part, _MAX_LINE):
                if not line.strip():
                    continue
                if header is None:
                    yield _Line(header := parse_header(line, part), part, number, torn)
                    continue
                try:
                    event = decode(line)
                except DECODE_ERRORS as error:
                    note(f"{part} is torn or damaged at line {number} ({error}); the rest is read.")
                    torn = True
                    continue
                if isinstance(event, ev.RunStarted) and event.run != header.run:
                    note(f"{part}, line {number}: another run begins; only the first is read.")
                    return
                if event.run != header.run:
                    note(f"{part}, line {number}: it is of another run; the rest is read.")
                    torn = True
                elif not isinstance(event, ev.RunStarted):
                    yield _Line(event, part, number, torn)
                    torn = False
    if header is None:
        raise InferQueueError(f"{path} is empty. Give a file that --record wrote.")
