"""Adds API keys to the config file and revokes them, keeping its comments, owner and mode."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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
_MINIMAL_CONFIG = f"version = {CONFIG_VERSION}\n"
# tomlkit gathers all [[keys]] tables in one place, which would move the tables between them away
# from their comments. So the text is split before each [[keys]] heading, and edited in parts.
_BEFORE_KEY_HEADING = re.compile(r"^(?=[ \t]*\[\[)", re.MULTILINE)


def add_key(path: Path, tenant: str, **fields: object) -> str:
    """Creates an API key for a tenant, and returns its secret. The config gets only its hash.

    A field that is None is inherited from the tenant's other keys, and a limit of 0 means no limit.
    """
    secret = f"iq-{secrets.token_urlsafe(32)}"
    given = {name: value for name, value in fields.items() if value is not None}

    def with_new_key(text: str, config: Config) -> str:
        entry: dict[str, object] = {"tenant": tenant, "sha256": hash_api_key(secret)}
        if not given.get("metrics"):
            entry |= _inherited_fields(config, tenant, given)
        entry |= {name: value for name, value in given.items() if value}
        problem = find_entry_problem(entry, ApiKey, "of a key", {})
        if problem:
            raise InferQueueError(problem)
        document = tomlkit.parse(text)
        existing = document.get("keys")
        if isinstance(existing, Array):  # The file has the form `keys = [{...}, {...}]`.
            existing.append(entry)
            return document.as_string()
        return f"{text.rstrip()}\n\n{tomlkit.dumps({'keys': [entry]})}".lstrip()

    _edit_config(path, with_new_key)
    return secret


def _inherited_fields(config: Config, tenant: str, given: Mapping[str, object]) -> dict[str, Any]:
    """Returns the settings that a tenant's new API key inherits from its existing keys.

    They are those of its newest key, with the lowest rate limits of any of its keys.
    """
    keys = [key for key in config.client_keys if key.tenant == tenant]
    if not keys:
        return {}
    fields = msgspec.to_builtins(keys[-1])
    for name in LIMITS:
        limits = [getattr(key, name) for key in keys if getattr(key, name)]
        if limits:
            fields |= {name: min(limits), "shares_limits": True}
    not_inherited = {"tenant", "sha256", *given}
    return {name: value for name, value in fields.items() if name not in not_inherited}


def revoke_keys(path: Path, tenant: str, id_prefix: str = "") -> tuple[list[ApiKey], Config]:
    """Removes a tenant's API keys from the config file, and returns them and the new config.

    With `id_prefix`, only the keys whose hash starts with that are removed.
    """
    revoked: list[ApiKey] = []

    def without_revoked_keys(text: str, config: Config) -> str:
        revoked.extend(
            key for key in config.keys if key.tenant == tenant and key.sha256.startswith(id_prefix)
        )
        if not revoked:
            raise InferQueueError(
                f"{path} has no such key of {tenant!r}. `iq-console keys` lists them."
            )
        hashes = {key.sha256 for key in revoked}
        text = "".join(_remove_keys(part, hashes) for part in _BEFORE_KEY_HEADING.split(text))
        return text if text.strip() else _MINIMAL_CONFIG  # A server ignores an empty file.

    read_config_text(path)  # This raises for a missing file, which an edit would create.
    remaining = _edit_config(path, without_revoked_keys)
    return revoked, remaining


def _remove_keys(text: str, hashes: set[str]) -> str:
    """Removes the API keys with these hashes from TOML text that has at most one [[keys]] table.

    Comments on lines of their own stay, since they may be about the next entry.
    """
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


def _edit_config(path: Path, edit: Callable[[str, Config], str]) -> Config:
    """Replaces the config's text with `edit(text, config)` atomically, if the result is valid."""
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.parent):  # Otherwise two commands at once would lose one's key.
            text = read_config_text(path) if target.exists() else _MINIMAL_CONFIG
            text = edit(text, parse_config(text, path))
            config = parse_config(text, path)
            with atomic_write(target) as draft:
                draft.touch(0o600)
                draft.write_text(text, "utf-8")
                draft.chmod(target.stat().st_mode if target.exists() else 0o600)
    except TOMLKitError:
        raise InferQueueError(f"{path} is laid out unusually. Change it in an editor.") from None
    except OSError as error:
        raise InferQueueError(f"Cannot write {path}: {describe_os_error(error)}.") from None
    return config


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
