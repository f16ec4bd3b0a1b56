"""Figures and people's text, made fit to show."""

from __future__ import annotations

import re
import time
import unicodedata

_WHITESPACE = re.compile(r"[\t\n\r\u2028\u2029]+")


def sanitize(text: str) -> str:
    """One line, with each control or direction character shown as a mark and not obeyed."""
    text = _WHITESPACE.sub(" ", text)
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else " " if unicodedata.category(char) == "Zs" else "·"
        for char in text
    )


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 0.995:
        return f"{value:.2f}s"
    if value < 9.95:
        return f"{value:.1f}s"
    if value < 600:
        return f"{value:.0f}s"
    return f"{value / 60:.0f}m" if value < 6000 else f"{value / 3600:.1f}h"


def seconds_range(low: float, high: float) -> str:
    low = max(0.0, low)
    high = max(0.0, high)
    if high < 1:
        return "<1s"
    unit, name = (1, "s") if high < 100 else (60, "m") if high < 6000 else (3600, "h")
    return f"{low // unit:.0f}-{-(-high // unit):.0f}{name}"


def short_count(value: float) -> str:
    if value < 1000:
        return f"{value:.0f}"
    if value >= 999_500:
        return f"{value / 1e6:.1f}M" if value < 9.95e6 else f"{value / 1e6:.0f}M"
    return f"{value / 1000:.1f}k" if value < 9950 else f"{value / 1000:.0f}k"


def byte_size(value: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if value < 1024:
            return f"{value:.0f} {unit}"
        value /= 1024
    return f"{value:.1f} GiB"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def slots(count: int, auto: bool) -> str:
    """Word the limit on running requests: "4 slots", or "up to 64 slots" under `--slots auto`."""
    text = "1 slot" if count == 1 else f"{count} slots"
    return f"up to {text}" if auto else text


def time_of_day(unix_s: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(min(unix_s, 2e11)))


def stopwatch(value: float) -> str:
    minutes, rest = divmod(int(max(0.0, value)), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
    )
