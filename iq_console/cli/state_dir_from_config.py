"""Gives `--config` to every command that takes `--state-dir` or `--db`, and finds those in it.

Only those two settings are read, so a mistake elsewhere in the config does not keep an operator
from stopping the server.
"""

import inspect
import os
import re
import tomllib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from iq_console.cli import shared_options as opt
from scheduler.errors import InferQueueError

_ConfigFile = Annotated[
    Path | None,
    Option("--config", help="The server's config, in place of --state-dir or --db."),
]
# A command that reads the config for another purpose declares the flag under one of these names.
_CONFIG_PARAMETERS = ("config_file", "config")
_HEADING = re.compile(r"\s*\[+\s*([^\]\s]*)")
_STATE_DIR_LINE = re.compile(r"""^[ \t]*[\w."']*state[_-]?dir""", re.IGNORECASE | re.MULTILINE)


def with_state_dir_from_config(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that `--config` fills in its `state_dir` and `db` parameters.

    A command that has neither is returned as it is. One that reads a state directory together with
    the database's older history has the parameter `earlier_db`, which is not a flag.
    """
    parameters = inspect.signature(command).parameters
    if not parameters.keys() & {"state_dir", "db"}:
        return command
    own_flag = next((name for name in _CONFIG_PARAMETERS if name in parameters), None)

    def run(**given: Any) -> None:
        path = given[own_flag] if own_flag else given.pop("config_file")
        if path is not None and given.get("state_dir") is None:
            if own_flag is None:
                given |= _locations(path, given, default=opt.resolve_state_dir(None))
                if "earlier_db" in parameters and given["state_dir"] is not None:
                    given["earlier_db"] = given["db"] or read_state_dir_and_db(path)[1]
            else:
                # Such a command reports a bad config itself, and may do without a state directory.
                with suppress(InferQueueError):
                    given |= _locations(path, given, default=None)
        command(**given)

    flags = [flag for flag in parameters.values() if flag.name != "earlier_db"]
    if own_flag is None:
        after = max(i for i, flag in enumerate(flags) if flag.name in ("state_dir", "db"))
        flags.insert(after + 1, flags[after].replace(name="config_file", annotation=_ConfigFile))
    return opt.declare_as(run, command, flags)


def _locations(path: Path, given: dict[str, Any], default: Path | None) -> dict[str, Any]:
    """Returns the state directory or the database that a config gives a command.

    The state directory comes first, since it has what the database missed while it was down. The
    database is used if `--db` names it, or if there are no recordings, as on another machine.
    """
    state_dir, configured_db = read_state_dir_and_db(path)
    db = given.get("db") or configured_db
    if db and "db" in given:
        is_typed = given["db"] not in (None, os.environ.get("INFERQUEUE_DB"))
        has_recordings = (opt.resolve_state_dir(state_dir) / "recordings").is_dir()
        if is_typed or "state_dir" not in given or not has_recordings:
            return {"db": db}
    return {"state_dir": state_dir or default} if "state_dir" in given else {}


def read_state_dir_and_db(path: Path) -> tuple[Path | None, str | None]:
    """Returns the `state_dir` and the `db` under a config's [server], or None for one it lacks."""
    from iq_console.config.config_file import read_config_text, relative_to_config

    text = read_config_text(path)
    server = _server_table(text)
    written = server.get("state_dir", server.get("state-dir"))
    db = server.get("db") if isinstance(server.get("db"), str) else None
    if type(written) in (str, int) and "\0" not in str(written):
        return relative_to_config(path, str(written)), db
    # To fall back on the default here could act on another server than the one that was meant.
    if written is not None or _STATE_DIR_LINE.search(text):
        raise InferQueueError(
            f'Cannot read the state directory in {path}. Write it as state_dir = "PATH" under '
            "[server], or give --state-dir."
        )
    return None, db


def _server_table(text: str) -> dict[str, Any]:
    """Returns the [server] table of a config. If that is not valid TOML, its valid lines count."""
    with suppress(ValueError, RecursionError):
        table = tomllib.loads(text).get("server")
        return table if isinstance(table, dict) else {}
    settings: dict[str, Any] = {}
    section = ""
    for line in text.split("\n"):
        if heading := _HEADING.match(line):
            section = heading[1]
        elif section == "server":
            with suppress(ValueError, RecursionError):
                settings = tomllib.loads(line.strip()) | settings
    return settings
