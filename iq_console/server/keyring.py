"""Adds keys to the config and removes them. The rest of its text, its owner and its mode stay."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import msgspec

from iq_console.api.config import FORMAT, Config, Key, digest, parse_config, read_config_text
from scheduler.errors import InferQueueError
from scheduler.files import explain, replacing

_TABLE_START = re.compile(r"^(?=[ \t]*\[)", re.MULTILINE)


def add_key(path: Path, **fields: object) -> str:
    """Returns the key. The config gets only its hash."""
    secret = f"iq-{secrets.token_urlsafe(32)}"
    given = {name: value for name, value in fields.items() if value is not None}
    entry = {"tenant": given.pop("tenant"), "sha256": digest(secret), **given}
    try:
        msgspec.convert(entry, Key)
    except msgspec.ValidationError as error:
        raise InferQueueError(f"Cannot make that key: {error}.") from None
    lines = (f"{name} = {msgspec.json.encode(value).decode()}\n" for name, value in entry.items())
    _edit(path, lambda text, _: f"{text.rstrip()}\n\n[[keys]]\n{''.join(lines)}")
    return secret


def revoke_keys(path: Path, tenant: str, starting: str = "") -> tuple[list[Key], Config]:
    """Those of a tenant whose hash has that start. Returns them, and what is left."""
    doomed: list[Key] = []

    def revoke(text: str, config: Config) -> str:
        doomed.extend(
            k for k in config.keys if k.tenant == tenant and k.sha256.startswith(starting)
        )
        if not doomed:
            raise InferQueueError(
                f"{path} has no such key of {tenant!r}. `iq-console keys` lists them."
            )
        for key in doomed:
            text = _without(text, key)
        if list(parse_config(text, path).keys) != [k for k in config.keys if k not in doomed]:
            raise InferQueueError(f"{path} is laid out unusually. Remove the key in an editor.")
        return text

    read_config_text(path)
    left = _edit(path, revoke)
    return doomed, left


def _without(text: str, key: Key) -> str:
    """Comments on lines of their own stay, since they may be about the next entry."""
    tables = _TABLE_START.split(text)
    for i, table in enumerate(tables):
        if re.match(r"\s*\[\[", table) and re.search(f"(?m)^[^#\n]*{key.sha256}", table):
            tables[i] = "".join(re.findall(r"(?m)^[ \t]*#.*\n?", table))
    return re.sub(rf"\{{[^{{}}]*{key.sha256}[^{{}}]*\}}[ \t]*,?", "", "".join(tables))  # inline


def _edit(path: Path, change: Callable[[str, Config], str]) -> Config:
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # or two commands at once would lose one's key
            text = read_config_text(path) if target.exists() else f"version = {FORMAT}\n"
            text = change(text, parse_config(text, path))
            config = parse_config(text, path)
            with replacing(target) as draft:
                draft.touch(0o600)
                draft.write_text(text, "utf-8")
                draft.chmod(target.stat().st_mode if target.exists() else 0o600)
        finally:
            os.close(folder)
    except OSError as error:
        raise InferQueueError(f"Cannot write {path}: {explain(error)}.") from None
    return config
