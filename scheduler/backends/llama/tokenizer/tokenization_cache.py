"""Caches the tokens of long prompt passages, so that a chat's next turn tokenizes only new text."""

from __future__ import annotations

import hashlib
import threading
from array import array
from collections.abc import Callable

_MAX_CACHED_TOKENS = 16 << 20  # That is 64 MiB.


class TokenizationCache:
    """A thread-safe LRU cache from a passage's hash to its tokens.

    Clients with different cache salts (`scope`) share no entries, since one could tell by a hit's
    speed what another has sent.
    """

    def __init__(self) -> None:
        # The least recently used entry is first.
        self._entries: dict[tuple[str, bytes], array[int]] = {}
        self._num_tokens = 0
        self._lock = threading.Lock()

    def get_or_tokenize(
        self, data: bytes, scope: str, tokenize: Callable[[bytes], array[int]]
    ) -> array[int]:
        """Returns the tokens of `data`, calling `tokenize` outside the lock on a cache miss."""
        key = (scope, hashlib.sha256(data).digest())
        with self._lock:
            cached = self._entries.pop(key, None)
            if cached is not None:
                self._entries[key] = cached
                return cached
        tokens = tokenize(data)
        with self._lock:
            # Another thread may have added the same entry meanwhile.
            self._num_tokens += len(tokens) - len(self._entries.get(key, ()))
            self._entries[key] = tokens
            while self._num_tokens > _MAX_CACHED_TOKENS:
                oldest = next(iter(self._entries))
                self._num_tokens -= len(self._entries.pop(oldest))
        return tokens
