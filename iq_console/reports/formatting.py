"""Formats durations, counts and sizes as short text, and makes clients' text safe to print.

A value of None is shown as "-".
"""

from __future__ import annotations

import math
import re
import time
import unicodedata

_LINE_BREAKS_AND_TABS = re.compile(r"[\t\n\r\u2028\u2029]+")


def sanitize(text: str) -> str:
    """Returns the text on one line, with a dot for each character that a terminal would obey.

    Clients choose their own names and prompts, so escape codes and changes of writing direction
    must never reach the operator's terminal.
    """
    text = _LINE_BREAKS_AND_TABS.sub(" ", text)
    if text.isprintable():
        return text
    return "".join(map(_printable, text))


def _printable(char: str) -> str:
    if char.isprintable():
        return char
    is_space = unicodedata.category(char) == "Zs"
    return " " if is_space else "·"


def seconds(value: float | None) -> str:
    """Formats a duration in about five characters: "0.25s", "7.5s", "90s", "20m", "2.5h"."""
    if value is None:
        return "-"
    if value < 0.995:
        return f"{value:.2f}s"
    if value < 9.95:
        return f"{value:.1f}s"
    if value < 600:
        return f"{value:.0f}s"
    if value < 6000:
        return f"{value / 60:.0f}m"
    return f"{value / 3600:.1f}h"


def seconds_range(low: float, high: float) -> str:
    """Formats a range of durations in one unit, rounded outwards: "3-8s" or "2-5m"."""
    if high < 1:
        return "<1s"
    low = max(0.0, low)
    if high < 100:
        return f"{low // 1:.0f}-{_ceiling(high):.0f}s"
    if high < 6000:
        return f"{low // 60:.0f}-{_ceiling(high / 60):.0f}m"
    return f"{low // 3600:.0f}-{_ceiling(high / 3600):.0f}h"


def _ceiling(value: float) -> float:
    return math.ceil(value) if math.isfinite(value) else value


def short_count(value: float) -> str:
    """Formats a count in at most four characters or so: "950", "1.2k", "48k", "3.5M"."""
    if value < 1000:
        return f"{value:.0f}"
    if value < 9950:
        return f"{value / 1000:.1f}k"
    if value < 999_500:
        return f"{value / 1000:.0f}k"
    if value < 9.95e6:
        return f"{value / 1e6:.1f}M"
    return f"{value / 1e6:.0f}M"


def byte_size(value: float) -> str:
    """Formats a number of bytes in B, KiB, MiB or GiB."""
    for unit in ("B", "KiB", "MiB"):
        if value < 1024:
            return f"{value:.0f} {unit}"
        value /= 1024
    return f"{value:.1f} GiB"


def about(figure: object, is_estimate: object) -> str:
    """Puts a "~" before a figure if it is an estimate."""
    return f"~{figure}" if is_estimate else str(figure)


def estimates_note(estimated_tokens: int, cache_estimates: int) -> str:
    """Explains the "~" in tables of tokens, or returns "" if upstreams have told every count."""
    parts = [f"{estimated_tokens:,} of the prompt and output tokens"] if estimated_tokens else []
    if cache_estimates:
        parts.append(f"the cache hits of {cache_estimates:,} of the requests")
    return (
        f"~: estimated, since no upstream reported them: {', and '.join(parts)}." if parts else ""
    )


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def percent_of(part: float, whole: float) -> str:
    """Formats `part` as a percentage of `whole`, or as "-" if `whole` is 0."""
    return percent(part / whole if whole else None)


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"


def slots(count: int, auto: bool) -> str:
    """Formats the batch size limit: "4 slots", or "up to 64 slots" under `--slots auto`."""
    text = "1 slot" if count == 1 else f"{count} slots"
    return f"up to {text}" if auto else text


def time_of_day(unix_s: float) -> str:
    """Formats a Unix time as local HH:MM:SS. A damaged recording's absurd time is clamped."""
    return time.strftime("%H:%M:%S", time.localtime(min(unix_s, 2e11)))


def stopwatch(elapsed_s: float) -> str:
    """Formats elapsed time as M:SS, or as H:MM:SS from an hour on."""
    minutes, rest_s = divmod(int(max(0.0, elapsed_s)), 60)
    if minutes < 60:
        return f"{minutes}:{rest_s:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{rest_s:02}"
