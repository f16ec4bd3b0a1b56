"""One reader for every workload file. It knows a file by its content, not its name."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.sequential_reader import Warn, open_recording
from scheduler.text_file_reader import encoding_warning, numbered_lines
from workloads.readers.csv_records import read_csv_records
from workloads.readers.json_records import MAX_ROW_CHARS, read_json_records
from workloads.readers.numbers_and_dates import BadValueError
from workloads.readers.record_to_row import RecordConverter
from workloads.readers.recording_to_rows import recording_rows
from workloads.workload_row import WorkloadRow, user_turn

MAX_ROWS = 2_000_000
_MAX_LINES = 4 * MAX_ROWS
_SNIFF_CHARS = 1 << 16
_TITLE_LINES = 5
_JSON_START = re.compile(r'\s*(?:\[\s*(?:\]|[{\["]|$)|\{\s*(?:["\'}]|$))')
_JSON_ROW = re.compile(r'\s*\[?\s*\{\s*"')


def read_rows(path: Path, warn: Warn = lambda _: None) -> Iterator[WorkloadRow]:
    """A bad row stops it with an error that names its line."""
    count = 0
    rows = (row for file in _files(path) for row in _rows(file, warn))
    for count, row in enumerate(rows, start=1):
        if count > MAX_ROWS:
            raise InferQueueError(f"{path} has over {MAX_ROWS:,} requests. Use a part of it.")
        yield row
    if not count:
        raise InferQueueError(f"{path} holds no requests. Add one prompt or JSON row to a line.")


def read_workload(path: Path, warn: Warn = lambda _: None) -> list[WorkloadRow]:
    """All the rows, with the first arrival at time 0."""
    rows = list(read_rows(path, warn))
    times = [row.arrival_s for row in rows if row.arrival_s is not None]
    untimed = [row.line for row in rows if row.arrival_s is None and not row.is_follow_up]
    if times and untimed:
        warn(
            f"{path}, line {untimed[0]}: {len(untimed)} rows have no time, and come with the "
            "row before."
        )
    unsized = [row.line for row in rows if row.prompt_tokens is None and not row.messages]
    if 0 < len(unsized) < len(rows):
        warn(
            f"{path}, line {unsized[0]}: {len(unsized)} rows have no prompt, and get a minimal one."
        )
    if first_s := min(times, default=0.0):
        for i, row in enumerate(rows):
            if row.arrival_s is not None:
                rows[i] = replace(row, arrival_s=round(row.arrival_s - first_s, 6))
    return rows


def _files(path: Path) -> list[Path]:
    """A folder stands for its JSON files, in the order of their names."""
    if not path.is_dir():
        return [path]
    if files := sorted(p for p in path.glob("[!.]*") if p.suffix.lower() in (".json", ".jsonl")):
        return files
    raise InferQueueError(f"{path} is a folder with no .json or .jsonl file. Name a workload file.")


def _rows(path: Path, warn: Warn) -> Iterator[WorkloadRow]:
    with open_recording(path) as file:
        head = file.read(_SNIFF_CHARS)
        if len(re.findall("[\0-\x08\x0e-\x1a\ufffd]", head)) > max(8, len(head) / 20):
            raise InferQueueError(f"{path} is not a text file. Save it as CSV or JSONL.")
        if doubt := encoding_warning(file, path):
            warn(doubt)
        if re.match(r'\s*\{.{0,4096}?"type"\s*:\s*"run_started"', head):
            yield from recording_rows(path, warn)
            return
        layouts = RecordConverter(path)
        file.seek(0)
        if (titles := _lines_before_json(head)) is not None:
            above = head.split("\n")[:titles]
            if any(above):
                warn(f"{path}: what stands above line {titles + 1} is taken as a title.")
            records = read_json_records(file.read(), sum(map(len, above)) + titles, path)
        else:
            lines = _lines(file, path)
            opening = list(islice(lines, 30))
            table = read_csv_records(opening, lines, path, layouts)
            if table is None:
                for line, text in enumerate(chain(opening, lines), start=1):
                    if text.strip():
                        yield WorkloadRow(line=line, messages=user_turn(text.strip()))
                return
            records = table
        for line, record in records:
            try:
                yield from layouts.rows(record, line)
            except BadValueError as error:
                raise InferQueueError(f"{path}, line {line}: {error}") from None
        yield from layouts.sessions.rows()
        for remark, places in layouts.warnings.items():
            more = f" and {len(places) - 1:,} more" * (len(places) > 1)
            warn(f"{path}, line {places[0]}{more}: {remark}")


def _lines_before_json(head: str) -> int | None:
    """None unless the file is JSON, at most under a short title."""
    written = [(i, line) for i, line in enumerate(head.split("\n")) if line.strip()]
    uncommented = (line for _, line in written if not line.startswith(("#", "//", "```")))
    if _JSON_START.match(next(uncommented, "")):
        return 0
    for position, (i, line) in enumerate(written[:_TITLE_LINES]):
        if _JSON_ROW.match(line):
            rest = written[position:]
            mostly = sum(bool(_JSON_ROW.match(text)) for _, text in rest) > len(rest) / 2
            mostly |= written[0][1].startswith("```")
            return i if mostly else None
    return None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in numbered_lines(file, path, MAX_ROW_CHARS):
        if number > _MAX_LINES:
            raise InferQueueError(f"{path} has over {_MAX_LINES:,} lines. Use a part of it.")
        yield line
