"""Parses a workload's numbers, times and booleans, however people and spreadsheets spell them.

A spelling that could mean two different values is rejected, and never guessed at.
"""

from __future__ import annotations

import math
import re
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from scheduler.core.length_distribution import MAX_TOKENS
from scheduler.text_file_reader import open_text

# Spaces and apostrophes may group a number's digits, as in "1 200" or "1'200".
_DIGIT_SPACING = re.compile(r"[\s'’]")
# This matches "1,200" or "1.200.000", in which the mark may separate thousands.
_GROUPS_OF_THREE = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_NUMBER = re.compile(r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?")
# This matches a date with the year last, such as "14.03.2024" or "3/14/24".
_YEAR_LAST_DATE = re.compile(
    r"(?<![\d/.:-])(?P<first>\d\d?)(?P<mark>[/.-])(?P<second>\d\d?)(?P=mark)"
    r"(?:\d{4}|\d\d)(?![\d/.-])"
)
# A time must name its day. A spreadsheet's "59:59.5" has lost both the day and the hour.
_HAS_DAY = re.compile(r"\d[/.-]\d\d?[/.-]\d|[A-Za-z]{3}|\d{8}")
# A spreadsheet counts days from 1900. These counts are the years 2000 and 2100.
_MIN_SPREADSHEET_DAY = 36526
_MAX_SPREADSHEET_DAY = 73051
# A Unix time above this must be in milliseconds or a smaller unit.
_MAX_UNIX_S = 1e11

_TRUE = {"true", "t", "yes", "y", "1", "wahr", "vrai"}
_FALSE = {"false", "f", "no", "n", "0", "falsch", "faux"}
_MISSING = {"", "null", "none", "na", "n/a", "#n/a", "nan", "-"}


class BadValueError(Exception):
    """A workload file has a value that cannot be used. Its reader adds the file and the line."""


def is_missing(value: Any) -> bool:
    """Whether a value is null, or a cell such as "" or "n/a" that stands for no value."""
    return value is None or (isinstance(value, str) and value.strip().lower() in _MISSING)


def parse_bool(name: str, value: Any) -> bool:
    word = str(value).strip().lower()
    if word in _TRUE or word in _FALSE:
        return word in _TRUE
    shown = repr(value)[:60] if isinstance(value, str | float) else f"a {type(value).__name__}"
    raise BadValueError(f"{name} is {shown}. Write true or false.")


class NumberParser:
    """Parses one workload file's numbers and dates, in whichever locale it was saved.

    Each method's `name` is the field being parsed, for error messages.
    """

    def __init__(self, path: Path) -> None:
        self.decimal_comma = False  # The file probably writes one and a half as "1,5".
        self._path = path

    def real(self, name: str, value: Any, whole: bool = False) -> float:
        """Parses a finite number that is not negative, from JSON or from text such as "1,200.5".

        `whole` says that a count is expected, so that "1.200" is read as twelve hundred.
        """
        number = math.nan
        if isinstance(value, str):
            number = self._parse_text(name, value, whole)
        elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
            number = float(value)
        if not 0 <= number < math.inf:
            shown = repr(value)[:60]
            raise BadValueError(f"{name} is {shown}. Write a number that is not negative.")
        return number

    def tokens(self, name: str, value: Any) -> int:
        number = self.real(name, value, whole=True)
        if number != int(number) or number > MAX_TOKENS:
            raise BadValueError(f"{name} is {value!r}. Write a whole number up to {MAX_TOKENS:,}.")
        return int(number)

    def seconds(self, name: str, value: Any, unit_s: float | None) -> float:
        """Parses a request's arrival time, which is a date or a number, into seconds.

        A number is multiplied by `unit_s`, the seconds in its unit. If `unit_s` is None, the unit
        is seconds, or days if the number looks like a spreadsheet's serial date.
        """
        if isinstance(value, str):
            is_number = _NUMBER.fullmatch(_DIGIT_SPACING.sub("", value))
            if not is_number or _YEAR_LAST_DATE.fullmatch(value.strip()):
                return self._parse_date(name, value.strip())
        number = self.real(name, value)
        if unit_s is None:
            unit_s = 86400.0 if _MIN_SPREADSHEET_DAY < number < _MAX_SPREADSHEET_DAY else 1.0
        seconds = number * unit_s
        while _MAX_UNIX_S < seconds < 1e20:
            seconds /= 1000
        if seconds > _MAX_UNIX_S:
            raise BadValueError(f"{name} is {value!r}, which is too large for a time.")
        return seconds

    def _parse_text(self, name: str, value: str, whole: bool) -> float:
        """Parses digits with any thousands separators and decimal mark. Other text gives NaN."""
        if value.isascii() and value.isdigit():
            return float(value)
        text = _DIGIT_SPACING.sub("", value)
        if not _NUMBER.fullmatch(text):
            return math.nan
        grouped = _GROUPS_OF_THREE.fullmatch(text)
        if grouped and self._separates_thousands(name, value, text, grouped[1], whole):
            return float(text.replace(grouped[1], ""))
        # The mark that comes last is the decimal mark.
        if text.rfind(",") > text.rfind("."):
            text = text.replace(".", "").replace(",", ".")
        try:
            return float(text.replace(",", ""))
        except ValueError:
            return math.nan

    def _separates_thousands(
        self, name: str, value: str, text: str, mark: str, whole: bool
    ) -> bool:
        """Decides whether the mark in a number like "1,200" separates thousands or decimals."""
        if text.count(mark) > 1:
            return True
        is_decimal_mark = mark == ("," if self.decimal_comma else ".")
        if whole:
            # As a decimal, only a number like "1.000" would be whole.
            if not (is_decimal_mark and text.endswith("000")):
                return True
        elif is_decimal_mark or mark == ".":
            return False
        raise BadValueError(
            f"{name} is {value!r}, where {mark!r} could mark thousands or decimals. "
            "Save the numbers without thousands separators and with a decimal point."
        )

    def _parse_date(self, name: str, text: str) -> float:
        """Parses a date and time into Unix time. One that names no time zone is in UTC."""
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            from dateutil import parser

            date = _YEAR_LAST_DATE.search(text)
            try:
                if not _HAS_DAY.search(text) or len(text) > 64:
                    raise ValueError from None
                day_first = date is not None and (date["mark"] == "." or self._day_comes_first)
                moment = parser.parse(text, dayfirst=day_first, tzinfos=lambda _, offset: offset)
            except (ValueError, OverflowError, ArithmeticError):
                raise BadValueError(
                    f"{name} is {text[:60]!r}. Write seconds, or a time like 2024-01-31 09:30:00."
                ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    @cached_property
    def _day_comes_first(self) -> bool:
        """Whether this file writes the day before the month, as in "14/03/2024".

        Any day above 12 settles that. Failing that, it raises `BadValueError` if the file has
        several different dates, and assumes month first if all rows share one.
        """
        ambiguous: dict[tuple[int, int], str] = {}
        with open_text(self._path) as file:
            for line in file:
                date = _YEAR_LAST_DATE.search(line)
                if date:
                    first = int(date["first"])
                    second = int(date["second"])
                    if max(first, second) > 12:
                        return first > 12
                    ambiguous[first, second] = date[0]
        if len(ambiguous) > 1:
            example = next(iter(ambiguous.values()))
            raise BadValueError(
                f"dates like {example} could have the day or the month first. "
                "Save them as 2024-01-31."
            )
        return False
