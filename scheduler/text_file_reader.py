"""Opens a text file however it was saved: gzipped or not, in Unicode or a Windows code page."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error

MAX_BYTES = 2 << 30
_MIN_EXPANDED_BYTES = 256 << 20
_EXPANSION = 20
_BINARY = {b"PK\x03\x04": "a zip archive or a workbook", b"PAR1": "Parquet", b"GGUF": "a model"}
# The Latin code pages other than Western Europe's are left out. With them, a file whose only accent
# is in "naïve" reads as Polish or Lithuanian.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp932", "gb18030", "big5hkscs", "cp949"),
)


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InferQueueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InferQueueError(
            f"Cannot read {path}: {describe_os_error(error)}. Check the path."
        ) from None


def open_text(path: Path, limit: int = MAX_BYTES) -> io.TextIOWrapper:
    with open_binary(path) as file:
        return decode_file(file, path, limit)


def decode_file(file: io.BufferedReader, path: Path, limit: int = MAX_BYTES) -> io.TextIOWrapper:
    """It is held in memory. Every kind of line ending reads as a newline."""
    import chardet  # It is slow to import, and `replay` does not need it.

    head = file.peek(4)[:4]
    size = path.stat().st_size
    if kind := _BINARY.get(head):
        raise InferQueueError(f"{path} is {kind}, not text. Save it as CSV or JSONL.")
    limit = min(limit, max(_MIN_EXPANDED_BYTES, _EXPANSION * size))
    packed = head[:2] == b"\x1f\x8b"
    with gzip.open(file) if packed else file as source:
        data = source.read(limit + 1) if size <= limit else b""
    if max(size, len(data)) > limit:
        raise InferQueueError(
            f"{path} {'expands to' if packed else 'is'} over the limit of {limit >> 20:,} MiB. "
            f"Use a part of it{', or unpack it first' * packed}."
        )
    encoding = chardet.detect(
        data,
        max_bytes=max(1, len(data)),
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise InferQueueError(
            f"{path} is not a text file, or its encoding is unknown. Save it as UTF-8."
        )
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InferQueueError(
            f"{path} is cut short or damaged at byte {error.start:,}, as {encoding} text. "
            "Copy it again, or save it as UTF-8."
        ) from None
    return io.TextIOWrapper(io.BytesIO(data), encoding)


def encoding_warning(file: io.TextIOWrapper, path: Path) -> str | None:
    """A file does not name its code page, so a few words of it can be taken for another's."""
    if file.encoding.startswith(("ascii", "utf")):
        return None
    return f"{path} is not Unicode, and is read as {file.encoding}. To be sure, save it as UTF-8."


def numbered_lines(file: IO[str], path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Never holds more than `limit` characters of a line."""
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
        if len(line) > limit:
            raise InferQueueError(f"{path}, line {number}: over the limit of {limit:,} characters.")
        yield number, line
