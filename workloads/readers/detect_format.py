"""Recognises a workload file by its content, not its name, and reads it with the right reader."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from scheduler.errors import InferQueueError
from scheduler.telemetry.recordings.sequential_reader import Warn, open_recording
from scheduler.text_file_reader import encoding_warning, numbered_lines
from workloads.readers.csv_records import read_csv_records
from workloads.readers.json_csv_to_rows import RecordConverter
from workloads.readers.json_records import MAX_ROW_CHARS, read_json_records
from workloads.readers.numbers_and_dates import BadValueError
from workloads.readers.recording_to_rows import recording_rows
from workloads.workload_row import WorkloadRow, user_turn

# A whole workload is held in memory, so its size is limited.
_MAX_ROWS = 2_000_000
_MAX_LINES = 4 * _MAX_ROWS
# The format is recognised from this many characters at the start of the file.
_HEAD_CHARS = 1 << 16
# A CSV header is looked for in this many lines.
_CSV_OPENING_LINES = 30
# JSON rows are looked for in this many lines, which allows for a title above them.
_MAX_TITLE_LINES = 5

_BINARY_CHARACTER = re.compile("[\0-\x08\x0e-\x1a\ufffd]")
_RECORDING_START = re.compile(r'\s*\{.{0,4096}?"type"\s*:\s*"run_started"')
# This matches the start of a JSON array or object, but not a prompt such as "[a] or {b}?".
_JSON_START = re.compile(r'\s*(?:\[\s*(?:\]|[{\["]|$)|\{\s*(?:["\'}]|$))')
_JSON_ROW = re.compile(r'\s*\[?\s*\{\s*"')


def read_workload(path: Path, warn: Warn = lambda _: None) -> list[WorkloadRow]:
    """Reads all requests of a workload file or folder, with times shifted to start at 0."""
    rows = list(read_rows(path, warn))
    times = [row.arrival_s for row in rows if row.arrival_s is not None]
    untimed = [row for row in rows if row.arrival_s is None and not row.is_follow_up]
    if times and untimed:
        warn(
            f"{path}, line {untimed[0].line}: {len(untimed)} rows have no time, and come with the "
            "row before."
        )
    promptless = [row for row in rows if row.prompt_tokens is None and not row.messages]
    if 0 < len(promptless) < len(rows):
        warn(
            f"{path}, line {promptless[0].line}: {len(promptless)} rows have no prompt, and get a "
            "minimal one."
        )
    first_s = min(times, default=0.0)
    if first_s:
        for i, row in enumerate(rows):
            if row.arrival_s is not None:
                rows[i] = replace(row, arrival_s=round(row.arrival_s - first_s, 6))
    return rows


def read_rows(path: Path, warn: Warn = lambda _: None) -> Iterator[WorkloadRow]:
    """Yields the requests of a workload file or folder. A bad one raises an error with its line."""
    count = 0
    for file_path in _workload_files(path):
        for row in _read_file(file_path, warn):
            count += 1
            if count > _MAX_ROWS:
                raise InferQueueError(f"{path} has over {_MAX_ROWS:,} requests. Use a part of it.")
            yield row
    if not count:
        raise InferQueueError(f"{path} holds no requests. Add one prompt or JSON row to a line.")


def _workload_files(path: Path) -> list[Path]:
    """Returns the path itself, or a folder's JSON files in the order of their names."""
    if not path.is_dir():
        return [path]
    files = sorted(p for p in path.glob("[!.]*") if p.suffix.lower() in (".json", ".jsonl"))
    if files:
        return files
    raise InferQueueError(f"{path} is a folder with no .json or .jsonl file. Name a workload file.")


def _read_file(path: Path, warn: Warn) -> Iterator[WorkloadRow]:
    """Yields the requests in a file: a server's event log, JSON, CSV, or a prompt on each line."""
    with open_recording(path) as file:
        head = file.read(_HEAD_CHARS)
        if len(_BINARY_CHARACTER.findall(head)) > max(8, len(head) / 20):
            raise InferQueueError(f"{path} is not a text file. Save it as CSV or JSONL.")
        warning = encoding_warning(file, path)
        if warning:
            warn(warning)
        if _RECORDING_START.match(head):
            yield from recording_rows(path, warn)
            return

        file.seek(0)
        converter = RecordConverter(path)
        title = _title_above_json(head)
        if title is not None:
            if any(title):
                warn(f"{path}: what stands above line {len(title) + 1} is taken as a title.")
            start = sum(len(line) + 1 for line in title)
            yield from _convert(read_json_records(file.read(), start, path), converter, path, warn)
            return

        lines = _limited_lines(file, path)
        opening = list(islice(lines, _CSV_OPENING_LINES))
        records = read_csv_records(opening, lines, path, converter)
        if records is not None:
            yield from _convert(records, converter, path, warn)
            return

        for number, line in enumerate(chain(opening, lines), start=1):
            if line.strip():
                yield WorkloadRow(line=number, messages=user_turn(line.strip()))


def _convert(
    records: Iterator[tuple[int, Any]], converter: RecordConverter, path: Path, warn: Warn
) -> Iterator[WorkloadRow]:
    """Turns a file's JSON objects or CSV rows into requests, and then gives each warning once."""
    for line, record in records:
        try:
            yield from converter.rows(record, line)
        except BadValueError as error:
            raise InferQueueError(f"{path}, line {line}: {error}") from None
    yield from converter.session_rows()
    for warning, lines in converter.warnings.items():
        more = f" and {len(lines) - 1:,} more" if len(lines) > 1 else ""
        warn(f"{path}, line {lines[0]}{more}: {warning}")


def _title_above_json(head: str) -> list[str] | None:
    """Returns the lines to skip before a file's JSON begins, or None if the file is not JSON."""
    lines = head.split("\n")
    written = [(index, line) for index, line in enumerate(lines) if line.strip()]
    uncommented = (line for _, line in written if not line.startswith(("#", "//", "```")))
    if _JSON_START.match(next(uncommented, "")):
        return []
    for position, (index, line) in enumerate(written[:_MAX_TITLE_LINES]):
        if _JSON_ROW.match(line):
            # In a list of prompts, one prompt may happen to be JSON.
            rest = [text for _, text in written[position:]]
            json_rows = [text for text in rest if _JSON_ROW.match(text)]
            _, first_line = written[0]
            if len(json_rows) > len(rest) / 2 or first_line.startswith("```"):
                return lines[:index]
            return None
    return None


def _limited_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in numbered_lines(file, path, MAX_ROW_CHARS):
        if number > _MAX_LINES:
            raise InferQueueError(f"{path} has over {_MAX_LINES:,} lines. Use a part of it.")
        yield line
