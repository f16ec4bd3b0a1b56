"""Opens a text file however it was saved: gzipped or not, in UTF-8, UTF-16 or Windows-1252."""

from __future__ import annotations

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from scheduler.errors import InferQueueError
from scheduler.files import explain

_SNIFF_BYTES = 1 << 16
_BINARY = {b"PK\x03\x04": "a zip archive or a workbook", b"PAR1": "Parquet", b"GGUF": "a model"}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return bytes(error.object[error.start : error.end]).decode("cp1252", "replace"), error.end


codecs.register_error("windows-1252", _as_windows_1252)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a newline."""
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb", buffering=_SNIFF_BYTES))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = io.BufferedReader(stack.enter_context(gzip.open(raw)), _SNIFF_BYTES)
            head = raw.peek(_SNIFF_BYTES)
            if kind := _BINARY.get(head[:4]):
                raise InferQueueError(f"{path} is {kind}, not text. Save it as CSV or JSONL.")
            encoding = _encoding(head)
            errors = "windows-1252" if encoding == "utf-8-sig" else "replace"
            yield stack.enter_context(io.TextIOWrapper(raw, encoding, errors))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InferQueueError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InferQueueError(f"Cannot read {path}: {explain(error)}. Check the path.") from None


def numbered_lines(file: IO[str], path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Never holds more than `limit` characters of a line."""
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), start=1):
        if len(line) > limit:
            raise InferQueueError(f"{path}, line {number}: over the limit of {limit:,} characters.")
        yield number, line
