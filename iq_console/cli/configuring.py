"""Reads the config's `[server]` table as flags. Each is checked as it is on the command line."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import BadParameter, Context

from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from iq_console.api.config import Config


def given_flags(context: Context) -> frozenset[str]:
    """Those on the command line."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return frozenset(n for n, source in sources.items() if source and source.name == "COMMANDLINE")


def config_flags(config: Config, path: Path | None, context: Context) -> dict[str, Any]:
    """Those that the command line and the environment leave open. Paths start at the config."""
    from iq_console.server.listing import beside, source_beside, split_name

    if path is None:
        return {}
    root: Any = context.find_root().command
    known = {one.name: one for one in (*root.params, *root.commands["serve"].params)}
    for name in ("config_file", "version"):
        del known[name]
    values = {}
    for written, value in config.server.items():
        name, where = written.replace("-", "_"), f"{path}: `{written[:60]}` under [server]"
        if (option := known.get(name)) is None:
            near = difflib.get_close_matches(name[:60], known, 1)
            fix = f"Did you mean `{near[0]}`?" if near else "`iq-console serve --help` lists them."
            raise InferQueueError(f"{where} is no serving flag. {fix}")
        items = value if option.multiple and isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) and "\0" not in str(item) for item in items):
            raise InferQueueError(f"{where} must be one text, number, or true or false.")
        try:
            value = option.process_value(context, items if option.multiple else str(value))
        except BadParameter as error:
            raise InferQueueError(f"{where} is wrong: {error.message[:200]}") from None
        if isinstance(value, Path):
            value = beside(path, str(value))
        elif name == "draft":
            value = source_beside(path, value)
        elif name == "model":
            pairs = (split_name(str(item)) for item in items)
            value = [f"{own}=" * bool(own) + source_beside(path, source) for own, source in pairs]
        source = context.get_parameter_source(name)
        if source is not None and source.name == "DEFAULT":
            values[name] = value
    return values
