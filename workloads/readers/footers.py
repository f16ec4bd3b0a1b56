"""Leaves out the rows of a table that sum up the others, or that are notes under it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from workloads.readers.values import BadValueError, Numbers

_TOTAL = (
    r"(?:grand |sub-? ?|zwischen|gesamt|sous-)?(?:totals?|totale|totaal|sum|summe|suma|somme|soma)"
    r"|gesamt(?:ergebnis)?|ergebnis|total g[eé]n[eé]ral|average|avg|durchschnitt|mittelwert|moyenne"
    r"|promedio|(?:общий )?итого?|всего|среднее|[合総小]計|[合总小]计|平均值?|합계|총계"
)
_TOTAL_LABEL = re.compile(rf"(?:{_TOTAL}|\(?\d+ (?:rows?|records?))[\W\d]*", re.IGNORECASE)
# A spreadsheet labels a group's subtotal as in "ann Total".
_GROUP_LABEL = re.compile(rf".* (?:{_TOTAL})\W*|(?:{_TOTAL}) .*", re.IGNORECASE)
# These could also be a person's name or a category, so they count only under the last request.
_STATISTIC = re.compile(r"(?:mean|median|(?:min|max)(?:imum)?|count|std|overall)\W*", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]{2}")
_TEXTS = ("prompt", "messages", "turns")
_MAX_LABEL_WORDS = 3
_MIN_SUMMED_ROWS = 3

NumberedCells = tuple[int, list[str]]


class FooterFilter:
    def __init__(self, fields: Sequence[str | None], numbers: Numbers) -> None:
        """`fields` says what each column holds, where that is known."""
        self.left_out: list[int] = []  # These are line numbers.
        self._fields, self._numbers = fields, numbers
        counted = (i for i, f in enumerate(fields) if f in ("prompt_tokens", "output_tokens"))
        self._sums = dict.fromkeys(counted, 0.0)
        self._rows = 0
        self._last_was_sum = False

    def requests(self, rows: Iterator[NumberedCells]) -> Iterator[NumberedCells]:
        """A row that may be part of a footer is held back until a request follows it."""
        held: list[NumberedCells] = []
        after_gap = False
        for line, cells in rows:
            if not any(cells) or cells == ["```"]:  # A Markdown fence ends a pasted table.
                after_gap = self._rows > 0
                continue
            texts = [(f, c) for f, c in zip(self._fields, cells, strict=False) if _WORD.search(c)]
            field, label = texts[0] if len(texts) == 1 else (None, "")
            if _TOTAL_LABEL.fullmatch(label) or (
                field not in _TEXTS and _GROUP_LABEL.fullmatch(label)
            ):
                self.left_out.append(line)
                continue
            is_sum = self._add(cells) and all(len(c.split()) <= _MAX_LABEL_WORDS for _, c in texts)
            is_note = after_gap and not any(cells[1:]) and len(cells) < len(self._fields)
            is_statistic = field != "tenant" and _STATISTIC.fullmatch(label)
            held.append((line, cells))
            if not (is_sum or is_note or is_statistic):
                yield from held
                held, after_gap = [], False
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
        doubles, self._last_was_sum = self._last_was_sum, bool(matches) and all(matches)
        # Few rows add up by chance, so their sum must also lack a cell.
        telling = self._rows > _MIN_SUMMED_ROWS or (self._rows > 2 and not all(cells))
        return self._last_was_sum and telling and not doubles
