"""Runs native code on a large stack, so that deep recursion on a client's input cannot crash it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from scheduler.errors import RequestError

T = TypeVar("T")

# Any thread is assumed to have this much of its stack free.
_SAFE_STACK_BYTES = 2 << 20
# `threading.stack_size` is a setting of the whole process.
_stack_size_lock = threading.Lock()


def call_with_stack(size_bytes: int, call: Callable[[], T]) -> T:
    """Runs `call` with at least `size_bytes` of stack, on a new thread if that is necessary.

    Only the part of the stack that is used takes memory, and it is freed with the thread.
    """
    if size_bytes <= _SAFE_STACK_BYTES:
        return call()
    rounded_bytes = (size_bytes // _SAFE_STACK_BYTES + 2) * _SAFE_STACK_BYTES
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            previous_bytes = threading.stack_size(rounded_bytes)
            try:
                future = thread.submit(call)
            except RuntimeError:
                raise RequestError(
                    "The server lacks the memory for this input. Send less."
                ) from None
            finally:
                threading.stack_size(previous_bytes)
        return future.result()
