"""Finds the header and the delimiter of a CSV workload, and reads each row as a dict."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from scheduler.errors import InferQueueError
from workloads.readers.csv_footers import FooterFilter, NumberedCells
from workloads.readers.json_csv_to_rows import REQUEST_FIELDS, RecordConverter, canonical_field
from workloads.readers.json_records import MAX_ROW_CHARS

_DELIMITERS = ",;\t|"
# A header with only one known column must be this near the top, and have only short cells.
# Otherwise it is more likely a prompt, such as the word "question", in a list of prompts.
_MAX_LINES_ABOVE_WEAK_HEADER = 5
_MAX_WEAK_HEADER_CELL_CHARS = 39
# This matches a cell or a line that holds only numbers, dates and times.
_NUMERIC = re.compile(r"[\d\s.,;:|+\-/T\"]*\d[\d\s.,;:|+\-/TZ\"]*")


class _Header(NamedTuple):
    """A candidate for a CSV file's header: its line, delimiter and count of known columns."""

    lines_above: int
    delimiter: str
    columns: int
    known_columns: int


def read_csv_records(
    opening: list[str], rest: Iterator[str], path: Path, converter: RecordConverter
) -> Iterator[tuple[int, Any]] | None:
    """Returns a CSV file's rows as dicts with their line numbers, or None if it is no table.

    `opening` is the file's first lines, in which the header is looked for, and `rest` the others.
    """
    csv.field_size_limit(MAX_ROW_CHARS)
    header = _find_header(opening)
    if header is not None:
        # Spreadsheets use semicolons between cells where the comma is the decimal mark.
        converter.numbers.decimal_comma = header.delimiter == ";"
        return _records(chain(opening[header.lines_above :], rest), header, path, converter)
    written = [line for line in opening if line.strip()]
    if _looks_like_a_table(written, path):
        raise InferQueueError(
            f"{path} looks like a table, but has no column that is known. "
            f"Its first line is {written[0].strip()[:80]!r}. "
            "Name the columns in a header: prompt, or prompt_tokens and output_tokens."
        )
    return None


def _find_header(opening: list[str]) -> _Header | None:
    """Finds a CSV file's header and delimiter: the earliest with the most known column names."""
    candidates = []
    for lines_above, line in enumerate(opening):
        for delimiter in _DELIMITERS:
            cells = _split(line, delimiter)
            known = set(map(canonical_field, cells)) - {None}
            is_plausible = len(known) > 1 or (
                lines_above <= _MAX_LINES_ABOVE_WEAK_HEADER
                and all(len(cell) <= _MAX_WEAK_HEADER_CELL_CHARS for cell in cells)
            )
            if known & REQUEST_FIELDS and is_plausible:
                candidates.append(_Header(lines_above, delimiter, len(cells), len(known)))
    return min(
        candidates,
        key=lambda h: (-h.known_columns, h.lines_above, -h.columns, h.delimiter),
        default=None,
    )


def _looks_like_a_table(lines: list[str], path: Path) -> bool:
    """Whether a file with no known header is still a table, and so not a list of prompts."""
    if len([line for line in lines if _NUMERIC.fullmatch(line)]) > len(lines) / 2:
        return True
    if len(lines) < 2:
        return False
    is_named_csv = any(suffix.lower() in (".csv", ".tsv") for suffix in path.suffixes)
    for delimiter in _DELIMITERS:
        rows = [_split(line, delimiter) for line in lines]
        [(usual_width, rows_of_that_width)] = Counter(map(len, rows)).most_common(1)
        if usual_width > 1 and rows_of_that_width > 0.8 * len(rows):
            with_numbers = [row for row in rows if any(map(_NUMERIC.fullmatch, row))]
            if is_named_csv or len(with_numbers) >= len(rows) / 2:
                return True
    return False


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _records(
    lines: Iterator[str], header: _Header, path: Path, converter: RecordConverter
) -> Iterator[tuple[int, Any]]:
    """Yields each request of a CSV file as its line number and a dict of its cells by column.

    `lines` begins with the header's line.
    """
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    # A quoted cell may span lines. This is the line on which the row that is being read began.
    row_line = header.lines_above + 1

    def bad_row(line: int, problem: object) -> InferQueueError:
        return InferQueueError(
            f"{path}, line {line}: {problem}. Quote any cell that holds {header.delimiter!r}, "
            "or fix or remove the row."
        )

    def numbered_rows() -> Iterator[NumberedCells]:
        nonlocal row_line
        try:
            for cells in reader:
                yield row_line, [cell.strip() for cell in cells]
                row_line = header.lines_above + reader.line_num + 1
        except csv.Error as error:
            raise bad_row(row_line, error) from None

    rows = numbered_rows()
    header_line, names = next(rows)
    fields = [canonical_field(name) for name in names]
    repeated = [field for field, count in Counter(fields).items() if field and count > 1]
    if repeated:
        raise bad_row(header_line, f"two columns hold {repeated[0]}")
    min_cells = 1 + max(i for i, field in enumerate(fields) if field in REQUEST_FIELDS)
    footers = FooterFilter(fields, converter.numbers)
    # Files that were joined together repeat their header.
    for line, cells in footers.requests((line, cells) for line, cells in rows if cells != names):
        if len(cells) < min_cells or any(cells[len(names) :]):
            raise bad_row(line, f"{len(cells)} cells under a header of {len(names)}")
        yield line, dict(zip(names, cells, strict=False))
    if footers.dropped_lines:
        warning = "a total or a note is no request, and is left out."
        converter.warnings[warning] = footers.dropped_lines
