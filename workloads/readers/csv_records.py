"""Finds the header and the delimiter of a CSV file, and streams its records."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from scheduler.errors import InferQueueError
from workloads.readers.csv_footers import FooterFilter, NumberedCells
from workloads.readers.json_records import MAX_ROW_CHARS
from workloads.readers.record_to_row import RecordConverter, canonical_field

_DELIMITERS = ",;\t|"
_ESSENTIAL = {"prompt", "messages", "prompt_tokens", "output_tokens", "turns"}
_NUMERIC = re.compile(r"[\d\s.,;:|+\-/T\"]*\d[\d\s.,;:|+\-/TZ\"]*")
_EXPECTED = "Name the columns in a header: prompt, or prompt_tokens and output_tokens."

Records = Iterator[tuple[int, Any]]


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def read_csv_records(
    opening: list[str], rest: Iterator[str], path: Path, layouts: RecordConverter
) -> Records | None:
    """None if the file is no table, and so one prompt to a line."""
    csv.field_size_limit(MAX_ROW_CHARS)
    headers = []
    for position, line in enumerate(opening):
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter)
            known = set(map(canonical_field, cells)) - {None}
            # In a list of prompts, one far down that reads "question" is no header.
            plausible = len(known) > 1 or (position < 6 and all(len(c) < 40 for c in cells))
            if known & _ESSENTIAL and plausible:
                headers.append((-len(known), position, -len(cells), delimiter))
    if headers:
        _, position, _, delimiter = min(headers)
        layouts.numbers.decimal_comma = delimiter == ";"
        return _records(chain(opening[position:], rest), position, delimiter, path, layouts)
    written = [line for line in opening if line.strip()]
    if _looks_tabular(written, path):
        raise InferQueueError(
            f"{path} looks like a table, but has no column that is known. "
            f"Its first line is {written[0].strip()[:80]!r}. {_EXPECTED}"
        )
    return None


def _looks_tabular(lines: list[str], path: Path) -> bool:
    if sum(bool(_NUMERIC.fullmatch(line)) for line in lines) > len(lines) / 2:
        return True
    for delimiter in _DELIMITERS if len(lines) > 1 else "":
        rows = [_cells(line, delimiter) for line in lines]
        width, rows_of_it = Counter(map(len, rows)).most_common(1)[0]
        if width > 1 and rows_of_it > 0.8 * len(rows):
            numeric = sum(any(_NUMERIC.fullmatch(cell) for cell in row) for row in rows)
            if numeric >= len(rows) / 2 or {".csv", ".tsv"} & set(map(str.lower, path.suffixes)):
                return True
    return False


def _records(
    lines: Iterator[str], above: int, delimiter: str, path: Path, layouts: RecordConverter
) -> Records:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1

    def rows() -> Iterator[NumberedCells]:
        nonlocal line
        line = above + reader.line_num + 1
        for cells in reader:
            if (cells := [cell.strip() for cell in cells]) != header:
                yield line, cells
            line = above + reader.line_num + 1

    try:
        header = [cell.strip() for cell in next(reader)]
        fields = list(map(canonical_field, header))
        if doubled := [field for field, count in Counter(fields).items() if field and count > 1]:
            raise csv.Error(f"two columns hold {doubled[0]}")
        needed = max(i for i, field in enumerate(fields) if field in _ESSENTIAL) + 1
        footers = FooterFilter(fields, layouts.numbers)
        for own_line, cells in footers.requests(rows()):
            if len(cells) < needed or any(cells[len(header) :]):
                line = own_line
                raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
            yield own_line, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InferQueueError(
            f"{path}, line {line}: {error}. Quote any cell that holds {delimiter!r}, "
            "or fix or remove the row."
        ) from None
    if footers.left_out:
        layouts.warnings["a total or a note is no request, and is left out."] = footers.left_out
