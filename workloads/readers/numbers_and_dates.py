"""Numbers, times and flags as people and spreadsheets spell them."""

from __future__ import annotations

import math
import re
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from scheduler.core.length_distribution import MAX_TOKENS
from scheduler.text_file_reader import open_text

_SPACES = re.compile(r"[\s'’]")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
_NUMBER = re.compile(r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?")
_DATE = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-])(\d\d?)\2(?:\d{4}|\d\d)(?![\d/.-])")
_HAS_DAY = re.compile(r"\d[/.-]\d\d?[/.-]\d|[A-Za-z]{3}|\d{8}")
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "falsch", "faux"), False),
}
_MISSING = {"", "null", "none", "na", "n/a", "#n/a", "nan", "-"}


class BadValueError(Exception):
    pass


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _MISSING)


def _shown(value: Any) -> str:
    return repr(value)[:60] if isinstance(value, str | float) else f"a {type(value).__name__}"


def parse_bool(name: str, value: Any) -> bool:
    if (found := _FLAGS.get(str(value).strip().lower())) is None:
        raise BadValueError(f"{name} is {_shown(value)}. Write true or false.")
    return found


class NumberParser:
    """One file's spelling of numbers and dates."""

    def __init__(self, path: Path) -> None:
        self.decimal_comma = False  # as a semicolon between cells suggests
        self._path = path

    def real(self, name: str, value: Any, whole: bool = False) -> float:
        number = math.nan
        if isinstance(value, str):
            number = self._parse(name, value, whole)
        elif isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300:
            number = float(value)
        if not 0 <= number < math.inf:
            shown = repr(value)[:60]
            raise BadValueError(f"{name} is {shown}. Write a number that is not negative.")
        return number

    def _parse(self, name: str, value: str, whole: bool) -> float:
        if value.isascii() and value.isdigit():
            return float(value)
        text = _SPACES.sub("", value)
        if not _NUMBER.fullmatch(text):
            return math.nan
        if grouped := _GROUPED.fullmatch(text):
            mark = grouped[1]
            once = text.count(grouped[1]) == 1
            decimal_mark = mark == ("," if self.decimal_comma else ".")
            if not once or (whole and not (decimal_mark and text.endswith("000"))):
                return float(text.replace(mark, ""))
            if whole or (mark == "," and not decimal_mark):
                raise BadValueError(
                    f"{name} is {value!r}, where {mark!r} could mark thousands or decimals. "
                    "Save the numbers without thousands separators and with a decimal point."
                )
        if text.rfind(",") > text.rfind("."):
            text = text.replace(".", "").replace(",", ".")
        try:
            return float(text.replace(",", ""))
        except ValueError:
            return math.nan

    def tokens(self, name: str, value: Any) -> int:
        number = self.real(name, value, whole=True)
        if number != int(number) or number > MAX_TOKENS:
            raise BadValueError(f"{name} is {value!r}. Write a whole number up to {MAX_TOKENS:,}.")
        return int(number)

    def seconds(self, name: str, value: Any, unit_s: float | None) -> float:
        """A number of `unit_s`, or a date. With no unit, a number's size says what it counts."""
        if isinstance(value, str) and not _NUMBER.fullmatch(_SPACES.sub("", value)):
            return self._moment(name, value.strip())
        if isinstance(value, str) and _DATE.fullmatch(value.strip()):
            return self._moment(name, value.strip())
        number = self.real(name, value)
        if unit_s is None:
            # A spreadsheet counts days from 1900; a clock counts seconds or less from 1970.
            unit_s = 86400.0 if 36526 < number < 73051 else 1.0
        seconds = number * unit_s
        while 1e11 < seconds < 1e20:
            seconds /= 1000
        if seconds > 1e11:
            raise BadValueError(f"{name} is {value!r}, which is too large for a time.")
        return seconds

    def _moment(self, name: str, text: str) -> float:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            from dateutil import parser

            date = _DATE.search(text)
            try:
                if not _HAS_DAY.search(text) or len(text) > 64:
                    raise ValueError from None
                day_first = date is not None and (date[2] == "." or self._day_first)
                moment = parser.parse(text, dayfirst=day_first, tzinfos=lambda _, offset: offset)
            except (ValueError, OverflowError, ArithmeticError):
                raise BadValueError(
                    f"{name} is {text[:60]!r}. Write seconds, or a time like 2024-01-31 09:30:00."
                ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    @cached_property
    def _day_first(self) -> bool:
        """Any date past the 12th settles it, and with a single date it makes no difference."""
        seen: dict[tuple[int, int], str] = {}
        with open_text(self._path) as file:
            for line in file:
                if date := _DATE.search(line):
                    first = int(date[1])
                    second = int(date[3])
                    if max(first, second) > 12:
                        return first > 12
                    seen[first, second] = date[0]
        if len(seen) > 1:
            raise BadValueError(
                f"dates like {next(iter(seen.values()))} could have the day or the month first. "
                "Save them as 2024-01-31."
            )
        return False
