"""Splits a JSON workload into its objects, whether it is JSON Lines, an array or pretty-printed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scheduler.errors import InferQueueError

MAX_ROW_CHARS = 4 << 20
# Between two records there may be spaces, commas, byte order marks, comments and Markdown fences.
_SEPARATOR = re.compile(r"(?:[\s,\ufeff\x1a]+|(?:#|//|```)[^\n]*)*+")


def read_json_records(text: str, position: int, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value in a text from `position` on, with the line that it starts on.

    For an array at the top level, its items are yielded one by one.
    """
    decoder = json.JSONDecoder()
    line = 1 + text.count("\n", 0, position)
    in_array = False

    def bad_row(problem: str) -> InferQueueError:
        return InferQueueError(f"{path}, line {line}: {problem}")

    while True:
        separator = _SEPARATOR.match(text, position)
        start = separator.end() if separator else position
        if start >= len(text):
            break
        line += text.count("\n", position, start)
        if text[start] == ("]" if in_array else "["):
            in_array = not in_array
            position = start + 1
            continue
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}"
            problem = f"this row is not JSON ({error.msg}, {where}). Fix or remove it."
            raise bad_row(problem) from None
        except (RecursionError, ValueError):
            raise bad_row("this row nests too deeply, or holds an endless number.") from None
        if position - start > MAX_ROW_CHARS:
            raise bad_row(f"this row is over {MAX_ROW_CHARS:,} characters.")
        yield line, value
        line += text.count("\n", start, position)
    if in_array:
        raise bad_row("the JSON array is never closed, so the file was cut short. Copy it again.")
