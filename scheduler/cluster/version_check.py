"""Checks that a node runs the same InferQueue as the server, since the two exchange pickles."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from pathlib import Path

import scheduler

# This completes an error message that begins by naming the node.
VERSION_MISMATCH = "has another InferQueue than the server's, or none. Install the same one there"


@cache
def source_digest() -> str:
    """Returns a digest of this package's source code as it is installed on this node."""
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(Path(scheduler.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def inspect_node() -> tuple[str, bool]:
    """Returns a hash of this node's InferQueue code, and whether its Ray requires an auth token."""
    return source_digest(), os.environ.get("RAY_AUTH_MODE", "").lower() == "token"
