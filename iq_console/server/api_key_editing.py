"""Adds keys to the config and removes them. The rest of its text, its owner and its mode stay."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Array, Comment

from iq_console.config.config_file import (
    CONFIG_VERSION,
    ApiKey,
    Config,
    hash_api_key,
    parse_config,
    read_config_text,
)
from iq_console.config.error_messages import find_entry_problem
from scheduler.errors import InferQueueError
from scheduler.file_utils import atomic_write, describe_os_error

LIMITS = ("requests_per_minute", "tokens_per_minute", "concurrency")
# tomlkit gathers all [[keys]] tables in one place, which would part them and the tables between
# them from their comments. So it is given the text one [[keys]] table at a time.
_KEY_HEADING = re.compile(r"^(?=[ \t]*\[\[)", re.MULTILINE)


def add_key(path: Path, tenant: str, **fields: object) -> str:
    """Returns the key. The config gets only its hash.

    A field that is None is taken from the tenant's other keys, and a limit of 0 is no limit.
    """
    secret = f"iq-{secrets.token_urlsafe(32)}"
    given = {name: value for name, value in fields.items() if value is not None}

    def add(text: str, config: Config) -> str:
        inherited = {} if given.get("metrics") else _inherited(config, tenant, given)
        own = {name: value for name, value in given.items() if value}
        entry = {"tenant": tenant, "sha256": hash_api_key(secret), **inherited, **own}
        if problem := find_entry_problem(entry, ApiKey, "of a key", {}):
            raise InferQueueError(problem)
        document = tomlkit.parse(text)
        if isinstance(inline := document.get("keys"), Array):
            inline.append(entry)
            return document.as_string()
        return f"{text.rstrip()}\n\n{tomlkit.dumps({'keys': [entry]})}".lstrip()

    _edit(path, add)
    return secret


def _inherited(config: Config, tenant: str, given: Mapping[str, object]) -> dict[str, Any]:
    """The settings of a tenant's newest key, with the lowest of each limit among all its keys."""
    if not (keys := [key for key in config.client_keys if key.tenant == tenant]):
        return {}
    settings = msgspec.to_builtins(keys[-1])
    for name in LIMITS:
        if limits := [limit for key in keys if (limit := getattr(key, name))]:
            settings |= {name: min(limits), "shares_limits": True}
    return {name: v for name, v in settings.items() if name not in ("tenant", "sha256", *given)}


def revoke_keys(path: Path, tenant: str, starting: str = "") -> tuple[list[ApiKey], Config]:
    """Those of a tenant whose hash has that start. Returns them, and what is left."""
    revoked: list[ApiKey] = []

    def revoke(text: str, config: Config) -> str:
        revoked.extend(
            k for k in config.keys if k.tenant == tenant and k.sha256.startswith(starting)
        )
        if not revoked:
            raise InferQueueError(
                f"{path} has no such key of {tenant!r}. `iq-console keys` lists them."
            )
        hashes = {key.sha256 for key in revoked}
        text = "".join(_without(part, hashes) for part in _KEY_HEADING.split(text))
        return (
            text if text.strip() else f"version = {CONFIG_VERSION}\n"
        )  # A server ignores an empty file.

    read_config_text(path)
    left = _edit(path, revoke)
    return revoked, left


def _without(text: str, hashes: set[str]) -> str:
    """Comments on lines of their own stay, since they may be about the next entry."""
    document = tomlkit.parse(text)
    keys = document.get("keys", [])
    comments = []
    for index in reversed(range(len(keys))):
        if keys[index]["sha256"] not in hashes:
            continue
        if isinstance(keys, AoT):
            comments = [item for _, item in keys[index].value.body if isinstance(item, Comment)]
            del document["keys"]
        else:
            del keys[index]
    return "".join(comment.as_string() for comment in comments) + document.as_string()


def _edit(path: Path, change: Callable[[str, Config], str]) -> Config:
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # or two commands at once would lose one's key
            text = read_config_text(path) if target.exists() else f"version = {CONFIG_VERSION}\n"
            text = change(text, parse_config(text, path))
            config = parse_config(text, path)
            with atomic_write(target) as draft:
                draft.touch(0o600)
                draft.write_text(text, "utf-8")
                draft.chmod(target.stat().st_mode if target.exists() else 0o600)
        finally:
            os.close(folder)
    except TOMLKitError:
        raise InferQueueError(f"{path} is laid out unusually. Change it in an editor.") from None
    except OSError as error:
        raise InferQueueError(f"Cannot write {path}: {describe_os_error(error)}.") from None
    return config
