"""The address of an upstream, and its API key."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class UpstreamAddress:
    """Where an upstream is, and the API key that it wants. Only `key` is secret."""

    url: str  # The server's root, with no `/v1`, no final slash and no credentials.
    key: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        """The upstream's name as a replica, such as "127.0.0.1:11434", which has no slash."""
        return self.url.partition("://")[2].replace("/", "~")
