"""Reads a recording from start to end, across its rotated files, and warns of damaged lines."""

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

# A line can be very long, because a snapshot holds the whole queue.
_MAX_LINE_CHARS = 256 << 20
_MAX_WARNINGS = 5
# Later times are clamped to this, which is within the range of `datetime`.
_MAX_UNIX_TIME = 2e11
_HEADER_PREFIXES = (b'{"type":"run_started"', b'{"type": "run_started"')

# A callback that shows a warning to the user.
Warn = Callable[[str], None]


def read_recording(path: Path, warn: Warn) -> Iterator[ev.AnyEvent]:
    """Yields a recording's readable events, `RunStarted` first, and reports damage to `warn`."""
    problem_count = 0

    def warn_within_limit(problem: str) -> None:
        nonlocal problem_count
        problem_count += 1
        if problem_count <= _MAX_WARNINGS:
            warn(problem)

    yield from _in_sequence(_decode_lines(path, warn_within_limit), path, warn_within_limit)
    if problem_count > _MAX_WARNINGS:
        warn(f"{path}: {problem_count - _MAX_WARNINGS} more such problems.")


def recording_parts(path: Path) -> list[Path]:
    """Returns all the rotated files that remain of a recording, in order, given any one of them."""
    match = PART_NAME.fullmatch(path.name)
    if not match or not path.exists():
        return [path]
    siblings = path.parent.glob(f"{match['run']}.*.jsonl")
    return sorted(part for part in siblings if PART_NAME.fullmatch(part.name))


@contextmanager
def open_recording(path: Path) -> Iterator[io.TextIOWrapper]:
    """Opens one file of a recording as text.

    A file as the recorder wrote it is streamed, so it may be huge or end in mid-character. A file
    that has been gzipped or re-encoded is loaded whole.
    """
    with open_binary(path) as file:
        if file.peek().startswith(_HEADER_PREFIXES):
            yield io.TextIOWrapper(file, "utf-8", "replace")
        else:
            yield decode_file(file, path)


def parse_header(line: str | bytes, path: Path) -> ev.RunStarted:
    """Decodes a recording's first line, and rejects another kind of file or a newer format."""
    try:
        fields = json.loads(line)
        if fields["type"] == "run_started" and fields["format"] > ev.FORMAT:
            raise InferQueueError(
                f"{path} has recording format {fields['format']}, and this InferQueue reads up to "
                f"{ev.FORMAT}. Upgrade to open it."
            )
        header = decode(line)
        if isinstance(header, ev.RunStarted):
            return header
    except (ValueError, KeyError, TypeError, *DECODE_ERRORS):
        pass
    raise InferQueueError(
        f"{path} is not a recording, or is torn in its first line: that line is no run_started "
        "event. Give a file that --record wrote."
    )


def iso_time(unix_s: float) -> str:
    """Formats a Unix time as a local date and time with its offset, in a form `--since` accepts."""
    moment = datetime.fromtimestamp(min(max(0.0, unix_s), _MAX_UNIX_TIME), UTC)
    return moment.astimezone().isoformat(timespec="seconds")


def pruned_warning(path: Path, begins_at: float) -> str:
    """Returns the warning for a recording whose oldest files have been deleted."""
    return f"{path}: the run's first parts are missing, so it has data from {iso_time(begins_at)}."


class _Line(NamedTuple):
    """A decoded event, and where in a recording it was read, for warnings."""

    event: ev.AnyEvent
    part: Path
    number: int
    follows_damage: bool  # Whether the line before it was skipped, with a warning.

    @property
    def location(self) -> str:
        return f"{self.part}, line {self.number}"


def _decode_lines(path: Path, warn: Warn) -> Iterator[_Line]:
    """Yields the lines of a recording that decode, skipping those of any other server run.

    Each rotated file repeats the `RunStarted` line, which is yielded only once.
    """
    header = None
    for part in recording_parts(path):
        with open_recording(part) as file:
            follows_damage = False
            for number, line in numbered_lines(file, part, _MAX_LINE_CHARS):
                if not line.strip():
                    continue
                if header is None:
                    header = parse_header(line, part)
                    yield _Line(header, part, number, follows_damage)
                    continue
                try:
                    event = decode(line)
                except DECODE_ERRORS as error:
                    warn(f"{part} is torn or damaged at line {number} ({error}); the rest is read.")
                    follows_damage = True
                    continue
                if isinstance(event, ev.RunStarted) and event.run != header.run:
                    warn(f"{part}, line {number}: another run begins; only the first is read.")
                    return
                if event.run != header.run:
                    warn(f"{part}, line {number}: it is of another run; the rest is read.")
                    follows_damage = True
                elif not isinstance(event, ev.RunStarted):
                    yield _Line(event, part, number, follows_damage)
                    follows_damage = False
    if header is None:
        raise InferQueueError(f"{path} is empty. Give a file that --record wrote.")


def _in_sequence(lines: Iterator[_Line], path: Path, warn: Warn) -> Iterator[ev.AnyEvent]:
    """Yields the events of some lines with ascending sequence numbers, and warns of any gap.

    Each number is checked against the next line's, so that one corrupted number does not make all
    the later events look like duplicates.
    """
    header = next(lines).event
    assert isinstance(header, ev.RunStarted)
    yield header
    last_seq = 0
    for line, next_line in pairwise(chain(lines, [None])):
        assert line is not None
        event = line.event
        if next_line is not None:
            next_seq = next_line.event.seq
            if next_seq == last_seq + 2 and event.seq != last_seq + 1:
                # The event's two neighbours leave only one number for it.
                warn(f"{line.location}: its seq is {event.seq}, and is read as {last_seq + 1}.")
                event = replace(event, seq=last_seq + 1)
            elif last_seq < next_seq < event.seq:
                warn(f"{line.location}: its seq, {event.seq}, is out of order; the rest is read.")
                continue
        if event.seq <= last_seq:
            continue
        missing = event.seq - last_seq - 1
        if missing and last_seq == 0 and isinstance(event, ev.Snapshot):
            warn(pruned_warning(path, header.started_at + event.t))
        elif missing and not line.follows_damage:
            warn(f"{line.location}: {missing} events are missing.")
        last_seq = event.seq
        yield event
