"""Leaves out the rows of a table that sum up the others, or that are notes under it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from workloads.readers.numbers_and_dates import BadValueError, NumberParser

_TOTAL = (
    r"(?:grand |sub-? ?|zwischen|gesamt|sous-)?(?:totals?|totale|totaal|sum|summe|somme)"
    r"|gesamt(?:ergebnis)?|ergebnis|total g[eé]n[eé]ral|average|avg|durchschnitt|mittelwert|moyenne"
    r"|promedio|(?:общий )?итого?|всего|среднее|[合総小]計|[合总小]计|平均值?|합계|총계"
)
_TOTAL_LABEL = re.compile(
    rf"(?:(?:{_TOTAL})(?: ?\(\d+\))?|\(?\d+ (?:rows?|records?))\W*", re.IGNORECASE
)
# A spreadsheet labels a group's subtotal as in "ann Total".
_GROUP_LABEL = re.compile(rf".* (?:{_TOTAL})\W*|(?:{_TOTAL}) .*", re.IGNORECASE)
# These could also be a category, so they count only under the last request.
_STATISTIC = re.compile(
    r"(?:mean|median|(?:min|max)(?:imum)?|count|std|overall|suma|soma)\W*", re.IGNORECASE
)
_FIRST_NAMES = ("max", "min", "suma", "soma")
_WORD = re.compile(r"[^\W\d_]{2}")
_TEXTS = ("prompt", "messages", "turns")
_MAX_LABEL_WORDS = 3
_MIN_SUMMED_ROWS = 3

NumberedCells = tuple[int, list[str]]


class FooterFilter:
    def __init__(self, fields: Sequence[str | None], numbers: NumberParser) -> None:
        """`fields` says what each column holds, where that is known."""
        self.left_out: list[int] = []  # These are line numbers.
        self._fields = fields
        self._numbers = numbers
        counted = (i for i, f in enumerate(fields) if f in ("prompt_tokens", "output_tokens"))
        self._sums = dict.fromkeys(counted, 0.0)
        self._rows = 0
        self._last_was_sum = False

    def requests(self, rows: Iterator[NumberedCells]) -> Iterator[NumberedCells]:
        """A row that may be part of a footer is held back until a request follows it."""
        held: list[NumberedCells] = []
        after_gap = False
        above: list[str] = []  # the last request's cells
        for line, cells in rows:
            if not any(cells) or cells == ["```"]:  # A Markdown fence ends a pasted table.
                after_gap = self._rows > 0
                continue
            texts = [(f, c) for f, c in zip(self._fields, cells, strict=False) if _WORD.search(c)]
            field, label = texts[0] if len(texts) == 1 else (None, "")
            is_group = field not in _TEXTS and _GROUP_LABEL.fullmatch(label)
            # A tenant may be called "Total Energies", but a subtotal names the tenant above it.
            may_be_tenant = field == "tenant" and not any(f" {c} " in f" {label} " for c in above)
            if _TOTAL_LABEL.fullmatch(label) or (is_group and not may_be_tenant):
                self.left_out.append(line)
                continue
            is_brief = all(len(text.split()) <= _MAX_LABEL_WORDS for _, text in texts)
            is_sum = self._add(cells) and is_brief
            is_note = after_gap and not any(cells[1:]) and any(above[1:])
            is_name = field == "tenant" and label.lower() in _FIRST_NAMES
            is_statistic = _STATISTIC.fullmatch(label) and not is_name
            is_labelled = is_group or (
                is_brief and _TOTAL_LABEL.fullmatch(cells[0]) and self._fields[0] not in _TEXTS
            )
            held.append((line, cells))
            if not (is_sum or is_note or is_statistic or is_labelled):
                yield from held
                held = []
                after_gap = False
                above = cells
        self.left_out = sorted([*self.left_out, *(line for line, _ in held)])

    def _add(self, cells: list[str]) -> bool:
        """Add the row's token counts, and say whether they are the sums of those above."""
        matches = []
        for column, total in self._sums.items():
            with suppress(BadValueError, IndexError):
                tokens = self._numbers.real("", cells[column], whole=True)
                matches.append(tokens == total > 0)
                self._sums[column] += tokens
        self._rows += 1
        # In a series that doubles, every row is the sum of those above it.
        doubles = self._last_was_sum
        self._last_was_sum = bool(matches) and all(matches)
        # Few rows add up by chance, so their sum must also lack a cell.
        telling = self._rows > _MIN_SUMMED_ROWS or (self._rows > 2 and not all(cells))
        return self._last_was_sum and telling and not doubles
