"""Reads a user's text file, gzipped or not, in any Unicode encoding or a Windows code page."""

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
# To stop a gzip bomb, a file may expand by this factor, or to this size if that is more.
_MAX_EXPANSION = 20
_MIN_EXPANDED_BYTES = 256 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_BINARY_FORMATS_BY_MAGIC = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "Parquet",
    b"GGUF": "a model",
}
_UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Western Europe's is the only Latin code page here. With the others, a file whose only accent is in
# "naïve" would be detected as Polish or Lithuanian.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "big5hkscs", "cp949")


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a file, and turns any read or gzip error inside the block into an `InferQueueError`."""
    try:
        with path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InferQueueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        cause = describe_os_error(error)
        raise InferQueueError(f"Cannot read {path}: {cause}. Check the path.") from None


def open_text(path: Path, limit: int = MAX_BYTES) -> io.TextIOWrapper:
    """Loads a text file of up to `limit` bytes into memory, and detects its encoding."""
    with open_binary(path) as file:
        return decode_file(file, path, limit)


def decode_file(file: io.BufferedReader, path: Path, limit: int = MAX_BYTES) -> io.TextIOWrapper:
    """Loads an open binary file into memory, and returns a text stream of its content.

    The file is unzipped if need be, its encoding is detected, and all line endings become newlines.
    """
    data = _read_and_unzip(file, path, limit)
    return io.TextIOWrapper(io.BytesIO(data), _detect_encoding(data, path))


def encoding_warning(file: io.TextIOWrapper, path: Path) -> str | None:
    """Returns a warning if a file was not Unicode, since its encoding may be guessed wrong."""
    if file.encoding.startswith(("ascii", "utf")):
        return None
    return f"{path} is not Unicode, and is read as {file.encoding}. To be sure, save it as UTF-8."


def numbered_lines(file: IO[str], path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Yields a file's lines with their numbers, and fails at a line of over `limit` characters."""
    number = 0
    while line := file.readline(limit + 1):
        number += 1
        if len(line) > limit:
            raise InferQueueError(f"{path}, line {number}: over the limit of {limit:,} characters.")
        yield number, line


def _read_and_unzip(file: io.BufferedReader, path: Path, limit: int) -> bytes:
    magic = file.peek(4)[:4]
    size = path.stat().st_size
    binary_format = _BINARY_FORMATS_BY_MAGIC.get(magic)
    if binary_format:
        raise InferQueueError(f"{path} is {binary_format}, not text. Save it as CSV or JSONL.")
    limit = min(limit, max(_MIN_EXPANDED_BYTES, _MAX_EXPANSION * size))
    is_gzip = magic.startswith(_GZIP_MAGIC)
    if size <= limit:
        with gzip.open(file) if is_gzip else file as source:
            data = source.read(limit + 1)
        if len(data) <= limit:
            return data
    over = f"over the limit of {limit >> 20:,} MiB"
    if is_gzip:
        raise InferQueueError(f"{path} expands to {over}. Use a part of it, or unpack it first.")
    raise InferQueueError(f"{path} is {over}. Use a part of it.")


def _detect_encoding(data: bytes, path: Path) -> str:
    """Returns the name of an encoding that decodes all of `data`, or raises InferQueueError."""
    import chardet  # It is slow to import, and `replay` does not need it.

    encoding = chardet.detect(
        data,
        max_bytes=max(1, len(data)),
        include_encodings=(*_UNICODE_ENCODINGS, *_CODE_PAGES),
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
    return encoding
