"""Reads the config's `[server]` table as flags. Each is checked as it is on the command line."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from typer import BadParameter, Context

from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.config.config_file import Config

_GIB_IN = {"k": 2.0**-20, "m": 2.0**-10, "g": 1.0, "t": 2.0**10}


def command_line_flags(context: Context) -> frozenset[str]:
    """Those on the command line."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return frozenset(n for n, source in sources.items() if source and source.name == "COMMANDLINE")


def _without_unit(name: str, value: object) -> object:
    """Reads a count such as "8k", or a size such as "4GB", whose GB is a GiB, as memory's is."""
    from iq_console.config.config_file import parse_token_count
    from iq_console.config.error_messages import FLAGS_IN_GIB

    if name in ("kv_tokens", "max_tokens"):
        return parse_token_count(value)
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])i?b?", str(value).lower())
    if size and name in FLAGS_IN_GIB:
        return float(size[1]) * _GIB_IN[size[2]]
    return value


def _value_problem(option: Any, value: object, error: BadParameter) -> str:
    """Says what an option takes, which the command line's parser says in a notation of its own."""
    from iq_console.config.error_messages import (
        describe_number_range,
        format_toml_value,
        number_format_hint,
    )

    kind = option.type_descriptor.annotation
    given = format_toml_value(value)
    if error.message.startswith("give "):  # The check is one of our own.
        return f"cannot be {given}: {error.message}"
    if kind in (int, float):
        wanted = describe_number_range(kind is int, option.min, option.max)
        return f"must be {wanted}, not {given}.{number_format_hint(option.name, value)}"
    if kind is bool:
        return f"must be true or false, not {given}."
    if get_origin(kind) is Literal:
        return f"must be {' or '.join(map(format_toml_value, get_args(kind)))}, not {given}."
    return f"is wrong: {error.message[:200]}"


def _unknown_flag_fix(name: str, known: dict[str, Any]) -> str:
    from iq_console.config.config_file import ModelEntry
    from iq_console.config.error_messages import closest_setting_name

    if name in ModelEntry.__struct_fields__:
        return "Move it under a [models.NAME] heading, with that model's `source`."
    if name in ("share_cache", "version"):
        return "Move it to the top, above the first heading."
    near = closest_setting_name(name, known)
    return f"Did you mean `{near}`?" if near else "`iq-console serve --help` lists them."


def flags_from_config(config: Config, path: Path | None, context: Context) -> dict[str, Any]:
    """Those that the command line and the environment leave open. Paths start at the config."""
    from iq_console.server.model_specs import (
        relative_to_config,
        source_relative_to_config,
        split_model_name,
    )

    if path is None:
        return {}
    root: Any = context.find_root().command
    known = {one.name: one for one in (*root.params, *root.commands["serve"].params)}
    for name in ("config_file", "version"):
        del known[name]
    values = {}
    for written, value in config.server.items():
        name = written.replace("-", "_")
        where = f"{path}: `{written[:60]}` under [server]"
        if (option := known.get(name)) is None:
            raise InferQueueError(f"{where} is no serving flag. {_unknown_flag_fix(name, known)}")
        if name != written and name in config.server:
            raise InferQueueError(f"{where} is also there as `{name}`. Keep one of the two.")
        items = value if option.multiple and isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) and "\0" not in str(item) for item in items):
            raise InferQueueError(f"{where} must be one text, number, or true or false.")
        try:
            typed = list(map(str, items)) if option.multiple else str(_without_unit(name, value))
            value = option.process_value(context, typed)
        except BadParameter as error:
            raise InferQueueError(f"{where} {_value_problem(option, value, error)}") from None
        if isinstance(value, Path):
            value = relative_to_config(path, str(value))
        elif name == "draft":
            value = source_relative_to_config(path, value)
        elif name == "model":
            pairs = (split_model_name(str(item)) for item in items)
            value = [
                f"{own}=" * bool(own) + source_relative_to_config(path, source)
                for own, source in pairs
            ]
        source = context.get_parameter_source(name)
        if source is not None and source.name == "DEFAULT":
            values[name] = value
    return values
