"""Defines and parses the TOML config file: API keys, priority classes, models and server flags."""

from __future__ import annotations

import hashlib
import os
import re
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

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
from scheduler.core.settings import (
    CLASSES,
    DEFAULT_CROWD,
    MAX_REPLICAS,
    MAX_SLOTS,
    MAX_UPSTREAM_SLOTS,
    Positive,
    ServiceClass,
)
from scheduler.errors import InferQueueError
from scheduler.models.sampling_defaults import SamplingDefaults
from scheduler.text_file_reader import open_text

# This is the newest version of the file's format that this release can read.
CONFIG_VERSION = 1
MODEL_NAME_PATTERN = r"^\w[\w.:/@+-]{0,127}\Z"
# A larger file is surely not a config, and is not read.
_MAX_FILE_BYTES = 1 << 20
# Operators try to set these flags for one model, but they apply to all models.
_SERVER_WIDE_FLAGS = (
    "gpu_layers",
    "threads",
    "kv_type",
    "speculation",
    "host_memory",
    "disk_cache",
)
# A model's entry may write these fields with a unit, as in "8k".
_TOKEN_COUNT_FIELDS = ("kv_tokens", "num_predict")

# An error message shows a field's `description`, to say what its value must be.
_NAME_RULE = "letters, digits and . : / @ + - _"
_ALIASES_RULE = f'a list of up to 64 names, such as ["gpt-4o", "*"], of {_NAME_RULE}'
_SLOTS_RULE = (
    f'a whole number from 1 to {MAX_SLOTS}, or "auto" (an upstream may have {MAX_UPSTREAM_SLOTS})'
)
_TENANT_RULE = "a name of up to 64 characters in quotes, with no slash"
_PERSON_RULE = 'a tenant and a person in quotes, such as "webui/cara@example.com"'
_HASH_RULE = "the 64 characters that `iq-console key` wrote there, in quotes"
_EXPIRES_RULE = "a date or a time, such as 2027-01-31 or 2027-01-31T15:00:00"
_MODELS_RULE = 'a list of one or more models\' names, such as ["qwen3", "nomic-embed-text"]'

ClassName = Literal["interactive", "default", "batch"]
Limit = Annotated[int, Meta(ge=1, le=10**12)]
_ModelName = Annotated[str, Meta(pattern=MODEL_NAME_PATTERN)]
_Alias = Annotated[str, Meta(pattern=rf"^\*\Z|{MODEL_NAME_PATTERN}")]
_PersonName = Annotated[
    str, Meta(pattern=r"^[^/]{1,64}/[^\x00-\x1f\x7f]{1,254}\Z", description=_PERSON_RULE)
]
_Path = Annotated[str, Meta(pattern=r"^[^\x00]{1,4096}\Z", description="a path or name in quotes")]
_Slots = Annotated[int, Meta(ge=1, le=MAX_UPSTREAM_SLOTS)] | Literal["auto"]
_Upstreams = Annotated[
    str | Annotated[tuple[str, ...], Meta(min_length=1, max_length=MAX_REPLICAS)],
    Meta(description='a URL in quotes, such as "http://127.0.0.1:11434", or a list of URLs'),
]


class Budget(NamedTuple):
    """One kind of token budget: its field in a [[keys]] entry, its period, and whom it limits."""

    name: str
    period: Literal["day", "month"]
    is_per_person: bool


BUDGETS = (
    Budget("tokens_per_day", "day", False),
    Budget("tokens_per_month", "month", False),
    Budget("person_tokens_per_day", "day", True),
    Budget("person_tokens_per_month", "month", True),
)


