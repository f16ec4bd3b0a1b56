"""Turns the config's `[server]` table into serving flags, checked as on the command line.

A flag on the command line or in the environment wins over the config, and the config wins over the
flag's default.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from typer import BadParameter, Context

from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.config.config_file import Config

_GIB_PER_UNIT = {"k": 2.0**-20, "m": 2.0**-10, "g": 1.0, "t": 2.0**10}


def command_line_flags(context: Context) -> frozenset[str]:
    """Returns the parameter names of the flags that the user typed on the command line."""
    return frozenset(name for name in context.params if _source(context, name) == "COMMANDLINE")


def _source(context: Context, name: str) -> str | None:
    """Returns where a flag's value came from, such as "COMMANDLINE" or "DEFAULT".

    The result is None if the running command has no such flag.
    """
    source = context.get_parameter_source(name)
    return None if source is None else source.name


def flags_from_config(config: Config, path: Path | None, context: Context) -> dict[str, Any]:
    """Returns the values that the config's `[server]` table gives this command's flags.

    A flag that the command line or the environment has set is left out, but its entry is still
    validated. `path` is the config file. If it is None, the result is empty.
    """
    if path is None:
        return {}
    options = _serving_options(context)
    values = {}
    for written_name, written_value in config.server.items():
        name = written_name.replace("-", "_")
        where = f"{path}: `{written_name[:60]}` under [server]"
        if name == "upstream_key":  # It has no flag, since any user can read a command line.
            continue
        if name not in options:
            raise InferQueueError(f"{where} is no serving flag. {_unknown_flag_fix(name, options)}")
        if name != written_name and name in config.server:
            raise InferQueueError(f"{where} is also there as `{name}`. Keep one of the two.")
        value = _parse(options[name], written_value, context, where)
        value = _with_paths_resolved(name, value, path)
        if _source(context, name) == "DEFAULT":
            values[name] = value
    return values


def _serving_options(context: Context) -> dict[str, Any]:
    """Returns Typer's option for each flag that the config may set, by its parameter name."""
    root: Any = context.find_root().command
    options = {option.name: option for option in (*root.params, *root.commands["serve"].params)}
    del options["config_file"]
    del options["version"]
    return options


def _parse(option: Any, value: object, context: Context, where: str) -> Any:
    """Passes a TOML value through the flag's own parser, as if the user had typed it."""
    items = value if option.multiple and isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) and "\0" not in str(item) for item in items):
        raise InferQueueError(f"{where} must be one text, number, or true or false.")
    try:
        if option.multiple:
            return option.process_value(context, [str(item) for item in items])
        return option.process_value(context, str(_without_unit(option.name, value)))
    except BadParameter as error:
        raise InferQueueError(f"{where} {_value_problem(option, value, error)}") from None


def _with_paths_resolved(name: str, value: Any, config_path: Path) -> Any:
    """Resolves relative paths in a flag's value, starting from the config file's folder."""
    from iq_console.config.config_file import relative_to_config
    from iq_console.server.models_to_serve import source_relative_to_config, split_model_name

    if isinstance(value, Path):
        return relative_to_config(config_path, str(value))
    if name == "ollama_store" and value != "auto":
        return str(relative_to_config(config_path, value))
    if name == "draft":
        return source_relative_to_config(config_path, value)
    if name == "model":
        models = []
        for model_name, source in map(split_model_name, value or ()):
            resolved = source_relative_to_config(config_path, source)
            models.append(f"{model_name}={resolved}" if model_name else resolved)
        return models
    return value


def _without_unit(name: str, value: object) -> object:
    """Converts a config value with a unit to its flag's number: "8k" to tokens, or "4GB" to GiB.

    "GB" is read as GiB. Any other value is returned as it is.
    """
    from iq_console.config.config_file import parse_token_count
    from iq_console.config.error_messages import FLAGS_IN_GIB

    if name in ("kv_tokens", "max_tokens"):
        return parse_token_count(value)
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])i?b?", str(value).lower())
    if size and name in FLAGS_IN_GIB:
        return float(size[1]) * _GIB_PER_UNIT[size[2]]
    return value


def _value_problem(option: Any, value: object, error: BadParameter) -> str:
    """Returns the end of an error about a bad config value, such as "must be true or false".

    Typer's own message is avoided where possible, since it has a notation like `x>=1`.
    """
    from iq_console.config.error_messages import (
        describe_number_range,
        format_toml_value,
        number_format_hint,
    )

    kind = option.type_descriptor.annotation
    given = format_toml_value(value)
    if error.message.startswith("give "):  # The message is from a check in `shared_options`.
        return f"cannot be {given}: {error.message}"
    if kind in (int, float):
        wanted = describe_number_range(kind is int, option.min, option.max)
        return f"must be {wanted}, not {given}.{number_format_hint(option.name, value)}"
    if kind is bool:
        return f"must be true or false, not {given}."
    if get_origin(kind) is Literal:
        return f"must be {' or '.join(map(format_toml_value, get_args(kind)))}, not {given}."
    return f"is wrong: {error.message[:200]}"


def _unknown_flag_fix(name: str, options: dict[str, Any]) -> str:
    """Returns advice on an unknown name under `[server]`: where it belongs, or its spelling."""
    from iq_console.config.config_file import ModelEntry
    from iq_console.config.error_messages import closest_setting_name

    if name in ModelEntry.__struct_fields__:
        return "Move it under a [models.NAME] heading, with that model's `source`."
    if name in ("share_cache", "version"):
        return "Move it to the top, above the first heading."
    # Another server's `api_key` is for its clients, so only a misspelling suggests the upstream's.
    known = [*options, "upstream_key"] if name.startswith("upstream") else options
    closest = closest_setting_name(name, known)
    return f"Did you mean `{closest}`?" if closest else "`iq-console serve --help` lists them."
