"""Initializes llama.cpp, captures its log and aborts, and binds what llama-cpp-python lacks."""

from __future__ import annotations

import ctypes
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scheduler.core.events import Level
from scheduler.errors import InferQueueError

try:
    import llama_cpp
except ModuleNotFoundError as error:
    raise InferQueueError(
        f"A local model needs llama.cpp, which is not installed ({error}). Run `make install` in "
        "the clone, or install InferQueue with pip, with its dependencies."
    ) from None

# llama-cpp-python's pointer types are too loose to type-check against.
llama: Any = llama_cpp
POINTER = ctypes.c_void_p

_GGML_LOG_LEVELS: dict[int, Level] = {2: "info", 3: "warning", 4: "error"}
_OUT_OF_MEMORY = re.compile(r"to alloc|bad_alloc|out of memory|outofdevicememory", re.IGNORECASE)
# An abort's cause includes the errors among this many of the last log lines.
_ABORT_CONTEXT_LINES = 8

# The log lines of llama.cpp that have not been turned into events yet.
log_messages: deque[tuple[Level, str]] = deque(maxlen=400)
# Each of these is called with the cause of an abort, just before the process ends.
abort_listeners: list[Callable[[str], None]] = []


def native_function(name: str, return_type: Any, *argument_types: Any) -> Any:
    """Binds a function of llama.cpp, or of a library that it links, by its symbol name."""
    return ctypes.CFUNCTYPE(return_type, *argument_types)((name, llama.llama_cpp._lib))


def _function_holding_gil(name: str, return_type: Any, *argument_types: Any) -> Any:
    """Binds a short function of llama.cpp so that calling it does not release the GIL.

    An ordinary ctypes call releases the GIL, and the worker would then have to win it back from
    the console's thread for every token.
    """
    return ctypes.PYFUNCTYPE(return_type, *argument_types)((name, llama.llama_cpp._lib))


get_logits = _function_holding_gil("llama_get_logits", POINTER, POINTER)
sampler_apply = _function_holding_gil("llama_sampler_apply", None, POINTER, POINTER)
sampler_accept = _function_holding_gil("llama_sampler_accept", None, POINTER, ctypes.c_int32)
memory_seq_rm = _function_holding_gil(
    "llama_memory_seq_rm", ctypes.c_bool, POINTER, ctypes.c_int32, ctypes.c_int32, ctypes.c_int32
)


def _on_log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    if level in _GGML_LOG_LEVELS and line.strip("."):  # Dots alone are a progress bar.
        log_messages.append((_GGML_LOG_LEVELS[level], line))


def _on_abort(message: bytes) -> None:
    # For a CUDA error, `message` only says where it happened. The details were logged before.
    recent = list(log_messages)[-_ABORT_CONTEXT_LINES:]
    errors = [text for level, text in recent if level == "error"]
    words = " ".join((*errors, message.decode(errors="replace"))).split()
    cause = f"llama.cpp aborted: {' '.join(words)}"  # The server reads one line from a child.
    with suppress(OSError):
        os.write(2, f"{cause}\n".encode())
    for listener in abort_listeners:
        listener(cause)


# By default llama.cpp logs to standard error, where the console is drawn.
log_callback = llama.llama_log_callback(_on_log)
llama.llama_log_set(log_callback, None)
llama.llama_backend_init()

_AbortCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_abort_callback = _AbortCallback(_on_abort)
native_function("ggml_set_abort_callback", POINTER, _AbortCallback)(_abort_callback)


def attends_per_sequence() -> bool:
    """Whether the latest llama.cpp context attends over each sequence's own KV cells alone.

    Otherwise attention reads every occupied cell for every token. The answer is parsed from
    llama.cpp's log, since no function reports it.
    """
    lines = [text for _, text in list(log_messages) if "over K/V rows" in text]
    return bool(lines) and lines[-1].endswith("enabled")


def ran_out_of_memory() -> bool:
    """Whether llama.cpp has logged a failed allocation since the log was last cleared."""
    return any(level == "error" and _OUT_OF_MEMORY.search(text) for level, text in log_messages)


def first_error() -> str:
    """Returns the first error in llama.cpp's log, which is the cause of any that follow."""
    errors = [text for level, text in log_messages if level == "error"]
    return errors[0] if errors else "it gave no reason"


def llama_cpp_commit() -> str:
    return str(native_function("ggml_commit", ctypes.c_char_p)().decode()).removesuffix("-dirty")
