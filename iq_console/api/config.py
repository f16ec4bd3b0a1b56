"""The TOML config: API keys, what each may do, the classes, the models, and serving flags."""

from __future__ import annotations

import hashlib
import tomllib
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from scheduler.core.events import Grant
from scheduler.core.settings import CLASSES, DEFAULT_CROWD, MAX_SLOTS, Positive, ServiceClass
from scheduler.errors import InferQueueError
from scheduler.textfile import open_text

FORMAT = 1
_MAX_BYTES = 1 << 20
MODEL_NAME = r"^\w[\w.:/@+-]{0,127}\Z"
_Alias = Annotated[str, Meta(pattern=rf"^\*\Z|{MODEL_NAME}")]
_Path = Annotated[str, Meta(pattern=r"^[^\x00]{1,4096}\Z")]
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
    metrics: bool = False  # it reads /metrics and nothing else, and then only such keys do

    @property
    def grant(self) -> Grant:
        return Grant(**{name: getattr(self, name) for name in Grant.__struct_fields__})


class ClassChange(Struct, frozen=True, forbid_unknown_fields=True):
    weight: Positive | None = None
    first_token_s: Positive | None = None


class ModelEntry(Struct, frozen=True, forbid_unknown_fields=True):
    source: _Path | None = None
    aliases: Annotated[tuple[_Alias, ...], Meta(max_length=64)] = ()
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] | Literal["auto"] | None = None
    kv_tokens: Annotated[int, Meta(ge=8, le=1 << 30)] | None = None
    mmproj: _Path | None = None
    draft: _Path | None = None
    chat_template: _Path | None = None
    keep_alive_s: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    pinned: bool = False


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=1)] = FORMAT
    share_cache: bool = False
    keys: tuple[Key, ...] = ()
    classes: dict[ClassName, ClassChange] = {}
    server: dict[str, Any] = {}  # flags, which the command line checks
    models: dict[Annotated[str, Meta(pattern=MODEL_NAME)], ModelEntry] = {}

    @property
    def client_keys(self) -> list[Key]:
        return [key for key in self.keys if not key.metrics]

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


def read_config_text(path: Path) -> str:
    return open_text(path, _MAX_BYTES).read()


def parse_config(text: str, path: Path) -> Config:
    try:
        table = tomllib.loads(text)
        if isinstance(version := table.get("version"), int) and version > FORMAT:
            raise InferQueueError(f"{path} has version {version}. Upgrade InferQueue to use it.")
        config = msgspec.convert(table, Config)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InferQueueError(
            f"{path} is not a valid config: {str(error)[:300]}. Mend that part."
        ) from None
    if any(count > 1 for count in Counter(key.sha256 for key in config.keys).values()):
        raise InferQueueError(f"{path} lists one key twice. Remove one of the entries.")
    return config


def load_config(path: Path | None) -> Config:
    return Config() if path is None else parse_config(read_config_text(path), path)