class ApiKey(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One [[keys]] entry: an API key's hash, owner (tenant), fair-share weight and limits."""

    tenant: Annotated[str, Meta(pattern=r"^[^/\x00-\x1f\x7f]{1,64}\Z", description=_TENANT_RULE)]
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z", description=_HASH_RULE)]
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    service_class: ClassName = field(default="default", name="class")
    # `iq_console/api/access/rate_limits.py` enforces these three limits.
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    concurrency: Limit | None = None
    # With this, each limit is shared with those of the tenant's keys that have the same value.
    shares_limits: bool = False
    # With this, a request's headers may name the person that it is for, as Open WebUI's do.
    trust_user_headers: bool = False
    # The people behind the key together weigh at most this many times `weight`.
    crowd: Annotated[float, Meta(ge=1, le=1e6)] = DEFAULT_CROWD
    # A metrics key can read /metrics and nothing else. No other key can read /metrics.
    metrics: bool = False
    # These are the `BUDGETS`. They are the tenant's, so the lowest among its keys applies to all.
    tokens_per_day: Limit | None = None
    tokens_per_month: Limit | None = None
    person_tokens_per_day: Limit | None = None
    person_tokens_per_month: Limit | None = None
    expires: Annotated[datetime, Meta(tz=True, description=_EXPIRES_RULE)] | None = None
    # The key can see and use only the models with these names or aliases. None allows all.
    models: (
        Annotated[tuple[_ModelName, ...], Meta(min_length=1, description=_MODELS_RULE)] | None
    ) = None

    @property
    def has_expired(self) -> bool:
        return self.expires is not None and self.expires.timestamp() <= time.time()

    @property
    def id(self) -> str:
        """The start of the key's hash, by which the operator lists and revokes the key."""
        return self.sha256[:8]

    @property
    def key_limits(self) -> KeyLimits:
        """The key's fair-share weight, priority class and rate limits, for the event log.

        The key's hash is left out.
        """
        return KeyLimits(**{name: getattr(self, name) for name in KeyLimits.__struct_fields__})


class Person(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One [[people]] entry: budgets that replace a key's per-person ones, for one person."""

    name: _PersonName
    tokens_per_day: Limit | None = None
    tokens_per_month: Limit | None = None

    def budgets(self) -> dict[Budget, int]:
        limits = {"day": self.tokens_per_day, "month": self.tokens_per_month}
        return {
            one: limit for one in BUDGETS if one.is_per_person and (limit := limits[one.period])
        }


class ClassOverride(Struct, frozen=True, forbid_unknown_fields=True):
    """One [classes.NAME] entry, which changes a priority class's weight or its TTFT target."""

    weight: Positive | None = None
    first_token_s: Positive | None = None


class ModelEntry(SamplingDefaults, frozen=True, forbid_unknown_fields=True):
    """One [models.NAME] entry: a model's files or upstreams, its sizes and sampling defaults."""

    source: _Path | None = None  # With `upstream`, this is the upstream's name for the model.
    upstream: _Upstreams | None = None
    upstream_key: Annotated[str, Meta(description="the upstream's API key in quotes")] | None = None
    upstream_key_file: _Path | None = None
    aliases: Annotated[tuple[_Alias, ...], Meta(max_length=64, description=_ALIASES_RULE)] = ()
    slots: Annotated[_Slots, Meta(description=_SLOTS_RULE)] | None = None
    kv_tokens: Annotated[int, Meta(ge=8, le=1 << 30)] | None = None
    mmproj: _Path | None = None
    draft: _Path | None = None
    chat_template: _Path | None = None
    keep_alive_s: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    pinned: bool = False
    pooling: Pooling | None = None


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """The whole config file. A server that has no file uses these defaults."""

    version: Annotated[int, Meta(ge=1)] = CONFIG_VERSION
    share_cache: bool = False  # With this, tenants can hit each other's cached prefixes.
    keys: tuple[ApiKey, ...] = ()
    people: tuple[Person, ...] = ()
    classes: dict[ClassName, ClassOverride] = {}
    server: dict[str, Any] = {}  # These are flags of `serve`, and the CLI validates them.
    models: dict[_ModelName, ModelEntry] = {}

    @property
    def client_keys(self) -> list[ApiKey]:
        """The API keys that can send requests: all but those that only read /metrics."""
        return [key for key in self.keys if not key.metrics]

    def budgets(self) -> dict[str, dict[Budget, int]]:
        """Returns the token budgets of each tenant, and each "tenant/person", that has its own.

        A tenant's are the lowest among its keys.
        """
        by_owner: dict[str, dict[Budget, int]] = {}
        for key in self.client_keys:
            for budget in BUDGETS:
                tokens = getattr(key, budget.name)
                if tokens:
                    limits = by_owner.setdefault(key.tenant, {})
                    limits[budget] = min(tokens, limits.get(budget, tokens))
        return by_owner | {person.name: person.budgets() for person in self.people}

    def service_classes(self) -> dict[str, ServiceClass]:
        """Returns the priority classes (interactive, default, batch), with the file's changes."""
        classes = dict(CLASSES)
        for name, override in self.classes.items():
            default = classes[name]
            classes[name] = ServiceClass(
                override.weight or default.weight, override.first_token_s or default.first_token_s
            )
        return classes


def load_config(path: Path | None) -> Config:
    """Reads and parses a config file, or returns the defaults if there is no path."""
    if path is None:
        return Config()
    return parse_config(read_config_text(path), path)


def read_config_text(path: Path) -> str:
    """Returns a config file's text. Non-ASCII text outside comments must be in UTF-8 or UTF-16.

    A legacy code page could be guessed wrongly, which would silently change a tenant's name.
    """
    file = open_text(path, _MAX_FILE_BYTES)
    text = file.read()
    if not file.encoding.startswith("utf"):
        for number, line in enumerate(text.split("\n"), start=1):
            before_comment = line.partition("#")[0]
            if not before_comment.isascii():
                advice = "Save the file as UTF-8."
                raise InferQueueError(f"{path}: line {number} is not UTF-8. {advice}")
    return text


def parse_config(text: str, path: Path) -> Config:
    """Parses a config, or raises an error that says how to fix the first mistake in `path`."""
    try:
        table = tomllib.loads(text)
        models = table.get("models")
        entries = _flatten_model_tables(models) if isinstance(models, dict) else []
    except (ValueError, RecursionError) as error:
        raise InferQueueError(f"{path}: {explain_syntax_error(text, error)}") from None

    version = table.get("version")
    if isinstance(version, int) and version > CONFIG_VERSION:
        raise InferQueueError(f"{path} has version {version}. Upgrade InferQueue to use it.")
    for name, count in Counter(name for name, _ in entries).items():
        if count > 1:
            raise InferQueueError(f"{path} has {model_header(name)} twice. Keep one of the two.")
    if entries:
        table["models"] = dict(entries)
    keys = table.get("keys")
    for key in keys if isinstance(keys, list) else ():
        if isinstance(key, dict) and "expires" in key:
            key["expires"] = _with_time_zone(key["expires"])

    try:
        config = msgspec.convert(table, Config)
    except msgspec.ValidationError:
        first_problem = next(problem for problem in _check_each_part(table) if problem)
        raise InferQueueError(f"{path}: {first_problem}") from None
    if len({key.sha256 for key in config.keys}) < len(config.keys):
        raise InferQueueError(f"{path} lists one key twice. Remove one of the entries.")
    for name, count in Counter(person.name for person in config.people).items():
        if count > 1:
            raise InferQueueError(f"{path} lists {name} twice. Remove one of the entries.")
    return config


def relative_to_config(config_file: Path, path: str) -> Path:
    """Resolves a path that is written in the config file, starting from that file's folder."""
    # Unlike `Path.expanduser`, this does not raise for an unknown user.
    return config_file.parent / os.path.expanduser(path)  # noqa: PTH111


def hash_api_key(secret: str) -> str:
    """Returns an API key's SHA-256, which the config stores in place of the key.

    A key has 256 random bits, so it needs no salt and no slow hash.
    """
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def parse_token_count(value: object) -> object:
    """Converts a count such as "8k" to 8192, in powers of two. Other values are unchanged."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,9}) ?([km])", value.lower())
    if not match:
        return value
    return int(match[1]) * (1024 if match[2] == "k" else 1024**2)


def _with_time_zone(value: object) -> object:
    """Converts a date or a time, in quotes or not, to local time. A date means its first moment.

    A time that the system's clock cannot express loses its zone, so that it fails validation.
    """
    if not isinstance(value, date | str):
        return value
    try:
        return datetime.fromisoformat(str(value)).astimezone()
    except (ValueError, OverflowError):
        return str(value)[:19]


def _flatten_model_tables(tables: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Returns the name and the settings of each model, joining the names that TOML split at dots.

    TOML reads `[models.qwen2.5]` as a table `5` inside a table `qwen2`. The file's first model
    stays first, because it is the default model.
    """
    entries: list[tuple[str, Any]] = []
    for name, table in tables.items():
        full_name = prefix + name
        if not isinstance(table, dict):
            entries.append((full_name, table))
            continue
        subtables = {key: value for key, value in table.items() if isinstance(value, dict)}
        settings = {key: value for key, value in table.items() if key not in subtables}
        for key in settings.keys() & _TOKEN_COUNT_FIELDS:
            settings[key] = parse_token_count(settings[key])

        nested = _flatten_model_tables(subtables, f"{full_name}.")
        own = [(full_name, settings)] if settings or not subtables else []
        starts_with_subtable = next(iter(table), None) in subtables
        entries += nested + own if starts_with_subtable else own + nested
    return entries


def _check_each_part(table: dict[str, Any]) -> Iterator[str | None]:
    """Yields a message, or None, for each section of an invalid config, to locate its mistake.

    Each check relies on the earlier ones having passed, so the caller must stop at the first
    message.
    """
    right_places = {
        **dict.fromkeys(ModelEntry.__struct_fields__, "under a [models.NAME] heading"),
        **dict.fromkeys(ApiKey.__struct_encode_fields__, "under a [[keys]] heading"),
        **dict.fromkeys(("version", "share_cache"), "to the top, above the first heading"),
        **dict.fromkeys(_SERVER_WIDE_FLAGS, "under [server], where it holds for all models"),
    }

    keys = table.get("keys", [])
    if not (isinstance(keys, list) and all(isinstance(key, dict) for key in keys)):
        yield "each key needs the heading [[keys]], in double brackets. `iq-console key` adds one."
    for number, key in enumerate(keys, start=1):
        label = format_toml_value(key["tenant"]) if "tenant" in key else f"number {number}"
        yield find_entry_problem(key, ApiKey, f"in the [[keys]] entry {label}", right_places)

    people = table.get("people", [])
    if not (isinstance(people, list) and all(isinstance(person, dict) for person in people)):
        yield "each person needs the heading [[people]], in double brackets."
    for number, person in enumerate(people, start=1):
        yield find_entry_problem(person, Person, f"in [[people]] entry {number}", right_places)

    if not isinstance(table.get("server", {}), dict):
        yield "serving flags need the heading [server], in single brackets."
    for section in ("classes", "models"):
        entries = table.get(section, {})
        if not (isinstance(entries, dict) and all(isinstance(e, dict) for e in entries.values())):
            yield f"each of the {section} needs a heading with its name: [{section}.NAME]."

    class_names = get_args(ClassName)
    for name, entry in table.get("classes", {}).items():
        if name not in class_names:
            known = ", ".join(class_names)
            yield f"there is no class {format_toml_value(name)}. There are: {known}."
        yield find_entry_problem(entry, ClassOverride, f"under [classes.{name}]", right_places)

    for name, entry in table.get("models", {}).items():
        if not re.match(MODEL_NAME_PATTERN, name):
            yield f"{model_header(name)} is not a valid name. Use up to 128 {_NAME_RULE}."
        yield find_entry_problem(entry, ModelEntry, f"under {model_header(name)}", right_places)

    for name, value in table.items():
        if name not in Config.__struct_fields__ and not isinstance(value, dict | list):
            yield f"`{name[:80]}` is above the first heading. A serving flag goes under [server]."
    yield find_entry_problem(table, Config, "at the top of the config", {})
