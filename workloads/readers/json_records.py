"""Reads the values of JSON Lines, of a JSON array, or of indented objects one after another."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scheduler.errors import InferQueueError

MAX_ROW_CHARS = 4 << 20
_BETWEEN = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```)[^\n]*)*+")


def read_json_records(text: str, at: int, path: Path) -> Iterator[tuple[int, Any]]:
    """Each value from `at` on, with the line that it starts on."""
    decoder = json.JSONDecoder()
    line = 1 + text.count("\n", 0, at)
    in_array = False

    def fail(problem: str) -> InferQueueError:
        return InferQueueError(f"{path}, line {line}: {problem}")

    while (between := _BETWEEN.match(text, at)) and (start := between.end()) < len(text):
        line += text.count("\n", at, start)
        if text[start] == "[]"[in_array]:
            in_array = not in_array
            at = start + 1
            continue
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            place = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            raise fail(f"this row is not JSON ({error.msg}, {place}). Fix or remove it.") from None
        except (RecursionError, ValueError):
            raise fail("this row nests too deeply, or holds an endless number.") from None
        if at - start > MAX_ROW_CHARS:
            raise fail(f"this row is over {MAX_ROW_CHARS:,} characters.")
        yield line, value
        line += text.count("\n", start, at)
    if in_array:
        raise fail("the JSON array is never closed, so the file was cut short. Copy it again.")
