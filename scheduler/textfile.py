"""Opens a text file however it was saved: gzipped or not, in UTF-8, UTF-16 or Windows-1252."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from scheduler.errors import InferQueueError
from scheduler.files import explain

MAX_BYTES = 2 << 30
_MIN_EXPANDED_BYTES, _EXPANSION = 256 << 20, 20
_BINARY = {b"PK\x03\x04": "a zip archive or a workbook", b"PAR1": "Parquet", b"GGUF": "a model"}
# By preference, each with the most mess that its text may show. Nearly any bytes decode as one of
# the last three, and so those must read like a language.
_ENCODINGS = {"utf_8": 3.0, "utf_16": 3.0, "cp1252": 1.1, "utf_16_le": 0.2, "utf_16_be": 0.2}


@contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InferQueueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InferQueueError(f"Cannot read {path}: {explain(error)}. Check the path.") from None


def open_text(path: Path, limit: int = MAX_BYTES) -> IO[str]:
    with reading(path) as file:
        return text_of(file, path, limit)


def text_of(file: io.BufferedReader, path: Path, limit: int = MAX_BYTES) -> IO[str]:
    """It is held in memory. Every kind of line ending reads as a newline."""
    head, size = file.peek(4)[:4], path.stat().st_size
    if kind := _BINARY.get(head):
        raise InferQueueError(f"{path} is {kind}, not text. Save it as CSV or JSONL.")
    limit, packed = min(limit, max(_MIN_EXPANDED_BYTES, _EXPANSION * size)), head[:2] == b"\x1f\x8b"
    with gzip.open(file) if packed else file as source:
        data = source.read(limit + 1) if size <= limit else b""
    if max(size, len(data)) > limit:
        raise InferQueueError(
            f"{path} {'expands to' if packed else 'is'} over the limit of {limit >> 20:,} MiB. "
            f"Use a part of it{', or unpack it first' * packed}."
        )
    found = from_bytes(
        data, steps=20, threshold=3.0, cp_isolation=list(_ENCODINGS), preemptive_behaviour=False
    )
    mess = {name: match.chaos for match in found for name in match.could_be_from_charset}
    for encoding, most in _ENCODINGS.items():
        if encoding in mess and mess[encoding] <= most:
            return io.TextIOWrapper(io.BytesIO(data), encoding.replace("utf_8", "utf_8_sig"))
    raise InferQueueError(
        f"{path} is not a text file, or its encoding is not UTF-8, UTF-16 or Windows-1252. "
        "Save it as UTF-8."
    )


def numbered_lines(file: IO[str], path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Never holds more than `limit` characters of a line."""
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
        if len(line) > limit:
            raise InferQueueError(f"{path}, line {number}: over the limit of {limit:,} characters.")
        yield number, line
