"""The loaded library: its log, calls that keep the GIL, and those that the bindings lack."""

from __future__ import annotations

import ctypes
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llama_cpp

from scheduler.core.events import Level

# The bindings' pointer types say too little to check against.
llama: Any = llama_cpp
_LEVELS: dict[int, Level] = {2: "info", 3: "warning", 4: "error"}
_NO_MEMORY = re.compile(r"to alloc|bad_alloc|out of memory|outofdevicememory", re.IGNORECASE)
POINTER = ctypes.c_void_p

log_messages: deque[tuple[Level, str]] = deque(maxlen=400)


def _log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level in _LEVELS and line.strip("."):
        log_messages.append((_LEVELS[level], line))


# Left alone, llama.cpp writes to standard error, where the screen is drawn.
callback = llama.llama_log_callback(_log)
llama.llama_log_set(callback, None)
llama.llama_backend_init()

# A plain ctypes call gives up the GIL and must win it back from the screen, token after token.
_holding_gil = ctypes.PyDLL(llama.llama_cpp._lib._name)
logits_of = _holding_gil.llama_get_logits
logits_of.argtypes = [POINTER]
logits_of.restype = POINTER
apply = _holding_gil.llama_sampler_apply
accept = _holding_gil.llama_sampler_accept
apply.argtypes = [POINTER, POINTER]
apply.restype = None
accept.argtypes = [POINTER, ctypes.c_int32]
accept.restype = None
remove = _holding_gil.llama_memory_seq_rm
remove.argtypes = [POINTER, *[ctypes.c_int32] * 3]
remove.restype = ctypes.c_bool


def native_function(name: str, returns: Any, *takes: Any) -> Any:
    """A function of llama.cpp, or of a library that it links, which the bindings leave out."""
    return ctypes.CFUNCTYPE(returns, *takes)((name, llama.llama_cpp._lib))


abort_listeners: list[
    Callable[[str], None]
] = []  # Each gets the cause, just before the process ends.


def _abort(message: bytes) -> None:
    """A CUDA error's details are logged first, and its message only says where it happened."""
    errors = [text for level, text in list(log_messages)[-8:] if level == "error"]
    cause = f"llama.cpp aborted: {' '.join((*errors, message.decode(errors='replace')))}"
    with suppress(OSError):
        os.write(2, f"{cause}\n".encode())
    for listener in abort_listeners:
        listener(cause)


_AbortCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
abort_callback = _AbortCallback(_abort)
native_function("ggml_set_abort_callback", POINTER, _AbortCallback)(abort_callback)


def attends_per_sequence() -> bool:
    """Whether the context that was just made attends to each sequence's own cells alone.

    llama.cpp says so only in its log.
    """
    said = [text for _, text in list(log_messages) if "over K/V rows" in text]
    return bool(said) and said[-1].endswith("enabled")


def ran_out_of_memory() -> bool:
    return any(level == "error" and _NO_MEMORY.search(text) for level, text in log_messages)


def last_error() -> str:
    errors = [text for level, text in log_messages if level == "error"]
    return errors[0] if errors else "it gave no reason"


def llama_cpp_commit() -> str:
    return str(native_function("ggml_commit", ctypes.c_char_p)().decode()).removesuffix("-dirty")
