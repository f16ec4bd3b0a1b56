"""The address of an upstream, and its API key."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from scheduler.errors import InferQueueError

_URL = re.compile(
    r"(?:(?P<scheme>https?)://)?"
    r"(?P<host>(?!\d+(?:[:/]|$))[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|\[[0-9a-f:.]+\])"
    r"(?::(?P<port>\d{1,5}))?"
    r"(?P<path>(?:/[\w.%+=,-]+)*?)"
    # A URL that is copied from a client or from a `curl` command has more than the server's root.
    r"(?:/v1(?:/models|/completions|/chat/completions)?|/api/(?:tags|chat|generate))?/*",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class UpstreamAddress:
    """Where an upstream is, and the API key that it wants. Only `key` is secret."""

    url: str  # The server's root, with no `/v1`, no final slash and no credentials.
    key: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        """The upstream's name as a replica, such as "127.0.0.1:11434", which has no slash."""
        return self.url.partition("://")[2].replace("/", "~")


def parse_upstream_url(text: str, where: str) -> str:
    """Returns the `UpstreamAddress.url` for what the operator has typed, or raises.

    `where` names the flag or the setting. The error does not quote the text, which may hold a key.
    """
    if "@" in text or "?" in text:
        raise InferQueueError(
            f"{where} takes no user, password or query, since the URL is shown and recorded. Give "
            "the upstream's API key with --upstream-key-file, or as `upstream_key` in the config."
        )
    match = _URL.fullmatch(text.strip()) if len(text) <= 512 else None
    if match is None or not 0 < int(match["port"] or 80) < 65536:
        raise InferQueueError(f"{where} must be a server's URL, such as http://127.0.0.1:11434.")
    port = f":{int(match['port'])}" if match["port"] else ""
    return f"{match['scheme'] or 'http'}://{match['host']}{port}".lower() + match["path"]
