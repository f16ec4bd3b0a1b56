"""Remembers the tokens of long parts of prompts, so that a turn tokenizes only what is new."""

from __future__ import annotations

import hashlib
import threading
from array import array
from collections.abc import Callable

_MOST_TOKENS = 16 << 20


class TokenizationCache:
    """Any thread may call it. Scopes are kept apart, since a hit can be told by its speed."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, bytes], array[int]] = {}  # least recently used first
        self._tokens = 0
        self._lock = threading.Lock()

    def get_or_tokenize(
        self, data: bytes, scope: str, tokenize: Callable[[bytes], array[int]]
    ) -> array[int]:
        key = scope, hashlib.sha256(data).digest()
        with self._lock:
            if (found := self._parts.pop(key, None)) is not None:
                self._parts[key] = found
                return found
        made = tokenize(data)
        with self._lock:
            self._tokens += len(made) - len(self._parts.get(key, ()))
            self._parts[key] = made
            while self._tokens > _MOST_TOKENS:
                self._tokens -= len(self._parts.pop(next(iter(self._parts))))
        return made
