"""The TOML config: API keys, what each may do, the classes, the models, and serving flags."""

from __future__ import annotations

import hashlib
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from iq_console.config.error_messages import (
    explain_syntax_error,
    find_entry_problem,
    format_toml_value,
    model_header,
)
from scheduler.backends.interface import Pooling
from scheduler.core.events import KeyLimits
from scheduler.core.settings import CLASSES, DEFAULT_CROWD, MAX_SLOTS, Positive, ServiceClass
from scheduler.errors import InferQueueError
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.text_file_reader import open_text

CONFIG_VERSION = 1
_MAX_BYTES = 1 << 20
MODEL_NAME_PATTERN = r"^\w[\w.:/@+-]{0,127}\Z"
_Alias = Annotated[str, Meta(pattern=rf"^\*\Z|{MODEL_NAME_PATTERN}")]
_NAME_RULE = "letters, digits and . : / @ + - _"
_ALIASES_RULE = f'a list of up to 64 names, such as ["gpt-4o", "*"], of {_NAME_RULE}'
_TENANT_RULE = "a name of up to 64 characters in quotes, with no slash"
_HASH_RULE = "the 64 characters that `iq-console key` wrote there, in quotes"
_Path = Annotated[str, Meta(pattern=r"^[^\x00]{1,4096}\Z", description="a path or name in quotes")]
_FLAGS_OF_ALL_MODELS = ("gpu_layers", "threads", "kv_type", "speculation", "host_memory")
ClassName = Literal["interactive", "default", "batch"]
Limit = Annotated[int, Meta(ge=1, le=10**12)]


