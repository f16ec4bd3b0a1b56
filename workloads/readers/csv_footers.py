"""Leaves out the rows of a CSV file that are a spreadsheet's totals or notes, and not requests."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from workloads.readers.numbers_and_dates import BadValueError, NumberParser

# These are the words for a total or an average that spreadsheets use, in many languages.
_TOTAL = (
    r"(?:grand |sub-? ?|zwischen|gesamt|sous-)?(?:totals?|totale|totaal|sum|summe|somme)"
    r"|gesamt(?:ergebnis)?|ergebnis|total g[eé]n[eé]ral|average|avg|durchschnitt|mittelwert|moyenne"
    r"|promedio|(?:общий )?итого?|всего|среднее|[合総小]計|[合总小]计|平均值?|합계|총계"
)
# This matches a cell such as "Total:" or "(3 rows)".
_TOTAL_LABEL = re.compile(
    rf"(?:(?:{_TOTAL})(?: ?\(\d+\))?|\(?\d+ (?:rows?|records?))\W*", re.IGNORECASE
)
# This matches the label of a group's subtotal, such as "ann Total".
_SUBTOTAL_LABEL = re.compile(rf".* (?:{_TOTAL})\W*|(?:{_TOTAL}) .*", re.IGNORECASE)
# These words could also be a request's category, so they count only below the last request.
_STATISTIC_LABEL = re.compile(
    r"(?:mean|median|(?:min|max)(?:imum)?|count|std|overall|suma|soma)\W*", re.IGNORECASE
)
# In the tenant's column, these statistics are more likely to be people's names.
_FIRST_NAMES = ("max", "min", "suma", "soma")
# A cell with two letters in a row holds words, and not a number or a date.
_WORD = re.compile(r"[^\W\d_]{2}")
# A prompt may say anything, so words in these columns are rarely a label.
_PROMPT_FIELDS = ("prompt", "messages", "turns")
_MAX_LABEL_WORDS = 3
# Fewer rows than this may add up to the next one by chance.
_MIN_SUMMED_ROWS = 3

NumberedCells = tuple[int, list[str]]


class FooterFilter:
    """Separates the requests in a table from its totals, subtotals and notes.

    A row that is plainly labelled as a total is dropped wherever it stands. A row that only looks
    like part of a footer is held back: it is a request if an ordinary row follows it, and is
    dropped if the file ends first.
    """

    def __init__(self, fields: Sequence[str | None], numbers: NumberParser) -> None:
        """Takes the field that each column holds, such as "prompt", or None for an unknown one."""
        self.dropped_lines: list[int] = []
        self._fields = fields
        self._numbers = numbers
        self._sum_by_column = {
            column: 0.0
            for column, field in enumerate(fields)
            if field in ("prompt_tokens", "output_tokens")
        }
        self._rows_summed = 0
        self._last_row_was_sum = False
        self._last_request: list[str] = []
        self._after_blank_row = False

    def requests(self, rows: Iterator[NumberedCells]) -> Iterator[NumberedCells]:
        """Yields the CSV rows that are requests, and notes the others' lines in `dropped_lines`."""
        held_back: list[NumberedCells] = []
        for line, cells in rows:
            if not any(cells) or cells == ["```"]:  # A Markdown fence ends a pasted table.
                self._after_blank_row = self._rows_summed > 0
                continue
            worded = [(f, c) for f, c in zip(self._fields, cells, strict=False) if _WORD.search(c)]
            # A label is the row's only cell with words in it.
            field, label = worded[0] if len(worded) == 1 else (None, "")
            if self._is_labelled_total(field, label):
                self.dropped_lines.append(line)
                continue
            held_back.append((line, cells))
            is_brief = all(len(cell.split()) <= _MAX_LABEL_WORDS for _, cell in worded)
            if not self._may_be_footer(cells, field, label, is_brief):
                yield from held_back
                held_back = []
                self._after_blank_row = False
                self._last_request = cells
        self.dropped_lines = sorted([*self.dropped_lines, *(line for line, _ in held_back)])

    def _is_labelled_total(self, field: str | None, label: str) -> bool:
        if _TOTAL_LABEL.fullmatch(label):
            return True
        if not _is_subtotal_label(field, label):
            return False
        # A tenant may be called "Total Energies", but a subtotal names the tenant above it.
        return field != "tenant" or any(f" {cell} " in f" {label} " for cell in self._last_request)

    def _may_be_footer(
        self, cells: list[str], field: str | None, label: str, is_brief: bool
    ) -> bool:
        equals_sums = self._add_to_sums(cells)
        if is_brief and equals_sums:
            return True
        if is_brief and _TOTAL_LABEL.fullmatch(cells[0]) and self._fields[0] not in _PROMPT_FIELDS:
            return True
        is_note = self._after_blank_row and not any(cells[1:]) and any(self._last_request[1:])
        is_first_name = field == "tenant" and label.lower() in _FIRST_NAMES
        is_statistic = bool(_STATISTIC_LABEL.fullmatch(label)) and not is_first_name
        return is_note or is_statistic or _is_subtotal_label(field, label)

    def _add_to_sums(self, cells: list[str]) -> bool:
        """Adds a CSV row's token counts to the running sums of their columns.

        Returns whether the row looks like a totals row, because its counts equal the sums above it.
        """
        matches = []
        for column, total in self._sum_by_column.items():
            with suppress(BadValueError, IndexError):
                tokens = self._numbers.real("", cells[column], whole=True)
                matches.append(tokens == total > 0)
                self._sum_by_column[column] += tokens
        rows_above = self._rows_summed
        self._rows_summed += 1
        is_sum = bool(matches) and all(matches)
        # In a series that doubles, every row is the sum of those above it.
        is_doubling = self._last_row_was_sum
        self._last_row_was_sum = is_sum
        # Under only two rows, a sum may be chance, so it must also have an empty cell.
        is_convincing = rows_above >= _MIN_SUMMED_ROWS or (rows_above == 2 and not all(cells))
        return is_sum and is_convincing and not is_doubling


def _is_subtotal_label(field: str | None, label: str) -> bool:
    return field not in _PROMPT_FIELDS and bool(_SUBTOTAL_LABEL.fullmatch(label))
