"""The TOML config: API keys, what each may do, and the classes."""

from __future__ import annotations

import hashlib
import secrets
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from scheduler.core.settings import CLASSES, DEFAULT_CROWD, Positive, ServiceClass
from scheduler.errors import InferQueueError
from scheduler.files import explain, replacing
from scheduler.textfile import open_text

FORMAT = 1
_MAX_CHARS = 1 << 20
ClassName = Literal["interactive", "default", "batch"]
Limit = Annotated[int, Meta(ge=1, le=10**12)]


class Key(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    tenant: Annotated[str, Meta(pattern=r"^[^/\x00-\x1f\x7f]{1,64}\Z")]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    service_class: ClassName = field(default="default", name="class")
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    concurrency: Limit | None = None
    trust_user_headers: bool = False
    crowd: Annotated[float, Meta(ge=1, le=1e6)] = DEFAULT_CROWD


class ClassChange(Struct, frozen=True, forbid_unknown_fields=True):
    weight: Positive | None = None
    first_token_s: Positive | None = None


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=1)] = FORMAT
    share_cache: bool = False
    keys: tuple[Key, ...] = ()
    classes: dict[ClassName, ClassChange] = {}

    def service_classes(self) -> dict[str, ServiceClass]:
        classes = dict(CLASSES)
        for name, change in self.classes.items():
            usual = classes[name]
            classes[name] = ServiceClass(
                change.weight or usual.weight, change.first_token_s or usual.first_token_s
            )
        return classes


def digest(secret: str) -> str:
    """A key is 256 random bits, so a fast hash keeps it as safe as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _read(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(_MAX_CHARS + 1)
    if len(text) > _MAX_CHARS:
        raise InferQueueError(f"{path} is over the limit of 1 MiB for a config.")
    return text


def _parse(text: str, path: Path) -> Config:
    try:
        table = tomllib.loads(text)
        if isinstance(version := table.get("version"), int) and version > FORMAT:
            raise InferQueueError(f"{path} has version {version}. Upgrade InferQueue to use it.")
        config = msgspec.convert(table, Config)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InferQueueError(
            f"{path} is not a valid config: {str(error)[:300]}. "
            "`iq-console key TENANT` writes a good entry."
        ) from None
    if any(count > 1 for count in Counter(key.sha256 for key in config.keys).values()):
        raise InferQueueError(f"{path} lists one key twice. Remove one of the entries.")
    return config


def load_config(path: Path | None) -> Config:
    return Config() if path is None else _parse(_read(path), path)


def add_key(path: Path, **fields: object) -> str:
    """Append a new key's hash to the config, leaving the rest as it is. Returns the key."""
    secret = f"iq-{secrets.token_urlsafe(32)}"
    text = _read(path) if path.exists() else f"version = {FORMAT}\n"
    _parse(text, path)
    given = {name: value for name, value in fields.items() if value is not None}
    entry = {"tenant": given.pop("tenant"), "sha256": digest(secret), **given}
    try:
        msgspec.convert(entry, Key)
    except msgspec.ValidationError as error:
        raise InferQueueError(f"Cannot make that key: {error}.") from None
    lines = (f"{name} = {msgspec.json.encode(value).decode()}\n" for name, value in entry.items())
    text = f"{text.rstrip()}\n\n[[keys]]\n{''.join(lines)}"
    _parse(text, path)
    try:
        mode = path.stat().st_mode if path.exists() else 0o600
        with replacing(path.resolve()) as draft:
            draft.touch(0o600)
            draft.write_text(text, "utf-8")
            draft.chmod(mode)
    except OSError as error:
        raise InferQueueError(f"Cannot write {path}: {explain(error)}.") from None
    return secret
