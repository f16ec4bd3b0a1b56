"""Runs native code that recurses on a client's input, where a usual stack would overflow."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from scheduler.errors import RequestError

Returned = TypeVar("Returned")
_SPARE_BYTES = 2 << 20  # of any thread's own stack
_sizing = threading.Lock()


def with_stack(size_bytes: int, call: Callable[[], Returned]) -> Returned:
    """Only the part that is used takes memory, and it is given back with the thread."""
    if size_bytes <= _SPARE_BYTES:
        return call()
    with ThreadPoolExecutor(1) as thread:
        with _sizing:  # the size is a setting of the whole process
            usual = threading.stack_size((size_bytes // _SPARE_BYTES + 2) * _SPARE_BYTES)
            try:
                result = thread.submit(call)
            except RuntimeError:
                raise RequestError("The server lacks the memory for it. Send less.") from None
            finally:
                threading.stack_size(usual)
        return result.result()
