"""What is asked of a box before any model goes there."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from pathlib import Path

import scheduler


@cache
def build() -> str:
    """Of this package's source. Only processes with the same one understand each other."""
    digest = hashlib.blake2b(digest_size=8)
    for path in sorted(Path(scheduler.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def introduce() -> tuple[str, bool]:
    """This box's build, and whether Ray asks for a token here."""
    return build(), os.environ.get("RAY_AUTH_MODE", "").lower() == "token"
