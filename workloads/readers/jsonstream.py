"""Streams the values of JSON Lines, of a JSON array, or of indented objects one after another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scheduler.errors import InferQueueError

MAX_ROW_CHARS = 4 << 20
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//)[^\n]*\n)*")
_CUT_NEAR_END = 8  # a value cut by the end of a chunk fails within this many characters of it


def json_values(chunks: Iterator[str], line: int, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value, with the line that it starts on."""
    decoder = json.JSONDecoder()
    text, at, in_array, exhausted = "", 0, False, False

    def fail(problem: str) -> InferQueueError:
        return InferQueueError(f"{path}, line {line}: {problem}")

    def advance(to: int) -> None:
        nonlocal at, line
        line += text.count("\n", at, to)
        at = to

    def refill() -> None:
        nonlocal text, at, exhausted
        if len(text) - at > MAX_ROW_CHARS:
            raise fail(f"this row is over {MAX_ROW_CHARS:,} characters.")
        chunk = next(chunks, "")
        text, at, exhausted = text[at:] + (chunk or "\n"), 0, not chunk

    while True:
        between = _BETWEEN.match(text, at)
        advance(between.end() if between else at)
        if at == len(text) or (text[at] in "#/" and not exhausted and "\n" not in text[at:]):
            if exhausted:
                break
            refill()
        elif text[at] == "[]"[in_array]:
            in_array = not in_array
            advance(at + 1)
        else:
            try:
                value, end = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                cut = error.pos >= len(text) - _CUT_NEAR_END or "Unterminated" in error.msg
                if cut and not exhausted:
                    refill()
                    continue
                where = line + text.count("\n", at, error.pos)
                place = f"column {error.colno}" if where == line else f"line {where}"
                raise fail(
                    f"this row is not JSON ({error.msg}, {place}). Fix or remove it."
                ) from None
            except (RecursionError, ValueError):
                raise fail("this row nests too deeply, or holds an endless number.") from None
            yield line, value
            advance(end)
    if in_array:
        raise fail("the JSON array is never closed, so the file was cut short. Copy it again.")