class ApiKey(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    tenant: Annotated[str, Meta(pattern=r"^[^/\x00-\x1f\x7f]{1,64}\Z", description=_TENANT_RULE)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z", description=_HASH_RULE)]
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    service_class: ClassName = field(default="default", name="class")
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    concurrency: Limit | None = None
    # It uses up each limit together with those of its tenant's keys that have the same value.
    shares_limits: bool = False
    trust_user_headers: bool = False
    crowd: Annotated[float, Meta(ge=1, le=1e6)] = DEFAULT_CROWD
    metrics: bool = False  # It reads /metrics and nothing else, and no other key does.

    @property
    def id(self) -> str:
        """What the operator knows it by."""
        return self.sha256[:8]

    @property
    def grant(self) -> KeyLimits:
        return KeyLimits(**{name: getattr(self, name) for name in KeyLimits.__struct_fields__})


class ClassOverride(Struct, frozen=True, forbid_unknown_fields=True):
    weight: Positive | None = None
    first_token_s: Positive | None = None


class ModelEntry(SamplingDefaults, frozen=True, forbid_unknown_fields=True):
    source: _Path | None = None
    aliases: Annotated[tuple[_Alias, ...], Meta(max_length=64, description=_ALIASES_RULE)] = ()
    slots: Annotated[int, Meta(ge=1, le=MAX_SLOTS)] | Literal["auto"] | None = None
    kv_tokens: Annotated[int, Meta(ge=8, le=1 << 30)] | None = None
    mmproj: _Path | None = None
    draft: _Path | None = None
    chat_template: _Path | None = None
    keep_alive_s: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    pinned: bool = False
    pooling: Pooling | None = None


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    version: Annotated[int, Meta(ge=1)] = CONFIG_VERSION
    share_cache: bool = False
    keys: tuple[ApiKey, ...] = ()
    classes: dict[ClassName, ClassOverride] = {}
    server: dict[str, Any] = {}  # flags, which the command line checks
    models: dict[Annotated[str, Meta(pattern=MODEL_NAME_PATTERN)], ModelEntry] = {}

    @property
    def client_keys(self) -> list[ApiKey]:
        return [key for key in self.keys if not key.metrics]

    def service_classes(self) -> dict[str, ServiceClass]:
        classes = dict(CLASSES)
        for name, change in self.classes.items():
            usual = classes[name]
            classes[name] = ServiceClass(
                change.weight or usual.weight, change.first_token_s or usual.first_token_s
            )
        return classes


def hash_api_key(secret: str) -> str:
    """A key is 256 random bits, so a fast hash keeps it as safe as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def read_config_text(path: Path) -> str:
    """A code page is often guessed wrongly from one name, so only comments may be in one."""
    file = open_text(path, _MAX_BYTES)
    text = file.read()
    is_unicode = file.encoding.startswith("utf")
    for number, line in enumerate(text.split("\n"), start=1):
        if not (is_unicode or line.partition("#")[0].isascii()):
            raise InferQueueError(f"{path}: line {number} is not UTF-8. Save the file as UTF-8.")
    return text


def parse_token_count(value: object) -> object:
    """Reads "8k" as 8,192, as context lengths are counted. Any other value comes back as it is."""
    found = re.fullmatch(r"(\d{1,9}) ?([km])", value.lower()) if isinstance(value, str) else None
    return int(found[1]) << (10 if found[2] == "k" else 20) if found else value


def _model_entries(tables: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads `[models.qwen2.5]` as a table `5` in a table `qwen2`, so join such names again."""
    for part, entry in tables.items():
        if not isinstance(entry, dict):
            yield prefix + part, entry
            continue
        inner = {name: value for name, value in entry.items() if isinstance(value, dict)}
        own = {name: value for name, value in entry.items() if name not in inner}
        for name in own.keys() & {"kv_tokens", "num_predict"}:
            own[name] = parse_token_count(own[name])
        entries = list(_model_entries(inner, f"{prefix}{part}."))
        if own or not inner:  # The first in the file stays first, since it is the default model.
            inner_first = next(iter(entry), None) in inner
            entries.insert(len(entries) if inner_first else 0, (prefix + part, own))
        yield from entries


def _problems(table: dict[str, Any]) -> Iterator[str | None]:
    """What is wrong with each part of a config, or None. Read only as far as the first problem."""
    homes = dict.fromkeys(ModelEntry.__struct_fields__, "under a [models.NAME] heading")
    homes |= dict.fromkeys(ApiKey.__struct_encode_fields__, "under a [[keys]] heading")
    homes |= dict.fromkeys(("version", "share_cache"), "to the top, above the first heading")
    homes |= dict.fromkeys(_FLAGS_OF_ALL_MODELS, "under [server], where it holds for all models")
    keys = table.get("keys", [])
    if not (isinstance(keys, list) and all(isinstance(key, dict) for key in keys)):
        yield "each key needs the heading [[keys]], in double brackets. `iq-console key` adds one."
    for number, key in enumerate(keys, start=1):
        whose = format_toml_value(key["tenant"]) if "tenant" in key else f"number {number}"
        yield find_entry_problem(key, ApiKey, f"in the [[keys]] entry {whose}", homes)
    if not isinstance(table.get("server", {}), dict):
        yield "serving flags need the heading [server], in single brackets."
    for section in ("classes", "models"):
        entries = table.get(section, {})
        if not (isinstance(entries, dict) and all(isinstance(e, dict) for e in entries.values())):
            yield f"each of the {section} needs a heading with its name: [{section}.NAME]."
    for name, entry in table.get("classes", {}).items():
        if name not in get_args(ClassName):
            yield f"there is no class {format_toml_value(name)}. There are: {', '.join(get_args(ClassName))}."
        yield find_entry_problem(entry, ClassOverride, f"under [classes.{name}]", homes)
    for name, entry in table.get("models", {}).items():
        if not re.match(MODEL_NAME_PATTERN, name):
            yield f"{model_header(name)} is not a valid name. Use up to 128 {_NAME_RULE}."
        yield find_entry_problem(entry, ModelEntry, f"under {model_header(name)}", homes)
    for name, value in table.items():
        if name not in Config.__struct_fields__ and not isinstance(value, dict | list):
            yield f"`{name[:80]}` is above the first heading. A serving flag goes under [server]."
    yield find_entry_problem(table, Config, "at the top of the config", {})


def parse_config(text: str, path: Path) -> Config:
    try:
        table = tomllib.loads(text)
        models = table.get("models")
        entries = list(_model_entries(models)) if isinstance(models, dict) else []
    except (ValueError, RecursionError) as error:
        raise InferQueueError(f"{path}: {explain_syntax_error(text, error)}") from None
    if isinstance(version := table.get("version"), int) and version > CONFIG_VERSION:
        raise InferQueueError(f"{path} has version {version}. Upgrade InferQueue to use it.")
    for name, count in Counter(name for name, _ in entries).items():
        if count > 1:
            raise InferQueueError(f"{path} has {model_header(name)} twice. Keep one of the two.")
    if entries:
        table["models"] = dict(entries)
    try:
        config = msgspec.convert(table, Config)
    except msgspec.ValidationError:
        raise InferQueueError(f"{path}: {next(filter(None, _problems(table)))}") from None
    if any(count > 1 for count in Counter(key.sha256 for key in config.keys).values()):
        raise InferQueueError(f"{path} lists one key twice. Remove one of the entries.")
    return config


def load_config(path: Path | None) -> Config:
    return Config() if path is None else parse_config(read_config_text(path), path)
